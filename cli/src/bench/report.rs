//! Printing the figures, as a table or as JSON, and the progress.

use anyhow::Result;
use serde::Serialize;

use super::Args;
use super::element::Redop;
use super::plot::Plot;
use super::row::Row;
use crate::os::Stream;
use crate::output::print;
use crate::progress::Progress;

#[derive(Serialize)]
pub struct Report {
    operation: String,
    ranks: usize,
    memory: &'static str,
    results: Vec<Row>,
    #[serde(skip)]
    json: bool,
    #[serde(skip)]
    plot: Option<Plot>,
    #[serde(skip)]
    progress: Progress,
}

fn line(cells: [&str; 9]) -> String {
    const WIDTHS: [usize; 9] = [11, 11, 6, 13, 9, 9, 13, 13, 7];
    cells.iter().zip(WIDTHS).map(|(cell, width)| format!(" {cell:>width$}")).collect()
}

impl Report {
    pub fn start(args: &Args, ranks: usize, sizes: usize) -> Result<Self> {
        let stream = if args.to_terminal && !args.json { Stream::Stdout } else { Stream::Stderr };
        let report = Self {
            operation: args.operation.name(),
            ranks,
            memory: args.memory(),
            results: Vec::new(),
            json: args.json,
            plot: args.plot.as_deref().map(Plot::at).transpose()?,
            progress: Progress::new(Some(stream)),
        };
        report.progress.begin("sizes", sizes);
        if !args.json {
            let names =
                line(["size", "count", "type", "time", "algbw", "busbw", "p50", "p99", "wrong"]);
            let units =
                line(["(B)", "(elements)", "", "(us)", "(GB/s)", "(GB/s)", "(us)", "(us)", ""]);
            print(|out| writeln!(out, "# {}\n#{names}\n#{}", report.title(), units.trim_end()))?;
        }
        Ok(report)
    }

    fn title(&self) -> String {
        format!("{}, {} ranks, {}", self.operation, self.ranks, self.memory)
    }

    /// Returns whether further rows are of any use.
    pub fn add(&mut self, row: Row) -> Result<bool> {
        let [size, count, wrong] =
            [row.size as u64, row.count as u64, row.wrong].map(|whole| whole.to_string());
        let [time, p50, p99] =
            [row.time_us, row.p50_us, row.p99_us].map(|micros| format!("{micros:.3}"));
        let [algbw, busbw] = [row.algbw_gbs, row.busbw_gbs].map(|rate| format!("{rate:.2}"));
        let mut text = " ".to_owned()
            + &line([&size, &count, row.r#type, &time, &algbw, &busbw, &p50, &p99, &wrong]);
        if let (Some(algorithm), Some(reason)) = (row.algorithm, row.reason)
            && self.results.last().is_none_or(|last| last.reason != row.reason)
        {
            text = format!("# {algorithm}: {reason}\n{text}");
        }
        let variant = |row: &Row| {
            (row.redop.filter(|&redop| redop != Redop::Sum), row.root.filter(|&root| root != 0))
        };
        if self.results.last().map_or((None, None), variant) != variant(&row) {
            let redop = row.redop.map(|redop| format!("{redop:?}").to_lowercase());
            let words: Vec<_> =
                redop.into_iter().chain(row.root.map(|root| format!("root {root}"))).collect();
            text = format!("# {}\n{text}", words.join(", "));
        }
        self.results.push(row);
        self.progress.step();
        let is_read = self.json || self.progress.aside(|| print(|out| writeln!(out, "{text}")))?;
        Ok(is_read || self.plot.is_some())
    }

    pub fn finish(self) -> Result<()> {
        let (title, json) = (self.title(), serde_json::to_string(&self)?);
        drop(self.progress);
        if self.json {
            print(|out| writeln!(out, "{json}"))?;
        }
        self.plot.map_or(Ok(()), |plot| plot.draw(&title, &self.results))
    }
}
