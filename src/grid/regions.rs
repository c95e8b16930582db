//! Which cells go from which rank to which. No I/O here.
//!
//! Each axis is solved alone, and the regions are the products. Ghosts may reach past a neighbour,
//! or round a periodic axis more than once.

use std::collections::BTreeMap;

use super::{Corners, layout::Layout};

/// A run of cells along one axis that one place needs and another, or the same, has.
#[derive(Clone, Copy)]
struct Run {
    owner: usize,
    /// Where it starts in the owner's padded array.
    source: usize,
    needer: usize,
    destination: usize,
    len: usize,
    is_ghost: bool,
}

/// The cells of a padded array that go to or come from each peer, in the order in which they travel.
pub(super) type Rows = BTreeMap<usize, Vec<Strided>>;

/// So many rows of cells, at equal distances.
#[derive(Clone, Copy)]
pub(super) struct Strided {
    pub start: usize,
    pub row: usize,
    pub count: usize,
    pub stride: usize,
}

/// The runs that make up the padded array at `place`, where `extents` are the interior lengths.
fn runs_needed_at(place: usize, extents: &[usize], periodic: bool, width: usize) -> Vec<Run> {
    let (places, own) = (extents.len(), extents[place]);
    let run = |owner, source, destination, len, is_ghost| Run {
        owner,
        source,
        needer: place,
        destination,
        len,
        is_ghost,
    };
    let mut runs = vec![run(place, width, width, own, false)];
    if extents.iter().all(|&extent| extent == 0) {
        return runs;
    }
    for forwards in [false, true] {
        let (mut owner, mut filled) = (place, 0);
        while filled < width && (periodic || owner != if forwards { places - 1 } else { 0 }) {
            owner = (owner + if forwards { 1 } else { places - 1 }) % places;
            let len = extents[owner].min(width - filled);
            runs.push(match forwards {
                true => run(owner, width, width + own + filled, len, true),
                false => run(owner, width + extents[owner] - len, width - filled - len, len, true),
            });
            filled += len;
        }
    }
    runs
}

/// Every way to pick one item from each list, in lexicographic order.
fn product<const D: usize>(lens: [usize; D]) -> impl Iterator<Item = [usize; D]> {
    let layout = Layout { dims: lens, periodic: [false; D] };
    (0..lens.iter().product()).map(move |index| layout.coords_of(index))
}

/// The rows that `rank` sends, and those that it receives. `extents[axis][place]` is an interior length.
pub(super) fn plan<const D: usize>(
    layout: &Layout<D>,
    rank: usize,
    extents: &[Vec<usize>; D],
    widths: [usize; D],
    corners: Corners,
) -> (Rows, Rows) {
    let coords = layout.coords_of(rank);
    let padded = Layout {
        dims: std::array::from_fn(|axis| extents[axis][coords[axis]] + 2 * widths[axis]),
        periodic: [false; D],
    };
    let all_runs: [Vec<Run>; D] = std::array::from_fn(|axis| {
        let places = 0..layout.dims[axis];
        places
            .flat_map(|place| {
                runs_needed_at(place, &extents[axis], layout.periodic[axis], widths[axis])
            })
            .filter(|run| run.len > 0)
            .collect()
    });

    // Both ends go through the regions of a pair in the same order.
    let rows = |sending: bool| {
        let own_end = |run: &Run| {
            if sending { (run.owner, run.source) } else { (run.needer, run.destination) }
        };
        let runs: [Vec<&Run>; D] = std::array::from_fn(|axis| {
            all_runs[axis].iter().filter(|run| own_end(run).0 == coords[axis]).collect()
        });
        let mut rows = Rows::new();
        for choice in product(runs.each_ref().map(Vec::len)) {
            let region: [&Run; D] = std::array::from_fn(|axis| runs[axis][choice[axis]]);
            match region.iter().filter(|run| run.is_ghost).count() {
                0 => continue,
                2.. if corners == Corners::No => continue,
                _ => {}
            }
            let peer =
                layout.rank_at(region.map(|run| if sending { run.needer } else { run.owner }));
            let mut lens = region.map(|run| run.len);
            let row = std::mem::replace(&mut lens[D - 1], 1);
            let inner = lens.iter().rposition(|&len| len > 1).unwrap_or(D - 1);
            let (count, stride) =
                (std::mem::replace(&mut lens[inner], 1), padded.dims[inner + 1..].iter().product());
            rows.entry(peer).or_default().extend(product(lens).map(|within| {
                let start = padded
                    .rank_at(std::array::from_fn(|axis| own_end(region[axis]).1 + within[axis]));
                Strided { start, row, count, stride }
            }));
        }
        rows
    };
    (rows(true), rows(false))
}
