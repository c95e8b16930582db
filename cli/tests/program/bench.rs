//! Tests of `rankwire bench`, on the real binary. They check results and arithmetic, never speed.

use std::process::{Command, Output, Stdio};

use serde_json::Value;

fn bench(args: &[&str]) -> Output {
    // Ending the launcher ends its ranks.
    let mut command = Command::new("timeout");
    command.args(["120", env!("CARGO_BIN_EXE_rankwire"), "bench"]).args(args);
    command.env("LD_LIBRARY_PATH", rankwire_cuda_standin::library_folder());
    command.stdin(Stdio::null()).output().unwrap()
}

fn succeed(args: &[&str]) -> String {
    let output = bench(args);
    assert!(output.status.success(), "{args:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn every_operation_gives_right_results() {
    let refusal = String::from_utf8(bench(&["none"]).stderr).unwrap();
    let names = refusal.split_once("[possible values: ").unwrap().1.split_once(']').unwrap().0;
    assert!(names.split(", ").count() >= 29, "{names}");
    for name in names.split(", ") {
        let report: Value = serde_json::from_str(&succeed(&[
            name, "-n", "3", "-b", "3000", "-e", "3000", "--json",
        ]))
        .unwrap();
        assert_eq!((&report["operation"], &report["ranks"]), (&name.into(), &3.into()));
        assert_eq!(report["results"][0]["wrong"], 0, "{name}");
    }
}

#[test]
fn the_table_has_a_row_per_size_and_its_columns_agree() {
    let table = succeed(&["allreduce", "-n", "4", "-b", "64K", "-e", "1M", "-f", "4", "--buffer"]);
    let header: Vec<_> = table.lines().nth(1).unwrap().split_whitespace().collect();
    assert_eq!(
        header,
        ["#", "size", "count", "type", "time", "algbw", "busbw", "p50", "p99", "wrong"]
    );
    let rows = table.lines().filter(|line| !line.starts_with('#'));
    let rows: Vec<Vec<f64>> = rows
        .map(|line| line.split_whitespace().filter_map(|cell| cell.parse().ok()).collect())
        .collect();
    assert_eq!(rows.iter().map(|row| row[0]).collect::<Vec<_>>(), [65536.0, 262144.0, 1048576.0]);
    for row in rows {
        let [size, count, time, algbw, busbw, p50, p99, wrong] = row[..] else { panic!("{row:?}") };
        assert_eq!((count * 4.0, wrong), (size, 0.0));
        assert!(
            (algbw - size / time / 1e3).abs() < 0.02 && (busbw - 1.5 * algbw).abs() < 0.02,
            "{row:?}"
        );
        assert!(0.0 < p50 && p50 <= p99);
    }
}

#[test]
fn bad_arguments_are_refused_with_the_remedy() {
    for (args, remedy) in [
        (&["pingpong", "-n", "1"][..], "needs at least 2 ranks"),
        (&["allreduce", "-b", "2M", "-e", "1M"], "give the smaller size first"),
        (&["allreduce", "-b", "lots"], "such as 8, 64K or 16M"),
        (&["allreduce", "-f", "1"], "from 1.01 up"),
        (&["allreduce", "-o", "avg", "-d", "int32"], "applies to floats"),
        (&["allreduce", "-o", "mulsum"], "max, avg, or all"),
        (&["reduce", "-r", "2"], "from 0 to 1"),
    ] {
        let output = bench(args);
        assert!(!output.status.success());
        assert!(String::from_utf8_lossy(&output.stderr).contains(remedy), "{args:?}: {output:?}");
    }
}

#[test]
#[cfg(feature = "cuda")]
fn device_buffers_are_checked_too_on_the_stand_in_driver() {
    for name in ["pingpong", "allreduce", "start-allgather"] {
        let report = succeed(&[name, "--device", "cuda", "-b", "800", "-e", "800", "--json"]);
        let report: Value = serde_json::from_str(&report).unwrap();
        assert_eq!(
            (&report["memory"], &report["results"][0]["wrong"]),
            (&"CudaSlice".into(), &0.into())
        );
    }
    let refusal = bench(&["allgatherv", "--device", "cuda"]);
    assert!(
        !refusal.status.success()
            && String::from_utf8_lossy(&refusal.stderr).contains("host buffers only")
    );
}

#[test]
fn every_type_operator_and_root_gives_right_results() {
    let on_device = cfg!(feature = "cuda").then_some(("allreduce -n 2 --device cuda", 44));
    let cases = [
        ("reduce -n 5 -r all", 220),
        ("exclusive-scan -n 3", 44),
        ("step", 44),
        ("reduce-scatter -n 3 --buffer", 44),
        ("gather -n 3 -r all", 30),
    ];
    for (words, rows) in cases.into_iter().chain(on_device) {
        let words = format!("{words} -o all -d all -w 2 --iters 2 -b 240 -e 240 --json");
        let report: Value =
            serde_json::from_str(&succeed(&Vec::from_iter(words.split(' ')))).unwrap();
        let results = report["results"].as_array().unwrap();
        assert_eq!(results.len(), rows, "{words}");
        assert!(
            results.iter().all(|row| row["wrong"] == 0 && row["iters"] == 2 && row["size"] == 240)
        );
    }
    let table = succeed(&[
        "reduce", "-o", "MAX", "-d", "half", "-r", "1", "--iters", "1", "-b", "8", "-e", "8",
    ]);
    let [heading, _algorithm, row] = table.lines().skip(3).collect::<Vec<_>>()[..] else {
        panic!("{table}")
    };
    assert_eq!(
        (heading, &Vec::from_iter(row.split_whitespace())[..3]),
        ("# max, root 1", &["8", "4", "f16"][..])
    );
}

#[test]
fn another_number_of_ranks_than_the_launchers_is_an_error() {
    let program = env!("CARGO_BIN_EXE_rankwire");
    let words = ["120", program, "run", "-n", "2", program, "bench", "barrier", "-n", "20"];
    let output = Command::new("timeout").args(words).output().unwrap();
    assert!(
        !output.status.success() && String::from_utf8_lossy(&output.stderr).contains("--iters")
    );
}
