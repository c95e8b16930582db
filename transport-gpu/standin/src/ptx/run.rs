//! Runs a launch. Neighbouring threads go in step, which spreads the cost of each instruction, until
//! a branch parts them.

use std::{cell::Cell, ops::Range, sync::Arc};

use super::{
    Access, CARRY, Instruction, Kernel, Register,
    arithmetic::{Lanes, Operands, compute},
};
use crate::{allocation::Allocation, status::violation};

const MOST_LANES: u64 = 128;

pub(crate) struct Launch {
    pub kernel: Arc<Kernel>,
    pub blocks: u32,
    pub block_size: u32,
    pub parameters: Vec<u8>,
    /// All that the kernel may touch.
    pub memory: Vec<Arc<Allocation>>,
}

/// Addresses that a kernel may use, and the bytes behind them.
#[derive(Clone, Copy)]
struct Region {
    address: u64,
    size: u64,
    bytes: *mut u8,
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
    /// `width` lanes for each register in turn.
    registers: Vec<Cell<u64>>,
    parameters: [Region; 1],
    memory: Vec<Region>,
}

impl Launch {
    pub fn run(mut self) {
        let (blocks, block_size) = (u64::from(self.blocks), u64::from(self.block_size));
        let threads = blocks * block_size;
        let width = threads.min(MOST_LANES) as usize;
        let mut registers = Vec::with_capacity(self.kernel.registers.len() * width);
        for &value in &self.kernel.registers {
            registers.resize(registers.len() + width, Cell::new(value));
        }
        let region = |allocation: &Arc<Allocation>| Region {
            address: allocation.address,
            size: allocation.size as u64,
            bytes: allocation.bytes(),
        };
        let (size, bytes) = (self.parameters.len() as u64, self.parameters.as_mut_ptr());
        let machine = Machine {
            kernel: &self.kernel,
            width,
            registers,
            parameters: [Region { address: 0, size, bytes }],
            memory: self.memory.iter().map(region).collect(),
        };
        for first in (0..threads).step_by(width) {
            let lanes = 0..(threads - first).min(width as u64) as usize;
            for (lane, thread) in lanes.clone().zip(first..) {
                let special = [thread % block_size, thread / block_size, block_size, blocks];
                for (register, value) in special.into_iter().enumerate() {
                    machine.registers[register * width + lane].set(value);
                }
            }
            let mut parted = vec![(0, lanes)];
            while let Some((next, lanes)) = parted.pop() {
                machine.run(next, lanes, &mut parted);
            }
        }
    }
}

impl Machine<'_> {
    fn lanes(&self, register: Register, lanes: &Range<usize>) -> Lanes<'_> {
        &self.registers[register * self.width..][lanes.clone()]
    }

    /// Runs the first of `lanes` to its end. Those that leave its path go into `parted`.
    fn run(
        &self,
        mut next: usize,
        mut lanes: Range<usize>,
        parted: &mut Vec<(usize, Range<usize>)>,
    ) {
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
                    self.access::<false>(access, &lanes, &self.parameters);
                }
                Instruction::Load(ref access) => self.access::<false>(access, &lanes, &self.memory),
                Instruction::Store(ref access) => self.access::<true>(access, &lanes, &self.memory),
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
                Instruction::Return => return,
            }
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
        let refuse = |address: u64, why: &str| -> ! {
            let verb = if STORES { "writes" } else { "reads" };
            violation!("{} {verb} {length} bytes at {address:#x}, {why}", self.kernel.name)
        };
        for (lane, base) in lanes.clone().zip(self.lanes(access.base, lanes)) {
            let address = base.get().wrapping_add(access.offset);
            if address & (length - 1) != 0 {
                refuse(address, "which is misaligned");
            }
            let Some(bytes) = regions.iter().find_map(|region| region.locate(address, length))
            else {
                refuse(address, "outside the allocations that it was given");
            };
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
