//! The network of `tests/softroce-vm`.

use std::{
    env, fs,
    process::Command,
    sync::{Mutex, MutexGuard, PoisonError},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

/// The guest's four ports, for one test at a time. Dropping it undoes every change.
pub struct Guest {
    undo: Vec<String>,
    _turn: MutexGuard<'static, ()>,
}

fn run(command: &str) {
    let mut words = command.split(' ');
    let mut process = Command::new(words.next().unwrap());
    let status = process.args(words).env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").status();
    assert!(status.unwrap().success(), "{command}");
}

impl Guest {
    pub fn enter() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        assert!(env::var_os("SOFTROCE_GUEST").is_some(), "run this in tests/softroce-vm");
        Self { undo: Vec::new(), _turn: TURN.lock().unwrap_or_else(PoisonError::into_inner) }
    }

    /// Takes the interface of `rxe<port>` down, and with it the other end of its cable.
    pub fn unplug(&mut self, port: usize) {
        run(&format!("ip link set rail{port} down"));
        self.undo.push(format!("ip link set rail{port} up"));
    }

    /// Undoes [`unplug`](Self::unplug).
    pub fn plug(&self, port: usize) {
        run(&format!("ip link set rail{port} up"));
    }

    /// Drops a share of the packets that `rxe<port>` sends.
    pub fn lose(&mut self, port: usize, percent: u32) {
        run(&format!("tc qdisc add dev rail{port} root netem loss {percent}%"));
        self.undo.push(format!("tc qdisc del dev rail{port} root"));
    }

    /// Makes `rxe<port>` ask for its neighbour's address again, and loses what it sends for a while.
    pub fn lose_address_queries(&mut self, port: usize, time: Duration) -> JoinHandle<()> {
        self.lose(port, 100);
        run("ip neighbour flush all");
        thread::spawn(move || {
            thread::sleep(time);
            run(&format!("tc qdisc change dev rail{port} root netem loss 0%"));
        })
    }

    pub fn set_mtu(&mut self, port: usize, mtu: u32) {
        run(&format!("ip link set rail{port} mtu {mtu}"));
        self.undo.push(format!("ip link set rail{port} mtu 9000"));
    }

    /// The kernel's count of the bytes that `rxe<port>` has sent.
    pub fn bytes_sent(&self, port: usize) -> u64 {
        let path = format!("/sys/class/net/rail{port}/statistics/tx_bytes");
        fs::read_to_string(path).unwrap().trim().parse().unwrap()
    }

    /// A counter of the driver, summed over the devices.
    pub fn count(&self, name: &str) -> u64 {
        let read = |port| read(port, &format!("hw_counters/{name}")).parse::<u64>().unwrap();
        // The kernel keeps a reading for 10 ms.
        thread::sleep(Duration::from_millis(20));
        (0..4).map(read).sum()
    }
}

fn read(port: usize, file: &str) -> String {
    let path = format!("/sys/class/infiniband/rxe{port}/ports/1/{file}");
    fs::read_to_string(path).unwrap().trim().to_owned()
}

impl Drop for Guest {
    fn drop(&mut self) {
        self.undo.iter().for_each(|command| run(command));
        let is_ready = |port| {
            let has_address = |index| read(port, &format!("gids/{index}")).contains(":0000:ffff:");
            read(port, "state").ends_with("ACTIVE") && (0..4).any(has_address)
        };
        let deadline = Instant::now() + Duration::from_secs(20);
        while !self.undo.is_empty() && !(0..4).all(is_ready) && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(20));
        }
    }
}
