//! The structure of a type as its `Deserialize` sees it: a graph, with cycles if it is recursive.
//!
//! It leaves out what neither changes the bytes nor gives them meaning: the names of containers,
//! newtype wrappers, and the difference between tuples, tuple structs and arrays.

/// An index into [`Schema::nodes`].
pub(super) type NodeId = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    Unit,
    Bool,
    I8,
    I16,
    I32,
    I64,
    I128,
    U8,
    U16,
    U32,
    U64,
    U128,
    F32,
    F64,
    Char,
    Str,
    Bytes,
    Option,
    Seq,
    Map,
    Tuple,
    Struct,
    Enum,
}

impl Kind {
    /// Fingerprints hash these words, so changing one changes the protocol.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Unit => "()",
            Self::Bool => "bool",
            Self::I8 => "i8",
            Self::I16 => "i16",
            Self::I32 => "i32",
            Self::I64 => "i64",
            Self::I128 => "i128",
            Self::U8 => "u8",
            Self::U16 => "u16",
            Self::U32 => "u32",
            Self::U64 => "u64",
            Self::U128 => "u128",
            Self::F32 => "f32",
            Self::F64 => "f64",
            Self::Char => "char",
            Self::Str => "String",
            Self::Bytes => "bytes",
            Self::Option => "Option",
            Self::Seq => "Vec",
            Self::Map => "Map",
            Self::Tuple => "tuple",
            Self::Struct => "struct",
            Self::Enum => "enum",
        }
    }
}

pub(super) struct Node {
    pub kind: Kind,
    /// The names of fields or variants, in order. serde lists their aliases among them.
    pub names: &'static [&'static str],
    /// Fields, variants, the element, or the key and the value.
    pub children: Vec<NodeId>,
    /// Whether `names[i]` is certain to be the name of `children[i]`.
    pub names_line_up: bool,
}

pub(super) struct Schema {
    pub nodes: Vec<Node>,
}

impl Schema {
    pub(super) const ROOT: NodeId = 0;
}
