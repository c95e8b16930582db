//! Mistakes get one message, with the cause and the remedy.

use std::io;

use crate::harness::Launch;

#[test]
fn a_missing_program() {
    Launch::rankwire("run -n 4 no-such-program")
        .run()
        .expect_error(&["`no-such-program`", "not in PATH"]);
    Launch::rankwire("run -n 4 ./absent").run().expect_error(&[
        "`./absent`",
        "no such file",
        "check the path",
    ]);
    Launch::rankwire("run -n 4 solver")
        .write("solver", "")
        .run()
        .expect_error(&["not in PATH", "chmod +x solver"]);
}

#[test]
fn a_program_that_cannot_be_executed() {
    Launch::rankwire("run -n 4 ./solver")
        .write("solver", "")
        .run()
        .expect_error(&["`./solver`", "chmod +x"]);
    Launch::rankwire("run -n 4 ./src")
        .write("src/file", "")
        .run()
        .expect_error(&["`./src`", "directory"]);
    let launch = Launch::shell(
        r#"echo '#!/no/such/shell' > solver; chmod +x solver; "$0" run -n 4 ./solver"#,
    );
    launch.run().expect_error(&["`./solver`", "interpreter"]);
}

#[test]
fn an_impossible_number_of_ranks() {
    for ranks in ["0", "-1", "four", "1000000", "99999999999999999999999"] {
        let job = Launch::rankwire(&format!("run -n {ranks} true")).run().expect_code(2);
        assert!(
            job.stderr.contains(ranks) && job.stderr.contains("from 1 to 4096"),
            "{}",
            job.stderr
        );
    }
}

#[test]
fn an_incomplete_or_contradictory_command_line() {
    for (words, named) in [
        ("run -n 2", "PROGRAM"),
        ("run true", "--ranks"),
        ("run -n 2 --bin a --example b", "--bin"),
    ] {
        let job = Launch::rankwire(words).run().expect_code(2);
        assert!(job.stderr.split("Usage").next().unwrap().contains(named), "{}", job.stderr);
    }
}

#[test]
fn too_low_a_descriptor_limit() {
    let job = Launch::shell(r#"ulimit -n 32; "$0" run -n 128 true"#).run();
    job.expect_error(&["needs 416 file descriptors", "limit is 32", "ulimit -n 416"]);
    Launch::shell(r#"ulimit -n 416; "$0" run -n 128 sleep 0.5"#).run().expect_code(0);
}

#[test]
fn help_and_version_are_printed_and_survive_a_closed_pipe() {
    let version = Launch::rankwire("--version").run().expect_code(0);
    assert_eq!(version.text(), concat!("rankwire ", env!("CARGO_PKG_VERSION"), "\n"));
    for words in ["--help", "run --help"] {
        assert!(
            Launch::rankwire(words)
                .run()
                .expect_code(0)
                .text()
                .contains("rankwire run -n 4 --example train")
        );
        let (_, closed) = io::pipe().unwrap();
        assert_eq!(
            Launch::rankwire(words)
                .with(|command| command.stdout(closed))
                .run()
                .expect_code(0)
                .stderr,
            ""
        );
    }
}

#[test]
fn escape_sequences_stay_text() {
    const SEQUENCE: &str = "\x1b]0;title\x07\r";
    let check = |launch: Launch| {
        let job = launch.with(|command| command.env("CLICOLOR_FORCE", "1")).run();
        let text = format!("{}{}", job.text(), job.stderr);
        assert!(
            text.contains("title") && !text.contains("\x1b]") && !text.contains(['\x07', '\r']),
            "{text:?}"
        );
    };
    for words in ["bench barrier", "doctor"] {
        check(Launch::rankwire(words).with(|it| it.env("RANKWIRE_BUFFER", format!("{SEQUENCE}x"))));
        check(
            Launch::rankwire(words)
                .with(|it| it.env(format!("RANKWIRE_A_NAME_THAT_IS_FAR_OFF{SEQUENCE}"), "1")),
        );
    }
    check(Launch::rankwire("doctor").with(|it| it.env("RANKWIRE_JOB", format!("{SEQUENCE}x"))));
    for words in ["run -n", "run -n 1", "run --hostfile", "run -n 1 --wdir", "run --hosts"] {
        check(Launch::rankwire(words).with(|command| command.args([SEQUENCE, "true"])));
    }
}

#[test]
fn an_actors_panic_text_stays_text() {
    struct Hostile;

    impl rankwire::Actor for Hostile {
        type Message = ();
        type Reply = ();

        async fn handle(&mut self, _: usize, (): ()) {
            std::panic::resume_unwind(Box::new("\x1b[2J gone"));
        }
    }

    let asking = rankwire::local(1, |world| async move {
        let _running = world.spawn_actor("hostile", Hostile)?;
        world.actor::<Hostile>(0, "hostile")?.ask(&()).await
    });
    let message = rankwire::block_on(asking).unwrap_err().to_string();
    assert!(message.contains(r"\u{1b}[2J gone"), "{message:?}");
}
