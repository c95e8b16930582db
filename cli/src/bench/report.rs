//! Printing the figures, as a table or as JSON.

use std::io::{self, Write};

use serde::Serialize;

use super::Args;

/// The figures for one size. The field names are those of the JSON.
#[derive(Clone, Serialize)]
pub struct Row {
    pub size: usize,
    pub count: usize,
    pub r#type: &'static str,
    pub time_us: f64,
    pub algbw_gbs: f64,
    pub busbw_gbs: f64,
    pub p50_us: f64,
    pub p99_us: f64,
    pub wrong: u64,
}

#[derive(Serialize)]
pub struct Report {
    operation: String,
    ranks: usize,
    memory: &'static str,
    results: Vec<Row>,
    #[serde(skip)]
    json: bool,
}

fn line(cells: [&str; 9]) -> String {
    const WIDTHS: [usize; 9] = [11, 11, 6, 13, 9, 9, 13, 13, 7];
    cells.iter().zip(WIDTHS).map(|(cell, width)| format!(" {cell:>width$}")).collect()
}

impl Report {
    pub fn start(args: &Args, ranks: usize) -> io::Result<Self> {
        let (operation, memory) = (args.operation.name(), args.memory());
        if !args.json {
            let names =
                line(["size", "count", "type", "time", "algbw", "busbw", "p50", "p99", "wrong"]);
            let units =
                line(["(B)", "(elements)", "", "(us)", "(GB/s)", "(GB/s)", "(us)", "(us)", ""]);
            writeln!(
                io::stdout(),
                "# {operation}, {ranks} ranks, {memory}\n#{names}\n#{}",
                units.trim_end()
            )?;
        }
        Ok(Self { operation, ranks, memory, results: Vec::new(), json: args.json })
    }

    pub fn add(&mut self, row: Row) -> io::Result<()> {
        if !self.json {
            let [size, count, wrong] =
                [row.size as u64, row.count as u64, row.wrong].map(|whole| whole.to_string());
            let [time, p50, p99] =
                [row.time_us, row.p50_us, row.p99_us].map(|micros| format!("{micros:.3}"));
            let [algbw, busbw] = [row.algbw_gbs, row.busbw_gbs].map(|rate| format!("{rate:.2}"));
            writeln!(
                io::stdout(),
                " {}",
                line([&size, &count, row.r#type, &time, &algbw, &busbw, &p50, &p99, &wrong])
            )?;
        }
        self.results.push(row);
        Ok(())
    }

    pub fn finish(self) -> io::Result<()> {
        if self.json {
            writeln!(io::stdout(), "{}", serde_json::to_string(&self)?)?;
        }
        Ok(())
    }
}
