//! Having a window's elements back after `open` or `close` has failed.

use std::error;

use bytemuck::Pod;

use derive_more::{Debug, Display};

use super::Window;
use crate::Error;

/// The failure of [`Window::open_or_recover`] or [`Epoch::close_or_recover`](super::Epoch::close_or_recover).
///
/// `?` turns it into its [`Error`].
#[derive(Debug, Display)]
#[display("{error}")]
#[non_exhaustive]
#[debug("{error:?}")]
pub struct Recovered<T> {
    /// Why the call failed.
    pub error: Error,
    /// A copy of this rank's elements, since a rank that was given up might still write to the window.
    ///
    /// Each access since the last fence may be in it whole, in part or not at all. It is `None` if
    /// there is no memory for it, or its device has failed.
    pub elements: Option<Vec<T>>,
}

impl<T: Pod + Send + Sync, S: Send + Sync> Window<T, S> {
    pub(super) async fn recover(self, error: Error) -> Recovered<T> {
        let copying = async {
            let mut elements = bytemuck::try_zeroed_vec(self.member.len()).ok()?;
            self.member.group().check_process().ok()?;
            self.member.set_open(true).await.ok()?;
            self.member.read_here(0, bytemuck::cast_slice_mut(&mut elements)).await.ok()?;
            Some(elements)
        };
        Recovered { error, elements: copying.await }
    }
}

impl<T> From<Recovered<T>> for Error {
    fn from(recovered: Recovered<T>) -> Self {
        recovered.error
    }
}

impl<T> error::Error for Recovered<T> {}
