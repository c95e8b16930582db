//! Hostfiles, in the forms of Open MPI and of Hydra, and the list of `--hosts`.

use std::fs::File;
use std::io::Read;
use std::net::Ipv6Addr;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rankwire_core::scheduler::hostlist;
use rankwire_core::settings::MOST_RANKS;

use super::Entry;

const LONGEST_FILE: u64 = 16 << 20;
const MOST_ENTRIES: usize = 16 * MOST_RANKS;
const FORMS: &str = "write `HOST`, `HOST:4` or `HOST slots=4`";

pub fn read_file(path: &Path) -> Result<Vec<Entry>> {
    let (mut bytes, name) = (Vec::new(), path.display());
    File::open(path)
        .and_then(|file| file.take(LONGEST_FILE + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read the hostfile {name}"))?;
    ensure!(bytes.len() as u64 <= LONGEST_FILE, "{name} is too large to be a hostfile");
    ensure!(!bytes.contains(&0), "{name}:1: this is not UTF-8 text; save the file as UTF-8");
    // A comment may be in any encoding.
    let text = String::from_utf8_lossy(&bytes).replace("\r\n", "\n");
    let mut entries = Vec::new();
    for (index, line) in text.split(['\n', '\r']).enumerate() {
        let line = line.trim_start_matches('\u{feff}').split('#').next().unwrap_or_default();
        add_line(line, &mut entries).with_context(|| format!("{name}:{}", index + 1))?;
    }
    ensure!(!entries.is_empty(), "{name}:1: the hostfile names no host; {FORMS} on each line");
    Ok(entries)
}

pub fn read_list(list: &str) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for item in hostlist::split(list) {
        add_line(item, &mut entries).context("--hosts")?;
    }
    ensure!(!entries.is_empty(), "--hosts names no host; write a list such as a:4,b:4");
    Ok(entries)
}

fn add_line(line: &str, entries: &mut Vec<Entry>) -> Result<()> {
    let line = line.split('=').map(str::trim).collect::<Vec<_>>().join("=");
    let mut words = line.split_whitespace();
    let Some(first) = words.next() else { return Ok(()) };
    let (user, rest) = match first.rsplit_once('@') {
        Some((user, rest)) => (format!("{}@", checked(user, "user", "@+")?), rest),
        None => (String::new(), first),
    };
    let (names, mut slots) = names_and_count(rest)?;
    let mut most = None;
    for word in words {
        let (known, value) = match word.split_once('=') {
            Some(("slots", value)) => (&mut slots, value),
            Some(("max_slots" | "max-slots", value)) => (&mut most, value),
            _ => bail!("`{}` is not understood; {FORMS}", shown(word)),
        };
        ensure!(known.replace(count(value)?).is_none(), "the number of slots is given twice");
    }
    ensure!(most.is_none() || slots <= most, "`slots` is more than `max_slots`");
    ensure!(
        entries.len() + names.len() <= MOST_ENTRIES,
        "there are more than {MOST_ENTRIES} hosts"
    );
    let entry = |name| Entry { destination: format!("{user}{name}"), slots: slots.or(most) };
    entries.extend(names.into_iter().map(entry));
    Ok(())
}

fn names_and_count(text: &str) -> Result<(Vec<String>, Option<usize>)> {
    if let Some(address) = ipv6(text) {
        return Ok((vec![address.to_owned()], None));
    }
    let (pattern, slots) = match text.rsplit_once(':') {
        Some((pattern, slots)) => (pattern, Some(count(slots)?)),
        None => (text, None),
    };
    if let Some(address) = ipv6(pattern).filter(|_| pattern.starts_with('[')) {
        return Ok((vec![address.to_owned()], slots));
    }
    let names = hostlist::expand(pattern, MOST_RANKS)
        .map_err(|reason| anyhow!("`{}` is not a list of hosts: {reason}", shown(pattern)))?;
    for name in &names {
        checked(name, "host", "")?;
    }
    Ok((names, slots))
}

/// The address without brackets, if `text` is one. It may name an interface after `%`.
fn ipv6(text: &str) -> Option<&str> {
    let bare = text.strip_prefix('[').map_or(Some(text), |inner| inner.strip_suffix(']'))?;
    let (address, zone) = bare.split_once('%').unwrap_or((bare, "none"));
    (address.parse::<Ipv6Addr>().is_ok() && checked(zone, "interface", "").is_ok()).then_some(bare)
}

/// Names go on ssh's command line, and from there perhaps into a `ProxyCommand`.
fn checked<'a>(name: &'a str, kind: &str, also_allowed: &str) -> Result<&'a str> {
    ensure!(
        !name.starts_with('-'),
        "the {kind} name `{}` begins with `-`, so ssh would take it for an option; give options with --ssh",
        shown(name)
    );
    let is_allowed = |letter: char| {
        letter.is_ascii_alphanumeric() || "._-".contains(letter) || also_allowed.contains(letter)
    };
    ensure!(
        !name.is_empty() && name.chars().all(is_allowed),
        "`{}` is not a {kind} name; {FORMS}",
        shown(name)
    );
    Ok(name)
}

fn count(text: &str) -> Result<usize> {
    let count = text.parse().ok().filter(|count| (1..=MOST_RANKS).contains(count));
    count.with_context(|| {
        format!("`{}` is not a number of slots from 1 to {MOST_RANKS}", shown(text))
    })
}

/// Short, and with invisible characters spelled out.
fn shown(text: &str) -> String {
    text.chars().take(80).flat_map(char::escape_debug).collect()
}
