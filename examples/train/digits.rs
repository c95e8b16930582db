//! The data: 1797 handwritten digits of 8 by 8 pixels.
//!
//! E. Alpaydin and C. Kaynak, "Optical Recognition of Handwritten Digits", UCI Machine Learning
//! Repository, 1998, <https://doi.org/10.24432/C50P49>, CC BY 4.0, as the smartcore crate ships it.

pub const PIXELS: usize = 64;
pub const CLASSES: usize = 10;
const FULL_INK: f32 = 16.0;

pub struct Digit {
    /// From 0 to 1.
    pub pixels: [f32; PIXELS],
    pub label: usize,
}

pub struct Digits {
    pub training: Vec<Digit>,
    /// Every fifth digit. Training never sees these.
    pub test: Vec<Digit>,
}

pub fn load() -> Digits {
    let dataset = smartcore::dataset::digits::load_dataset();
    let mut digits = Digits { training: Vec::new(), test: Vec::new() };
    for (index, (ink, label)) in dataset.data.chunks(PIXELS).zip(dataset.target).enumerate() {
        let pixels = std::array::from_fn(|pixel| ink[pixel] / FULL_INK);
        let split = if index % 5 == 0 { &mut digits.test } else { &mut digits.training };
        split.push(Digit { pixels, label: label as usize });
    }
    digits
}
