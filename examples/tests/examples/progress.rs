use crate::harness::{launch, run};

/// Short runs of three steps each.
const JOBS: [(&str, &[&str]); 2] =
    [("train", &["--epochs", "3"]), ("heat", &["--cells", "8", "--steps", "3"])];

#[test]
fn no_bar_is_drawn_without_a_terminal() {
    for (example, args) in JOBS {
        assert_eq!(run(example, 2, args).stderr, "");
    }
}

#[test]
fn only_rank_0_draws_on_the_launchers_terminal() {
    for (example, args) in JOBS {
        for told in [0, 1] {
            let outcome = launch(example, 2, args, |rank, command| {
                command.envs((rank == told).then_some(("RANKWIRE_TERMINAL", "1")));
            });
            outcome.assert_success();
            assert_eq!(outcome.stderr.contains("3/3 "), told == 0, "{outcome:?}");
            assert_eq!(outcome.stderr.ends_with('\n'), told == 0, "{outcome:?}");
        }
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_bar_is_drawn_on_the_ranks_own_terminal() {
    use std::{fs::File, io::Read, thread};

    use rustix::{
        fs::{Mode, OFlags},
        pty::{self, OpenptFlags},
    };

    for (example, args) in JOBS {
        let master =
            pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        pty::unlockpt(&master).unwrap();
        let path = pty::ptsname(&master, Vec::new()).unwrap();
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
        let terminal = rustix::fs::open(path, flags, Mode::empty()).unwrap();
        let screen = thread::spawn(move || {
            let mut shown = Vec::new();
            // A terminal that everyone has closed gives an error, and not an end of file.
            let _ = File::from(master).read_to_end(&mut shown);
            String::from_utf8(shown).unwrap()
        });

        let outcome = launch(example, 1, args, |_, command| {
            command.env("TERM", "xterm").stderr(terminal.try_clone().unwrap());
        });
        outcome.assert_success();
        drop(terminal);
        let screen = screen.join().unwrap();
        assert!(screen.contains("3/3 "), "{screen:?}");
    }
}
