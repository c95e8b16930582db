//! `rankwire status`. Other tests' jobs run meanwhile, so each names its own, by root or by directory.

use std::{env, fs, process};

use rankwire::{Comm, Result};
use rustix::process::{Signal, kill_process};
use serde_json::{Value, json};

use crate::harness::{Finished, Launch, Running, wait_until};
use crate::run::ranks::{Echo, assert_site, compute_until, job, line_of};

const SAVE_ROOT: &str = "echo $RANKWIRE_ROOT > root; await go";

fn status(words: &str) -> Launch {
    Launch::rankwire(&format!("status {words}"))
        .with(|command| command.env_remove("RANKWIRE_ROOT").env_remove("RANKWIRE_SECRET"))
}

fn parse(status: Finished) -> Value {
    serde_json::from_slice(&status.expect_code(0).stdout).unwrap()
}

/// Asks until the answer is `ready`, since nothing else tells that a rank has begun to wait.
fn await_survey(root: &str, ready: impl Fn(&Value) -> bool) -> Value {
    let mut survey = Value::Null;
    wait_until("the job to settle", || {
        survey = parse(status(&format!("--json --root {root}")).run());
        ready(&survey["ranks"])
    });
    survey
}

fn save_root() {
    fs::write("root", env::var("RANKWIRE_ROOT").unwrap() + "\n").unwrap();
}

/// Rank 0 sends 1000 bytes and computes. Rank 1 waits for more.
async fn send_and_compute(world: &Comm) -> Result<()> {
    let (tx, rx) = world.channel::<[u8]>("bytes")?;
    if world.rank() == 0 {
        tx.send(1, &[0; 1000]).await?;
        compute_until("go");
        tx.send(1, &[1]).await
    } else {
        rx.recv_from(0).await?;
        let second = rx.recv_from(0);
        save_root();
        second.await.map(drop)
    }
}

fn release(job: Running) {
    job.create("go");
    job.finish().expect_code(0);
}

#[test]
fn waits_bytes_and_transports_are_shown_as_text_and_as_json() {
    for transport in ["shm", "tcp"] {
        let job = job("-n 2", send_and_compute);
        let job = job.with(|command| command.env("RANKWIRE_TRANSPORTS", transport)).start();
        let root = job.await_line("root");
        let survey = await_survey(&root, |ranks| ranks[0]["waits"] == json!([]));
        let [sender, receiver] = &survey["ranks"].as_array().unwrap()[..] else {
            panic!("{survey}")
        };
        let link = |rank, sent| json!([{"rank": rank, "transport": transport, "bytes_sent": sent, "bytes_read": 0}]);
        assert_eq!((&sender["peers"], &receiver["peers"]), (&link(1, 1000), &link(0, 0)));
        assert_site(sender["last_call"].as_str().unwrap(), "send(1, &[0; 1000])");
        let wait = &receiver["waits"][0];
        assert_eq!(
            (&wait["call"], &wait["rank"]),
            (&json!("recv on channel \"bytes\""), &json!(0))
        );
        assert_site(wait["site"].as_str().unwrap(), "recv_from(0);");
        assert_eq!(survey.get("cycle"), Some(&Value::Null));

        let shown = status(&format!("--root {root}")).run().expect_code(0);
        let text = shown.text();
        assert!(line_of(text, 0).contains("its last was send at"), "{text}");
        assert!(line_of(text, 1).contains("for rank 0 in recv on channel \"bytes\""), "{text}");
        assert!(text.contains(&format!("to rank 1 over {transport}: 1000 bytes sent\n")), "{text}");
        assert!(text.ends_with("They come down to rank 0.\n"), "{text}");
        release(job);
    }
}

#[test]
fn the_job_in_this_directory_is_found_with_its_secret_and_others_are_offered() {
    let job = job("-n 2", send_and_compute).start();
    let other = Launch::script("-n 1", SAVE_ROOT).start();
    let roots = [&job, &other].map(|job| job.await_line("root"));

    let found = status("")
        .with(|command| command.current_dir(job.path("")).env("RANKWIRE_SECRET", "exported"));
    assert_site(line_of(found.run().expect_code(0).text(), 1), "recv_from(0);");

    let refusal = status("").run().expect_code(1).stderr;
    assert!(refusal.contains("several jobs"), "{refusal}");
    assert!(roots.iter().all(|root| refusal.contains(&format!("--root {root} "))), "{refusal}");
    release(job);
    release(other);
}

#[test]
fn a_wrong_secret_is_refused_and_the_job_goes_on() {
    let job = job("-n 2", send_and_compute).start();
    let root = job.await_line("root");
    let refused = status(&format!("--root {root}"))
        .with(|command| command.env("RANKWIRE_SECRET", "wrong"))
        .run();
    assert_eq!(refused.text(), "");
    refused.expect_error(&[&root, "another secret", "RANKWIRE_SECRET"]);
    release(job);
}

#[test]
fn an_address_without_a_job_is_an_error() {
    // The launcher keeps the port from everyone else, and its script never listens there.
    let holder = Launch::script("-n 1", SAVE_ROOT).start();
    let root = holder.await_line("root");
    status(&format!("--root {root}")).run().expect_error(&[&root, "nothing listens there"]);
    status("--root no-port").run().expect_error(&["no-port", "host:port"]);
    release(holder);
}

#[test]
fn ranks_that_left_or_died_are_told_apart() {
    let job = job("-n 6 --keep-going", async |world| {
        fs::write(format!("pid{}", world.rank()), format!("{}\n", process::id())).unwrap();
        if world.rank() == 0 {
            save_root();
        }
        // Rank 0 has no link to rank 3, so only others hear that it leaves.
        if world.rank() != 3 {
            compute_until("go");
        }
        Ok(())
    })
    .start();
    kill_process(job.await_pid("pid5"), Signal::KILL).unwrap();
    let root = job.await_line("root");
    await_survey(&root, |ranks| {
        let states = (0..6).map(|rank| &ranks[rank]["state"]);
        states.eq(&["running", "running", "running", "left", "running", "lost"])
    });
    let shown = status(&format!("--root {root}")).run().expect_code(0);
    assert!(line_of(shown.text(), 3).ends_with("has left the job"), "{}", shown.text());
    assert!(line_of(shown.text(), 5).ends_with("is lost"), "{}", shown.text());
    release(job);
}

#[test]
fn an_actors_replies_do_not_hide_the_programs_last_call() {
    let job = job("-n 2", async |world| {
        let _running = world.spawn_actor("echo", Echo)?;
        world.barrier().await?;
        if world.rank() == 1 {
            world.actor::<Echo>(0, "echo")?.ask(&1).await?;
            save_root();
        }
        compute_until("go");
        Ok(())
    })
    .start();
    let survey = await_survey(&job.await_line("root"), |ranks| ranks[0]["waits"] == json!([]));
    assert_site(survey["ranks"][0]["last_call"].as_str().unwrap(), "barrier()");
    release(job);
}
