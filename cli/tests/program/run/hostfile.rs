//! Hostfiles and `--hosts`, seen through `--dry-run`.

use crate::harness::Launch;

fn with_file(options: &str, content: impl AsRef<[u8]>) -> Launch {
    Launch::rankwire(&format!("run --hostfile hosts --ssh false {options} touch started"))
        .write("hosts", content)
}

/// The hosts, by rank.
fn placement(launch: Launch) -> String {
    let job = launch.run().expect_code(0);
    let host = |(rank, line): (usize, &str)| {
        line.strip_prefix(&format!("rank {rank} on "))
            .unwrap()
            .split(' ')
            .next()
            .unwrap()
            .to_owned()
    };
    job.text().lines().enumerate().map(host).collect::<Vec<_>>().join(" ")
}

#[test]
fn every_common_form_is_read() {
    let cases: &[(&[u8], &str)] = &[
        (b"a slots=2\nb:2\n", "a a b b"),
        (b"a\nb\na\n", "a b a"),
        (b"me@a:2\nme@example.org@b", "me@a me@a me@example.org@b"),
        (
            b"[::1]:2\nfd00::7\nme@[fe80::1%eth0] slots=1\n10.0.0.1:1",
            "::1 ::1 fd00::7 me@fe80::1%eth0 10.0.0.1",
        ),
        (b"n[01-04]", "n01 n02 n03 n04"),
        (b"n[9-10,12]-ib:2", "n9-ib n9-ib n10-ib n10-ib n12-ib n12-ib"),
        (b"# all\n\n  a_1:1 # caf\xe9\n#b\n", "a_1"),
        (b"\ta\tslots=2\t\n", "a a"),
        (b"\xef\xbb\xbfa:2\r\nb\r\n", "a a b"),
        (b"a # old\rb\r", "a b"),
        (b"a slots = 2 max_slots=4\nb max-slots=1", "a a b"),
        (b"a\xc2\xa0slots=2", "a a"),
        (b"\xff\xfea\0:\x002\0\r\0\n\0b\0", "a a b"),
        (b"\xfe\xff\0a\0:\x002", "a a"),
        (b"a SLOTS=2 Max-Slots=4\nb cpu=2\nc count=1 // old", "a a b b c"),
        (b"a slots=0\nb:0\nc", "c"),
        (b"n[1-3]\n^n2", "n1 n3"),
        (
            b"a port=2222 username=me\nb:2 ifhn=b-ib binding=user:0,1\nc:2:ifhn=10.0.0.3",
            "me@a b b c c",
        ),
        (b"a 2\nb\t1\nc,2", "a a b c c"),
        (b"n[1-2],gpu1", "n1 n2 gpu1"),
        (b"n1, n2 slots=2, n3:1", "n1 n1 n2 n2 n3"),
        (b"a 2 all.q@a UNDEFINED\nb 1 long.q@b 0,0:0,1\nc 1 all.q@c.org <NULL>", "a a b c"),
        (b"a 2 b 1", "a a b"),
        (b"me@a 2 me@b 1", "me@a me@a me@b"),
        (b"a 2 all.q@a.example.org\nb 1 all.q UNDEFINED", "a a b"),
        (b"a a b", "a a b"),
        (b"2*a:1*b", "a a b"),
        (b"a*2,b", "a a b"),
        (b"a/0*2+b/1+c/0-1", "a a b c c"),
        (b"a:ppn=2+b:ppn=1\nc np=1", "a a b c"),
    ];
    for &(content, expected) in cases {
        assert_eq!(placement(with_file("--dry-run", content)), expected);
    }
}

#[test]
fn ranks_fill_the_slots_in_order_or_are_shared_out() {
    for (options, expected) in [
        ("--hosts a:2,n[1,3]:1,[::1]:1", "a a n1 n3 ::1"),
        ("--hosts a:2,b:2,c:2 -n 3", "a a b"),
        ("--hosts a,b,c -n 2", "a b"),
        ("--hosts a,b,c -n 7", "a a a b b c c"),
        ("-n 2", "localhost localhost"),
        ("-H a,b -ppn 2", "a a b b"),
        ("-H a,A,b -N 1", "a b"),
        ("-H a:2 -H b:3 --map-by node", "a b a b b"),
        ("-host a:1,b:1 -np 5 --oversubscribe", "a a a b b"),
        ("-host a,b --map-by ppr:2:node -np 3", "a a b"),
        ("-H a:2,b:2 -n 1 true : -n 1 -H c true : -n 2", "a c a b"),
    ] {
        assert_eq!(
            placement(Launch::rankwire(&format!("run --dry-run {options} false"))),
            expected
        );
    }
}

#[test]
fn a_mistake_is_named_with_its_line_before_anything_starts() {
    for (line, phrase) in [
        ("b slot=4", "`slot=4` is not understood"),
        ("4", "follows no host"),
        ("host slots", "is a heading"),
        ("10.0.0.2 b", "may be its name or another host"),
        ("me@b:2222", "a port, or a number of slots?"),
        ("b 2222", "a port, or a number of slots?"),
        ("node1 10.0.0.1", "its name or another host"),
        ("me@b:22", "`me@b port=22` or `me@b slots=22`"),
        ("b port=0", "not a port"),
        (&format!("n[1-16000]{}", "x".repeat(200_000)), "at most 255 bytes"),
        (&"n[1]".repeat(50_000), "at most 255 bytes"),
        ("b slots=four", "`four` is not a number"),
        ("b:", "not a number"),
        (":4", "not a host name"),
        ("b:2 slots=2", "twice"),
        ("b slots=4 max_slots=2", "more than `max_slots`"),
        ("b;c", "not a host name"),
        ("n[01-04", "not closed"),
        ("n[4-1]", "rising range"),
        ("n[1-999999999]", "more than 16384 hosts"),
        ("-v", "begins with `-`"),
        ("me@-v", "begins with `-`"),
        ("-v@b", "begins with `-`"),
    ] {
        let job = with_file("", format!("localhost\r\n\n{line}\n")).start();
        let started = job.path("started");
        job.await_line("stderr");
        assert!(!started.exists());
        job.finish().expect_error(&["hosts:3: ", phrase]);
    }
}

#[test]
fn a_file_or_list_that_cannot_serve_is_refused() {
    with_file("", "# none\n").run().expect_error(&["hosts:1", "names no host"]);
    with_file("", b"a\0\n\0").run().expect_error(&["hosts:1", "save the file as UTF-8"]);
    with_file("-n 5", "a:2\nb:2").run().expect_error(&["-n 5", "4 slots"]);
    with_file("-n 3 --oversubscribe", "a slots=1 max_slots=2").run().expect_error(&["max_slots"]);
    with_file("", "a slots=5000").run().expect_error(&["a would run 5000 ranks"]);
    with_file("", "n[1-5] slots=4000").run().expect_error(&["20000 slots", "-n"]);
    for (options, phrase) in [
        ("--hostfile absent", "cannot read the hostfile absent"),
        ("--hosts ,", "names no host"),
        ("--hosts -v", "begins with `-`"),
        ("--hosts a -x NO_SUCH_VARIABLE", "is not set here"),
        ("--hosts a -x =1", "needs a variable's name"),
        ("--hosts a --ssh '", "quotes closed"),
        ("--hosts a --remote-rankwire=-v", "no - at its start"),
    ] {
        Launch::rankwire(&format!("run --dry-run {options} true")).run().expect_error(&[phrase]);
    }
}

#[test]
fn this_machine_is_one_host_by_all_its_names_and_needs_no_ssh() {
    let name = rankwire_base::os::host_name();
    let addresses = if_addrs::get_if_addrs().unwrap().into_iter().map(|it| it.ip().to_string());
    let mut names = Vec::from_iter(addresses);
    names.extend(["LocalHost".into(), name.to_uppercase(), format!("{name}."), "127.1".into()]);
    let script = "echo $((rank - RANKWIRE_LOCAL_RANK))";
    let job = Launch::script(&format!("--ssh false --hosts {}", names.join(",")), script).run();
    assert_eq!(job.expect_code(0).text(), "0\n".repeat(names.len()));
}

#[test]
fn programs_that_name_the_same_hosts_get_slots_of_their_own() {
    let words = "run --dry-run -H a:2,b:2 -n 2 true : -H a:2,b:2 -n 2 true : -H a:2 -n 1 true";
    assert_eq!(placement(Launch::rankwire(words)), "a a b b a");
}

#[test]
fn ranks_per_host_stay_within_max_slots() {
    with_file("--dry-run --ppn 3", "a max_slots=2").run().expect_error(&["max_slots of a"]);
}
