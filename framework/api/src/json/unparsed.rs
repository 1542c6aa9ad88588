//! Arrays and objects that stay text until something looks inside them.
//!
//! Most transforms touch a few top-level fields. Checking the other fields is several times faster
//! than building them, and writing them back is a copy.

use std::sync::OnceLock;

use super::{CONTAINER_BYTES, FIELD_BYTES, ITEM_BYTES, Json, MAX_DEPTH, Text, first_special};

/// An object with more fields is parsed, because the check for repeated keys takes quadratic time.
const MAX_FIELDS: usize = 64;

/// A valid array or object without escapes or repeated keys. Without its whitespace, the text is
/// therefore exactly what the writer would produce.
#[derive(Debug)]
pub(super) struct Unparsed {
    text: Text,
    pub shape: Shape,
    parsed: OnceLock<Json>,
}

/// What [`scan`] has found out about a container.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Shape {
    /// The length of the text.
    pub length: usize,
    /// What [`Json::memory_size`] gives for the parsed container.
    pub memory: usize,
    /// The number of levels, including the container itself.
    pub depth: usize,
    has_whitespace: bool,
}

impl Unparsed {
    /// `shape` must be the result of a scan of `text`.
    pub(super) fn new(text: Text, shape: Shape) -> Self {
        Self { text, shape, parsed: OnceLock::new() }
    }

    pub(super) fn parsed(&self) -> &Json {
        self.parsed.get_or_init(|| Json::parse(self.text.as_bytes()).expect("the scan checked it"))
    }

    pub(super) fn write(&self, out: &mut Vec<u8>) {
        if !self.shape.has_whitespace {
            return out.extend_from_slice(self.text.as_bytes());
        }
        let mut is_in_string = false;
        out.extend(self.text.bytes().filter(|byte| {
            is_in_string ^= *byte == b'"';
            is_in_string || !byte.is_ascii_whitespace()
        }));
    }
}

/// Scans the container at the start of `text`, which is a field or an item of a top-level value.
/// Returns `None` if it cannot stay unparsed. The parser then reports any error.
///
/// `keys` is working memory that scans can share.
pub(super) fn scan<'a>(text: &'a [u8], keys: &mut Vec<&'a [u8]>) -> Option<Shape> {
    keys.clear();
    let mut scanner = Scanner { rest: text, keys, shape: Shape::default() };
    scanner.value(1)?;
    Some(Shape { length: text.len() - scanner.rest.len(), ..scanner.shape })
}

struct Scanner<'a, 'k> {
    rest: &'a [u8],
    /// The keys of all open objects.
    keys: &'k mut Vec<&'a [u8]>,
    shape: Shape,
}

impl<'a> Scanner<'a, '_> {
    /// `depth` is the number of containers around the value.
    #[inline]
    fn value(&mut self, depth: usize) -> Option<()> {
        let memory = match self.peek()? {
            b'"' => self.string()?.len(),
            b'[' => self.container(depth, b']')?,
            b'{' => self.container(depth, b'}')?,
            b't' => self.word(b"true")?,
            b'f' => self.word(b"false")?,
            b'n' => self.word(b"null")?,
            _ => self.number()?,
        };
        self.shape.memory += ITEM_BYTES + memory;
        Some(())
    }

    fn container(&mut self, depth: usize, close: u8) -> Option<usize> {
        if depth == MAX_DEPTH {
            return None;
        }
        self.shape.depth = self.shape.depth.max(depth);
        self.rest = &self.rest[1..];
        let first_key = self.keys.len();
        let mut has_more = self.peek()? != close;
        while has_more {
            if close == b'}' {
                self.key(first_key)?;
            }
            self.value(depth + 1)?;
            has_more = self.expect(b',').is_some();
        }
        self.keys.truncate(first_key);
        self.expect(close).map(|()| CONTAINER_BYTES)
    }

    #[inline]
    fn key(&mut self, first_key: usize) -> Option<()> {
        let (key, earlier) = (self.string()?, &self.keys[first_key..]);
        let is_same = |other: &&[u8]| other.last() == key.last() && *other == key;
        if earlier.len() == MAX_FIELDS || earlier.iter().any(is_same) {
            return None;
        }
        self.keys.push(key);
        self.shape.memory += FIELD_BYTES + key.len();
        self.expect(b':')
    }

    #[inline]
    fn string(&mut self) -> Option<&'a [u8]> {
        self.expect(b'"')?;
        let (string, rest) = self.rest.split_at(first_special(self.rest)?);
        self.rest = rest.strip_prefix(b"\"")?;
        Some(string)
    }

    fn word(&mut self, word: &[u8]) -> Option<usize> {
        self.rest = self.rest.strip_prefix(word)?;
        Some(0)
    }

    /// Returns the length of the text that the parsed number would keep.
    fn number(&mut self) -> Option<usize> {
        let start = self.rest;
        self.skip(b"-");
        if !self.skip(b"0") {
            self.digits()?;
        }
        if self.skip(b".") {
            self.digits()?;
        }
        if self.skip(b"eE") {
            self.skip(b"+-");
            self.digits()?;
        }
        let text = &start[..start.len() - self.rest.len()];
        let is_whole = !text.iter().any(|byte| matches!(byte, b'.' | b'e' | b'E')) && text != b"-0";
        let fits =
            || text.len() < 19 || str::from_utf8(text).is_ok_and(|t| t.parse::<i64>().is_ok());
        Some(if is_whole && fits() { 0 } else { text.len() })
    }

    fn digits(&mut self) -> Option<()> {
        let count = self.rest.iter().take_while(|byte| byte.is_ascii_digit()).count();
        self.rest = &self.rest[count..];
        (count > 0).then_some(())
    }

    /// Consumes the next byte if it is one of `bytes`.
    #[inline]
    fn skip(&mut self, bytes: &[u8]) -> bool {
        let is_found = self.rest.first().is_some_and(|next| bytes.iter().any(|byte| byte == next));
        self.rest = &self.rest[usize::from(is_found)..];
        is_found
    }

    /// Consumes `byte` if it comes next, after any whitespace.
    #[inline]
    fn expect(&mut self, byte: u8) -> Option<()> {
        (self.peek()? == byte).then(|| self.rest = &self.rest[1..])
    }

    /// Consumes whitespace, and returns the byte after it.
    #[inline]
    fn peek(&mut self) -> Option<u8> {
        while let [b' ' | b'\t' | b'\r' | b'\n', rest @ ..] = self.rest {
            (self.rest, self.shape.has_whitespace) = (rest, true);
        }
        self.rest.first().copied()
    }
}
