//! The environment variables, which the crate's documentation describes.

use std::{env, sync::LazyLock, time::Duration};

use crate::status::violation;

pub(crate) struct Settings {
    /// The physical device behind each ordinal.
    pub visible: Vec<u8>,
    pub memory_bytes: usize,
    pub init_error: u32,
    pub refuse_ipc: bool,
    pub peer_access: bool,
    pub pools: bool,
    pub dma_buf: bool,
    pub peer_memory: bool,
    pub synchronizing_calls: bool,
    pub faulting_kernels: bool,
    pub delay: Duration,
    pub kill_at_copy: u64,
    pub flip_at_copy: u64,
    pub fault_min_bytes: usize,
    pub max_context_syncs: u64,
}

pub(crate) static SETTINGS: LazyLock<Settings> = LazyLock::new(|| Settings {
    visible: visible_devices(number("DEVICES", 2)),
    memory_bytes: number::<usize>("MEMORY_MIB", 8192) << 20,
    init_error: number("INIT_ERROR", 0),
    refuse_ipc: switch("REFUSE_IPC"),
    peer_access: !switch("NO_PEER_ACCESS"),
    pools: !switch("NO_POOLS"),
    dma_buf: switch("DMA_BUF"),
    peer_memory: switch("PEER_MEMORY"),
    synchronizing_calls: switch("SYNCHRONIZING_CALLS"),
    faulting_kernels: switch("FAULTING_KERNELS"),
    delay: Duration::from_millis(number("DELAY_MS", 0)),
    kill_at_copy: number("KILL_AT_COPY", 0),
    flip_at_copy: number("FLIP_AT_COPY", 0),
    fault_min_bytes: number("FAULT_MIN_BYTES", 0),
    max_context_syncs: number("MAX_CONTEXT_SYNCS", u64::MAX),
});

fn number<T: std::str::FromStr>(name: &str, default: T) -> T {
    env::var(format!("CUDA_STANDIN_{name}")).map_or(default, |text| {
        text.parse().unwrap_or_else(|_| violation!("CUDA_STANDIN_{name}={text} is no valid number"))
    })
}

fn switch(name: &str) -> bool {
    number::<u32>(name, 0) != 0
}

pub(crate) fn uuid(physical: u8) -> [u8; 16] {
    [physical; 16]
}

/// As in the real driver, the list ends at its first entry that names no device.
fn visible_devices(count: u8) -> Vec<u8> {
    let Ok(list) = env::var("CUDA_VISIBLE_DEVICES") else { return (0..count).collect() };
    let find = |entry: &str| match entry.strip_prefix("GPU-") {
        Some(prefix) => (0..count).find(|&physical| {
            let digits = format!("{:032x}", u128::from_be_bytes(uuid(physical)));
            digits.starts_with(&prefix.replace('-', ""))
        }),
        None => entry.parse().ok().filter(|&physical| physical < count),
    };
    list.split(',').map_while(|entry| find(entry.trim())).collect()
}
