//! The command lines of mpirun and mpiexec.

use rustix::thread::sched_getaffinity;

use crate::harness::Launch;

#[test]
fn each_spelling_starts_the_ranks() {
    for options in [
        "-np 2",
        "--np=2",
        "-n2",
        "-hostfile f",
        "-machinefile f",
        "--machinefile f",
        "-f f",
        "-host localhost:2",
        "-H localhost,localhost",
        "-hosts localhost -ppn 2",
        "-npernode 2",
        "-np 2 -H localhost:1 -oversubscribe",
        "-np 2 -H localhost:1 --map-by :OVERSUBSCRIBE",
        "--map-by ppr:2:node --bind-to none",
        "--allow-run-as-root -np 2 -bind-to socket --timeout 600",
    ] {
        let job = Launch::script(options, "echo $rank").write("f", "localhost slots=2").run();
        assert_eq!(job.expect_code(0).sorted_lines(), ["0", "1"], "{options}");
    }
    let job = Launch::script(
        "-np 1 --tag-output -x A=1 -genv B 2 -env C=3 -wdir /usr",
        "echo $A$B$C $PWD",
    );
    assert_eq!(job.run().expect_code(0).text(), "[0] 123 /usr\n");
}

#[test]
fn a_flag_that_is_missing_is_refused_by_name() {
    for words in [
        "run -n 1 -hetero-nodes",
        "run -n 1 -xterm",
        "run -n 1 -nolocal",
        "run -n 1 --mca",
        "run -n 1 -V3",
        "run -n 1 true : -n 1 -gdb",
        "bench -hostfile",
        "doctor -host",
        "-hostfile",
    ] {
        let job = Launch::rankwire(&format!("{words} true")).run().expect_code(2);
        let flag = words.rsplit(' ').next().unwrap();
        assert!(
            job.stderr.contains(&format!("`{flag}`")) && job.text().is_empty(),
            "{}",
            job.stderr
        );
    }
    for (words, phrase) in [
        ("--map-by socket:SPAN -n 1 true", "`span`"),
        ("--bind-to board -n 1 true", "numa or socket"),
        ("-n 1 true : -n 1 --keep-going true", "--keep-going holds for the whole job"),
        ("-n 1 true : true", "another program, or an argument?"),
    ] {
        let job = Launch::rankwire(&format!("run {words}")).run().expect_code(2);
        assert!(job.stderr.contains(phrase), "{}", job.stderr);
    }
}

#[test]
fn programs_between_colons_form_one_job() {
    let script = r#"mkdir sky; for name in ocean air; do
            printf '#!/bin/sh\necho $RANKWIRE_RANK/$RANKWIRE_SIZE %s $* $A$B ${PWD##*/}' $name > $name; chmod +x $name
        done
        "$0" run -x A=a -wdir /usr -n 1 ocean 7 : -np 2 -x B=b -wdir sky ./air"#;
    let job = Launch::shell(script).run().expect_code(0);
    assert_eq!(job.sorted_lines(), ["0/3 ocean 7 a usr", "1/3 air ab sky", "2/3 air ab sky"]);
    Launch::rankwire("run -n 1 -wdir absent true").run().expect_error(&["--wdir absent"]);
}

#[test]
fn a_colon_may_be_an_argument() {
    for (words, printed) in [
        ("echo -d : -f 1", "-d : -f 1\n"),
        ("echo a :", "a :\n"),
        ("-- echo : -n 2 true", ": -n 2 true\n"),
    ] {
        assert_eq!(
            Launch::rankwire(&format!("run -n 1 {words}")).run().expect_code(0).text(),
            printed
        );
    }
}

#[test]
fn a_job_is_ended_at_its_timeout() {
    let job = Launch::rankwire("run -n 2 --timeout 100ms sleep 600").run().expect_code(124);
    assert_eq!(job.notices(), ["ending the job at its --timeout of 100ms"]);
}

#[test]
fn the_cores_that_are_reported_are_those_that_ranks_get() {
    let cpus = sched_getaffinity(None).unwrap().count();
    for options in [
        format!("-n {cpus} --bind-to hwthread"),
        "-n 1 --cores-per-rank 1".into(),
        "-n 1 --map-by slot:PE=1".into(),
        "-n 2 --bind-to numa".into(),
    ] {
        let script =
            "echo rank $rank: cores $(grep Cpus_allowed_list /proc/self/status | cut -f 2)";
        let job =
            Launch::script(&format!("{options} --report-bindings"), script).run().expect_code(0);
        let mut reported = job.notices();
        let planned = Launch::rankwire(&format!("run --dry-run {options}")).run().expect_code(0);
        let planned = planned.text().replace(" on localhost (", ": ").replace(')', "");
        assert_eq!(Vec::from_iter(planned.lines()), reported);
        reported.sort_unstable();
        assert_eq!(job.sorted_lines(), reported);
    }
    let too_many = format!("run -n {} --bind-to hwthread echo started", cpus + 1);
    Launch::rankwire(&too_many).run().expect_error(&["--oversubscribe"]);
}

#[test]
fn only_the_chosen_ranks_are_wrapped() {
    let launch = Launch::rankwire("run -n 4 --wrap").with(|command| {
        command.args([
            "1,2-3=env 'W=a b'",
            "--wrap",
            "3=env W=c",
            "sh",
            "-c",
            "echo $RANKWIRE_RANK$W",
        ])
    });
    assert_eq!(launch.run().expect_code(0).sorted_lines(), ["0", "1a b", "2a b", "3c"]);
    Launch::rankwire("run -n 2 --wrap 2=env true").run().expect_error(&["--wrap names rank 2"]);
    Launch::rankwire("run -n 2 --wrap all=absent true").run().expect_error(&["`absent` of --wrap"]);
}

#[test]
fn a_colon_divides_before_any_spelling_of_a_flag() {
    for flags in
        ["-n=1", "--np=1", "-n1", "-x A=1 -n 1", "--host=localhost", "-f f", "-machinefile f"]
    {
        let launch = Launch::rankwire(&format!("run -n 1 echo a : {flags} echo b"));
        assert_eq!(
            launch.write("f", "localhost").run().expect_code(0).sorted_lines(),
            ["a", "b"],
            "{flags}"
        );
    }
    for rest in ["-n two echo b", "-ppn 1 echo b", "./misspelt"] {
        assert_eq!(
            Launch::rankwire(&format!("run -n 1 echo a : {rest}")).run().expect_code(2).text(),
            ""
        );
    }
}

#[test]
fn env_is_for_one_program_and_genv_for_all() {
    let script = r#""$0" run -env A a -n 1 sh -c 'echo 0$A$B$C' : -genv B b -env C c -n 1 sh -c 'echo 1$A$B$C'"#;
    assert_eq!(Launch::shell(script).run().expect_code(0).sorted_lines(), ["0ab", "1bc"]);
}

#[test]
fn the_timeout_holds_while_a_host_or_the_reader_stalls() {
    let script = r#""$0" run --timeout 100ms -H far --ssh 'sh -c "exec sleep 600"' true"#;
    Launch::shell(script).start().settle().expect_code(124);
    let script = r#"mkfifo pipe; exec 3<>pipe; "$0" run -n 1 --timeout 300ms head -c 100000 /dev/zero > pipe"#;
    Launch::shell(script).run().expect_code(124);
}

#[test]
fn a_wrapper_is_found_from_another_working_directory() {
    let script = r#"printf '#!/bin/sh\necho wrapped' > w; chmod +x w; "$0" run -n 1 -wdir /usr --wrap 0=./w true"#;
    assert_eq!(Launch::shell(script).run().expect_code(0).text(), "wrapped\n");
}
