//! This host's network devices, as far as they have an address.

use std::{collections::BTreeMap, io};

use crate::os::Device;

pub fn all() -> io::Result<Vec<Device>> {
    let states = BTreeMap::from_iter(
        if_addrs::get_if_addrs()?.into_iter().map(|it| (it.name.clone(), it.is_oper_up())),
    );
    Ok(states
        .into_iter()
        .map(|(name, has_carrier)| Device {
            name,
            is_enabled: true,
            has_carrier,
            mtu: None,
            megabits: None,
        })
        .collect())
}
