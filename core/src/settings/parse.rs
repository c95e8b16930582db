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

const TRANSPORTS: [&str; 5] = ["shm", "rdma", "tcp", "quic", "gpu"];
const LONGEST_JOB_NAME: usize = 255;
/// Longer waits are cut to this, so that no deadline overflows the clock.
const FOREVER: Duration = Duration::from_secs(365 * 24 * 3600);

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

/// One entry of `RANKWIRE_RDMA_DEVICES`.
#[derive(Clone, Debug)]
pub struct RdmaDevice {
    /// The device's name.
    pub name: String,
    /// One of its ports, or else all.
    pub port: Option<u8>,
}

pub(crate) fn text(text: &str) -> Parsed<String> {
    Ok(text.to_owned())
}

pub(super) fn job(name: &str) -> Parsed<String> {
    if name.len() > LONGEST_JOB_NAME {
        return Err(format!("a job's name has at most {LONGEST_JOB_NAME} bytes"));
    }
    text(name)
}

pub(crate) fn count(text: &str) -> Parsed<usize> {
    text.parse().map_err(|_| "give a whole number".into())
}

pub(super) fn switch(text: &str) -> Parsed<bool> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "on" | "yes" => Ok(true),
        "0" | "false" | "off" | "no" => Ok(false),
        _ => Err("give 1 or 0".into()),
    }
}

fn port(text: &str) -> Option<u16> {
    text.trim().parse().ok().filter(|&port| port != 0)
}

pub(crate) fn root(text: &str) -> Parsed<Root> {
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

pub(crate) fn ports(text: &str) -> Parsed<RangeInclusive<u16>> {
    let (low, high) = text.split_once('-').unwrap_or((text, text));
    match (port(low), port(high)) {
        (Some(low), Some(high)) if low <= high => Ok(low..=high),
        _ => Err("give a range of ports from 1 to 65535, such as 40000-40100".into()),
    }
}

fn list<T>(text: &str, item: impl Fn(&str) -> Option<T>) -> Option<Vec<T>> {
    let items = text.split(',').map(str::trim).filter(|item| !item.is_empty());
    items.map(item).collect::<Option<Vec<T>>>().filter(|items| !items.is_empty())
}

pub(super) fn transports(text: &str) -> Parsed<Vec<&'static str>> {
    list(text, |name| TRANSPORTS.into_iter().find(|known| known.eq_ignore_ascii_case(name)))
        .ok_or_else(|| format!("give one or more of {}", TRANSPORTS.join(",")))
}

pub(crate) fn interfaces(text: &str) -> Parsed<Vec<Interface>> {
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

/// A number with a unit, in the unit whose factor is 1.
fn quantity(text: &str, units: &[(&str, f64)]) -> Option<f64> {
    let number = text.trim_end_matches(|letter: char| letter.is_ascii_alphabetic());
    let (_, factor) =
        units.iter().find(|(unit, _)| unit.eq_ignore_ascii_case(&text[number.len()..]))?;
    let value = number.trim().parse::<f64>().ok()? * factor;
    (value >= 0.0).then_some(value)
}

pub(super) fn duration(text: &str) -> Parsed<Duration> {
    quantity(text, &[("", 1.0), ("ms", 1e-3), ("s", 1.0), ("m", 60.0), ("h", 3600.0)])
        .map(|seconds| Duration::from_secs_f64(seconds.min(FOREVER.as_secs_f64())))
        .filter(|duration| !duration.is_zero())
        .ok_or_else(|| "give a time above zero, such as 90, 90s, 500ms or 2m".into())
}

/// Reads a size with an optional unit.
pub fn bytes(text: &str) -> Parsed<usize> {
    const KIB: f64 = 1024.0;
    let units = [
        ("", 1.0),
        ("B", 1.0),
        ("KB", 1e3),
        ("MB", 1e6),
        ("GB", 1e9),
        ("K", KIB),
        ("M", KIB * KIB),
        ("G", KIB * KIB * KIB),
        ("KiB", KIB),
        ("MiB", KIB * KIB),
        ("GiB", KIB * KIB * KIB),
    ];
    quantity(text, &units)
        .map(|bytes| (bytes as usize).min(usize::MAX / 4))
        .ok_or_else(|| "give a size, such as 65536, 512KiB or 256MiB".into())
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
