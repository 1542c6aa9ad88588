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
        (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect()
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
    assert_eq!(registry.requests(), 2, "one for the schema, and one for its reference");

    let common = json!({ "type": "encode", "registry": registry.url, "message": message });
    for mut keys in [json!({ "subject": subject }), given(&topic)] {
        keys.as_object_mut().unwrap().extend(common.as_object().unwrap().clone());
        let ours = encoded(&orders, keys);
        peer(["read", format, &registry.direct_url, &topic].into_iter().chain(ours.iter().map(|hex| &**hex)));
        if format != "json_schema" {
            assert!(ours.iter().map(|hex| &hex[10..]).eq(theirs.iter().map(|hex| &hex[10..])));
        }
    }

    let mut rig = rig(1);
    rig.read_from_file(&orders);
    let lake = rig.folder().join("lake");
    rig.pipeline["sink"] = json!({
        "type": "s3", "url": format!("file://{}", lake.display()), "path": "all", "roll": { "age": "200ms" },
        "format": "parquet", "parquet": { "registry": registry.url, "subject": subject, "message": message },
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
        let address = json!({ "name": "shop.Address", "subject": format!("{topic}-address"), "version": 1 });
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
        let address = json!({ "name": "address.json", "subject": format!("{topic}-address"), "version": 1 });
        json!({ "format": "json_schema", "schema_file": format!("{FOLDER}/order.json"), "references": [address] })
    });
}
