//! The copies that one rank enqueues for a chunk: offering it, working on it, and collecting it.

use std::{io, ops::Range};

use rankwire_core::device::{DeviceRange, Lane};

use super::{
    layout::{Item, Kind, Layout},
    operands::{Operands, Side, Staging},
    routes::{Access, Route},
};
use crate::split;

pub(super) struct Worker<'a, 'b> {
    pub rank: usize,
    pub layout: Layout<'a>,
    pub routes: Vec<Route>,
    pub operands: &'a mut Operands<'b>,
    pub staging: Staging,
    /// `None` if this rank works in host memory. All its routes are then staged.
    pub ring: Option<DeviceRange>,
    /// A word on the device, which its kernels set if they overflow.
    pub overflow: Option<DeviceRange>,
    pub verify: bool,
}

impl Worker<'_, '_> {
    /// The items of a chunk that come to this rank, its own included.
    pub fn incoming(&self, kind: Kind, index: usize) -> Vec<Item> {
        let items = (0..self.routes.len()).map(|from| Item { kind, from, to: self.rank, index });
        items.filter(|&item| !self.layout.range(item).is_empty()).collect()
    }

    /// Those that it sends to others.
    pub fn outgoing(&self, kind: Kind, index: usize) -> Vec<Item> {
        let items = (0..self.routes.len()).map(|to| Item { kind, from: self.rank, to, index });
        items.filter(|&item| item.to != self.rank && !self.layout.range(item).is_empty()).collect()
    }

    /// Of those that go by this `access`, one for each slot.
    pub fn distinct(&self, kind: Kind, index: usize, access: Access) -> Vec<Item> {
        let mut items = self.outgoing(kind, index);
        items.retain(|item| self.routes[item.to].outbound == access);
        items.dedup_by_key(|item| self.layout.outgoing_number(*item));
        items
    }

    /// Where an item ends in this rank's output, unless it is only an operand.
    pub fn destination(&self, item: Item) -> Option<Range<usize>> {
        match item.kind {
            Kind::Result => Some(self.layout.range(item)),
            Kind::Piece => {
                let whole = self.layout.pattern.destination(item.from)?;
                Some(split::chunk(&whole, self.layout.chunk, item.index))
            }
        }
    }

    /// Where a peer's item can be read, unless it is staged.
    pub fn mapped(&self, item: Item) -> Option<DeviceRange> {
        let route = &self.routes[item.from];
        match route.input.filter(|_| item.kind == Kind::Piece) {
            Some(input) => Some(input.part(self.layout.range(item))),
            None => Some(route.ring?.part(self.layout.in_ring(item))),
        }
    }

    pub fn copy_input(
        &mut self,
        lane: Lane,
        to: DeviceRange,
        range: Range<usize>,
    ) -> io::Result<()> {
        let mut runs = self.operands.on_device(Side::Input, range).into_iter();
        runs.try_for_each(|(run, at)| {
            self.staging.workspace().copy(lane, to.part(at..at + run.len()), run)
        })
    }

    pub fn copy_to_output(
        &mut self,
        lane: Lane,
        range: Range<usize>,
        from: DeviceRange,
    ) -> io::Result<()> {
        let mut runs = self.operands.on_device(Side::Output, range).into_iter();
        runs.try_for_each(|(run, at)| {
            self.staging.workspace().copy(lane, run, from.part(at..at + run.len()))
        })
    }

    /// Puts this rank's pieces where their owners get them from.
    pub fn offer(&mut self, index: usize) -> io::Result<()> {
        let layout = self.layout;
        for piece in self.distinct(Kind::Piece, index, Access::Staged) {
            self.operands.fetch(
                layout.range(piece),
                &mut self.staging,
                layout.staged_out(piece).start,
            )?;
        }
        let Some(ring) = self.ring else {
            let own = Item { kind: Kind::Piece, from: self.rank, to: self.rank, index };
            return self.operands.fetch(
                layout.range(own),
                &mut self.staging,
                layout.staged_in(own).start,
            );
        };
        for piece in self.distinct(Kind::Piece, index, Access::Ring) {
            self.copy_input(Lane::Out, ring.part(layout.in_ring(piece)), layout.range(piece))?;
        }
        Ok(())
    }

    /// Uses the pieces that this rank owns.
    pub fn work(&mut self, index: usize) -> io::Result<()> {
        let pieces = self.incoming(Kind::Piece, index);
        match self.ring {
            _ if pieces.is_empty() => Ok(()),
            _ if self.layout.pattern.distinct_results() == 0 => {
                pieces.into_iter().try_for_each(|piece| self.place(piece))
            }
            Some(ring) => self.fold_on_device(ring, &pieces),
            None => self.fold_on_host(&pieces),
        }
    }

    /// Takes in the other owners' results.
    pub fn collect(&mut self, index: usize) -> io::Result<()> {
        let (results, rank) = (self.incoming(Kind::Result, index), self.rank);
        results
            .into_iter()
            .filter(|result| result.from != rank)
            .try_for_each(|result| self.place(result))
    }

    fn place(&mut self, item: Item) -> io::Result<()> {
        let Some(range) = self.destination(item) else { return Ok(()) };
        if let Some(mapped) = self.mapped(item) {
            return self.copy_to_output(Lane::In, range, mapped);
        }
        if item.from != self.rank || self.ring.is_none() {
            return self.operands.deliver(
                range,
                &mut self.staging,
                self.layout.staged_in(item).start,
            );
        }
        let mut runs = self.operands.on_device(Side::Input, self.layout.range(item)).into_iter();
        runs.try_for_each(|(run, at)| {
            self.copy_to_output(Lane::In, range.start + at..range.start + at + run.len(), run)
        })
    }

    pub async fn has_overflowed_on_device(&mut self) -> io::Result<bool> {
        let (Some(word), mut bytes) = (self.overflow, [0; 4]) else { return Ok(false) };
        self.staging.workspace().read(&mut bytes, word).await?;
        Ok(bytes != [0; 4])
    }

    /// The checksum of an item where it starts.
    pub async fn sum_at_source(&mut self, item: Item) -> io::Result<u64> {
        let layout = self.layout;
        match (item.kind, self.ring) {
            (Kind::Piece, _) => {
                self.operands.checksum(Side::Input, layout.range(item), &mut self.staging).await
            }
            (Kind::Result, Some(ring)) => {
                self.staging.transfers(true).checksum(&[ring.part(layout.in_ring(item))]).await
            }
            (Kind::Result, None) => Ok(self.sum_of_staged(layout.staged_out(item))),
        }
    }

    /// And where it ends.
    pub async fn sum_at_destination(&mut self, item: Item) -> io::Result<u64> {
        match (self.destination(item), self.ring) {
            (Some(range), _) => {
                self.operands.checksum(Side::Output, range, &mut self.staging).await
            }
            (None, Some(ring)) => {
                self.staging.transfers(true).checksum(&[ring.part(self.layout.landing(item))]).await
            }
            (None, None) => Ok(self.sum_of_staged(self.layout.staged_in(item))),
        }
    }

    fn sum_of_staged(&mut self, range: Range<usize>) -> u64 {
        rankwire_core::verified::checksum(self.staging.bytes(range))
    }
}
