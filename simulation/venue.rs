//! Listeners and connections for ranks that are still joining, with a count of what each rank spends.

use std::{future, io, sync::Arc, time::Duration};

use fastrand::Rng;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use rankwire_codec as codec;
use rankwire_core::bootstrap::tree::{Callers, Contact, Line, Refusal, Venue};
use rankwire_transport_api::link::MOST_STRANGERS;
use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
    time,
};

/// What one process has spent.
#[derive(Clone, Copy, Debug, Default)]
pub struct Costs {
    pub open_sockets: usize,
    pub most_sockets: usize,
    /// Sent and received, as are the bytes.
    pub messages: usize,
    pub bytes: usize,
}

/// A call that waits in a listener's backlog, with the caller's rank.
type Waiting = (Pipes, usize);
type Pipes = (UnboundedSender<Vec<u8>>, UnboundedReceiver<Vec<u8>>);

#[derive(Default)]
struct Process {
    listener: Option<UnboundedSender<Waiting>>,
    host: usize,
    costs: Costs,
}

/// A process's listener has its number for a port. Process 0 is at the root address.
pub struct Switch {
    processes: Mutex<Vec<Process>>,
    /// The host that drops all inbound traffic but that to the root address.
    walled: Option<usize>,
    random: Mutex<Rng>,
}

impl Switch {
    pub fn new(processes: usize, walled: Option<usize>, seed: u64) -> Arc<Self> {
        let processes = Mutex::new((0..processes).map(|_| Process::default()).collect());
        Arc::new(Self { processes, walled, random: Mutex::new(Rng::with_seed(seed)) })
    }

    pub fn costs(&self) -> Vec<Costs> {
        self.processes.lock().iter().map(|process| process.costs).collect()
    }

    async fn travel(&self) {
        let millis = self.random.lock().u64(..3);
        time::sleep(Duration::from_millis(millis)).await;
    }

    fn open(self: &Arc<Self>, process: usize, pipes: Pipes) -> SimulatedLine {
        let costs = &mut self.processes.lock()[process].costs;
        costs.open_sockets += 1;
        costs.most_sockets = costs.most_sockets.max(costs.open_sockets);
        SimulatedLine { switch: self.clone(), process, pipes, arriving: None }
    }

    /// Opens a process's listener, which shakes as many hands at once as the real one.
    pub fn listen(self: &Arc<Self>, process: usize, host: usize) -> impl Callers<SimulatedLine> {
        let (listener, mut backlog) = unbounded_channel();
        self.processes.lock()[process] =
            Process { listener: Some(listener), host, costs: Costs::default() };
        let switch = self.clone();
        let accepting = stream::poll_fn(move |context| backlog.poll_recv(context));
        let handshakes = accepting.map(move |(pipes, rank): Waiting| {
            let line = switch.open(process, pipes);
            Box::pin(async move {
                line.switch.travel().await;
                let _ = line.pipes.0.send(Vec::new());
                Ok((line, rank))
            })
        });
        handshakes.buffer_unordered(MOST_STRANGERS)
    }
}

pub struct SimulatedLine {
    switch: Arc<Switch>,
    process: usize,
    pipes: Pipes,
    /// Kept here while it travels, so that a dropped `hear` does not lose it.
    arriving: Option<Vec<u8>>,
}

impl SimulatedLine {
    fn count(&self, message: &[u8]) {
        let costs = &mut self.switch.processes.lock()[self.process].costs;
        costs.messages += 1;
        costs.bytes += message.len();
    }
}

impl Line for SimulatedLine {
    async fn say(&mut self, message: &(impl Serialize + Sync)) -> io::Result<()> {
        let bytes = codec::to_bytes(message);
        self.count(&bytes);
        self.pipes.0.send(bytes).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    async fn hear<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        if self.arriving.is_none() {
            self.arriving = self.pipes.1.recv().await;
        }
        self.switch.travel().await;
        let bytes = self.arriving.take().ok_or(io::ErrorKind::UnexpectedEof)?;
        self.count(&bytes);
        Ok(codec::from_bytes(&bytes).expect("ranks speak in turn"))
    }
}

impl Drop for SimulatedLine {
    fn drop(&mut self) {
        self.switch.processes.lock()[self.process].costs.open_sockets -= 1;
    }
}

pub struct Telephone {
    pub switch: Arc<Switch>,
    pub process: usize,
    pub rank: usize,
}

impl Telephone {
    async fn dial(&self, callee: usize) -> Result<SimulatedLine, Refusal> {
        let (there, back) = (unbounded_channel(), unbounded_channel());
        let mut line = self.switch.open(self.process, (there.0, back.1));
        self.switch.travel().await;
        let (listener, is_dropped) = {
            let processes = self.switch.processes.lock();
            let (from, to) = (processes[self.process].host, processes[callee].host);
            let is_dropped = callee != 0 && from != to && self.switch.walled == Some(to);
            (processes[callee].listener.clone(), is_dropped)
        };
        if is_dropped {
            future::pending::<()>().await;
        }
        if listener.is_none_or(|listener| listener.send(((back.0, there.1), self.rank)).is_err()) {
            return Err(Refusal::Io(io::ErrorKind::ConnectionRefused.into()));
        }
        match line.pipes.1.recv().await {
            Some(_) => Ok(line),
            None => Err(Refusal::Io(io::ErrorKind::ConnectionReset.into())),
        }
    }
}

impl Venue for Telephone {
    type Line = SimulatedLine;

    async fn call_root(&self) -> Result<SimulatedLine, Refusal> {
        self.dial(0).await
    }

    async fn call(&self, contact: &Contact) -> Option<SimulatedLine> {
        self.dial(contact.addresses[0].port().into()).await.ok()
    }
}
