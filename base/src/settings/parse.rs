//! The syntax of each kind of setting. An error says what was expected.

use std::{
    fmt, io,
    net::{IpAddr, SocketAddr},
    ops::RangeInclusive,
    time::Duration,
};

use ipnet::IpNet;
use tracing_subscriber::filter::Targets;

type Parsed<T> = Result<T, String>;

const TRANSPORTS: [&str; 6] = ["shm", "ofi", "rdma", "tcp", "quic", "gpu"];
const LONGEST_JOB_NAME: usize = 255;
/// What `off` stands for. Longer waits are cut to it, so that no deadline overflows the clock.
pub const FOREVER: Duration = Duration::from_secs(365 * 24 * 3600);

/// Where rank 0 listens.
#[derive(Clone, Debug)]
pub struct Root {
    /// A name or an address, without brackets.
    pub host: String,
    /// The port.
    pub port: u16,
    /// More addresses of the same host and port, for a root that was found and not named.
    pub others: Vec<SocketAddr>,
}

impl Root {
    /// Whether the job stays on this host.
    ///
    /// A name that merely resolves to loopback does not count: many hosts map their own name so.
    pub fn is_loopback(&self) -> bool {
        self.host == "localhost" || self.host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    }

    /// The addresses to try, all at once.
    pub async fn addresses(&self) -> io::Result<Vec<SocketAddr>> {
        let named = tokio::net::lookup_host((self.host.as_str(), self.port)).await?;
        let mut addresses: Vec<_> = named.chain(self.others.iter().copied()).collect();
        if !self.others.is_empty() {
            // An address that both hosts have, such as a container bridge's, would lead back here.
            let own = if_addrs::get_if_addrs()?;
            let is_foreign = |address: &SocketAddr| own.iter().all(|own| own.ip() != address.ip());
            if addresses.iter().any(is_foreign) {
                addresses.retain(is_foreign);
            }
        }
        Ok(addresses)
    }
}

impl fmt::Display for Root {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port, others } = self;
        if host.contains(':') {
            write!(formatter, "[{host}]:{port}")?;
        } else {
            write!(formatter, "{host}:{port}")?;
        }
        others.iter().try_for_each(|address| write!(formatter, ",{address}"))
    }
}

/// One entry of `RANKWIRE_INTERFACES`.
#[derive(Clone, Debug)]
pub enum Interface {
    /// An interface's name.
    Named(String),
    /// A subnet, or one address.
    Subnet(IpNet),
}

impl Interface {
    /// Whether these `entries` allow an address of this host. Without any, all are.
    pub fn allow(entries: &[Self], interface: &if_addrs::Interface) -> bool {
        let matches = |entry: &Self| match entry {
            Self::Named(name) => *name == interface.name,
            Self::Subnet(subnet) => subnet.contains(&interface.ip()),
        };
        entries.is_empty() || entries.iter().any(matches)
    }
}

/// One entry of `RANKWIRE_RDMA_DEVICES`.
#[derive(Clone, Debug)]
pub struct RdmaDevice {
    /// The device's name.
    pub name: String,
    /// One of its ports, or else all.
    pub port: Option<u8>,
}

/// Any text.
pub fn text(text: &str) -> Parsed<String> {
    Ok(text.to_owned())
}

pub(super) fn job(name: &str) -> Parsed<String> {
    if name.len() > LONGEST_JOB_NAME {
        return Err(format!("a job's name has at most {LONGEST_JOB_NAME} bytes"));
    }
    text(name)
}

/// A whole number.
pub fn count(text: &str) -> Parsed<usize> {
    text.parse().map_err(|_| "give a whole number".into())
}

pub(super) fn switch(text: &str) -> Parsed<bool> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "t" | "on" | "yes" | "y" | "enable" | "enabled" => Ok(true),
        "0" | "false" | "f" | "off" | "no" | "n" | "disable" | "disabled" => Ok(false),
        _ => Err("give 1 or 0".into()),
    }
}

fn port(text: &str) -> Option<u16> {
    text.trim().parse().ok().filter(|&port| port != 0)
}

/// `host:port`, which other addresses of that host may follow.
pub fn root(text: &str) -> Parsed<Root> {
    let mut entries = text.split(',');
    let parsed =
        entries.next().and_then(|first| first.rsplit_once(':')).and_then(|(host, number)| {
            let host = match host.strip_prefix('[') {
                Some(bracketed) => bracketed.strip_suffix(']')?,
                None if host.contains(':') => return None,
                None => host,
            };
            let port = port(number)?;
            let other = |entry: &str| {
                entry.trim().parse().ok().filter(|other: &SocketAddr| other.port() == port)
            };
            let others = entries.map(other).collect::<Option<_>>()?;
            Some(Root { host: host.to_owned(), port, others }).filter(|_| !host.is_empty())
        });
    parsed.ok_or_else(|| "give host:port, such as node1:29500 or [::1]:29500".into())
}

/// Several roots, with spaces between them.
pub(super) fn roots(text: &str) -> Parsed<Vec<Root>> {
    text.split_whitespace().map(root).collect()
}

/// A range of ports, or one.
pub fn ports(text: &str) -> Parsed<RangeInclusive<u16>> {
    let (low, high) = text.split_once(['-', ':']).unwrap_or((text, text));
    match (port(low), port(high)) {
        (Some(low), Some(high)) if low <= high => Ok(low..=high),
        _ => Err("give a range of ports from 1 to 65535, such as 40000-40100".into()),
    }
}

fn list<T>(text: &str, item: impl Fn(&str) -> Option<T>) -> Option<Vec<T>> {
    let items = text.split([',', ' ']).map(str::trim).filter(|item| !item.is_empty());
    items.map(item).collect::<Option<Vec<T>>>().filter(|items| !items.is_empty())
}

pub(super) fn transports(text: &str) -> Parsed<Vec<&'static str>> {
    list(text, |name| TRANSPORTS.into_iter().find(|known| known.eq_ignore_ascii_case(name)))
        .ok_or_else(|| format!("give one or more of {}", TRANSPORTS.join(",")))
}

/// Names of interfaces, and subnets.
pub fn interfaces(text: &str) -> Parsed<Vec<Interface>> {
    let interface = |item: &str| match item.parse::<IpAddr>() {
        Ok(address) => Some(Interface::Subnet(address.into())),
        Err(_) if item.contains('/') => item.parse().ok().map(Interface::Subnet),
        Err(_) => Some(Interface::Named(item.to_owned())),
    };
    list(text, interface).ok_or_else(|| "give names or subnets, such as eth0,10.1.0.0/16".into())
}

pub(super) fn rdma_devices(text: &str) -> Parsed<Vec<RdmaDevice>> {
    let device = |item: &str| {
        let (name, port) = match item.split_once(':') {
            Some((name, port)) => (name, Some(port.parse().ok().filter(|&port| port != 0)?)),
            None => (item, None),
        };
        (!name.is_empty()).then(|| RdmaDevice { name: name.to_owned(), port })
    };
    list(text, device).ok_or_else(|| "give devices or their ports, such as mlx5_0,mlx5_1:2".into())
}

pub(super) fn up_to<const MOST: u8>(text: &str) -> Parsed<u8> {
    text.parse()
        .ok()
        .filter(|&number| number <= MOST)
        .ok_or_else(|| format!("give a number from 0 to {MOST}"))
}

/// Keys are shown in hexadecimal, with or without `0x`, so one without it is ambiguous.
pub(super) fn partition_key(text: &str) -> Parsed<u16> {
    let key = text
        .strip_prefix("0x")
        .or(text.strip_prefix("0X"))
        .and_then(|digits| u16::from_str_radix(digits, 16).ok());
    key.map(|key| key & 0x7fff)
        .filter(|&key| key != 0)
        .ok_or_else(|| "give a partition key in hexadecimal, such as 0x8001".into())
}

/// Reads a time, which may be zero. A bare number counts seconds.
pub fn time(text: &str) -> Parsed<Duration> {
    // To humantime, `M` would be months.
    let text = text.trim().to_ascii_lowercase();
    let time = match (text.parse::<f64>(), &text.split(':').collect::<Vec<_>>()[..]) {
        (_, ["off" | "never" | "none" | "infinite" | "unlimited" | "forever"]) => Some(FOREVER),
        (Ok(seconds @ 0.0..), _) => {
            Some(Duration::from_secs_f64(seconds.min(FOREVER.as_secs_f64())))
        }
        (_, [_, _]) => {
            return Err("that may be hours and minutes, or minutes and seconds: \
                        give units, such as 1h30m or 1m30s"
                .into());
        }
        (_, [hours, minutes, seconds]) => {
            humantime::parse_duration(&format!("{hours}h {minutes}m {seconds}s")).ok()
        }
        _ => humantime::parse_duration(&text).ok(),
    };
    time.map(|time| time.min(FOREVER))
        .ok_or_else(|| "give a time, such as 90, 500ms, 5min or 1m30s, or `off`".into())
}

/// Reads a time above zero.
pub fn duration(text: &str) -> Parsed<Duration> {
    Some(time(text)?)
        .filter(|time| !time.is_zero())
        .ok_or_else(|| "give a time above zero, or `off` for no limit".into())
}

/// Reads a size. `K` and `Ki` count in powers of 1,024, and `KB` in powers of 1,000.
pub fn bytes(text: &str) -> Parsed<usize> {
    let units = parse_size::Config::new();
    let units = if text.ends_with(['b', 'B']) { units } else { units.with_binary() };
    units
        .parse_size(text)
        .map(|bytes| bytes.min(usize::MAX as u64 / 4) as usize)
        .map_err(|_| "give a size, such as 65536, 512K or 256MiB".into())
}

pub(super) fn log_filter(text: &str) -> Parsed<Targets> {
    // Any word is a target, but one that is not ours filters nothing.
    let applies = |filter: &Targets| {
        let is_ours = |(target, _): (&str, _)| target.starts_with("rankwire");
        filter.default_level().is_some() || filter.iter().any(is_ours)
    };
    text.parse()
        .ok()
        .filter(applies)
        .ok_or_else(|| "give a filter, such as debug or rankwire=info".into())
}
