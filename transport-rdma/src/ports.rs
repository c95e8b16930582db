//! Finding this host's ports.

use std::{
    fs, io,
    net::{IpAddr, Ipv6Addr},
    path::{Path, PathBuf},
    sync::Arc,
};

use if_addrs::IfAddr;
use rankwire_transport_api::{
    finding::Finding,
    settings::{RdmaDevice, Settings},
};
use serde::{Deserialize, Serialize};

use crate::{
    pool::CHUNK,
    verbs::{Device, PortState},
};

const DOWN: &str = "it is down";
const LEFT_OUT: &str = "left out by RANKWIRE_RDMA_DEVICES";
const SYSFS: &str = "/sys/class/infiniband";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Protocol {
    InfiniBand,
    RoceV1,
    RoceV2,
}

/// One of a port's addresses.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Gid {
    pub index: u8,
    pub address: Ipv6Addr,
    /// How many leading bits its subnet shares.
    pub prefix: u8,
    pub protocol: Protocol,
}

/// An active port, as both ends of a link know it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Port {
    /// Such as `mlx5_0:1`.
    pub name: String,
    pub number: u8,
    pub lid: u16,
    pub needs_routing_header: bool,
    pub gids: Vec<Gid>,
    pub mtu: u32,
    pub megabits: u32,
    pub read_depth: u8,
    /// Whether it is attached to the memory node of the cores on which the rank runs.
    pub is_near: bool,
}

/// What there is on this host.
#[derive(Default)]
pub struct Survey {
    /// Nearest first, and then fastest.
    pub usable: Vec<(Arc<Device>, Port)>,
    /// What was left out, and why.
    pub others: Vec<Finding>,
    /// Whether the host has nothing to do with RDMA, and nobody asked for it.
    is_bare: bool,
}

impl Survey {
    pub fn take(settings: &Settings) -> Self {
        let (mut survey, wanted) = (Self::default(), &settings.rdma_devices);
        let devices =
            Device::all(|name| wanted.is_empty() || wanted.iter().any(|it| it.name == name));
        if !devices.as_ref().is_ok_and(|devices| !devices.is_empty()) {
            survey.explain_absence(devices.err(), settings);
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
                Some(Ok(device)) => (1..=device.ports)
                    .for_each(|number| survey.add_port(&device, number, is_wanted(number))),
                Some(Err(error)) => {
                    let remedy = if error.kind() == io::ErrorKind::Unsupported {
                        "Leave rdma out of RANKWIRE_TRANSPORTS, or name other devices in RANKWIRE_RDMA_DEVICES"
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
        survey.usable.sort_by_key(|(_, port)| (!port.is_near, u32::MAX - port.megabits));
        survey
    }

    fn explain_absence(&mut self, error: Option<io::Error>, settings: &Settings) {
        let detail = match &error {
            None => "libibverbs finds no device".to_owned(),
            Some(error) => crate::os::reason_for_no_devices(error)
                .map_or_else(|| format!("libibverbs cannot list devices: {error}"), String::from),
        };
        let in_kernel = fs::read_dir(SYSFS).is_ok_and(|mut entries| entries.next().is_some());
        self.is_bare = !in_kernel && settings.rdma_devices.is_empty();
        self.others.push(if self.is_bare {
            Finding::fact("devices", detail)
        } else if in_kernel {
            let remedy = "Install libibverbs and its providers (ibverbs-providers or rdma-core), \
                          and give a container access to /dev/infiniband";
            Finding::problem("devices", format!("the kernel has a device, but {detail}"), remedy)
        } else {
            Finding::problem("devices", detail, "Load its driver, or unset RANKWIRE_RDMA_DEVICES")
        });
    }

    fn add_port(&mut self, device: &Arc<Device>, number: u8, is_wanted: bool) {
        let name = format!("{}:{number}", device.name);
        let around = "or name other ports in RANKWIRE_RDMA_DEVICES";
        let problem =
            |detail: &str, remedy| Finding::problem(&name, detail, format!("{remedy}, {around}"));
        let finding = match device.port(number) {
            _ if !is_wanted => Finding::fact(&name, LEFT_OUT),
            Err(error) => problem(&error.to_string(), "Look for its driver in the kernel's log"),
            Ok(state) if !state.is_active => {
                problem(DOWN, "Check its cable, and its interface or subnet manager")
            }
            Ok(state) if (state.largest_message as usize) < CHUNK => problem(
                &format!("its largest message has only {} bytes", state.largest_message),
                "Update its firmware",
            ),
            Ok(state) => match describe(device, number, &state) {
                port if port.gids.is_empty() => {
                    problem("it has no GID here", "Give its interface an IP address")
                }
                port => return self.usable.push((device.clone(), port)),
            },
        };
        self.others.push(finding);
    }

    /// Fails unless some port is usable.
    pub fn require_port(&self) -> io::Result<()> {
        if !self.usable.is_empty() {
            return Ok(());
        }
        let reasons =
            self.others.iter().filter_map(|Finding { subject, detail, remedy }| match remedy {
                Some(remedy) => Some(format!("{subject}: {detail}. {remedy}")),
                None => self.is_bare.then(|| detail.clone()),
            });
        let kind = if self.is_bare { io::ErrorKind::Unsupported } else { io::ErrorKind::NotFound };
        Err(io::Error::new(kind, reasons.collect::<Vec<_>>().join("; ")))
    }
}

fn read(path: PathBuf) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().to_owned()
}

fn describe(device: &Device, number: u8, state: &PortState) -> Port {
    let folder = Path::new(SYSFS).join(&device.name);
    let port = folder.join(format!("ports/{number}"));
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    let prefix_of = |address: Ipv6Addr| {
        let ip = IpAddr::V6(address).to_canonical();
        match interfaces.iter().find(|interface| interface.ip() == ip).map(|it| &it.addr) {
            Some(IfAddr::V4(found)) => 96 + found.prefixlen,
            Some(IfAddr::V6(found)) => found.prefixlen,
            None if ip.is_ipv4() => 96 + 24,
            None => 64,
        }
    };
    // A container sees only its own entries, which may lie anywhere in the table.
    let entries = if state.is_ethernet { state.gids } else { 1 };
    let gids = (0..=u8::MAX).take(entries).filter_map(|index| {
        let address = device.gid(number, index)?.into();
        let protocol = match &*read(port.join(format!("gid_attrs/types/{index}"))) {
            _ if !state.is_ethernet => Protocol::InfiniBand,
            "RoCE v2" => Protocol::RoceV2,
            _ => Protocol::RoceV1,
        };
        Some(Gid { index, address, prefix: prefix_of(address), protocol })
    });
    let gigabits = read(port.join("rate")).split(' ').next().and_then(|it| it.parse::<f32>().ok());
    let allowed = rankwire_transport_api::os::cores().allowed;
    let may_run_on = |core: usize| allowed.iter().any(|&it| usize::from(it) == core);
    Port {
        name: format!("{}:{number}", device.name),
        number,
        lid: state.lid,
        needs_routing_header: state.is_ethernet || state.needs_routing_header,
        gids: gids.collect(),
        mtu: state.mtu,
        megabits: (gigabits.unwrap_or(10.0) * 1000.0) as u32,
        read_depth: device.read_depth,
        is_near: is_near(&read(folder.join("device/local_cpulist")), may_run_on),
    }
}

/// Whether the rank may run on a core of a list such as `0-15,32-47`. Without a list, all is near.
fn is_near(cores: &str, may_run_on: impl Fn(usize) -> bool) -> bool {
    let mut cores = cores
        .split(',')
        .filter_map(|range| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            Some(first.parse().ok()?..=last.parse().ok()?)
        })
        .flatten()
        .peekable();
    cores.peek().is_none() || cores.any(may_run_on)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_port_is_near_the_cores_in_its_list() {
        let near = |cores, core| super::is_near(cores, |allowed| allowed == core);
        assert!(near("0-15,32-47", 47) && near("0-15,20", 20) && near("", 3));
        assert!(!near("0-15,32-47", 16));
    }
}
