//! The processes of a host's ranks: which get a signal, and which are left.

use std::collections::{HashMap, HashSet};

use rankwire_core::os::processes::Process;
use rustix::process::Pid;

use crate::os::{self, process_tree};

const MOST_NAMED: usize = 4;
const LONGEST_COMMAND: usize = 80;

/// Gives each `running` rank the `signal`. `joined` are the processes that have called `init`.
///
/// A rank may be a script round the program, with helpers beside it, and most signals kill whoever
/// does not expect them. So it goes to those that have joined or have a handler, and only for want
/// of any to the rank's own process.
pub fn forward(signal: i32, running: &HashMap<Pid, usize>, joined: &HashSet<Pid>) {
    let catches =
        |process: Pid| Process::with_id(process.as_raw_pid()).is_some_and(|it| it.catches(signal));
    for (rank, mut family) in process_tree::families(running.keys().copied()) {
        family.retain(|&process| joined.contains(&process) || catches(process));
        if family.is_empty() {
            family.push(rank);
        }
        family.into_iter().for_each(|process| os::signals::send(process, signal));
    }
}

/// For example ``rank 1 (process 71) and `xz state` (process 80)``. `None` if nothing is left.
pub fn describe_remaining(running: &HashMap<Pid, usize>) -> Option<String> {
    let mut ids = Vec::from_iter(process_tree::descendant_ids());
    ids.sort_by_key(|id| (!running.contains_key(id), id.as_raw_pid()));
    let describe = |id: &Pid| {
        let process = Process::with_id(id.as_raw_pid()).filter(|process| !process.is_zombie())?;
        Some(match running.get(id) {
            Some(rank) => format!("rank {rank} (process {})", process.id),
            None => format!(
                "`{:.LONGEST_COMMAND$}` (process {})",
                process.command_line().replace('\n', " "),
                process.id
            ),
        })
    };
    let names: Vec<_> = ids.iter().filter_map(describe).collect();
    match names.len() {
        0 => None,
        1..=MOST_NAMED => Some(names.join(", ")),
        count => {
            Some(format!("{} and {} more", names[..MOST_NAMED].join(", "), count - MOST_NAMED))
        }
    }
}
