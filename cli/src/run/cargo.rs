//! Builds the target of `--example` or `--bin`.

use std::env;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use crate::os;

/// What `cargo run` sets to describe the launcher's own package. Some build scripts watch these
/// variables, and would run again if they saw them.
const PACKAGE_VARIABLES: [&str; 3] = ["CARGO_PKG_", "CARGO_MANIFEST_", "OUT_DIR"];

/// The one kind of Cargo's messages that names an executable.
#[derive(Deserialize)]
struct Artifact {
    target: Target,
    executable: PathBuf,
}

#[derive(Deserialize)]
struct Target {
    name: String,
    kind: Vec<String>,
}

/// Builds the target `name`, whose `kind` is `example` or `bin`, and returns its executable.
pub fn build(kind: &str, name: &str) -> Result<PathBuf> {
    let cargo = env::var_os("CARGO").unwrap_or_else(|| "cargo".into());
    let mut command = Command::new(&cargo);
    command.args([
        "build",
        "--release",
        "--message-format=json-render-diagnostics",
        &format!("--{kind}={name}"),
    ]);
    for (variable, _) in env::vars_os() {
        if PACKAGE_VARIABLES
            .iter()
            .any(|prefix| variable.as_encoded_bytes().starts_with(prefix.as_bytes()))
        {
            command.env_remove(variable);
        }
    }
    os::die_with_parent(&mut command);
    // Standard input is rank 0's.
    let output = command.stdin(Stdio::null()).stderr(Stdio::inherit()).output().with_context(|| {
        format!(
            "--{kind} needs Cargo: install it from https://rustup.rs, or name a built program instead; cannot run `{}`",
            cargo.display()
        )
    })?;
    ensure!(
        output.status.success(),
        "Cargo could not build the {kind} `{name}`: see its message above; `cargo build --{kind}` lists the choices"
    );

    let mut executables = output
        .stdout
        .split(|&byte| byte == b'\n')
        .filter_map(|line| serde_json::from_slice::<Artifact>(line).ok())
        .filter(|artifact| artifact.target.name == name && artifact.target.kind == [kind])
        .map(|artifact| artifact.executable);
    match (executables.next(), executables.next()) {
        (Some(executable), None) => Ok(executable),
        (None, _) => {
            bail!("Cargo built no executable for the {kind} `{name}`: name one that has a `main`")
        }
        _ => bail!(
            "several packages have the {kind} `{name}`: run from the directory of the one you mean"
        ),
    }
}
