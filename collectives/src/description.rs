//! What the ranks must agree on before a collective may succeed.

use std::any::{TypeId, type_name};

use bytemuck::{Pod, Zeroable};
use rankwire_codec::Signature;
use rankwire_core::activity::Name;
use strum::{FromRepr, VariantNames};

use crate::{
    Reduction,
    kernel::{ElementType, Operator},
};

/// A collective, as the user calls it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr, VariantNames)]
#[strum(serialize_all = "snake_case")]
#[repr(u8)]
#[allow(missing_docs)]
pub enum Operation {
    Barrier,
    Allreduce,
    Broadcast,
    AllreduceMany,
    Reduce,
    ReduceScatter,
    Scan,
    ExclusiveScan,
    Allgather,
    Gather,
    Scatter,
    Alltoall,
    Allgatherv,
    Gatherv,
    Scatterv,
    Alltoallv,
    AllgatherValues,
    GatherValues,
    ScatterValues,
    AlltoallValues,
    BroadcastValue,
    Split,
    Duplicate,
    Grid,
    Halo,
    Window,
    Open,
    Fence,
    Close,
    AllgatherInPlace,
    AllgathervInto,
    GathervInto,
    ScattervInto,
    AlltoallvInto,
    ReduceScatterv,
    Exchange,
    Ghosts,
    MinLoc,
    MaxLoc,
    All,
    Any,
    Line,
    WriteNpy,
    ReadNpy,
}

impl Operation {
    /// The name of its method.
    pub const fn name(self) -> Name {
        &Self::VARIANTS[self as usize]
    }
}

/// The type of a buffer's elements.
#[derive(Clone, Copy, Debug)]
pub struct Element {
    /// The low bits hold a number type, or with [`Self::SIZES`] set, the size of another. The high bits tell how
    /// many numbers make an element, if it is made of several.
    tag: u32,
    pub(crate) fingerprint: u64,
    pub(crate) size: usize,
    pub(crate) name: &'static str,
}

impl Element {
    const SIZES: u32 = 1 << 10;
    const COMPLEX: u32 = 1 << 11;
    const ARRAY: u32 = 1 << 12;

    /// For a collective that carries no data of the user's.
    pub const NONE: Self = Self::number(ElementType::U8);

    /// A number type.
    #[inline]
    pub const fn number(number: ElementType) -> Self {
        Self { tag: number as u32, fingerprint: 0, size: number.size(), name: number.name() }
    }

    /// A type that is reduced number by number: a complex number, or an array of `len` of those or of real ones.
    #[inline]
    pub fn compound(
        number: ElementType,
        is_complex: bool,
        len: Option<usize>,
        name: &'static str,
    ) -> Self {
        let len = len.map_or(0, |len| len.min((u32::MAX / Self::ARRAY) as usize) as u32);
        let tag = number as u32 | (u32::from(is_complex) * Self::COMPLEX) | (len * Self::ARRAY);
        Self {
            tag,
            name: if tag == number as u32 { number.name() } else { name },
            ..Self::number(number)
        }
    }

    /// Any plain type.
    #[inline]
    pub fn of<T: Pod>() -> Self {
        macro_rules! numbers {
            ($($type:ty: $number:ident),*) => {
                $(if TypeId::of::<T>() == TypeId::of::<$type>() {
                    return Self::number(ElementType::$number);
                })*
            };
        }
        numbers!(i8: I8, i16: I16, i32: I32, i64: I64, i128: I128, isize: Isize);
        numbers!(u8: U8, u16: U16, u32: U32, u64: U64, u128: U128, usize: Usize);
        numbers!(half::f16: F16, half::bf16: Bf16, f32: F32, f64: F64);
        thread_local! {
            static LAST: std::cell::Cell<Option<(TypeId, u64)>> = const { std::cell::Cell::new(None) };
        }
        let known = LAST.get().filter(|(id, _)| *id == TypeId::of::<T>());
        let fingerprint =
            known.map_or_else(|| Signature::of_slice::<T>().fingerprint, |(_, known)| known);
        LAST.set(Some((TypeId::of::<T>(), fingerprint)));
        Self::hashed(fingerprint, size_of::<T>(), type_name::<T>())
    }

    fn hashed(fingerprint: u64, size: usize, name: &'static str) -> Self {
        let size_bits = if size < Self::SIZES as usize { size as u32 } else { 0 };
        Self { tag: Self::SIZES | size_bits, fingerprint, size, name }
    }
}

/// What follows a description that is not enough by itself.
#[derive(Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Identity {
    /// The fingerprint of an element type that is no number.
    pub element: u64,
    /// That of the lengths in an `allreduce_many`.
    pub parts: u64,
}

/// It is small enough to share a cache line with a frame's header and a tiny payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Description {
    /// In bytes. Zero where lengths may differ.
    pub len: u64,
    element: u32,
    pub root: u16,
    operation: u8,
    /// The operator in the low bits, and above them the facts.
    operator_and_facts: u8,
}

/// Stands for the length in an `alltoallv_into` of two ranks: the counts from the first to the second, and back.
///
/// `None` if a rank sends itself other than it expects. The two then never agree.
#[inline]
pub(crate) fn pair_of_counts(counts: Option<[usize; 2]>, rank: usize) -> u64 {
    let half = |count: usize| count.min(i32::MAX as usize) as u64;
    counts.map_or(u64::MAX - rank as u64, |[there, back]| half(there) << 32 | half(back))
}

fn describe_pair(pair: u64) -> String {
    match pair.cast_signed() {
        ..0 => "a count to send to itself that is not the count to receive".into(),
        _ => {
            format!("{} elements from the group's rank 0 to 1 and {} back", pair >> 32, pair as u32)
        }
    }
}

/// In the operation: the call was enqueued on a stream.
const ENQUEUED: u8 = 1 << 7;
const CUSTOM_OPERATOR: u8 = 15;
/// Peers can map the buffers. This fact and the next hold for the group if they hold for every rank.
pub(crate) const SHARED: u8 = 1 << 7;
/// Passing bytes through shared memory beats reading them in place.
pub(crate) const COPIES: u8 = 1 << 4;
const FACTS: u8 = SHARED | COPIES;
/// No inline payload follows, because a rank that the sender has heard of has its data on a device.
pub(crate) const DEFERRED: u8 = 1 << 6;
/// Such a rank would have sent inline payload.
pub(crate) const PIGGYBACKS: u8 = 1 << 5;

impl Description {
    #[inline]
    pub fn new(operation: Operation, element: Element, shared: bool) -> Self {
        let operator_and_facts = if shared { FACTS } else { COPIES };
        Self {
            len: 0,
            element: element.tag,
            root: 0,
            operation: operation as u8,
            operator_and_facts,
        }
    }

    #[inline]
    pub fn set_operator(&mut self, reduction: Reduction<'_>) {
        self.operator_and_facts |=
            reduction.operator().map_or(CUSTOM_OPERATOR, |operator| operator as u8);
    }

    /// Takes in a peer's facts. Returns whether the two describe the same call.
    #[inline]
    pub fn merge(&mut self, mut theirs: Self) -> bool {
        self.operator_and_facts &= theirs.operator_and_facts | !FACTS;
        theirs.operator_and_facts &= self.operator_and_facts | !FACTS;
        *self == theirs
    }

    /// Like [`merge`](Self::merge), also where data on devices makes the two differ.
    pub fn merge_fully(&mut self, mut theirs: Self) -> bool {
        self.operator_and_facts |= theirs.operator_and_facts & (DEFERRED | PIGGYBACKS);
        theirs.operator_and_facts |= self.operator_and_facts & (DEFERRED | PIGGYBACKS);
        self.merge(theirs)
    }

    /// After the preflight, a fact is the group's.
    #[inline]
    pub fn has(&self, fact: u8) -> bool {
        self.operator_and_facts & fact != 0
    }

    #[inline]
    pub fn set(&mut self, fact: u8, holds: bool) {
        self.operator_and_facts = self.operator_and_facts & !fact | if holds { fact } else { 0 };
    }

    pub fn set_enqueued(&mut self) {
        self.operation |= ENQUEUED;
    }

    pub fn is_enqueued(&self) -> bool {
        self.operation & ENQUEUED != 0
    }

    pub fn operation(&self) -> Option<Operation> {
        Operation::from_repr(self.operation & !ENQUEUED)
    }

    pub fn number(&self) -> Option<ElementType> {
        ElementType::from_repr((self.element % Element::COMPLEX).try_into().ok()?)
    }

    /// The name and the size of an element that is made of numbers.
    fn numeric(&self) -> Option<(String, usize)> {
        let (name, size) = self.number().map(|it| (it.name(), it.size()))?;
        let (name, size) = match self.element & Element::COMPLEX {
            0 => (name.into(), size),
            _ => (format!("Complex<{name}>"), 2 * size),
        };
        Some(match (self.element / Element::ARRAY) as usize {
            0 => (name, size),
            len => (format!("[{name}; {len}]"), len * size),
        })
    }

    fn element_size(&self) -> u64 {
        self.numeric().map_or((self.element % Element::SIZES).into(), |(_, size)| size as u64)
    }

    /// Whether the two differ only in the fingerprint of their counts.
    pub fn has_other_counts(&self, other: &Self) -> bool {
        matches!(self.operation(), Some(Operation::AllgathervInto | Operation::ReduceScatterv))
            && self.len != other.len
            && Self { len: other.len, ..*self }.merge_fully(*other)
    }

    /// Whether an [`Identity`] and the element type's name follow the description.
    #[inline]
    pub fn is_named(&self) -> bool {
        self.element & Element::SIZES != 0
            || self.operation & !ENQUEUED == Operation::AllreduceMany as u8
    }

    /// The first thing in which `self` and `other` differ, and its value in each.
    ///
    /// `identities` are theirs, and `type_names` those of the two element types.
    pub fn difference(
        &self,
        other: &Self,
        identities: [Identity; 2],
        type_names: [&str; 2],
    ) -> (&'static str, [String; 2]) {
        let both = |show: &dyn Fn(&Self) -> String| [show(self), show(other)];
        let operator = |of: &Self| of.operator_and_facts & CUSTOM_OPERATOR;
        if self.operation != other.operation {
            let name = |of: &Self| of.operation().map_or("an unknown one", |it| it.name());
            let place = |of: &Self| if of.is_enqueued() { " on a stream" } else { "" };
            ("operation", both(&|of| format!("{}{}", name(of), place(of))))
        } else if (self.element, identities[0].element) != (other.element, identities[1].element) {
            let [ours, theirs] = type_names;
            let theirs = other.numeric().map_or(theirs.into(), |(name, _)| name);
            let remark = if ours == theirs { " with another structure" } else { "" };
            ("element type", [ours.into(), format!("{theirs}{remark}")])
        } else if operator(self) != operator(other) {
            let builtin = |of: &Self| Operator::from_repr(operator(of));
            ("operator", both(&|of| builtin(of).map_or("op::from_fn", Operator::name).into()))
        } else if self.len == other.len && identities[0].parts != identities[1].parts {
            let lengths = |of: Identity| format!("lengths that hash to {:x}", of.parts);
            ("lengths of the parts", identities.map(lengths))
        } else if self.root != other.root {
            ("root", both(&|of| format!("root {}", of.root)))
        } else if self.has_other_counts(other) {
            ("counts", ["one list".into(), "another".into()])
        } else if self.operation() == Some(Operation::AlltoallvInto) {
            ("counts", both(&|of| describe_pair(of.len)))
        } else {
            let length = |of: &Self| match of.element_size() {
                0 => format!("{} bytes", of.len),
                size => format!("{} elements", of.len / size),
            };
            ("length", both(&length))
        }
    }
}
