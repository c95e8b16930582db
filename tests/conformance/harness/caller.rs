//! The caller's side of the handshake, played by hand.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
};

use hmac::{Hmac, Mac};
use sha2::{Digest, Sha256};

use super::Processes;

pub fn call(listener: SocketAddr) -> TcpStream {
    let stream = TcpStream::connect(listener).unwrap();
    stream.set_nodelay(true).unwrap();
    stream.set_read_timeout(Some(Processes::TIME_LIMIT)).unwrap();
    stream
}

pub fn greeting(version: u32, rank: u32) -> Vec<u8> {
    let (version, rank, nonce) = (version.to_le_bytes(), rank.to_le_bytes(), [7; 32]);
    [&b"RANKWIRE"[..], &version, &rank, &Sha256::digest(""), &nonce].concat()
}

/// Greets the listener, proves the job's secret, and checks that it is admitted.
pub fn prove(stream: &mut TcpStream, greeting: &[u8]) {
    stream.write_all(greeting).unwrap();
    let mut theirs = vec![0; greeting.len()];
    stream.read_exact(&mut theirs).unwrap();
    let mut proof = Hmac::<Sha256>::new_from_slice(&Sha256::digest(Processes::SECRET)).unwrap();
    proof.update(&[&b"caller"[..], greeting, &theirs].concat());
    stream.write_all(&proof.finalize().into_bytes()).unwrap();
    let mut verdict = [0; 33];
    stream.read_exact(&mut verdict).unwrap();
    assert_eq!(verdict[0], 1, "the right proof was refused");
}
