//! Finding out, for one call, which ranks can read each other's device memory.

use bytemuck::{Pod, Zeroable};
use rankwire_core::device::{DeviceRange, Export, Region};

use super::{
    flow::Pattern,
    layout::Layout,
    operands::{Operands, Side, Staging},
    worker::Worker,
};
use crate::{Collective, Outcome, Reduction, kernel::ElementType};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Proposal {
    ring: Export,
    input: Export,
}

/// How one rank gets another's bytes.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(u8)]
pub(super) enum Access {
    #[default]
    Staged,
    /// From its ring.
    Ring,
    /// Results from its ring, and pieces from its input.
    InPlace,
}

/// What a rank knows of one peer.
#[derive(Clone, Copy, Default)]
pub(super) struct Route {
    /// How the peer gets this rank's bytes.
    pub outbound: Access,
    pub ring: Option<DeviceRange>,
    pub input: Option<DeviceRange>,
}

impl Route {
    pub fn is_mapped(&self) -> bool {
        self.outbound != Access::Staged || self.ring.is_some()
    }
}

impl Collective {
    pub(super) async fn find_routes<'a, 'b>(
        &mut self,
        pattern: Pattern<'a>,
        operands: &'a mut Operands<'b>,
        mut staging: Staging,
    ) -> Outcome<Worker<'a, 'b>> {
        let (group, rank) = (self.call.group().clone(), self.call.rank());
        let (engine, members) = (group.engine(), group.members());
        let verify = engine.roster().verify;
        let narrow = Layout::new(pattern, self.plan.turn(false), false);
        let wide = Layout::new(pattern, self.plan.turn(true), true);
        let may_widen = wide.chunk > narrow.chunk && group.placement().one_host && !verify;

        let reduction = pattern.flow.reduction();
        let works_on_device = staging.device.is_some()
            && operands.are_all_on_device()
            && !matches!(reduction, Some(Reduction::Custom(_)));
        let (mut ring, mut overflow, mut proposal) = (None, None, Proposal::zeroed());
        if works_on_device {
            let wanted = narrow.ring_len().max(if may_widen { wide.ring_len() } else { 0 });
            let workspace = staging.workspace();
            let (range, export) =
                self.checked(workspace.reserve_ring(wanted, narrow.ring_len()).await)?;
            if let Some(operator) = reduction.and_then(Reduction::operator) {
                let element = self.description.number().map_or("", ElementType::name);
                self.checked(workspace.choose_kernel(operator.name(), element).await)?;
            }
            if reduction.is_some_and(Reduction::can_overflow) {
                let word = self.checked(workspace.reserve_ring(4, 4).await)?.0.part(0..4);
                self.checked(workspace.write(word, &[0; 4]).await)?;
                overflow = Some(word);
            }
            let input = match operands.regions(Side::Input)[..] {
                [Region::Device(buffer)] => buffer.export(),
                _ => Export::NONE,
            };
            (ring, proposal) = (Some(range), Proposal { ring: export, input });
        }

        let host_of = |member: usize| engine.roster().members[members[member]].host;
        let neighbours: Vec<_> =
            self.others().filter(|&peer| host_of(peer) == host_of(rank)).collect();
        let readers = || neighbours.iter().copied().filter(|&peer| pattern.reads(peer, rank));
        for peer in readers() {
            let is_allowed = engine.devices().obstacle(members[peer]).is_none();
            let proposal = if is_allowed { proposal } else { Proposal::zeroed() };
            self.call.send(peer, bytemuck::bytes_of(&proposal)).await?;
        }
        let mut routes = vec![Route::default(); pattern.size];
        let mut all_mapped = ring.is_some_and(|ring| ring.len() >= wide.ring_len());
        for &peer in neighbours.iter().filter(|&&peer| pattern.reads(rank, peer)) {
            let (mut theirs, route) = (Proposal::zeroed(), &mut routes[peer]);
            self.call.receive(peer, bytemuck::bytes_of_mut(&mut theirs)).await?;
            if works_on_device {
                let (workspace, len) = (staging.workspace(), narrow.exported_len());
                route.ring =
                    engine.devices().open(workspace, members[peer], theirs.ring, len).await;
                let piece = pattern.piece(peer, rank);
                if route.ring.is_some() && theirs.input != Export::NONE && !piece.is_empty() {
                    let opened = workspace.open(theirs.input).await.ok();
                    route.input =
                        opened.map(|(input, _)| input).filter(|input| input.len() >= piece.end);
                }
            }
            all_mapped &= route.ring.is_some_and(|ring| ring.len() >= wide.exported_len());
            let access = u8::from(route.ring.is_some()) + u8::from(route.input.is_some());
            self.call.send(peer, &[access]).await?;
        }
        for peer in readers() {
            let mut access = [0];
            self.call.receive(peer, &mut access).await?;
            routes[peer].outbound = match access[0] {
                1 if works_on_device => Access::Ring,
                2 if works_on_device => Access::InPlace,
                _ => Access::Staged,
            };
        }

        let is_wide = may_widen && self.greatest((!all_mapped).into()).await? == 0;
        let layout = if is_wide { wide } else { narrow };
        let is_staged = |peer: usize| {
            pattern.reads(rank, peer) && routes[peer].ring.is_none()
                || pattern.reads(peer, rank) && routes[peer].outbound == Access::Staged
        };
        if !works_on_device || self.others().any(is_staged) {
            self.checked(staging.reserve(layout.staging_len()).await)?;
        }
        Ok(Worker { rank, layout, routes, operands, staging, ring, overflow, verify })
    }
}
