//! The launcher's connections to the agents of all hosts.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::hearing::{self, News};
use super::hosts::Host;
use super::link::{self, Sender};
use super::local_agent::LocalAgent;
use super::protocol::{Assignment, Event, Request};
use super::ssh::{Connection, Ssh};

/// How long another host has to confirm that its ranks are gone, once it has been told to kill them.
const REMOTE_PATIENCE: Duration = Duration::from_secs(3);

pub struct Agents {
    members: Vec<Agent>,
    local: Option<LocalAgent>,
    news: UnboundedReceiver<(usize, News)>,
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
    phase: Phase,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Connecting,
    Preparing,
    Ready,
    Ended,
}

impl Agents {
    /// Starts an agent for each host. No rank starts yet.
    pub fn connect(mut hosts: Vec<Host>, ssh: Option<&Ssh>) -> Result<Self> {
        let size = hosts.iter().map(|host| host.ranks.len()).sum();
        let (teller, news) = unbounded_channel();
        let mut agents =
            Self { members: Vec::new(), local: None, news, root: None, warned_of_chatter: false };
        // The local agent comes last, so that cleaning up after it spares every ssh.
        hosts.sort_by_key(|host| host.is_local);
        for (index, host) in hosts.into_iter().enumerate() {
            let (ssh, events, requests) = match ssh.filter(|_| !host.is_local) {
                Some(ssh) => {
                    let (connection, events, requests) = ssh.connect(&host.destination)?;
                    (Some(connection), events, requests)
                }
                None => {
                    let (agent, events, requests) = LocalAgent::start()?;
                    agents.local = Some(agent);
                    (None, events, requests)
                }
            };
            let no_thread = "cannot start a thread; allow more processes (`ulimit -u`)";
            hearing::start(events, index, size, teller.clone()).context(no_thread)?;
            let (sender, _) = link::start_writer(requests).context(no_thread)?;
            agents.members.push(Agent { host, sender, ssh, phase: Phase::Connecting });
        }
        Ok(agents)
    }

    /// Hands each agent its assignment, and returns the value of `RANKWIRE_ROOT` once all are ready.
    /// Cancel safe.
    pub async fn prepare(
        &mut self,
        assign: impl Fn(&Host) -> Assignment,
        notice: impl Fn(String),
    ) -> Result<String> {
        while self.unready().next().is_some()
            && let Some((index, news)) = self.next().await
        {
            let agent = &mut self.members[index];
            match news {
                News::Greeted { chatter } => {
                    if !chatter.is_empty() && !std::mem::replace(&mut self.warned_of_chatter, true)
                    {
                        notice(agent.locate(format!(
                            "a shell start-up file prints `{chatter}`, which is ignored; have it print only in interactive shells"
                        )));
                    }
                    // Only now: a start-up file could have read it, secret and all.
                    agent.sender.send(Request::Prepare(assign(&agent.host)));
                    agent.phase = Phase::Preparing;
                }
                News::Event(Event::Ready { root: reserved }) => {
                    (self.root, agent.phase) = (self.root.take().or(reserved), Phase::Ready);
                }
                News::Event(Event::Failed(reason)) => bail!(agent.locate(reason)),
                News::Event(_) => {}
                News::Ended(garbled) => {
                    let destination = &agent.host.destination;
                    let explained = || Some(agent.ssh.as_mut()?.explain_failed_start(destination));
                    let reason = garbled
                        .or_else(explained)
                        .context("the agent process ended at its start")?;
                    bail!("cannot start ranks on {destination}: {reason}");
                }
            }
        }
        self.root.take().ok_or_else(|| anyhow!("rank 0's host has reserved no port"))
    }

    pub fn any_remote(&self) -> bool {
        self.members.iter().any(|agent| !agent.host.is_local)
    }

    /// The hosts that [`Self::prepare`] waits for.
    pub fn unready(&self) -> impl Iterator<Item = &str> {
        let unready = self.members.iter().filter(|agent| agent.phase != Phase::Ready);
        unready.map(|agent| agent.host.destination.as_str())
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

    /// The way to the agent that runs rank 0.
    pub fn sender_to_first(&self) -> Option<Sender<Request>> {
        self.members
            .iter()
            .find(|agent| agent.host.ranks.contains(&0))
            .map(|agent| agent.sender.clone())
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
        let deadline = Instant::now() + REMOTE_PATIENCE;
        for mut connection in self.members.iter_mut().filter_map(|agent| agent.ssh.take()) {
            connection.wait(deadline);
        }
        self.wait_for_local()
    }

    /// Waits for the agent on this host, whose input or output has ended, and cleans up after it.
    pub fn wait_for_local(&mut self) -> Result<()> {
        self.local.take().map_or(Ok(()), LocalAgent::wait)
    }
}

impl Agent {
    /// `text`, with the host's name unless that is the launcher's own.
    pub fn locate(&self, text: String) -> String {
        if self.host.is_local { text } else { format!("on {}: {text}", self.host.destination) }
    }

    /// Why another host's agent has ended before its ranks. `None` for the local one.
    pub fn explain_loss(&mut self, garbled: Option<String>) -> Option<String> {
        let connection = self.ssh.as_mut()?;
        let reason = garbled.unwrap_or_else(|| connection.last_words().0);
        Some(format!("lost the connection to {}: {reason}", self.host.destination))
    }
}
