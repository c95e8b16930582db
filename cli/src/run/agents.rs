//! The launcher's connections to the agents of all hosts.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::Instant;

use super::agent::guard::Guard;
use super::hearing::{self, News};
use super::hosts::{self, Address, Host};
use super::link::{self, Sender};
use super::printer::Printer;
use super::protocol::{Assignment, Event, Request};
use super::sleep_until;
use super::ssh::{Connection, Ssh};

/// How long another host has to confirm that its ranks are gone, once it has been told to kill them.
const REMOTE_PATIENCE: Duration = Duration::from_secs(3);
/// A jump host's sshd begins to drop logins at 10 that are under way.
const LOGINS_AT_ONCE: usize = 8;
/// A larger job has more under way, until one is dropped.
const MOST_WAVES: usize = 16;
const MOST_ATTEMPTS: u32 = 8;
const FIRST_RETRY: Duration = Duration::from_millis(100);
const NO_THREAD: &str = "cannot start a thread; allow more processes (`ulimit -u`)";

pub struct Agents<'a> {
    members: Vec<Agent>,
    ssh: Option<&'a Ssh>,
    common: Assignment,
    local: Option<Guard>,
    news: UnboundedReceiver<(usize, News)>,
    teller: UnboundedSender<(usize, News)>,
    logins_at_once: usize,
    /// When a host has last answered.
    progress: Instant,
    /// Once rank 0's host has told it.
    root: Option<String>,
    /// Hosts mostly share their start-up files, so one warning will do.
    warned_of_chatter: bool,
}

pub struct Agent {
    pub host: Host,
    pub sender: Sender<Request>,
    /// `None` on the launcher's own host.
    ssh: Option<Connection>,
    attempts: u32,
    machine: Option<String>,
    phase: Phase,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// For its turn to log in, which is not before then.
    Waiting(Instant),
    Connecting,
    Preparing,
    Ready,
    Ended,
}

impl<'a> Agents<'a> {
    /// Nothing is started yet.
    pub fn new(hosts: Vec<Host>, ssh: Option<&'a Ssh>, common: Assignment) -> Self {
        let ((teller, news), now) = (unbounded_channel(), Instant::now());
        let logins_at_once = LOGINS_AT_ONCE.max(hosts.len() / MOST_WAVES);
        let agent = |host| Agent {
            host,
            sender: Sender::unconnected(),
            ssh: None,
            attempts: 0,
            machine: None,
            phase: Phase::Waiting(now),
        };
        let members = hosts.into_iter().map(agent).collect();
        Self {
            members,
            ssh,
            common,
            local: None,
            news,
            teller,
            logins_at_once,
            progress: now,
            root: None,
            warned_of_chatter: false,
        }
    }

    /// Starts the agents whose turn has come, and returns when the next retry is due.
    fn connect(&mut self) -> Result<Option<Instant>> {
        let size = self.members.iter().map(|agent| agent.host.ranks.len()).sum();
        let is_connecting = |agent: &&Agent| agent.phase == Phase::Connecting;
        let mut room =
            self.logins_at_once.saturating_sub(self.members.iter().filter(is_connecting).count());
        // The local agent comes last, so that cleaning up after it spares every ssh.
        let is_last = self.members.iter().all(|agent| {
            agent.host.address.is_local || matches!(agent.phase, Phase::Preparing | Phase::Ready)
        });
        let (now, mut retry) = (Instant::now(), None::<Instant>);
        for (index, agent) in self.members.iter_mut().enumerate() {
            let Phase::Waiting(due) = agent.phase else { continue };
            let (events, requests) = match self.ssh.filter(|_| !agent.host.address.is_local) {
                _ if due > now => {
                    retry = Some(retry.map_or(due, |earlier| earlier.min(due)));
                    continue;
                }
                Some(ssh) if room > 0 => {
                    let (connection, streams) = ssh.connect(&agent.host.address)?;
                    (agent.ssh, agent.attempts, room) =
                        (Some(connection), agent.attempts + 1, room - 1);
                    streams
                }
                None if is_last => {
                    let (local, streams) = Guard::start_local()?;
                    self.local = Some(local);
                    streams
                }
                _ => continue,
            };
            agent.phase = Phase::Connecting;
            (agent.sender, _) = link::write_to(requests).context(NO_THREAD)?;
            hearing::start(events, index, size, self.teller.clone()).context(NO_THREAD)?;
        }
        Ok(retry)
    }

    /// Starts an agent on each host, and waits until all are ready for their assignments. It fails if
    /// no host answers for as long as `patience`. Cancel safe.
    pub async fn prepare(&mut self, printer: &Printer, patience: Duration) -> Result<()> {
        while self.members.iter().any(|agent| agent.phase != Phase::Ready) {
            let retry = self.connect()?;
            let deadline = self.any_remote().then(|| self.progress + patience);
            tokio::select! {
                biased;
                Some((index, news)) = self.news.recv() => self.on_early_news(index, news, printer)?,
                () = sleep_until(deadline) => {
                    let is_silent = |agent: &&Agent| agent.attempts > 0 && agent.phase != Phase::Ready;
                    let silent = self.members.iter().filter(is_silent).map(|agent| &*agent.host.address.destination);
                    bail!(
                        "no answer within {patience:?} from {}. Check that ssh gets there, and that no shell \
                         start-up file waits for input, or raise RANKWIRE_JOIN_TIMEOUT",
                        silent.collect::<Vec<_>>().join(", ")
                    );
                }
                () = sleep_until(retry) => {}
            }
        }
        Ok(())
    }

    /// Gives the hosts their whole time again.
    pub fn renew_patience(&mut self) {
        self.progress = Instant::now();
    }

    fn on_early_news(&mut self, index: usize, news: News, printer: &Printer) -> Result<()> {
        let agent = &mut self.members[index];
        match news {
            News::Greeted { chatter } => {
                if !chatter.is_empty() && !std::mem::replace(&mut self.warned_of_chatter, true) {
                    printer.notice(agent.locate(format!(
                        "a shell start-up file prints `{chatter}`, which is ignored; have it print only in interactive shells"
                    )));
                }
                // No sooner, since a start-up file could read it, secret and all.
                agent.sender.send(Request::Prepare(Box::new(self.common.for_host(&agent.host))));
                (agent.phase, self.progress) = (Phase::Preparing, Instant::now());
            }
            News::Event(Event::Ready { root, machine }) => {
                (self.root, agent.machine, agent.phase) =
                    (self.root.take().or(root), machine, Phase::Ready);
            }
            News::Event(Event::Failed(reason)) => bail!(agent.locate(reason)),
            News::Event(_) => {}
            News::Ended(None)
                if agent.phase == Phase::Connecting
                    && agent.attempts < MOST_ATTEMPTS
                    && agent.ssh.as_mut().is_some_and(Connection::was_turned_away) =>
            {
                let pause = FIRST_RETRY
                    .mul_f64(f64::from(1 << agent.attempts.min(5)) * (0.5 + fastrand::f64()));
                agent.sender.close();
                (agent.ssh, agent.phase) = (None, Phase::Waiting(Instant::now() + pause));
                self.logins_at_once = (self.logins_at_once * 3 / 4).max(2);
            }
            News::Ended(garbled) => {
                let destination = &agent.host.address.destination;
                let explained = || Some(agent.ssh.as_mut()?.explain_failed_start(destination));
                let reason =
                    garbled.or_else(explained).context("the agent process ended at its start")?;
                bail!("cannot start ranks on {destination}: {reason}");
            }
        }
        Ok(())
    }

    /// Starts the ranks. Hosts that have turned out to be one machine number theirs together.
    pub fn start_ranks(&mut self) -> Result<()> {
        let root = self.root.take().ok_or_else(|| anyhow!("rank 0's host has reserved no port"))?;
        let mut by_machine = HashMap::<_, Vec<usize>>::new();
        for Agent { machine, host, .. } in &self.members {
            machine
                .iter()
                .for_each(|machine| by_machine.entry(machine).or_default().extend(&host.ranks));
        }
        by_machine.values_mut().for_each(|ranks| ranks.sort_unstable());
        for Agent { machine, host, sender, .. } in &self.members {
            let neighbours =
                machine.as_ref().map_or(&host.ranks, |machine| &by_machine[machine]).clone();
            sender.send(Request::Start { root: root.clone(), neighbours });
        }
        Ok(())
    }

    pub fn any_remote(&self) -> bool {
        self.members.iter().any(|agent| !agent.host.address.is_local)
    }

    /// The name of each rank's host.
    pub fn names_by_rank(&self) -> Vec<&str> {
        hosts::by_rank(self.members.iter().map(|agent| &agent.host))
    }

    /// The next news with its agent's index, or `None` once all have ended. Cancel safe.
    pub async fn next(&mut self) -> Option<(usize, News)> {
        self.running().next()?;
        let (index, news) = self.news.recv().await?;
        if let News::Ended(_) = news {
            self.members[index].phase = Phase::Ended;
            self.members[index].sender.close();
        }
        Some((index, news))
    }

    /// The indices of the agents that have not ended.
    pub fn running(&self) -> impl Iterator<Item = usize> {
        (0..self.members.len()).filter(|&index| self.members[index].phase != Phase::Ended)
    }

    pub fn get(&mut self, index: usize) -> &mut Agent {
        &mut self.members[index]
    }

    /// The way to the agent of `rank`, unless that rank reads the launcher's input itself.
    pub fn input_for(&self, rank: usize) -> Option<Sender<Request>> {
        let agent = self.members.iter().find(|agent| agent.host.ranks.contains(&rank))?;
        (!self.common.hands_input_over(&agent.host)).then(|| agent.sender.clone())
    }

    /// The agent to start a replacement of `rank`: its own, or else the one that has the fewest ranks.
    pub fn place_replacement(&mut self, rank: usize) -> Option<&Agent> {
        let own = self.members.iter().position(|agent| agent.host.ranks.contains(&rank))?;
        let index = self
            .running()
            .min_by_key(|&index| (index != own, self.members[index].host.ranks.len()))?;
        self.members[own].host.ranks.retain(|&other| other != rank);
        self.members[index].host.ranks.push(rank);
        Some(&self.members[index])
    }

    pub fn senders(&self) -> Vec<Sender<Request>> {
        self.members.iter().map(|agent| agent.sender.clone()).collect()
    }

    pub fn tell_all(&self, request: impl Fn() -> Request) {
        self.members.iter().for_each(|agent| agent.sender.send(request()));
    }

    /// Has the agents kill what is left of the job, and waits for that.
    pub fn dismiss(&mut self) -> Result<()> {
        for agent in &mut self.members {
            // A host that has not answered has no ranks, and may never answer.
            agent.ssh.take_if(|_| agent.phase == Phase::Connecting);
            agent.sender.close();
        }
        let deadline = std::time::Instant::now() + REMOTE_PATIENCE;
        for mut connection in self.members.iter_mut().filter_map(|agent| agent.ssh.take()) {
            connection.wait(deadline);
        }
        self.wait_for_local()
    }

    /// Waits for the agent on this host, whose input or output has ended, and cleans up after it.
    pub fn wait_for_local(&mut self) -> Result<()> {
        self.local.take().map_or(Ok(()), |local| local.wait(", so the job was killed"))
    }
}

impl Agent {
    /// `text`, with the host's name unless that is the launcher's own.
    pub fn locate(&self, text: String) -> String {
        let Address { is_local, destination, .. } = &self.host.address;
        if *is_local { text } else { format!("on {destination}: {text}") }
    }

    /// Why another host's agent has ended before its ranks. `None` for the local one.
    pub fn explain_loss(&mut self, garbled: Option<String>) -> Option<String> {
        let connection = self.ssh.as_mut()?;
        let reason = garbled.unwrap_or_else(|| connection.last_words().0);
        Some(format!("lost the connection to {}: {reason}", self.host.address.destination))
    }
}
