//! Running a job under a time limit, and the data and checks that the topics share.

use std::{fmt::Debug, time::Duration};

use bytemuck::Pod;
use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::RwLock;
use rankwire::{
    Builder, Comm, Error, ErrorKind, Result,
    internals::{Algorithm, Tuning, on_hosts, tuned},
};

const TIME_LIMIT: Duration = Duration::from_secs(120);

/// Tests that measure the heap need the process to themselves.
static PROCESS: RwLock<()> = RwLock::new(());

fn run_in_time<T>(future: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(TIME_LIMIT, future).await }).expect("it hangs")
}

pub fn in_time<T>(future: impl Future<Output = T>) -> T {
    let _shared = PROCESS.read();
    run_in_time(future)
}

pub fn job<F>(size: usize, rank: impl Fn(Comm) -> F)
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    job_with(rankwire::builder(), size, rank);
}

pub fn job_with<F>(builder: Builder, size: usize, rank: impl Fn(Comm) -> F)
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    let _shared = PROCESS.read();
    run(builder, size, &|world| rank(world).boxed());
}

/// A job whose collectives take each rank to be on that host.
pub fn job_on<F>(hosts: &[u32], rank: impl Fn(Comm) -> F + Clone + Send + 'static)
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    job(hosts.len(), |world| {
        let (hosts, rank) = (hosts.to_vec(), rank.clone());
        async move {
            let comm = on_hosts(&world, &hosts).await?;
            rank(comm).await
        }
    });
}

pub fn job_alone<F>(size: usize, rank: impl Fn(Comm) -> F)
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    let _exclusive = PROCESS.write();
    run(rankwire::builder(), size, &|world| rank(world).boxed());
}

fn run(builder: Builder, size: usize, rank: &dyn Fn(Comm) -> BoxFuture<'static, Result<()>>) {
    if let Err(error) = run_in_time(builder.local(size, rank)) {
        panic!("a job of {size} failed: {error:?}");
    }
}

pub fn over(transport: &str) -> Builder {
    rankwire::builder().transports(transport)
}

/// The default choice, and each algorithm forced with chunks of `chunk` bytes.
pub fn tunings(chunk: usize) -> Vec<Tuning> {
    let on_hosts =
        Algorithm::ALL.iter().map(|&it| (it, it.name())).filter(|&(it, _)| it != Algorithm::Staged);
    let forced =
        on_hosts.map(|(algorithm, _)| Tuning { algorithm: Some(algorithm), chunk: Some(chunk) });
    [Tuning::default()].into_iter().chain(forced).collect()
}

pub fn forced(comm: &Comm, algorithm: Algorithm, chunk: usize) -> Comm {
    tuned(comm, Tuning { algorithm: Some(algorithm), chunk: Some(chunk) })
}

/// Random bits that any rank can compute for any other.
pub fn noise<T: Pod>(seed: usize, rank: usize, len: usize) -> Vec<T> {
    let mut values = vec![T::zeroed(); len];
    fastrand::Rng::with_seed((seed as u64) << 16 | rank as u64)
        .fill(bytemuck::cast_slice_mut(&mut values));
    values
}

/// Floats of many magnitudes, whose sum depends on the order of its terms.
pub fn rough_floats(rank: usize, len: usize) -> Vec<f32> {
    let spread = |bits: i32| bits as f32 / (1u32 << (bits & 15)) as f32;
    noise(7, rank, len).into_iter().map(spread).collect()
}

/// The serial reduction, in rank order.
pub fn fold<T: Copy>(inputs: &[Vec<T>], combine: impl Fn(T, T) -> T) -> Vec<T> {
    let mut total = inputs[0].clone();
    for input in &inputs[1..] {
        // Tests are not optimised, and this is several times quicker than iterators are then.
        let (total, input, mut index) = (&mut total[..], &input[..], 0);
        while index < total.len() {
            total[index] = combine(total[index], input[index]);
            index += 1;
        }
    }
    total
}

#[track_caller]
pub fn assert_bits<T: Pod>(actual: &[T], expected: &[T], what: impl Debug) {
    assert_eq!(actual.len(), expected.len(), "the length in {what:?}");
    if bytemuck::cast_slice::<T, u8>(actual) == bytemuck::cast_slice::<T, u8>(expected) {
        return;
    }
    let differs = |(a, b): (&T, &T)| bytemuck::bytes_of(a) != bytemuck::bytes_of(b);
    let first = actual.iter().zip(expected).position(differs);
    panic!("element {first:?} of {} is the first wrong one in {what:?}", actual.len());
}

/// Checks that `outcome` is an error of this `kind` whose message has all the `words`.
#[track_caller]
pub fn assert_fails<T>(outcome: Result<T>, kind: ErrorKind, words: &[&str]) -> Error {
    let Err(error) = outcome else { panic!("it succeeded, in place of {kind:?} with {words:?}") };
    assert_eq!(error.kind(), kind, "{error}");
    for word in words {
        assert!(error.to_string().contains(word), "{word:?} is missing from: {error}");
    }
    error
}

/// Blocks the thread, and with it the rank's whole runtime, until `condition` holds.
pub fn block_until(condition: impl Fn() -> bool) {
    let deadline = std::time::Instant::now() + TIME_LIMIT;
    while !condition() {
        assert!(std::time::Instant::now() < deadline, "it does not advance by itself");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// The sizes of the groups to try. `tests/slow model` takes those that the usual run leaves out.
pub fn sizes() -> Vec<usize> {
    let is_usual = |size: &usize| matches!(size, 1..=8 | 11 | 17);
    let wants_rest = std::env::var_os("MODEL_OTHER_SIZES").is_some();
    (1..=17).filter(|size| is_usual(size) != wants_rest).collect()
}
