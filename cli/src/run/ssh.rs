//! Starts the agent of another host.
//!
//! ssh hands its command to a shell, so that command holds nothing but the agent's own path.
//! Everything else travels in the [protocol](super::protocol).

use std::env;
use std::io::{self, PipeReader, PipeWriter, Read};
use std::path::Path;
use std::process::{Child, Command, ExitStatus};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::agent;
use super::hosts::Address;
use crate::os;
use crate::os::signals::{SIGALRM, SIGINT, SIGQUIT, SIGTERM};

/// Many connections cannot share one terminal for their questions, and a host may fall silent. For
/// OpenSSH the first value of an option holds, so those in `--ssh` win.
const OPENSSH_OPTIONS: [&str; 5] = [
    "-T",
    "-oBatchMode=yes",
    "-oConnectTimeout=30",
    "-oServerAliveInterval=10",
    "-oServerAliveCountMax=3",
];
/// How much of the end of ssh's stderr is kept for a message.
const KEPT: usize = 2000;
const POLL: Duration = Duration::from_millis(5);
/// A process that ssh leaves behind on purpose, as for `ControlPersist`, may keep its stderr open.
const STDERR_PATIENCE: Duration = Duration::from_millis(500);

/// How to reach other hosts.
pub struct Ssh {
    /// The program and its options. Never empty.
    words: Vec<String>,
    is_openssh: bool,
    remote_command: String,
}

impl Ssh {
    pub fn new(command: &str, remote_rankwire: Option<&str>) -> Result<Self> {
        let mut words = os::child::split_command(command).filter(|words| !words.is_empty()).with_context(|| {
            format!("--ssh `{command}` is not a command: write one such as `ssh -p 2222`, with its quotes closed")
        })?;
        let is_openssh = ["ssh", "ssh.exe"].iter().any(|name| Path::new(&words[0]).ends_with(name));
        if is_openssh {
            words.extend(OPENSSH_OPTIONS.map(String::from));
        }
        let named = remote_rankwire.unwrap_or("rankwire");
        ensure!(
            !named.is_empty() && !named.starts_with('-'),
            "--remote-rankwire {named:?} is not a program: give a path, with no - at its start"
        );
        let (own, arguments) =
            (env::current_exe().unwrap_or_default(), format!("{} --guarded", agent::SUBCOMMAND));
        let remote_command = os::child::remote_command(
            remote_rankwire,
            own.to_str().filter(|path| !path.is_empty()),
            &arguments,
        )
        .with_context(|| {
            format!("--remote-rankwire {named:?} cannot be quoted for a shell: give a plainer path")
        })?;
        Ok(Self { words, is_openssh, remote_command })
    }

    pub fn connect(&self, address: &Address) -> Result<(Connection, (PipeReader, PipeWriter))> {
        let ((stdin, requests), (events, stdout)) = (io::pipe()?, io::pipe()?);
        let (stderr_reader, stderr) = io::pipe()?;
        let mut command = Command::new(&self.words[0]);
        command.args(&self.words[1..]);
        command.args(address.port.iter().flat_map(|port| ["-p".into(), port.to_string()]));
        command
            .args(self.is_openssh.then_some("--"))
            .args([&address.destination, &self.remote_command]);
        command.stdin(stdin).stdout(stdout).stderr(stderr);
        // Ctrl-C must not cut the connection over which the ranks are told to end.
        os::child::start_own_session(&mut command);
        // Nor must a scheduler that signals every process.
        let ignored = os::signals::forwarded().chain([SIGINT, SIGTERM, SIGQUIT]);
        os::signals::ignore_in(&mut command, ignored.filter(|&it| it != SIGALRM).collect());
        // The agent then finds its input closed, and kills its ranks.
        os::die_with_parent(&mut command);
        let process = command.spawn().with_context(|| {
            format!("other hosts need ssh: install it, or name another command with --ssh; cannot run `{}`", self.words[0])
        })?;
        let said = Arc::default();
        let listener = keep_the_end(stderr_reader, Arc::clone(&said))?;
        Ok((Connection { process, said, listener }, (events, requests)))
    }
}

fn keep_the_end(mut from: PipeReader, said: Arc<Mutex<Vec<u8>>>) -> io::Result<JoinHandle<()>> {
    thread::Builder::new().spawn(move || {
        let mut buffer = [0; KEPT];
        while let Ok(length @ 1..) = from.read(&mut buffer)
            && let Ok(mut said) = said.lock()
        {
            said.extend_from_slice(&buffer[..length]);
            let excess = said.len().saturating_sub(KEPT);
            said.drain(..excess);
        }
    })
}

/// A running ssh. Dropping it cuts the connection.
pub struct Connection {
    process: Child,
    said: Arc<Mutex<Vec<u8>>>,
    listener: JoinHandle<()>,
}

impl Connection {
    /// Gives ssh until `deadline` to end.
    pub fn wait(&mut self, deadline: Instant) -> Option<ExitStatus> {
        loop {
            match self.process.try_wait() {
                Ok(None) if Instant::now() < deadline => thread::sleep(POLL),
                status => return status.ok().flatten(),
            }
        }
    }

    /// Why the connection has ended, in ssh's own words if it had any.
    pub fn last_words(&mut self) -> (String, Option<i32>) {
        let deadline = Instant::now() + STDERR_PATIENCE;
        let status = self.wait(deadline);
        while !self.listener.is_finished() && Instant::now() < deadline {
            thread::sleep(POLL);
        }
        let said = self.said.lock().map(|said| one_line(&said)).unwrap_or_default();
        let words = match status {
            _ if !said.is_empty() => said,
            Some(status) => format!("ssh ended with {status}"),
            None => "ssh says nothing".into(),
        };
        (words, status.and_then(|status| status.code()))
    }

    /// Whether the server has hung up before the login, as a busy sshd does beyond its `MaxStartups`.
    pub fn was_turned_away(&mut self) -> bool {
        let (words, code) = self.last_words();
        let says = |phrases: &[&str]| phrases.iter().any(|phrase| words.contains(phrase));
        code == Some(255)
            && says(&[
                "exchange_identification",
                "Connection reset",
                "Connection closed",
                "banner exchange",
                "MaxStartups",
                "session request failed",
            ])
            && !says(&[
                "Permission denied",
                "Host key verification",
                "Could not resolve",
                "connect failed",
                "timed out",
            ])
    }

    /// Its last words with a remedy, for a connection whose agent has never spoken.
    pub fn explain_failed_start(&mut self, destination: &str) -> String {
        let (words, code) = self.last_words();
        let remedy = match code {
            Some(255) if words.contains("Permission denied") || words.contains("authentication failures") => {
                format!("The login must need no password: add your key to ssh-agent, or run `ssh-copy-id {destination}`")
            }
            Some(255) if words.contains("Host key verification failed") => {
                format!("Run `ssh {destination}` once, and check its host key")
            }
            Some(255) => "Check the name, and that the host is up and runs sshd".into(),
            Some(126 | 127) => {
                "Install rankwire there, at the same path as here or in PATH, or name it with --remote-rankwire".into()
            }
            _ => format!(
                "Check that `ssh {destination} rankwire --version` prints this version, and that the shell's start-up files let it run"
            ),
        };
        format!("{}. {remedy}", words.trim_end_matches('.'))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // The command may be a script round ssh. Until it is reaped, its id names its group.
        if let Ok(None) = self.process.try_wait() {
            os::process_tree::kill_group_of(&self.process);
        }
        let _ = self.process.wait();
    }
}

/// Another program's output, made fit for a message.
pub fn one_line(bytes: &[u8]) -> String {
    let text = String::from_utf8_lossy(bytes);
    let words = text.split(|letter: char| letter.is_whitespace() || letter.is_control());
    words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ")
}
