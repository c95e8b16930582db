//! The processor's layout.

use std::collections::BTreeMap;
use std::{fs, io};

use rustix::thread::{CpuSet, sched_getaffinity};

/// The cores that this process may use, socket by socket, each as the list of its hardware threads.
pub fn usable() -> io::Result<Vec<Vec<usize>>> {
    let allowed = sched_getaffinity(None)?;
    let mut cores = BTreeMap::<_, Vec<usize>>::new();
    for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)) {
        let socket = first_number(cpu, "physical_package_id");
        // Some sandboxes hide the topology: each CPU then counts as a core.
        let first_sibling = first_number(cpu, "thread_siblings_list").unwrap_or(cpu);
        cores.entry((socket, first_sibling)).or_default().push(cpu);
    }
    Ok(cores.into_values().collect())
}

fn first_number(cpu: usize, file: &str) -> Option<usize> {
    let text =
        fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/{file}")).ok()?;
    text.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}
