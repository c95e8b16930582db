//! Who may send how much. No I/O here.
//!
//! Each peer holds a small allowance, against which it sends at once. A message that exceeds it is
//! offered first, and granted if it fits in the buffer. Unused allowances do not count against
//! grants, so that any one sender can fill the whole buffer. They are the most by which it can be
//! overfilled.

/// Charged per message for its bookkeeping, so that a flood of empty ones is bounded too.
const OVERHEAD: usize = 256;
const LARGEST_ALLOWANCE: usize = 4 << 20;
const ALL_ALLOWANCES: usize = 32 << 20;

fn cost(len: usize) -> usize {
    len.saturating_add(OVERHEAD)
}

#[derive(Clone, Copy, Default)]
struct Account {
    /// What this rank may send to the peer.
    allowance: usize,
    /// What the peer may send to this rank.
    promised: usize,
}

pub(super) struct Credit {
    capacity: usize,
    full_allowance: usize,
    /// Charged for messages that have not been received.
    used: usize,
    promised: usize,
    accounts: Vec<Account>,
}

impl Credit {
    pub fn new(capacity: usize, ranks: usize) -> Self {
        let full_allowance = (ALL_ALLOWANCES.min(capacity / 8) / ranks).min(LARGEST_ALLOWANCE);
        let accounts = vec![Account::default(); ranks];
        Self { capacity, full_allowance, used: 0, promised: 0, accounts }
    }

    #[inline]
    pub fn can_spend(&self, peer: usize, len: usize) -> bool {
        self.accounts[peer].allowance >= cost(len)
    }

    #[inline]
    pub fn spend(&mut self, peer: usize, len: usize) {
        self.accounts[peer].allowance -= cost(len);
    }

    pub fn earn(&mut self, peer: usize, amount: usize) {
        let allowance = &mut self.accounts[peer].allowance;
        *allowance = allowance.saturating_add(amount);
    }

    /// Books a message that `peer` sent against its allowance. False if that did not cover it.
    #[inline]
    pub fn redeem(&mut self, peer: usize, len: usize) -> bool {
        let Some(rest) = self.accounts[peer].promised.checked_sub(cost(len)) else { return false };
        self.accounts[peer].promised = rest;
        self.promised -= cost(len);
        true
    }

    pub fn fits(&self, len: usize) -> bool {
        self.used.saturating_add(len) <= self.capacity
    }

    pub fn charge(&mut self, len: usize) {
        self.used += cost(len);
    }

    pub fn release(&mut self, len: usize) {
        self.used -= cost(len);
    }

    /// What to add to the allowance of `peer` now, if it runs low and there is room.
    #[inline(always)]
    pub fn top_up(&mut self, peer: usize) -> Option<usize> {
        if self.accounts[peer].promised >= self.full_allowance / 2 {
            None
        } else {
            self.refill(peer)
        }
    }

    fn refill(&mut self, peer: usize) -> Option<usize> {
        let promised = &mut self.accounts[peer].promised;
        let free = self.capacity.saturating_sub(self.used + self.promised);
        let amount = free.min(self.full_allowance - *promised);
        // Crumbs would cost a frame per message.
        if amount < self.full_allowance / 4 {
            return None;
        }
        *promised += amount;
        self.promised += amount;
        Some(amount)
    }

    pub fn forget(&mut self, peer: usize) {
        self.promised -= std::mem::take(&mut self.accounts[peer]).promised;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn greedy_senders_fill_the_buffer_and_overfill_it_by_an_eighth_at_most() {
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..200 {
            let (capacity, ranks) = (random.usize(..1 << 22), random.usize(1..9));
            let mut credit = Credit::new(capacity, ranks);
            let mut queued = Vec::new();
            for _ in 0..2000 {
                let (peer, scale) = (random.usize(..ranks), random.u32(..20));
                let len = random.usize(..=1 << scale);
                credit.top_up(peer);
                let stored: usize = queued.iter().map(|len| len + OVERHEAD).sum();
                if credit.redeem(peer, len) || credit.fits(len) {
                    credit.charge(len);
                    queued.push(len);
                } else {
                    assert!(stored + len > capacity, "a message that fits was made to wait");
                    queued.pop().into_iter().for_each(|len| credit.release(len));
                }
                assert!(stored <= capacity + capacity / 8 + OVERHEAD);
            }
        }
    }
}
