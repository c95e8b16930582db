//! Checking in the preflight that every rank expects what the others send it, with a few words from each.

use std::ops::Range;

use rankwire_base::error::ErrorKind;

use crate::{Collective, Custom, Flow, Layout, Outcome, Reduction, inline::Total, layout::hash};

/// Each block is added by its sender and subtracted by its receiver, so this comes to 0.
const BALANCE: usize = 0;
/// The longest block, below the flag of a rank whose data is on a device.
const LONGEST: usize = 1;
const ON_DEVICE: u64 = 1 << 63;
/// The fingerprint of those ranks that have one. It is left out where it is not needed, to fit a cache line.
const FINGERPRINT: usize = 2;
const DIFFERENT: u64 = u64::MAX;

fn combine<const N: usize>(left: [u64; N], right: [u64; N]) -> [u64; N] {
    std::array::from_fn(|word| match (word, left[word], right[word]) {
        (BALANCE, left, right) => left.wrapping_add(right),
        (LONGEST, left, right) => {
            (left & !ON_DEVICE).max(right & !ON_DEVICE) | (left | right) & ON_DEVICE
        }
        (_, left, right) if left == right || left == 0 || right == 0 => left.max(right),
        _ => DIFFERENT,
    })
}

impl Collective {
    /// The preflight of a payload that does not piggyback. It finds the longest block, and returns whether
    /// some rank's data is on a device.
    pub(crate) async fn agree_on_counts(
        &mut self,
        flow: Flow<'_>,
        layout: &mut Layout,
        is_on_device: bool,
    ) -> Outcome<bool> {
        let (rank, size) = self.place();
        let is_pairwise = !matches!(flow, Flow::Allgather | Flow::ReduceScatter(_));
        let with_peer = |peer| {
            let sent = hash(rank, peer, layout.sent(flow, peer));
            sent.wrapping_sub(hash(peer, rank, layout.received(flow, peer)))
        };
        let balance =
            (0..if is_pairwise { size } else { 0 }).map(with_peer).fold(0, u64::wrapping_add);
        let longest = layout.read.iter().chain(&layout.written).map(Range::len).max().unwrap_or(0);
        self.state_preference(flow.task(), longest.saturating_mul(size));
        let mut words = [
            balance,
            longest as u64 | if is_on_device { ON_DEVICE } else { 0 },
            layout.fingerprint,
        ];
        let (of_two, of_three) = (Custom::new(combine::<2>), Custom::new(combine::<3>));
        let (len, reduction) = match flow.root() {
            Some(_) => (3, Reduction::Custom(&of_three)),
            None => (2, Reduction::Custom(&of_two)),
        };
        let partials = bytemuck::cast_slice_mut(&mut words[..len]);
        self.preflight(&mut Total::new(partials, reduction, rank)).await?;
        if words[BALANCE] != 0 || words[FINGERPRINT] == DIFFERENT {
            Box::pin(self.find_disagreement(flow, layout)).await?;
        }
        layout.longest = (words[LONGEST] & !ON_DEVICE) as usize;
        Ok(words[LONGEST] & ON_DEVICE != 0)
    }

    /// Tells each rank what the others have for it. One that expects otherwise fails the call for all.
    async fn find_disagreement(&mut self, flow: Flow<'_>, layout: &Layout) -> Outcome {
        let (rank, size) = self.place();
        let told = Vec::from_iter(
            (0..size).map(|peer| [layout.sent(flow, peer) as u64, layout.fingerprint]),
        );
        let mut heard = vec![[0u64; 2]; size];
        self.alltoall(bytemuck::cast_slice(&told), bytemuck::cast_slice_mut(&mut heard)).await?;
        let (group, site) = (self.call.group(), self.call.site());
        let difference = |(peer, [sent, _]): (usize, &[u64; 2])| {
            let [sent, expected] =
                [*sent as usize, layout.received(flow, peer)].map(|len| len / layout.element);
            let (sender, receiver) = (group.describe(peer), group.describe(rank));
            (sent != expected).then(|| (peer, format!("{sender} sends {sent} elements to {receiver}, which expects {expected} at {site}")))
        };
        let other_list = || {
            let is_other = |it: &[u64; 2]| ![0, layout.fingerprint].contains(&it[1]);
            let peer = heard.iter().position(is_other).filter(|_| flow.root() == Some(rank))?;
            let (root, other) = (group.describe(rank), group.describe(peer));
            let counts = layout.describe();
            let found = format!(
                "{root} has {counts} at {site}, and {other} has others. Give the root's, or none"
            );
            Some((peer, found))
        };
        match heard.iter().enumerate().find_map(difference).or_else(other_list) {
            Some((peer, found)) => {
                let message = format!("the ranks disagree on the counts: {found}");
                Err(group.cause(ErrorKind::Mismatch, peer, message).into())
            }
            None => self.barrier().await,
        }
    }
}
