//! What `rankwire doctor` says of shared memory. Each step of a link's setup is really tried.

use std::{fs, io, os::fd::AsFd};

use rankwire_transport_api::finding::Finding;

use crate::{
    os::{
        mapping::Mapping,
        processes::be_read_by_a_child,
        socket::{Note, Socket},
    },
    setup::segment_len,
};

pub fn findings() -> Vec<Finding> {
    let memory = match Mapping::create("rankwire-trial", segment_len(2)) {
        Ok(_) => Finding::fact("memfd", "nameless memory can be reserved, sealed and mapped"),
        Err(error) => Finding::problem(
            "memfd",
            format!("no shared memory can be made ({error}), so ranks on this host use sockets"),
            "Allow memfd_create and fallocate in the seccomp profile, and check ulimit -f and -v",
        ),
    };
    let socket = match pass_a_descriptor() {
        Ok(()) => Finding::fact("Unix socket", "passes descriptors"),
        Err(error) => Finding::problem(
            "Unix socket",
            format!("passes no descriptor ({error}), so ranks on this host use sockets"),
            "Allow abstract Unix sockets in the container's or the service's policy",
        ),
    };
    vec![memory, socket, remote()]
}

fn pass_a_descriptor() -> io::Result<()> {
    let name = getrandom::u64().map_err(io::Error::other)?;
    let listener = Socket::listen(name)?;
    let caller = Socket::connect(name)?;
    caller.send(Note::new(Note::SETUP, name), Some(listener.as_fd()))?;
    match listener.accept()?.receive()? {
        Some((_, Some(_))) => Ok(()),
        _ => Err(io::Error::other("it was lost on the way")),
    }
}

fn remote() -> Finding {
    const SUBJECT: &str = "peers' memory";
    let Err(error) = be_read_by_a_child() else {
        return Finding::fact(SUBJECT, "process_vm_readv works, so large messages are copied once");
    };
    let yama = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let remedy = match yama.trim() {
        "1" => {
            "Yama allows it among the ranks of `rankwire run`. For other launchers, run \
             sysctl -w kernel.yama.ptrace_scope=0. In a container, allow the call too"
        }
        "2" | "3" => "Lower kernel.yama.ptrace_scope, or keep large data in a `Buffer`",
        _ => "Allow the call in the seccomp profile, or keep large data in a `Buffer`",
    };
    let detail = format!("process_vm_readv fails ({error}), so large messages are copied twice");
    Finding::problem(SUBJECT, detail, remedy)
}
