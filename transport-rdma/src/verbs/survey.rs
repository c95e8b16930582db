//! Finding this host's ports.

use std::{fs, io, net::IpAddr, path::Path, sync::Arc};

use rankwire_transport_api::{
    finding::Finding,
    settings::{RdmaDevice, Settings},
};

use super::{device::Device, sys};
use crate::{
    locality::{is_near_the_cores, read},
    pool::CHUNK,
    ports::{Gid, Port, Protocol},
    survey::{LEFT_OUT, Survey, Usable},
};

const DOWN: &str = "it is down";
const SYSFS: &str = "/sys/class/infiniband";
const FULL_MEMBER: u16 = 1 << 15;

pub fn survey(settings: &Settings) -> Survey {
    let (mut survey, wanted) = (Survey { pins: true, ..Survey::default() }, &settings.rdma_devices);
    let devices = Device::all(|name| wanted.is_empty() || wanted.iter().any(|it| it.name == name));
    if !devices.as_ref().is_ok_and(|devices| !devices.is_empty()) {
        explain_absence(&mut survey, devices.err(), settings);
        return survey;
    }
    let devices = devices.unwrap_or_default();
    for RdmaDevice { name, port } in wanted {
        let has_port = |device: &Arc<Device>| port.is_none_or(|port| port <= device.ports);
        if !devices
            .iter()
            .any(|(known, device)| known == name && device.iter().flatten().all(has_port))
        {
            let known: Vec<_> = devices.iter().map(|(name, _)| name.as_str()).collect();
            let port = port.map(|port| format!(":{port}")).unwrap_or_default();
            survey.others.push(Finding::problem(
                format!("{name}{port}"),
                "RANKWIRE_RDMA_DEVICES names it, but this host has no such port",
                format!("Choose among {}", known.join(",")),
            ));
        }
    }
    for (name, device) in devices {
        let is_wanted = |number| {
            let mut named = wanted.iter().filter(|wanted| wanted.name == name);
            wanted.is_empty() || named.any(|it| it.port.is_none_or(|port| port == number))
        };
        match device {
            None => survey.others.push(Finding::fact(&name, LEFT_OUT)),
            Some(Ok(device)) => {
                for number in 1..=device.ports {
                    match examine(&device, number, is_wanted(number), settings) {
                        Ok(usable) => survey.usable.push(usable),
                        Err(finding) => survey.others.push(finding),
                    }
                }
            }
            Some(Err(error)) => {
                let remedy = if error.kind() == io::ErrorKind::Unsupported {
                    "For EFA, build with the `ofi` feature. Or leave rdma out of RANKWIRE_TRANSPORTS, or name other devices in RANKWIRE_RDMA_DEVICES"
                } else {
                    "Give this user or container access to /dev/infiniband"
                };
                survey.others.push(Finding::problem(&name, error.to_string(), remedy));
            }
        }
    }
    // Many adapters have a second port that nobody has plugged in.
    if wanted.is_empty() && !survey.usable.is_empty() {
        survey.others.iter_mut().filter(|it| it.detail == DOWN).for_each(|it| it.remedy = None);
    }
    survey
}

fn explain_absence(survey: &mut Survey, error: Option<io::Error>, settings: &Settings) {
    let detail = match &error {
        None => "libibverbs finds no device".to_owned(),
        Some(error) if error.raw_os_error().is_none() => error.to_string(),
        Some(error) if error.raw_os_error() == Some(libc::ENOSYS) => {
            "the kernel has no RDMA device".to_owned()
        }
        Some(error) => format!("libibverbs cannot list devices: {error}"),
    };
    let in_kernel = fs::read_dir(SYSFS).is_ok_and(|mut entries| entries.next().is_some());
    survey.is_bare = !in_kernel && settings.rdma_devices.is_empty();
    survey.others.push(if survey.is_bare {
        Finding::fact("devices", detail)
    } else if in_kernel {
        let remedy = "Install libibverbs and its providers (ibverbs-providers or rdma-core), \
                          and give a container access to /dev/infiniband";
        Finding::problem("devices", format!("the kernel has a device, but {detail}"), remedy)
    } else {
        Finding::problem("devices", detail, "Load its driver, or unset RANKWIRE_RDMA_DEVICES")
    });
}

/// The port, or why it is left out.
fn examine(
    device: &Arc<Device>,
    number: u8,
    is_wanted: bool,
    settings: &Settings,
) -> Result<Usable, Finding> {
    let name = format!("{}:{number}", device.name);
    if !is_wanted {
        return Err(Finding::fact(name, LEFT_OUT));
    }
    let problem = |detail: String, remedy: &str| {
        let remedy = format!("{remedy}, or name other ports in RANKWIRE_RDMA_DEVICES");
        Finding::problem(&name, detail, remedy)
    };
    let state = device
        .port(number)
        .map_err(|error| problem(error.to_string(), "Look for its driver in the kernel's log"))?;
    if state.state != sys::PORT_ACTIVE {
        return Err(problem(DOWN.into(), "Check its cable, and its interface or subnet manager"));
    }
    if (state.max_msg_sz as usize) < CHUNK {
        let detail = format!("its largest message has only {} bytes", state.max_msg_sz);
        return Err(problem(detail, "Update its firmware"));
    }
    let keys =
        Vec::from_iter((0..state.pkey_tbl_len).map(|index| device.partition_key(number, index)));
    let port = describe(device, number, &state, settings);
    if port.gids.is_empty() {
        return Err(match settings.rdma_gid_index {
            Some(index) => {
                problem(format!("it has no GID {index}"), "Change RANKWIRE_RDMA_GID_INDEX")
            }
            None => problem("it has no GID here".into(), "Give its interface an IP address"),
        });
    }
    let Some(partition) = choose_partition(&keys, settings.rdma_pkey) else {
        let keys = keys.iter().filter(|&key| key & !FULL_MEMBER != 0);
        let keys = Vec::from_iter(keys.map(|key| format!("{key:#06x}")));
        let detail = format!("its partition keys are [{}]", keys.join(", "));
        return Err(problem(detail, "Name one of them in RANKWIRE_RDMA_PKEY"));
    };
    let most = device.most_connections;
    let detail = format!("{}, up to {most} connections", detail(&port, keys[partition]));
    Ok(Usable {
        device: device.clone(),
        port: Port { partition: partition as u16, ..port },
        detail,
    })
}

/// As UCX does: the first key of a full member, since two limited ones cannot talk, and else the first of any.
fn choose_partition(keys: &[u16], wanted: Option<u16>) -> Option<usize> {
    let fits = |key: u16| {
        key & !FULL_MEMBER != 0 && wanted.is_none_or(|wanted| key & !FULL_MEMBER == wanted)
    };
    keys.iter()
        .position(|&key| fits(key) && key & FULL_MEMBER != 0)
        .or_else(|| keys.iter().position(|&key| fits(key)))
}

fn describe(device: &Device, number: u8, state: &sys::PortAttr, settings: &Settings) -> Port {
    let (folder, is_ethernet) =
        (Path::new(SYSFS).join(&device.name), state.link_layer == sys::LINK_LAYER_ETHERNET);
    let (port, pci) =
        (folder.join(format!("ports/{number}")), folder.join("device").canonicalize().ok());
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    // A container sees only its own entries, which may lie anywhere in the table.
    let is_wanted = |&index: &u8| {
        settings.rdma_gid_index.map_or(is_ethernet || index == 0, |wanted| wanted == index)
    };
    let gids =
        (0..=u8::MAX).take(state.gid_tbl_len as usize).filter(is_wanted).filter_map(|index| {
            let address = device.gid(number, index)?.into();
            let protocol = match &*read(port.join(format!("gid_attrs/types/{index}"))) {
                _ if !is_ethernet => Protocol::InfiniBand,
                "RoCE v2" => Protocol::RoceV2,
                _ => Protocol::RoceV1,
            };
            Some(Gid::new(index, address, protocol, &interfaces))
        });
    let gigabits = read(port.join("rate")).split(' ').next().and_then(|it| it.parse::<f32>().ok());
    Port {
        name: format!("{}:{number}", device.name),
        number,
        lid: state.lid,
        needs_routing_header: is_ethernet
            || state.flags & sys::QPF_GRH_REQUIRED != 0
            || settings.rdma_gid_index.is_some(),
        gids: gids.collect(),
        mtu: 128 << state.active_mtu.clamp(1, 5),
        megabits: (gigabits.unwrap_or(10.0) * 1000.0) as u32,
        read_depth: device.read_depth,
        is_near: is_near_the_cores(pci.as_deref()),
        pci,
        ..Port::default()
    }
}

fn detail(port: &Port, partition_key: u16) -> String {
    let gid = port
        .gids
        .iter()
        .max_by_key(|gid| (gid.protocol == Protocol::RoceV2, !gid.address.is_unicast_link_local()));
    let address = match gid.map(|gid| (gid.protocol, IpAddr::V6(gid.address).to_canonical())) {
        Some((Protocol::RoceV2, ip)) => format!("RoCE v2 at {ip}"),
        Some((Protocol::RoceV1, ip)) => format!("RoCE v1 at {ip}"),
        _ => format!("InfiniBand at LID {} in partition {partition_key:#06x}", port.lid),
    };
    format!("active, {address}, {} Gb/s, MTU {}", port.megabits as f32 / 1000.0, port.mtu)
}

#[cfg(test)]
mod tests {
    use super::choose_partition;

    #[test]
    fn a_full_members_key_comes_before_a_limited_ones() {
        // As on Azure, whose default partition is limited.
        let keys = [0x7fff, 0, 0x8000, 0x8003, 0x8004];
        let chosen =
            [None, Some(4), Some(0x7fff), Some(5)].map(|wanted| choose_partition(&keys, wanted));
        assert_eq!(chosen, [Some(3), Some(4), Some(0), None]);
        assert_eq!(
            (choose_partition(&keys[..3], None), choose_partition(&keys[1..3], None)),
            (Some(0), None)
        );
    }
}
