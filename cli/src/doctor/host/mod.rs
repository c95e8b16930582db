//! What can be learnt of one host without another.

mod interfaces;
mod limits;
mod listening;
mod settings;

use rankwire_base::os;
use rankwire_base::settings::Settings;
use rankwire_transport_api::finding::Finding;
use serde::{Deserialize, Serialize};

pub use self::interfaces::Interface;
#[cfg(test)]
pub use self::interfaces::{Address, State};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Occasion {
    Alone,
    /// Joining has proved the secret and the ranks' places, and the job holds ports itself.
    InJob,
}

/// The field names are those of the JSON.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Host {
    pub name: String,
    pub settings_are_valid: bool,
    pub interfaces: Vec<Interface>,
    pub sections: Vec<Section>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Section {
    pub title: String,
    pub findings: Vec<Finding>,
}

impl Host {
    pub fn problems(&self) -> impl Iterator<Item = &Finding> {
        let findings = self.sections.iter().flat_map(|section| &section.findings);
        findings.filter(|finding| finding.remedy.is_some())
    }
}

pub fn examine(occasion: Occasion) -> Host {
    let (settings, mut mistakes) = settings::read(occasion);
    let listed = interfaces::list(&settings);
    let network = interfaces::findings(&listed);
    let interfaces = listed.unwrap_or_default();
    let transports = rankwire::internals::inspect_transports(&settings);
    let built_in: Vec<_> = transports.iter().map(|(name, _)| *name).collect();
    mistakes.extend(settings::unsatisfied(&settings, &interfaces, &built_in));
    let settings_are_valid = mistakes.is_empty();

    let section = |title: &str, findings| Section { title: title.into(), findings };
    let mut sections = vec![
        section("interfaces", network),
        section("limits", limits::findings()),
        section("settings", settings::findings(&settings, mistakes, occasion)),
    ];
    for (name, mut findings) in transports {
        if name == "tcp" {
            findings.extend(listening::findings(&settings, occasion));
        }
        // Joining needs TCP whatever carries the data.
        if name != "tcp" && !is_allowed(&settings, name) {
            findings = vec![Finding::fact("unused", "RANKWIRE_TRANSPORTS leaves it out")];
        }
        sections.push(section(name, findings));
    }
    Host { name: os::host_name(), settings_are_valid, interfaces, sections }
}

fn is_allowed(settings: &Settings, transport: &str) -> bool {
    settings.transports.as_ref().is_none_or(|names| names.contains(&transport))
}

/// In the largest unit that leaves a whole number.
fn amount(bytes: u64) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    match units.into_iter().find(|(shift, _)| bytes > 0 && bytes.trailing_zeros() >= *shift) {
        Some((shift, unit)) => format!("{} {unit}", bytes >> shift),
        None => format!("{bytes} B"),
    }
}
