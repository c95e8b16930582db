//! PMI-1, which Hydra and `srun --mpi=pmi2` speak on the socket `PMI_FD`: lines of `key=value` words.

use std::io;

use parking_lot::Mutex;
use rankwire_base::{
    os,
    settings::{Root, parse},
};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use super::{detect::short, environment::Environment, notice::Notice};

const KEY: &str = "rankwire-root";
const LONGEST_LINE: u64 = 4096;

/// Taken from the inherited descriptor at the first `init`, and used at most once.
static SOCKET: Mutex<Option<os::LocalStream>> = Mutex::new(None);

/// Takes charge of `PMI_FD`, if that is set. From now on, children do not inherit the descriptor.
pub(super) fn adopt_socket(environment: &Environment) {
    let mut socket = SOCKET.lock();
    if socket.is_none() {
        *socket = environment.number("PMI_FD").and_then(os::adopt_inherited_socket);
    }
}

/// Passes the `root` of the one rank that has it to all. The server names the job.
pub(super) async fn exchange(root: Option<&Root>) -> io::Result<Notice> {
    let socket = SOCKET.lock().take().ok_or_else(|| {
        io::Error::other(
            "PMI_FD names no socket from the launcher. A rank's child that is to work alone \
             needs RANKWIRE_SIZE=1, and a wrapper must keep the descriptor open",
        )
    })?;
    socket.set_nonblocking(true)?;
    let mut server = Server(BufReader::new(tokio::net::TcpStream::from_std(socket)?));
    server.ask("init pmi_version=1 pmi_subversion=1", "response_to_init").await?;
    let space = server.ask("get_my_kvsname", "my_kvsname").await?;
    let space = field(&space, "kvsname").ok_or_else(|| unexpected(&space))?;
    if let Some(root) = root {
        server.ask(&format!("put kvsname={space} key={KEY} value={root}"), "put_result").await?;
    }
    server.ask("barrier_in", "barrier_out").await?;
    let got = server.ask(&format!("get kvsname={space} key={KEY}"), "get_result").await?;
    let root = field(&got, "value").and_then(|value| parse::root(value).ok());
    let root = root.ok_or_else(|| unexpected(&got))?;
    // Hydra kills a job in which a rank ends before this.
    server.ask("finalize", "finalize_ack").await?;
    Ok(Notice { root, job: format!("pmi-{}", short(space)) })
}

struct Server(BufReader<tokio::net::TcpStream>);

impl Server {
    async fn ask(&mut self, command: &str, expected: &str) -> io::Result<String> {
        let mut reply = String::new();
        let asking = async {
            self.0.write_all(format!("cmd={command}\n").as_bytes()).await?;
            (&mut self.0).take(LONGEST_LINE).read_line(&mut reply).await
        };
        if !matches!(asking.await, Ok(1..)) {
            return Err(io::Error::other(
                "the PMI server has hung up. It serves one program for each rank, and only once",
            ));
        }
        let succeeded = field(&reply, "rc").is_none_or(|code| code == "0");
        if succeeded && field(&reply, "cmd") == Some(expected) {
            Ok(reply)
        } else {
            Err(unexpected(&reply))
        }
    }
}

fn field<'a>(line: &'a str, key: &str) -> Option<&'a str> {
    line.split_whitespace().find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
}

fn unexpected(reply: &str) -> io::Error {
    io::Error::other(format!("the PMI server answered `{:.200}`", reply.trim()))
}
