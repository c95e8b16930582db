//! What `/sys` says of the hardware threads.

use std::{fs, io, path::Path};

use rustix::thread::{CpuSet, sched_getaffinity};

use crate::os::Cpu;

/// Those that this process may use.
pub fn usable_cpus() -> io::Result<Vec<Cpu>> {
    let allowed = sched_getaffinity(None)?;
    Ok(read_cpus(Path::new("/"), (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu))))
}

/// Reads the `sys` folder in `root`.
pub fn read_cpus(root: &Path, cpus: impl Iterator<Item = usize>) -> Vec<Cpu> {
    cpus.map(|cpu| read_cpu(&root.join(format!("sys/devices/system/cpu/cpu{cpu}")), cpu)).collect()
}

/// Of a mask such as `00000003,00000000`.
fn lowest_bit(mask: &str) -> Option<usize> {
    let mut digits = mask.chars().rev().filter_map(|letter| letter.to_digit(16)).enumerate();
    digits
        .find(|&(_, digit)| digit != 0)
        .map(|(at, digit)| 4 * at + digit.trailing_zeros() as usize)
}

fn read_cpu(folder: &Path, number: usize) -> Cpu {
    let text = |file: &str| fs::read_to_string(folder.join(file)).unwrap_or_default();
    let first = |file: &str| text(file).split(|c: char| !c.is_ascii_digit()).next()?.parse().ok();
    let mut caches = [None; 4];
    for index in (0..).map(|index| format!("cache/index{index}")) {
        let Some(level @ 1..): Option<usize> = first(&format!("{index}/level")) else { break };
        if level <= caches.len() && !text(&format!("{index}/type")).starts_with("Instruction") {
            // Some kernels for POWER have no list here.
            caches[level - 1] = lowest_bit(&text(&format!("{index}/shared_cpu_map")));
        }
    }
    let mut entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let node = entries.find_map(|it| it.file_name().to_str()?.strip_prefix("node")?.parse().ok());
    // Some sandboxes hide all this: each thread then counts as a core, of one socket.
    let core = first("topology/thread_siblings_list").or(Some(number));
    let socket = first("topology/core_siblings_list").or(Some(0));
    let [l1, l2, l3, _] = caches;
    [Some(number), core, l1, l2, l3, l3.or(l2).or(l1), node.or(Some(0)), socket]
}
