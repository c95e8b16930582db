//! Choosing a provider, and finding its NICs.

use std::{
    net::{IpAddr, Ipv6Addr},
    sync::Arc,
};

use rankwire_transport_api::{fabrics::Fabric, finding::Finding, settings::Settings};

use super::{
    info::{self, Info},
    stream::HEADER,
    sys,
};
use crate::{
    locality,
    ports::{Gid, Port, Protocol},
    survey::{LEFT_OUT, Survey, Usable},
};

pub fn survey(settings: &Settings, with_devices: bool) -> Survey {
    let mut survey = Survey::default();
    let (providers, wish) = match (&settings.ofi_provider, Fabric::of_this_host()) {
        (Some(named), _) => (vec![named.as_str()], format!("RANKWIRE_OFI_PROVIDER is {named}")),
        (None, Some(fabric)) => {
            (fabric.providers.to_vec(), format!("this host is on {}", fabric.name))
        }
        (None, None) => {
            let detail = "this host has no EFA, Omni-Path or Slingshot device, and RANKWIRE_OFI_PROVIDER names no other provider";
            return Survey {
                others: vec![Finding::fact("devices", detail)],
                is_bare: true,
                ..survey
            };
        }
    };
    match find(&providers, with_devices) {
        Ok((version, infos)) => add_ports(&mut survey, infos, &version, settings),
        Err((reason, remedy)) => {
            survey.others.push(Finding::problem("devices", format!("{wish}, but {reason}"), remedy))
        }
    }
    survey
}

/// The library's version and one entry for each NIC, or else a reason and its remedy.
fn find(providers: &[&str], with_devices: bool) -> Result<(String, Vec<Info>), (String, String)> {
    let install = "Install libfabric 1.17 or later, or put its folder in LD_LIBRARY_PATH";
    let library = sys::library().map_err(|reason| (reason.clone(), install.to_owned()))?;
    let version = sys::version_text(library.version);
    let wishes =
        providers.iter().flat_map(|&provider| [(provider, with_devices), (provider, false)]);
    let mut answers = wishes
        .filter_map(|(provider, with_devices)| info::ask(library, provider, with_devices).ok());
    let mut infos = answers.next().unwrap_or_default();
    // That fabric has RMA only on some instances, and is the same NICs again.
    infos.retain(|info| info.fabric != "efa-direct");
    let Some(best) = infos.first().map(|info| info.provider.clone()) else {
        let reason =
            format!("libfabric {version} finds no NIC for {} that has RMA", providers.join(" or "));
        let remedy = format!(
            "See what `FI_LOG_LEVEL=warn fi_info -p '{}'` says. A container needs the device, and the cluster's own libfabric",
            providers[0]
        );
        return Err((reason, remedy));
    };
    infos.retain(|info| info.provider == best);
    // A NIC is listed for each of its addresses.
    infos.sort_by_key(|info| match info.ip {
        Some(IpAddr::V6(ip)) => 1 + u8::from(ip.is_unicast_link_local()),
        _ => 0,
    });
    let mut seen = std::collections::HashSet::new();
    infos.retain(|info| seen.insert(info.domain.clone()));
    Ok((version, infos))
}

fn add_ports(survey: &mut Survey, infos: Vec<Info>, version: &str, settings: &Settings) {
    // EFA calls the domain of `rdmap16s27` `rdmap16s27-rdm`.
    let is_called = |info: &Info, name: &str| {
        info.domain == name || info.domain.strip_suffix("-rdm") == Some(name)
    };
    let (wanted, interfaces) =
        (&settings.rdma_devices, if_addrs::get_if_addrs().unwrap_or_default());
    for missing in wanted.iter().filter(|it| !infos.iter().any(|info| is_called(info, &it.name))) {
        let known = Vec::from_iter(infos.iter().map(|info| info.domain.as_str()));
        let detail =
            format!("RANKWIRE_RDMA_DEVICES names it, but {} has no such NIC", infos[0].provider);
        survey.others.push(Finding::problem(
            &missing.name,
            detail,
            format!("Choose among {}", known.join(",")),
        ));
    }
    let is_loopback = |info: &Info| info.ip.is_some_and(|ip| ip.is_loopback());
    let has_network = !infos.iter().all(is_loopback);
    for info in infos {
        let name = format!("{} ({})", info.domain, info.provider);
        let remedy = "Check its cable and its driver, or name other NICs in RANKWIRE_RDMA_DEVICES";
        if wanted.is_empty() && has_network && is_loopback(&info) {
            continue;
        } else if !wanted.is_empty() && !wanted.iter().any(|it| is_called(&info, &it.name)) {
            survey.others.push(Finding::fact(name, LEFT_OUT));
        } else if info.is_down {
            survey.others.push(Finding::problem(name, "it is down", remedy));
        } else if info.limits.message < 2 * HEADER {
            survey.others.push(Finding::problem(
                name,
                format!("its largest message has only {} bytes", info.limits.message),
                remedy,
            ));
        } else {
            let gid = match info.ip {
                Some(IpAddr::V4(ip)) => {
                    Gid::new(0, ip.to_ipv6_mapped(), Protocol::RoceV2, &interfaces)
                }
                Some(IpAddr::V6(ip)) => Gid::new(0, ip, Protocol::RoceV2, &interfaces),
                None => Gid::new(0, Ipv6Addr::UNSPECIFIED, Protocol::Opaque, &[]),
            };
            let pci = info.pci_address.as_deref().and_then(locality::pci_folder);
            let details = [
                Some(format!("active, through libfabric {version}")),
                info.ip.map(|ip| format!("at {ip}")),
                info.megabits.map(|rate| format!("{} Gb/s", rate as f32 / 1000.0)),
                info.reaches_devices.then(|| "reaches GPU memory".to_owned()),
            ];
            let port = Port {
                name,
                provider: info.provider.clone(),
                gids: vec![gid],
                megabits: info.megabits.unwrap_or(10_000),
                is_near: locality::is_near_the_cores(pci.as_deref()),
                pci,
                ..Port::default()
            };
            survey.pins |= info.mr_mode & sys::MR_ALLOCATED != 0;
            survey.usable.push(Usable {
                device: Arc::new(info),
                port,
                detail: Vec::from_iter(details.into_iter().flatten()).join(", "),
            });
        }
    }
}
