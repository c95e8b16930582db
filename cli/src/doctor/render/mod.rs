//! The report, as text or as [`json`].

pub mod json;
mod tables;

use std::{
    collections::BTreeMap,
    io::{self, Write},
};

use console::Style;

use super::{
    host::Host,
    judge::{Kind, Problem},
    survey::Survey,
};

/// Of each kind. The JSON has them all.
const MOST_PROBLEMS: usize = 8;

const PLAIN: Style = Style::new();
const HEADING: Style = Style::new().bold();
const FAILURE: Style = Style::new().red();
const GOOD: Style = Style::new().green();
const WARNING: Style = Style::new().yellow();

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn host(out: &mut dyn Write, host: &Host) -> io::Result<()> {
    let findings = host.sections.iter().flat_map(|section| &section.findings);
    let width = findings.map(|finding| finding.subject.chars().count()).max().unwrap_or(0);
    for section in host.sections.iter().filter(|section| !section.findings.is_empty()) {
        writeln!(out, "{}", HEADING.apply_to(&section.title))?;
        for finding in &section.findings {
            let line = format!("{:width$}  {}", finding.subject, finding.detail);
            match &finding.remedy {
                None => writeln!(out, "  {line}")?,
                Some(remedy) => {
                    let line = WARNING.apply_to(format!("! {line}"));
                    writeln!(out, "{line}\n  {:width$}  -> {remedy}", "")?;
                }
            }
        }
    }
    let (count, name) = (host.problems().count(), &host.name);
    let verdict = match count {
        0 => GOOD.apply_to(format!("No problems on {name}.")),
        _ => WARNING.apply_to(format!("{} on {name}.", counted(count, "problem"))),
    };
    writeln!(out, "\n{verdict} To check links, add -n 2, or run this under a launcher.")
}

pub fn job(out: &mut dyn Write, survey: &Survey, problems: &[Problem]) -> io::Result<()> {
    let (ranks, hosts) = (counted(survey.ranks.len(), "rank"), counted(survey.hosts.len(), "host"));
    writeln!(out, "{}", HEADING.apply_to(format!("{ranks} on {hosts}")))?;
    tables::write(out, survey, problems)?;
    for alike in problems.chunk_by(|one, next| one.kind == next.kind) {
        list(out, survey, alike)?;
    }
    let all = counted(survey.pairs().count(), "pair");
    let failed = survey.pairs().filter(|&[one, other]| survey.class(one, other).is_none()).count();
    let warnings = problems.iter().filter(|problem| !problem.kind.is_failure()).count();
    let (style, verdict) = match (failed, warnings) {
        (0, 0) => (GOOD, format!("{all} checked, no problems.")),
        (0, _) => (WARNING, format!("{all} checked, {}.", counted(warnings, "warning"))),
        _ => (FAILURE, format!("{failed} of {all} broken, {}.", counted(warnings, "warning"))),
    };
    writeln!(out, "\n{}", style.apply_to(verdict))
}

/// Problems of one kind.
fn list(out: &mut dyn Write, survey: &Survey, alike: &[Problem]) -> io::Result<()> {
    let kind = alike[0].kind;
    let label = match kind {
        Kind::Broken => "broken:",
        Kind::Missing => "missing:",
        Kind::Fallback => "fall-back:",
        Kind::Slow => "slow:",
        Kind::UnusedInterface => "unused interface:",
        Kind::Host => "host:",
    };
    let label = if kind.is_failure() { FAILURE } else { WARNING }.apply_to(label);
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
