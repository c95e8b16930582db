//! A job's figures: by rank if it is small, else by host if those are few, and by kind of link.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, Write},
};

use console::Style;

use super::{FAILURE, HEADING, PLAIN, WARNING};
use crate::doctor::{
    judge::{Kind, Problem},
    survey::{Survey, Timing, Way, figure, name_ranks, quantile},
};

const MOST_COLUMNS: usize = 12;

type Cell = (Style, String);
type Measure = fn(&Timing) -> f64;

const MEASURES: [(&str, Measure); 2] = [
    ("latency (us)", |timing| timing.latency_us),
    ("bandwidth (GB/s)", |timing| timing.bandwidth_gbs),
];

/// A row and a column of a matrix.
struct Party {
    row: String,
    column: String,
    ranks: Vec<usize>,
}

pub fn write(out: &mut dyn Write, survey: &Survey, problems: &[Problem]) -> io::Result<()> {
    let (mut tables, size) = (Vec::new(), survey.ranks.len());
    if size <= MOST_COLUMNS {
        let party = |rank| Party {
            row: survey.describe(rank),
            column: format!("{rank}"),
            ranks: vec![rank],
        };
        tables.extend(matrices(survey, problems, &(0..size).map(party).collect::<Vec<_>>()));
    } else {
        if (2..=MOST_COLUMNS).contains(&survey.hosts.len()) {
            let parties = survey.hosts.iter().enumerate().map(|(index, host)| {
                let ranks = survey.ranks_on(index);
                let row = format!("{}, {:.24}", host.name, name_ranks(&ranks));
                Party { row, column: host.name.clone(), ranks }
            });
            tables.extend(matrices(survey, problems, &parties.collect::<Vec<_>>()));
        }
        tables.push(summary(survey));
    }
    tables.iter().try_for_each(|rows| lay_out(out, rows))
}

/// Transport, latency and bandwidth, from each row to each column. Several pairs give their median.
fn matrices(survey: &Survey, problems: &[Problem], parties: &[Party]) -> Vec<Vec<Vec<Cell>>> {
    let matrix = |title: &str, marks: Kind, show: &dyn Fn(&[[usize; 2]]) -> Option<String>| {
        let marked = problems.iter().filter(|problem| problem.kind == marks);
        let marked: BTreeSet<_> = marked.flat_map(|problem| &problem.pairs).collect();
        let cell = |from: &Party, to: &Party| {
            let pairs =
                from.ranks.iter().flat_map(|&one| to.ranks.iter().map(move |&two| [one, two]));
            let pairs: Vec<_> = pairs.filter(|[one, two]| one != two).collect();
            let is_marked =
                |&[one, two]: &[usize; 2]| marked.contains(&[one.min(two), one.max(two)]);
            match show(&pairs) {
                _ if pairs.is_empty() => (PLAIN, "-".into()),
                _ if pairs.iter().any(|&[one, two]| survey.fault(one, two).is_some()) => {
                    (FAILURE, "broken".into())
                }
                Some(text) if pairs.iter().any(is_marked) => (WARNING, format!("!{text}")),
                text => (PLAIN, text.unwrap_or("?".into())),
            }
        };
        let titles = [title].into_iter().chain(parties.iter().map(|party| &*party.column));
        let mut rows = vec![titles.map(|text| (HEADING, text.into())).collect()];
        rows.extend(parties.iter().map(|from| {
            let cells = parties.iter().map(|to| cell(from, to));
            [(PLAIN, from.row.clone())].into_iter().chain(cells).collect()
        }));
        rows
    };
    let transports = matrix("transport", Kind::Fallback, &|pairs| {
        let ways = pairs.iter().filter_map(|&[from, to]| survey.way(from, to));
        let name = |way: &Way| {
            format!(
                "{}{}",
                way.transport,
                if way.is_in_the_clear { " (not encrypted)" } else { "" }
            )
        };
        let names: BTreeSet<_> = ways.map(name).collect();
        (!names.is_empty()).then(|| Vec::from_iter(names).join("+"))
    });
    let figures = MEASURES.map(|(title, measure)| {
        matrix(title, Kind::Slow, &|pairs| {
            let timings: Vec<_> =
                pairs.iter().filter_map(|&[from, to]| survey.timing(from, to)).collect();
            (!timings.is_empty()).then(|| figure(quantile(timings.iter().map(measure), 0.5)))
        })
    });
    [transports].into_iter().chain(figures).collect()
}

fn summary(survey: &Survey) -> Vec<Vec<Cell>> {
    let (mut counts, timings) = (BTreeMap::<_, usize>::new(), survey.timings_by_class());
    for class in survey.pairs().filter_map(|[one, other]| survey.class(one, other)) {
        *counts.entry(class).or_default() += 1;
    }
    let titles = ["least / median / most", "pairs", "timed", MEASURES[0].0, MEASURES[1].0];
    let mut rows = vec![titles.map(|text| (HEADING, text.into())).into()];
    for (class, pairs) in counts {
        let timings = timings.get(&class).map_or(&[][..], Vec::as_slice);
        let [latency, bandwidth] = MEASURES.map(|(_, measure)| {
            let at = |share| figure(quantile(timings.iter().map(|(_, own)| measure(own)), share));
            if timings.is_empty() { "?".into() } else { [0.0, 0.5, 1.0].map(at).join(" / ") }
        });
        let place = match (class.spans_hosts, class.is_in_the_clear) {
            (_, true) => "between hosts, not encrypted",
            (true, _) => "between hosts",
            _ => "within a host",
        };
        let (name, timed) = (format!("{} {place}", class.transport), timings.len().div_ceil(2));
        let cells = [name, pairs.to_string(), timed.to_string(), latency, bandwidth];
        rows.push(cells.map(|text| (PLAIN, text)).into());
    }
    rows
}

fn lay_out(out: &mut dyn Write, rows: &[Vec<Cell>]) -> io::Result<()> {
    let width_of = |column: usize| {
        let least = if column == 0 { MEASURES[1].0.len() } else { "broken".len() };
        rows.iter().map(|row| row[column].1.chars().count()).fold(least, usize::max)
    };
    let widths: Vec<_> = (0..rows[0].len()).map(width_of).collect();
    writeln!(out)?;
    for row in rows {
        for (column, ((style, text), &width)) in row.iter().zip(&widths).enumerate() {
            let text =
                if column == 0 { format!("{text:width$}") } else { format!("  {text:>width$}") };
            write!(out, "{}", style.apply_to(text))?;
        }
        writeln!(out)?;
    }
    Ok(())
}
