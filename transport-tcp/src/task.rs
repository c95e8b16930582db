//! A task that ends with its owner.

use tokio::task::AbortHandle;

pub struct Task(AbortHandle);

impl Task {
    /// Call this on the progress thread.
    pub fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(tokio::spawn(work).abort_handle())
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}
