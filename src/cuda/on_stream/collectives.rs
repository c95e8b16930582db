//! Enqueueing the fixed-length collectives.

#![expect(clippy::redundant_closure, reason = "a variant is a function for only one lifetime")]

use bytemuck::Pod;
use rankwire_collectives::{Element, Flow, Operands, Operation, Reduction};
use rankwire_transport_api::device::{
    DeviceBuffer, DeviceRange, Region, RegionMut, Resident, Tenure,
};
use rankwire_transport_gpu::Enqueued;

use super::OnStream;
use crate::{
    Data, DataMut, Operator, Result,
    comm::{Checked, check_same_length},
    cuda::enqueued::Driven,
    message::no_empty_elements,
    op::sealed::Reduces,
    place::{Extent, Locate},
};

#[cfg(doc)]
use crate::Comm;
/// Gives a call's flow, which may borrow an operator that it holds.
trait Call<T>: Send + Sync + 'static {
    fn flow(&self) -> Result<Flow<'_>, String>;

    fn element(&self) -> Element;
}

struct Reducing<O, F>(O, F);

fn reducing<O, F: Fn(Reduction<'_>) -> Flow<'_>>(op: O, flow: F) -> Reducing<O, F> {
    Reducing(op, flow)
}

impl<T, O: Operator<T> + 'static, F: Fn(Reduction<'_>) -> Flow<'_> + Send + Sync + 'static> Call<T>
    for Reducing<O, F>
{
    fn flow(&self) -> Result<Flow<'_>, String> {
        Reduces::reduction(&self.0).map(&self.1)
    }

    fn element(&self) -> Element {
        O::element()
    }
}

impl<T: Pod> Call<T> for Flow<'static> {
    fn flow(&self) -> Result<Flow<'_>, String> {
        Ok(*self)
    }

    fn element(&self) -> Element {
        Element::of::<T>()
    }
}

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
        let call = reducing(op, |reduction| Flow::Allreduce(reduction));
        self.in_place(Operation::Allreduce, &mut [buf], Ok(()), call)
    }

    /// Enqueues an [`allreduce_into`](Comm::allreduce_into).
    #[track_caller]
    pub fn allreduce_into<T: Pod>(
        &self,
        src: &(impl Data<Element = T> + ?Sized),
        dst: &mut (impl DataMut<Element = T> + ?Sized),
        op: impl Operator<T> + 'static,
    ) -> Result<()> {
        self.between(
            Operation::Allreduce,
            (src, dst),
            [true; 2],
            |src, dst| check_same_length::<T>(src, dst),
            reducing(op, |reduction| Flow::Allreduce(reduction)),
        )
    }

    /// Enqueues an [`allreduce_many`](Comm::allreduce_many).
    #[track_caller]
    pub fn allreduce_many<B: DataMut>(
        &self,
        bufs: &mut [B],
        op: impl Operator<B::Element> + 'static,
    ) -> Result<()> {
        let call = reducing(op, |reduction| Flow::Allreduce(reduction));
        self.in_place(Operation::AllreduceMany, &mut Vec::from_iter(bufs), Ok(()), call)
    }

    /// Enqueues a [`reduce`](Comm::reduce).
    #[track_caller]
    pub fn reduce<B: DataMut + ?Sized>(
        &self,
        buf: &mut B,
        op: impl Operator<B::Element> + 'static,
        root: usize,
    ) -> Result<()> {
        let call = reducing(op, move |reduction| Flow::Reduce(reduction, root));
        self.in_place(Operation::Reduce, &mut [buf], self.comm.check_root(root), call)
    }

    /// Enqueues a [`reduce_scatter`](Comm::reduce_scatter).
    #[track_caller]
    pub fn reduce_scatter<T: Pod>(
        &self,
        src: &(impl Data<Element = T> + ?Sized),
        dst: &mut (impl DataMut<Element = T> + ?Sized),
        op: impl Operator<T> + 'static,
    ) -> Result<()> {
        self.between(
            Operation::ReduceScatter,
            (src, dst),
            [true; 2],
            |src, dst| self.comm.check_blocks::<T>("src", src, dst),
            reducing(op, |reduction| Flow::ReduceScatter(reduction)),
        )
    }

    /// Enqueues a [`scan`](Comm::scan).
    #[track_caller]
    pub fn scan<B: DataMut + ?Sized>(
        &self,
        buf: &mut B,
        op: impl Operator<B::Element> + 'static,
    ) -> Result<()> {
        let call = reducing(op, move |reduction| Flow::Scan { reduction, inclusive: true });
        self.in_place(Operation::Scan, &mut [buf], Ok(()), call)
    }

    /// Enqueues an [`exclusive_scan`](Comm::exclusive_scan).
    #[track_caller]
    pub fn exclusive_scan<B: DataMut + ?Sized>(
        &self,
        buf: &mut B,
        op: impl Operator<B::Element> + 'static,
    ) -> Result<()> {
        let call = reducing(op, move |reduction| Flow::Scan { reduction, inclusive: false });
        self.in_place(Operation::ExclusiveScan, &mut [buf], Ok(()), call)
    }

    /// Enqueues a [`broadcast`](Comm::broadcast).
    #[track_caller]
    pub fn broadcast<B: DataMut + ?Sized>(&self, buf: &mut B, root: usize) -> Result<()> {
        self.in_place(
            Operation::Broadcast,
            &mut [buf],
            self.comm.check_root(root),
            Flow::Broadcast(root),
        )
    }

    /// Enqueues an [`allgather`](Comm::allgather).
    #[track_caller]
    pub fn allgather<T: Pod>(
        &self,
        src: &(impl Data<Element = T> + ?Sized),
        dst: &mut (impl DataMut<Element = T> + ?Sized),
    ) -> Result<()> {
        self.between(
            Operation::Allgather,
            (src, dst),
            [true; 2],
            |src, dst| self.comm.check_blocks::<T>("dst", dst, src),
            Flow::Allgather,
        )
    }

    /// Enqueues a [`gather`](Comm::gather).
    #[track_caller]
    pub fn gather<T: Pod>(
        &self,
        src: &(impl Data<Element = T> + ?Sized),
        dst: &mut (impl DataMut<Element = T> + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.between(
            Operation::Gather,
            (src, dst),
            [true, self.comm.rank() == root],
            |src, dst| self.comm.check_rooted::<T>(root, "dst", dst, src),
            Flow::Gather(root),
        )
    }

    /// Enqueues a [`scatter`](Comm::scatter).
    #[track_caller]
    pub fn scatter<T: Pod>(
        &self,
        src: &(impl Data<Element = T> + ?Sized),
        dst: &mut (impl DataMut<Element = T> + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.between(
            Operation::Scatter,
            (src, dst),
            [self.comm.rank() == root, true],
            |src, dst| self.comm.check_rooted::<T>(root, "src", src, dst),
            Flow::Scatter(root),
        )
    }

    /// Enqueues an [`alltoall`](Comm::alltoall).
    #[track_caller]
    pub fn alltoall<T: Pod>(
        &self,
        src: &(impl Data<Element = T> + ?Sized),
        dst: &mut (impl DataMut<Element = T> + ?Sized),
    ) -> Result<()> {
        self.between(
            Operation::Alltoall,
            (src, dst),
            [true; 2],
            |src, dst| self.comm.check_alltoall::<T>(src, dst),
            Flow::Alltoall,
        )
    }

    #[track_caller]
    fn in_place<B: DataMut + ?Sized>(
        &self,
        operation: Operation,
        bufs: &mut [&mut B],
        checked: Checked,
        call: impl Call<B::Element>,
    ) -> Result<()> {
        let mut place_all =
            || Vec::from_iter(bufs.iter_mut().map(|buf| B::place_mut(buf, Tenure::Enqueued)));
        let places = place_all();
        let buffers: Option<Vec<_>> = places.iter().map(Locate::device).collect();
        let checked = checked.and(buffers.as_ref().map(drop).ok_or_else(|| ON_HOST.into()));
        self.enqueue(operation, (&buffers.unwrap_or_default(), None), checked, call)?;
        // cudarc notes a use of each slice here, so its other streams wait for the kernel.
        drop(place_all());
        Ok(())
    }

    /// `used` tells whether this rank reads `src`, and writes `dst`.
    #[track_caller]
    fn between<S: Data + ?Sized, D: DataMut + ?Sized>(
        &self,
        operation: Operation,
        (src, dst): (&S, &mut D),
        used: [bool; 2],
        check: impl FnOnce(Extent<'_>, Extent<'_>) -> Checked,
        call: impl Call<S::Element>,
    ) -> Result<()> {
        let mut place_both = || {
            (
                used[0].then(|| S::place(src, Tenure::Enqueued)),
                used[1].then(|| D::place_mut(dst, Tenure::Enqueued)),
            )
        };
        let (input, output) = place_both();
        let both = [input.as_ref().map(Locate::device), output.as_ref().map(Locate::device)];
        let buffers: Option<Vec<_>> = both.into_iter().flatten().collect();
        let [input, output] = both.map(|buffer| Extent::on_device(buffer.flatten()));
        let checked = if buffers.is_some() { check(input, output) } else { Err(ON_HOST.into()) };
        self.enqueue(operation, (&buffers.unwrap_or_default(), Some(used)), checked, call)?;
        // As in `in_place`.
        drop(place_both());
        Ok(())
    }

    /// The buffers are the input and the output, as far as they are `used`. Without that, each is worked on in place.
    #[track_caller]
    fn enqueue<T: Pod>(
        &self,
        operation: Operation,
        (buffers, used): (&[&dyn DeviceBuffer], Option<[bool; 2]>),
        checked: Checked,
        call: impl Call<T>,
    ) -> Result<()> {
        self.comm.group.check_process()?;
        let queue = &mut *self.calls.queue.lock();
        let checked = checked.and_then(|()| call.flow().map(drop));
        let checked = checked.and(if buffers.is_empty() {
            Err("there is no buffer to enqueue it for".into())
        } else {
            Ok(())
        });
        let mut collective = self.comm.begin(
            operation,
            call.element(),
            false,
            no_empty_elements::<T>().and(checked),
        )?;
        let flow = call.flow().expect("it was checked");
        let schedule = match used {
            None => collective.schedule(flow, buffers.iter().map(|buffer| [buffer.range(); 2])),
            Some(used) => {
                let ranges = input_and_output(buffers, used)
                    .map(|it| it.map_or(DeviceRange::EMPTY, |it| it.range()));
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
        let driven = match flow.reduction() {
            Some(Reduction::Custom(_)) => Driven::Apart,
            _ if has_schedule && ticket.is_mapped() => Driven::AtLeisure,
            _ => Driven::AtOnce,
        };
        let resident = ticket.clone();
        self.calls.start(queue, (&self.comm.group, &self.stream), (ticket, driven), async move {
            let operands = match used.map(|used| input_and_output(&buffers, used)) {
                None => Operands::in_place(
                    buffers.iter().map(|buffer| RegionMut::Device(buffer)).collect(),
                ),
                Some([input, output]) => Operands::new(
                    input.map_or(Region::Host(&[]), |it| Region::Device(it)),
                    output.map_or(RegionMut::Host(&mut []), |it| RegionMut::Device(it)),
                ),
            };
            let outcome = collective
                .on_stream(call.flow().expect("it was checked"), operands, &*resident)
                .await;
            collective.end(outcome)
        });
        Ok(())
    }
}

fn input_and_output<B>(buffers: &[B], used: [bool; 2]) -> [Option<&B>; 2] {
    [buffers.first().filter(|_| used[0]), buffers.last().filter(|_| used[1])]
}
