//! Enqueueing a group's calls on the program's streams, each as one resident kernel.

mod commands;
mod grid;
mod layout;
mod shared;
mod ticket;

use std::{collections::HashMap, io, ptr, sync::Arc};

use cudarc::driver::sys;
use rankwire_transport_api::device::{DeviceBuffer, Schedule};
use tokio::sync::oneshot;

pub use self::{commands::EnqueuedBuffer, ticket::Ticket};
use self::{
    grid::Grid,
    layout::{Launch, MOST_SERVERS, OPERATORS},
    shared::Shared,
};
use crate::{
    buffer::{CudaBuffer, ProgramStream},
    capture::relaxed,
    device::{Device, kernels::Function},
    driver::check,
};

/// The calls of one group, which run one after the other on whichever streams they are given.
pub struct StreamQueue {
    shared: Arc<Shared>,
    /// By element type. All are loaded at once, since loading one may wait for those that run.
    kernels: HashMap<&'static str, Function>,
    /// Tells this rank from others in the process.
    rank: usize,
    tickets: u64,
    latest: Option<(ProgramStream, oneshot::Receiver<()>)>,
}

/// A call to enqueue.
pub struct Enqueued<'a> {
    /// All that it reads or writes.
    pub buffers: &'a [&'a dyn DeviceBuffer],
    /// The names of its built-in operator and its number type, if it has those.
    pub reduction: Option<(&'static str, &'static str)>,
    /// What its kernel runs with the peers', if their rings can be mapped.
    pub schedule: Option<Schedule>,
}

impl StreamQueue {
    /// Allocates on the device of `stream`, and compiles. `rank` tells this rank from others in the process.
    pub fn new(stream: &ProgramStream, rank: usize) -> io::Result<Self> {
        stream.bind()?;
        let device = Device::of(&stream.context)?;
        let (kernels, shared) =
            relaxed(|| io::Result::Ok((device.kernels.resident()?, Shared::new(device)?)))?;
        Ok(Self { shared: Arc::new(shared), kernels, rank, tickets: 0, latest: None })
    }

    /// Fails unless `stream` is on its device.
    pub fn check(&self, stream: &ProgramStream) -> io::Result<()> {
        if stream.context.cu_ctx() == self.shared.device.context.cu_ctx() {
            return Ok(());
        }
        let text = "the group's calls are enqueued on another device. Give each device a `duplicate` of the group";
        Err(io::Error::new(io::ErrorKind::InvalidInput, text))
    }

    /// Returns the call's ticket, and its buffers as the call is to use them.
    pub fn enqueue(
        &mut self,
        stream: &ProgramStream,
        call: Enqueued<'_>,
    ) -> io::Result<(Arc<Ticket>, Vec<EnqueuedBuffer>)> {
        let (shared, number) = (&self.shared, self.tickets + 1);
        shared.check()?;
        let mut others = Vec::new();
        for &buffer in call.buffers {
            let buffer = CudaBuffer::on(shared.device, buffer)?;
            buffer.check()?;
            others.extend(
                (buffer.stream != *stream && !others.contains(&&buffer.stream))
                    .then_some(&buffer.stream),
            );
        }
        stream.bind()?;
        let occupancy = shared.device.occupy(stream.shared_handle(), self.rank)?;
        let (operator, element) = call.reduction.unwrap_or(("", "u8"));
        let launch = Launch {
            control: ptr::from_ref(shared.control()).expose_provenance() as u64,
            ring: shared.ring().range.address(),
            ticket: number,
            is_mapped: (call.schedule.is_some() && shared.mappings.get().is_some()).into(),
            operator: OPERATORS
                .iter()
                .position(|&name| name == operator)
                .expect("every operator has a code") as u32,
            ..Launch::default()
        };
        let ranges = Vec::from_iter(call.buffers.iter().map(|buffer| buffer.range()));
        let mut grids = call
            .schedule
            .map_or_else(|| grid::serving(launch, &ranges), |it| grid::running(launch, &it));
        self.launch(stream, &others, self.kernels[element], &mut grids)
            .inspect_err(|error| shared.fail(error))?;

        let (turn, next) = oneshot::channel();
        let ticket = Arc::new(Ticket {
            shared: shared.clone(),
            number,
            servers: grids[0].blocks.min(MOST_SERVERS),
            blocks: grids[grids.len() - 1].blocks,
            commands: Default::default(),
            earlier: self.latest.replace((stream.clone(), next)).map(|(_, earlier)| earlier).into(),
            _turn: turn,
            _occupancy: occupancy,
        });
        self.tickets = number;
        let buffers = ranges
            .into_iter()
            .map(|range| EnqueuedBuffer { range, ticket: ticket.clone() })
            .collect();
        Ok((ticket, buffers))
    }

    /// The kernels come after the work on the buffers' `other` streams, and before their later work.
    fn launch(
        &self,
        stream: &ProgramStream,
        others: &[&ProgramStream],
        kernel: Function,
        grids: &mut [Grid],
    ) -> io::Result<()> {
        let (handle, last) = (stream.handle(), self.shared.last.cu_event());
        let wait = |stream, event| {
            // SAFETY: the streams and the event are live, and their context is bound.
            check("cuStreamWaitEvent", unsafe { sys::cuStreamWaitEvent(stream, event, 0) })
        };
        for other in others {
            wait(handle, other.record(other.handle())?.cu_event())?;
        }
        if self
            .latest
            .as_ref()
            .is_some_and(|(latest, _)| latest != stream || stream.shared_handle().is_none())
        {
            wait(handle, last)?;
        }
        grids.last_mut().expect("a call has a launch").launch.is_last = 1;
        for Grid { launch, blocks, threads } in grids {
            // SAFETY: that is the kernel's parameter. It touches the shared memory, which is kept until `last`, and
            // the buffers, which are freed in the order of their streams.
            unsafe {
                kernel.launch_grid(handle, [*blocks, *threads], &mut [ptr::from_mut(launch).cast()])
            }?;
        }
        // SAFETY: as for `wait`.
        check("cuEventRecord", unsafe { sys::cuEventRecord(last, handle) })?;
        others.iter().try_for_each(|other| wait(other.for_ordering(), last))
    }
}
