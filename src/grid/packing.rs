//! Copying a halo's cells between the arrays and one packed buffer.
//!
//! That buffer holds the messages to the peers, then the cells that this rank needs of its own, and
//! then the messages from the peers. Each of those *parts* holds one field's cells after another's.

use std::{io, ops::Range};

use rankwire_transport_api::device::{DeviceBuffer, PackedLayout, Packer};

use super::regions::{Rows, Strided};

/// Places are those in a buffer for one field.
pub(super) struct Packing {
    /// Each peer, and where its message lies.
    pub sends: Vec<(usize, Range<usize>)>,
    pub receives: Vec<(usize, Range<usize>)>,
    own: Range<usize>,
    /// Where the messages from the peers begin, and end.
    pub incoming: Range<usize>,
    /// In the array's order. Two faces of the last axis share cache lines, which are then fetched once.
    packed: Vec<Placed>,
    unpacked: Vec<Placed>,
}

#[derive(Clone)]
struct Placed {
    cells: Strided,
    at: usize,
    part: Range<usize>,
}

/// One of the fields of an exchange.
#[derive(Clone, Copy)]
pub(super) struct Field {
    pub index: usize,
    pub of: usize,
}

impl Field {
    /// Where its cells begin in a `part`.
    #[inline]
    fn start_in(self, part: &Range<usize>) -> usize {
        part.start * self.of + part.len() * self.index
    }
}

impl Placed {
    #[inline]
    fn range(&self, field: Field) -> Range<usize> {
        let start = field.start_in(&self.part) + self.at - self.part.start;
        start..start + self.cells.row * self.cells.count
    }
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
        let own = lay_out(&own[0], &mut end, &mut packed);
        let receives = incoming
            .iter()
            .map(|(&peer, cells)| (peer, lay_out(cells, &mut end, &mut unpacked)))
            .collect();
        [&mut packed, &mut unpacked]
            .into_iter()
            .for_each(|all| all.sort_by_key(|it| it.cells.start));
        Self { sends, receives, incoming: own.end..end, own, packed, unpacked }
    }

    /// The same places, element by element, for so many `fields` of `array_len`.
    pub fn layout(&self, element_size: usize, array_len: usize, fields: usize) -> PackedLayout {
        let indices = |all: &[Placed]| {
            let mut all = all.to_vec();
            all.sort_by_key(|it| it.at);
            let cells = |Placed { cells: Strided { start, row, count, stride }, .. }| {
                (0..row * count).map(move |it| (start + it / row * stride + it % row) as u64)
            };
            all.into_iter().flat_map(cells).collect()
        };
        PackedLayout {
            element_size,
            array_len,
            packed: indices(&self.packed),
            unpacked: indices(&self.unpacked),
            len: self.incoming.end * fields,
        }
    }

    pub fn pack<T: Copy>(&self, array: &[T], field: Field, buffer: &mut [T]) {
        for placed in &self.packed {
            let Strided { start, row, stride, .. } = placed.cells;
            let (from, to) = (&array[start..], &mut buffer[placed.range(field)]);
            if row == 1 {
                to.iter_mut().enumerate().for_each(|(index, cell)| *cell = from[index * stride]);
            } else {
                to.chunks_exact_mut(row)
                    .enumerate()
                    .for_each(|(index, to)| to.copy_from_slice(&from[index * stride..][..row]));
            }
        }
    }

    pub fn unpack<T: Copy>(&self, buffer: &[T], field: Field, array: &mut [T]) {
        for placed in &self.unpacked {
            let Strided { start, row, stride, .. } = placed.cells;
            let (from, to) = (&buffer[placed.range(field)], &mut array[start..]);
            if row == 1 {
                from.iter().enumerate().for_each(|(index, cell)| to[index * stride] = *cell);
            } else {
                from.chunks_exact(row)
                    .enumerate()
                    .for_each(|(index, from)| to[index * stride..][..row].copy_from_slice(from));
            }
        }
    }

    pub fn pack_on_device(
        &self,
        packer: &mut dyn Packer,
        array: &dyn DeviceBuffer,
        field: Field,
    ) -> io::Result<()> {
        self.parts(&self.sends, 0..self.own.end, field)
            .try_for_each(|part| packer.pack(array, part.clone(), field.start_in(&part)))
    }

    pub fn unpack_on_device(
        &self,
        packer: &mut dyn Packer,
        array: &dyn DeviceBuffer,
        field: Field,
    ) -> io::Result<()> {
        let first = self.own.start;
        self.parts(&self.receives, first..self.incoming.end, field).try_for_each(|part| {
            packer.unpack(array, part.start - first..part.end - first, field.start_in(&part))
        })
    }

    /// What a kernel is launched for: `all` at once for a lone field, or else each of the `messages` and the own part.
    fn parts(
        &self,
        messages: &[(usize, Range<usize>)],
        all: Range<usize>,
        field: Field,
    ) -> impl Iterator<Item = Range<usize>> {
        let each = messages.iter().map(|it| it.1.clone()).chain([self.own.clone()]);
        each.filter(move |part| field.of > 1 && !part.is_empty())
            .chain((field.of == 1).then_some(all))
    }
}

/// Gives `cells` the places from `end` on, and returns those.
fn lay_out(cells: &[Strided], end: &mut usize, placed: &mut Vec<Placed>) -> Range<usize> {
    let part = *end..*end + cells.iter().map(|it| it.row * it.count).sum::<usize>();
    for &cells in cells {
        placed.push(Placed { cells, at: *end, part: part.clone() });
        *end += cells.row * cells.count;
    }
    part
}
