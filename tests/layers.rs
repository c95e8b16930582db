//! The source's layers point one way, and its system calls sit in `os` modules.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

const CRATES: [&str; 11] = [
    ".",
    "base",
    "cli",
    "codec",
    "collectives",
    "core",
    "transport-api",
    "transport-gpu",
    "transport-rdma",
    "transport-shm",
    "transport-tcp",
];

type Module = Vec<String>;
type Imports = BTreeMap<Module, BTreeSet<Module>>;

fn root(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(name)
}

/// Each module below `folder`, with its code. That has no comments and no unit tests.
fn modules(folder: &Path, parent: &Module) -> BTreeMap<Module, String> {
    let mut found = BTreeMap::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap();
        let own = (!["mod", "lib", "main"].contains(&name)).then(|| name.to_owned());
        let module = parent.iter().cloned().chain(own).collect();
        if path.is_dir() && name != "tests" {
            found.extend(modules(&path, &module));
        } else if path.extension().is_some_and(|it| it == "rs") && name != "tests" {
            let text = fs::read_to_string(&path).unwrap();
            let lines = text.split("\nmod tests {").next().unwrap().lines();
            found.insert(
                module,
                lines.map(|line| line.split("//").next().unwrap()).collect::<Vec<_>>().join(" "),
            );
        }
    }
    found
}

/// The paths that `code` starts with. One with braces stands for several.
fn paths(code: &mut &str) -> Vec<Module> {
    *code = code.trim_start();
    if let Some(rest) = code.strip_prefix('{') {
        let mut all = Vec::new();
        *code = rest;
        loop {
            all.extend(paths(code).into_iter().filter(|path| !path.is_empty()));
            let end = code.find([',', '}']).unwrap();
            let is_last = code[end..].starts_with('}');
            *code = &code[end + 1..];
            if is_last {
                return all;
            }
        }
    }
    let (name, rest) = code
        .split_at(code.find(|it: char| !it.is_alphanumeric() && it != '_').unwrap_or(code.len()));
    *code = rest.strip_prefix("::").unwrap_or(rest);
    let tails = if rest.starts_with("::") { paths(code) } else { vec![Vec::new()] };
    tails
        .into_iter()
        .map(|tail| (!name.is_empty()).then(|| name.to_owned()).into_iter().chain(tail).collect())
        .collect()
}

/// Which modules each one names. Two under different parents count as those parents, so only
/// siblings are compared, and a parent may use its own children and they it.
fn imports(modules: &BTreeMap<Module, String>) -> Imports {
    let mut imports = Imports::new();
    for (module, code) in modules {
        let starts = ["crate::", "super::"].into_iter().flat_map(|word| code.match_indices(word));
        for path in starts
            .filter(|(at, _)| !code[..*at].ends_with("::"))
            .flat_map(|(at, _)| paths(&mut &code[at..]))
        {
            let mut target = module.clone();
            for name in path {
                match &*name {
                    "crate" => target.clear(),
                    "super" => drop(target.pop()),
                    _ => target.push(name),
                }
            }
            let shared =
                module.iter().zip(&target).take_while(|(ours, theirs)| ours == theirs).count();
            if let (Some(from), Some(to)) = (module.get(..=shared), target.get(..=shared))
                && modules.contains_key(to)
            {
                imports.entry(from.to_vec()).or_default().insert(to.to_vec());
            }
        }
    }
    imports
}

/// The imports that lie on a circle, or between two.
fn circles(mut imports: Imports) -> Imports {
    loop {
        let before = imports.clone();
        imports.values_mut().for_each(|used| used.retain(|it| before.contains_key(it)));
        imports.retain(|module, used| {
            !used.is_empty() && before.values().any(|it| it.contains(module))
        });
        if imports == before {
            return imports;
        }
    }
}

#[test]
fn no_modules_import_each_other_in_a_circle() {
    let show = |module: &Module| module.join("::");
    let mut found = Vec::new();
    for name in CRATES {
        for (module, used) in circles(imports(&modules(&root(name).join("src"), &Vec::new()))) {
            found.push(format!(
                "{name}: {} uses {:?}",
                show(&module),
                Vec::from_iter(used.iter().map(show))
            ));
        }
    }
    assert!(found.is_empty(), "{}", found.join("\n"));
}

#[test]
fn a_circle_is_found_however_it_is_written() {
    let module = |path: &str| path.split("::").map(String::from).collect::<Module>();
    let code = [
        ("a", ""),
        ("a::inner", "use crate::{x::Y, b::{self, Thing}};"),
        ("b", "fn f() { super::c::g() }"),
        ("c", "use crate::a::inner::Z;"),
        ("d", "use crate::a::Z;"),
    ];
    let found = circles(imports(&code.map(|(name, code)| (module(name), code.to_owned())).into()));
    assert_eq!(Vec::from_iter(found.into_keys()), ["a", "b", "c"].map(module));
}

#[test]
fn a_transport_depends_only_on_the_transport_interface() {
    for name in
        CRATES.into_iter().filter(|name| name.starts_with("transport-") && *name != "transport-api")
    {
        let manifest = fs::read_to_string(root(name).join("Cargo.toml")).unwrap();
        let dependencies =
            manifest.split("\n[dependencies]").nth(1).unwrap().split("\n[").next().unwrap();
        // The codec knows nothing of ranks.
        let ours = dependencies
            .lines()
            .filter(|line| line.starts_with("rankwire") && !line.starts_with("rankwire-codec"));
        assert_eq!(Vec::from_iter(ours), ["rankwire-transport-api.workspace = true"], "{name}");
    }
}

#[test]
fn only_os_modules_make_system_calls_or_tell_systems_apart() {
    // All of `transport-rdma` is bindings for Linux, or rests on them.
    let all = CRATES.into_iter().flat_map(|name| {
        modules(&root(name).join("src"), &Vec::new()).into_iter().map(move |it| (name, it))
    });
    let callers = all.filter(|(name, (module, code))| {
        !module.iter().any(|it| it == "os")
            && *name != "transport-rdma"
            && [
                "libc::",
                "rustix::",
                "windows_sys::",
                "os::unix",
                "os::windows",
                "cfg(unix",
                "cfg(windows",
                "cfg(target_os",
            ]
            .iter()
            .any(|it| code.contains(it))
    });
    assert_eq!(
        Vec::from_iter(callers.map(|(name, (module, _))| format!("{name}: {}", module.join("::")))),
        [""; 0]
    );
}
