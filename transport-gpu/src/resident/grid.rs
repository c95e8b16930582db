//! Cutting a call into launches, blocks and chunks. Every rank cuts a schedule alike.

use rankwire_transport_api::device::{DeviceRange, Schedule};

use super::layout::{Launch, MOST_BLOCKS, MOST_PARTS, MOST_SERVERS, Part, SLOT};

/// Less is not worth a block of its own.
const LEAST_CHUNK: usize = 16 << 10;
/// From here on, reading each peer's whole chunk costs more than a second meeting.
const SHARED_OUT_FROM: usize = 256 << 10;
const VECTOR: usize = 16;

pub(super) struct Grid {
    pub launch: Launch,
    pub blocks: usize,
    pub threads: usize,
}

/// A thread for each vector, and at least one for each rank.
fn threads_for(len: usize) -> usize {
    (len / VECTOR).next_power_of_two().clamp(32, 512)
}

/// For a kernel that only follows commands.
pub(super) fn serving(mut launch: Launch, buffers: &[DeviceRange]) -> Vec<Grid> {
    // It does not read these. Tools can tell by them what it works on.
    launch.parts.iter_mut().zip(buffers).for_each(|(part, buffer)| part.input = buffer.address());
    let len: usize = buffers.iter().map(|buffer| buffer.len()).sum();
    vec![Grid {
        launch,
        blocks: len.div_ceil(LEAST_CHUNK).clamp(1, MOST_SERVERS),
        threads: threads_for(len),
    }]
}

pub(super) fn running(launch: Launch, schedule: &Schedule) -> Vec<Grid> {
    let &Schedule { rank, size, inputs, most_inputs, ref sources, index, identity, .. } = schedule;
    let total: usize = schedule.parts.iter().map(|part| part.len).sum();
    let wanted =
        schedule.chunk.unwrap_or(total.div_ceil(MOST_BLOCKS).max(LEAST_CHUNK / most_inputs));
    let chunk = wanted.next_multiple_of(VECTOR).min(SLOT / most_inputs / VECTOR * VECTOR);
    let is_shared_out = schedule.is_shared_out
        && size > 2
        && (total >= SHARED_OUT_FROM || schedule.chunk.is_some());
    let launch = Launch {
        chunk: chunk as u64,
        share: if is_shared_out { chunk.div_ceil(size).next_multiple_of(VECTOR) as u64 } else { 0 },
        identity,
        rank: rank as u32,
        size: size as u32,
        inputs: inputs as u32,
        first: sources.start as u32,
        count: sources.len() as u32,
        index: index as u32,
        ..launch
    };
    let address = |range: DeviceRange| if range.is_empty() { 0 } else { range.address() };
    let grid = |number: usize| {
        let (mut launch, mut chunks) = (launch, 0);
        for (slot, part) in launch.parts.iter_mut().zip(&schedule.parts[number * MOST_PARTS..]) {
            *slot = Part {
                input: address(part.input),
                output: address(part.output),
                len: part.len as u64,
                first_block: chunks as u64,
            };
            (chunks, launch.part_count) =
                (chunks + part.len.div_ceil(chunk), launch.part_count + 1);
        }
        Grid {
            launch,
            blocks: chunks.clamp(1, MOST_BLOCKS),
            threads: threads_for(chunk.min(total)),
        }
    };
    (0..schedule.parts.len().div_ceil(MOST_PARTS).max(1)).map(grid).collect()
}
