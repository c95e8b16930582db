//! How long a group's operations take.

use std::{fmt, time::Duration};

use derive_more::Debug;
use hdrhistogram::Histogram;

use crate::Comm;

/// The latencies of this rank's calls on one group, from [`Comm::stats`]. It displays as a table.
#[derive(Clone, Debug)]
pub struct Stats {
    /// `None` if nothing is being recorded.
    operations: Option<Vec<(&'static str, Latencies)>>,
}

/// The times from call to end of one operation's calls, to two significant digits.
#[derive(Clone, Debug)]
#[debug("Latencies {{ count: {}, mean: {:?} }}", self.count(), self.mean())]
pub struct Latencies(Histogram<u64>);

impl Comm {
    /// The latencies of this rank's calls on this group so far.
    ///
    /// Recording reads the clock twice per call, so it is off unless `RANKWIRE_STATS=1` or
    /// [`Builder::stats`](crate::Builder::stats) asks for it. Closing the group discards them.
    ///
    /// ```
    /// # rankwire::block_on(async {
    /// let world = rankwire::builder().stats(true).init().await?;
    /// world.barrier().await?;
    /// assert_eq!(world.stats().get("barrier").unwrap().count(), 1);
    /// println!("{}", world.stats());
    /// # world.close().await }).unwrap();
    /// ```
    pub fn stats(&self) -> Stats {
        let recorded =
            self.group.engine().recorder().map(|recorder| recorder.latencies(self.group.id()));
        Stats {
            operations: recorded
                .map(|all| all.into_iter().map(|(name, nanos)| (name, Latencies(nanos))).collect()),
        }
    }
}

impl Stats {
    /// Whether latencies are being recorded.
    pub fn is_enabled(&self) -> bool {
        self.operations.is_some()
    }

    /// Those of one operation, such as `"allreduce"`, `"send"` or `"recv"`, if it has been called.
    pub fn get(&self, operation: &str) -> Option<&Latencies> {
        self.iter().find(|(name, _)| *name == operation).map(|(_, latencies)| latencies)
    }

    /// Each operation that has been called, in order of name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Latencies)> {
        self.operations.iter().flatten().map(|(name, latencies)| (*name, latencies))
    }
}

impl Latencies {
    /// How many calls have ended.
    pub fn count(&self) -> u64 {
        self.0.len()
    }

    /// The mean time.
    pub fn mean(&self) -> Duration {
        Duration::from_nanos(self.0.mean() as u64)
    }

    /// The time within which that `fraction` of the calls ended: 0.5 gives the median, 1 the longest.
    pub fn quantile(&self, fraction: f64) -> Duration {
        Duration::from_nanos(self.0.value_at_quantile(fraction.clamp(0.0, 1.0)))
    }
}

impl fmt::Display for Stats {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.is_enabled() {
            return formatter.write_str("no statistics are recorded: set RANKWIRE_STATS=1");
        }
        write!(
            formatter,
            "{:<18}{:>10}{:>10}{:>10}{:>10}",
            "operation", "calls", "p50", "p99", "max"
        )?;
        for (name, latencies) in self.iter() {
            let [median, tail, longest] =
                [0.5, 0.99, 1.0].map(|fraction| latencies.quantile(fraction));
            write!(
                formatter,
                "\n{name:<18}{:>10}{median:>10.1?}{tail:>10.1?}{longest:>10.1?}",
                latencies.count()
            )?;
        }
        Ok(())
    }
}
