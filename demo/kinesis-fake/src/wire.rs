//! Encodes and decodes the requests, responses and events of the Kinesis JSON protocol.

use std::fmt::Write;

use hyper::http::request::Parts;
use serde::Deserialize;
use serde_json::Value;

use crate::stream::{Record, sequence_number};

/// The fields of all request types. An unknown field is rejected, not ignored.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase", deny_unknown_fields)]
pub(crate) struct Request {
    pub stream_name: Option<String>,
    #[serde(rename = "StreamARN")]
    pub stream_arn: Option<String>,
    pub next_token: Option<String>,
    pub max_results: Option<usize>,
    pub shard_id: Option<String>,
    pub shard_iterator_type: Option<String>,
    pub starting_sequence_number: Option<String>,
    pub timestamp: Option<f64>,
    pub shard_iterator: Option<String>,
    pub limit: Option<usize>,
    pub consumer_name: Option<String>,
    #[serde(rename = "ConsumerARN")]
    pub consumer_arn: Option<String>,
    pub starting_position: Option<StartingPosition>,
    pub records: Option<Vec<PutEntry>>,
    pub dry_run: Option<bool>,
    pub shard_count: Option<usize>,
    pub shard_to_split: Option<String>,
    pub new_starting_hash_key: Option<String>,
    pub shard_to_merge: Option<String>,
    pub adjacent_shard_to_merge: Option<String>,
    pub enforce_consumer_deletion: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase", deny_unknown_fields)]
pub(crate) struct PutEntry {
    pub data: String,
    #[serde(default)]
    pub partition_key: String,
    pub explicit_hash_key: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", deny_unknown_fields)]
pub(crate) struct StartingPosition {
    pub r#type: String,
    pub sequence_number: Option<String>,
    pub timestamp: Option<f64>,
}

/// The header's value, or an empty string if the request lacks the header.
pub(crate) fn header<'a>(head: &'a Parts, name: &str) -> &'a str {
    head.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

pub(crate) struct Exception {
    pub name: &'static str,
    pub message: &'static str,
}

pub(crate) fn refuse<T>(name: &'static str, message: &'static str) -> Result<T, Exception> {
    Err(Exception { name, message })
}

pub(crate) fn invalid<T>(message: &'static str) -> Result<T, Exception> {
    refuse("InvalidArgumentException", message)
}

pub(crate) fn not_found<T>(message: &'static str) -> Result<T, Exception> {
    refuse("ResourceNotFoundException", message)
}

/// A response or an event. Its records are encoded after the service's lock is released.
#[derive(Default)]
pub(crate) struct Answer {
    pub fields: Value,
    pub records: Option<Vec<Record>>,
    pub is_cut: bool,
}

impl Answer {
    pub(crate) fn encode(&self) -> String {
        let mut body = self.fields.to_string();
        let Some(records) = &self.records else { return body };
        body.pop();
        body.push_str(r#","Records":["#);
        for (index, record) in records.iter().enumerate() {
            let _ = write!(
                body,
                r#"{}{{"SequenceNumber":"{}","ApproximateArrivalTimestamp":{}.{:03},"#,
                if index == 0 { "" } else { "," },
                sequence_number(record.serial),
                record.arrival_millis / 1000,
                record.arrival_millis % 1000,
            );
            if !record.key.is_empty() {
                let _ = write!(body, r#""PartitionKey":{},"#, Value::from(record.key.as_str()));
            }
            body.push_str(r#""Data":""#);
            base64_simd::STANDARD.encode_append(&record.data, &mut body);
            body.push_str(r#""}"#);
        }
        body + "]}"
    }
}

impl From<Value> for Answer {
    fn from(fields: Value) -> Self {
        Self { fields, ..Self::default() }
    }
}

/// One message of an event stream. `kind` is `event` or `exception`.
pub(crate) fn frame(kind: &str, name: &str, payload: &str) -> Vec<u8> {
    let headers = [
        (":message-type", kind),
        (&format!(":{kind}-type"), name),
        (":content-type", "application/x-amz-json-1.1"),
    ];
    encode_frame(&headers, payload)
}

/// A message for an error that the API model does not declare.
pub(crate) fn error_frame(code: &str, message: &str) -> Vec<u8> {
    let headers = [(":message-type", "error"), (":error-code", code), (":error-message", message)];
    encode_frame(&headers, "")
}

fn encode_frame(fields: &[(&str, &str)], payload: &str) -> Vec<u8> {
    const STRING: u8 = 7;
    let mut headers = Vec::new();
    for (header, value) in fields {
        headers.push(header.len() as u8);
        headers.extend(header.bytes().chain([STRING]));
        headers.extend((value.len() as u16).to_be_bytes().into_iter().chain(value.bytes()));
    }
    let length = 16 + headers.len() + payload.len();
    let mut frame = Vec::with_capacity(length);
    frame.extend([length, headers.len()].into_iter().flat_map(|n| (n as u32).to_be_bytes()));
    frame.extend(crc32fast::hash(&frame).to_be_bytes());
    frame.extend_from_slice(&headers);
    frame.extend_from_slice(payload.as_bytes());
    frame.extend(crc32fast::hash(&frame).to_be_bytes());
    frame
}
