//! What `rankwire doctor` says of this host's devices.

use std::io;

use cudarc::driver::{result, sys};
use rankwire_transport_api::finding::Finding;

use crate::{
    device::{can_access, uuid_of},
    driver::{self, check, failed},
};

/// The driver, each device, and the pairs of devices that have no peer access. It makes no context.
pub fn inspect() -> Vec<Finding> {
    devices().unwrap_or_else(|error| vec![Finding::fact("gpu", format!("unavailable: {error}"))])
}

fn devices() -> io::Result<Vec<Finding>> {
    let (count, mut version) = (driver::device_count()? as i32, 0);
    // SAFETY: the call only writes `version`.
    check("cuDriverGetVersion", unsafe { sys::cuDriverGetVersion(&mut version) })?;
    let summary = format!("CUDA {}.{}, {count} visible", version / 1000, version % 1000 / 10);
    let mut findings = vec![Finding::fact("gpu", summary)];
    let get = |ordinal| result::device::get(ordinal).map_err(failed("cuDeviceGet"));
    for ordinal in 0..count {
        let (device, subject) = (get(ordinal)?, format!("gpu {ordinal}"));
        let name = result::device::get_name(device).map_err(failed("cuDeviceGetName"))?;
        let uuid = hex::encode(uuid_of(device)?);
        findings.push(Finding::fact(&subject, format!("{name}, UUID {uuid}")));
        for other in (0..count).filter(|&other| other != ordinal) {
            if !can_access(device, get(other)?)? {
                let detail = format!(
                    "no peer access to gpu {other}, so their data is staged through the host"
                );
                let remedy =
                    "Give ranks that talk much devices that nvidia-smi topo -p2p r shows as OK";
                findings.push(Finding::problem(&subject, detail, remedy));
            }
        }
    }
    Ok(findings)
}
