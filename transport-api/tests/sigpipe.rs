//! A program may restore SIGPIPE's default action. This test does, so it has a process to itself.

#![cfg(unix)]

use std::net::{Shutdown, TcpListener, TcpStream};

use rankwire_transport_api::stream::Stream;

#[test]
fn a_write_to_a_broken_connection_does_not_end_the_process() {
    // SAFETY: the default action runs no code of ours.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let socket = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let mut stream = Stream::new(socket, None).unwrap();
    // Short parts are gathered, and long ones take another system call.
    let frames = [[&[1][..]; 3], [&[1; 1000][..]; 3]];
    assert_eq!(frames.map(|parts| stream.write(parts)), [3, 3000]);
    stream.socket().shutdown(Shutdown::Write).unwrap();
    assert_eq!(frames.map(|parts| stream.write(parts)), [0, 0]);
}
