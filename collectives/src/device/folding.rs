//! Making an owner's results of one chunk's pieces, on its device or on its CPU.

use std::io;

use rankwire_core::device::{DeviceRange, Fold, Lane, MOST_SOURCES};

use super::{
    flow::Flow,
    layout::{Item, Kind},
    operands::Side,
    routes::Access,
    worker::Worker,
};
use crate::{reduction, scratch::Scratch};

impl Worker<'_, '_> {
    /// Each different result, and how many of the pieces it is made of, in rising order.
    fn results(&self, pieces: &[Item]) -> Vec<(Item, usize)> {
        let result = |to| Item { kind: Kind::Result, from: self.rank, to, index: pieces[0].index };
        let all =
            (0..self.routes.len()).map(result).filter(|&it| !self.layout.range(it).is_empty());
        match self.layout.pattern.flow {
            Flow::Scan { inclusive, .. } => {
                all.map(|it| (it, it.to + usize::from(inclusive))).collect()
            }
            _ => all.take(1).map(|it| (it, pieces.len())).collect(),
        }
    }

    fn own_result(&self, index: usize) -> Item {
        Item { kind: Kind::Result, from: self.rank, to: self.rank, index }
    }

    /// Where the device can read a piece.
    fn source(&mut self, ring: DeviceRange, piece: Item) -> io::Result<DeviceRange> {
        let (layout, is_own) = (self.layout, piece.from == self.rank);
        let landing = ring.part(layout.landing(piece));
        let in_place = match &self.operands.on_device(Side::Input, layout.range(piece))[..] {
            [(whole, _)] if is_own => Some(*whole),
            _ => self.mapped(piece),
        };
        match in_place {
            // A checksum needs a copy that holds still.
            Some(source) if !self.verify => return Ok(source),
            Some(source) => self.staging.workspace().copy(Lane::Work, landing, source)?,
            None if is_own => self.copy_input(Lane::Work, landing, layout.range(piece))?,
            None => self.staging.workspace().upload(
                Lane::Work,
                landing,
                layout.staged_in(piece).start,
            )?,
        }
        Ok(landing)
    }

    pub fn fold_on_device(&mut self, ring: DeviceRange, pieces: &[Item]) -> io::Result<()> {
        let (layout, index) = (self.layout, pieces[0].index);
        let sources: Vec<_> =
            pieces.iter().map(|&piece| self.source(ring, piece)).collect::<Result<_, _>>()?;
        let (own, results, mut folded) = (self.own_result(index), self.results(pieces), 0);
        // A result that nobody else needs goes straight to the output.
        let only_place = match self.operands.on_device(Side::Output, layout.range(own))[..] {
            [(whole, _)] if !self.verify && self.outgoing(Kind::Result, index).is_empty() => {
                Some(whole)
            }
            _ => None,
        };
        let workspace = self.staging.workspace();
        for (result, ranks) in results {
            let out = only_place.unwrap_or(ring.part(layout.in_ring(result)));
            let Some(reduction) = layout.pattern.flow.reduction() else {
                workspace.copy(Lane::Work, out, sources[0])?;
                continue;
            };
            let count = out.len() / reduction.element_size();
            let partials = ring.part(layout.partials(reduction.widened(out.len())));
            loop {
                let resumes = folded > 0;
                let end = ranks.min(folded + MOST_SOURCES - usize::from(resumes));
                let operands = [&[partials][..resumes.into()], &sources[folded..end]].concat();
                let finishes = end == ranks;
                let out = if finishes { out } else { partials };
                workspace.fold(Fold {
                    out,
                    sources: &operands,
                    count,
                    resumes: folded,
                    finishes,
                    overflow: self.overflow,
                })?;
                if finishes {
                    break;
                }
                folded = end;
            }
        }
        if only_place.is_none() && !layout.range(own).is_empty() {
            self.copy_to_output(Lane::Work, layout.range(own), ring.part(layout.in_ring(own)))?;
        }
        for result in self.distinct(Kind::Result, index, Access::Staged) {
            let from = ring.part(layout.in_ring(result));
            self.staging.workspace().download(Lane::Work, layout.staged_out(result).start, from)?;
        }
        Ok(())
    }

    pub fn fold_on_host(&mut self, pieces: &[Item]) -> io::Result<()> {
        let (layout, mut folded) = (self.layout, 0);
        let (reduction, len) = (layout.pattern.flow.reduction(), layout.range(pieces[0]).len());
        let [mut partials, mut operand] =
            [(); 2].map(|()| Scratch::new(reduction.map_or(len, |it| it.widened(len))));
        for (result, ranks) in self.results(pieces) {
            for &piece in &pieces[folded..ranks] {
                let bytes = &*self.staging.bytes(layout.staged_in(piece));
                match reduction {
                    None => partials.copy_from_slice(bytes),
                    Some(reduction) if folded == 0 => reduction.widen(&mut partials, bytes.into()),
                    Some(reduction) => {
                        reduction.widen(&mut operand, bytes.into());
                        reduction.absorb(
                            (&mut partials, folded),
                            (operand[..].into(), 1),
                            reduction::Side::Right,
                        );
                    }
                }
                folded += 1;
            }
            let out = self.staging.bytes(layout.staged_out(result));
            match reduction {
                None => out.copy_from_slice(&partials),
                Some(reduction) => reduction.finish(out, Some(partials[..].into()), ranks),
            }
        }
        let own = self.own_result(pieces[0].index);
        self.operands.deliver(layout.range(own), &mut self.staging, layout.staged_out(own).start)
    }
}
