//! `--example` and `--bin`, in a small workspace.

use crate::harness::Launch;

const WORKSPACE: &str = r#"
    workspace = { members = ["demos"], default-members = [".", "demos"] }
    package = { name = "solver", edition = "2024" }
"#;
const DEMOS: &str = r#"package = { name = "demos", edition = "2024" }"#;
const PROGRAM: &str = r#"fn main() {
    let args: Vec<_> = std::env::args().skip(1).collect();
    println!("{} {args:?} debug={}", env!("CARGO_CRATE_NAME"), cfg!(debug_assertions));
}"#;

fn in_workspace(words: &str) -> Launch {
    Launch::rankwire(words)
        .write("Cargo.toml", WORKSPACE)
        .write("src/main.rs", PROGRAM)
        .write("demos/Cargo.toml", DEMOS)
        .write("demos/examples/train.rs", PROGRAM)
        // A caching compiler wrapper would leave its server behind.
        .with(|command| command.env("CARGO_TARGET_DIR", "built elsewhere").env("RUSTC_WRAPPER", ""))
}

#[test]
fn an_example_of_a_default_member_is_built_once_in_release_mode() {
    let job = in_workspace("run -n 2 --example train -- --epochs 3").run().expect_code(0);
    assert_eq!(job.sorted_lines(), [r#"train ["--epochs", "3"] debug=false"#; 2]);
    assert_eq!(job.stderr.matches("Finished").count(), 1, "{}", job.stderr);
}

#[test]
fn a_binary_is_built_and_run() {
    let job = in_workspace("run -n 2 --bin solver").run().expect_code(0);
    assert_eq!(job.sorted_lines(), ["solver [] debug=false"; 2]);
}

#[test]
fn an_unknown_example_is_an_error() {
    in_workspace("run -n 2 --example trian")
        .run()
        .expect_error(&["example `trian`", "lists the choices"]);
}

#[test]
fn a_compile_error_is_shown() {
    let job =
        in_workspace("run -n 2 --bin solver").write("src/main.rs", "fn main() { undefined }").run();
    assert!(job.stderr.contains("cannot find value `undefined`"), "{}", job.stderr);
    job.expect_error(&["could not build the bin `solver`"]);
}

#[test]
fn a_missing_cargo_is_an_error() {
    let launch = in_workspace("run -n 2 --example train")
        .with(|command| command.env_remove("CARGO").env("PATH", "."));
    launch.run().expect_error(&["needs Cargo", "rustup.rs"]);
}
