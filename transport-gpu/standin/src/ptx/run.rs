//! Runs a launch, a block at a time. Neighbouring threads go in step, which spreads the cost of each
//! instruction, from a barrier until a branch parts them. A block that sleeps is continued in a later pass.

use std::{
    cell::Cell,
    mem,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use super::{
    Access, CARRY, Instruction, Kernel, Register,
    arithmetic::{Lanes, Operands, compute},
};
use crate::{
    allocation::{Allocation, Kind},
    counters::count,
    status::violation,
};

pub(crate) struct Launch {
    pub kernel: Arc<Kernel>,
    pub blocks: u32,
    pub block_size: u32,
    pub parameters: Vec<u8>,
    /// What the parameters point into.
    pub memory: Vec<Arc<Allocation>>,
    /// The blocks that have begun and not ended, once there has been a pass.
    pub asleep: Option<Vec<Block>>,
}

/// Threads that are at one instruction.
type Threads = (usize, Range<usize>);

pub(crate) struct Block {
    /// A lane for each thread, for each register in turn.
    registers: Vec<u64>,
    runnable: Vec<Threads>,
    at_barrier: Vec<Threads>,
}

/// Addresses that a kernel may use, and the bytes behind them.
#[derive(Clone, Copy)]
struct Region {
    address: u64,
    size: u64,
    bytes: *mut u8,
    is_pinned: bool,
}

impl Region {
    fn locate(&self, address: u64, length: u64) -> Option<*mut u8> {
        let offset = address.wrapping_sub(self.address);
        (offset < self.size && length <= self.size - offset)
            .then(|| self.bytes.wrapping_add(offset as usize))
    }
}

struct Machine<'a> {
    kernel: &'a Kernel,
    width: usize,
    registers: &'a [Cell<u64>],
    parameters: &'a [Region],
    memory: &'a [Region],
    bytes_to_host: &'a Cell<u64>,
}

impl Launch {
    /// Runs each block until it ends or sleeps, with `further` memory in reach. Returns whether all have ended.
    pub fn pass<'a>(&'a mut self, further: impl Iterator<Item = &'a Arc<Allocation>>) -> bool {
        let region = |allocation: &Arc<Allocation>| Region {
            address: allocation.address,
            size: allocation.size as u64,
            bytes: allocation.bytes(),
            is_pinned: matches!(allocation.kind, Kind::Pinned),
        };
        let memory = Vec::from_iter(self.memory.iter().chain(further).map(region));
        let (size, bytes) = (self.parameters.len() as u64, self.parameters.as_mut_ptr());
        let (parameters, bytes_to_host) =
            ([Region { address: 0, size, bytes, is_pinned: false }], Cell::new(0));
        let (kernel, width) = (&*self.kernel, self.block_size as usize);
        let sleeps = |block: &mut Block| {
            let registers = Cell::from_mut(&mut block.registers[..]).as_slice_of_cells();
            Machine {
                kernel,
                width,
                registers,
                parameters: &parameters,
                memory: &memory,
                bytes_to_host: &bytes_to_host,
            }
            .run_block(&mut block.runnable, &mut block.at_barrier)
        };
        let unbegun = if self.asleep.is_some() { 0 } else { self.blocks };
        let (asleep, mut spare) = (self.asleep.get_or_insert_default(), None);
        asleep.retain_mut(sleeps);
        for index in 0..unbegun {
            let mut registers = spare.take().unwrap_or_else(|| {
                let mut registers = vec![0; kernel.registers.len() * width];
                let constants = registers
                    .chunks_mut(width)
                    .zip(&kernel.registers)
                    .filter(|(_, value)| **value != 0);
                constants.for_each(|(lanes, &value)| lanes.fill(value));
                registers
            });
            for thread in 0..width {
                let special = [thread as u32, index, self.block_size, self.blocks];
                special.into_iter().enumerate().for_each(|(register, value)| {
                    registers[register * width + thread] = value.into()
                });
            }
            let mut block =
                Block { registers, runnable: vec![(0, 0..width)], at_barrier: Vec::new() };
            if sleeps(&mut block) { asleep.push(block) } else { spare = Some(block.registers) }
        }
        count(|counters| counters.device_to_host_bytes += bytes_to_host.get());
        asleep.is_empty()
    }
}

impl Machine<'_> {
    fn lanes(&self, register: Register, lanes: &Range<usize>) -> Lanes<'_> {
        &self.registers[register * self.width..][lanes.clone()]
    }

    /// Returns whether some threads sleep. Otherwise all have ended.
    fn run_block(&self, runnable: &mut Vec<Threads>, at_barrier: &mut Vec<Threads>) -> bool {
        loop {
            let mut asleep = Vec::new();
            while let Some(threads) = runnable.pop() {
                let (index, lanes) = self.run(threads, runnable);
                match self.kernel.instructions[index] {
                    Instruction::Sleep => asleep.push((index + 1, lanes)),
                    Instruction::Barrier(_) => at_barrier.push((index, lanes)),
                    _ => {}
                }
            }
            *runnable = asleep;
            let (true, Some(&(index, _))) = (runnable.is_empty(), at_barrier.first()) else {
                return !runnable.is_empty();
            };
            let (arrived, all) = (mem::take(at_barrier), 0..self.width);
            if arrived.iter().filter(|it| it.0 == index).map(|it| it.1.len()).sum::<usize>()
                != self.width
            {
                violation!(
                    "not every thread of a block of {} comes to the same barrier",
                    self.kernel.name
                );
            }
            if let Instruction::Barrier(Some([out, input])) = self.kernel.instructions[index] {
                let any = self.lanes(input, &all).iter().any(|lane| lane.get() & 1 == 1);
                self.lanes(out, &all).iter().for_each(|lane| lane.set(any.into()));
            }
            runnable.push((index + 1, all));
        }
    }

    /// Runs the first of `lanes` until it stops, and returns where. Those that leave its path go into `parted`.
    fn run(&self, (mut next, mut lanes): Threads, parted: &mut Vec<Threads>) -> Threads {
        loop {
            let index = next;
            next += 1;
            match self.kernel.instructions[index] {
                Instruction::Compute { operation, of, out, inputs } => {
                    let operands = Operands {
                        out: self.lanes(out, &lanes),
                        inputs: inputs.map(|input| self.lanes(input, &lanes)),
                        carry: self.lanes(CARRY, &lanes),
                    };
                    compute(operation, of, &operands).expect("the decoder checked it");
                }
                Instruction::LoadParameter(ref access) => {
                    self.access::<false>(access, &lanes, self.parameters);
                }
                Instruction::Load(ref access) => self.access::<false>(access, &lanes, self.memory),
                Instruction::Store(ref access) => self.access::<true>(access, &lanes, self.memory),
                Instruction::Acquire(ref access) => {
                    self.each_word(access, &lanes, |word, register| {
                        register.set(word.load(Ordering::Acquire))
                    })
                }
                Instruction::Release(ref access) => {
                    self.each_word(access, &lanes, |word, register| {
                        word.store(register.get(), Ordering::Release)
                    })
                }
                Instruction::Branch { target, guard: None } => next = target,
                Instruction::Branch { target, guard: Some((predicate, wanted)) } => {
                    let predicates = self.lanes(predicate, &lanes);
                    let is_taken = |lane: &Cell<u64>| (lane.get() & 1 == 1) == wanted;
                    let taken = is_taken(&predicates[0]);
                    if let Some(same) = predicates.iter().position(|lane| is_taken(lane) != taken) {
                        parted.push((index, lanes.start + same..lanes.end));
                        lanes.end = lanes.start + same;
                    }
                    if taken {
                        next = target;
                    }
                }
                Instruction::Return | Instruction::Barrier(_) | Instruction::Sleep => {
                    return (index, lanes);
                }
            }
        }
    }

    /// The `length` bytes at `address`, and whether they are the host's.
    #[inline]
    fn locate(&self, regions: &[Region], address: u64, length: u64, verb: &str) -> (*mut u8, bool) {
        let found = regions
            .iter()
            .find_map(|region| Some((region.locate(address, length)?, region.is_pinned)));
        let why = match found {
            _ if address & (length - 1) != 0 => "which is misaligned",
            Some(found) => return found,
            None => "outside the allocations that it was given",
        };
        violation!("{} {verb} {length} bytes at {address:#x}, {why}", self.kernel.name)
    }

    fn each_word(
        &self,
        access: &Access,
        lanes: &Range<usize>,
        apply: impl Fn(&AtomicU64, &Cell<u64>),
    ) {
        for (base, register) in
            self.lanes(access.base, lanes).iter().zip(self.lanes(access.values[0], lanes))
        {
            let (bytes, _) =
                self.locate(self.memory, base.get().wrapping_add(access.offset), 8, "signals by");
            // SAFETY: the word is aligned, and the launch keeps it alive.
            apply(unsafe { AtomicU64::from_ptr(bytes.cast()) }, register);
        }
    }

    fn access<const STORES: bool>(
        &self,
        access: &Access,
        lanes: &Range<usize>,
        regions: &[Region],
    ) {
        match access.of.bits {
            8 => self.transfer::<STORES, 1>(access, lanes, regions),
            16 => self.transfer::<STORES, 2>(access, lanes, regions),
            32 => self.transfer::<STORES, 4>(access, lanes, regions),
            _ => self.transfer::<STORES, 8>(access, lanes, regions),
        }
    }

    fn transfer<const STORES: bool, const SIZE: usize>(
        &self,
        access: &Access,
        lanes: &Range<usize>,
        regions: &[Region],
    ) {
        let length = (SIZE * access.values.len()) as u64;
        let extend = access.of.extender();
        for (lane, base) in lanes.clone().zip(self.lanes(access.base, lanes)) {
            let address = base.get().wrapping_add(access.offset);
            let (bytes, is_pinned) =
                self.locate(regions, address, length, if STORES { "writes" } else { "reads" });
            if STORES && is_pinned {
                self.bytes_to_host.set(self.bytes_to_host.get() + length);
            }
            for (index, &register) in access.values.iter().enumerate() {
                let register = &self.registers[register * self.width + lane];
                let mut value = if STORES { register.get().to_le_bytes() } else { [0; 8] };
                // SAFETY: the region has `length` bytes from here, and the launch keeps it alive.
                unsafe {
                    let memory = bytes.add(index * SIZE).cast::<[u8; SIZE]>();
                    let low = value.as_mut_ptr().cast::<[u8; SIZE]>();
                    if STORES { *memory = *low } else { *low = *memory }
                }
                if !STORES {
                    register.set(extend(u64::from_le_bytes(value)));
                }
            }
        }
    }
}
