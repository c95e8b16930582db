//! The shipped manifest, on a real API server and Job controller.
//!
//! There is no kubelet and no cluster DNS. The test plays both: it runs each pod that the controller
//! has created as a process on a test host, with that pod's variables and name.

use std::fs::File;
use std::io::Write;

use serde_json::Value;

use crate::harness::wait_until;
use crate::launchers::testbed::{HOSTS, Testbed, installed, on_two_hosts};
use crate::run::reports::Reports;

const MANIFEST: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/kubernetes-job.yaml");

/// Starts a control plane on loopback, and returns a function that runs `kubectl`.
fn start_control_plane(testbed: &Testbed) -> impl Fn(&str) -> Result<String, String> {
    let programs = installed("kubernetes").join("bin");
    let setting =
        format!("export PATH='{}':$PATH HOME=$PWD KUBECONFIG=$PWD/kubeconfig", programs.display());
    testbed.shell(
        "login",
        &format!(
            "{setting}; openssl genrsa -out accounts.key 2048; token=$(openssl rand -hex 16)
            echo $token,admin,1,system:masters > tokens
            kubectl config set-cluster test --server https://127.0.0.1:6443 --certificate-authority $PWD/certs/apiserver.crt
            kubectl config set-credentials admin --token $token
            kubectl config set-context test --cluster test --user admin; kubectl config use-context test"
        ),
    );
    testbed.serve(
        "login",
        &format!("{setting}; exec etcd --data-dir etcd --unsafe-no-fsync --log-level error"),
    );
    testbed.serve(
        "login",
        &format!(
            "{setting}; exec kube-apiserver --etcd-servers http://127.0.0.1:2379 --bind-address 127.0.0.1 \
             --advertise-address 10.77.0.254 --cert-dir certs --token-auth-file tokens \
             --service-account-issuer test --service-account-key-file accounts.key \
             --service-account-signing-key-file accounts.key --service-cluster-ip-range 10.78.0.0/24 \
             --disable-admission-plugins ServiceAccount"
        ),
    );
    let controller = format!(
        "{setting}; exec kube-controller-manager --kubeconfig kubeconfig --controllers job --leader-elect=false --secure-port 0"
    );
    let kubectl =
        move |words: &str| testbed.try_shell("login", &format!("{setting}; kubectl {words}"));
    wait_until("the API server", || {
        std::thread::sleep(std::time::Duration::from_millis(500));
        kubectl("get namespace default").is_ok()
    });
    testbed.serve("login", &controller);
    kubectl
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is no text"))
}

/// What a kubelet would make of an entry in a container's `env`.
fn value_of(entry: &Value, pod: &Value, secret: impl Fn(&str, &str) -> String) -> String {
    let source = &entry["valueFrom"];
    if let Some(path) = source["fieldRef"]["fieldPath"].as_str() {
        let (kind, key) = path.strip_prefix("metadata.").unwrap().split_once("['").unwrap();
        text(&pod["metadata"][kind][key.trim_end_matches("']")]).to_owned()
    } else if let Some(name) = source["secretKeyRef"]["name"].as_str() {
        secret(name, text(&source["secretKeyRef"]["key"]))
    } else {
        text(&entry["value"]).to_owned()
    }
}

#[test]
#[ignore = "needs root and Kubernetes"]
fn the_shipped_manifest_is_accepted_and_its_pods_form_a_job() {
    on_two_hosts(|testbed| {
        let kubectl = start_control_plane(testbed);
        let get = |what: &str| -> Value {
            serde_json::from_str(&kubectl(&format!("get {what} -o json")).unwrap()).unwrap()
        };
        std::fs::copy(MANIFEST, testbed.path("job.yaml")).unwrap();
        testbed.shell("login", "sed s/completionMode/completionMood/ job.yaml > typo.yaml");
        assert!(
            kubectl("apply --dry-run=server -f typo.yaml").unwrap_err().contains("completionMood")
        );
        kubectl(r#"create secret generic solver --from-literal=secret="$(openssl rand -hex 32)""#)
            .unwrap();
        kubectl("apply --validate=strict --warnings-as-errors -f job.yaml").unwrap();

        let service = get("service solver");
        assert_eq!(service["spec"]["clusterIP"], "None");
        let selector = service["spec"]["selector"].as_object().unwrap().iter();
        let selector: Vec<_> =
            selector.map(|(label, value)| format!("{label}={}", text(value))).collect();
        let selected = || {
            get(&format!("pods --sort-by .spec.hostname -l {}", selector.join(",")))["items"]
                .as_array()
                .unwrap()
                .clone()
        };
        wait_until("four pods behind the Service", || selected().len() == 4);

        let reports = Reports::new();
        let secret = |name: &str, key: &str| {
            kubectl(&format!(
                "get secret {name} -o 'go-template={{{{.data.{key} | base64decode}}}}'"
            ))
            .unwrap()
        };
        let mut ranks = Vec::new();
        // Rank 0 comes last, so the others look up its name before it exists.
        for (index, pod) in selected().iter().enumerate().rev() {
            assert_eq!(pod["spec"]["subdomain"], service["metadata"]["name"]);
            let name =
                format!("{}.{}", text(&pod["spec"]["hostname"]), text(&pod["spec"]["subdomain"]));
            let mut names = File::options().append(true).open("/etc/hosts").unwrap();
            writeln!(names, "10.77.0.{} {name}", index % 2 + 1).unwrap();
            let mut launch = testbed.launch_on(HOSTS[index % 2]);
            for entry in pod["spec"]["containers"][0]["env"].as_array().unwrap() {
                launch.command.env(text(&entry["name"]), value_of(entry, pod, secret));
            }
            ranks.push(launch.with(|command| command.args(reports.rank())).start());
        }
        ranks.into_iter().for_each(|rank| drop(rank.settle().expect_code(0)));
        let found = reports.read(4);
        let found: Vec<_> = found.iter().map(|report| (&*report.host, report.local_rank)).collect();
        // Kubernetes tells no local rank, so it is counted once the job has formed.
        assert_eq!(found, [("h1", [0, 0]), ("h2", [0, 0]), ("h1", [0, 1]), ("h2", [0, 1])]);
    });
}
