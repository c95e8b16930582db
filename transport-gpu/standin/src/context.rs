//! What the driver keeps for each device.

/// A device's primary context, which is the only kind.
pub(crate) struct Context {
    pub handle: usize,
    pub ordinal: usize,
    pub retains: usize,
    /// The contexts whose memory its kernels may use.
    pub peers: Vec<usize>,
}
