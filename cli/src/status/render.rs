//! A survey, for people and for programs.

use std::fmt::Write;

use rankwire_core::survey::{Peer, Sighting, Survey};
use serde_json::{Value, json};

pub fn text(survey: &Survey) -> String {
    let mut text = String::new();
    for (rank, sighting) in survey.ranks.iter().enumerate() {
        text.extend(survey.lines_of(rank).into_iter().map(|line| line + "\n"));
        let Sighting::Running(report) = sighting else { continue };
        for Peer { rank, transport, bytes_sent, bytes_read } in &report.peers {
            let _ = write!(text, "    to rank {rank} over {transport}: {bytes_sent} bytes sent");
            if *bytes_read > 0 {
                let _ = write!(text, ", {bytes_read} read from its memory");
            }
            text.push('\n');
        }
    }
    text + &survey.conclusion()
}

/// Every rank has the same fields, whatever its state.
pub fn json(survey: &Survey) -> Value {
    let ranks =
        survey.ranks.iter().zip(&survey.hosts).enumerate().map(|(rank, (sighting, host))| {
            let (state, report) = match sighting {
                Sighting::Running(report) => ("running", Some(report)),
                Sighting::Left => ("left", None),
                Sighting::Lost => ("lost", None),
                Sighting::Silent => ("silent", None),
            };
            json!({
                "rank": rank,
                "host": host,
                "state": state,
                "waits": report.map_or(&[][..], |report| &report.waits),
                "last_call": report.and_then(|report| report.last_call.as_ref()),
                "peers": report.map_or(&[][..], |report| &report.peers),
            })
        });
    json!({ "ranks": ranks.collect::<Vec<_>>(), "cycle": survey.cycle() })
}
