//! Whether ranks can listen here, which joining needs whatever carries the data.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener};
use std::ops::RangeInclusive;

use rankwire_base::os;
use rankwire_base::settings::Settings;
use rankwire_transport_api::finding::Finding;

use super::Occasion;

pub fn findings(settings: &Settings, occasion: Occasion) -> Vec<Finding> {
    let families = [("IPv4", Ipv4Addr::LOCALHOST.into()), ("IPv6", Ipv6Addr::LOCALHOST.into())];
    let trials: [(_, io::Result<IpAddr>); 2] =
        families.map(|(name, ip)| (name, TcpListener::bind((ip, 0)).map(|_| ip)));
    let working = trials.iter().find_map(|(_, trial)| trial.as_ref().ok().copied());
    let finding = |(name, trial): &(&str, io::Result<_>)| match trial {
        Ok(_) => Finding::fact(*name, "can listen"),
        Err(error) if working.is_some() => Finding::fact(*name, format!("cannot listen: {error}")),
        Err(error) => Finding::problem(
            *name,
            format!("cannot listen: {error}"),
            "Bring the loopback interface up, and allow TCP sockets",
        ),
    };
    let mut findings: Vec<_> = trials.iter().map(finding).collect();
    if let (Some(range), Some(ip), Occasion::Alone) = (&settings.ports, working, occasion) {
        findings.push(room(ip, range));
    }
    if os::System::OWN == os::System::Windows {
        findings.push(Finding::fact(
            "firewall",
            format!(
                "a job on this host alone needs no rule, and one across hosts does. {}",
                os::WINDOWS_FIREWALL_RULE
            ),
        ));
    }
    findings
}

/// Each rank needs a port, and a host usually gets up to a rank for each core.
fn room(ip: IpAddr, range: &RangeInclusive<u16>) -> Finding {
    let free = range.clone().filter(|&port| TcpListener::bind((ip, port)).is_ok()).count();
    let (cores, all) = (os::cores().allowed.len(), range.len());
    let detail = format!("{free} of the {all} in RANKWIRE_PORTS are free");
    if free >= cores {
        return Finding::fact("ports", detail);
    }
    Finding::problem(
        "ports",
        format!("{detail}, and a rank on each core would need {cores}"),
        "Widen RANKWIRE_PORTS, or move it to ports that are free and above 1023",
    )
}
