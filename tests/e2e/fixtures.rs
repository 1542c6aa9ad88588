//! A checkpoint topic as format 1 left it, with the state of the real transforms.

use serde_json::json;
use shardgate_test_rig::Isolation;

use crate::rig;

/// A worker had read the lines 1 to 3, which were waiting in an open batch.
const TOPIC: &str = include_str!("../fixtures/kafka-1.tsv");

#[test]
fn a_topic_of_format_1_is_resumed_with_its_generation_its_identities_and_its_open_batch() {
    let mut rig = rig(1);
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
    for (key, value) in TOPIC.lines().map(|line| line.split_once('\t').unwrap()) {
        rig.kafka.produce(&checkpoints, key, value);
    }

    let brokers = rig.kafka.brokers.clone();
    let worker = rig.start_with(&[("BROKERS", &brokers), ("TOPIC", "t")]);
    assert_eq!(rig.kafka.tail("t", Isolation::Committed).wait_for(1)[0].value, "[1,2,3,4]");
    worker.wait_for_metric("records_read_total", 2);
    assert_eq!(worker.metric("records_read_total"), 2.0);

    // The definition's digest is still worked out the same way.
    let stored = rig.kafka.read(&checkpoints, Isolation::Committed);
    assert_eq!(stored.iter().filter(|entry| entry.key.contains("\"generation\"")).count(), 2);
}
