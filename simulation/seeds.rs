//! Trying seed after seed under a time limit, and saying how to replay one that fails.

use std::{
    cell::Cell,
    env,
    io::{self, Write},
    ops::Range,
    panic::{self, AssertUnwindSafe},
    process,
    sync::{
        Once,
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::Duration,
};

use crate::{job::Run, judge::Verdict, scenario::Scenario};

const VARIABLE: &str = "SIMULATION_SEED";
/// For one seed, in real time. A busy loop stops the virtual clock, so its deadline never comes.
const TIME_LIMIT: Duration = Duration::from_secs(200);
const MOST_ENTRIES_SHOWN: usize = 200;

thread_local! {
    static HAS_PANICKED: Cell<bool> = const { Cell::new(false) };
}

/// Tries each of `seeds`, or only those that the environment names.
pub fn try_each(seeds: Range<u64>, mut trial: impl FnMut(u64) -> Verdict) {
    watch_for_panics();
    let seeds = match env::var(VARIABLE) {
        Ok(text) => {
            let number = |text: &str| text.parse::<u64>().expect("give a seed, or FIRST..END");
            text.split_once("..").map_or_else(
                || number(&text)..number(&text) + 1,
                |(first, end)| number(first)..number(end),
            )
        }
        Err(_) => seeds,
    };
    let test = thread::current().name().unwrap_or_default().to_owned();
    for seed in seeds {
        let advice = format!(
            "Seed {seed} fails. Replay it with\n  \
             {VARIABLE}={seed} cargo test --test simulation -- --include-ignored --exact {test}"
        );
        let _watchdog = watchdog(advice.clone());
        match panic::catch_unwind(AssertUnwindSafe(|| trial(seed))) {
            Ok(Ok(())) if !HAS_PANICKED.get() => {}
            Ok(Err(complaint)) => panic!("{complaint}\n{advice}"),
            _ => panic!("something panicked, as shown above\n{advice}"),
        }
    }
}

/// Adds the whole story to a complaint.
pub fn explained(verdict: Verdict, scenario: &Scenario, run: &Run) -> Verdict {
    verdict.map_err(|complaint| {
        let entries = run.journal.iter().take(MOST_ENTRIES_SHOWN);
        let lines = entries.map(|e| format!("{:>10?} rank {}: {:?}\n", e.at, e.rank, e.event));
        format!("{scenario:?}\n{}{complaint}", lines.collect::<String>())
    })
}

/// The runtime swallows the panics of tasks, and the engine those of its own.
fn watch_for_panics() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let print = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            HAS_PANICKED.set(true);
            print(panic);
        }));
    });
}

/// Ends the process unless the result is dropped in time. A plain exit would wait for the engines.
fn watchdog(advice: String) -> mpsc::Sender<()> {
    let (leash, dropped) = mpsc::channel();
    thread::spawn(move || {
        if dropped.recv_timeout(TIME_LIMIT) == Err(RecvTimeoutError::Timeout) {
            // Not `eprintln!`, whose output the test harness would keep to itself.
            let _ = writeln!(io::stderr(), "it runs for more than {TIME_LIMIT:?}\n{advice}");
            process::abort();
        }
    });
    leash
}
