//! `shardgate verify`.

use std::time::Duration;

use rdkafka::admin::AdminOptions;
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::BaseRecord;
use rdkafka::{Offset, TopicPartitionList};
use serde_json::{Value, json};
use shardgate_kinesis_fake::{Call, Fault};
use shardgate_test_rig::{Isolation, Message, Rig, block_on};

use crate::rig;

const HOUR: Duration = Duration::from_secs(3600);

/// Runs `verify`, expects this exit code, and returns the report.
#[track_caller]
fn verify(rig: &Rig, code: i32, flags: &[&str]) -> Value {
    let printed = rig.tool("verify", &[flags, &["--json"]].concat()).expect(code, &[]);
    serde_json::from_str(&printed.stdout).unwrap()
}

/// Points the sink at a new topic that holds `messages`.
fn forge(rig: &mut Rig, suffix: &str, messages: &[Message]) {
    let topic = format!("{}.{suffix}", rig.name);
    rig.kafka.create_topic(&topic, 1, &[]);
    rig.kafka.send(messages.iter().map(|message| {
        let headers = message.headers.iter().fold(OwnedHeaders::new(), |all, header| {
            let (key, value) = header.split_once('=').unwrap();
            all.insert(Header { key, value: Some(value) })
        });
        let record = BaseRecord::to(&topic).key(&message.key).payload(&message.value);
        record.timestamp(message.timestamp).headers(headers)
    }));
    rig.sink(json!({ "topic": topic }));
}

#[test]
fn an_exact_copy_passes_and_each_kind_of_difference_is_found_with_its_place() {
    let mut rig = rig(1);
    rig.sink(json!({ "partitions": 1 }));
    rig.put_in(0, 0, 10);
    rig.put_aggregate(&["a", "b", "c"]);
    let [child, _] = rig.kinesis.stream(|stream| stream.split(0));
    rig.put_in(0, child, 10);
    let worker = rig.start();
    let copy = rig.finish(worker);

    let written = |rig: &Rig| (rig.topics(), rig.tail(Isolation::Uncommitted).end_offsets());
    let checkpoints = |rig: &Rig| rig.kafka.committed_offsets(&rig.checkpoint_topic(), 1);
    let before = (written(&rig), checkpoints(&rig));
    // Records past the committed offsets are not missing.
    rig.put(5);
    rig.tool("verify", &[]).expect(0, &["EXACT", "23 records"]);
    assert_eq!((written(&rig), checkpoints(&rig)), before);

    type Damage = fn(&mut Vec<Message>);
    type Expected = &'static [(&'static str, Option<u64>)];
    let cases: [(&str, Damage, Expected); 8] = [
        ("intact", |_| {}, &[]),
        ("removed", |all| drop(all.remove(11)), &[("missing", None)]),
        ("cut", |all| drop(all.pop()), &[("missing", None)]),
        ("repeated", |all| all.insert(4, all[3].clone()), &[("repeated", Some(4))]),
        ("altered", |all| all[5].value.push('!'), &[("missing", None), ("foreign", Some(5))]),
        ("swapped", |all| all.swap(6, 7), &[("reordered", Some(7))]),
        ("child-first", |all| all.swap(12, 13), &[("reordered", Some(13))]),
        (
            "foreign",
            |all| all.push(Message { key: "stranger".into(), ..all[0].clone() }),
            &[("foreign", Some(23))],
        ),
    ];
    for (name, damage, expected) in cases {
        let mut messages = copy.clone();
        damage(&mut messages);
        forge(&mut rig, name, &messages);
        let report = verify(&rig, i32::from(!expected.is_empty()), &[]);
        let differences = report["differences"].as_array().unwrap();
        let found =
            differences.iter().map(|each| (each["kind"].as_str(), each["sink"]["offset"].as_u64()));
        assert!(found.eq(expected.iter().map(|(kind, at)| (Some(*kind), *at))), "{name}: {report}");
        for each in differences.iter().filter(|each| each["kind"] != "foreign") {
            assert!(each["source"]["split"].to_string().contains("shardId-"), "{report}");
        }
    }
    rig.tool("verify", &[]).expect(1, &["DIFFERENT", "1 foreign", "offset 23 in partition 0"]);
}

#[test]
fn a_pipeline_is_verified_while_it_runs_through_reshards_and_a_crash() {
    let mut rig = rig(2);
    rig.pipeline["tasks"] = json!(2);
    let mut worker = rig.start();
    for round in 0..3 {
        rig.put(200);
        rig.wait_for_all();
        let mut running = rig.start_tool("verify", &[]);
        rig.kinesis.stream(|stream| stream.split(round));
        while !running.process.has_exited() {
            rig.put(5);
            std::thread::sleep(Duration::from_millis(20));
        }
        running.finish().expect(0, &["EXACT"]);
        if round == 0 {
            worker.kill();
            worker = rig.start();
        }
    }
    rig.finish(worker);
    assert_eq!(verify(&rig, 0, &[])["records"], rig.ledger.count());
}

#[test]
fn transforms_are_applied_and_dead_letters_are_compared_also_after_a_replay() {
    let mut rig = rig(1);
    let letters = rig.keep_dead_letters();
    let demand = |least: u32| {
        let check = format!(r#"if .n < {least} then error("too small") end"#);
        json!([
            { "type": "dedupe", "by": ".n", "ttl": "1h" },
            { "type": "jq", "value": check },
            { "type": "mask_field", "fields": ["card"] },
        ])
    };
    rig.pipeline["transforms"] = demand(2);
    for n in [5, 0, 6, 5, 1, 7] {
        let value = json!({ "n": n, "card": "4111" }).to_string();
        rig.kinesis.stream(|stream| stream.put("key", value.into_bytes()));
    }
    let worker = rig.start();
    rig.tail(Isolation::Committed).wait_for(3);
    worker.stop();
    rig.tool("verify", &[]).expect(0, &["3 records and 2 dead letters"]);

    rig.pipeline["errors"]["dead_letter_topic"] = json!(format!("{letters}.empty"));
    rig.kafka.create_topic(&format!("{letters}.empty"), 1, &[]);
    rig.tool("verify", &[]).expect(1, &["2 missing", "the dead letter of"]);

    rig.pipeline["errors"]["dead_letter_topic"] = json!(letters);
    rig.pipeline["transforms"] = demand(0);
    rig.tool("dlq replay", &[]).expect(0, &[]);
    rig.tool("verify", &[]).expect(0, &["5 records", "replayed"]);
}

#[test]
fn kafka_and_file_sources_are_verified_too() {
    let (mut from_topic, mut from_file) = (rig(1), rig(1));
    let kafka = shardgate_test_rig::Kafka::shared();
    let topic = from_topic.read_from_kafka(&kafka, 3);
    from_topic.produce(&kafka, &topic, 100);
    from_file.read_from_file((0..100).map(|n| format!("line {n}\n")).collect::<String>());
    for rig in [&mut from_topic, &mut from_file] {
        let worker = rig.start();
        rig.tail(Isolation::Committed).wait_for(100);
        worker.stop();
        assert_eq!(verify(rig, 0, &[])["records"], 100);
        rig.kafka.produce(&rig.name, "stranger", "value");
        assert_eq!(verify(rig, 1, &[])["counts"]["foreign"], 1);
    }
}

#[test]
fn what_cannot_be_judged_never_passes_and_a_range_that_is_left_can() {
    let mut rig = rig(1);
    rig.sink(json!({ "partitions": 1 }));
    for (value, hours) in [("1", 5), ("2", 3), ("3", 3), ("4", 1)] {
        rig.kinesis.stream(|stream| stream.put_aged(0, "key", value.as_bytes(), HOUR * hours));
    }
    let worker = rig.start();
    rig.tail(Isolation::Committed).wait_for(4);
    worker.stop();
    assert_eq!(verify(&rig, 0, &["--from", "4h ago", "--to", "2h ago"])["records"], 2);
    rig.kinesis.inject(Call::GetRecords, None, Fault::EmptyPage, 1);
    assert_eq!(verify(&rig, 0, &["--to", "2h ago"])["records"], 3);
    rig.tool("verify", &["--from", "1h ago", "--to", "2h ago"]).expect(2, &["--from"]);

    for (transform, cause) in [
        (json!({ "type": "jq", "value": "[., now]" }), "jq"),
        (json!({ "type": "batch", "format": "lines", "max_count": 2, "max_wait": "1s" }), "batch"),
    ] {
        rig.pipeline["transforms"] = json!([transform]);
        rig.tool("verify", &[]).expect(3, &["UNKNOWN", cause]);
    }
    rig.pipeline["transforms"] = json!([]);

    // The oldest record expires in Kinesis, and then in the topic.
    rig.kinesis.stream(|stream| stream.retention_hours = 4);
    rig.tool("verify", &[]).expect(3, &["UNKNOWN", "--from"]);
    let mut oldest = TopicPartitionList::new();
    oldest.add_partition_offset(&rig.name, 0, Offset::Offset(1)).unwrap();
    block_on(rig.kafka.admin().delete_records(&oldest, &AdminOptions::new())).unwrap();
    rig.tool("verify", &[]).expect(3, &["UNKNOWN", "--from"]);
    assert_eq!(verify(&rig, 0, &["--from", "2h ago"])["records"], 1);

    rig.kafka.configure_topic(&rig.name, &[("cleanup.policy", "compact")]);
    rig.tool("verify", &["--from", "2h ago"]).expect(3, &["is compacted"]);
}
