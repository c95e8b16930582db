//! What the two ranks of a pair send each other. Every word is checked.

use std::time::{Duration, Instant};

use futures_util::future::try_join;
use rankwire::{Comm, Error, Receiver, Sender};

use crate::doctor::survey::{Timing, quantile};

const WORD: usize = size_of::<u64>();
/// Several jumbo frames, so that a link that loses large packets fails before a tree uses it.
const CHECK_WORDS: usize = (32 << 10) / WORD;
const FIRST_BURST: usize = (128 << 10) / WORD;
const LONGEST_BURST: usize = (4 << 20) / WORD;
/// Bursts grow until one takes this long, and ten round trips. Pings go on for this long.
const LONG_ENOUGH: Duration = Duration::from_millis(10);
const TRIES: usize = 3;
const FEWEST_PINGS: usize = 9;
const MOST_PINGS: usize = 250;

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error(transparent)]
    Library(#[from] Error),
    #[error(
        "data arrived changed. Suspect memory, a network card or its offloads, and run jobs \
         with RANKWIRE_VERIFY=1 meanwhile"
    )]
    WrongData,
}

/// Differs for each direction, message and position, so that stale or misplaced data shows.
fn pattern(from: usize, to: usize, message: u64) -> impl Iterator<Item = u64> {
    let first = (from as u64) << 48 | (to as u64) << 32 | message << 20;
    (first..).map(|word| word.wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

fn count_right(words: &[u64], expected: impl Iterator<Item = u64>) -> usize {
    words.iter().zip(expected).filter(|(word, expected)| *word == expected).count()
}

pub struct Exchange {
    rank: usize,
    tx: Sender<[u64]>,
    rx: Receiver<[u64]>,
}

impl Exchange {
    pub fn open(world: &Comm) -> Result<Self, Error> {
        let (tx, rx) = world.channel("exchange")?;
        Ok(Self { rank: world.rank(), tx, rx })
    }

    /// Moves a little data each way.
    pub async fn check(&self, peer: usize) -> Result<(), Fault> {
        let words: Vec<_> = pattern(self.rank, peer, 0).take(CHECK_WORDS).collect();
        let (_, got) = try_join(self.tx.send(peer, &words), self.rx.recv_from(peer)).await?;
        self.agree(peer, count_right(&got, pattern(peer, self.rank, 0)) == CHECK_WORDS).await
    }

    /// Times one direction and then the other. Returns the one from this rank.
    pub async fn time(&self, peer: usize) -> Result<Timing, Fault> {
        // Not zeroes, whose pages would be faulted in while the clock runs.
        let mut buffer = vec![1; LONGEST_BURST];
        if self.rank > peer {
            self.follow(peer, &mut buffer).await?;
        }
        let (timing, is_right) = self.lead(peer, &mut buffer).await?;
        if self.rank < peer {
            self.follow(peer, &mut buffer).await?;
        }
        self.agree(peer, is_right).await.map(|()| timing)
    }

    /// Both ends must give a pair up, or one would wait for the other later.
    async fn agree(&self, peer: usize, is_right: bool) -> Result<(), Fault> {
        self.tx.send(peer, &[u64::from(is_right)]).await?;
        let theirs = self.rx.recv_from(peer).await?;
        if is_right && theirs == [1] { Ok(()) } else { Err(Fault::WrongData) }
    }

    /// Returns also whether all data was right.
    async fn lead(&self, peer: usize, buffer: &mut [u64]) -> Result<(Timing, bool), Error> {
        let (round_trip, mut is_right) = self.ping(peer).await?;
        let long_enough = LONG_ENOUGH.max(round_trip * 10);
        let (mut len, mut tries, mut fastest) = (FIRST_BURST, 0, Duration::MAX);
        let (mut message, mut reply) = (0, [0]);
        while tries < TRIES {
            message += 1;
            let words = &mut buffer[..len];
            words.iter_mut().zip(pattern(self.rank, peer, message)).for_each(|(at, new)| *at = new);
            let begun = Instant::now();
            self.tx.send(peer, &*words).await?;
            self.rx.recv_into(peer, &mut reply).await?;
            (fastest, tries) = (fastest.min(begun.elapsed()), tries + 1);
            self.rx.recv_into(peer, &mut reply).await?;
            is_right &= reply == [len as u64];
            if fastest < long_enough && len < LONGEST_BURST {
                (len, tries, fastest) = (LONGEST_BURST.min(len * 4), 0, Duration::MAX);
            }
        }
        // Two ranks that have just woken each other often share a core at first.
        let (settled, echoes_are_right) = self.ping(peer).await?;
        self.tx.send(peer, &buffer[..0]).await?;
        let timing = Timing {
            latency_us: round_trip.min(settled).as_secs_f64() / 2.0 * 1e6,
            bandwidth_gbs: (len * WORD) as f64 / fastest.as_secs_f64() / 1e9,
        };
        Ok((timing, is_right && echoes_are_right))
    }

    /// The median round trip, and whether every echo was right.
    async fn ping(&self, peer: usize) -> Result<(Duration, bool), Error> {
        let (mut trips, mut spent, mut is_right) = (Vec::new(), Duration::ZERO, true);
        for word in pattern(self.rank, peer, 0).take(MOST_PINGS) {
            let (mut echo, begun) = ([!word], Instant::now());
            self.tx.send(peer, &[word]).await?;
            self.rx.recv_into(peer, &mut echo).await?;
            let trip = begun.elapsed();
            is_right &= echo == [word];
            trips.push(trip.as_secs_f64());
            // The first includes the wait for the peer to be ready.
            spent += if trips.len() > 1 { trip } else { Duration::ZERO };
            if trips.len() >= FEWEST_PINGS && spent >= LONG_ENOUGH {
                break;
            }
        }
        Ok((Duration::from_secs_f64(quantile(trips, 0.5)), is_right))
    }

    /// Echoes a ping. Answers a burst at once, and again with the count of right words.
    async fn follow(&self, peer: usize, buffer: &mut [u64]) -> Result<(), Error> {
        let mut message = 0;
        loop {
            let len = self.rx.recv_into(peer, &mut *buffer).await?;
            if len == 0 {
                return Ok(());
            }
            self.tx.send(peer, &buffer[..1]).await?;
            if len > 1 {
                message += 1;
                let right = count_right(&buffer[..len], pattern(peer, self.rank, message));
                self.tx.send(peer, &[right as u64]).await?;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Ranks 0 and 2 take each other for rank 1, which passes their messages on and flips a bit
    /// in those of `spoilt` words from rank 0. Returns whether each end found wrong data.
    async fn through_a_relay(spoilt: usize) -> [bool; 2] {
        let job = rankwire::local(3, move |world| async move {
            let exchange = Exchange::open(&world)?;
            if world.rank() == 1 {
                let pass_on = async |from: usize| {
                    let (to, mut bursts) = (2 - from, 0);
                    while let Ok(mut words) = exchange.rx.recv_from(from).await {
                        if words.len() > 1 {
                            // Turn what was meant for rank 1 into what rank 1 would send.
                            let masks = pattern(from, 1, bursts).zip(pattern(1, to, bursts));
                            words.iter_mut().zip(masks).for_each(|(word, (a, b))| *word ^= a ^ b);
                            bursts += 1;
                        }
                        if from == 0 && words.len() == spoilt {
                            words[spoilt - 1] ^= 4;
                        }
                        let _ = exchange.tx.send(to, &words).await;
                    }
                };
                tokio::join!(pass_on(0), pass_on(2));
                return Ok(false);
            }
            let outcome = async { exchange.check(1).await.and(exchange.time(1).await) };
            match outcome.await {
                Err(Fault::Library(error)) => Err(error),
                outcome => Ok(outcome.is_err()),
            }
        });
        let found = tokio::time::timeout(Duration::from_secs(60), job).await.unwrap().unwrap();
        [found[0], found[2]]
    }

    #[tokio::test]
    async fn one_wrong_bit_breaks_the_pair_at_both_ends() {
        assert_eq!(through_a_relay(usize::MAX).await, [false; 2]);
        assert_eq!(through_a_relay(CHECK_WORDS).await, [true; 2]);
        assert_eq!(through_a_relay(FIRST_BURST).await, [true; 2]);
    }
}
