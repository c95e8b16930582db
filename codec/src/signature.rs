//! What the two ends of a channel compare, to learn whether they mean the same type.

use std::any::type_name;

const LONGEST_NAME: usize = 300;

/// The type of a channel's messages, or of a buffer's elements, across programs.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Signature {
    /// Equal where two ends may talk to each other, in any build.
    pub fingerprint: u64,
    /// The type, for error messages.
    pub description: String,
}

impl Signature {
    /// The fingerprint of every serde type. Their messages describe themselves.
    pub const SERDE: u64 = 0;

    /// That of a `[T]`: the size, the alignment and the name of `T`, which is all that Rust shows.
    ///
    /// The names of crates and modules do not count, since they differ between programs.
    pub fn of_slice<T: bytemuck::Pod>() -> Self {
        let (name, size, alignment) =
            (unqualified(type_name::<T>()), size_of::<T>(), align_of::<T>());
        let fingerprint = fingerprint(format!("{name} {size} {alignment}").bytes());
        let description =
            format!("[{}] (element size {size}, alignment {alignment})", shortened(name));
        Self { fingerprint, description }
    }

    /// That of a serde type.
    pub fn of_serde<T>() -> Self {
        Self { fingerprint: Self::SERDE, description: shortened(unqualified(type_name::<T>())) }
    }
}

/// 64-bit FNV-1a, which is the same in every build. The standard library's hashers may not be.
pub fn fingerprint(bytes: impl IntoIterator<Item = u8>) -> u64 {
    let mix = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    bytes.into_iter().fold(0xcbf2_9ce4_8422_2325, mix)
}

/// Turns `alloc::vec::Vec<app::main::{{closure}}::Job>` into `Vec<Job>`.
fn unqualified(type_name: &str) -> String {
    let mut name = String::new();
    for piece in type_name.split("::") {
        name.truncate(start_of_last_segment(&name));
        name.push_str(piece);
    }
    name
}

/// A segment may end in brackets, as the `<impl Trait for Type>` around a local type does.
fn start_of_last_segment(path: &str) -> usize {
    let mut open = 0usize;
    for (index, character) in path.char_indices().rev() {
        match character {
            '>' | '}' => open += 1,
            '<' | '{' if open > 0 => open -= 1,
            _ if open > 0 || character == '_' || character.is_alphanumeric() => {}
            _ => return index + character.len_utf8(),
        }
    }
    0
}

fn shortened(mut name: String) -> String {
    if name.len() > LONGEST_NAME {
        name.truncate(name.floor_char_boundary(LONGEST_NAME));
        name.push_str("...");
    }
    name
}
