//! The processes of a host's ranks: which get a signal, and which are left.

use std::collections::{HashMap, HashSet};

use rankwire_base::os::processes::Process;

use crate::os::{self, Pid, process_tree};

const MOST_NAMED: usize = 4;
const LONGEST_COMMAND: usize = 80;

/// Gives each `running` rank the `signal`. `joined` are the processes that have called `init`.
///
/// A rank may be a script round the program, with helpers beside it, and most signals kill whoever
/// does not expect them. So it goes to the first of these that exist: the processes that have joined
/// and expect it, the innermost that expect it, those that have joined, and the rank's own process.
pub fn forward(signal: i32, running: &HashMap<Pid, usize>, joined: &HashSet<Pid>) {
    for (rank, family) in process_tree::families(running.keys().copied()) {
        let expecting: Vec<_> = family
            .iter()
            .flat_map(|&id| Process::with_id(id))
            .filter(|process| process.expects(signal))
            .collect();
        // A shell catches signals to run its `EXIT` trap, or to pass them on. A fork is no wrapper.
        let wrappers: HashSet<_> = expecting
            .iter()
            .flat_map(|inner| {
                let program = inner.program();
                Process::lineage(inner.id)
                    .filter(move |outer| outer.program() != program)
                    .map(|outer| outer.id)
            })
            .collect();
        let expecting = || expecting.iter().map(|process| process.id);
        let choices = [
            expecting().filter(|id| joined.contains(id)).collect(),
            expecting().filter(|id| !wrappers.contains(id)).collect(),
            family.into_iter().filter(|id| joined.contains(id)).collect(),
            vec![rank],
        ];
        let chosen = choices.into_iter().find(|choice| !choice.is_empty()).unwrap_or_default();
        chosen.into_iter().for_each(|process| os::signals::send(process, signal));
    }
}

/// For example ``rank 1 (process 71) and `xz state` (process 80)``. `None` if nothing is left.
pub fn describe_remaining(running: &HashMap<Pid, usize>) -> Option<String> {
    let mut ids = Vec::from_iter(process_tree::descendant_ids());
    ids.sort_by_key(|id| (!running.contains_key(id), *id));
    let describe = |id: &Pid| {
        let process = Process::with_id(*id).filter(|process| !process.is_zombie)?;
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
