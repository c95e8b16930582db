//! A queue in order of ticket, from which any entry can leave in logarithmic time.

use std::{collections::VecDeque, io};

/// An entry that leaves from the middle leaves a hole. Neither end is ever one.
pub(crate) struct Queue<T> {
    slots: VecDeque<(u64, Option<T>)>,
    holes: usize,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self { slots: VecDeque::new(), holes: 0 }
    }
}

impl<T> Queue<T> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    /// `ticket` must be greater than all that are queued.
    #[inline]
    pub fn push(&mut self, ticket: u64, value: T) {
        self.slots.push_back((ticket, Some(value)));
    }

    /// Makes room for one more entry, if there is memory.
    pub fn try_reserve(&mut self) -> io::Result<()> {
        Ok(self.slots.try_reserve(1)?)
    }

    /// Takes any ticket that is not queued.
    pub fn insert(&mut self, ticket: u64, value: T) {
        match self.slots.binary_search_by_key(&ticket, |slot| slot.0) {
            Ok(index) => (self.slots[index].1, self.holes) = (Some(value), self.holes - 1),
            Err(index) => self.slots.insert(index, (ticket, Some(value))),
        }
    }

    #[inline]
    pub fn first(&self) -> Option<u64> {
        Some(self.slots.front()?.0)
    }

    pub fn last(&self) -> Option<u64> {
        Some(self.slots.back()?.0)
    }

    #[inline]
    pub fn front(&mut self) -> Option<&mut T> {
        self.slots.front_mut()?.1.as_mut()
    }

    #[inline]
    fn index_of(&self, ticket: u64) -> Option<usize> {
        if self.first()? == ticket { Some(0) } else { self.search(ticket) }
    }

    #[inline(never)]
    fn search(&self, ticket: u64) -> Option<usize> {
        self.slots.binary_search_by_key(&ticket, |slot| slot.0).ok()
    }

    #[inline]
    pub fn get(&mut self, ticket: u64) -> Option<&mut T> {
        let index = self.index_of(ticket)?;
        self.slots[index].1.as_mut()
    }

    #[inline(always)]
    pub fn remove(&mut self, ticket: u64) -> Option<T> {
        if self.holes == 0 && self.first()? == ticket {
            self.slots.pop_front()?.1
        } else {
            self.remove_among_holes(ticket)
        }
    }

    #[inline(never)]
    fn remove_among_holes(&mut self, ticket: u64) -> Option<T> {
        let index = self.index_of(ticket)?;
        let value = self.slots[index].1.take()?;
        self.holes += 1;
        let is_hole = |slot: &mut (u64, Option<T>)| slot.1.is_none();
        while self.slots.pop_front_if(is_hole).or_else(|| self.slots.pop_back_if(is_hole)).is_some()
        {
            self.holes -= 1;
        }
        if 2 * self.holes > self.slots.len() {
            self.slots.retain(|slot| slot.1.is_some());
            self.holes = 0;
        }
        Some(value)
    }

    pub fn pop(&mut self) -> Option<T> {
        self.remove(self.first()?)
    }

    pub fn iter(&mut self) -> impl Iterator<Item = (u64, &mut T)> {
        self.slots.iter_mut().filter_map(|(ticket, value)| Some((*ticket, value.as_mut()?)))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::Queue;

    #[test]
    fn it_acts_as_an_ordered_map_in_bounded_memory() {
        let mut random = fastrand::Rng::with_seed(5);
        let (mut queue, mut map) = (Queue::default(), BTreeMap::new());
        for value in 0..20_000 {
            let ticket = random.u64(..64);
            if random.bool() || map.contains_key(&ticket) {
                assert_eq!(queue.remove(ticket), map.remove(&ticket));
            } else {
                queue.insert(ticket, value);
                map.insert(ticket, value);
            }
            assert!(queue.iter().eq(map.iter_mut().map(|(&ticket, value)| (ticket, value))));
            assert_eq!(queue.first(), map.keys().next().copied());
            assert!(queue.slots.len() <= 2 * map.len());
        }
    }
}
