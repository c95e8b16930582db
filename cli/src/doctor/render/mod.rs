//! The report, as text or as [`json`].

pub mod json;
mod tables;

use std::{
    collections::BTreeMap,
    io::{self, Write},
};

use super::{
    host::Host,
    judge::{Kind, Problem},
    survey::Survey,
};

/// Of each kind. The JSON has them all.
const MOST_PROBLEMS: usize = 8;

#[derive(Clone, Copy)]
pub struct Palette {
    pub is_coloured: bool,
}

#[derive(Clone, Copy)]
enum Tone {
    Plain = 0,
    Heading = 1,
    Failure = 31,
    Good = 32,
    Warning = 33,
}

impl Palette {
    fn paint(self, tone: Tone, text: &str) -> String {
        match tone {
            Tone::Plain => text.into(),
            _ if !self.is_coloured => text.into(),
            _ => format!("\x1b[{}m{text}\x1b[0m", tone as u8),
        }
    }
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn host(out: &mut dyn Write, host: &Host, palette: Palette) -> io::Result<()> {
    let findings = host.sections.iter().flat_map(|section| &section.findings);
    let width = findings.map(|finding| finding.subject.chars().count()).max().unwrap_or(0);
    for section in host.sections.iter().filter(|section| !section.findings.is_empty()) {
        writeln!(out, "{}", palette.paint(Tone::Heading, &section.title))?;
        for finding in &section.findings {
            let line = format!("{:width$}  {}", finding.subject, finding.detail);
            match &finding.remedy {
                None => writeln!(out, "  {line}")?,
                Some(remedy) => {
                    let line = palette.paint(Tone::Warning, &format!("! {line}"));
                    writeln!(out, "{line}\n  {:width$}  -> {remedy}", "")?;
                }
            }
        }
    }
    let (count, name) = (host.problems().count(), &host.name);
    let verdict = match count {
        0 => palette.paint(Tone::Good, &format!("No problems on {name}.")),
        _ => palette.paint(Tone::Warning, &format!("{} on {name}.", counted(count, "problem"))),
    };
    writeln!(out, "\n{verdict} To check links, add -n 2, or run this under a launcher.")
}

pub fn job(
    out: &mut dyn Write,
    survey: &Survey,
    problems: &[Problem],
    palette: Palette,
) -> io::Result<()> {
    let (ranks, hosts) = (counted(survey.ranks.len(), "rank"), counted(survey.hosts.len(), "host"));
    writeln!(out, "{}", palette.paint(Tone::Heading, &format!("{ranks} on {hosts}")))?;
    tables::write(out, survey, problems, palette)?;
    for alike in problems.chunk_by(|one, next| one.kind == next.kind) {
        list(out, survey, alike, palette)?;
    }
    let all = counted(survey.pairs().count(), "pair");
    let failed = survey.pairs().filter(|&[one, other]| survey.class(one, other).is_none()).count();
    let warnings = problems.iter().filter(|problem| !problem.kind.is_failure()).count();
    let (tone, verdict) = match (failed, warnings) {
        (0, 0) => (Tone::Good, format!("{all} checked, no problems.")),
        (0, _) => (Tone::Warning, format!("{all} checked, {}.", counted(warnings, "warning"))),
        _ => {
            (Tone::Failure, format!("{failed} of {all} broken, {}.", counted(warnings, "warning")))
        }
    };
    writeln!(out, "\n{}", palette.paint(tone, &verdict))
}

/// Problems of one kind.
fn list(
    out: &mut dyn Write,
    survey: &Survey,
    alike: &[Problem],
    palette: Palette,
) -> io::Result<()> {
    let kind = alike[0].kind;
    let label = match kind {
        Kind::Broken => "broken:",
        Kind::Missing => "missing:",
        Kind::Fallback => "fall-back:",
        Kind::Slow => "slow:",
        Kind::UnusedInterface => "unused interface:",
        Kind::Host => "host:",
    };
    let label = palette.paint(if kind.is_failure() { Tone::Failure } else { Tone::Warning }, label);
    for problem in alike.iter().take(MOST_PROBLEMS) {
        writeln!(out, "\n{label} {}", problem.detail)?;
        if problem.pairs.len() > 1 {
            writeln!(out, "  Likewise {}.", counted(problem.pairs.len() - 1, "more pair"))?;
        }
        writeln!(out, "  -> {}", problem.remedy)?;
    }
    let mut involved = BTreeMap::<_, usize>::new();
    for host in alike.iter().flat_map(|problem| &problem.hosts) {
        *involved.entry(*host).or_default() += 1;
    }
    if alike.len() > MOST_PROBLEMS
        && let Some((host, count)) = involved.into_iter().max_by_key(|(_, count)| *count)
    {
        let (all, name) = (alike.len(), &survey.hosts[host].name);
        writeln!(out, "\n{label} --json lists all {all}. {name} has a part in {count} of them.")?;
    }
    Ok(())
}
