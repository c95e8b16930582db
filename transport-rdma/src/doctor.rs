//! What `rankwire doctor` shows.

use std::net::IpAddr;

use rankwire_transport_api::{finding::Finding, settings::Settings};

use crate::{
    limits, os,
    ports::{Port, Protocol, Survey},
};

pub fn inspect(settings: &Settings) -> Vec<Finding> {
    let Survey { usable, others, .. } = Survey::take(settings);
    let ports = usable.iter().map(|(device, port)| {
        let detail = format!("{}, up to {} connections", describe(port), device.most_connections);
        Finding::fact(&port.name, detail)
    });
    let mut findings: Vec<_> = ports.chain(others).collect();
    let mut devices: Vec<_> = usable.iter().map(|(device, _)| &device.name).collect();
    devices.sort();
    devices.dedup();
    if !devices.is_empty() {
        findings.push(locked_memory(limits::need(settings.size, devices.len())));
    }
    findings
}

fn describe(port: &Port) -> String {
    let gid = port
        .gids
        .iter()
        .max_by_key(|gid| (gid.protocol == Protocol::RoceV2, !gid.address.is_unicast_link_local()));
    let address = match gid.map(|gid| (gid.protocol, IpAddr::V6(gid.address).to_canonical())) {
        Some((Protocol::RoceV2, ip)) => format!("RoCE v2 at {ip}"),
        Some((Protocol::RoceV1, ip)) => format!("RoCE v1 at {ip}"),
        _ => format!("InfiniBand at LID {}", port.lid),
    };
    let place = if port.is_near { "" } else { ", on another memory node" };
    format!("active, {address}, {} Gb/s, MTU {}{place}", port.megabits as f32 / 1000.0, port.mtu)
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
