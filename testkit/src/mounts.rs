//! Giving one rank its own view of a file or a folder.

/// A wrapper that runs its command with `source` mounted over `target`, for that process alone.
pub fn with_mounted<'a>(source: &'a str, target: &'a str) -> [&'a str; 8] {
    const SCRIPT: &str = r#"mount --bind "$1" "$2" && shift 2 && exec "$@""#;
    ["unshare", "--mount", "sh", "-c", SCRIPT, "sh", source, target]
}
