//! Finding the NICs that only libfabric serves, without loading it.

use std::{fs, path::Path};

/// A kind of NIC that verbs cannot serve, or only slowly.
pub struct Fabric {
    /// What people call it.
    pub name: &'static str,
    /// libfabric's providers for it, the best first.
    pub providers: &'static [&'static str],
    /// Where the kernel lists its devices, and their driver.
    class: &'static str,
    driver: &'static str,
}

static FABRICS: [Fabric; 3] = [
    Fabric { name: "EFA", providers: &["efa"], class: "infiniband", driver: "efa" },
    Fabric { name: "Omni-Path", providers: &["opx", "psm2"], class: "infiniband", driver: "hfi1" },
    Fabric { name: "Slingshot", providers: &["cxi"], class: "cxi", driver: "cxi" },
];

impl Fabric {
    /// That of the `ofi` transport. It is tried before verbs, which Omni-Path has too, but slowly.
    pub const COST_NANOS: u32 = 1400;

    /// The one that this host has a device of.
    pub fn of_this_host() -> Option<&'static Self> {
        FABRICS.iter().find(|fabric| {
            let mut devices = fs::read_dir(Path::new("/sys/class").join(fabric.class))
                .into_iter()
                .flatten()
                .flatten();
            devices.any(|device| {
                let driver = fs::read_link(device.path().join("device/driver")).unwrap_or_default();
                driver
                    .file_name()
                    .is_some_and(|name| name.to_string_lossy().starts_with(fabric.driver))
            })
        })
    }
}
