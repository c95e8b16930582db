//! What is compared of a slice's elements.

use std::collections::HashSet;

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};
use rankwire_codec::{Signature, fingerprint};

macro_rules! cell {
    ($($module:ident: $field:ty;)*) => {$(
        mod $module {
            #[derive(Clone, Copy, super::Pod, super::Zeroable)]
            #[repr(C)]
            pub struct Cell($field);
        }
    )*};
}

cell! {
    here: [f32; 2];
    elsewhere: [f32; 2];
    larger: [f32; 3];
    aligned: f64;
}

fn of<T: Pod>() -> u64 {
    Signature::of_slice::<T>().fingerprint
}

#[test]
fn the_name_size_and_alignment_count_and_the_module_does_not() {
    assert_eq!(of::<[here::Cell; 2]>(), of::<[elsewhere::Cell; 2]>());
    let cells = [of::<here::Cell>(), of::<larger::Cell>(), of::<aligned::Cell>(), of::<[f32; 2]>()];
    let all = [cells, [of::<f16>(), of::<bf16>(), of::<u16>(), Signature::SERDE]].concat();
    assert_eq!(HashSet::<_>::from_iter(&all).len(), all.len());
}

/// The values are from the test suite of the FNV specification.
#[test]
fn the_fingerprint_is_fnv_1a() {
    assert_eq!(fingerprint(*b"a"), 0xaf63_dc4c_8601_ec8c);
    assert_eq!(fingerprint(*b"foobar"), 0x8594_4171_f739_67e8);
}
