//! Who descends from whom.

use std::collections::HashMap;

use super::Pid;

/// For each of `ancestors`, its descendants and then itself, given each process with its parent.
pub fn families(
    processes: impl Iterator<Item = (Pid, Pid)>,
    ancestors: impl Iterator<Item = Pid>,
) -> HashMap<Pid, Vec<Pid>> {
    let mut by_parent = HashMap::<Pid, Vec<Pid>>::new();
    processes.for_each(|(process, parent)| by_parent.entry(parent).or_default().push(process));
    let family = |ancestor| {
        let (mut unvisited, mut found) =
            (by_parent.remove(&ancestor).unwrap_or_default(), Vec::new());
        while let Some(process) = unvisited.pop() {
            unvisited.extend(by_parent.remove(&process).unwrap_or_default());
            found.push(process);
        }
        found.push(ancestor);
        (ancestor, found)
    };
    ancestors.map(family).collect()
}
