//! Enqueueing the fixed-length collectives.

use bytemuck::Pod;
use rankwire_collectives::{Flow, Operands, Operation, Pattern};
use rankwire_transport_api::device::{
    DeviceBuffer, DeviceRange, Region, RegionMut, Resident, Tenure,
};
use rankwire_transport_gpu::Enqueued;

use super::OnStream;
use crate::{
    Data, DataMut, Operator, Result,
    comm::buffers::accepted,
    cuda::enqueued::Driven,
    op::sealed::Reduces,
    place::{Extent, Locate},
};

#[cfg(doc)]
use crate::Comm;

pub(super) const ON_HOST: &str = "a call on a stream takes buffers on its device, and one is on the host. Await the call instead";

/// These follow the [rules for calls on a stream](OnStream#calls), which give their errors.
impl OnStream {
    /// Enqueues an [`allreduce`](Comm::allreduce).
    #[track_caller]
    pub fn allreduce<B: DataMut + ?Sized>(
        &self,
        buf: &mut B,
        op: impl Operator<B::Element> + 'static,
    ) -> Result<()> {
        self.in_place(Operation::Allreduce, Pattern::Allreduce(op), &mut [buf])
    }

    /// Enqueues an [`allreduce_into`](Comm::allreduce_into).
    #[track_caller]
    pub fn allreduce_into<T: Pod>(
        &self,
        src: &(impl Data<Element = T> + ?Sized),
        dst: &mut (impl DataMut<Element = T> + ?Sized),
        op: impl Operator<T> + 'static,
    ) -> Result<()> {
        self.between(Operation::Allreduce, Pattern::Allreduce(op), src, dst)
    }

    /// Enqueues an [`allreduce_many`](Comm::allreduce_many).
    #[track_caller]
    pub fn allreduce_many<B: DataMut>(
        &self,
        bufs: &mut [B],
        op: impl Operator<B::Element> + 'static,
    ) -> Result<()> {
        self.in_place(Operation::AllreduceMany, Pattern::Allreduce(op), &mut Vec::from_iter(bufs))
    }

    /// Enqueues a [`reduce`](Comm::reduce).
    #[track_caller]
    pub fn reduce<B: DataMut + ?Sized>(
        &self,
        buf: &mut B,
        op: impl Operator<B::Element> + 'static,
        root: usize,
    ) -> Result<()> {
        self.in_place(Operation::Reduce, Pattern::Reduce(op, root), &mut [buf])
    }

    /// Enqueues a [`reduce_scatter`](Comm::reduce_scatter).
    #[track_caller]
    pub fn reduce_scatter<T: Pod>(
        &self,
        src: &(impl Data<Element = T> + ?Sized),
        dst: &mut (impl DataMut<Element = T> + ?Sized),
        op: impl Operator<T> + 'static,
    ) -> Result<()> {
        self.between(Operation::ReduceScatter, Pattern::ReduceScatter(op), src, dst)
    }

    /// Enqueues a [`scan`](Comm::scan).
    #[track_caller]
    pub fn scan<B: DataMut + ?Sized>(
        &self,
        buf: &mut B,
        op: impl Operator<B::Element> + 'static,
    ) -> Result<()> {
        let pattern = Pattern::Scan { reduction: op, inclusive: true };
        self.in_place(Operation::Scan, pattern, &mut [buf])
    }

    /// Enqueues an [`exclusive_scan`](Comm::exclusive_scan).
    #[track_caller]
    pub fn exclusive_scan<B: DataMut + ?Sized>(
        &self,
        buf: &mut B,
        op: impl Operator<B::Element> + 'static,
    ) -> Result<()> {
        let pattern = Pattern::Scan { reduction: op, inclusive: false };
        self.in_place(Operation::ExclusiveScan, pattern, &mut [buf])
    }

    /// Enqueues a [`broadcast`](Comm::broadcast).
    #[track_caller]
    pub fn broadcast<B: DataMut + ?Sized>(&self, buf: &mut B, root: usize) -> Result<()> {
        self.in_place(Operation::Broadcast, Flow::Broadcast(root), &mut [buf])
    }

    /// Enqueues an [`allgather`](Comm::allgather).
    #[track_caller]
    pub fn allgather<T: Pod>(
        &self,
        src: &(impl Data<Element = T> + ?Sized),
        dst: &mut (impl DataMut<Element = T> + ?Sized),
    ) -> Result<()> {
        self.between(Operation::Allgather, Flow::Allgather, src, dst)
    }

    /// Enqueues a [`gather`](Comm::gather).
    #[track_caller]
    pub fn gather<T: Pod>(
        &self,
        src: &(impl Data<Element = T> + ?Sized),
        dst: &mut (impl DataMut<Element = T> + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.between(Operation::Gather, Flow::Gather(root), src, dst)
    }

    /// Enqueues a [`scatter`](Comm::scatter).
    #[track_caller]
    pub fn scatter<T: Pod>(
        &self,
        src: &(impl Data<Element = T> + ?Sized),
        dst: &mut (impl DataMut<Element = T> + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.between(Operation::Scatter, Flow::Scatter(root), src, dst)
    }

    /// Enqueues an [`alltoall`](Comm::alltoall).
    #[track_caller]
    pub fn alltoall<T: Pod>(
        &self,
        src: &(impl Data<Element = T> + ?Sized),
        dst: &mut (impl DataMut<Element = T> + ?Sized),
    ) -> Result<()> {
        self.between(Operation::Alltoall, Flow::Alltoall, src, dst)
    }

    #[track_caller]
    fn in_place<B: DataMut + ?Sized>(
        &self,
        operation: Operation,
        pattern: Pattern<impl Reduces<B::Element> + 'static>,
        bufs: &mut [&mut B],
    ) -> Result<()> {
        let mut place_all =
            || Vec::from_iter(bufs.iter_mut().map(|buf| B::place_mut(buf, Tenure::Enqueued)));
        let places = place_all();
        self.enqueue(operation, pattern, places.iter().map(Locate::device).collect(), None)?;
        // cudarc notes a use of each slice here, so its other streams wait for the kernel.
        drop(place_all());
        Ok(())
    }

    #[track_caller]
    fn between<S: Data + ?Sized, D: DataMut + ?Sized>(
        &self,
        operation: Operation,
        pattern: Pattern<impl Reduces<S::Element> + 'static>,
        src: &S,
        dst: &mut D,
    ) -> Result<()> {
        let used = pattern.uses(self.comm.rank());
        let mut place_both = || {
            let input = used[0].then(|| S::place(src, Tenure::Enqueued));
            (input, used[1].then(|| D::place_mut(dst, Tenure::Enqueued)))
        };
        let (input, output) = place_both();
        let both = input.iter().map(Locate::device).chain(output.iter().map(Locate::device));
        self.enqueue(operation, pattern, both.collect(), Some(used))?;
        // As in `in_place`.
        drop(place_both());
        Ok(())
    }

    /// The buffers are the input and the output, as far as they are `used`. Without that, each is worked on in place.
    ///
    /// There are none if one is on the host.
    #[track_caller]
    fn enqueue<T: Pod, O: Reduces<T> + 'static>(
        &self,
        operation: Operation,
        pattern: Pattern<O>,
        buffers: Option<Vec<&dyn DeviceBuffer>>,
        used: Option<[bool; 2]>,
    ) -> Result<()> {
        self.comm.group.check_process()?;
        let queue = &mut *self.calls.queue.lock();
        let buffers = match buffers.as_deref() {
            None => return Err(self.comm.refuse(operation, ON_HOST)),
            Some([]) => {
                return Err(self.comm.refuse(operation, "there is no buffer to enqueue it for"));
            }
            Some(buffers) => buffers,
        };
        let both = input_and_output(buffers, used.unwrap_or_default());
        let extents = both.map(|buffer| Extent::on_device(buffer.copied()));
        let mut collective = self.comm.begin_pattern(operation, &pattern, extents)?;
        let flow = pattern.map(accepted);
        let schedule = match used {
            None => collective.schedule(flow, buffers.iter().map(|buffer| [buffer.range(); 2])),
            Some(_) => {
                let ranges = both.map(|it| it.map_or(DeviceRange::EMPTY, |it| it.range()));
                collective.schedule(flow, [ranges].into_iter())
            }
        };
        let (has_schedule, reduction) = (schedule.is_some(), collective.kernel_names(flow));
        let enqueued = Enqueued { buffers, reduction, schedule };
        let (ticket, buffers) = match queue.kernels.enqueue(&self.stream, enqueued) {
            Ok(enqueued) => enqueued,
            Err(error) => {
                let cause = self.comm.group.engine().devices().failure(&error);
                return collective.end(Err(cause.into()));
            }
        };
        let driven = match has_schedule && ticket.is_mapped() {
            _ if !O::IS_BUILT_IN => Driven::Apart,
            true => Driven::AtLeisure,
            false => Driven::AtOnce,
        };
        let resident = ticket.clone();
        self.calls.start(queue, (&self.comm.group, &self.stream), (ticket, driven), async move {
            let operands = match used.map(|used| input_and_output(&buffers, used)) {
                None => Operands::in_place(
                    buffers.iter().map(|buffer| RegionMut::Device(buffer)).collect(),
                ),
                Some([input, output]) => Operands::new(
                    Some(input.map_or(Region::Host(&[]), |it| Region::Device(it))),
                    output.map_or(RegionMut::Host(&mut []), |it| RegionMut::Device(it)),
                ),
            };
            let outcome = collective.on_stream(pattern.map(accepted), operands, &*resident).await;
            collective.end(outcome)
        });
        Ok(())
    }
}

fn input_and_output<B>(buffers: &[B], used: [bool; 2]) -> [Option<&B>; 2] {
    [buffers.first().filter(|_| used[0]), buffers.last().filter(|_| used[1])]
}
