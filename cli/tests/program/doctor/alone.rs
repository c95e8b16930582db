//! The report on one host.

use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::{fs, io};

use crate::doctor::reading::*;
use crate::harness::Launch;

fn doctor(variables: &[(&str, &str)]) -> Launch {
    Launch::rankwire("doctor --json").with(|command| command.envs(variables.iter().copied()))
}

#[test]
fn a_sound_host_shows_its_limits_and_settings_but_no_secret() {
    let script = "ulimit -Sn 200; ulimit -l 48
        RANKWIRE_SECRET=hush RANKWIRE_BUFFER=3M RANKWIRE_ALGORITHM=ring $0 doctor --json";
    let host = report(Launch::shell(script).run(), 0);
    for (subject, words) in [
        ("lo", "127.0.0.1/8"),
        ("descriptors", "200, which"),
        ("locked memory", "48 KiB"),
        ("RANKWIRE_BUFFER", "3 MiB"),
        ("RANKWIRE_ALGORITHM", "ring"),
        ("RANKWIRE_JOIN_TIMEOUT", "120s (default)"),
        ("secret", "RANKWIRE_SECRET"),
        ("memfd", "can be made and mapped"),
        ("Unix socket", "passes descriptors"),
        ("IPv4", "can listen"),
    ] {
        expect_words(&finding(&host, subject)["detail"], &[words]);
        assert!(finding(&host, subject)["remedy"].is_null(), "{subject}");
    }
    assert!(!host.to_string().contains("hush"));
}

#[test]
fn every_bad_setting_is_named_and_fails() {
    let bad = [
        ("RANKWIRE_PORTS", "9-1", "a range of ports"),
        ("RANKWIRE_VERIFY", "maybe", "1 or 0"),
        ("RANKWIRE_INTERFACES", "nowhere0", "nowhere0 matches no address"),
        ("RANKWIRE_TRANSPORTS", "gpu", "no transport"),
    ];
    let host = report(doctor(&bad.map(|(name, value, _)| (name, value))).run(), 1);
    for (name, _, words) in bad {
        expect_words(&finding(&host, name)["detail"], &[words]);
        assert!(finding(&host, name)["remedy"].is_string());
    }
    let host = report(doctor(&[("RANKWIRE_PORT", "1")]).run(), 1);
    expect_words(&finding(&host, "misspelt")["detail"], &["RANKWIRE_PORTS"]);
    let host = report(doctor(&[("RANKWIRE_HOME", "1")]).run(), 0);
    expect_words(&finding(&host, "unknown")["detail"], &["RANKWIRE_HOME", "no effect"]);
}

#[test]
fn refused_calls_are_found_by_trying_them() {
    for (call, subject) in [
        (libc::SYS_memfd_create, "memfd"),
        (libc::SYS_process_vm_readv, "peers' memory"),
        (libc::SYS_listen, "Unix socket"),
        (libc::SYS_listen, "IPv4"),
    ] {
        let host = report(refusing(doctor(&[]), call).run(), 0);
        expect_words(&finding(&host, subject)["detail"], &["Operation not permitted"]);
        assert!(finding(&host, subject)["remedy"].is_string(), "{subject}");
    }
}

#[test]
fn few_descriptors_and_busy_ports_have_remedies() {
    let busy = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = busy.local_addr().unwrap().port();
    let script = format!("ulimit -n 64; RANKWIRE_PORTS={port} $0 doctor --json");
    let host = report(Launch::shell(&script).run(), 0);
    expect_words(&finding(&host, "descriptors")["remedy"], &["ulimit -Hn"]);
    expect_words(&finding(&host, "ports")["detail"], &["0 of the 1"]);
    expect_words(&finding(&host, "ports")["remedy"], &["Widen RANKWIRE_PORTS"]);
}

#[test]
fn the_secret_file_is_judged_and_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("rankwire/secret");
    let variables = [("XDG_CONFIG_HOME", folder.path().to_str().unwrap()), ("RANKWIRE_SECRET", "")];
    let remedy = || finding(&report(doctor(&variables).run(), 0), "secret")["remedy"].clone();
    assert!(remedy().is_null() && !path.exists());
    fs::create_dir(path.parent().unwrap()).unwrap();
    for (text, mode, words) in [("x", 0o644, "chmod 600"), ("\n", 0o600, "Delete it")] {
        fs::write(&path, text).unwrap();
        fs::set_permissions(&path, PermissionsExt::from_mode(mode)).unwrap();
        expect_words(&remedy(), &[words]);
    }
    fs::write(&path, "x").unwrap();
    assert!(remedy().is_null());
}

#[test]
fn a_closed_pipe_ends_it_quietly() {
    for words in ["doctor", "doctor --json"] {
        let (_, writer) = io::pipe().unwrap();
        let finished = Launch::rankwire(words).with(|command| command.stdout(writer)).run();
        assert_eq!(finished.expect_code(0).stderr, "");
    }
}
