//! Why a value cannot be carried, and where in it.

use std::fmt::{self, Display, Write};

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// Of a longer path, the inner steps are shown.
const LONGEST_PATH: usize = 16;

/// Why a value cannot be encoded or decoded. It displays with the path to the field.
#[derive(Debug)]
pub struct Error(Box<Details>);

#[derive(Debug)]
struct Details {
    reason: String,
    /// From the inside out.
    path: Vec<String>,
}

impl Error {
    #[cold]
    pub(crate) fn new(reason: impl Display) -> Self {
        Self(Box::new(Details { reason: reason.to_string(), path: Vec::new() }))
    }

    #[cold]
    pub(crate) fn malformed() -> Self {
        Self::new("the bytes are not an encoded value")
    }

    /// The same error, inside a field or a variant.
    #[cold]
    pub(crate) fn in_field(self, name: &[u8]) -> Self {
        self.inside(format_args!(".{}", String::from_utf8_lossy(name)))
    }

    /// The same error, inside an element.
    #[cold]
    pub(crate) fn in_element(self, index: usize) -> Self {
        self.inside(format_args!("[{index}]"))
    }

    fn inside(mut self, step: fmt::Arguments<'_>) -> Self {
        if self.0.path.len() < LONGEST_PATH {
            self.0.path.push(step.to_string());
        }
        self
    }
}

impl Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path: String = self.0.path.iter().rev().map(String::as_str).collect();
        let place = match path.strip_prefix('.').unwrap_or(&path) {
            "" => String::new(),
            path => format!("at `{path}`, "),
        };
        // Names and values are the users' text, and this may reach a terminal.
        place.chars().chain(self.0.reason.chars()).try_for_each(|character| {
            match character.is_control() {
                true => character.escape_default().fmt(formatter),
                false => formatter.write_char(character),
            }
        })
    }
}

impl std::error::Error for Error {}

impl serde::ser::Error for Error {
    fn custom<T: Display>(reason: T) -> Self {
        Self::new(reason)
    }
}

impl serde::de::Error for Error {
    fn custom<T: Display>(reason: T) -> Self {
        Self::new(reason)
    }
}
