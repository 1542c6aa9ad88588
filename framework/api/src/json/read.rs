//! The JSON parser. Its errors give a byte offset, and never quote the document.

use std::borrow::Cow;

use bytes::Bytes;
use hifijson::num::LexWrite as _;
use hifijson::str::LexAlloc as _;
use hifijson::token::Lex as _;
use hifijson::{Expect, SliceLexer};

use super::unparsed::{Unparsed, scan};
use super::{
    Array, CONTAINER_BYTES, FIELD_BYTES, ITEM_BYTES, Json, MAX_BYTES, MAX_DEPTH, Number, Object,
    Text, first_special, too_deep, too_large,
};
use crate::{Error, Result};

/// Only a document up to this size is parsed lazily. It cannot come near [`MAX_BYTES`], so the later
/// parse of a part cannot fail.
const MAX_LAZY_BYTES: usize = 256 << 10;

impl Json {
    /// Parses one value, which may begin with a byte order mark. If a key is repeated, the last
    /// value wins.
    ///
    /// Rejects input that is not UTF-8 JSON, is nested more than 128 levels deep, or would take
    /// more than 32 MiB of memory.
    pub fn parse(bytes: &Bytes) -> Result<Self> {
        Self::read(bytes, false).map(|(json, _)| json)
    }

    /// Like [`parse`](Self::parse), but nested arrays and objects are only checked, and are parsed
    /// when they are first used. Also returns whether any key was repeated.
    pub(crate) fn parse_lazily(bytes: &Bytes) -> Result<(Self, bool)> {
        Self::read(bytes, bytes.len() <= MAX_LAZY_BYTES)
    }

    fn read(bytes: &Bytes, is_lazy: bool) -> Result<(Self, bool)> {
        let document = Text::try_from(bytes.clone()).map_err(|error| {
            let hint = match bytes[..] {
                [0x1f, 0x8b, ..] => "; it looks like gzip, which `decompress` reads",
                [0x28, 0xb5, 0x2f, 0xfd, ..] => "; it looks like zstd, which `decompress` reads",
                [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => "; it looks like UTF-16",
                _ => "",
            };
            Error::reject(format!("invalid UTF-8 at byte {}{hint}", error.valid_up_to()))
        })?;
        let text = document.strip_prefix('\u{feff}').unwrap_or(&document);
        let mut lexer = SliceLexer::new(text.as_bytes());
        let mut parser = Parser {
            document: &document,
            is_lazy,
            scanned_keys: Vec::with_capacity(if is_lazy { 16 } else { 0 }),
            bytes: 0,
            has_repeats: false,
            items: vec![],
            fields: Vec::with_capacity(12),
        };
        let parsed =
            lexer.exactly_one(SliceLexer::ws_peek, |next, lexer| parser.value(next, lexer, 0));
        parsed.map(|json| (json, parser.has_repeats)).map_err(|error| match error {
            ParseError::Limit(error) => error,
            ParseError::Syntax(what) => {
                let at = document.len() - lexer.as_slice().len();
                Error::reject(format!("invalid JSON at byte {at}: {what}"))
            }
        })
    }
}

enum ParseError {
    Syntax(&'static str),
    Limit(Error),
}

impl From<Expect> for ParseError {
    fn from(expected: Expect) -> Self {
        Self::Syntax(match expected {
            Expect::Value | Expect::ValueOrEnd => "expected a value",
            Expect::CommaOrEnd => "expected a comma or a closing bracket",
            Expect::String => "expected a key in double quotes",
            Expect::Colon => "expected a colon",
            Expect::Eof => "more follows the value; `split` reads a value per line",
        })
    }
}

struct Parser<'a> {
    document: &'a Text,
    is_lazy: bool,
    scanned_keys: Vec<&'a [u8]>,
    bytes: usize,
    has_repeats: bool,
    /// The contents of all open containers, so that each container is allocated once, at its final
    /// size.
    items: Vec<Json>,
    fields: Vec<(Text, Json)>,
}

impl Parser<'_> {
    fn value(
        &mut self,
        next: u8,
        lexer: &mut SliceLexer<'_>,
        depth: usize,
    ) -> Result<Json, ParseError> {
        self.bytes += ITEM_BYTES;
        if self.bytes > MAX_BYTES {
            return Err(ParseError::Limit(too_large()));
        }
        Ok(match next {
            b'"' => Json::String(self.string(lexer)?),
            b'-' | b'0'..=b'9' => {
                let lexed = lexer.num_string().validated();
                let (text, _) = lexed.map_err(|_| ParseError::Syntax("expected a digit"))?;
                Json::Number(Number::lexed(text, self.document))
            }
            b'[' | b'{' if depth == MAX_DEPTH => return Err(ParseError::Limit(too_deep())),
            b'[' | b'{'
                if self.is_lazy
                    && depth == 1
                    && let Some(text) = self.skip(lexer) =>
            {
                match next {
                    b'[' => Array::from_unparsed(text).into(),
                    _ => Object::from_unparsed(text).into(),
                }
            }
            b'[' => {
                self.bytes += CONTAINER_BYTES;
                let first = self.items.len();
                lexer.discarded().seq(b']', SliceLexer::ws_peek, |next, lexer| {
                    self.value(next, lexer, depth + 1).map(|item| self.items.push(item))
                })?;
                self.items.split_off(first).into()
            }
            b'{' => {
                self.bytes += CONTAINER_BYTES;
                let first = self.fields.len();
                lexer.discarded().seq(b'}', SliceLexer::ws_peek, |next, lexer| {
                    self.field(next, lexer, depth + 1).map(|field| self.fields.push(field))
                })?;
                let count = self.fields.len() - first;
                let object: Object = self.fields.drain(first..).collect();
                self.has_repeats |= object.len() < count;
                Json::Object(object)
            }
            _ => lexer.null_or_bool().ok_or(Expect::Value)?.map_or(Json::Null, Json::Bool),
        })
    }

    /// Moves past the container that comes next, if it can stay unparsed.
    fn skip(&mut self, lexer: &mut SliceLexer<'_>) -> Option<Unparsed> {
        let (document, rest) = (self.document, lexer.as_slice());
        let start = document.len() - rest.len();
        let shape = scan(&document.as_bytes()[start..], &mut self.scanned_keys)?;
        *lexer = SliceLexer::new(&rest[shape.length..]);
        Some(Unparsed::new(document.slice(start..start + shape.length), shape))
    }

    fn field(
        &mut self,
        next: u8,
        lexer: &mut SliceLexer<'_>,
        depth: usize,
    ) -> Result<(Text, Json), ParseError> {
        if next != b'"' {
            return Err(Expect::String.into());
        }
        self.bytes += FIELD_BYTES;
        let name = self.string(lexer)?;
        lexer.expect(SliceLexer::ws_peek, b':').ok_or(Expect::Colon)?;
        let next = lexer.ws_peek().ok_or(Expect::Value)?;
        Ok((name, self.value(next, lexer, depth)?))
    }

    fn string(&mut self, lexer: &mut SliceLexer<'_>) -> Result<Text, ParseError> {
        // Most strings have no escape, and the document is known to be UTF-8.
        let rest = lexer.discarded().as_slice();
        if let Some(length) = first_special(rest).filter(|length| rest[*length] == b'"') {
            let start = self.document.len() - rest.len();
            *lexer = SliceLexer::new(&rest[length + 1..]);
            self.bytes += length;
            return Ok(self.document.slice(start..start + length));
        }
        let text = lexer.str_string().map(Cow::into_owned).or_else(|_| {
            let (text, length) = string_with_lone_surrogates(rest).ok_or(ParseError::Syntax(
                "a string is not closed, or holds a control character or a bad escape",
            ))?;
            *lexer = SliceLexer::new(&rest[length..]);
            Ok(text)
        });
        text.inspect(|text| self.bytes += text.len()).map(Text::from)
    }
}

/// Parses the rest of a string, and replaces each lone surrogate with U+FFFD. Also returns the
/// number of bytes read. JavaScript writes lone surrogates when it cuts a string inside an emoji.
fn string_with_lone_surrogates(rest: &[u8]) -> Option<(String, usize)> {
    let unit = |at: usize| {
        u16::from_str_radix(str::from_utf8(rest.get(at..at + 6)?.strip_prefix(b"\\u")?).ok()?, 16)
            .ok()
    };
    let (mut repaired, mut at) = (vec![b'"'], 0);
    while *rest.get(at)? != b'"' {
        let (length, is_lone) = match (unit(at), unit(at + 6)) {
            (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => (12, false),
            (Some(0xd800..0xe000), _) => (6, true),
            _ => (1 + usize::from(rest[at] == b'\\'), false),
        };
        repaired.extend_from_slice(if is_lone { b"\\ufffd" } else { rest.get(at..at + length)? });
        at += length;
    }
    repaired.push(b'"');
    Some((serde_json::from_slice(&repaired).ok()?, at + 1))
}
