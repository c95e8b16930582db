//! An interpreter for the part of PTX that Rankwire's kernels need.
//!
//! Every register has 64 bits. Those above the width of its type mean nothing, so an instruction
//! that they would disturb masks them first.

mod arithmetic;
mod decode;
mod parse;
mod run;

use std::ops::Range;

pub(crate) use parse::parse;
pub(crate) use run::Launch;

/// An index into the registers. Constants have registers too.
type Register = usize;

/// The first registers, in order. The last is the carry flag, which PTX does not name.
const SPECIAL_REGISTERS: [&str; 5] = ["%tid.x", "%ctaid.x", "%ntid.x", "%nctaid.x", "carry"];
const CARRY: Register = 4;

#[derive(Default)]
pub(crate) struct Kernel {
    pub name: String,
    /// Where each parameter lies in the block of all.
    pub parameters: Vec<Range<usize>>,
    /// What each register holds at the start.
    registers: Vec<u64>,
    instructions: Vec<Instruction>,
}

impl Kernel {
    /// Whether it waits for memory to change, and so has to run although nothing waits for it.
    pub fn waits(&self) -> bool {
        self.instructions.iter().any(|it| matches!(it, Instruction::Sleep))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Class {
    Unsigned,
    Signed,
    Float,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Type {
    class: Class,
    bits: u32,
}

impl Type {
    fn mask(self) -> u64 {
        u64::MAX >> (64 - self.bits)
    }

    /// The sign bit of a signed integer, and otherwise 0.
    fn sign(self) -> u64 {
        u64::from(self.class == Class::Signed) << (self.bits - 1)
    }

    /// Makes a function that extends a value of this type to 64 bits.
    fn extender(self) -> impl Fn(u64) -> u64 {
        let (mask, sign) = (self.mask(), self.sign());
        move |value| ((value & mask) ^ sign).wrapping_sub(sign)
    }
}

#[derive(Clone, Copy)]
enum Operation {
    Move,
    /// Joins two halves, the low one first.
    Pack,
    Convert {
        from: Type,
    },
    Add,
    AddSettingCarry,
    AddWithCarry,
    Subtract,
    Multiply,
    MultiplyAdd,
    MultiplyHigh,
    MultiplyWide,
    Divide,
    Reciprocal,
    Negate,
    CountLeadingZeros,
    Min,
    Max,
    And,
    Or,
    Xor,
    Not,
    ShiftLeft,
    ShiftRight,
    Permute,
    InsertField,
    Select,
    /// Holds whether the result is true for less, equal, greater and unordered, from bit 0 up.
    Compare(u8),
}

/// Consecutive values in memory, and a register for each.
struct Access {
    of: Type,
    base: Register,
    offset: u64,
    values: Vec<Register>,
}

enum Instruction {
    Compute {
        operation: Operation,
        of: Type,
        out: Register,
        inputs: [Register; 4],
    },
    LoadParameter(Access),
    Load(Access),
    Store(Access),
    /// An acquiring load of a word, which other processes and the host may be writing.
    Acquire(Access),
    /// A releasing store of one.
    Release(Access),
    /// Waits for the block's other threads. The first register then tells whether any has the second set.
    Barrier(Option<[Register; 2]>),
    /// Lets other work run.
    Sleep,
    /// Taken always, or where the predicate has the given value.
    Branch {
        target: usize,
        guard: Option<(Register, bool)>,
    },
    Return,
}
