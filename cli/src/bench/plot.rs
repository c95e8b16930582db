//! Drawing the figures as SVG.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use plotters::coord::Shift;
use plotters::prelude::*;
use tempfile::NamedTempFile;

use super::row::Row;

const PIXELS: (u32, u32) = (1000, 420);
const COLOUR: RGBColor = RGBColor(42, 127, 98);

/// A place that is known to take the plot. What is there stays until the plot is whole.
pub struct Plot(PathBuf);

impl Plot {
    /// Fails now, and not after the measurements.
    pub fn at(path: &Path) -> Result<Self> {
        ensure!(!path.is_dir(), "{} is a folder: give --plot a file's name", path.display());
        let plot = Self(path.into());
        plot.draft()?;
        Ok(plot)
    }

    fn draft(&self) -> Result<NamedTempFile> {
        let folder = self.0.parent().unwrap_or(Path::new("."));
        let draft = crate::os::files::drafts().tempfile_in(folder);
        draft.map_err(|error| std::io::Error::from(error.kind())).with_context(|| self.refusal())
    }

    fn refusal(&self) -> String {
        format!("cannot write {}; give --plot a file in a writable folder", self.0.display())
    }

    pub fn draw(&self, title: &str, rows: &[Row]) -> Result<()> {
        let mut svg = String::new();
        {
            let page = SVGBackend::with_string(&mut svg, PIXELS).into_drawing_area();
            page.fill(&WHITE)?;
            let (left, right) =
                page.titled(title, ("sans-serif", 20))?.split_horizontally(PIXELS.0 / 2);
            let series = |value: fn(&Row) -> f64| -> Vec<_> {
                rows.iter().map(|row| ((row.size.max(1) as f64).log2(), value(row))).collect()
            };
            let power_of_ten = |exponent: f64| three_digits(10f64.powf(exponent));
            panel(&left, "time (µs)", &series(|row| row.time_us.max(1e-3).log10()), power_of_ten)?;
            panel(&right, "algbw (GB/s)", &series(|row| row.algbw_gbs), three_digits)?;
            page.present()?;
        }
        let mut draft = self.draft()?;
        draft.write_all(svg.as_bytes()).with_context(|| self.refusal())?;
        draft.persist(&self.0).map(drop).with_context(|| self.refusal())
    }
}

/// `points` have the size's logarithm first.
fn panel(
    area: &DrawingArea<SVGBackend<'_>, Shift>,
    name: &str,
    points: &[(f64, f64)],
    label: impl Fn(f64) -> String,
) -> Result<()> {
    let span = |of: fn(&(f64, f64)) -> f64| {
        let low = points.iter().map(of).fold(f64::INFINITY, f64::min).floor();
        low..points.iter().map(of).fold(low + 1.0, f64::max).ceil()
    };
    let (sizes, values) = (span(|point| point.0), span(|point| point.1));
    let steps = |span: &std::ops::Range<f64>| ((span.end - span.start) as usize + 1).min(8);
    let (size_labels, value_labels) = (steps(&sizes), steps(&values));
    let mut chart = ChartBuilder::on(area)
        .margin(20)
        .x_label_area_size(40)
        .y_label_area_size(60)
        .build_cartesian_2d(sizes, values)?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .x_labels(size_labels)
        .y_labels(value_labels)
        .x_label_formatter(&|&exponent| size_label(exponent))
        .y_label_formatter(&|&value| label(value))
        .label_style(("sans-serif", 14))
        .x_desc("size")
        .y_desc(name)
        .draw()?;
    chart.draw_series(LineSeries::new(points.iter().copied(), COLOUR.stroke_width(2)))?;
    chart.draw_series(points.iter().map(|&point| Circle::new(point, 3, COLOUR.filled())))?;
    Ok(())
}

fn three_digits(value: f64) -> String {
    format!("{value:.2e}").parse().unwrap_or(value).to_string()
}

fn size_label(exponent: f64) -> String {
    let unit = (exponent as usize / 10).min(3);
    let count = three_digits((exponent - 10.0 * unit as f64).exp2());
    format!("{count} {}", ["B", "KiB", "MiB", "GiB"][unit])
}
