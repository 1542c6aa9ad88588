//! The line formats of a record.

use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value};
use shardgate_api::{Bytes, Record, Written};

use crate::BYTE_ORDER_MARK;
use crate::fields::{headers_as_json, text_field};

/// The content of each record's line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    /// The value, which must be JSON.
    Jsonl,
    /// The value's bytes, unchanged.
    Raw,
    /// A JSON object with topic, timestamp, key, value and headers.
    Envelope,
}

impl Format {
    /// The file extension for this format, without the dot: `raw` or `jsonl`.
    pub fn extension(self) -> &'static str {
        if self == Self::Raw { "raw" } else { "jsonl" }
    }

    /// Appends the record to `line`, followed by a line break.
    ///
    /// # Errors
    ///
    /// Appends nothing, and returns the reason for the operator, if the format cannot represent the
    /// record. Only [`Envelope`](Self::Envelope) accepts a tombstone, and [`Jsonl`](Self::Jsonl)
    /// needs a JSON value.
    pub fn write(self, record: &Record, line: &mut Vec<u8>) -> Result<(), String> {
        match (self, &record.value) {
            (Self::Envelope, _) => write_envelope(record, line),
            (_, None) => {
                return Err(
                    "the record is a tombstone, which has no line. Drop tombstones with a `filter`, or \
                            keep them with `format: envelope`"
                        .into(),
                );
            }
            (Self::Raw, Some(value)) => line.extend_from_slice(value),
            (Self::Jsonl, Some(value)) => write_json(value, line).map_err(|cause| {
                format!(
                    "the value is not JSON: {cause}. `format: raw` and `format: envelope` accept any value"
                )
            })?,
        }
        line.push(b'\n');
        Ok(())
    }

    /// Appends a line for each record, and stops at the first record that the format cannot
    /// represent. Return the result from [`Writer::write`](shardgate_api::Writer::write).
    pub fn write_all(self, records: &[Record], lines: &mut Vec<u8>) -> Written {
        let failed =
            |(index, record)| self.write(record, lines).err().map(|why| Written::Until(index, why));
        records.iter().enumerate().find_map(failed).unwrap_or(Written::All)
    }
}

/// Returns JSON as one line, without a line break at its end. The error says why it is not JSON.
pub fn json_line(json: &Bytes) -> Result<Bytes, String> {
    let mut line = Vec::with_capacity(json.len());
    write_json(json, &mut line)?;
    Ok(if line.len() == json.len() { json.clone() } else { line.into() })
}

/// Copies JSON unchanged, except for its line breaks. Removing them is safe, because a line break
/// inside a JSON string is always escaped.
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

/// Embeds a value that is a JSON object or array as JSON, and any other value as a string. A reader
/// can therefore never confuse text with JSON.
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

#[cfg(test)]
mod tests {
    use shardgate_api::Bytes;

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
