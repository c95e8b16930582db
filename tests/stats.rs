//! `Comm::stats`.

use std::{thread, time::Duration};

use rankwire::{Result, prelude::*};

fn job<F>(stats: bool, rank: impl Fn(Comm) -> F)
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let ranks = rankwire::builder().stats(stats).local(2, rank);
    let limited = async { tokio::time::timeout(Duration::from_secs(60), ranks).await };
    runtime.block_on(limited).expect("it hangs").unwrap();
}

/// Such as `"barrier 2, send 1"`.
fn counts(group: &Comm) -> String {
    let stats = group.stats();
    let counts = stats.iter().map(|(name, latencies)| format!("{name} {}", latencies.count()));
    counts.collect::<Vec<_>>().join(", ")
}

#[test]
fn nothing_is_recorded_while_they_are_off() {
    job(false, |world| async move {
        world.barrier().await?;
        let stats = world.stats();
        assert!(!stats.is_enabled() && stats.get("barrier").is_none());
        assert!(stats.to_string().contains("RANKWIRE_STATS=1"), "{stats}");
        Ok(())
    });
}

#[test]
fn each_group_counts_its_own_calls() {
    job(true, |world| async move {
        let copy = world.duplicate().await?;
        let (tx, rx) = copy.channel::<u8>("numbers")?;
        for _ in 0..3 {
            world.allreduce_value(1, Sum).await?;
            tx.send(1 - world.rank(), &1).await?;
            rx.recv().await?;
        }
        copy.start_allreduce(vec![1], Sum).await?;
        world.agree(true).await?;
        assert_eq!(counts(&world), "agree 1, allreduce 3, duplicate 1");
        assert_eq!(counts(&copy), "allreduce 1, recv 3, send 3");
        Ok(())
    });
}

#[test]
fn a_slow_call_shows_in_the_tail_and_in_the_table() {
    const PAUSE: Duration = Duration::from_millis(200);
    job(true, |world| async move {
        for round in 0..10 {
            let barrier = world.barrier();
            if round == 0 {
                thread::sleep(PAUSE);
            }
            barrier.await?;
        }
        let stats = world.stats();
        let barriers = stats.get("barrier").unwrap();
        let (shortest, longest) = (barriers.quantile(0.0), barriers.quantile(1.0));
        assert!(shortest < PAUSE && PAUSE <= longest, "{stats}");
        assert!(PAUSE / 11 < barriers.mean() && barriers.mean() < longest, "{stats}");
        let table = stats.to_string();
        let rows: Vec<Vec<_>> = table.lines().map(|row| row.split_whitespace().collect()).collect();
        assert_eq!(rows[0], ["operation", "calls", "p50", "p99", "max"]);
        assert_eq!(
            [rows[1][0], rows[1][1], rows[1][4]],
            ["barrier", "10", &format!("{longest:.1?}")]
        );
        Ok(())
    });
}

struct Echo;

impl Actor for Echo {
    type Message = u8;
    type Reply = u8;

    async fn handle(&mut self, _from: usize, number: u8) -> u8 {
        number
    }
}

#[test]
fn an_actors_idle_time_is_not_counted_as_a_receive() {
    job(true, |world| async move {
        let _running = world.spawn_actor("echo", Echo)?;
        world.actor::<Echo>(1 - world.rank(), "echo")?.ask(&1).await?;
        world.barrier().await?;
        let stats = world.stats();
        assert_eq!(stats.get("ask").unwrap().count(), 1);
        assert!(stats.get("recv").is_none(), "{stats}");
        Ok(())
    });
}
