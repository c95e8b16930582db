//! The job's secret: from the settings, or from a file that only the user can read.

use std::{
    env, fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use rankwire_base::{
    error::{ErrorKind, Result, error},
    os,
    settings::Settings,
};
use rankwire_transport_api::noise::Key;
use sha2::{Digest, Sha256};

/// What to check when two ranks' secrets differ.
pub(crate) fn remedy() -> String {
    let file = per_user_file().unwrap_or_else(|| "~/.config/rankwire/secret".into());
    format!(
        "Give every rank the same RANKWIRE_SECRET, or leave it unset and copy {} to every host",
        file.display()
    )
}

/// Where the secret is kept when no variable gives one.
pub fn per_user_file() -> Option<PathBuf> {
    let folder =
        env::var_os("XDG_CONFIG_HOME").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    Some(folder.or_else(|| Some(env::home_dir()?.join(".config")))?.join("rankwire").join("secret"))
}

pub(super) fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(io::Error::other)?;
    Ok(bytes)
}

/// The key that a secret of any length stands for.
pub(crate) fn key_of(secret: &str) -> Key {
    Sha256::digest(secret).into()
}

/// A random secret, as text.
pub fn generate() -> io::Result<String> {
    Ok(hex::encode(random::<32>()?))
}

pub(crate) fn of(settings: &Settings) -> Result<String> {
    if let Some(secret) = &settings.secret {
        return Ok(secret.clone());
    }
    let failure = |reason: String| {
        error(ErrorKind::Join, format!("RANKWIRE_SECRET is not set, and {reason}"))
    };
    let path = per_user_file()
        .ok_or_else(|| failure("this user has no home folder to keep one in. Set it".into()))?;
    read_or_create(&path)
        .map_err(|cause| failure(format!("{} cannot be used: {cause}", path.display())))
}

fn read_or_create(path: &Path) -> io::Result<String> {
    if !path.exists() {
        // Ranks race here, perhaps over NFS. A link is atomic, and only the first one succeeds.
        let draft = path.with_extension(&generate()?[..16]);
        let written = os::create_private(&draft)?.write_all(generate()?.as_bytes());
        let linked = written.and_then(|()| fs::hard_link(&draft, path));
        fs::remove_file(&draft)?;
        linked.or_else(|error| if path.exists() { Ok(()) } else { Err(error) })?;
    }
    if !os::is_private(path)? {
        return Err(io::Error::other(format!("other users can read it. {}", os::MAKE_PRIVATE)));
    }
    match fs::read_to_string(path)?.trim() {
        "" => Err(io::Error::other("it is empty. Delete it, and a new one is made")),
        secret => Ok(secret.to_owned()),
    }
}
