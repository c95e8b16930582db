//! The settings in force, the bad ones, and the secret.

use std::path::Path;
use std::{env, fs, io};

use rankwire_base::os;
use rankwire_base::settings::{self, Encryption, Settings, Variables};
use rankwire_core::bootstrap;
use rankwire_transport_api::finding::Finding;

use super::{Interface, Occasion, amount, is_allowed};

const PREFIX: &str = "RANKWIRE_";
/// These two are valid only together.
const PLACE: [&str; 2] = ["RANK", "SIZE"];

/// The settings without the bad variables, and a problem for each of those.
pub fn read(occasion: Occasion) -> (Settings, Vec<Finding>) {
    let names = env::vars_os()
        .filter_map(|(name, _)| Some(name.to_str()?.strip_prefix(PREFIX)?.to_owned()));
    let mut names: Vec<_> = names.collect();
    names.sort();
    // The library stops at the first bad variable, so each is tried alone.
    let with_only = |kept: &[&str]| {
        let mut variables = Variables::from_environment();
        let others = names.iter().filter(|name| !kept.contains(&name.as_str()));
        others.for_each(|name| variables.set(name, ""));
        Settings::new(&variables)
    };
    let singles = names.iter().map(String::as_str).filter(|name| !PLACE.contains(name));
    let place = (occasion == Occasion::Alone).then(|| PLACE.to_vec());
    let misspelt = |text| Finding::problem("misspelt", text, "No rank starts like this");
    let mut mistakes: Vec<_> = Variables::from_environment().near_misses().map(misspelt).collect();
    let mut good = Vec::new();
    for group in singles.map(|name| vec![name]).chain(place) {
        match with_only(&group) {
            Ok(_) => good.extend(group),
            Err(error) => mistakes.push(Finding::problem(
                format!("{PREFIX}{}", group[0]),
                error.to_string(),
                "Correct it or unset it: no rank starts like this",
            )),
        }
    }
    (with_only(&good).expect("each of them is valid, and none depends on another"), mistakes)
}

/// Settings that are well formed, but ask for what this host or build lacks.
pub fn unsatisfied(
    settings: &Settings,
    interfaces: &[Interface],
    built_in: &[&str],
) -> Vec<Finding> {
    let mut mistakes = Vec::new();
    let mut addresses = interfaces.iter().flat_map(|interface| &interface.addresses);
    if !settings.interfaces.is_empty() && !addresses.any(|address| address.allowed) {
        mistakes.push(Finding::problem(
            "RANKWIRE_INTERFACES",
            format!("{} matches no address of this host", wanted_interfaces(settings)),
            "Name one of this host's interfaces, or its subnet",
        ));
    }
    if !built_in.iter().any(|name| *name != "gpu" && is_allowed(settings, name)) {
        mistakes.push(Finding::problem(
            "RANKWIRE_TRANSPORTS",
            "it allows no transport that can link two ranks in this build",
            format!("This build has {}", built_in.join(",")),
        ));
    }
    mistakes
}

fn wanted_interfaces(settings: &Settings) -> String {
    let entries = settings.interfaces.iter().map(|entry| match entry {
        settings::Interface::Named(name) => name.clone(),
        settings::Interface::Subnet(subnet) => subnet.to_string(),
    });
    entries.collect::<Vec<_>>().join(",")
}

pub fn findings(settings: &Settings, mistakes: Vec<Finding>, occasion: Occasion) -> Vec<Finding> {
    let switch = |is_on| if is_on { "on" } else { "off" }.to_owned();
    let ports = settings.ports.as_ref().map(|ports| format!("{}-{}", ports.start(), ports.end()));
    let interfaces = Some(wanted_interfaces(settings)).filter(|list| !list.is_empty());
    let values = [
        (
            "TRANSPORTS",
            settings.transports.as_ref().map_or("every one".into(), |names| names.join(",")),
        ),
        ("INTERFACES", interfaces.unwrap_or("any".into())),
        ("PORTS", ports.unwrap_or("any".into())),
        (
            "ENCRYPT",
            match settings.encrypt {
                Encryption::Off => "off".into(),
                Encryption::Sockets => "sockets between hosts, and not RDMA".into(),
                Encryption::Everything => "on".into(),
            },
        ),
        ("VERIFY", switch(settings.verify)),
        ("JOIN_TIMEOUT", format!("{:?}", settings.join_timeout)),
        ("PEER_TIMEOUT", format!("{:?}", settings.peer_timeout)),
        ("STALL_WARNING", format!("{:?}", settings.stall_warning)),
        ("BUFFER", amount(settings.buffer as u64)),
    ];
    let as_typed = |name| env::var(format!("{PREFIX}{name}")).ok().filter(|text| !text.is_empty());
    let if_set = [
        ("ROOT", settings.root.as_ref().map(ToString::to_string)),
        ("JOB", Some(settings.job.clone()).filter(|job| !job.is_empty())),
        ("RDMA_DEVICES", as_typed("RDMA_DEVICES")),
        ("RDMA_GID_INDEX", settings.rdma_gid_index.map(|index| index.to_string())),
        ("RDMA_PKEY", settings.rdma_pkey.map(|key| format!("{key:#06x}"))),
        (
            "RDMA_SERVICE_LEVEL",
            Some(settings.rdma_service_level.to_string()).filter(|level| level != "0"),
        ),
        ("RDMA_TRAFFIC_CLASS", settings.rdma_traffic_class.map(|class| class.to_string())),
        ("OFI_PROVIDER", settings.ofi_provider.clone()),
        ("ALGORITHM", as_typed("ALGORITHM")),
        ("LOG", settings.log.as_ref().map(ToString::to_string)),
        ("STATS", settings.stats.then(|| switch(true))),
        ("TRACE", settings.trace.clone()),
    ];
    let if_set = if_set.into_iter().filter_map(|(name, value)| Some((name, value?)));
    let in_force = values.into_iter().chain(if_set).map(|(name, value)| {
        let name = format!("{PREFIX}{name}");
        let is_set = env::var_os(&name).is_some_and(|text| !text.is_empty());
        Finding::fact(
            name,
            if is_set {
                rankwire_base::text::printable_line(&value)
            } else {
                format!("{value} (default)")
            },
        )
    });
    let is_good = |fact: &Finding| mistakes.iter().all(|bad| bad.subject != fact.subject);
    let mut findings: Vec<_> = in_force.filter(is_good).collect();
    findings.extend(mistakes);
    let unknown = Variables::from_environment().unknown_names().into_iter();
    findings.extend(unknown.map(|text| Finding::problem("unknown", text, "Rename it or unset it")));
    findings.extend((occasion == Occasion::Alone).then(|| secret(settings)));
    findings
}

/// Neither shows the secret nor makes one.
fn secret(settings: &Settings) -> Finding {
    if settings.secret.is_some() {
        return Finding::fact("secret", "from RANKWIRE_SECRET");
    }
    match bootstrap::secret_file() {
        Some(path) => secret_file(&path),
        None => Finding::problem("secret", "no home folder to keep one in", "Set RANKWIRE_SECRET"),
    }
}

fn secret_file(path: &Path) -> Finding {
    let say = |what: &str| format!("{} {what}", path.display());
    let (what, remedy) = match fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            return Finding::fact("secret", say("will be made by the first job that needs it"));
        }
        Err(error) => (format!("cannot be read: {error}"), "Mend that, or set RANKWIRE_SECRET"),
        Ok(_) if os::is_private(path).is_ok_and(|is_so| !is_so) => {
            ("is open to other users, so ranks refuse it".into(), os::MAKE_PRIVATE)
        }
        Ok(text) if text.trim().is_empty() => ("is empty".into(), "Delete it, and a job makes one"),
        Ok(_) => return Finding::fact("secret", say("is private; every host needs the same")),
    };
    Finding::problem("secret", say(&what), remedy)
}
