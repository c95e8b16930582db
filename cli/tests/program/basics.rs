//! What the program does whatever its command: help, version, completions, terminals and pipes.

use std::{fs, io};

use crate::{doctor::terminal::on_a_terminal, harness::Launch};

const COMMANDS: [&str; 5] = ["run", "bench", "doctor", "status", "completions"];

#[test]
fn every_command_has_examples_and_the_version() {
    for command in COMMANDS {
        let help = Launch::rankwire(&format!("{command} --help")).run().expect_code(0);
        let examples = help.text().split_once("Examples:").expect(command).1;
        assert!(examples.contains(&format!("rankwire {command}")), "{examples}");
        assert!(!help.text().contains('\x1b'));
        let version = Launch::rankwire(&format!("{command} --version")).run().expect_code(0);
        assert!(version.text().trim().ends_with(env!("CARGO_PKG_VERSION")));
    }
}

#[test]
fn bash_completes_commands_options_and_values() {
    let offers = |words: &str| {
        let script = r#"source <($0 completions bash); COMP_WORDS=(rankwire "$@"); COMP_CWORD=$#
            _rankwire rankwire "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}""#;
        let launch = Launch::new("bash").with(|bash| {
            bash.args(["-c", script, crate::harness::RANKWIRE]).args(words.split(' '))
        });
        launch.run().expect_code(0).text().trim().to_owned()
    };
    assert_eq!(offers("be"), "bench");
    assert_eq!(offers("gp"), "", "a hidden command");
    assert_eq!(offers("bench --pl"), "--plot");
    assert_eq!(offers("bench --runtime cu"), "current-thread");
}

#[test]
fn a_closed_pipe_ends_each_command_quietly() {
    let as_rank = [("RANKWIRE_RANK", "0"), ("RANKWIRE_SIZE", "1")];
    for (words, variables) in [
        ("--help", &[][..]),
        ("completions zsh", &[]),
        ("bench allreduce", &[]),
        ("bench allreduce", &as_rank),
        ("bench allreduce -e 8 --json", &as_rank),
    ] {
        let (_, writer) = io::pipe().unwrap();
        let launch =
            Launch::rankwire(words).with(|it| it.stdout(writer).envs(variables.iter().copied()));
        assert_eq!(launch.run().stderr, "", "{words}");
    }
}

#[test]
fn a_long_bench_shows_a_bar_only_on_a_terminal() {
    // Each of the sixteen sizes is timed for about 0.2 s, and the bar shows after one.
    let words = "bench allreduce -n 1 -b 64K -e 1M -f 1.2";
    assert!(on_a_terminal(Launch::rankwire(words)).contains("/16 sizes"));
    let piped = Launch::rankwire(words).run().expect_code(0);
    let rows = piped.text().lines().filter(|line| !line.starts_with('#')).count();
    assert_eq!((rows, &*piped.stderr), (16, ""));
}

#[test]
fn a_plot_has_a_point_for_each_size_in_both_panels() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a plot.svg");
    for (words, sizes) in
        [("bench allgather -b 1K -e 16K -f 4 --plot", 3), ("bench barrier --plot", 1)]
    {
        Launch::rankwire(words).with(|command| command.arg(&path)).run().expect_code(0);
        let svg = fs::read_to_string(&path).unwrap();
        assert_eq!(svg.matches("<circle").count(), 2 * sizes);
        assert!(svg.contains(", 2 ranks, Vec") && svg.trim_end().ends_with("</svg>"));
    }
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    for (name, remedy) in [("plot.png", "ends in .svg"), ("nowhere/plot.svg", "a writable folder")]
    {
        let refused = Launch::rankwire(&format!("bench allreduce --plot {name}")).run();
        assert!(refused.text().is_empty() && refused.stderr.contains(remedy), "{}", refused.stderr);
    }
}

#[test]
fn bench_and_the_debug_log_name_the_algorithm_on_each_copy_path() {
    for (forced, line) in [
        ("vector-copy,one-copy", "# doubling: the payload is short"),
        ("ring,string-copy", "# ring: RANKWIRE_ALGORITHM forces it"),
    ] {
        let launch = Launch::rankwire("bench allreduce -n 2 -b 8 -e 1M -f 512 --iters 1");
        let job = launch
            .with(|it| it.env("RANKWIRE_ALGORITHM", forced).env("RANKWIRE_LOG", "debug"))
            .run()
            .expect_code(0);
        assert!(job.text().contains(line), "{}", job.text());
        assert!(job.stderr.contains("Allreduce of 8 bytes on 2 ranks takes `"), "{}", job.stderr);
    }
}
