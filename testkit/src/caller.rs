//! The caller's side of the handshake, played by hand.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
};

use rankwire_codec as codec;
use serde_json::json;
use sha2::{Digest, Sha256};
use snow::{HandshakeState, TransportState};

use super::Processes;

const PROLOGUE: &[u8] = b"RANKWIRE\x02";

pub fn call(listener: SocketAddr) -> TcpStream {
    let stream = TcpStream::connect(listener).unwrap();
    stream.set_nodelay(true).unwrap();
    stream.set_read_timeout(Some(Processes::TIME_LIMIT)).unwrap();
    stream
}

/// What a caller with `secret` says first. The answer is as long.
pub fn greeting(secret: &str) -> (Vec<u8>, HandshakeState) {
    let key = Sha256::digest(secret).into();
    let builder = snow::Builder::new("Noise_NNpsk0_25519_AESGCM_SHA256".parse().unwrap());
    let builder = builder.psk(0, &key).unwrap().prologue(PROLOGUE).unwrap();
    let (mut state, mut message) = (builder.build_initiator().unwrap(), [0; 48]);
    state.write_message(&[], &mut message).unwrap();
    ([PROLOGUE, &message].concat(), state)
}

/// A caller that has proved the job's secret.
pub struct Member {
    pub stream: TcpStream,
    cipher: TransportState,
}

impl Member {
    /// Greets the listener, checks that it is admitted, and reads its introduction.
    pub fn of(listener: SocketAddr, version: u32, rank: u32) -> Self {
        let (mut stream, (mut said, mut state)) = (call(listener), greeting(Processes::SECRET));
        stream.write_all(&said).unwrap();
        stream.read_exact(&mut said).unwrap();
        let answer = said.strip_prefix(PROLOGUE).unwrap();
        state.read_message(answer, &mut []).expect("the right secret was refused");
        let mut member = Self { stream, cipher: state.into_transport_mode().unwrap() };
        let mut length = [0; 2];
        member.stream.read_exact(&mut length).unwrap();
        member.stream.read_exact(&mut vec![0; u16::from_le_bytes(length).into()]).unwrap();
        let key = [7; 32];
        let hello = json!({ "rank": rank, "job": "", "encrypts": true, "key": key });
        let record =
            member.record(&[&version.to_le_bytes()[..], &codec::to_bytes(&hello)].concat());
        member.stream.write_all(&record).unwrap();
        member
    }

    /// The next message, as it goes on the wire.
    pub fn record(&mut self, message: &[u8]) -> Vec<u8> {
        let mut sealed = vec![0; message.len() + 16];
        self.cipher.write_message(message, &mut sealed).unwrap();
        [&(sealed.len() as u16).to_le_bytes()[..], &sealed].concat()
    }
}
