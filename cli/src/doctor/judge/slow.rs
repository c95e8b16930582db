//! Links that are far slower than their like.

use std::collections::BTreeSet;

use super::{Found, Kind};
use crate::doctor::survey::{figure, quantile};

/// Another socket or another rack costs up to about three times.
const BANDWIDTH_FACTOR: f64 = 4.0;
const LATENCY_FACTOR: f64 = 5.0;
/// Less than this is the scheduler's doing.
const LATENCY_MARGIN_US: f64 = 100.0;

pub(super) fn find(found: &mut Found<'_>) {
    let survey = found.survey;
    for (class, mut timings) in survey.timings_by_class() {
        // Not the median: one bad host of three spoils two links in three.
        let bandwidth = quantile(timings.iter().map(|(_, timing)| timing.bandwidth_gbs), 0.75);
        let latency = quantile(timings.iter().map(|(_, timing)| timing.latency_us), 0.25);
        let most_latency = (latency * LATENCY_FACTOR).max(latency + LATENCY_MARGIN_US);
        // A pair is described by its narrower direction.
        timings.sort_by(|(_, one), (_, other)| one.bandwidth_gbs.total_cmp(&other.bandwidth_gbs));
        let mut flagged = BTreeSet::new();
        for &([from, to], timing) in &timings {
            let (verb, own, usual, unit) = if timing.bandwidth_gbs * BANDWIDTH_FACTOR < bandwidth {
                ("moves", timing.bandwidth_gbs, bandwidth, "GB/s")
            } else if timing.latency_us > most_latency {
                ("takes", timing.latency_us, latency, "us")
            } else {
                continue;
            };
            let pair = [from.min(to), from.max(to)];
            if !flagged.insert(pair) {
                continue;
            }
            found.add(Kind::Slow, pair, class.transport, || {
                let (from, to) = (survey.describe(from), survey.describe(to));
                let (transport, own, usual) = (class.transport, figure(own), figure(usual));
                let detail = format!(
                    "{transport} from {from} to {to} {verb} {own} {unit}, against {usual} for its like"
                );
                let remedy = if class.spans_hosts {
                    "Check both ends' link speed and errors (ethtool), traffic shaping (tc qdisc), \
                     and other load on that path"
                } else {
                    "Check for other load on that host, and which cores the two ranks are bound to"
                };
                (detail, remedy.into())
            });
        }
    }
}
