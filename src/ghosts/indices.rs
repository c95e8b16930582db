//! Where the elements that go to a neighbour, or come from it, lie in the caller's array.

use std::{collections::HashSet, ops::Range};

use bytemuck::Pod;
use rankwire_collectives::Reduction;

/// The most elements that are reduced in one step.
pub(super) const STEP: usize = 512;

pub(super) enum Indices {
    /// As when ghosts are sorted by their owner.
    Run(Range<usize>),
    /// Packing is bound by memory, and narrow indices take less of it.
    Narrow(Vec<u32>),
    Wide(Vec<usize>),
}

impl Indices {
    pub fn new(list: Vec<usize>) -> Self {
        let first = list.first().copied().unwrap_or(0);
        let run = first..first.saturating_add(list.len());
        if run.clone().eq(list.iter().copied()) {
            return Self::Run(run);
        }
        let narrow: Result<_, _> = list.iter().map(|&index| u32::try_from(index)).collect();
        narrow.map_or(Self::Wide(list), Self::Narrow)
    }

    /// Fills `packed` with the elements at the indices from number `start` on.
    pub fn pack<T: Copy>(&self, start: usize, array: &[T], packed: &mut [T]) {
        match self {
            Self::Run(run) => packed.copy_from_slice(&array[run.start + start..][..packed.len()]),
            Self::Narrow(list) => packed
                .iter_mut()
                .zip(&list[start..])
                .for_each(|(to, &index)| *to = array[index as usize]),
            Self::Wide(list) => {
                packed.iter_mut().zip(&list[start..]).for_each(|(to, &index)| *to = array[index])
            }
        }
    }

    pub fn unpack<T: Copy>(&self, start: usize, packed: &[T], array: &mut [T]) {
        match self {
            Self::Run(run) => array[run.start + start..][..packed.len()].copy_from_slice(packed),
            Self::Narrow(list) => packed
                .iter()
                .zip(&list[start..])
                .for_each(|(from, &index)| array[index as usize] = *from),
            Self::Wide(list) => {
                packed.iter().zip(&list[start..]).for_each(|(from, &index)| array[index] = *from)
            }
        }
    }

    /// Combines `packed` into the array, in those `steps`. Returns whether an element has overflowed.
    pub fn reduce<T: Pod>(
        &self,
        steps: &[usize],
        mut packed: &[T],
        array: &mut [T],
        reduction: Reduction<'_>,
        spare: &mut [T],
    ) -> bool {
        let (mut start, mut has_overflowed) = (0, false);
        for &len in steps {
            let (totals, terms) = (&mut spare[..len], packed.split_off(..len).unwrap_or_default());
            self.pack(start, array, totals);
            has_overflowed |=
                reduction.accumulate(bytemuck::cast_slice_mut(totals), bytemuck::cast_slice(terms));
            self.unpack(start, totals, array);
            start += len;
        }
        has_overflowed
    }
}

/// The lengths of the runs that `list` is reduced in. No index comes twice in one.
pub(super) fn steps(list: &[usize]) -> Vec<usize> {
    let (mut steps, mut seen) = (Vec::new(), HashSet::new());
    for index in list {
        if seen.len() == STEP || seen.contains(index) {
            steps.push(seen.drain().count());
        }
        seen.insert(index);
    }
    steps.push(seen.len());
    steps
}
