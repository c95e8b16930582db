//! Copying a halo's cells between the array and one packed buffer.
//!
//! That buffer holds the messages to the peers, then the cells that this rank needs of its own, and
//! then the messages from the peers.

use std::ops::Range;

use rankwire_transport_api::device::PackedLayout;

use super::regions::{Rows, Strided};

pub(super) struct Packing {
    /// Each peer, and where its message lies.
    pub sends: Vec<(usize, Range<usize>)>,
    pub receives: Vec<(usize, Range<usize>)>,
    /// Where the messages from the peers begin, and end.
    pub incoming: Range<usize>,
    /// Each with its place in the buffer, in the array's order. Two faces of the last axis share cache
    /// lines, which are then fetched once.
    packed: Vec<(Strided, usize)>,
    unpacked: Vec<(Strided, usize)>,
}

impl Packing {
    pub fn new(rank: usize, mut outgoing: Rows, mut incoming: Rows) -> Self {
        let own = [&mut outgoing, &mut incoming].map(|rows| rows.remove(&rank).unwrap_or_default());
        let (mut packed, mut unpacked, mut end) = (Vec::new(), Vec::new(), 0);
        let sends = outgoing
            .iter()
            .map(|(&peer, cells)| (peer, lay_out(cells, &mut end, &mut packed)))
            .collect();
        lay_out(&own[1], &mut end.clone(), &mut unpacked);
        let first = lay_out(&own[0], &mut end, &mut packed).end;
        let receives = incoming
            .iter()
            .map(|(&peer, cells)| (peer, lay_out(cells, &mut end, &mut unpacked)))
            .collect();
        [&mut packed, &mut unpacked]
            .into_iter()
            .for_each(|all| all.sort_by_key(|(cells, _)| cells.start));
        Self { sends, receives, incoming: first..end, packed, unpacked }
    }

    /// The same places, element by element, for an array of `array_len`.
    pub fn layout(&self, element_size: usize, array_len: usize) -> PackedLayout {
        let indices = |all: &[(Strided, usize)]| {
            let mut all = all.to_vec();
            all.sort_by_key(|&(_, at)| at);
            let cells = |(Strided { start, row, count, stride }, _)| {
                (0..row * count).map(move |it| (start + it / row * stride + it % row) as u64)
            };
            all.into_iter().flat_map(cells).collect()
        };
        PackedLayout {
            element_size,
            array_len,
            packed: indices(&self.packed),
            unpacked: indices(&self.unpacked),
            len: self.incoming.end,
        }
    }

    pub fn pack<T: Copy>(&self, field: &[T], buffer: &mut [T]) {
        for &(Strided { start, row, count, stride }, at) in &self.packed {
            let (from, to) = (&field[start..], &mut buffer[at..at + row * count]);
            if row == 1 {
                to.iter_mut().enumerate().for_each(|(index, cell)| *cell = from[index * stride]);
            } else {
                to.chunks_exact_mut(row)
                    .enumerate()
                    .for_each(|(index, to)| to.copy_from_slice(&from[index * stride..][..row]));
            }
        }
    }

    pub fn unpack<T: Copy>(&self, buffer: &[T], field: &mut [T]) {
        for &(Strided { start, row, count, stride }, at) in &self.unpacked {
            let (from, to) = (&buffer[at..at + row * count], &mut field[start..]);
            if row == 1 {
                from.iter().enumerate().for_each(|(index, cell)| to[index * stride] = *cell);
            } else {
                from.chunks_exact(row)
                    .enumerate()
                    .for_each(|(index, from)| to[index * stride..][..row].copy_from_slice(from));
            }
        }
    }
}

/// Gives `cells` the places from `end` on, and returns those.
fn lay_out(cells: &[Strided], end: &mut usize, placed: &mut Vec<(Strided, usize)>) -> Range<usize> {
    let start = *end;
    for &cells in cells {
        placed.push((cells, *end));
        *end += cells.row * cells.count;
    }
    start..*end
}
