//! Handles and futures move between threads and executors.

use std::thread;

use rankwire::{Builder, Error, Exchange, Messages, block_on, prelude::*};

use crate::harness::{in_time, job};

struct Doubler;

impl Actor for Doubler {
    type Message = u32;
    type Reply = u32;

    async fn handle(&mut self, _: usize, number: u32) -> u32 {
        2 * number
    }
}

const _: () = {
    const fn handle<T: Send + Sync + 'static>() {}
    const fn cloneable<T: Clone + Send + Sync + 'static>() {}
    const fn unpin<T: Unpin + Future + Send + Sync + 'static>() {}
    cloneable::<(Comm, Sender<String>, Sender<[f32]>, ActorRef<Doubler>, Error, Builder)>();
    handle::<(Receiver<String>, Receiver<[f32]>, Messages<String>, Running<Doubler>)>();
    handle::<(Buffer<f32>, Grid<3>, Halo<f64>, Exchange<'static, f64>)>();
    unpin::<Pending<Buffer<f32>>>();
    unpin::<Pending<(Vec<f32>, Vec<f32>)>>();
};

#[test]
fn tasks_race_on_a_multi_threaded_runtime_with_a_duplicate_each() {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).build().unwrap();
    job(3, |world| {
        let pool = runtime.handle().clone();
        async move {
            let mut tasks = Vec::new();
            for term in 0..4u32 {
                let comm = world.duplicate().await?;
                tasks.push(pool.spawn(async move {
                    for len in [1, 100_000].repeat(10) {
                        let mut buf = vec![term; len];
                        comm.allreduce_many(&mut [&mut buf[..]], Sum).await?;
                        assert!(buf.iter().all(|&sum| sum == 3 * term));
                    }
                    comm.allgather_values(&term).await
                }));
            }
            for (term, task) in (0..).zip(tasks) {
                assert_eq!(task.await.unwrap()?, [term; 3]);
            }
            Ok(())
        }
    });
}

#[test]
fn plain_threads_need_no_runtime() {
    let program = |world: Comm| {
        let running = world.spawn_actor("doubler", Doubler)?;
        let next = world.actor::<Doubler>((world.rank() + 1) % 3, "doubler")?;
        let doubled = block_on(next.ask(&7))?;
        block_on(next.stop())?;
        block_on(running.stopped())?;
        let sum = block_on(world.allreduce_value(doubled, Sum))?;
        let sums = block_on(world.start_allreduce(vec![sum; 100_000], Sum))?;
        block_on(world.close()).map(|()| sums[99_999])
    };
    let job =
        rankwire::local(
            3,
            |world| async move { thread::spawn(move || program(world)).join().unwrap() },
        );
    assert_eq!(in_time(job).unwrap(), [126; 3]);
}
