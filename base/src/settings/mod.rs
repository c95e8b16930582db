//! The `RANKWIRE_*` variables and their defaults.

mod algorithm;
pub mod inheritance;
pub mod parse;
mod spelling;

use std::{ffi::OsString, ops::RangeInclusive, time::Duration};

pub use algorithm::{Algorithm, Forced};
pub use parse::{
    FOREVER, Interface, RdmaDevice, Root, bytes as parse_bytes, duration as parse_duration,
    time as parse_time,
};
use tracing_subscriber::filter::Targets;

use crate::{
    error::{Result, invalid},
    text::printable_line,
};

/// The most ranks in a job. One bit for each must fit in a control frame.
pub const MOST_RANKS: usize = 1 << 14;

const PREFIX: &str = "RANKWIRE_";
const NAMES: &[&str] = &[
    "RANK",
    "SIZE",
    "LOCAL_RANK",
    "ROOT",
    "SECRET",
    "JOB",
    "TRANSPORTS",
    "INTERFACES",
    "PORTS",
    "RDMA_DEVICES",
    "RDMA_GID_INDEX",
    "RDMA_PKEY",
    "RDMA_SERVICE_LEVEL",
    "RDMA_TRAFFIC_CLASS",
    "OFI_PROVIDER",
    "ENCRYPT",
    "VERIFY",
    "JOIN_TIMEOUT",
    "PEER_TIMEOUT",
    "STALL_WARNING",
    "BUFFER",
    "ALGORITHM",
    "LOG",
    "LAUNCHER",
    "LAUNCHED_WITH",
    "REPLACES",
    "TERMINAL",
    "STATS",
    "TRACE",
];

/// Settings as text, by variable name. A later entry overrides an earlier one.
///
/// The builder's methods add entries too, so both ways to give a setting get the same checks.
#[derive(Clone, Default)]
pub struct Variables {
    values: Vec<(String, OsString)>,
    /// The variables of the environment that are nearly settings, each with the one that is meant.
    near_misses: Vec<(String, &'static str)>,
}

impl Variables {
    /// The `RANKWIRE_*` variables of this process, less those that only a job round it has set.
    pub fn from_environment() -> Self {
        let outer = inheritance::of_outer_job(|name| std::env::var_os(name));
        Self::among(std::env::vars_os().filter(|(name, _)| outer.iter().all(|outer| name != outer)))
    }

    /// The `RANKWIRE_*` variables of `environment`.
    pub fn among(environment: impl Iterator<Item = (OsString, OsString)>) -> Self {
        let mut variables = Self::default();
        for (name, value) in environment {
            let Some(name) = name.to_str() else { continue };
            let setting = name.strip_prefix(PREFIX);
            if !setting.is_some_and(|setting| NAMES.contains(&setting))
                && let Some(meant) = spelling::meant_by(name, &value.to_string_lossy())
            {
                variables.near_misses.push((name.to_owned(), meant));
            } else if let Some(setting) = setting {
                variables.values.push((setting.to_owned(), value));
            }
        }
        variables
    }

    /// Sets `RANKWIRE_<name>`.
    pub fn set(&mut self, name: &str, value: impl ToString) {
        self.values.push((name.to_owned(), value.to_string().into()));
    }

    /// Lays `overrides` over these.
    pub fn extend(&mut self, overrides: Self) {
        self.values.extend(overrides.values);
    }

    /// Whether `RANKWIRE_<name>` has a value, be it good or bad.
    pub fn has(&self, name: &str) -> bool {
        !matches!(self.get(name, parse::text), Ok(None))
    }

    /// Whether `RANKWIRE_RANK` is `new`. A helper that is told to work alone has only inherited that.
    pub fn is_newcomer(&self) -> bool {
        let is = |name, value| {
            self.get(name, parse::text)
                .is_ok_and(|it| it.is_some_and(|it| it.eq_ignore_ascii_case(value)))
        };
        is("RANK", "new") && !is("SIZE", "1")
    }

    /// Sets `RANKWIRE_<name>` unless it has a value.
    pub fn set_default(&mut self, name: &str, value: impl ToString) {
        if !self.has(name) {
            self.set(name, value);
        }
    }

    /// `RANKWIRE_JOIN_TIMEOUT`, which also bounds a launcher's wait for its hosts.
    pub fn join_timeout(&self) -> Result<Duration> {
        Ok(self.get("JOIN_TIMEOUT", parse::duration)?.unwrap_or(Duration::from_secs(120)))
    }

    /// An empty value counts as unset, as it does for most programs.
    pub fn get<T>(&self, name: &str, parse: fn(&str) -> Result<T, String>) -> Result<Option<T>> {
        let Some((_, value)) = self.values.iter().rfind(|(known, _)| known == name) else {
            return Ok(None);
        };
        match value.to_str().map(str::trim) {
            None => Err(invalid(format!("{PREFIX}{name} is not valid UTF-8"))),
            Some("") => Ok(None),
            Some(text) => parse(text).map(Some).map_err(|expected| {
                let text = printable_line(&text[..text.floor_char_boundary(200)]);
                invalid(format!("{PREFIX}{name}={text} is not valid: {expected}"))
            }),
        }
    }

    /// What is wrong with each name that is nearly a setting's.
    pub fn near_misses(&self) -> impl Iterator<Item = String> {
        self.near_misses.iter().map(|(name, meant)| {
            let name = name.escape_debug();
            format!("{name} is not a setting. Rename it to {PREFIX}{meant}, or unset it")
        })
    }

    /// Fails if there is one, since the job would run without what it was to ask for.
    pub fn refuse_near_misses(&self) -> Result<()> {
        self.near_misses().next().map_or(Ok(()), |message| Err(invalid(message)))
    }

    /// A warning for each other name that is not a setting.
    pub fn unknown_names(&self) -> Vec<String> {
        let unknown = self.values.iter().filter(|(name, _)| !NAMES.contains(&name.as_str()));
        let warnings = unknown.map(|(name, _)| {
            let (nearest, name) = (spelling::nearest(name), name.escape_debug());
            format!("{PREFIX}{name} is not a setting and has no effect; the nearest is {PREFIX}{nearest}")
        });
        warnings.collect()
    }
}

/// What is encrypted between hosts, by `RANKWIRE_ENCRYPT`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encryption {
    /// `0`: no data.
    Off,
    /// Not set: all that goes over a socket.
    Sockets,
    /// `1`: everything, so fabrics are not used.
    Everything,
}

/// Checked settings. `docs/settings.md` says what each one means.
#[derive(Clone)]
#[allow(missing_docs)]
pub struct Settings {
    pub rank: usize,
    pub size: usize,
    /// With `RANKWIRE_RANK=new`, the members to apply to. `rank` and `size` then stand for nothing yet.
    pub members: Option<Vec<Root>>,
    /// The rank of `rankwire run` that a newcomer takes the place of.
    pub replaces: Option<usize>,
    pub root: Option<Root>,
    pub secret: Option<String>,
    pub job: String,
    pub transports: Option<Vec<&'static str>>,
    pub interfaces: Vec<Interface>,
    pub ports: Option<RangeInclusive<u16>>,
    pub rdma_devices: Vec<RdmaDevice>,
    pub rdma_gid_index: Option<u8>,
    /// Without the bit of full membership.
    pub rdma_pkey: Option<u16>,
    pub rdma_service_level: u8,
    pub rdma_traffic_class: Option<u8>,
    pub ofi_provider: Option<String>,
    pub encrypt: Encryption,
    pub verify: bool,
    pub join_timeout: Duration,
    pub peer_timeout: Duration,
    pub stall_warning: Duration,
    pub buffer: usize,
    /// `RANKWIRE_ALGORITHM`
    pub forced: Forced,
    pub log: Option<Targets>,
    pub launcher: Option<String>,
    pub stats: bool,
    pub trace: Option<String>,
}

impl Settings {
    /// Whether `RANKWIRE_INTERFACES` allows this address of this host.
    pub fn allows_interface(&self, interface: &if_addrs::Interface) -> bool {
        Interface::allow(&self.interfaces, interface)
    }

    /// Checks every variable. An error names the first bad one.
    pub fn new(variables: &Variables) -> Result<Self> {
        let rootless =
            "RANKWIRE_RANK is `new`, so set RANKWIRE_ROOT to the host:port of a live member";
        let members = || variables.get("ROOT", parse::roots)?.ok_or_else(|| invalid(rootless));
        let members = variables.is_newcomer().then(members).transpose()?;
        let (rank, size) = if members.is_some() { (1, 2) } else { place(variables)? };
        variables.get("LOCAL_RANK", parse::count)?;
        let duration = |name, seconds| {
            let value = variables.get(name, parse::duration);
            value.map(|value| value.unwrap_or(Duration::from_secs(seconds)))
        };
        Ok(Self {
            rank,
            size,
            root: match &members {
                Some(members) => members.first().cloned(),
                None => variables.get("ROOT", parse::root)?,
            },
            members,
            replaces: variables.get("REPLACES", parse::count)?,
            secret: variables.get("SECRET", parse::text)?,
            job: variables.get("JOB", parse::job)?.unwrap_or_default(),
            transports: variables.get("TRANSPORTS", parse::transports)?,
            interfaces: variables.get("INTERFACES", parse::interfaces)?.unwrap_or_default(),
            ports: variables.get("PORTS", parse::ports)?,
            rdma_devices: variables.get("RDMA_DEVICES", parse::rdma_devices)?.unwrap_or_default(),
            rdma_gid_index: variables.get("RDMA_GID_INDEX", parse::up_to::<255>)?,
            rdma_pkey: variables.get("RDMA_PKEY", parse::partition_key)?,
            rdma_service_level: variables
                .get("RDMA_SERVICE_LEVEL", parse::up_to::<15>)?
                .unwrap_or(0),
            rdma_traffic_class: variables.get("RDMA_TRAFFIC_CLASS", parse::up_to::<255>)?,
            ofi_provider: variables.get("OFI_PROVIDER", parse::text)?,
            encrypt: match variables.get("ENCRYPT", parse::switch)? {
                Some(false) => Encryption::Off,
                None => Encryption::Sockets,
                Some(true) => Encryption::Everything,
            },
            verify: variables.get("VERIFY", parse::switch)?.unwrap_or(false),
            join_timeout: variables.join_timeout()?,
            peer_timeout: duration("PEER_TIMEOUT", 30)?,
            stall_warning: duration("STALL_WARNING", 60)?,
            buffer: variables.get("BUFFER", parse::bytes)?.unwrap_or(256 << 20),
            forced: variables.get("ALGORITHM", algorithm::parse)?.unwrap_or_default(),
            log: variables.get("LOG", parse::log_filter)?,
            launcher: variables.get("LAUNCHER", parse::text)?,
            stats: variables.get("STATS", parse::switch)?.unwrap_or(false),
            trace: variables.get("TRACE", parse::text)?,
        })
    }
}

fn place(variables: &Variables) -> Result<(usize, usize)> {
    let rank = variables.get("RANK", |text| match text.eq_ignore_ascii_case("new") {
        true => Ok(0),
        false => parse::count(text).map_err(|_| "give a whole number, or `new`".into()),
    })?;
    match (rank, variables.get("SIZE", parse::count)?) {
        // A helper that is told to work alone has inherited the number of its parent.
        (None, None) | (_, Some(1)) => Ok((0, 1)),
        (_, Some(size)) if !(1..=MOST_RANKS).contains(&size) => Err(invalid(format!(
            "RANKWIRE_SIZE={size} is not valid: a job has 1 to {MOST_RANKS} ranks"
        ))),
        (Some(rank), Some(size)) if rank < size => Ok((rank, size)),
        (Some(rank), Some(size)) => Err(invalid(format!(
            "RANKWIRE_RANK={rank} is not valid: with RANKWIRE_SIZE={size}, ranks run from 0 to {}",
            size - 1
        ))),
        (Some(_), None) => Err(invalid("RANKWIRE_RANK is set, so set RANKWIRE_SIZE too")),
        (None, Some(_)) => Err(invalid("RANKWIRE_SIZE is set, so set RANKWIRE_RANK too")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn variables(pairs: &[(&str, &str)]) -> Variables {
        Variables::among(
            pairs.iter().map(|(name, value)| (format!("{PREFIX}{name}").into(), value.into())),
        )
    }

    #[test]
    fn documented_forms_are_read() {
        for (text, millis) in [
            ("90", 90_000),
            ("0.5", 500),
            ("90s", 90_000),
            ("500ms", 500),
            ("2m", 120_000),
            ("2M", 120_000),
            ("5min", 300_000),
            ("1m30s", 90_000),
            ("1 h 30 min", 5_400_000),
            ("1.5h", 5_400_000),
            ("2 Minutes", 120_000),
            ("01:30:05", 5_405_000),
            ("1d", 86_400_000),
            ("off", 31_536_000_000),
            ("inf", 31_536_000_000),
            ("9y", 31_536_000_000),
        ] {
            let settings = Settings::new(&variables(&[("PEER_TIMEOUT", text)])).unwrap();
            assert_eq!(settings.peer_timeout, Duration::from_millis(millis));
        }
        for (text, bytes) in [
            ("0", 0),
            ("256MiB", 256 << 20),
            ("1.5 KiB", 1536),
            ("2MB", 2_000_000),
            ("256Mi", 256 << 20),
            ("1T", 1 << 40),
            ("64k", 65536),
            ("1e6", 1_000_000),
            ("1_000", 1000),
        ] {
            assert_eq!(Settings::new(&variables(&[("BUFFER", text)])).unwrap().buffer, bytes);
        }
        for (text, is_on) in [("y", true), ("N", false), ("Enabled", true), ("FALSE", false)] {
            assert_eq!(Settings::new(&variables(&[("VERIFY", text)])).unwrap().verify, is_on);
        }
        let ports = Settings::new(&variables(&[("PORTS", "40000:40100")])).unwrap().ports;
        assert_eq!(ports, Some(40000..=40100));
        let root = Settings::new(&variables(&[("ROOT", "[::1]:29500")])).unwrap().root.unwrap();
        assert_eq!((root.host.as_str(), root.port, root.is_loopback()), ("::1", 29500, true));
    }

    #[test]
    fn a_bad_value_names_its_variable() {
        for (name, value) in [
            ("RANK", "-1"),
            ("SIZE", "0"),
            ("SIZE", "99999999"),
            ("ROOT", "host"),
            ("ROOT", "host:0"),
            ("ROOT", "::1:80"),
            ("ROOT", "10.0.0.1:80,10.0.0.2:81"),
            ("LOCAL_RANK", "first"),
            ("TRANSPORTS", "shm,tpc"),
            ("TRANSPORTS", ","),
            ("INTERFACES", "10.0.0.0/33"),
            ("PORTS", "9-1"),
            ("PORTS", "70000"),
            ("RDMA_DEVICES", "mlx5_0:0"),
            ("RDMA_DEVICES", ":1"),
            ("RDMA_GID_INDEX", "256"),
            ("RDMA_PKEY", "0x8000"),
            ("RDMA_PKEY", "8001"),
            ("RDMA_SERVICE_LEVEL", "16"),
            ("VERIFY", "maybe"),
            ("JOIN_TIMEOUT", "soon"),
            ("PEER_TIMEOUT", "0"),
            ("PEER_TIMEOUT", "-3s"),
            ("PEER_TIMEOUT", "1:30"),
            ("PEER_TIMEOUT", "nan"),
            ("PEER_TIMEOUT", "1,5s"),
            ("BUFFER", "1,5M"),
            ("BUFFER", "12 parsecs"),
            ("ALGORITHM", "rign"),
            ("ALGORITHM", "ring,tree"),
            ("LOG", "rankwire=loud"),
            ("LOG", "verbose"),
            ("LOG", "rnakwire=debug"),
            ("ENCRYPT", "required"),
        ] {
            let error = Settings::new(&variables(&[(name, value)])).err().expect(value);
            assert!(error.to_string().contains(&format!("RANKWIRE_{name}={value}")), "{error}");
        }
    }

    #[test]
    fn an_unknown_name_is_matched_to_the_nearest() {
        let warnings = variables(&[("TRAMPOLINES", "tcp"), ("RANK", "0")]).unknown_names();
        assert_eq!(warnings.len(), 1);
        assert!(warnings[0].contains("the nearest is RANKWIRE_TRA"), "{warnings:?}");
    }
}
