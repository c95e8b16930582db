use std::{fs::File, io::BufReader, iter::zip};

use crate::harness::{Outcome, assert_refused, run};

/// The whole plate after `steps`, row by row.
fn simulate(side: usize, steps: usize) -> Vec<f64> {
    let discs = [(0.35, 0.4, 0.2), (0.7, 0.7, 0.14), (0.8, 0.25, 0.08)];
    let places = || (0..side * side).map(|place| (place / side, place % side));
    let middle = |index| (index as f64 + 0.5) / side as f64;
    let is_hot = |(i, j)| discs.iter().any(|(y, x, r)| (middle(i) - y).hypot(middle(j) - x) < *r);
    let mut plate: Vec<f64> = places().map(is_hot).map(f64::from).collect();
    for _ in 0..steps {
        let at = |i, j| if i < side && j < side { plate[i * side + j] } else { 0.0 };
        let advance = |(i, j): (usize, usize)| {
            let around =
                at(i.wrapping_sub(1), j) + at(i + 1, j) + at(i, j.wrapping_sub(1)) + at(i, j + 1);
            at(i, j) + 0.2 * (around - 4.0 * at(i, j))
        };
        plate = places().map(advance).collect();
    }
    plate
}

#[track_caller]
fn assert_checksum(outcome: &Outcome, plate: &[f64]) {
    let terms = zip(plate, (1..).step_by(2)).map(|(cell, odd)| cell.to_bits().wrapping_mul(odd));
    let checksum = terms.fold(0, u64::wrapping_add);
    assert_ne!(checksum, 0, "a cold plate proves nothing");
    assert_eq!(outcome.value::<String>("checksum"), format!("{checksum:016x}"));
}

#[test]
fn any_number_of_ranks_gives_the_serial_plate_bit_for_bit() {
    let plate = simulate(47, 60);
    for ranks in [1, 2, 4, 5, 9] {
        assert_checksum(&run("heat", ranks, &["--cells", "47", "--steps", "60"]), &plate);
    }
}

#[test]
fn blocks_may_be_thin_or_empty() {
    let plate = simulate(3, 5);
    for ranks in [4, 5] {
        assert_checksum(&run("heat", ranks, &["--cells", "3", "--steps", "5"]), &plate);
    }
}

#[test]
fn each_pixel_is_as_bright_as_its_cell_is_hot() {
    let file = tempfile::NamedTempFile::new().unwrap();
    run("heat", 6, &["--cells", "47", "--steps", "20", "--output", file.path().to_str().unwrap()]);

    let decoder = png::Decoder::new(BufReader::new(File::open(&file).unwrap()));
    let mut reader = decoder.read_info().unwrap();
    assert_eq!(reader.info().size(), (47, 47));
    let mut pixels = vec![0; 47 * 47 * 3];
    reader.next_frame(&mut pixels).unwrap();
    for (pixel, temperature) in zip(pixels.chunks(3), simulate(47, 20)) {
        let brightness = pixel.iter().copied().map(f64::from).sum::<f64>() / (3.0 * 255.0);
        assert!((brightness - temperature).abs() < 1e-3, "{pixel:?} for {temperature}");
    }
}

#[test]
fn bad_arguments_are_named() {
    assert_refused("heat", &["--cells", "0"], "--cells");
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("missing/heat.png");
    let path = path.to_str().unwrap();
    assert_refused("heat", &["--steps", "1", "--output", path], &format!("cannot write {path}"));
}

#[test]
fn a_restart_on_other_ranks_gives_the_serial_plate() {
    let folder = tempfile::tempdir().unwrap();
    let saving = ["--checkpoints", folder.path().to_str().unwrap(), "--every", "10", "--restart"];
    for (ranks, steps, before) in [(4, 25, 0), (3, 60, 20), (2, 45, 40)] {
        let outcome = run(
            "heat",
            ranks,
            &[&saving[..], &["--cells", "47", "--steps", &steps.to_string()]].concat(),
        );
        assert_eq!(outcome.value::<usize>("steps done before"), before);
        assert_checksum(&outcome, &simulate(47, steps));
    }
    assert_refused("heat", &[&saving[..], &["--cells", "48"]].concat(), "its shape is [47, 47]");
}
