//! Jobs whose ranks use the library. Each rank is the test that started it.

use std::path::Path;
use std::{fs, process, thread};

use rankwire::{Actor, Comm, Result};

use crate::harness::{Launch, rank, wait_until};

/// A job whose ranks run `body`. In a rank, this does so and exits.
pub fn job(options: &str, body: impl AsyncFnOnce(&Comm) -> Result<()>) -> Launch {
    if rank().is_some() {
        let run = async {
            let world = rankwire::init().await?;
            body(&world).await?;
            world.close().await
        };
        rankwire::block_on(run).unwrap();
        process::exit(0);
    }
    Launch::test_as_ranks(&format!("--bind none {options}"), thread::current().name().unwrap())
}

/// Keeps a rank out of the library until the file exists.
pub fn compute_until(file: &str) {
    wait_until(file, || fs::exists(file).unwrap());
}

/// Checks that `text` ends in `file:line:column`, and that `code` starts there.
#[track_caller]
pub fn assert_site(text: &str, code: &str) {
    let site = text.rsplit(' ').next().unwrap();
    let [file, line, column] = site.split(':').collect::<Vec<_>>()[..] else {
        panic!("no source line ends {text:?}")
    };
    let source = fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(file));
    let (source, [line, column]) =
        (source.unwrap(), [line, column].map(|n| n.parse::<usize>().unwrap() - 1));
    let found = &source.lines().nth(line).unwrap()[column..];
    assert!(found.starts_with(code), "{text:?} points at `{found}`, not at `{code}`");
}

/// The one line of `text` that is about `rank`.
#[track_caller]
pub fn line_of(text: &str, rank: usize) -> &str {
    let start = format!("rank {rank} on ");
    let lines: Vec<_> = text.lines().filter(|line| line.trim_start().starts_with(&start)).collect();
    assert_eq!(lines.len(), 1, "rank {rank} in:\n{text}");
    lines[0]
}

pub struct Echo;

impl Actor for Echo {
    type Message = u32;
    type Reply = u32;

    async fn handle(&mut self, _from: usize, number: u32) -> u32 {
        number
    }
}
