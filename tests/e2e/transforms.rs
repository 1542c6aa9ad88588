//! Transforms without state, between real ends.

use serde_json::json;
use shardgate_test_rig::{Isolation, wait_until};

use crate::rig;

#[test]
fn a_record_that_nothing_changes_keeps_its_bytes_and_a_changed_one_its_order_and_digits() {
    let mut rig = rig(1);
    rig.pipeline["transforms"] = json!([
        { "type": "replace_field", "exclude": "drop" },
        { "type": "jq", "value": ".z = .z", "when": ".z" },
        { "type": "flatten" },
    ]);
    let untouched = "{ \"z\": 1.10, \"a\": \"\\u00e9\" }\r\n";
    let changed =
        r#"{ "z": 1.10, "drop": 1, "m": { "id": 123456789012345678901234567890 }, "a": 1E2 }"#;
    for value in [untouched, changed] {
        rig.kinesis.stream(|stream| stream.put("key", value.as_bytes()));
    }
    rig.ledger.expect("key", untouched);
    rig.ledger.expect("key", r#"{"z":1.10,"m.id":123456789012345678901234567890,"a":1E2}"#);
    let worker = rig.start();
    rig.finish(worker);
}

#[test]
fn records_go_to_the_topics_that_they_name_each_in_order() {
    let mut rig = rig(1);
    let topics = ["a", "b", "large"].map(|suffix| format!("{}-{suffix}", rig.name));
    rig.kafka.create_topic(&topics[2], 1, &[("max.message.bytes", "3000000")]);
    rig.sink(json!({ "topic_config": { "retention.ms": 123_456_789 } }));
    rig.pipeline["transforms"] = json!([{ "type": "jq", "topic": r#""\($topic)-\($key)""# }]);
    rig.kinesis.stream(|stream| {
        for index in 0..100 {
            stream.put(["a", "b"][index % 2], (index / 2).to_string().into_bytes());
        }
        stream.put("large", vec![b'x'; 2 << 20]);
    });
    let worker = rig.start();
    rig.kafka.tail(&topics[2], Isolation::Committed).wait_for(1);
    worker.stop();
    for topic in &topics[..2] {
        let values = rig.kafka.read(topic, Isolation::Committed).into_iter().map(|m| m.value);
        assert!(values.eq((0..50).map(|index| index.to_string())));
        assert_eq!(rig.kafka.setting(topic, "retention.ms"), "123456789");
    }
}

#[test]
fn records_that_are_all_filtered_out_still_advance_the_position() {
    let mut rig = rig(1);
    rig.pipeline["transforms"] = json!([{ "type": "filter" }]);
    let number = rig.kinesis.stream(|stream| stream.put("key", &b"dropped"[..]));
    let worker = rig.start();
    wait_until("the position is stored", || {
        rig.checkpoints(0).iter().any(|checkpoint| checkpoint.position["sequence_number"] == number)
    });
    rig.finish(worker);
}

#[test]
fn a_transform_that_never_returns_holds_up_no_health_check_other_pipeline_or_stop() {
    let shards = std::thread::available_parallelism().unwrap().get();
    let mut rig = rig(shards);
    rig.worker_file["memory_limit"] = json!(format!("{}MiB", 64 * shards));
    let (mut stuck, mut other) = (rig.pipeline.clone(), rig.pipeline.clone());
    stuck["transforms"] = json!([{ "type": "hang" }]);
    other["name"] = json!(format!("{}-other", rig.name));
    other["transforms"] = json!([{ "type": "filter", "when": r#"$text == "absent""# }]);
    let file = rig.folder().join("both.yaml");
    std::fs::write(&file, format!("{stuck}\n---\n{other}\n")).unwrap();
    rig.paths = Some(vec![file]);
    (0..shards).for_each(|shard| rig.put_in(0, shard, 1));

    let worker = rig.start_gated();
    wait_until("each core has a call that hangs", || worker.stdout().lines().count() == shards);
    assert_eq!(worker.get("/healthz").0, 200);
    rig.put(100);
    rig.wait_for_all();
    rig.finish(worker);
}

#[test]
fn a_transform_that_panics_fails_its_task_and_not_the_worker() {
    let mut rig = rig(2);
    rig.pipeline["tasks"] = json!(2);
    rig.pipeline["transforms"] = json!([{ "type": "panic", "when": r#"$text == "bug""# }]);
    rig.keep_dead_letters();
    rig.put_in(0, 0, 3);
    let number = rig.kinesis.stream(|stream| stream.put_in(0, "key", &b"bug"[..]));
    let worker = rig.start_gated();
    let error = worker.wait_for_failure();
    assert!(
        error.contains("the transform `panic`: a bug caused a panic") && error.contains(&number),
        "{error}"
    );

    rig.put_in(0, 1, 3);
    rig.wait_for_all();
    assert_eq!(worker.metric_where("task_state", "\"running\""), 1.0);
    rig.finish(worker);
}
