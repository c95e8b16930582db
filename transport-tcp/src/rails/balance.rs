//! Which rail takes the next stripe: the one that would be done with it first. No I/O here.
//!
//! Room in a socket's buffer is no guide alone. A slow rail has as much of it as a fast one, and a
//! transfer would end only when that had drained.

use crate::os::Progress;

/// Rails that would be done within this many seconds of each other take turns.
const AS_GOOD: f64 = 100e-6;
/// A rail that seems too slow gets a stripe anyway, at a cost of one part in this many of the time.
const PATIENCE: f64 = 100.0;
/// The kernel's measurement counts as new once this many more bytes are delivered.
const LEAST_SAMPLE: u64 = 32 << 10;
/// In bytes per second, until some rail has been measured.
const FIRST_GUESS: f64 = 1e9;

#[derive(Clone, Default)]
struct Rail {
    /// In bytes per second.
    rate: Option<f64>,
    sampled_at: u64,
    queued: usize,
    is_full: bool,
    /// The seconds' worth of stripes that the others have taken since its last.
    passed_over: f64,
}

pub struct Balance(Vec<Rail>);

impl Balance {
    pub fn new(rails: usize) -> Self {
        Self(vec![Rail::default(); rails])
    }

    /// `held` bytes wait for room in the rail's socket.
    pub fn update(&mut self, rail: usize, progress: Progress, held: usize) {
        let rail = &mut self.0[rail];
        (rail.queued, rail.is_full) = (progress.queued + held, held > 0);
        if progress.delivered >= rail.sampled_at + LEAST_SAMPLE && progress.rate > 0 {
            let sample = progress.rate as f64;
            // Samples are off by factors, so the mean is a geometric one.
            rail.rate = Some(rail.rate.map_or(sample, |rate| (rate * sample).sqrt()));
            rail.sampled_at = progress.delivered;
        }
    }

    fn best_rate(&self) -> f64 {
        self.0.iter().filter_map(|rail| rail.rate).reduce(f64::max).unwrap_or(FIRST_GUESS)
    }

    pub fn choose(&self, len: usize) -> usize {
        let best_rate = self.best_rate();
        let rate = |rail: &Rail| rail.rate.unwrap_or(best_rate);
        let done_in = |rail: &Rail| (rail.queued + len) as f64 / rate(rail);
        // Only the fastest is worth waiting for.
        let open = self.0.iter().enumerate();
        let open = open.filter(|(_, rail)| !rail.is_full || rail.rate == Some(best_rate));
        let soonest = open.clone().map(|(_, rail)| done_in(rail)).fold(f64::INFINITY, f64::min);
        let fit = open.filter(|(_, rail)| {
            done_in(rail) <= soonest + AS_GOOD || rail.passed_over > PATIENCE * done_in(rail)
        });
        let longest_idle = fit.max_by(|(_, a), (_, b)| a.passed_over.total_cmp(&b.passed_over));
        longest_idle.map_or(0, |(index, _)| index)
    }

    pub fn note_sent(&mut self, rail: usize, len: usize) {
        let time = len as f64 / self.0[rail].rate.unwrap_or_else(|| self.best_rate());
        self.0.iter_mut().for_each(|rail| rail.passed_over += time);
        self.0[rail].passed_over = 0.0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STRIPE: usize = 128 << 10;

    /// The seconds that `count` transfers of `stripes` take, one after the other, on ideal rails.
    fn time_of(balance: &mut Balance, rates: [f64; 2], count: usize, stripes: usize) -> f64 {
        let mut delivered = balance.0.iter().map(|rail| rail.sampled_at).collect::<Vec<_>>();
        let transfer = |_| {
            let mut queued = [0; 2];
            for _ in 0..stripes {
                for rail in 0..2 {
                    let (queued, delivered) = (queued[rail], delivered[rail]);
                    balance.update(
                        rail,
                        Progress { queued, delivered, rate: rates[rail] as u64 },
                        0,
                    );
                }
                let rail = balance.choose(STRIPE);
                balance.note_sent(rail, STRIPE);
                queued[rail] += STRIPE;
            }
            (0..2).for_each(|rail| delivered[rail] += queued[rail] as u64);
            f64::max(queued[0] as f64 / rates[0], queued[1] as f64 / rates[1])
        };
        (0..count).map(transfer).sum()
    }

    #[test]
    fn a_second_rail_adds_its_rate_and_never_holds_the_first_back() {
        for (slowness, stripes) in
            [1.0, 2.0, 10.0, 100.0].into_iter().flat_map(|s| [(s, 8), (s, 256)])
        {
            let (rates, balance) = ([1e8, 1e8 / slowness], &mut Balance::new(2));
            time_of(balance, rates, 2, stripes);
            let ideal = (2000 * stripes * STRIPE) as f64 / (rates[0] + rates[1]);
            let ratio = time_of(balance, rates, 2000, stripes) / ideal;
            assert!(
                ratio < if stripes == 8 { 1.2 } else { 1.02 },
                "{ratio} at {slowness}, {stripes}"
            );
        }
    }

    #[test]
    fn a_rail_that_recovers_is_used_again() {
        let balance = &mut Balance::new(2);
        time_of(balance, [1e8, 1e6], 10, 8);
        time_of(balance, [1e8; 2], 2000, 8);
        assert!(time_of(balance, [1e8; 2], 1, 8) <= (4 * STRIPE) as f64 / 1e8);
    }
}
