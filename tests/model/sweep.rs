//! The cases over which every collective is run.

use std::ops::DerefMut;

use bytemuck::Pod;
use rankwire::{
    Comm, Result,
    internals::{Algorithm, Tuning, tuned},
};

use crate::harness::tunings;

const CHUNK: usize = 64;
const BY_HOSTS: Tuning = Tuning { algorithm: Some(Algorithm::Hierarchical), chunk: Some(CHUNK) };

#[derive(Clone, Copy, Debug)]
pub enum Storage {
    Vec,
    Buffer,
    Mixed,
}

const STORAGES: [Storage; 3] = [Storage::Vec, Storage::Buffer, Storage::Mixed];

#[derive(Clone, Debug)]
pub struct Case {
    pub seed: usize,
    pub tuning: Tuning,
    pub storage: Storage,
    pub len: usize,
    /// The length of each rank's block, where there is one for each.
    pub block: usize,
    pub roots: Vec<usize>,
}

impl Case {
    pub fn comm(&self, world: &Comm) -> Comm {
        tuned(world, self.tuning)
    }
}

/// Lengths in all, and of a block.
fn lens(size: usize) -> [(usize, usize); 4] {
    [(0, 0), ((size - 1).max(1), 1), (37, 7), (101 * size + 3, 101)]
}

/// Each flat algorithm meets each length, and each root. Small groups also meet each storage with each.
pub fn small_cases(size: usize) -> Vec<Case> {
    let is_flat = |tuning: &Tuning| tuning.algorithm != BY_HOSTS.algorithm;
    let mut cases = Vec::new();
    for shift in 0..if size <= 4 { STORAGES.len() } else { 1 } {
        for tuning in tunings(CHUNK).into_iter().filter(is_flat) {
            for (index, (len, block)) in lens(size).into_iter().enumerate() {
                // An empty payload shows little, so it takes no root away from the others.
                let share =
                    |root: &usize| if len == 0 { *root == 0 } else { root % 3 == index % 3 };
                let roots = (0..size).filter(|root| size <= 4 || share(root)).collect();
                let storage = STORAGES[(index + shift + size) % STORAGES.len()];
                cases.push(Case { seed: cases.len(), tuning, storage, len, block, roots });
            }
        }
    }
    cases
}

/// The hierarchical algorithm meets each length, and with the last and longest, each root.
pub fn cases_by_hosts(size: usize) -> Vec<Case> {
    let case = |(seed, (len, block)): (usize, _)| {
        let roots = if seed == 3 { (0..size).collect() } else { vec![seed % size] };
        Case { seed, tuning: BY_HOSTS, storage: Storage::Vec, len, block, roots }
    };
    lens(size).into_iter().enumerate().map(case).collect()
}

/// Lengths at which the default choice changes algorithm, and real chunks and windows fill.
pub fn large_cases(size: usize) -> Vec<Case> {
    let case = |(seed, block): (usize, usize)| {
        STORAGES.map(|storage| Case {
            seed,
            tuning: Tuning::default(),
            storage,
            len: block * size + 1,
            block,
            roots: vec![seed % size],
        })
    };
    [1501, 20_011, 300_007].into_iter().enumerate().flat_map(case).collect()
}

type Words = Box<dyn DerefMut<Target = [u32]> + Send>;

/// A source and a destination of each storage. Slices of a `Buffer` are read in place as it is.
pub struct Memory {
    private: [Words; 2],
    shared: [Words; 2],
    rank: usize,
}

impl Memory {
    pub fn new(world: &Comm, cases: &[Case], element: usize) -> Result<Self> {
        let longest = cases.iter().map(|case| case.len.max(case.block * world.size())).max();
        // A short `Buffer` would be private memory.
        let words = (longest.unwrap_or(0) * element).max(64 << 10) / 4;
        Ok(Self {
            private: [Box::new(vec![0; words]), Box::new(vec![0; words])],
            shared: [Box::new(world.alloc(words)?), Box::new(world.alloc(words)?)],
            rank: world.rank(),
        })
    }

    /// A copy of `input`, and a destination of `len` elements of rubbish.
    pub fn load<T: Pod>(&mut self, case: &Case, input: &[T], len: usize) -> (&mut [T], &mut [T]) {
        let [src, dst] = match case.storage {
            Storage::Buffer => &mut self.shared,
            Storage::Mixed if self.rank.is_multiple_of(2) => &mut self.shared,
            _ => &mut self.private,
        };
        let (src, dst) = (&mut src[..size_of_val(input) / 4], &mut dst[..len * size_of::<T>() / 4]);
        src.copy_from_slice(bytemuck::cast_slice(input));
        dst.fill(0xdead_beef);
        (bytemuck::cast_slice_mut(src), bytemuck::cast_slice_mut(dst))
    }
}
