//! Each format beside Confluent's serializers and pyarrow. `peer.py` has the orders of
//! `FORMAT.jsonl` as Python's own values.

use std::fs;
use std::time::Duration;

use rdkafka::Message;
use rdkafka::producer::BaseRecord;
use serde_json::{Value, json};
use shardgate_test_rig::{Isolation, Kafka, Registry, consumer_from_start, wait_until};

use super::{FOLDER, peer};
use crate::rig;

fn orders(format: &str) -> String {
    fs::read_to_string(format!("{FOLDER}/{format}.jsonl")).unwrap()
}

/// What a pipeline with this transform makes of `lines`, in hex.
fn encoded(lines: &str, transform: Value) -> Vec<String> {
    let mut rig = rig(1);
    rig.read_from_file(lines);
    rig.kafka.create_topic(&rig.name, 1, &[]);
    rig.pipeline["transforms"] = json!([transform]);
    let _worker = rig.start();
    let consumer = consumer_from_start(rig.kafka.config(), &rig.name, 1, Isolation::Committed);
    let mut records = Vec::new();
    wait_until("all are encoded", || {
        if let Some(Ok(message)) = consumer.poll(Duration::from_millis(20)) {
            let bytes = message.payload().unwrap().iter();
            records.push(bytes.map(|byte| format!("{byte:02x}")).collect());
        }
        records.len() == lines.lines().count()
    });
    records
}

/// `given` has the keys by which `encode` brings its own schema.
fn agrees_with_its_peers(format: &str, message: Option<&str>, given: impl Fn(&str) -> Value) {
    let (registry, kafka, mut decoding) = (Registry::start(), Kafka::shared(), rig(1));
    let topic = decoding.read_from_kafka(&kafka, 1);
    let (subject, orders) = (format!("{topic}-value"), orders(format));
    let theirs = peer(["write", format, &registry.direct_url, &topic]);
    let bytes = |hex: &String| -> Vec<u8> {
        (0..hex.len())
            .step_by(2)
            .map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap())
            .collect()
    };
    let records: Vec<_> = theirs.iter().map(bytes).collect();
    kafka.send(records.iter().map(|record| BaseRecord::to(&topic).key("k").payload(record)));
    kafka.send([BaseRecord::<str, str>::to(&topic).key("k")]);

    decoding.pipeline["transforms"] =
        json!([{ "type": "decode", "format": format, "registry": registry.url }]);
    let _worker = decoding.start();
    let mut tail = decoding.tail(Isolation::Committed);
    let [first, second, tombstone] = tail.wait_for(3) else { panic!("too many records") };
    assert_eq!(format!("{}\n{}\n", first.value, second.value), orders);
    assert_eq!(tombstone.nulls, (false, true));
    assert_eq!(registry.requests(), 3, "one each for the schema, its context and its reference");

    let common = json!({ "type": "encode", "registry": registry.url, "message": message });
    for mut keys in [json!({ "subject": subject }), given(&topic)] {
        keys.as_object_mut().unwrap().extend(common.as_object().unwrap().clone());
        // Python reads only a compiled Protobuf schema, and Apicurio compiles none for it.
        let is_readable = format != "protobuf" || keys["schema_file"].is_null();
        let ours = encoded(&orders, keys);
        if is_readable {
            peer(
                ["read", format, &registry.direct_url, &topic]
                    .into_iter()
                    .chain(ours.iter().map(|hex| &**hex)),
            );
        }
        if format != "json_schema" {
            assert!(ours.iter().map(|hex| &hex[10..]).eq(theirs.iter().map(|hex| &hex[10..])));
        }
    }

    let mut rig = rig(1);
    rig.read_from_file(&orders);
    let lake = rig.folder().join("lake");
    rig.pipeline["sink"] = json!({
        "type": "s3", "url": format!("file://{}", lake.display()), "path": "all", "roll": { "age": "200ms" },
        "format": "parquet", "parquet": { "registry": registry.url, "subject": subject, "message": message, "types": "native" },
    });
    rig.worker_file["kafka"] = json!({ "brokers": kafka.brokers });
    let _worker = rig.start();
    let file = || fs::read_dir(lake.join("all")).ok()?.next()?.ok();
    wait_until("there is a file", || file().is_some());
    peer(["table", format, file().unwrap().path().to_str().unwrap()]);
}

#[test]
fn avro_agrees_with_confluent_s_serializer_and_pyarrow() {
    agrees_with_its_peers("avro", None, |topic| {
        let address =
            json!({ "name": "shop.Address", "subject": format!("{topic}-address"), "version": 1 });
        json!({ "schema_file": format!("{FOLDER}/order.avsc"), "references": [address] })
    });
}

#[test]
fn protobuf_agrees_with_confluent_s_serializer_and_pyarrow() {
    agrees_with_its_peers("protobuf", Some("Events.Order"), |_| {
        let address = json!({ "subject": "address.proto", "version": 1 });
        json!({ "schema_file": format!("{FOLDER}/order.proto"), "references": [address] })
    });
}

#[test]
fn json_schema_agrees_with_confluent_s_serializer_and_pyarrow() {
    agrees_with_its_peers("json_schema", None, |topic| {
        let address =
            json!({ "name": "address.json", "subject": format!("{topic}-address"), "version": 1 });
        json!({ "format": "json_schema", "schema_file": format!("{FOLDER}/order.json"), "references": [address] })
    });
}

#[test]
fn a_frame_has_bare_bytes_and_counts_only_declared_messages_as_java_s_serializers_do() {
    let registry = Registry::start();
    let decimal = r#"{"type":"bytes","logicalType":"decimal","precision":9}"#;
    let nested =
        "syntax = 'proto3'; message A { map<string, string> m = 1; message B { int32 n = 1; } }";
    for (format, schema, message, json, body) in [
        ("avro", decimal, None, "554", &[0x02, 0x2a][..]),
        ("protobuf", nested, Some("A.B"), r#"{"n":7}"#, &[4, 0, 0, 8, 7]),
    ] {
        let mut rig = rig(1);
        let encode = json!({ "type": "encode", "registry": registry.url, "format": format, "schema": schema, "message": message });
        let hex: String = body.iter().map(|byte| format!("{byte:02x}")).collect();
        assert_eq!(encoded(&format!("{json}\n"), encode.clone())[0][10..], hex);

        rig.pipeline["transforms"] =
            json!([encode, { "type": "decode", "registry": registry.url }]);
        rig.kinesis.stream(|stream| stream.put("key", json.as_bytes()));
        rig.ledger.expect("key", json);
        let worker = rig.start();
        rig.finish(worker);
    }
}

#[test]
fn parquet_gives_a_record_with_a_removed_field_an_earlier_version() {
    let (registry, mut rig) = (Registry::start(), rig(1));
    let extra = json!({ "name": "gone", "type": "int", "default": 0 });
    registry.register(&rig.name, &super::note_schema(&[extra]));
    registry.register(&rig.name, &super::note_schema(&[]));
    let rows = [json!({ "text": "new" }), json!({ "text": "old", "gone": 7 })];
    rig.read_from_file(format!("{}\n{}\n", rows[0], rows[1]));
    let lake = rig.folder().join("lake");
    rig.pipeline["sink"] = json!({
        "type": "s3", "url": format!("file://{}", lake.display()), "path": "all", "roll": { "age": "200ms" },
        "format": "parquet", "parquet": { "registry": registry.url, "subject": rig.name },
    });
    rig.worker_file["kafka"] = json!({ "brokers": rig.kafka.brokers });
    let _worker = rig.start();
    let files =
        || fs::read_dir(lake.join("all")).into_iter().flatten().map(|file| file.unwrap().path());
    wait_until("there are two files", || files().count() == 2);
    let mut files: Vec<_> = files().collect();
    files.sort();
    for (file, row) in files.iter().zip(rows) {
        let read: Value = serde_json::from_str(&peer(["rows", file.to_str().unwrap()])[0]).unwrap();
        assert_eq!(read, json!(["SNAPPY", [row]]));
    }
}
