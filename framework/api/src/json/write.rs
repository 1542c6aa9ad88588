//! Writes compact JSON.

use std::io::Write;

use bytes::Bytes;

use super::{Json, MAX_BYTES, MAX_DEPTH, first_special, too_deep, too_large};
use crate::Result;

impl Json {
    /// Serializes the value as compact JSON. Rejects a value that exceeds the limits of
    /// [`parse`](Self::parse).
    pub fn to_bytes(&self) -> Result<Bytes> {
        self.write_with_capacity(128)
    }

    /// Like [`to_bytes`](Self::to_bytes), but replaces the contents of `buffer`, which can be reused.
    pub fn write_to(&self, buffer: &mut Vec<u8>) -> Result<()> {
        buffer.clear();
        write(self, 0, buffer)
    }

    pub(crate) fn write_with_capacity(&self, capacity: usize) -> Result<Bytes> {
        let mut out = Vec::with_capacity(capacity);
        write(self, 0, &mut out).map(|()| out.into())
    }
}

fn write(json: &Json, depth: usize, out: &mut Vec<u8>) -> Result<()> {
    match json {
        Json::Null => out.extend_from_slice(b"null"),
        Json::Bool(flag) => out.extend_from_slice(if *flag { b"true" } else { b"false" }),
        Json::Number(number) if let Some(text) = number.as_written() => out.extend(text.as_bytes()),
        Json::Number(number) if let Some(whole) = number.as_i64() => {
            out.extend(itoa::Buffer::new().format(whole).as_bytes());
        }
        Json::Number(number) => write!(out, "{number}").expect("memory takes every write"),
        Json::String(text) => string(text, out),
        _ if let Some(unparsed) = json.unparsed() => {
            if depth + unparsed.shape.depth > MAX_DEPTH {
                return Err(too_deep());
            }
            unparsed.write(out);
        }
        Json::Array(_) | Json::Object(_) if depth == MAX_DEPTH => return Err(too_deep()),
        Json::Array(items) => {
            out.push(b'[');
            for (index, item) in items.iter().enumerate() {
                out.extend((index > 0).then_some(b','));
                write(item, depth + 1, out)?;
            }
            out.push(b']');
        }
        Json::Object(fields) => {
            out.push(b'{');
            for (index, (name, value)) in fields.iter().enumerate() {
                out.extend((index > 0).then_some(b','));
                string(name, out);
                out.push(b':');
                write(value, depth + 1, out)?;
            }
            out.push(b'}');
        }
    }
    if out.len() > MAX_BYTES { Err(too_large()) } else { Ok(()) }
}

fn string(text: &str, out: &mut Vec<u8>) {
    if first_special(text.as_bytes()).is_some() {
        serde_json::to_writer(out, text).expect("memory takes every write");
    } else {
        out.push(b'"');
        out.extend_from_slice(text.as_bytes());
        out.push(b'"');
    }
}
