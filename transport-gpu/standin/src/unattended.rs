//! The thread that runs kernels which wait for the host or for a peer, as a device would by itself.

use std::{
    sync::LazyLock,
    thread::{self, Thread},
};

use crate::{
    driver::{Driver, driver},
    queues::{BETWEEN_PASSES, Mark},
    settings::SETTINGS,
    status::Result,
};

/// Has the work before `mark` run, although nothing waits for it.
pub(crate) fn see_to(driver: &mut Driver, mark: Mark) {
    static THREAD: LazyLock<Thread> = LazyLock::new(|| thread::spawn(serve).thread().clone());
    driver.unattended.push(mark);
    THREAD.unpark();
}

fn serve() -> Result {
    loop {
        let mut driver = driver()?;
        let mut marks = std::mem::take(&mut driver.unattended);
        marks.retain(|&mark| driver.run(mark).is_err());
        let is_idle = marks.is_empty();
        driver.unattended = marks;
        drop(driver);
        if is_idle { thread::park() } else { thread::sleep(BETWEEN_PASSES) }
    }
}

/// Comes before a call that a real driver may hold up until the running kernels have ended.
pub(crate) fn may_synchronize() -> Result {
    while SETTINGS.synchronizing_calls && !driver()?.unattended.is_empty() {
        thread::sleep(BETWEEN_PASSES);
    }
    Ok(())
}
