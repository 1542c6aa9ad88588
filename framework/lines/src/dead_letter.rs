//! Encodes dead letters as JSON, and decodes them again.

use serde_json::Value;
use shardgate_api::{DeadLetter, Header, Record};

use crate::BYTE_ORDER_MARK;
use crate::fields::{headers_as_json, headers_from_json, read_field, text_field};

/// Encodes a dead letter's [details](DeadLetter::details) as a JSON object with one field for each.
///
/// A detail that is not UTF-8, or that contains NUL, goes into `NAME_base64` instead.
pub fn details_as_json(letter: &DeadLetter) -> Value {
    letter.details.iter().map(|detail| text_field(&detail.name, detail.value.as_ref())).collect()
}

/// Decodes the output of [`details_as_json`]. Returns `None` if it is malformed.
pub fn details_from_json(object: &Value) -> Option<Vec<Header>> {
    let names = object.as_object()?.keys().map(|name| name.strip_suffix("_base64").unwrap_or(name));
    names.map(|name| Some(Header::new(name.into(), read_field(object, name)?))).collect()
}

/// Decodes a line from [`write_letter`] into the record and its details. Returns `None` if the line
/// is malformed.
pub fn read_letter(line: &[u8]) -> Option<(Record, Vec<Header>)> {
    let fields: Value =
        serde_json::from_slice(line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line)).ok()?;
    let mut record = Record::new(read_field(&fields, "key")?, read_field(&fields, "value")?);
    record.headers = headers_from_json(&fields["headers"])?;
    Some((record, details_from_json(&fields["details"])?))
}

/// Appends [`letter_as_json`] to `line`, followed by a line break.
pub fn write_letter(letter: &DeadLetter, line: &mut Vec<u8>) {
    line.extend(letter_as_json(letter).to_string().bytes().chain([b'\n']));
}

/// Encodes a dead letter as a JSON object with the fields `reason`, `stream`, `split`, `position`,
/// `key`, `value`, `headers` and `details`.
///
/// The key and the value are preserved byte for byte. Bytes that are not UTF-8, or that contain
/// NUL, go into `key_base64` or `value_base64` instead.
pub fn letter_as_json(letter: &DeadLetter) -> Value {
    let DeadLetter { record, split, position, reason, .. } = letter;
    let fields = [
        ("reason".into(), reason.as_str().into()),
        ("stream".into(), split.stream.as_ref().into()),
        ("split".into(), split.name.as_ref().into()),
        ("position".into(), position.clone().into()),
        text_field("key", record.key.as_ref()),
        text_field("value", record.value.as_ref()),
        ("headers".into(), headers_as_json(&record.headers)),
        ("details".into(), details_as_json(letter)),
    ];
    Value::from_iter(fields)
}
