//! Secrets that the two ends of a pair work out alike.

use hmac::{Hmac, Mac};
use sha2::Sha256;

/// HMAC-SHA-256 of `purpose` and `detail`, under a pair's key.
pub fn derive(key: &[u8; 32], purpose: &str, detail: &[u8]) -> [u8; 32] {
    let mut block = hmac::digest::Key::<Hmac<Sha256>>::default();
    block[..key.len()].copy_from_slice(key);
    let mac = <Hmac<Sha256> as Mac>::new(&block);
    mac.chain_update(purpose).chain_update([0]).chain_update(detail).finalize().into_bytes().into()
}
