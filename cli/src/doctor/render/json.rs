//! The report as one JSON object.

use std::io::{self, Write};

use serde::{Serialize, Serializer};

use crate::doctor::{
    host::Host,
    judge::{self, Problem},
    survey::Survey,
};

#[derive(Serialize)]
struct Job<'a> {
    ok: bool,
    ranks: usize,
    hosts: Vec<Member<'a>>,
    #[serde(serialize_with = "pairs")]
    pairs: &'a Survey,
    problems: &'a [Problem],
}

#[derive(Serialize)]
struct Member<'a> {
    ranks: Vec<usize>,
    #[serde(flatten)]
    host: &'a Host,
}

/// Of each two values, the first is the lower rank's, as the sender.
#[derive(Serialize)]
struct Pair<'a> {
    ranks: [usize; 2],
    transport: Option<&'a str>,
    rails: [Option<&'a [String]>; 2],
    latency_us: [Option<f64>; 2],
    bandwidth_gbs: [Option<f64>; 2],
    in_the_clear: Option<bool>,
    fallback: Option<&'a str>,
    error: Option<&'a str>,
}

/// One by one, since a large job has millions.
fn pairs<S: Serializer>(survey: &&Survey, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(survey.pairs().map(|ranks @ [low, high]| {
        let ways = [survey.way(low, high), survey.way(high, low)];
        let timings = [survey.timing(low, high), survey.timing(high, low)];
        let way = ways[0].or(ways[1]);
        Pair {
            ranks,
            transport: way.map(|way| &*way.transport),
            rails: ways.map(|way| Some(&*way?.rails)),
            latency_us: timings.map(|timing| Some(timing?.latency_us)),
            bandwidth_gbs: timings.map(|timing| Some(timing?.bandwidth_gbs)),
            in_the_clear: way.map(|way| way.is_in_the_clear),
            fallback: way.and_then(|way| way.fallback.as_deref()),
            error: survey.fault(low, high),
        }
    }))
}

pub fn job(out: &mut dyn Write, survey: &Survey, problems: &[Problem]) -> io::Result<()> {
    let hosts = survey.hosts.iter().enumerate();
    let hosts = hosts.map(|(index, host)| Member { ranks: survey.ranks_on(index), host }).collect();
    let (ok, ranks) = (judge::is_sound(problems), survey.ranks.len());
    line(out, &Job { ok, ranks, hosts, pairs: survey, problems })
}

pub fn line(out: &mut dyn Write, value: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer(&mut *out, value)?;
    writeln!(out)
}
