//! One table of edge values, through every pair of decoder and sink. Other programs write the input and
//! read the output. A value must be stored as what it means, or rejected.

use std::path::Path;
use std::process::Command;

use rdkafka::producer::BaseRecord;
use serde_json::{Value, json};
use shardgate_test_rig::{Isolation, Kafka, Postgres, Rig};

use super::FOLDER;
use crate::local::files_below;
use crate::rig;

/// What `edge_values.py` prints.
#[track_caller]
fn python(arguments: &[&str]) -> String {
    let libraries = format!("{}/formats", std::env::var("SHARDGATE_SERVERS").unwrap());
    let mut python = Command::new("python3");
    python.arg(format!("{FOLDER}/edge_values.py")).args(arguments).env("PYTHONPATH", libraries);
    let output = python.output().unwrap();
    assert!(output.status.success(), "{arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn bytes_of(hex: &str) -> Vec<u8> {
    (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect()
}

/// Runs the pipeline until each of `count` records is delivered or set aside. Returns how many are set aside.
fn run(rig: &mut Rig, count: usize) -> usize {
    let worker = rig.start();
    let handled = |name| worker.metric(name) as usize;
    shardgate_test_rig::wait_until("all are handled", || {
        handled("records_committed_total") + handled("dead_letters_total") == count
    });
    let letters = handled("dead_letters_total");
    worker.stop();
    letters
}

fn through_every_sink(decoder: &str) {
    let (kafka, postgres) = (Kafka::shared(), Postgres::started());
    let input: Value = serde_json::from_str(&python(&["input", decoder])).unwrap();
    let records = input["records"].as_array().unwrap().iter();
    let records: Vec<_> = records.map(|hex| bytes_of(hex.as_str().unwrap())).collect();
    let schema = json!({ "format": "avro", "schema": input["avro_schema"].to_string() });
    postgres.query(input["create_table"].as_str().unwrap());

    for sink in ["postgres", "parquet", "jsonl", "avro"] {
        let mut rig = rig(1);
        let (topic, output) = (rig.read_from_kafka(&kafka, 1), rig.folder().join("output"));
        kafka.send(records.iter().map(|value| BaseRecord::<(), _>::to(&topic).payload(value)));
        rig.pipeline["transforms"] = input["transforms"].clone();
        rig.keep_dead_letters();
        let lake = json!({ "type": "s3", "url": format!("file://{}", output.display()), "path": "all", "roll": { "age": "100ms" } });
        match sink {
            "postgres" => {
                rig.pipeline["sink"] =
                    json!({ "type": "postgres", "url": postgres.url, "table": "t" });
                rig.pipeline["errors"] = json!({ "dead_letter_table": "letters" });
            }
            "parquet" => {
                rig.pipeline["sink"] = lake;
                rig.sink(json!({ "format": "parquet", "parquet": schema }));
            }
            "jsonl" => rig.pipeline["sink"] = lake,
            _ => {
                let mut encode = schema.clone();
                encode["type"] = json!("encode");
                rig.pipeline["transforms"].as_array_mut().unwrap().push(encode);
            }
        }
        let letters = run(&mut rig, records.len());
        if sink == "postgres" {
            std::fs::write(&output, postgres.query("SELECT to_json(t) FROM t").join("\n")).unwrap();
        } else if sink == "avro" {
            std::fs::write(
                &output,
                json!(kafka.read_bytes(&rig.name, Isolation::Committed)).to_string(),
            )
            .unwrap();
        }
        python(&["check", decoder, sink, output.to_str().unwrap(), &letters.to_string()]);
    }
}

#[test]
fn from_json() {
    through_every_sink("json");
}

#[test]
fn from_avro() {
    through_every_sink("avro");
}

#[test]
fn from_protobuf() {
    through_every_sink("protobuf");
}

#[test]
fn from_json_schema() {
    through_every_sink("json_schema");
}

#[test]
fn from_connect_json() {
    through_every_sink("connect_json");
}

#[test]
fn from_dynamodb() {
    through_every_sink("dynamodb");
}

/// Writes `lines` as Parquet with these keys. Returns the first file, and how many were rejected.
fn write_parquet(rig: &mut Rig, lines: &[Value], keys: Value) -> (String, usize) {
    let text: String = lines.iter().map(|line| format!("{line}\n")).collect();
    let (_, lake) = crate::local::without_servers(rig, &text);
    rig.sink(json!({ "format": "parquet", "parquet": keys }));
    rig.pipeline["errors"] = json!({ "dead_letter_path": rig.folder().join("letters") });
    let letters = run(rig, lines.len());
    (files_below(Path::new(&lake))[0].display().to_string(), letters)
}

#[test]
fn nanoseconds_of_protobuf_are_rejected_by_parquet_or_cut_on_request() {
    let schema = "syntax = 'proto3'; import 'google/protobuf/timestamp.proto'; message A { google.protobuf.Timestamp at = 1; }";
    let lines = ["2026-01-31T08:00:00.000001Z", "1969-12-31T23:59:59.123456789Z"]
        .map(|at| json!({ "at": at }));
    let keys =
        |truncates| json!({ "format": "protobuf", "schema": schema, "truncate_times": truncates });
    assert_eq!(write_parquet(&mut rig(1), &lines, keys(false)).1, 1);
    let mut rig = rig(1);
    let (file, _) = write_parquet(&mut rig, &lines, keys(true));
    assert!(super::peer(["rows", &file])[0].contains("1969-12-31 23:59:59.123456+00:00"));
}

#[test]
fn spark_reads_times_of_day_nanoseconds_and_uuids() {
    let logical = |name, stored: &str, logical| json!({ "name": name, "type": { "type": stored, "logicalType": logical } });
    let fields = [
        logical("millis", "int", "time-millis"),
        logical("micros", "long", "time-micros"),
        logical("nanos", "long", "timestamp-nanos"),
        logical("local", "long", "local-timestamp-nanos"),
        json!({ "name": "id", "type": { "type": "fixed", "name": "Id", "size": 16, "logicalType": "uuid" } }),
    ];
    let row = json!({
        "millis": "08:00:00.5", "micros": "23:59:59.999999", "nanos": "2026-01-31T08:00:00.123456789Z",
        "local": "2026-01-31T08:00:00.123456789", "id": "123e4567-e89b-12d3-a456-426614174000",
    });
    let schema = json!({ "type": "record", "name": "Row", "fields": fields }).to_string();
    let mut rig = rig(1);
    let (file, _) = write_parquet(
        &mut rig,
        std::slice::from_ref(&row),
        json!({ "format": "avro", "schema": schema }),
    );
    let fetch = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/servers/fetch-spark"))
        .output()
        .unwrap();
    assert!(fetch.status.success(), "{}", String::from_utf8_lossy(&fetch.stderr));
    let script = "import sys; from pyspark.sql import SparkSession as S
spark = S.builder.master('local[1]').config('spark.ui.enabled', 'false').config('spark.local.dir', '.').getOrCreate()
print(spark.read.parquet(sys.argv[1]).toJSON().first())";
    let mut spark = Command::new("python3");
    spark.args(["-c", script, &file]).current_dir(rig.folder()).env("SPARK_LOCAL_IP", "127.0.0.1");
    let read =
        spark.env("PYTHONPATH", str::from_utf8(&fetch.stdout).unwrap().trim()).output().unwrap();
    let found = serde_json::from_slice::<Value>(&read.stdout);
    assert_eq!(found.ok(), Some(row), "{}", String::from_utf8_lossy(&read.stderr));
}
