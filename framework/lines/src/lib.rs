//! Records as lines of text, for the sinks that write files. Nothing here is promised to other crates.

mod access;

use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value};
use shardgate_api::{Bytes, DeadLetter, Header, Record, Written};

pub use self::access::try_writing;

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

/// What a record's line holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    /// The value, which must be JSON.
    Jsonl,
    /// The value's bytes, whatever they are.
    Raw,
    /// A JSON object with topic, timestamp, key, value and headers.
    Envelope,
}

impl Format {
    /// What the name of such a file ends in.
    pub fn extension(self) -> &'static str {
        if self == Self::Raw { "raw" } else { "jsonl" }
    }

    /// Appends the record's line. If it has none, this appends nothing and says why.
    pub fn write(self, record: &Record, line: &mut Vec<u8>) -> Result<(), String> {
        match (self, &record.value) {
            (Self::Envelope, _) => write_envelope(record, line),
            (_, None) => {
                return Err(
                    "it is a tombstone, which has no line. Drop those with a `filter`, or \
                            keep them with `format: envelope`"
                        .into(),
                );
            }
            (Self::Raw, Some(value)) => line.extend_from_slice(value),
            (Self::Jsonl, Some(value)) => write_json(value, line).map_err(|cause| {
                format!(
                    "its value is not JSON: {cause}. `format: raw` and `format: envelope` take any"
                )
            })?,
        }
        line.push(b'\n');
        Ok(())
    }

    /// Appends the lines of `records`, up to the first that has none.
    pub fn write_all(self, records: &[Record], lines: &mut Vec<u8>) -> Written {
        let failed =
            |(index, record)| self.write(record, lines).err().map(|why| Written::Until(index, why));
        records.iter().enumerate().find_map(failed).unwrap_or(Written::All)
    }
}

/// Copies JSON as it is written, but on one line. Within a string, a line break is always escaped.
fn write_json(json: &[u8], line: &mut Vec<u8>) -> Result<(), String> {
    let json = json.strip_prefix(BYTE_ORDER_MARK).unwrap_or(json).trim_ascii_end();
    let text = str::from_utf8(json).map_err(|_| "it is not UTF-8")?;
    serde_json::from_str::<IgnoredAny>(text).map_err(|error| error.to_string())?;
    if json.contains(&b'\n') || json.contains(&b'\r') {
        line.extend(json.iter().filter(|byte| !matches!(byte, b'\n' | b'\r')));
    } else {
        line.extend_from_slice(json);
    }
    Ok(())
}

/// Text under `name`, and anything else under `NAME_base64`.
fn text_field(name: &str, bytes: Option<&Bytes>) -> (String, Value) {
    // PostgreSQL's jsonb takes no NUL.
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

/// A list of objects with `name` and `value`.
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

/// An object with the name and the text of each of a letter's details.
pub fn details_as_json(letter: &DeadLetter) -> Value {
    letter.details.iter().map(|detail| text_field(&detail.name, detail.value.as_ref())).collect()
}

/// A value that is a JSON object or array is written as such, so text is never mistaken for JSON.
fn write_envelope(record: &Record, line: &mut Vec<u8>) {
    let mut fields = Map::from_iter([
        ("topic".into(), record.topic.as_deref().into()),
        ("timestamp".into(), record.timestamp.into()),
        text_field("key", record.key.as_ref()),
        ("headers".into(), headers_as_json(&record.headers)),
    ]);
    let mut json = Vec::new();
    let nested = record.value.as_ref().filter(|value| matches!(value.first(), Some(b'{' | b'[')));
    if nested.is_none_or(|value| write_json(value, &mut json).is_err()) {
        fields.extend([text_field("value", record.value.as_ref())]);
    }
    line.extend(Value::Object(fields).to_string().bytes());
    if !json.is_empty() {
        line.pop();
        line.extend([br#","value":"#, &json[..], b"}"].concat());
    }
}

/// What [`text_field`] has put into `object`. The outer `None` is for what it would not have.
fn read_field(object: &Value, name: &str) -> Option<Option<Bytes>> {
    match (object.get(name), object.get(format!("{name}_base64"))) {
        (Some(Value::Null), _) => Some(None),
        (Some(Value::String(text)), _) => Some(Some(Bytes::copy_from_slice(text.as_bytes()))),
        (None, Some(Value::String(text))) => {
            Some(Some(base64_simd::STANDARD.decode_to_vec(text).ok()?.into()))
        }
        _ => None,
    }
}

/// The way back from [`headers_as_json`].
pub fn headers_from_json(list: &Value) -> Option<Vec<Header>> {
    let header = |each| {
        Some(Header::new(
            str::from_utf8(&read_field(each, "name")??).ok()?.into(),
            read_field(each, "value")?,
        ))
    };
    list.as_array()?.iter().map(header).collect()
}

/// The way back from [`details_as_json`].
pub fn details_from_json(object: &Value) -> Option<Vec<Header>> {
    let names = object.as_object()?.keys().map(|name| name.strip_suffix("_base64").unwrap_or(name));
    names.map(|name| Some(Header::new(name.into(), read_field(object, name)?))).collect()
}

/// The record and the details in a line of [`write_letter`].
pub fn read_letter(line: &[u8]) -> Option<(Record, Vec<Header>)> {
    let fields: Value =
        serde_json::from_slice(line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line)).ok()?;
    let mut record = Record::new(read_field(&fields, "key")?, read_field(&fields, "value")?);
    record.headers = headers_from_json(&fields["headers"])?;
    Some((record, details_from_json(&fields["details"])?))
}

/// Appends a letter's line.
pub fn write_letter(letter: &DeadLetter, line: &mut Vec<u8>) {
    line.extend(letter_as_json(letter).to_string().bytes().chain([b'\n']));
}

/// An object that has the letter's key and value byte for byte.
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

#[cfg(test)]
mod tests {
    use super::*;

    fn line(format: Format, value: Option<&'static [u8]>) -> Result<String, String> {
        let mut line = Vec::new();
        let result = format.write(&Record::new(None, value.map(Bytes::from)), &mut line);
        assert_eq!(result.is_err(), line.is_empty());
        result.map(|()| String::from_utf8(line).unwrap())
    }

    #[test]
    fn json_keeps_its_digits_and_loses_its_line_breaks() {
        let written = line(Format::Jsonl, Some(b"\xef\xbb\xbf{\r\n \"a\": 1.10,\"b\":\"\\n\"}\n"));
        assert_eq!(written.unwrap(), "{ \"a\": 1.10,\"b\":\"\\n\"}\n");
    }

    #[test]
    fn what_has_no_line_is_rejected_with_the_way_out() {
        for value in [&b"1 2"[..], b"", b"\"\xff\"", b"\"a\nb\""] {
            assert!(line(Format::Jsonl, Some(value)).unwrap_err().contains("not JSON"));
        }
        assert!(line(Format::Raw, None).unwrap_err().contains("tombstone"));
    }

    #[test]
    fn an_envelope_takes_any_value() {
        for (value, end) in [
            (Some(&b"{\"a\":1.10}"[..]), r#""value":{"a":1.10}}"#),
            (Some(b"{oops"), r#""value":"{oops"}"#),
            (Some(b"\xff"), r#""value_base64":"/w=="}"#),
            (None, r#""value":null}"#),
        ] {
            let expected =
                format!("{{\"topic\":null,\"timestamp\":null,\"key\":null,\"headers\":[],{end}\n");
            assert_eq!(line(Format::Envelope, value).unwrap(), expected);
        }
    }
}
