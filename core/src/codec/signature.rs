//! What the two ends of a channel compare, to learn whether they mean the same type.

use std::any::type_name;

use super::describe::describe;
use super::fingerprint::{self, Fingerprint};
use super::schema::Schema;

const MAX_DESCRIPTION_BYTES: usize = 1000;
/// Leaves the structure most of the room.
const MAX_NAME_BYTES: usize = 300;

/// The identity of a message type across programs.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Signature {
    /// Equal for types of the same structure, in any build. The order and the names of fields and
    /// variants count, with their aliases; the names of crates, modules and containers do not. A
    /// type that cannot be traced goes by its name without module paths.
    pub fingerprint: u64,
    /// The type's name and structure for error messages, in at most 1,000 bytes.
    pub description: String,
}

impl Signature {
    /// The signature of a `[T]` channel, from the size, alignment and unqualified name of `T`. It
    /// differs from that of every serde type.
    pub fn of_slice<T: bytemuck::Pod>() -> Signature {
        let (name, size, alignment) =
            (unqualified(type_name::<T>()), size_of::<T>(), align_of::<T>());
        let fingerprint =
            Fingerprint::new("slice").text(&name).number(size).number(alignment).finish();
        let name = shortened(name, MAX_NAME_BYTES);
        let description = format!("[{name}] (element size {size}, alignment {alignment})");
        Signature { fingerprint, description }
    }

    pub(super) fn of_serde(type_name: &str, schema: Option<&Schema>) -> Signature {
        let name = unqualified(type_name);
        let Some(schema) = schema else {
            let fingerprint = Fingerprint::new("name").text(&name).finish();
            let description = format!("{} (compared by name)", shortened(name, MAX_NAME_BYTES));
            return Signature { fingerprint, description };
        };
        let mut structure = String::new();
        describe(schema, &mut structure, MAX_DESCRIPTION_BYTES);
        let description = if structure == name {
            name
        } else {
            format!("{} = {structure}", shortened(name, MAX_NAME_BYTES))
        };
        let description = shortened(description, MAX_DESCRIPTION_BYTES);
        Signature { fingerprint: fingerprint::of_schema(schema), description }
    }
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

fn shortened(mut text: String, limit: usize) -> String {
    const ELLIPSIS: &str = "...";
    if text.len() > limit {
        text.truncate(text.floor_char_boundary(limit - ELLIPSIS.len()));
        text.push_str(ELLIPSIS);
    }
    text
}
