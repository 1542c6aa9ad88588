//! Records that cannot be delivered, with a dead-letter topic and without.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::json;
use shardgate_kinesis_fake::{aggregate, seal};
use shardgate_test_rig::{Isolation, Rig};

use crate::rig;

const REASON: &str = "__connect.errors.exception.message";

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn put(rig: &Rig, value: impl AsRef<[u8]>) -> String {
    rig.kinesis.stream(|stream| stream.put("key", value.as_ref()))
}

fn put_good(rig: &mut Rig) {
    let value = json!({ "id": rig.ledger.count() }).to_string();
    put(rig, &value);
    rig.ledger.expect("key", &value);
}

#[test]
fn each_kind_of_bad_input_rejects_only_its_record() {
    let mut rig = rig(1);
    rig.worker_file["memory_limit"] = json!("64MiB");
    rig.pipeline["transforms"] = json!([
        { "type": "decompress", "pass_uncompressed": true },
        { "type": "split" },
        { "type": "jq", "value": "select(.id)" },
    ]);
    let letters = rig.keep_dead_letters();
    let whole = gzip(br#"{"id":"never seen"}"#);
    let bad = [
        (b"{\"id\":".to_vec(), "invalid JSON at byte 6"),
        (b"{\"id\":\"\xff\"}".to_vec(), "invalid UTF-8 at byte 7"),
        (whole[..whole.len() - 12].to_vec(), "the gzip data is cut off"),
        (gzip(&vec![0; 1 << 20]).repeat(800), "holds more than `max_size`"),
        (vec![b'['; 500_000], "nested more than 128 levels"),
        (gzip(&b"1\n".repeat(1 << 19)).repeat(15), "expands to more than 32MiB"),
        (gzip(&[&b"["[..], &b"0,".repeat(1 << 21), b"0]"].concat()), "more than 32MiB"),
    ];
    let mut numbers = Vec::new();
    for (value, _) in &bad {
        numbers.push(put(&rig, value));
        put_good(&mut rig);
    }

    let worker = rig.start();
    rig.wait_for_all();
    worker.wait_for_metric("dead_letters_total", bad.len());
    assert_eq!(worker.metric("task_restarts_total"), 0.0);
    rig.finish(worker);
    let letters = rig.kafka.read(&letters, Isolation::Committed);
    assert_eq!(letters.len(), bad.len());
    for ((letter, (_, reason)), number) in letters.iter().zip(&bad).zip(numbers) {
        assert!(letter.header(REASON).unwrap().contains(reason), "{:?}", letter.headers);
        assert_eq!(letter.header("__connect.errors.offset"), Some(&*number));
    }
}

#[test]
fn a_letter_has_the_record_as_it_came_and_says_where_from_and_why() {
    let mut rig = rig(1);
    rig.source(json!({ "metadata_headers": true }));
    rig.pipeline["transforms"] = json!([
        { "type": "jq", "key": "\"new\"", "value": "{n: .m}", "topic": "\"elsewhere\"" },
        { "type": "cast", "id": "numbers", "spec": "n:int8" },
    ]);
    let letters = rig.keep_dead_letters();
    let number = put(&rig, aggregate(&[("key", r#"{ "m": "secret" }"#)]));
    let worker = rig.start();
    let letter = rig.kafka.tail(&letters, Isolation::Committed).wait_for(1)[0].clone();

    assert_eq!((&*letter.key, &*letter.value), ("key", r#"{ "m": "secret" }"#));
    let position = json!({ "sequence_number": number, "sub_sequence_number": 0 }).to_string();
    for (name, value) in [
        ("kinesis.sequence_number", &*number),
        ("__connect.errors.topic", &rig.name),
        ("__connect.errors.connector.name", &rig.name),
        ("__connect.errors.task.id", "0"),
        ("__connect.errors.stage", "TRANSFORMATION"),
        ("__connect.errors.class.name", "cast"),
        (REASON, "`n`: a string cannot be cast to int8"),
        ("shardgate.split", "shardId-000000000000"),
        ("shardgate.position", &position),
        ("shardgate.rejected_by", "numbers"),
    ] {
        assert_eq!(letter.header(name), Some(value), "{name}");
    }
    assert!(
        letter.header("shardgate.timestamp").unwrap().parse::<i64>().unwrap() <= letter.timestamp
    );
    worker.wait_for_log("sending records to the dead-letter queue");
    assert!(!worker.log().contains("secret"));
}

#[test]
fn what_the_brokers_would_refuse_is_set_aside_without_its_neighbours() {
    let mut rig = rig(1);
    rig.kafka.create_topic(
        &rig.name,
        1,
        &[("max.message.bytes", "5000"), ("cleanup.policy", "compact")],
    );
    rig.pipeline["transforms"] = json!([{
        "type": "jq",
        "value": "if .grow then .pad = \"x\" * .grow end",
        "key": "if .keyless then null else empty end",
        "topic": ".topic // empty",
        "timestamp": ".time // empty",
    }]);
    let letters = rig.keep_dead_letters();
    let bad = [
        (json!({ "grow": 5000 }), "`max.message.bytes`"),
        (json!({ "keyless": true }), "is compacted"),
        (json!({ "time": -5 }), "before 1970"),
        (json!({ "time": 1e15 }), "in the future"),
        (json!({ "topic": "a/b".repeat(200_000) }), "a topic's name has"),
        (json!({ "topic": rig.checkpoint_topic() }), "checkpoint topic"),
        (json!({ "topic": letters }), "the dead-letter topic"),
        (json!({ "topic": "__consumer_offsets" }), "Kafka's own"),
        (json!({ "topic": letters.replace('.', "_") }), "only in `.` and `_`"),
    ];
    for (value, _) in &bad {
        put(&rig, value.to_string());
        put_good(&mut rig);
    }
    let worker = rig.start();
    worker.wait_for_metric("dead_letters_total", bad.len());
    assert_eq!(worker.metric("records_committed_total"), bad.len() as f64);
    rig.finish(worker);
    let letters = rig.kafka.read(&letters, Isolation::Committed);
    assert_eq!(letters.len(), bad.len());
    for (letter, (value, reason)) in letters.iter().zip(bad) {
        assert_eq!((&*letter.key, &letter.value), ("key", &value.to_string()));
        assert!(letter.header(REASON).unwrap().contains(reason), "{:?}", letter.headers);
    }
}

#[test]
fn without_transforms_a_letter_too_large_for_its_topic_loses_its_value_and_says_so() {
    let mut rig = rig(1);
    let letters = rig.keep_dead_letters();
    put(&rig, vec![b'x'; 2 << 20]);
    // Its one record names a key that the table lacks.
    put(&rig, seal(b"\x1a\x05\x08\x03\x1a\x01x"));
    put_good(&mut rig);
    let worker = rig.start();
    rig.finish(worker);
    let mut letters = rig.kafka.read(&letters, Isolation::Committed);
    letters.sort_by_key(|letter| letter.header("shardgate.rejected_by").map(str::to_owned));
    let [large, invalid] = &letters[..] else { panic!("{letters:?}") };
    assert_eq!((large.nulls, large.header("shardgate.omitted")), ((false, true), Some("value")));
    assert_eq!(
        (invalid.nulls, invalid.header("shardgate.rejected_by")),
        ((false, false), Some("source"))
    );
}

#[test]
fn without_a_dead_letter_topic_a_rejected_record_stops_its_task_after_those_before_it() {
    let mut rig = rig(1);
    rig.pipeline["transforms"] = json!([{ "type": "split" }, { "type": "jq", "value": "." }]);
    put_good(&mut rig);
    let number = put(&rig, "1\njunk");
    put(&rig, "2");
    let worker = rig.start();
    let error = worker.wait_for_failure();
    for part in [&number, "the transform `jq`: invalid JSON", "`errors.dead_letter_topic`"] {
        assert!(error.contains(part), "{part} is not in: {error}");
    }
    rig.finish(worker);

    let letters = rig.keep_dead_letters();
    ["1", "2"].iter().for_each(|value| rig.ledger.expect("key", value));
    let worker = rig.start();
    rig.finish(worker);
    let letters = rig.kafka.read(&letters, Isolation::Committed);
    assert_eq!(letters.iter().map(|letter| &*letter.value).collect::<Vec<_>>(), ["junk"]);
}

#[test]
fn max_rate_stops_a_pipeline_that_rejects_too_much_and_keeps_the_letters() {
    let mut rig = rig(1);
    rig.pipeline["transforms"] = json!([{ "type": "jq", "value": "." }]);
    let letters = rig.keep_dead_letters();
    rig.pipeline["errors"]["max_rate"] = json!("10%");
    (0..5).for_each(|_| drop(put(&rig, "junk")));
    (0..95).for_each(|_| put_good(&mut rig));
    let worker = rig.start();
    rig.wait_for_all();
    assert_eq!(worker.get("/readyz").0, 200);

    put(&rig, aggregate(&[("key", "junk"); 20]));
    let error = worker.wait_for_failure();
    assert!(error.contains("more than `errors.max_rate` allows"), "{error}");
    assert!(rig.kafka.read(&letters, Isolation::Committed).len() > 10);
    worker.stop();

    rig.pipeline["errors"]["max_rate"] = json!("100%");
    put_good(&mut rig);
    let worker = rig.start();
    rig.finish(worker);
    assert_eq!(rig.kafka.read(&letters, Isolation::Committed).len(), 25);
}

#[test]
fn a_compacted_dead_letter_topic_is_refused() {
    let mut rig = rig(1);
    let letters = rig.keep_dead_letters();
    rig.kafka.create_topic(&letters, 1, &[("cleanup.policy", "compact")]);
    assert!(rig.start().wait_for_failure().contains("Set cleanup.policy=delete"));
}
