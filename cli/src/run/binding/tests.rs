//! Binding, on the `/sys` of machines that are described here, and of recorded ones.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use super::*;

fn read(root: &Path, cpus: impl Iterator<Item = usize>) -> Topology {
    Topology::of(crate::os::read_cpus(root, cpus))
}

/// Two sockets of two nodes, each with two L3 caches of four cores, numbered as Linux numbers AMD's.
fn large(allowed: impl Iterator<Item = usize>) -> Topology {
    let root = tempfile::tempdir().unwrap();
    for cpu in 0..64 {
        let (folder, core) =
            (root.path().join(format!("sys/devices/system/cpu/cpu{cpu}")), cpu % 32);
        let write = |file: &str, text: String| {
            fs::create_dir_all(folder.join(file).parent().unwrap()).unwrap();
            fs::write(folder.join(file), text + "\n").unwrap();
        };
        let siblings = |cores: usize| {
            let first = core / cores * cores;
            describe(&Vec::from_iter((first..first + cores).chain(first + 32..first + 32 + cores)))
                [6..]
                .to_owned()
        };
        write("topology/thread_siblings_list", siblings(1));
        write("topology/core_siblings_list", siblings(16));
        write(&format!("node{}/distance", core / 8), String::new());
        let caches = [(1, "Data", 1), (1, "Instruction", 2), (2, "Unified", 1), (3, "Unified", 4)];
        for (index, (level, kind, cores)) in caches.into_iter().enumerate() {
            write(&format!("cache/index{index}/level"), level.to_string());
            write(&format!("cache/index{index}/type"), kind.into());
            let mask = ((1u32 << cores) - 1) << (core / cores * cores);
            write(&format!("cache/index{index}/shared_cpu_map"), format!("{mask:08x},{mask:08x}"));
        }
    }
    read(root.path(), allowed)
}

fn to(level: Level) -> Binding {
    Binding { bind: Bind::To(level), ..Binding::default() }
}

fn each(cores: usize) -> Binding {
    Binding { cores_per_rank: Some(cores), ..Binding::default() }
}

/// The ranks' lists, with `|` between them, or the error.
fn shown(binding: Binding, host: &Topology, ranks: usize) -> String {
    let list = |cpus: &Vec<usize>| describe(cpus).replace("cores ", "");
    let join = |ranks: Vec<_>| Vec::from_iter(ranks.iter().map(list)).join("|");
    binding.assign(host, ranks).map_or_else(|error| error.to_string(), join)
}

#[test]
fn each_way_to_bind_gives_the_cores_that_it_names() {
    let (host, share, sockets) = (large(0..64), Binding::default(), Some(Level::Socket));
    for (binding, ranks, expected) in [
        (share, 2, "0-15,32-47|16-31,48-63"),
        (share, 3, "0-9,32-41|10-19,42-51|21-30,53-62"),
        (to(Level::Hwthread), 3, "0|32|1"),
        (to(Level::Core), 2, "0,32|1,33"),
        (to(Level::L1cache), 1, "0,32"),
        (to(Level::Cache), 2, "0-3,32-35|16-19,48-51"),
        (to(Level::Numa), 3, "0-7,32-39|8-15,40-47|16-23,48-55"),
        (to(Level::Socket), 3, "0-15,32-47|0-15,32-47|16-31,48-63"),
        (each(3), 2, "0-2,32-34|4-6,36-38"),
        (each(6), 2, "0-5,32-37|8-13,40-45"),
        (each(10), 3, "0-9,32-41|10-19,42-51|20-29,52-61"),
        (Binding { map: sockets, ..to(Level::Core) }, 3, "0,32|16,48|1,33"),
        (Binding { map: sockets, ..to(Level::Numa) }, 3, "0-7,32-39|16-23,48-55|8-15,40-47"),
        (Binding { map: Some(Level::Core), ..to(Level::Socket) }, 2, "0-15,32-47|0-15,32-47"),
        (Binding { map: sockets, ..share }, 3, "0-7,32-39|16-31,48-63|8-15,40-47"),
        (
            Binding { map: sockets, per_object: Some((2, 2)), ..each(2) },
            3,
            "0-1,32-33|2-3,34-35|16-17,48-49",
        ),
        (Binding { bind: Bind::None, ..share }, 2, "not bound|not bound"),
    ] {
        assert_eq!(shown(binding, &host, ranks), expected, "{binding:?}");
    }
}

#[test]
fn ranks_keep_within_the_cpuset() {
    let host = large([3, 14, 15, 16, 46].into_iter());
    assert_eq!(shown(to(Level::Socket), &host, 2), "3,14-15,46|16");
    assert_eq!(shown(to(Level::Socket), &host, 4), "3,14-15,46|3,14-15,46|3,14-15,46|16");
    assert_eq!(shown(each(2), &host, 1), "14-15,46");
    assert_eq!(shown(Binding::default(), &host, 5), "3|14|46|15|16");
    assert_eq!(shown(Binding::default(), &host, 6), ["not bound"; 6].join("|"));
    assert_eq!(shown(Binding::default(), &large(0..2), 4), "0|0|1|1");
}

#[test]
fn what_a_host_lacks_is_an_error() {
    let (host, hidden) = (large(0..4), read(Path::new("/nowhere"), 0..2));
    assert!(shown(each(2), &host, 3).contains("3 ranks need 6 cores, and this host has 4"));
    assert!(shown(each(5), &host, 1).contains("ask for fewer"));
    assert_eq!(shown(Binding { may_overload: true, ..each(2) }, &host, 3), "0-1|2-3|0-1");
    let two_sockets = Binding { map: Some(Level::Socket), per_object: Some((1, 2)), ..each(1) };
    assert!(shown(two_sockets, &host, 2).contains("this host has 1"));
    assert!(shown(to(Level::L3cache), &hidden, 1).contains("no l3cache"));
    assert_eq!(shown(to(Level::Core), &hidden, 2), "0|1");
}

/// The threads that `lscpu` puts together in `column`.
fn by_lscpu(machine: &Path, column: &str) -> BTreeSet<Vec<usize>> {
    let output = Command::new("lscpu")
        .arg("--sysroot")
        .arg(machine)
        .arg(format!("-p=CPU,{column}"))
        .output();
    let (text, mut groups) =
        (String::from_utf8(output.unwrap().stdout).unwrap(), HashMap::<_, Vec<_>>::new());
    for line in text.lines().filter(|line| !line.starts_with('#')) {
        let cells: Vec<_> = line.split([',', ':']).filter(|cell| !cell.is_empty()).collect();
        groups.entry(cells[cells.len() - 1]).or_default().push(cells[0].parse().unwrap());
    }
    groups.into_values().collect()
}

#[test]
#[ignore = "needs the machines that `tests/slow topologies` fetches"]
fn recorded_machines_are_read_as_lscpu_reads_them() {
    let machines =
        Vec::from_iter(fs::read_dir(env::var_os("RECORDED_MACHINES").unwrap()).unwrap().flatten());
    assert!(machines.len() >= 4);
    for machine in machines.iter().map(fs::DirEntry::path) {
        let cores = by_lscpu(&machine, "CORE");
        let host = read(&machine, cores.iter().flatten().copied());
        let levels = [
            (Level::Core, "CORE"),
            (Level::Cache, "CACHE"),
            (Level::Numa, "NODE"),
            (Level::Socket, "SOCKET"),
        ];
        for (level, column) in levels {
            let expected = by_lscpu(&machine, column);
            let bound = to(level).assign(&host, expected.len()).unwrap();
            assert_eq!(BTreeSet::from_iter(bound), expected, "{level} of {machine:?}");
        }
        let pairs = each(2).assign(&host, cores.len() / 2).unwrap();
        let is_whole = |pair: &Vec<usize>| {
            cores.iter().filter(|core| core.iter().all(|it| pair.contains(it))).count() == 2
        };
        assert!(pairs.iter().all(is_whole), "{machine:?}");
        assert_eq!(BTreeSet::from_iter(pairs.concat()).len(), host.cpus().len());
        println!("{machine:?}: {} threads on {} cores", host.cpus().len(), cores.len());
    }
}
