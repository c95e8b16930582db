//! Hosts on which a build with the `rdma` feature starts, and cannot use it.

use std::{env, fs, io, path::Path, process::Command, thread};

use rankwire_transport_api::link::Transport;
use rankwire_transport_rdma::Rdma;

use crate::ends::{pair, run, settings};

/// Stands in for a libibverbs that lists `COUNT` of Amazon's EFA devices.
const STAND_IN: &str = r#"
    struct device { void *operations[2]; int node_type, transport_type; char name[64]; };
    static struct device efa = { .node_type = 7, .transport_type = 4, .name = "efa_0" };
    static struct device *list[] = { &efa, 0 };
    struct device **ibv_get_device_list(int *count) { *count = COUNT; return list + 1 - COUNT; }
    const char *ibv_get_device_name(struct device *device) { return device->name; }
    void ibv_free_device_list(struct device **list) {}
    int ibv_fork_init(void) { return 0; }
"#;

const NEVER_CALLED: &str = "open_device close_device query_device query_port query_gid query_pkey alloc_pd dealloc_pd \
    reg_mr dereg_mr create_comp_channel destroy_comp_channel create_cq destroy_cq get_cq_event ack_cq_events \
    create_qp modify_qp destroy_qp wc_status_str";

/// Runs the test again with the library that `make` writes, and there expects this refusal.
fn expect_refusal(make: impl FnOnce(&Path), is_bare: bool, phrase: &str) {
    const CHILD: &str = "RDMA_TEST_CHILD";
    if env::var_os(CHILD).is_some() {
        return run(async {
            let rdma = Rdma::verbs();
            let error = rdma.setup(&pair(0, 2, "")).turn(0, Vec::new()).await.unwrap_err();
            assert!(error.to_string().contains(phrase), "{error}");
            let in_kernel =
                fs::read_dir("/sys/class/infiniband").is_ok_and(|mut it| it.next().is_some());
            let is_news = in_kernel || !is_bare;
            assert_eq!(error.kind() != io::ErrorKind::Unsupported, is_news);
            let [finding] = &rdma.inspect(&settings(0, 2, ""))[..] else {
                panic!("not one finding")
            };
            assert!(finding.detail.contains(phrase) && finding.remedy.is_some() == is_news);
        });
    }
    let folder = tempfile::tempdir().unwrap();
    make(&folder.path().join("libibverbs.so.1"));
    let mut child = Command::new(env::current_exe().unwrap());
    child.args([thread::current().name().unwrap(), "--exact", "--nocapture"]);
    let output = child.env(CHILD, "1").env("LD_LIBRARY_PATH", folder.path()).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
}

fn compile(library: &Path, count: usize) {
    let source = library.with_file_name("verbs.c");
    let traps = NEVER_CALLED
        .split_whitespace()
        .map(|name| format!("void ibv_{name}() {{ __builtin_trap(); }}\n"));
    fs::write(&source, STAND_IN.replace("COUNT", &count.to_string()) + &traps.collect::<String>())
        .unwrap();
    let status =
        Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([library, &source]).status();
    assert!(status.unwrap().success());
}

#[test]
fn without_libibverbs() {
    expect_refusal(|library| fs::write(library, "").unwrap(), true, "cannot be loaded");
}

#[test]
fn without_a_device() {
    expect_refusal(|library| compile(library, 0), true, "no device");
}

#[test]
fn without_reliable_connections() {
    expect_refusal(|library| compile(library, 1), false, "no reliable connections");
}
