//! What `rankwire doctor` says of shared memory. Each step of a link's setup is really tried.

use std::io;

use rankwire_transport_api::finding::Finding;

use crate::{
    mapping::Mapping,
    note::Note,
    os::{self, MEMORY, SOCKET, Socket},
    setup::{random, segment_len},
};

pub fn findings() -> Vec<Finding> {
    let mut findings = Vec::new();
    match Mapping::create("rankwire-trial", segment_len(2)) {
        Ok((_, file)) => findings.extend([
            Finding::fact(MEMORY, "nameless memory can be made and mapped"),
            match pass(&file) {
                Ok(()) => Finding::fact(SOCKET, "passes descriptors"),
                Err(error) => Finding::problem(
                    SOCKET,
                    format!("passes no descriptor ({error}), so ranks on this host use sockets"),
                    "Allow such sockets in the container's or the service's policy",
                ),
            },
        ]),
        Err(error) => findings.push(Finding::problem(
            MEMORY,
            format!("no shared memory can be made ({error}), so ranks on this host use sockets"),
            os::MEMORY_REMEDY,
        )),
    }
    findings.push(os::peers_memory());
    findings
}

fn pass(file: &os::File) -> io::Result<()> {
    let (listener, name) = Socket::listen(random()?)?;
    let caller = Socket::connect(name)?;
    caller.send(Note::new(Note::SETUP, 0), &[file])?;
    let callee = listener.accept()?;
    callee.expect_note();
    match callee.receive()? {
        Some((_, [Some(_), _])) => Ok(()),
        _ => Err(io::Error::other("it was lost on the way")),
    }
}
