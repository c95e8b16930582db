//! Reads command lines as mpirun's users write them, before clap does.
//!
//! To clap, `-hostfile` is `-h` and more letters. So each flag is first looked up whole.

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};

use clap::{Arg, Command};

use crate::run::is_program;

/// What to do without those of mpirun's flags that are often met.
const ADVICE: [(&[&str], &str); 5] = [
    (
        &["mca", "gmca", "prtemca", "pmixmca", "tune"],
        "Settings are RANKWIRE_* variables: see `rankwire doctor`",
    ),
    (&["output-filename", "output", "outfile-pattern", "errfile-pattern"], "See --output-dir"),
    (&["xterm", "gdb", "debug", "tv"], "See --wrap and --stdin"),
    (
        &["rankfile", "rf", "rank-by", "cpu-set", "cpu-list", "use-hwthread-cpus"],
        "See --map-by and --bind-to",
    ),
    (&["launcher", "bootstrap", "launch-agent", "prefix"], "See --ssh and --remote-rankwire"),
];

/// One command line for each program of a `run`, and otherwise one. An error is a message.
pub fn rewrite(
    mut cli: Command,
    words: impl Iterator<Item = OsString>,
) -> Result<Vec<Vec<OsString>>, String> {
    let mut words: VecDeque<_> = words.collect();
    let start: Vec<_> = words.drain(..words.len().min(2)).collect();
    cli.build();
    let command = start
        .get(1)
        .and_then(|name| cli.find_subcommand(name))
        .filter(|it| it.get_name() != "help");
    let Some(command) = command else {
        return match start.get(1).and_then(|word| word.to_str()) {
            Some(flag) if flag.len() > 2 && flag.starts_with('-') && !flag.starts_with("--") => {
                Err(format!("`{flag}` needs a command before it, as in `rankwire run {flag} ..`"))
            }
            _ => Ok(vec![start.into_iter().chain(words).collect()]),
        };
    };
    let mut lines = Vec::new();
    loop {
        let mut line = start.clone();
        let is_divided = take_part(command, &mut words, &mut line)?;
        lines.push(line);
        if !is_divided {
            return Ok(lines);
        }
    }
}

/// Moves words to `line`. Returns whether it has stopped at a `:` between programs.
fn take_part(
    command: &Command,
    words: &mut VecDeque<OsString>,
    line: &mut Vec<OsString>,
) -> Result<bool, String> {
    while let Some(word) = words.pop_front() {
        let text = word.to_string_lossy();
        if text == "--" {
            line.push(word);
            line.extend(words.drain(..));
        } else if text.len() > 1 && text.starts_with('-') {
            take_flag(command, &word, words, line)?;
        } else if command.get_name() == "run" {
            words.push_front(word);
            line.push("--".into());
            return take_program(command, words, line);
        } else {
            line.push(word);
        }
    }
    Ok(false)
}

fn find<'a>(command: &'a Command, name: &str) -> Option<&'a Arg> {
    command.get_arguments().find(|flag| {
        flag.get_long() == Some(name)
            || flag.get_all_aliases().is_some_and(|aliases| aliases.contains(&name))
            || name.parse().is_ok_and(|letter| flag.get_short() == Some(letter))
    })
}

fn take_flag(
    command: &Command,
    word: &OsStr,
    words: &mut VecDeque<OsString>,
    line: &mut Vec<OsString>,
) -> Result<(), String> {
    let text = word.to_string_lossy();
    let spelling = text.split('=').next().unwrap_or_default();
    let (name, has_value) = (spelling.trim_start_matches('-'), spelling != text);
    if command.get_name() == "run" && ["env", "genv"].contains(&name) && !has_value {
        // Hydra's `-genv NAME VALUE`. Intel's takes `NAME=VALUE` too.
        let mut variable = words.pop_front().unwrap_or_default();
        if !variable.as_encoded_bytes().contains(&b'=') {
            variable.extend(["=".into(), words.pop_front().unwrap_or_default()]);
        }
        line.extend([format!("--{name}").into(), variable]);
    } else if let Some(flag) = find(command, name) {
        let mut known = OsString::from(match flag.get_long() {
            Some(long) => format!("--{long}"),
            None => format!("-{name}"),
        });
        known.push(crate::os::text_of(&word.as_encoded_bytes()[spelling.len()..]));
        line.push(known);
        if flag.get_action().takes_values() && !has_value {
            line.extend(words.pop_front());
        }
    } else if has_attached_value(command, &text) {
        line.push(word.into());
    } else {
        let advice = ADVICE
            .iter()
            .find(|(names, _)| names.contains(&name))
            .filter(|_| command.get_name() == "run");
        let list = format!("`rankwire {} --help` lists those that it has", command.get_name());
        return Err(format!(
            "rankwire {} has no flag `{spelling}`. {}",
            command.get_name(),
            advice.map_or(&*list, |(_, advice)| advice)
        ));
    }
    Ok(())
}

/// As in `-n4` and `-xPATH`. Small letters would more likely go on with the name of a flag.
fn has_attached_value(command: &Command, word: &str) -> bool {
    let flag = word.get(1..2).and_then(|letter| find(command, letter));
    flag.is_some_and(|flag| flag.get_action().takes_values())
        && word[2..].starts_with(|next: char| next.is_ascii_digit() || next.is_ascii_uppercase())
}

fn take_program(
    command: &Command,
    words: &mut VecDeque<OsString>,
    line: &mut Vec<OsString>,
) -> Result<bool, String> {
    while let Some(word) = words.pop_front() {
        if word == ":"
            && let Some(next) = words.front()
        {
            let name = next.to_string_lossy();
            if name.starts_with('-')
                && starts_program(
                    command,
                    words.iter().take_while(|word| *word != ":").cloned().collect(),
                )
            {
                return Ok(true);
            } else if is_program(next) || name.starts_with("./") {
                return Err(format!(
                    "is `{name}` after `:` another program, or an argument? Write `: -n N {name}` for a program, \
                     or `--` before the first program to pass `:` on"
                ));
            }
        }
        line.push(word);
    }
    Ok(false)
}

/// Whether the words after a `:` are a part of the job, and not arguments as in `cut -d : -f 1`.
fn starts_program(command: &Command, mut words: VecDeque<OsString>) -> bool {
    let mut flags = Vec::new();
    while let Some(word) = words.pop_front() {
        if !word.as_encoded_bytes().starts_with(b"-") {
            if is_program(&word) {
                return true;
            }
        } else {
            // One that is unknown is refused later, by name.
            let _ = take_flag(command, &word, &mut words, &mut flags);
        }
    }
    let flags: Vec<_> = flags.iter().map(|flag| flag.to_string_lossy()).collect();
    let is_number = |text: &str| text.parse::<i64>().is_ok();
    flags.windows(2).any(|pair| pair[0] == "--ranks" && is_number(&pair[1]))
        || flags.iter().any(|flag| {
            flag.strip_prefix("-n").is_some_and(is_number)
                || ["--ranks=", "--wdir", "--example", "--bin"]
                    .iter()
                    .any(|start| flag.starts_with(start))
        })
}
