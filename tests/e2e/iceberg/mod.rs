//! The `iceberg` sink, on Apache's own REST catalog.

mod access;
mod faults;
mod maintenance;
mod operators;
mod types;
mod upserts;

use std::collections::BTreeSet;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use shardgate_test_rig::{IcebergCatalog, Isolation, Process, Rig, S3, fetch_iceberg};

use crate::rig;

const TABLE: &str = "shop.orders";

/// From a stream of `shards` shards into the catalog, with frequent commits.
fn into_catalog(catalog: &IcebergCatalog, shards: usize, keys: Value) -> Rig {
    let mut rig = rig(shards);
    rig.pipeline["sink"] = catalog.sink(TABLE);
    rig.sink(keys);
    rig.pipeline["commit"] = json!({ "interval": "200ms" });
    rig.worker_file["kafka"] = json!({ "brokers": rig.kafka.brokers });
    rig
}

fn put(rig: &Rig, values: impl IntoIterator<Item = impl ToString>) {
    rig.kinesis.stream(|stream| {
        for (index, value) in values.into_iter().enumerate() {
            stream.put(&format!("key-{}", index % 50), value.to_string().into_bytes());
        }
    });
}

fn sorted(mut rows: Vec<Value>) -> Vec<Value> {
    rows.sort_by_key(|row| (row["id"].as_i64(), row["id"].to_string()));
    rows
}

#[track_caller]
fn assert_ids(rows: Vec<Value>, count: i64) {
    let ids: Vec<_> = sorted(rows).iter().map(|row| row["id"].as_i64().unwrap()).collect();
    assert_eq!(ids, Vec::from_iter(0..count));
}

/// The reasons of the pipeline's first `count` dead letters.
fn reasons(rig: &Rig, count: usize) -> Vec<String> {
    let mut letters = rig.kafka.tail(&format!("{}.dlq", rig.name), Isolation::Committed);
    let reason = |letter: &shardgate_test_rig::Message| {
        letter.header("__connect.errors.exception.message").unwrap().to_owned()
    };
    letters.wait_for(count).iter().map(reason).collect()
}

/// The data files and staging records among `stored` that no snapshot uses.
fn orphans(catalog: &IcebergCatalog, stored: impl IntoIterator<Item = String>) -> Vec<String> {
    let name = |path: &str| path.rsplit('/').next().unwrap().to_owned();
    let used = catalog.run("files", TABLE);
    let used: BTreeSet<_> =
        used.as_array().unwrap().iter().map(|url| name(url.as_str().unwrap())).collect();
    let is_orphan =
        |path: &String| !path.ends_with(".metadata.json") && !used.contains(&name(path));
    stored.into_iter().filter(is_orphan).collect()
}

/// The rows as `reader` sees them, which is `duckdb` or `pyiceberg`.
#[track_caller]
fn read_with(reader: &str, catalog: &IcebergCatalog, table: &str, s3: Option<&S3>) -> Vec<Value> {
    let (servers, output) =
        (std::env::var("SHARDGATE_SERVERS").unwrap(), tempfile::NamedTempFile::new().unwrap());
    let mut python = Command::new("python3");
    python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/iceberg/read.py"));
    python.args([reader, &catalog.url(), table]).args(s3.map(S3::endpoint));
    python.env("PYTHONPATH", format!("{}:{servers}/formats", fetch_iceberg(&["readers"])));
    assert!(Process::start(python.stdout(Stdio::from(output.reopen().unwrap()))).wait().success());
    sorted(serde_json::from_reader(output).unwrap())
}
