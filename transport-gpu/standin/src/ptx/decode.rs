//! Turns statements into instructions, and names into numbers.

use std::collections::HashMap;

use super::{
    Access, Class, Instruction, Kernel, Operation, Register, SPECIAL_REGISTERS, Type, arithmetic,
};

pub(super) struct Decoder<'a> {
    kernel: Kernel,
    registers: HashMap<&'a str, Register>,
    hidden: Vec<(&'a str, Option<Register>)>,
    labels: HashMap<&'a str, usize>,
    /// The index of each branch, and its label.
    branches: Vec<(usize, &'a str)>,
}

impl<'a> Decoder<'a> {
    pub fn new(name: &str) -> Self {
        let registers = vec![0; SPECIAL_REGISTERS.len()];
        Self {
            kernel: Kernel { name: name.into(), registers, ..Kernel::default() },
            registers: SPECIAL_REGISTERS.into_iter().zip(0..).collect(),
            hidden: Vec::new(),
            labels: HashMap::new(),
            branches: Vec::new(),
        }
    }

    /// A parameter's name stands for its offset.
    pub fn parameter(&mut self, name: &'a str, size: usize, alignment: usize) {
        let end = self.kernel.parameters.last().map_or(0, |last| last.end);
        let start = end.next_multiple_of(alignment);
        self.kernel.parameters.push(start..start + size);
        self.define(name, start as u64);
    }

    /// A register of an inner scope, which hides one of that name until the scope ends.
    pub fn declare(&mut self, name: &'a str) {
        let hidden = self.registers.get(name).copied();
        self.hidden.push((name, hidden));
        self.define(name, 0);
    }

    pub fn end_scope(&mut self) {
        for (name, hidden) in self.hidden.drain(..) {
            self.registers.remove(name);
            self.registers.extend(hidden.map(|register| (name, register)));
        }
    }

    pub fn label(&mut self, name: &'a str) {
        self.labels.insert(name, self.kernel.instructions.len());
    }

    pub fn finish(mut self) -> Result<Kernel, String> {
        self.kernel.instructions.push(Instruction::Return);
        for (index, label) in self.branches {
            if let Instruction::Branch { target, .. } = &mut self.kernel.instructions[index] {
                *target = *self.labels.get(label).ok_or_else(|| format!("no label {label}"))?;
            }
        }
        Ok(self.kernel)
    }

    /// Gives `None` for what the interpreter does not know.
    pub fn statement(&mut self, text: &'a str) -> Option<()> {
        let is_separator = |it: char| it.is_whitespace() || ",{}".contains(it);
        let words: Vec<&str> = text.split(is_separator).filter(|word| !word.is_empty()).collect();
        let (guard, words) = match words.first()?.strip_prefix('@') {
            Some(predicate) => {
                let register = self.register(predicate.trim_start_matches('!'))?;
                (Some((register, !predicate.starts_with('!'))), &words[1..])
            }
            None => (None, &words[..]),
        };
        let (opcode, operands) = words.split_first()?;
        let opcode: Vec<&str> = opcode.split('.').collect();
        let instruction = match (&opcode[..], operands) {
            (["bra"] | ["bra", "uni"], [label]) => {
                self.branches.push((self.kernel.instructions.len(), label));
                Instruction::Branch { target: 0, guard }
            }
            _ if guard.is_some() => return None,
            (["ret"], []) => Instruction::Return,
            (["bar", "sync"], ["0"]) => Instruction::Barrier(None),
            (["bar", "red", "or", "pred"], &[out, "0", input]) => {
                Instruction::Barrier(Some([self.register(out)?, self.register(input)?]))
            }
            (["nanosleep", "u32"], [_]) => Instruction::Sleep,
            (["ld", "acquire", "sys", "global", "u64"], &[value, address]) => {
                Instruction::Acquire(self.access(&["u64"], address, &[value])?)
            }
            (["st", "release", "sys", "global", "u64"], &[address, value]) => {
                Instruction::Release(self.access(&["u64"], address, &[value])?)
            }
            (["ld", "param", shape @ ..], [values @ .., address]) => {
                Instruction::LoadParameter(self.access(shape, address, values)?)
            }
            (["ld", "global", shape @ ..], [values @ .., address]) => {
                Instruction::Load(self.access(shape, address, values)?)
            }
            (["st", "global", shape @ ..], [address, values @ ..]) => {
                Instruction::Store(self.access(shape, address, values)?)
            }
            (["mov", of], &[low, high, whole]) if !text.ends_with('}') => {
                let of = parse_type(of)?;
                let shift = if of.bits == 64 { "32" } else { "16" };
                let first = self.compute(Operation::Move, of, &[low, whole])?;
                self.kernel.instructions.push(first);
                self.compute(Operation::ShiftRight, of, &[high, whole, shift])?
            }
            (["mov", of], [_, _, _]) => self.compute(Operation::Pack, parse_type(of)?, operands)?,
            (["cvt", to, from] | ["cvt", "rn", to, from], _) => {
                let operation = Operation::Convert { from: parse_type(from)? };
                self.compute(operation, parse_type(to)?, operands)?
            }
            ([name @ .., of], _) => self.compute(operation(name)?, parse_type(of)?, operands)?,
            _ => return None,
        };
        self.kernel.instructions.push(instruction);
        Some(())
    }

    fn compute(
        &mut self,
        operation: Operation,
        of: Type,
        words: &[&'a str],
    ) -> Option<Instruction> {
        let (out, words) = words.split_first().filter(|(_, inputs)| inputs.len() <= 4)?;
        let mut inputs = [0; 4];
        for (input, word) in inputs.iter_mut().zip(words) {
            *input = self.register(word)?;
        }
        let out = self.register(out)?;
        arithmetic::is_known(operation, of).then_some(Instruction::Compute {
            operation,
            of,
            out,
            inputs,
        })
    }

    fn access(&mut self, shape: &[&str], address: &'a str, values: &[&'a str]) -> Option<Access> {
        let (([of], 1) | (["v2", of], 2) | (["v4", of], 4)) = (shape, values.len()) else {
            return None;
        };
        let address = address.strip_prefix('[')?.strip_suffix(']')?;
        let (base, offset) = address.split_once('+').unwrap_or((address, "0"));
        Some(Access {
            of: parse_type(of)?,
            base: self.register(base)?,
            offset: constant(offset)?,
            values: values.iter().map(|value| self.register(value)).collect::<Option<_>>()?,
        })
    }

    fn register(&mut self, word: &'a str) -> Option<Register> {
        if let Some(&register) = self.registers.get(word) {
            return Some(register);
        }
        // Special registers do not end in a digit.
        let is_plain = word.starts_with('%') && word.ends_with(|it: char| it.is_ascii_digit());
        Some(self.define(word, if is_plain { 0 } else { constant(word)? }))
    }

    fn define(&mut self, word: &'a str, value: u64) -> Register {
        let register = self.kernel.registers.len();
        self.kernel.registers.push(value);
        self.registers.insert(word, register);
        register
    }
}

fn constant(word: &str) -> Option<u64> {
    match ["0f", "0d", "0x"].iter().find_map(|prefix| word.strip_prefix(prefix)) {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => word.parse::<i128>().ok().map(|value| value as u64),
    }
}

fn parse_type(name: &str) -> Option<Type> {
    let (class, bits) = match name.split_at_checked(1)? {
        ("p", "red") => return Some(Type { class: Class::Unsigned, bits: 1 }),
        ("b" | "u", bits) => (Class::Unsigned, bits),
        ("s", bits) => (Class::Signed, bits),
        ("f", bits) => (Class::Float, bits),
        _ => return None,
    };
    Some(Type { class, bits: bits.parse().ok().filter(|bits| [8, 16, 32, 64].contains(bits))? })
}

fn operation(name: &[&str]) -> Option<Operation> {
    use Operation::*;
    Some(match name {
        ["mov"] | ["cvta", "to", "global"] => Move,
        ["add"] | ["add", "rn"] => Add,
        ["add", "cc"] => AddSettingCarry,
        ["addc", "cc"] => AddWithCarry,
        ["mul", "lo" | "rn"] => Multiply,
        ["mad", "lo"] => MultiplyAdd,
        ["mul", "hi"] => MultiplyHigh,
        ["mul", "wide"] => MultiplyWide,
        ["div", "rn"] => Divide,
        ["sub"] | ["sub", "rn"] => Subtract,
        ["rcp", "rn"] => Reciprocal,
        ["clz"] => CountLeadingZeros,
        ["neg"] => Negate,
        ["min"] => Min,
        ["max"] => Max,
        ["and"] => And,
        ["or"] => Or,
        ["xor"] => Xor,
        ["not"] => Not,
        ["shl"] => ShiftLeft,
        ["shr"] => ShiftRight,
        ["prmt"] => Permute,
        ["bfi"] => InsertField,
        ["selp"] => Select,
        ["setp", "lt"] => Compare(0b0001),
        ["setp", "eq"] => Compare(0b0010),
        ["setp", "le"] => Compare(0b0011),
        ["setp", "gt"] => Compare(0b0100),
        ["setp", "ne"] => Compare(0b0101),
        ["setp", "ge"] => Compare(0b0110),
        ["setp", "nan"] => Compare(0b1000),
        _ => return None,
    })
}
