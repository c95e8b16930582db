//! Which NICs are near the rank's cores, and which are nearest to a GPU.

use std::{
    fs,
    path::{Path, PathBuf},
};

const PCI_DEVICES: &str = "/sys/bus/pci/devices";

pub fn read(path: PathBuf) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().to_owned()
}

/// The folder of the device at a PCI address. Its path names the bridges above it.
pub fn pci_folder(address: &str) -> Option<PathBuf> {
    Path::new(PCI_DEVICES).join(address).canonicalize().ok()
}

/// Whether the rank may run on a core of the device's memory node. Where that is unknown, all is near.
pub fn is_near_the_cores(device: Option<&Path>) -> bool {
    let allowed = rankwire_transport_api::os::cores().allowed;
    let cores = device.map(|device| read(device.join("local_cpulist"))).unwrap_or_default();
    has_any(&cores, |core| allowed.iter().any(|&it| usize::from(it) == core))
}

/// For a list such as `0-15,32-47`.
fn has_any(cores: &str, may_run_on: impl Fn(usize) -> bool) -> bool {
    let range = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    let mut cores = cores.split(',').filter_map(range).flatten().peekable();
    cores.peek().is_none() || cores.any(may_run_on)
}

/// Which `nics` share the most bridges with `gpu`, or failing that its memory node. If it is unknown, all do.
pub fn nearest<'a>(gpu: Option<&Path>, nics: impl Iterator<Item = Option<&'a Path>>) -> Vec<bool> {
    let closeness = |nic: Option<&Path>| {
        let (gpu, nic) = (gpu?, nic?);
        let bridges = gpu.components().zip(nic.components()).take_while(|(a, b)| a == b).count();
        Some((bridges, read(gpu.join("numa_node")) == read(nic.join("numa_node"))))
    };
    let all: Vec<_> = nics.map(closeness).collect();
    all.iter().map(|it| Some(it) == all.iter().max()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_near_the_cores_in_its_list() {
        let near = |cores, core| has_any(cores, |allowed| allowed == core);
        assert!(near("0-15,32-47", 15) && near("0-15,32-47", 32) && near("7", 7) && near("", 3));
        assert!(!near("0-15,32-47", 16) && !near("7", 8));
    }

    /// For each GPU, its nearest NICs. A device is its path below `/sys/devices`, and its memory node.
    fn choices(gpus: &[(String, usize)], nics: &[(String, usize)]) -> Vec<Vec<usize>> {
        let root = tempfile::tempdir().unwrap();
        let make = |(path, node): &(String, usize)| {
            let folder = root.path().join(path);
            fs::create_dir_all(&folder)
                .and_then(|()| fs::write(folder.join("numa_node"), format!("{node}\n")))
                .unwrap();
            folder
        };
        let nics: Vec<_> = nics.iter().map(make).collect();
        let choose = |gpu: PathBuf| {
            let is_nearest = nearest(Some(&gpu), nics.iter().map(|nic| Some(&**nic)));
            (0..nics.len()).filter(|&nic| is_nearest[nic]).collect()
        };
        gpus.iter().map(make).map(choose).collect()
    }

    /// As AWS describes p4d.24xlarge: under each socket, two groups of two GPUs and one NIC.
    #[test]
    fn eight_gpus_share_four_nics() {
        let buses = [("10", 0), ("20", 0), ("90", 1), ("a0", 1)];
        let at =
            |slot| buses.map(|(bus, node)| (format!("pci0000:{bus}/0000:{bus}:{slot}.0"), node));
        let gpus = [at("1c"), at("1d")].concat();
        assert_eq!(choices(&gpus, &at("1b")), [[0], [1], [2], [3], [0], [1], [2], [3]]);
    }

    /// As it describes p5.48xlarge: behind each of eight switches, one GPU and four NICs.
    #[test]
    fn a_gpu_takes_the_four_nics_of_its_switch() {
        let behind = |switch: usize, port: usize| {
            let bus = 0x45 + 0x11 * switch;
            (
                format!(
                    "pci0000:{:x}/0000:{:x}:00.0/0000:{bus:x}:00.0/0000:{:x}:0{port}.0/0000:{:x}:00.0",
                    bus - 1,
                    bus - 1,
                    bus + 1,
                    bus + 10 + port
                ),
                switch / 4,
            )
        };
        let nics = Vec::from_iter((0..32).map(|nic| behind(nic / 4, nic % 4)));
        let chosen = choices(&Vec::from_iter((0..8).map(|switch| behind(switch, 4))), &nics);
        assert_eq!(chosen, Vec::from_iter((0..8).map(|gpu| Vec::from_iter(4 * gpu..4 * gpu + 4))));
    }

    /// As Azure describes NDv4, whose guests see no switch: two GPUs and two NICs on each of four nodes.
    #[test]
    fn without_a_common_bridge_the_memory_node_decides() {
        let at = |domain: usize, node| {
            (
                format!(
                    "LNXSYSTM:00/ACPI0004:00/VMBUS:00/{domain}/pci{domain:04x}:00/{domain:04x}:00:00.0"
                ),
                node,
            )
        };
        let nics = Vec::from_iter((0..8).map(|nic| at(0x101 + nic, nic / 2)));
        assert_eq!(choices(&[at(1, 0), at(4, 1), at(0xb, 2)], &nics), [[0, 1], [2, 3], [4, 5]]);
        assert_eq!(nearest(None, [None, Some(Path::new("/"))].into_iter()), [true; 2]);
    }
}
