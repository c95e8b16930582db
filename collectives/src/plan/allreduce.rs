//! The choice for an allreduce that is too long to ride on the agreement, and does not go by hosts.

use super::{Algorithm, MOST_RANKS_PAIRWISE, Plan, SEGMENT_IN_ROUNDS};

const CACHE_OF_A_CORE: usize = 2 << 20;

impl Plan {
    /// The segment in which to take the agreement's pattern again and again, if that is least work.
    pub fn segment_in_rounds(&self, element: usize) -> Option<usize> {
        let (riding, in_phases) = self.reduction_per_byte(&self.costs(), 2);
        let pays = self.tuning.algorithm.is_none() && self.shares_caches() && riding < in_phases;
        (pays && element <= SEGMENT_IN_ROUNDS)
            .then(|| (self.tuning.chunk.unwrap_or(SEGMENT_IN_ROUNDS) / element).max(1) * element)
    }

    /// The bulk algorithm for `len` bytes.
    pub fn bulk_allreduce(&self, len: usize, shared: bool, commutes: bool) -> Algorithm {
        // In place, each line that is in its owner's cache moves between cores twice: to be read,
        // and back to be overwritten.
        let is_cached = len <= CACHE_OF_A_CORE && self.copies_are_quick();
        match self.bulk_with_reuse(len / self.size, shared && !is_cached) {
            Algorithm::Pipeline if self.halving_beats_ring(len, commutes) => Algorithm::Halving,
            Algorithm::Pipeline if !commutes => Algorithm::Pairwise,
            algorithm => algorithm,
        }
    }

    /// Halving takes fewer steps. A ring reduces one chunk while the next travels, and has no guests,
    /// whose whole payload goes to a host and back. It cannot keep operands in order.
    fn halving_beats_ring(&self, len: usize, commutes: bool) -> bool {
        if self.tuning.algorithm.is_some() || self.size <= MOST_RANKS_PAIRWISE {
            return false;
        }
        let (costs, guests) = (self.costs(), usize::from(!self.size.is_power_of_two()));
        let saved = 2 * (self.size - 1 - self.size.ilog2() as usize - guests);
        let per_byte = costs.per_byte_reduced
            + guests as f32 * (2.0 * costs.per_byte_sent + costs.per_byte_reduced);
        !commutes || len as f32 * per_byte < Self::steps(&costs, saved, 1)
    }
}

#[cfg(test)]
mod tests {
    use rankwire_core::group::Placement;

    use super::*;
    use crate::Tuning;

    const MIB: usize = 1 << 20;

    fn on_one_host(size: usize, ranks_per_core: u16, copies_quickly: bool) -> Plan {
        let placement = Placement {
            one_host: true,
            shares_memory: true,
            copies_quickly,
            ranks_per_core,
            in_blocks: true,
            hosts: 1,
            most_on_a_host: size as u32,
        };
        Plan::new(size, placement, Tuning::default())
    }

    #[test]
    fn the_agreed_copy_speed_decides_and_not_this_process() {
        assert_eq!(on_one_host(2, 1, true).bulk_allreduce(MIB, false, true), Algorithm::Pairwise);
        assert_eq!(on_one_host(2, 1, false).bulk_allreduce(MIB, false, true), Algorithm::Direct);
    }

    #[test]
    fn an_element_that_would_fill_a_window_never_rides() {
        assert_eq!(on_one_host(8, 4, true).segment_in_rounds(4), Some(SEGMENT_IN_ROUNDS));
        assert_eq!(on_one_host(8, 4, true).segment_in_rounds(MIB), None);
    }
}
