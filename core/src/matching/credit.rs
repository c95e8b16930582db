//! Who may send how much.
//!
//! Each peer holds a little credit, against which it sends eagerly. A message that exceeds it needs
//! a rendezvous, and is cleared if it fits in the buffer. Unused credit does not count against that,
//! so that any one sender can fill the whole buffer. It is the most by which that can be overfilled.

use std::{
    collections::BTreeSet,
    mem,
    sync::atomic::Ordering::{Relaxed, SeqCst},
};

use rankwire_base::fork::Owner;

use crate::sync::{AtomicBool, AtomicUsize, Lock};

/// Charged per message for its bookkeeping, so that a flood of empty ones is bounded too.
const OVERHEAD: usize = 256;
const MOST_CREDIT_EACH: usize = 4 << 20;
const MOST_CREDIT: usize = 32 << 20;

#[inline]
pub(crate) fn cost(len: usize) -> usize {
    len.saturating_add(OVERHEAD)
}

/// The room for unexpected messages, which a rank's peers share. A message that is received
/// straight from its link does not touch it.
pub(crate) struct Budget {
    pub capacity: usize,
    full_credit: usize,
    /// Charged for messages that have not been received.
    used: AtomicUsize,
    /// The credit of all peers, as of each one's last refill.
    promised: AtomicUsize,
    /// The peers that wait for room, by the length of their shortest message.
    starved: Lock<BTreeSet<(usize, usize)>>,
    any_starved: AtomicBool,
}

impl Default for Budget {
    fn default() -> Self {
        Self::new(0, 1)
    }
}

impl Budget {
    pub fn new(capacity: usize, ranks: usize) -> Self {
        let full_credit = (MOST_CREDIT.min(capacity / 8) / ranks).min(MOST_CREDIT_EACH);
        let (used, promised, any_starved) = Default::default();
        let starved = Lock::new(BTreeSet::new(), Owner::current());
        Self { capacity, full_credit, used, promised, starved, any_starved }
    }

    pub fn fits(&self, len: usize) -> bool {
        self.used.load(SeqCst).saturating_add(len) <= self.capacity
    }

    pub fn charge_if_it_fits(&self, len: usize) -> bool {
        let charge =
            |used: usize| (used.saturating_add(len) <= self.capacity).then(|| used + cost(len));
        self.used.fetch_update(SeqCst, SeqCst, charge).is_ok()
    }

    pub fn charge(&self, len: usize) {
        self.used.fetch_add(cost(len), SeqCst);
    }

    /// Returns whether a peer waits for room.
    pub fn release(&self, len: usize) -> bool {
        self.used.fetch_sub(cost(len), SeqCst);
        self.any_starved.load(SeqCst)
    }

    /// Lists `peer` as waiting for `len` bytes, in place of what it `was` listed with.
    pub fn list_starved(&self, peer: usize, was: Option<usize>, len: usize) {
        let mut starved = self.starved.lock();
        was.inspect(|&was| _ = starved.remove(&(was, peer)));
        starved.insert((len, peer));
        self.any_starved.store(true, SeqCst);
        // Whichever of this and a `release` comes second sees the other, in a way that loom can check.
        self.used.fetch_add(0, SeqCst);
    }

    /// Takes a peer off that list whose message fits now.
    pub fn next_to_feed(&self) -> Option<usize> {
        let mut starved = self.starved.lock();
        self.any_starved.store(!starved.is_empty(), SeqCst);
        starved.first().filter(|(len, _)| self.fits(*len))?;
        starved.pop_first().map(|(_, peer)| peer)
    }
}

/// The credit between this rank and one peer.
#[derive(Default)]
pub(crate) struct Account {
    /// What this rank may send to the peer.
    credit: usize,
    /// What the peer may send to this rank.
    promised: usize,
    /// What the budget takes that to be.
    booked: usize,
}

impl Account {
    #[inline]
    pub fn spend(&mut self, len: usize) -> bool {
        self.credit.checked_sub(cost(len)).map(|rest| self.credit = rest).is_some()
    }

    pub fn earn(&mut self, amount: usize) {
        self.credit = self.credit.saturating_add(amount);
    }

    /// Books an eager message of the peer. False if its credit did not cover it.
    #[inline]
    pub fn redeem(&mut self, len: usize) -> bool {
        self.promised.checked_sub(cost(len)).map(|rest| self.promised = rest).is_some()
    }

    /// What to add to the peer's credit now, if it runs low and there is room.
    #[inline(always)]
    pub fn top_up(&mut self, budget: &Budget) -> Option<usize> {
        if self.promised >= budget.full_credit / 2 { None } else { self.refill(budget) }
    }

    fn refill(&mut self, budget: &Budget) -> Option<usize> {
        let others = budget.promised.load(Relaxed).saturating_sub(self.booked);
        let free =
            budget.capacity.saturating_sub(budget.used.load(Relaxed) + others + self.promised);
        // Crumbs would cost a frame per message.
        let amount = Some(free.min(budget.full_credit - self.promised))
            .filter(|&amount| amount >= budget.full_credit / 4);
        self.promised += amount.unwrap_or(0);
        budget.promised.fetch_add(self.promised.wrapping_sub(self.booked), Relaxed);
        self.booked = self.promised;
        amount
    }

    pub fn close(&mut self, budget: &Budget) {
        budget.promised.fetch_sub(mem::take(self).booked, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn greedy_senders_fill_the_buffer_and_overfill_it_by_an_eighth_at_most() {
        let mut model = loom::model::Builder::new();
        model.max_branches = 100_000;
        (0..100).for_each(|seed| {
            model.check(move || {
                let mut random = fastrand::Rng::with_seed(seed);
                let (capacity, ranks) = (random.usize(..1 << 22), random.usize(1..9));
                let (budget, mut queued) = (Budget::new(capacity, ranks), Vec::new());
                let mut accounts: Vec<_> = (0..ranks).map(|_| Account::default()).collect();
                for _ in 0..2000 {
                    let (account, scale) = (&mut accounts[random.usize(..ranks)], random.u32(..20));
                    let len = random.usize(..=1 << scale);
                    account.top_up(&budget);
                    let stored: usize = queued.iter().map(|len| len + OVERHEAD).sum();
                    if account.redeem(len) {
                        budget.charge(len);
                        queued.push(len);
                    } else if budget.charge_if_it_fits(len) {
                        queued.push(len);
                    } else {
                        assert!(stored + len > capacity, "a message that fits was made to wait");
                        queued.pop().into_iter().for_each(|len| _ = budget.release(len));
                    }
                    assert!(stored <= capacity + capacity / 8 + OVERHEAD);
                }
            })
        });
    }

    /// Each of two threads goes on as the engine does, and one of them must see the other.
    #[test]
    fn a_peer_that_is_listed_while_room_is_freed_is_fed() {
        loom::model(|| {
            let budget = std::sync::Arc::new(Budget::new(1000, 2));
            budget.charge(600);
            let other = budget.clone();
            let freeing = loom::thread::spawn(move || {
                other.release(600).then(|| other.next_to_feed()).flatten()
            });
            budget.list_starved(1, None, 600);
            let fed = [budget.next_to_feed(), freeing.join().unwrap()];
            assert_eq!(Vec::from_iter(fed.into_iter().flatten()), [1]);
        });
    }
}
