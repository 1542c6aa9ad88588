//! A checkpoint topic as each format left it, with the state of the real transforms.

use rdkafka::producer::BaseRecord;
use serde_json::json;
use shardgate_test_rig::Isolation;

use crate::rig_with_broker;

/// A worker had read the lines 1 to 3, which were waiting in an open batch.
const FORMAT_1: &str = include_str!("../fixtures/kafka-1.tsv");

/// The same as a snapshot, whose marker had the offset 10,000.
const FORMAT_2: &str = include_str!("../fixtures/kafka-2.jsonl");

#[test]
fn a_topic_of_format_1_is_resumed_with_its_generation_its_identities_and_its_open_batch() {
    let records = FORMAT_1.lines().map(|line| line.split_once('\t').unwrap());
    assert_resumes(records.map(|(key, value)| (key.into(), Some(value.into()))).collect());
}

#[test]
fn a_snapshot_of_format_2_is_resumed_without_the_records_before_it() {
    let fillers = std::iter::repeat_n((r#"["claim","filler"]"#.into(), None), 10_000);
    assert_resumes(
        fillers.chain(FORMAT_2.lines().map(|line| serde_json::from_str(line).unwrap())).collect(),
    );
}

fn assert_resumes(records: Vec<(String, Option<String>)>) {
    // The fixtures name their topic and their transactional ids, so each needs a broker of its own.
    let mut rig = rig_with_broker(1, &[]);
    rig.read_from_file("1\n2\n3\n2\n4\n");
    rig.pipeline = json!({
        "name": "fixture",
        "tasks": 2,
        "source": { "type": "file", "path": "in.jsonl" },
        "transforms": [
            { "type": "dedupe", "by": ".", "ttl": "36500d" },
            { "type": "batch", "id": "fours", "max_count": 4, "max_wait": "36500d" },
        ],
        "sink": { "type": "kafka", "brokers": "${BROKERS}", "topic": "${TOPIC}" },
    });
    let checkpoints = format!("{}.fixture.checkpoints", rig.cluster);
    rig.worker_file["names"] = json!({ "transactional_id_prefix": "fixtures." });
    rig.kafka.create_topic(&checkpoints, 1, &[("cleanup.policy", "compact")]);
    rig.kafka.send(records.iter().map(|(key, value)| {
        let mut record = BaseRecord::to(&checkpoints).key(key);
        record.payload = value.as_ref();
        record
    }));

    let brokers = rig.kafka.brokers.clone();
    let worker = rig.start_with(&[("BROKERS", &brokers), ("TOPIC", "t")]);
    assert_eq!(rig.kafka.tail("t", Isolation::Committed).wait_for(1)[0].value, "[1,2,3,4]");
    worker.wait_for_metric("records_read_total", 2);
    assert_eq!(worker.metric("records_read_total"), 2.0);

    // The definition's digest is still worked out the same way.
    let stored = rig.kafka.read(&checkpoints, Isolation::Committed);
    assert!(stored[records.len()..].iter().all(|entry| !entry.key.contains("\"generation\"")));
}
