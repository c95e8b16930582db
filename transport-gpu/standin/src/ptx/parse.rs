//! Reads the outline of a module: its kernels, their parameters and their statements.

use super::{Kernel, decode::Decoder};

/// The error says what the interpreter does not understand.
pub(crate) fn parse(text: &str) -> Result<Vec<Kernel>, String> {
    let lines = text.lines().map(|line| line.split_once("//").map_or(line, |(code, _)| code));
    let text = lines.collect::<Vec<_>>().join("\n");
    let mut parts = text.split(".visible .entry");
    if !parts.next().is_some_and(|header| header.contains(".address_size 64")) {
        return Err("it is not PTX with 64-bit addresses".into());
    }
    parts.map(kernel).collect()
}

fn kernel(text: &str) -> Result<Kernel, String> {
    let outline = || {
        let (name, rest) = text.split_once('(')?;
        let (parameters, rest) = rest.split_once(')')?;
        Some((name.trim(), parameters, rest.split_once('{')?.1.rsplit_once('}')?.0))
    };
    let (name, parameters, body) = outline().ok_or("a kernel is cut short")?;
    let mut decoder = Decoder::new(name);
    for text in parameters.split(',').map(str::trim).filter(|text| !text.is_empty()) {
        let (name, size, alignment) = parameter(text).ok_or_else(|| format!("`{text}`"))?;
        decoder.parameter(name, size, alignment);
    }
    for mut statement in body.split(';') {
        loop {
            statement = statement.trim();
            if let Some(rest) = statement.strip_prefix(['{', '}']) {
                decoder.end_scope();
                statement = rest;
            } else if let Some((label, rest)) = statement.split_once(':') {
                decoder.label(label);
                statement = rest;
            } else {
                break;
            }
        }
        if let [".reg", _, name] = statement.split_whitespace().collect::<Vec<_>>()[..]
            && !name.contains('<')
        {
            decoder.declare(name);
        }
        if !(statement.is_empty() || [".reg", ".pragma"].iter().any(|it| statement.starts_with(it)))
        {
            decoder.statement(statement).ok_or_else(|| format!("`{statement}` in {name}"))?;
        }
    }
    decoder.finish()
}

/// Its name, size and alignment.
fn parameter(text: &str) -> Option<(&str, usize, usize)> {
    match text.split_whitespace().collect::<Vec<_>>()[..] {
        [".param", kind, name] => {
            let size = kind.get(2..)?.parse::<usize>().ok().filter(|&bits| bits >= 8)? / 8;
            Some((name, size, size))
        }
        [".param", ".align", alignment, ".b8", array] => {
            let (name, size) = array.strip_suffix(']')?.split_once('[')?;
            Some((name, size.parse().ok()?, alignment.parse().ok()?))
        }
        _ => None,
    }
}
