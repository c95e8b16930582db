//! The start of a `.npy` file, as NumPy's `numpy.lib.format` describes it.

use std::any::type_name;

use rankwire_collectives::kernel::ElementType::*;

use crate::Numeric;

const MAGIC: &[u8] = b"\x93NUMPY";
const ALIGNMENT: usize = 64;
/// NumPy reads no longer header by default.
pub(super) const LONGEST: usize = 12 + 10_000;

/// An array of plain numbers.
#[derive(Clone)]
pub(super) struct Header {
    /// As in `f8`, without the byte order.
    code: String,
    shape: Vec<usize>,
    /// The size of what the byte order applies to.
    pub word: usize,
}

/// What a file's header says beyond that.
pub(super) struct Stored {
    pub data_start: u64,
    pub is_big_endian: bool,
}

/// NumPy's own name for a type, such as `float64`.
fn dtype(code: &str) -> String {
    let kinds = [("f", "float"), ("i", "int"), ("u", "uint"), ("c", "complex")];
    let name = kinds.iter().find_map(|(letter, kind)| {
        Some(format!("{kind}{}", 8 * u32::from(code.strip_prefix(letter)?.parse::<u8>().ok()?)))
    });
    name.unwrap_or_else(|| if code == "b1" { "bool".into() } else { format!("type {code:?}") })
}

impl Header {
    /// The axes of an element that is an array follow those of `shape`.
    pub fn of<T: Numeric>(shape: &[usize]) -> Result<Self, String> {
        let (number, mut shape) = (T::RANKWIRE_ELEMENT, shape.to_vec());
        let kind = match (number, T::RANKWIRE_IS_COMPLEX) {
            (F32 | F64, true) => 'c',
            (F16 | F32 | F64, false) => 'f',
            (I8 | I16 | I32 | I64 | Isize, false) => 'i',
            (U8 | U16 | U32 | U64 | Usize, false) => 'u',
            _ => {
                return Err(format!(
                    "NumPy has no type for {}. Convert the elements to one that it has, such as f32",
                    type_name::<T>()
                ));
            }
        };
        T::rankwire_axes(&mut shape);
        let code = format!("{kind}{}", number.size() << u8::from(T::RANKWIRE_IS_COMPLEX));
        Ok(Self { code, shape, word: number.size() })
    }

    pub fn encode(&self) -> Vec<u8> {
        let axes: String = self.shape.iter().map(|len| format!("{len}, ")).collect();
        let order = if self.word == 1 { '|' } else { '<' };
        let text = format!(
            "{{'descr': '{order}{}', 'fortran_order': False, 'shape': ({axes}), }}",
            self.code
        );
        let len = (10 + text.len() + 1).next_multiple_of(ALIGNMENT) - 10;
        [MAGIC, &[1, 0], &(len as u16).to_le_bytes(), format!("{text:0$}\n", len - 1).as_bytes()]
            .concat()
    }

    /// Checks that a file which begins with `start` holds such an array. An error says what it holds instead.
    pub fn expect(&self, start: &[u8]) -> Result<Stored, String> {
        let (text, data_start) = split(start)?;
        let (descr, is_fortran, shape) = parse(text)?;
        let code = descr.trim_start_matches(['<', '>', '|', '=']);
        if code != self.code {
            let (theirs, ours) = (dtype(code), dtype(&self.code));
            return Err(format!(
                "its elements are of {theirs}, and the block's of {ours}. Read it as its own type, or save it after `astype('{ours}')`"
            ));
        }
        if shape != self.shape {
            return Err(format!("its shape is {shape:?}, and the call's is {:?}", self.shape));
        }
        if is_fortran && shape.iter().filter(|&&len| len > 1).count() > 1 {
            return Err("it is in Fortran order, and blocks are in C order. Save it after `numpy.ascontiguousarray`".into());
        }
        Ok(Stored { data_start: data_start as u64, is_big_endian: descr.starts_with('>') })
    }
}

/// The header's text, and where the data starts.
fn split(start: &[u8]) -> Result<(&[u8], usize), String> {
    let short =
        || format!("it is too short: it ends within its header, after {} bytes", start.len());
    let (text_start, len) = match start.strip_prefix(MAGIC) {
        Some(&[1, _, a, b, ..]) => (10, u16::from_le_bytes([a, b]).into()),
        Some(&[2 | 3, _, a, b, c, d, ..]) => (12, u32::from_le_bytes([a, b, c, d]) as usize),
        Some(&[major @ (0 | 4..), minor, ..]) => {
            return Err(format!("it has format version {major}.{minor}, and 1.0 to 3.0 are known"));
        }
        Some(_) => return Err(short()),
        None if MAGIC.starts_with(start) => return Err(short()),
        None if start.starts_with(b"PK") => {
            return Err("it is a .npz archive. Save one array with `numpy.save`".into());
        }
        None => return Err("it is not a .npy file. Save the array with `numpy.save`".into()),
    };
    match start.get(text_start..text_start + len) {
        Some(text) => Ok((text, text_start + len)),
        None if start.len() < LONGEST => Err(short()),
        None => {
            Err(format!("its header has {len} bytes, which is more than an array of numbers needs"))
        }
    }
}

/// The type, whether the order is Fortran's, and the shape.
///
/// The crates that read Python's literals need a C compiler, which a build without QUIC must not.
fn parse(text: &[u8]) -> Result<(String, bool, Vec<usize>), String> {
    let text = String::from_utf8_lossy(text).replace('"', "'");
    let text = String::from_iter(text.split_whitespace());
    let entry = |name: &str| Some(text.split_once(&format!("'{name}':"))?.1);
    if entry("descr").is_some_and(|it| it.starts_with('[')) {
        return Err("its elements have fields. Save each field as an array of its own".into());
    }
    let fields = || {
        text.strip_prefix('{')?.strip_suffix('}')?;
        let is_fortran = match entry("fortran_order")?.split([',', '}']).next()? {
            "True" => true,
            "False" => false,
            _ => return None,
        };
        let axes = entry("shape")?.strip_prefix('(')?.split_once(')')?.0.split_terminator(',');
        Some((
            entry("descr")?.strip_prefix('\'')?.split_once('\'')?.0.to_owned(),
            is_fortran,
            axes.map(|len| len.parse().ok()).collect::<Option<_>>()?,
        ))
    };
    fields().ok_or_else(|| "its header is damaged".into())
}
