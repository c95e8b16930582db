//! Hostfiles, in the forms of Open MPI, MPICH, PBS, LSF, Grid Engine and Slurm, and `--hosts`.

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::net::{IpAddr, Ipv6Addr};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rankwire_base::settings::MOST_RANKS;
use rankwire_core::launchers::hostlist;

use super::{Address, Entry};
use crate::output::notice;

const LONGEST_FILE: u64 = 16 << 20;
const MOST_ENTRIES: usize = 16 * MOST_RANKS;
const LONGEST_NAME: usize = 255;
/// From here on, the number in `host:N` is likelier a port than slots.
const PORT_LIKE: usize = 1000;
const FORMS: &str = "write `HOST`, `HOST:4` or `HOST slots=4`";

pub fn read_file(path: &Path) -> Result<Vec<Entry>> {
    let (mut bytes, name) = (Vec::new(), path.display());
    File::open(path)
        .and_then(|file| file.take(LONGEST_FILE + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read the hostfile {name}"))?;
    ensure!(
        bytes.len() as u64 <= LONGEST_FILE,
        "{name} is too large to be a hostfile, which has at most 16 MiB"
    );
    let text = encoding_rs::UTF_8.decode(&bytes).0.replace("\r\n", "\n");
    ensure!(
        !text.contains('\0'),
        "{name}:1: this is not text in a known encoding; save the file as UTF-8"
    );
    let mut reader = Reader::default();
    for (index, line) in text.split(['\n', '\r']).enumerate() {
        // Files that were joined keep their byte order marks.
        let line = line.trim_start_matches('\u{feff}').split('#').next().unwrap_or_default();
        let line = line.split("//").next().unwrap_or_default();
        reader.add_line(line).with_context(|| format!("{name}:{}", index + 1))?;
    }
    reader.finish().with_context(|| {
        format!("{name}:1: the hostfile names no host with a slot; {FORMS} on each line")
    })
}

pub fn read_list(list: &str) -> Result<Vec<Entry>> {
    let mut reader = Reader::default();
    for item in hostlist::split(list).flat_map(str::lines) {
        reader.add_line(item).context("--hosts")?;
    }
    reader.finish().context("--hosts names no host with a slot; write a list such as a:4,b:4")
}

#[derive(Default)]
struct Reader {
    entries: Vec<Entry>,
    excluded: HashSet<String>,
    /// How many names the patterns have stood for.
    count: usize,
    has_binding: bool,
}

impl Reader {
    fn finish(mut self) -> Option<Vec<Entry>> {
        if self.has_binding {
            notice("`binding=` in a hostfile has no effect; use --bind-to");
        }
        self.entries.retain_mut(|entry| {
            entry.slots = entry.slots.or(entry.most);
            let host = entry.address.destination.rsplit('@').next().unwrap_or_default();
            entry.slots != Some(0) && !self.excluded.contains(&host.to_ascii_lowercase())
        });
        Some(self.entries).filter(|entries| !entries.is_empty())
    }

    /// A line has hosts, and after each list of them what holds for that list.
    fn add_line(&mut self, line: &str) -> Result<()> {
        let line = line.split('=').map(str::trim).collect::<Vec<_>>().join("=");
        let line = line.split(',').map(str::trim).collect::<Vec<_>>().join(",");
        let words: Vec<_> = line.split_whitespace().collect();
        let words = match words[..] {
            // Grid Engine: the host, its slots, the queue and the cores.
            [_, slots, _, "UNDEFINED" | "<NULL>"] if is_number(slots) => &words[..2],
            [host, slots, queue] | [host, slots, queue, _]
                if is_number(slots) && is_queue_on(queue, host) =>
            {
                &words[..2]
            }
            [address, name, ..] | [name, address]
                if address.parse::<IpAddr>().is_ok()
                    && name.chars().all(is_of_name)
                    && name.starts_with(char::is_alphabetic) =>
            {
                bail!(
                    "`{}` beside an address may be its name or another host; keep one of them, or put a comma between them",
                    shown(name)
                )
            }
            [host, number] if is_number(number) && !host.contains([':', '=']) => {
                check_not_port(host, number)?;
                &words[..]
            }
            _ => &words[..],
        };
        let (mut list, mut is_in_list) = (None, false);
        for word in words {
            if word.to_ascii_lowercase().starts_with("binding=") {
                self.has_binding = true;
                continue;
            }
            for item in
                hostlist::split(word).flat_map(split_pbs_list).filter(|item| !item.is_empty())
            {
                let key = item.split_once('=').filter(|(key, _)| !key.contains(':'));
                if let Some((key, value)) = key.or(is_number(item).then_some(("slots", item))) {
                    let start = list
                        .with_context(|| format!("`{}` follows no host; {FORMS}", shown(item)))?;
                    self.entries[start..]
                        .iter_mut()
                        .try_for_each(|entry| set(entry, key, value))?;
                    is_in_list = false;
                } else {
                    if !std::mem::replace(&mut is_in_list, true) {
                        list = Some(self.entries.len());
                    }
                    self.add_hosts(item)?;
                }
            }
            is_in_list = false;
        }
        Ok(())
    }

    /// One pattern, perhaps with a user, and a count in one of its many notations.
    fn add_hosts(&mut self, item: &str) -> Result<()> {
        let (is_excluded, item) = item.strip_prefix('^').map_or((false, item), |rest| (true, rest));
        if let Some((count, host)) = item.split_once('*').filter(|(count, _)| is_number(count)) {
            // LSF's `4*a:4*b`.
            let mut hosts = host.split(':');
            self.add_counted(hosts.next().unwrap_or_default(), Some(slots(count)?), is_excluded)?;
            return hosts.try_for_each(|next| self.add_hosts(next));
        }
        let is_address = |text: &str| ipv6(text.rsplit('@').next().unwrap_or_default()).is_some();
        let (mut pattern, mut keys) = (item, Vec::new());
        while !is_address(pattern)
            && let Some((rest, last)) = pattern.rsplit_once(':')
        {
            ensure!(
                keys.len() < 8 && (!is_address(rest) || rest.ends_with(']')),
                "`{}` is not understood; {FORMS}",
                shown(item)
            );
            keys.push(
                last.split_once('=')
                    .map_or_else(|| check_not_port(rest, last).map(|()| ("slots", last)), Ok)?,
            );
            pattern = rest;
        }
        // Slurm's `a*4`, and PBS's `a/0*4` and `a/0-3`, in which the middle tells the cores.
        let (pattern, times) =
            pattern.split_once('*').map_or((pattern, None), |(it, times)| (it, Some(times)));
        let (pattern, cores) = match pattern.split_once('/') {
            Some((host, cores)) if host.parse::<IpAddr>().is_err() => {
                let refusal = || format!("`{}` is not a host name; {FORMS}", shown(item));
                (host, Some(count_cores(cores).with_context(refusal)?))
            }
            _ => (pattern, None),
        };
        let start = self.entries.len();
        self.add_counted(pattern, times.map(slots).transpose()?.or(cores), is_excluded)?;
        for (key, value) in keys {
            self.entries[start..].iter_mut().try_for_each(|entry| set(entry, key, value))?;
        }
        Ok(())
    }

    fn add_counted(
        &mut self,
        pattern: &str,
        slots: Option<usize>,
        is_excluded: bool,
    ) -> Result<()> {
        let (user, pattern) = match pattern.rsplit_once('@') {
            Some((user, rest)) => (format!("{}@", checked(user, "user", "@+")?), rest),
            None => (String::new(), pattern),
        };
        ensure!(
            !["slots", "max_slots", "cpus", "cores"]
                .iter()
                .any(|key| key.eq_ignore_ascii_case(pattern)),
            "`{pattern}` is a heading, or lacks its `=`; {FORMS}, and start other lines with #"
        );
        let names = match ipv6(pattern) {
            Some(address) => vec![address.to_owned()],
            None => {
                let names = hostlist::expand(pattern, MOST_RANKS).map_err(|reason| {
                    anyhow!("`{}` is not a list of hosts: {reason}", shown(pattern))
                })?;
                names.iter().try_for_each(|name| checked(name, "host", "").map(drop))?;
                names
            }
        };
        self.count += names.len();
        ensure!(self.count <= MOST_ENTRIES, "there are more than {MOST_ENTRIES} hosts");
        for name in names {
            if is_excluded {
                self.excluded.insert(name.to_ascii_lowercase());
            } else {
                let address =
                    Address { destination: format!("{user}{name}"), ..Address::default() };
                self.entries.push(Entry { address, slots, most: None });
            }
        }
        Ok(())
    }
}

/// As `all.q@a.example.org` is on `a`.
fn is_queue_on(queue: &str, host: &str) -> bool {
    queue.split_once('@').is_some_and(|(_, own)| own.split('.').next() == host.split('.').next())
}

/// Of one core, or of a range such as `0-3`.
fn count_cores(cores: &str) -> Option<usize> {
    let (first, last) = cores.split_once('-').unwrap_or((cores, cores));
    let beyond_first = last.parse::<usize>().ok()?.checked_sub(first.parse().ok()?)?;
    (beyond_first < MOST_RANKS).then(|| beyond_first + 1)
}

/// PBS joins hosts with `+`, which a user's name may hold too.
fn split_pbs_list(item: &str) -> impl Iterator<Item = &str> {
    item.splitn(if item.contains('@') { 1 } else { usize::MAX }, '+')
}

fn check_not_port(host: &str, number: &str) -> Result<()> {
    let is_like_port = number.parse().is_ok_and(|number: usize| number >= PORT_LIKE)
        || host.contains('@') && ["22", "222"].contains(&number);
    ensure!(
        !is_like_port,
        "is the {number} after `{host}` a port, or a number of slots? Write `{host} port={number}` or `{host} slots={number}`",
        host = shown(host),
    );
    Ok(())
}

fn set(entry: &mut Entry, key: &str, value: &str) -> Result<()> {
    let Entry { address, slots: count, most } = entry;
    let is_new = match key.to_ascii_lowercase().replace(['-', '_'], "").as_str() {
        "slots" | "count" | "cpu" | "cpus" | "ncpus" | "np" | "ppn" | "mpiprocs" => {
            count.replace(slots(value)?).is_none()
        }
        "maxslots" | "slotsmax" | "maxcount" | "countmax" | "maxcpu" | "cpumax" => {
            most.replace(slots(value)?).is_none()
        }
        "port" => {
            let port = value.parse().ok().filter(|&port| port != 0);
            let port =
                port.with_context(|| format!("`{}` is not a port from 1 to 65535", shown(value)))?;
            address.port.replace(port).is_none()
        }
        "user" | "username" => {
            let is_new = !address.destination.contains('@');
            address.destination =
                format!("{}@{}", checked(value, "user", "@+")?, address.destination);
            is_new
        }
        "ifhn" => address.interface.replace(checked(value, "interface", ":")?.into()).is_none(),
        _ => bail!(
            "`{}={}` is not understood; the keys are slots, max_slots, port, user and ifhn",
            shown(key),
            shown(value)
        ),
    };
    ensure!(is_new, "`{key}` is given twice");
    ensure!(most.is_none() || *count <= *most, "`slots` is more than `max_slots`");
    Ok(())
}

/// The address without brackets, if `text` is one. It may name an interface after `%`.
fn ipv6(text: &str) -> Option<&str> {
    let bare = text.strip_prefix('[').map_or(Some(text), |inner| inner.strip_suffix(']'))?;
    let (address, zone) = bare.split_once('%').unwrap_or((bare, "none"));
    (address.parse::<Ipv6Addr>().is_ok() && checked(zone, "interface", "").is_ok()).then_some(bare)
}

fn is_of_name(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || "._-".contains(letter)
}

/// Names go on ssh's command line, and from there perhaps into a `ProxyCommand`.
fn checked<'a>(name: &'a str, kind: &str, also_allowed: &str) -> Result<&'a str> {
    ensure!(
        !name.starts_with('-'),
        "the {kind} name `{}` begins with `-`, so ssh would take it for an option; give options with --ssh",
        shown(name)
    );
    ensure!(
        name.len() <= LONGEST_NAME,
        "`{}` is too long: a name has at most {LONGEST_NAME} bytes",
        shown(name)
    );
    let is_allowed = |letter: char| is_of_name(letter) || also_allowed.contains(letter);
    ensure!(
        !name.is_empty() && name.chars().all(is_allowed),
        "`{}` is not a {kind} name; {FORMS}",
        shown(name)
    );
    Ok(name)
}

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

fn slots(text: &str) -> Result<usize> {
    let count = text.parse().ok().filter(|&count| count <= MOST_RANKS);
    count.with_context(|| {
        format!("`{}` is not a number of slots from 0 to {MOST_RANKS}", shown(text))
    })
}

/// Short, and with invisible characters spelled out.
fn shown(text: &str) -> String {
    text.chars().take(80).flat_map(char::escape_debug).collect()
}
