//! The shipped PTX gives the bits of the host kernels.
//!
//! With `CUDA_STANDIN_REAL_DRIVER=1` this runs on the machine's own driver and first GPU. The binary
//! then needs no other file.

#![cfg(target_os = "linux")]

use std::sync::{Arc, Once};

use cudarc::{
    driver::{
        CudaContext, CudaFunction, CudaStream, DevicePtr, DeviceRepr, LaunchConfig, PushKernelArg,
    },
    nvrtc::Ptx,
};
use fastrand::Rng;
use half::{bf16, f16};
use rankwire_collectives::kernel::{ElementType, Kernel, Operator};

const FROM_PARTIALS: u32 = 1;
const TO_PARTIALS: u32 = 2;
/// Bytes around each array, which must stay as they are.
const GUARD: usize = 32;

#[repr(C)]
struct Sources([u64; 8]);
// SAFETY: it has the layout of the kernels' `Sources`.
unsafe impl DeviceRepr for Sources {}

fn open_device() -> Arc<CudaStream> {
    static LOAD: Once = Once::new();
    let is_real = std::env::var("CUDA_STANDIN_REAL_DRIVER").is_ok_and(|value| value == "1");
    LOAD.call_once(|| {
        // SAFETY: it only sets a time limit.
        unsafe { libc::alarm(300) };
        if !is_real {
            rankwire_cuda_standin::load();
        }
    });
    let context = CudaContext::new(0).unwrap();
    assert_eq!(rankwire_cuda_standin::counters().is_none(), is_real, "the wrong driver is loaded");
    println!("running on {}", context.name().unwrap());
    context.new_stream().unwrap()
}

/// One operator on one type, on both sides.
struct Pair {
    name: String,
    stream: Arc<CudaStream>,
    device: CudaFunction,
    host: &'static Kernel,
}

fn pairs(element: ElementType, ptx: &str) -> Vec<Pair> {
    let stream = open_device();
    let module = stream.context().load_module(Ptx::from_src(ptx)).unwrap();
    let pair = |operator: Operator| {
        let entry = format!("fold_{}", operator.name().trim_start_matches("Bit").to_lowercase());
        let (host, device) = (Kernel::builtin(operator, element), module.load_function(&entry));
        let name = format!("{entry} on {}", element.name());
        assert_eq!(host.is_some(), device.is_ok(), "{name} is on one side only");
        Some(Pair { name, stream: stream.clone(), device: device.ok()?, host: host? })
    };
    Operator::ALL.iter().copied().filter_map(pair).collect()
}

#[derive(Clone, Copy, Debug, Default)]
struct Case {
    count: usize,
    flags: u32,
    /// How many the first source holds.
    ranks: u32,
    blocks_and_size: (u32, u32),
    /// The array that is one value off a 16-byte boundary. The output comes after the sources.
    shifted: Option<usize>,
    /// The source that is also the output.
    in_place: Option<usize>,
}

impl Pair {
    fn value_size(&self, is_partial: bool) -> usize {
        if is_partial { self.host.partial_size } else { self.host.element_size }
    }

    /// The result, and whether it has overflowed.
    fn on_host(&self, sources: &[Vec<u8>], case: Case) -> (Vec<u8>, bool) {
        let Case { count, flags, ranks, .. } = case;
        let widen = |elements: &Vec<u8>| {
            let mut partials = vec![0; count * self.value_size(true)];
            // SAFETY: both have `count` values.
            unsafe { self.host.widen(partials.as_mut_ptr(), elements.as_ptr(), count) };
            partials
        };
        let first = &sources[0];
        let mut partials = if flags & FROM_PARTIALS != 0 { first.clone() } else { widen(first) };
        let (mut ranks, mut overflows) = (ranks as usize, false);
        for source in &sources[1..] {
            let left = partials.as_mut_ptr();
            // SAFETY: both have `count` partial results.
            overflows |=
                unsafe { self.host.combine(left, left, widen(source).as_ptr(), count, [ranks, 1]) };
            ranks += 1;
        }
        if flags & TO_PARTIALS != 0 {
            return (partials, overflows);
        }
        let mut elements = vec![0; count * self.value_size(false)];
        // SAFETY: both have `count` values.
        unsafe { self.host.finish(elements.as_mut_ptr(), partials.as_ptr(), count, ranks) };
        (elements, overflows)
    }

    /// Lays all arrays out in one allocation, and compares all of it afterwards.
    fn check(&self, sources: &[Vec<u8>], case: Case) {
        let (result, overflows) = self.on_host(sources, case);
        // It starts with the word that tells of an overflow.
        let (mut image, mut offsets) = (vec![0; 4], Vec::new());
        for (index, array) in sources.iter().chain([&vec![0x5a; result.len()]]).enumerate() {
            let shift = if case.shifted == Some(index) { array.len() / case.count } else { 0 };
            image.resize((image.len() + GUARD).next_multiple_of(16) + shift, 0x5a);
            offsets.push(image.len());
            image.extend_from_slice(array);
        }
        image.extend([0x5a; GUARD]);
        let in_place = case.in_place.filter(|&source| sources[source].len() == result.len());
        let out = offsets[in_place.unwrap_or(sources.len())];

        let memory = self.stream.clone_htod(&image).unwrap();
        let base = memory.device_ptr(&self.stream).0;
        let mut pointers = Sources([0; 8]);
        for (pointer, &offset) in pointers.0.iter_mut().zip(&offsets[..sources.len()]) {
            *pointer = base + offset as u64;
        }
        let (target, source_count) = (base + out as u64, sources.len() as u32);
        let mut launch = self.stream.launch_builder(&self.device);
        launch.arg(&target).arg(&pointers).arg(&source_count);
        launch.arg(&case.count).arg(&case.flags).arg(&case.ranks).arg(&base);
        let (blocks, size) = case.blocks_and_size;
        let shape =
            LaunchConfig { grid_dim: (blocks, 1, 1), block_dim: (size, 1, 1), shared_mem_bytes: 0 };
        // SAFETY: the arguments are the kernel's, and every array has `count` values.
        unsafe { launch.launch(shape) }.unwrap();
        let found = self.stream.clone_dtoh(&memory).unwrap();

        image[out..out + result.len()].copy_from_slice(&result);
        image[0] = overflows.into();
        if found != image {
            let at = found.iter().zip(&image).position(|(found, wanted)| found != wanted).unwrap();
            let near = at & !7..(at & !7) + 16;
            panic!(
                "{} with {source_count} sources, {case:?}: byte {} of the output is in {:02x?}, \
                 and the host has {:02x?}",
                self.name,
                at as isize - out as isize,
                &found[near.clone()],
                &image[near],
            );
        }
    }
}

fn mantissa_bits(element: ElementType) -> Option<usize> {
    match element {
        ElementType::F16 => Some(10),
        ElementType::Bf16 => Some(7),
        ElementType::F32 => Some(23),
        ElementType::F64 => Some(52),
        _ => None,
    }
}

/// The bits of the values at the edges of a type.
fn special_values(element: ElementType) -> Vec<u128> {
    let bits = element.size() * 8;
    let sign = 1 << (bits - 1);
    let magnitudes = match mantissa_bits(element) {
        Some(mantissa) => {
            let normal = 1 << mantissa;
            let (infinity, one) = (sign - normal, sign / 2 - normal);
            let (quiet_nan, signalling_nan) = (infinity + normal / 2 + 5, infinity + 1);
            vec![0, 1, normal - 1, normal, one, infinity - 1, infinity, quiet_nan, signalling_nan]
        }
        None => vec![0, 1, (1 << (bits / 2)) - 1, 1 << (bits / 2), sign - 2, sign - 1],
    };
    magnitudes.iter().flat_map(|&magnitude| [magnitude, magnitude | sign]).collect()
}

/// Half of the floats are of like size, so that their sums round.
fn random_value(element: ElementType, rng: &mut Rng) -> u128 {
    let modest = rng.f64() * 8.0 - 4.0;
    match element {
        _ if rng.bool() => rng.u128(..),
        ElementType::F16 => f16::from_f64(modest).to_bits().into(),
        ElementType::Bf16 => bf16::from_f64(modest).to_bits().into(),
        ElementType::F32 => (modest as f32).to_bits().into(),
        ElementType::F64 => modest.to_bits().into(),
        _ => rng.u128(..),
    }
}

fn array(size: usize, values: impl Iterator<Item = u128>) -> Vec<u8> {
    let mut bytes = Vec::new();
    values.for_each(|value| bytes.extend_from_slice(&value.to_le_bytes()[..size]));
    bytes
}

/// The first two start with every pair of special values, as far as `count` goes.
fn sources(element: ElementType, flags: u32, count: usize, rng: &mut Rng) -> Vec<Vec<u8>> {
    let is_half = matches!(element, ElementType::F16 | ElementType::Bf16);
    let source = |source: usize| {
        let is_partial = source == 0 && flags & FROM_PARTIALS != 0;
        let element = if is_partial && is_half { ElementType::F32 } else { element };
        let special = special_values(element);
        let value = |index: usize| match source {
            0 if index < special.len().pow(2) => special[index % special.len()],
            1 if index < special.len().pow(2) => special[index / special.len()],
            _ => random_value(element, rng),
        };
        array(element.size(), (0..count).map(value))
    };
    (0..8).map(source).collect()
}

fn agrees_with_the_host(element: ElementType, ptx: &str) {
    let mut rng = Rng::with_seed(element as u64);
    let pairs = pairs(element, ptx);
    for flags in 0..4 {
        for count in [0, 1, 15, 16, 17, 499] {
            let all = sources(element, flags, count, &mut rng);
            let source_counts = if count > 100 { vec![1, 2, 3, 8] } else { vec![rng.usize(1..=8)] };
            for (pair, &used) in
                pairs.iter().flat_map(|it| source_counts.iter().map(move |n| (it, n)))
            {
                for shifted in [None, (count > 0).then(|| rng.usize(..=used))] {
                    let shapes = [(1, 7), (3, 33), (2, 64), (1, 1024)];
                    let case = Case {
                        count,
                        flags,
                        ranks: rng.choice([1, 3, 8, 1000, 16_000]).unwrap(),
                        blocks_and_size: if count == 17 { (1, 1) } else { shapes[rng.usize(..4)] },
                        shifted,
                        in_place: rng.bool().then(|| rng.usize(..used)),
                    };
                    pair.check(&all[..used], case);
                }
            }
        }
    }
}

macro_rules! ptx {
    ($name:ident) => {
        include_str!(concat!("../../kernels/ptx/", stringify!($name), ".ptx"))
    };
}

macro_rules! every_type {
    ($($name:ident: $element:ident),*) => {
        mod every_operator_agrees_with_the_host_on {$(
            #[test]
            fn $name() {
                super::agrees_with_the_host(super::ElementType::$element, ptx!($name));
            }
        )*}
    };
}
every_type! {
    i8: I8, i16: I16, i32: I32, i64: I64, i128: I128,
    u8: U8, u16: U16, u32: U32, u64: U64, u128: U128,
    f16: F16, bf16: Bf16, f32: F32, f64: F64
}

#[test]
fn every_half_widens_and_every_tie_rounds_as_on_the_host() {
    for (element, ptx) in [(ElementType::F16, ptx!(f16)), (ElementType::Bf16, ptx!(bf16))] {
        let sum = &pairs(element, ptx)[0];
        let halves = [array(2, 0..1 << 16)];
        let case = Case { count: 1 << 16, ranks: 1, blocks_and_size: (8, 256), ..Case::default() };
        let widening = Case { flags: TO_PARTIALS, ..case };
        sum.check(&halves, case);
        sum.check(&halves, widening);

        let widened = sum.on_host(&halves, widening).0;
        let widened: Vec<_> =
            widened.as_chunks().0.iter().map(|&it| f32::from_le_bytes(it)).collect();
        let ties = widened.windows(2).map(|pair| pair[0].midpoint(pair[1]).to_bits());
        let around = ties.flat_map(|tie| [tie.wrapping_sub(1), tie, tie.wrapping_add(1)]);
        let partials = array(4, around.map(u128::from));
        let narrowing = Case { count: partials.len() / 4, flags: FROM_PARTIALS, ..case };
        sum.check(&[partials], narrowing);
    }
}

#[test]
fn a_large_grid_strides_over_a_larger_array() {
    let count = (2 << 20) + 3;
    let mut rng = Rng::with_seed(1);
    let sources = [(); 2].map(|()| array(4, (0..count).map(|_| rng.f32().to_bits().into())));
    let case = Case { count, ranks: 1, blocks_and_size: (256, 1024), ..Case::default() };
    pairs(ElementType::F32, ptx!(f32))[0].check(&sources, case);
}

#[test]
fn each_pair_of_special_integers_overflows_as_on_the_host() {
    macro_rules! types {
        ($($name:ident: $element:ident),*) => { [$((ElementType::$element, ptx!($name))),*] };
    }
    let signed = types!(i8: I8, i16: I16, i32: I32, i64: I64, i128: I128);
    let unsigned = types!(u8: U8, u16: U16, u32: U32, u64: U64, u128: U128);
    for (element, ptx) in signed.into_iter().chain(unsigned) {
        let half = 1u128 << (element.size() * 4 - 1);
        let roots = [2, half, 2 * half, 3 * half / 2].map(|root| [root, root.wrapping_neg()]);
        let values = [special_values(element), roots.concat()].concat();
        let case = Case { count: 1, ranks: 1, blocks_and_size: (1, 1), ..Case::default() };
        for pair in &pairs(element, ptx)[..2] {
            for (&a, &b) in values.iter().flat_map(|a| values.iter().map(move |b| (a, b))) {
                pair.check(&[a, b].map(|it| array(element.size(), [it].into_iter())), case);
            }
        }
    }
}
