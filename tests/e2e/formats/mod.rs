//! `decode`, `encode` and Parquet, with Apicurio Registry.

mod contexts;
mod converters;
mod derived;
mod edge_values;
mod faults;
mod glue;
mod headers;
mod peers;
mod through;

use std::process::Command;

use serde_json::{Value, json};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/formats");

/// The lines that `peer.py` prints.
#[track_caller]
fn peer<T: AsRef<std::ffi::OsStr>>(arguments: impl IntoIterator<Item = T>) -> Vec<String> {
    let libraries = format!("{}/formats", std::env::var("SHARDGATE_SERVERS").unwrap());
    let mut python = Command::new("python3");
    python.arg(format!("{FOLDER}/peer.py")).args(arguments).env("PYTHONPATH", libraries);
    let output = python.env("NO_PROXY", "127.0.0.1").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().lines().map(Into::into).collect()
}

/// An Avro record with a text, and whatever `more` fields.
fn note_schema(more: &[Value]) -> Value {
    let fields = [&[json!({ "name": "text", "type": "string" })], more].concat();
    json!({ "type": "record", "name": "Note", "fields": fields })
}

/// A record of the plain [`note_schema`], in its frame.
fn note(id: u32, text: &str) -> Vec<u8> {
    [&[0][..], &id.to_be_bytes(), &[2 * text.len() as u8], text.as_bytes()].concat()
}
