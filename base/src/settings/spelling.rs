//! Telling a misspelt setting from a variable that is none of ours.

use super::{NAMES, PREFIX};

/// Getting one of these wrong is worse than a refusal to start.
const PROTECTIONS: [&str; 3] = ["ENCRYPT", "VERIFY", "SECRET"];

fn letters(name: &str) -> String {
    name.chars().filter(char::is_ascii_alphanumeric).map(|it| it.to_ascii_uppercase()).collect()
}

/// The setting, without its prefix, that is most like `name`.
pub(super) fn nearest(name: &str) -> &'static str {
    let distance = |known: &&str| strsim::damerau_levenshtein(known, name);
    NAMES.iter().copied().min_by_key(distance).unwrap_or_default()
}

/// The setting that the variable `name`, which is none, was surely meant to be.
pub(super) fn meant_by(name: &str, value: &str) -> Option<&'static str> {
    // Kubernetes sets such variables for a service whose name starts with `rankwire`.
    let is_service = name.contains("_SERVICE_") || name.contains("_PORT_") || value.contains("://");
    if is_service || name.len() > 64 || value.trim().is_empty() {
        return None;
    }
    let (name, prefix) = (letters(name), letters(PREFIX));
    let distance =
        |known: &str| strsim::damerau_levenshtein(&name, &(prefix.clone() + &letters(known)));
    if !name.starts_with(&prefix) {
        // This runs for every variable, and those of other programs must pass.
        return NAMES.iter().copied().find(|known| name.starts_with('R') && distance(known) <= 1);
    }
    let closest = NAMES.iter().copied().min_by_key(|known| distance(known));
    let is_typo = |known: &&str| distance(known) <= if known.len() > 4 { 2 } else { 1 };
    closest.filter(is_typo).or_else(|| {
        let rest = name.strip_prefix(&prefix).filter(|rest| rest.len() > 3)?;
        let shares_a_stem = |known: &&str| {
            let stem = letters(known);
            rest.starts_with(&stem)
                || stem.starts_with(rest)
                || stem.ends_with(rest)
                || PROTECTIONS.contains(known) && rest.contains(&stem)
        };
        NAMES.iter().copied().find(shares_a_stem)
    })
}

#[cfg(test)]
mod tests {
    use super::meant_by;

    #[test]
    fn near_misses_are_matched_and_other_variables_are_left_alone() {
        for (name, meant) in [
            ("RANKWIRE_ENCRYPTION", Some("ENCRYPT")),
            ("RANKWIRE_ENCYRPT", Some("ENCRYPT")),
            ("RANKWIRE_USE_ENCRYPTION", Some("ENCRYPT")),
            ("rankwire_encrypt", Some("ENCRYPT")),
            ("RANK_WIRE_ENCRYPT", Some("ENCRYPT")),
            ("RANKWRIE_VERIFY", Some("VERIFY")),
            ("RANKWIRE_TRANSPORT", Some("TRANSPORTS")),
            ("RANKWIRE_PEERTIMEOUT", Some("PEER_TIMEOUT")),
            ("RANKWIRE_TIMEOUT", Some("JOIN_TIMEOUT")),
            ("RANKWIRE_LOG_LEVEL", Some("LOG")),
            ("RANKWIRE_PORT", Some("PORTS")),
            ("RANKWIRE_HOME", None),
            ("RANKWIRE_TEST_RANK", None),
            ("RANKWIRE_JOB_SERVICE_HOST", None),
            ("RANK", None),
            ("RANK_REPORTS", None),
            ("WORLD_SIZE", None),
        ] {
            assert_eq!(meant_by(name, "1"), meant, "{name}");
        }
        assert_eq!(meant_by("RANKWIRE_PORT", "tcp://10.0.0.1:80"), None);
    }
}
