//! What `rankwire doctor` shows.

use rankwire_transport_api::finding::Finding;

use crate::{
    limits, os,
    survey::{Survey, count_devices},
};

pub fn inspect(Survey { usable, others, pins, .. }: Survey, ranks: usize) -> Vec<Finding> {
    let ports = usable.iter().map(|it| {
        let place = if it.port.is_near { "" } else { ", on another memory node" };
        Finding::fact(&it.port.name, format!("{}{place}", it.detail))
    });
    let memory = (pins && !usable.is_empty())
        .then(|| locked_memory(limits::need(ranks, count_devices(&usable))));
    ports.chain(others).chain(memory).collect()
}

fn locked_memory(need: usize) -> Finding {
    let subject = "locked memory";
    let needs = format!("a rank needs {} KiB, and its Buffers and windows", need.div_ceil(1024));
    match os::raise_limit().filter(|_| !os::is_exempt()) {
        None => Finding::fact(subject, format!("unlimited; {needs}")),
        Some(limit) => Finding {
            remedy: (limit < need as u64).then(|| limits::REMEDY.into()),
            ..Finding::fact(subject, format!("the limit is {} KiB; {needs}", limit >> 10))
        },
    }
}
