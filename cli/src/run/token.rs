//! Unguessable names.

use anyhow::{Result, anyhow};

/// `BYTES` bytes of the system's randomness, in hexadecimal.
pub fn random_hex<const BYTES: usize>() -> Result<String> {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes).map_err(|error| anyhow!("cannot get random bytes: {error}"))?;
    Ok(hex::encode(bytes))
}
