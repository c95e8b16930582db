//! Drawing the plate.

use std::{fs::File, io::BufWriter, path::Path};

use ndarray::Array2;
use rankwire::{Error, Result};

/// Writes temperatures from 0 to 1 as a PNG, one pixel per cell.
pub fn write(plate: &Array2<f64>, path: &Path) -> Result<()> {
    encode(plate, path)
        .map_err(|error| Error::other(format!("cannot write {}: {error}", path.display())))
}

fn encode(plate: &Array2<f64>, path: &Path) -> Result<(), png::EncodingError> {
    let file = BufWriter::new(File::create(path)?);
    let mut encoder = png::Encoder::new(file, plate.ncols() as u32, plate.nrows() as u32);
    encoder.set_color(png::ColorType::Rgb);
    let mut writer = encoder.write_header()?;
    writer.write_image_data(&plate.iter().copied().flat_map(glow).collect::<Vec<_>>())?;
    writer.finish()
}

/// From black through red and yellow to white: each colour channel takes a third of the range.
fn glow(temperature: f64) -> [u8; 3] {
    [0.0, 1.0, 2.0].map(|start| (255.0 * (3.0 * temperature - start).clamp(0.0, 1.0)).round() as u8)
}
