//! Encodes bytes and headers as JSON fields, without loss.

use serde_json::Value;
use shardgate_api::{Bytes, Header};

/// Encodes bytes as a JSON field: text as `NAME`, and anything else as `NAME_base64`.
pub(crate) fn text_field(name: &str, bytes: Option<&Bytes>) -> (String, Value) {
    // PostgreSQL's jsonb does not accept NUL.
    match bytes
        .map(|bytes| str::from_utf8(bytes).ok().filter(|text| !text.contains('\0')).ok_or(bytes))
    {
        None => (name.into(), Value::Null),
        Some(Ok(text)) => (name.into(), text.into()),
        Some(Err(bytes)) => {
            (format!("{name}_base64"), base64_simd::STANDARD.encode_to_string(bytes).into())
        }
    }
}

/// Encodes headers as a JSON array of objects with the fields `name` and `value`.
///
/// Bytes that are not UTF-8, or that contain NUL, go into `name_base64` or `value_base64` instead.
pub fn headers_as_json(headers: &[Header]) -> Value {
    let each = |header: &Header| {
        let name = Bytes::copy_from_slice(header.name.as_bytes());
        Value::from_iter([
            text_field("name", Some(&name)),
            text_field("value", header.value.as_ref()),
        ])
    };
    headers.iter().map(each).collect()
}

/// Decodes a field that [`text_field`] wrote. Returns `None` if the field is missing or malformed,
/// and `Some(None)` if it is null.
pub(crate) fn read_field(object: &Value, name: &str) -> Option<Option<Bytes>> {
    match (object.get(name), object.get(format!("{name}_base64"))) {
        (Some(Value::Null), _) => Some(None),
        (Some(Value::String(text)), _) => Some(Some(Bytes::copy_from_slice(text.as_bytes()))),
        (None, Some(Value::String(text))) => {
            Some(Some(base64_simd::STANDARD.decode_to_vec(text).ok()?.into()))
        }
        _ => None,
    }
}

/// Decodes the output of [`headers_as_json`]. Returns `None` if it is malformed.
pub fn headers_from_json(list: &Value) -> Option<Vec<Header>> {
    let header = |each| {
        Some(Header::new(
            str::from_utf8(&read_field(each, "name")??).ok()?.into(),
            read_field(each, "value")?,
        ))
    };
    list.as_array()?.iter().map(header).collect()
}
