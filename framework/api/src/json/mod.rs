//! The JSON values that transforms work on. Keys keep their order, numbers keep their digits, and
//! cloning is cheap.

mod containers;
mod fields;
mod number;
mod read;
mod unparsed;
mod write;

use std::fmt;

/// A string. A parsed string is a slice of its document.
pub use bytestring::ByteString as Text;

pub use self::containers::{Array, Object};
pub use self::number::Number;
use self::unparsed::Unparsed;
use crate::{Error, Result};

/// The maximum nesting depth of arrays and objects.
const MAX_DEPTH: usize = 128;

/// The maximum size of one value, parsed or serialized.
const MAX_BYTES: usize = 32 << 20;

/// The memory overhead of an array item, an object field and a container, excluding their text.
const ITEM_BYTES: usize = size_of::<Json>();
const FIELD_BYTES: usize = size_of::<Text>() + 24;
const CONTAINER_BYTES: usize = 96;

/// A JSON value. Two values are equal if they serialize to the same text.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Json {
    /// `null`.
    #[default]
    Null,
    /// `true` or `false`.
    Bool(bool),
    /// A number.
    Number(Number),
    /// A string.
    String(Text),
    /// An array.
    Array(Array),
    /// An object.
    Object(Object),
}

impl Json {
    /// The field `name`, if this is an object that has it.
    pub fn get(&self, name: &str) -> Option<&Self> {
        match self {
            Self::Object(object) => object.get(name),
            _ => None,
        }
    }

    /// The text, if this is a string.
    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::String(text) => Some(text),
            _ => None,
        }
    }

    /// The value's type, for messages, such as "a string" or "null".
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Bool(_) => "a boolean",
            Self::Number(_) => "a number",
            Self::String(_) => "a string",
            Self::Array(_) => "an array",
            Self::Object(_) => "an object",
        }
    }

    /// The text of an array or object that has not been changed since it was scanned.
    fn unparsed(&self) -> Option<&Unparsed> {
        match self {
            Self::Array(array) => array.unparsed(),
            Self::Object(object) => object.unparsed(),
            _ => None,
        }
    }

    /// The value's size in memory, as if all were parsed and nothing were shared. Stops early and rejects a value that
    /// exceeds the limits.
    pub(crate) fn memory_size(&self) -> Result<usize> {
        fn add(json: &Json, depth: usize, total: &mut usize) -> Result<()> {
            *total += ITEM_BYTES;
            match json {
                _ if let Some(Unparsed { shape, .. }) = json.unparsed() => {
                    if depth + shape.depth > MAX_DEPTH {
                        return Err(too_deep());
                    }
                    *total += shape.memory - ITEM_BYTES;
                }
                Json::Array(_) | Json::Object(_) if depth == MAX_DEPTH => return Err(too_deep()),
                Json::Array(items) => {
                    *total += CONTAINER_BYTES;
                    items.iter().try_for_each(|item| add(item, depth + 1, total))?;
                }
                Json::Object(fields) => {
                    *total += CONTAINER_BYTES;
                    for (name, value) in fields.iter() {
                        *total += FIELD_BYTES + name.len();
                        add(value, depth + 1, total)?;
                    }
                }
                Json::String(text) => *total += text.len(),
                Json::Number(number) => *total += number.as_written().map_or(0, str::len),
                Json::Null | Json::Bool(_) => {}
            }
            if *total > MAX_BYTES { Err(too_large()) } else { Ok(()) }
        }
        let mut total = 0;
        add(self, 0, &mut total).map(|()| total)
    }
}

/// The index of the first quote, backslash or control character. Scans eight bytes at a time.
#[inline(always)]
fn first_special(bytes: &[u8]) -> Option<usize> {
    const ONES: u64 = u64::MAX / 255;
    let below = |word: u64, limit: u64| word.wrapping_sub(ONES * limit) & !word & (ONES << 7);
    let (words, rest) = bytes.as_chunks();
    for (index, word) in words.iter().map(|word| u64::from_le_bytes(*word)).enumerate() {
        let found =
            below(word, 0x20) | below(word ^ (ONES * 0x22), 1) | below(word ^ (ONES * 0x5c), 1);
        if found != 0 {
            return Some(index * 8 + found.trailing_zeros() as usize / 8);
        }
    }
    rest.iter()
        .position(|byte| matches!(byte, ..0x20 | b'"' | b'\\'))
        .map(|place| words.len() * 8 + place)
}

fn too_deep() -> Error {
    Error::reject(format!("the JSON is nested more than {MAX_DEPTH} levels deep"))
}

fn too_large() -> Error {
    Error::reject(format!("the JSON takes more than {}MiB of memory", MAX_BYTES >> 20))
}

/// Compact JSON, or the reason why it cannot be written.
impl fmt::Display for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.to_bytes() {
            Ok(bytes) => f.write_str(&String::from_utf8_lossy(&bytes)),
            Err(error) => write!(f, "<{error}>"),
        }
    }
}

macro_rules! from {
    ($($variant:ident: $($source:ty),+;)+) => {$($(
        impl From<$source> for Json {
            fn from(value: $source) -> Self {
                Self::$variant(value.into())
            }
        }
    )+)+};
}

from! {
    Bool: bool;
    Number: Number, i64, f64;
    String: Text, String, &str;
    Array: Array, Vec<Json>;
    Object: Object;
}

#[cfg(test)]
mod tests;
