//! The `kafka` source.

use std::time::Duration;

use rdkafka::admin::{AdminOptions, NewPartitions};
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseRecord, Producer};
use rdkafka::{Offset, TopicPartitionList};
use serde_json::{Value, json};
use shardgate_test_rig::{Gate, Isolation, Kafka, Rig, block_on, wait_until};

use crate::rig;

const PATIENCE: Duration = Duration::from_secs(60);

fn from_topic(partitions: i32) -> (Rig, Kafka, String) {
    let (mut rig, kafka) = (rig(1), Kafka::shared());
    let topic = rig.read_from_kafka(&kafka, partitions);
    rig.sink(json!({ "partitions": 1 }));
    (rig, kafka, topic)
}

fn at(topic: &str, offset: i64) -> TopicPartitionList {
    let mut list = TopicPartitionList::new();
    list.add_partition_offset(topic, 0, Offset::Offset(offset)).unwrap();
    list
}

fn old_records(kafka: &Kafka, topic: &str, count: usize) {
    kafka.send(
        (0..count)
            .map(|_| BaseRecord::to(topic).key("old").payload("old").timestamp(1_700_000_000_000)),
    );
}

#[test]
fn headers_tombstones_and_times_are_kept_and_only_committed_records_are_read() {
    let (mut rig, kafka, topic) = from_topic(1);
    let header = |value: Option<&'static str>| Header { key: "h", value };
    let headers = OwnedHeaders::new().insert(header(Some("1"))).insert(header(None));
    kafka.send([
        BaseRecord::<str, str>::to(&topic)
            .key("gone")
            .headers(headers)
            .timestamp(1_790_000_000_000),
        BaseRecord::to(&topic).payload(""),
    ]);
    kafka.open_transaction(&rig.name, &topic, "a", "aborted").abort_transaction(PATIENCE).unwrap();
    let open = kafka.open_transaction(&rig.name, &topic, "a", "late");
    let worker = rig.start();
    worker.wait_for_metric("records_committed_total", 2);
    assert_eq!(worker.metric("records_read_total"), 2.0);
    open.commit_transaction(PATIENCE).unwrap();

    let seen = rig.tail(Isolation::Committed).wait_for(3).to_vec();
    assert_eq!(
        (seen[0].nulls, seen[0].timestamp, &seen[0].headers.join(" ")),
        ((false, true), 1_790_000_000_000, &"h=1 h=".into())
    );
    assert_eq!((seen[1].nulls, &*seen[2].value), ((true, false), "late"));
    wait_until("it is caught up", || worker.metric("lag_seconds") == 0.0);
}

#[test]
fn lag_is_absent_until_it_is_known_and_on_a_worker_without_tasks() {
    let (rig, kafka, topic) = from_topic(1);
    let mut rig = rig.clustered();
    old_records(&kafka, &topic, 5);
    rig.close_gate(Gate::HoldRecords);
    let first = rig.start_gated();
    wait_until("the backlog is read", || {
        assert_ne!(first.metric("lag_seconds"), 0.0);
        first.log().contains("is held")
    });
    assert_ne!(first.metric("lag_seconds"), 0.0);
    rig.open_gate(Gate::HoldRecords);
    wait_until("it is caught up", || first.metric("lag_seconds") == 0.0);

    let second = rig.start();
    second.wait_until_ready();
    wait_until("only the worker with the task reports a lag", || {
        let lags = [&first, &second].map(|worker| worker.metric("lag_seconds"));
        lags.contains(&0.0) && lags.iter().any(|lag| lag.is_nan())
    });
}

#[test]
fn a_bad_record_is_named_by_its_own_offset() {
    let (mut rig, kafka, topic) = from_topic(1);
    ["{}", "junk"].into_iter().for_each(|value| kafka.produce(&topic, "key", value));
    rig.pipeline["transforms"] = json!([{ "type": "jq", "value": ".a = 1" }]);
    let error = rig.start().wait_for_failure();
    assert!(error.contains("the record at offset 1 "), "{error}");

    rig.keep_dead_letters();
    rig.start().wait_for_metric("dead_letters_total", 1);
    rig.tool("dlq show", &[]).expect(0, &[" at offset 1\n"]);
}

#[test]
fn new_partitions_and_topics_are_found_and_read_whole_by_one_consumer() {
    let (mut rig, kafka, topic) = from_topic(1);
    old_records(&kafka, &topic, 3);
    rig.source(
        json!({ "topics": null, "pattern": format!(r"{}\.in.*", rig.name), "start": "latest" }),
    );
    let worker = rig.start();
    worker.wait_until_ready();
    rig.produce(&kafka, &topic, 10);
    rig.wait_for_all();
    let (threads, _) = worker.process.threads_and_descriptors();

    block_on(
        kafka.admin().create_partitions(&[NewPartitions::new(&topic, 30)], &AdminOptions::new()),
    )
    .unwrap();
    wait_until("the partitions exist", || kafka.partitions(&topic) == 30);
    kafka.send([BaseRecord::to(&topic).partition(29).key("new").payload(&rig.ledger.next("new"))]);
    kafka.create_topic(&format!("{topic}2"), 1, &[]);
    kafka.produce(&format!("{topic}2"), "other", &rig.ledger.next("other"));
    rig.wait_for_all();
    assert!(worker.process.threads_and_descriptors().0 < threads + 20);
    rig.finish(worker);
}

#[test]
fn a_new_topic_under_a_pattern_restarts_no_task_and_stores_only_its_own_start() {
    let (mut rig, kafka, topic) = from_topic(4);
    rig.source(json!({ "topics": null, "pattern": format!(r"{}\.in.*", rig.name) }));
    rig.pipeline["tasks"] = json!(4);
    let worker = rig.start();
    worker.wait_for_state(&rig.name, "RUNNING", 4);
    let stored = rig.kafka.read(&rig.checkpoint_topic(), Isolation::Committed).len();

    let late = format!("{topic}2");
    kafka.create_topic(&late, 4, &[]);
    rig.produce(&kafka, &late, 100);
    rig.wait_for_all();
    assert_eq!(worker.log().matches("task is running").count(), 4);
    let mut added = rig.kafka.read(&rig.checkpoint_topic(), Isolation::Committed).split_off(stored);
    added.retain(|entry| {
        ["split", "claim", "writer"]
            .iter()
            .all(|kind| !entry.key.starts_with(&format!("[\"{kind}\"")))
    });
    assert_eq!(
        Vec::from_iter(added.into_iter().map(|entry| entry.key)),
        [json!(["start", late]).to_string()]
    );
    rig.finish(worker);
}

#[test]
fn it_takes_over_from_a_group_once_that_has_stopped_and_keeps_its_offsets_current() {
    let (mut rig, kafka, topic) = from_topic(1);
    old_records(&kafka, &topic, 5);
    rig.produce(&kafka, &topic, 10);
    rig.source(json!({ "start": "group_offsets", "group_id": topic }));
    assert!(rig.start().wait_for_log("has no offset").to_string().contains("Check `group_id`"));

    let consumer = || {
        kafka
            .config()
            .set("group.id", &topic)
            .set("enable.auto.commit", "false")
            .create::<BaseConsumer>()
            .unwrap()
    };
    let member = consumer();
    member.subscribe(&[&topic]).unwrap();
    wait_until("it has joined", || {
        member.poll(Duration::ZERO).is_none() && member.assignment().unwrap().count() == 1
    });
    member.commit(&at(&topic, 3), CommitMode::Sync).unwrap();
    rig.source(json!({ "start": null }));
    rig.start().wait_for_log("has offsets, which would be overwritten");
    rig.source(json!({ "start": "group_offsets" }));
    let worker = rig.start();
    worker.wait_for_log("still has members");
    member.commit(&at(&topic, 5), CommitMode::Sync).unwrap();
    drop(member);

    let tool = consumer();
    wait_until("a lag tool sees the position", || {
        tool.committed_offsets(at(&topic, 0), PATIENCE).unwrap().elements()[0].offset()
            == Offset::Offset(15)
    });
    rig.finish(worker);

    // The checkpoint alone says where to resume.
    tool.commit(&at(&topic, 0), CommitMode::Sync).unwrap();
    rig.produce(&kafka, &topic, 1);
    let worker = rig.start();
    rig.finish(worker);
}

#[test]
fn a_pattern_that_matched_nothing_at_first_skips_no_later_topic() {
    let (mut rig, kafka, topic) = from_topic(1);
    let late = format!("{topic}-late");
    rig.source(json!({ "topics": null, "pattern": late, "start": "latest" }));
    let worker = rig.start();
    worker.wait_until_ready();
    worker.stop();
    kafka.create_topic(&late, 1, &[]);
    rig.produce(&kafka, &late, 5);
    rig.pipeline["tasks"] = json!(2);
    let worker = rig.start();
    rig.finish(worker);
}

#[test]
fn a_time_starts_at_the_first_record_from_then_on() {
    let (mut rig, kafka, topic) = from_topic(3);
    old_records(&kafka, &topic, 5);
    rig.produce(&kafka, &topic, 20);
    rig.source(json!({ "start": "1h ago" }));
    let worker = rig.start();
    rig.finish(worker);
}

fn after_a_loss(lose: impl Fn(&Kafka, &str), words: &str) {
    let (mut rig, kafka, topic) = from_topic(1);
    rig.produce(&kafka, &topic, 5);
    let worker = rig.start();
    rig.finish(worker);
    lose(&kafka, &topic);
    rig.produce(&kafka, &topic, 10);
    let error = rig.start().wait_for_failure();
    assert!(error.contains(words) && error.contains("on_data_loss: continue"), "{error}");

    rig.source(json!({ "on_data_loss": "continue" }));
    let worker = rig.start();
    rig.wait_for_all();
    assert_eq!(worker.metric("kafka_data_loss_total"), 1.0);
    rig.finish(worker);
}

#[test]
fn records_that_were_deleted_unread_follow_on_data_loss() {
    let truncate = |kafka: &Kafka, topic: &str| {
        old_records(kafka, topic, 3);
        block_on(kafka.admin().delete_records(&at(topic, 8), &AdminOptions::new())).unwrap();
    };
    after_a_loss(truncate, "the offsets from 5 to 7 were deleted unread");
}

#[test]
fn a_topic_that_was_created_again_follows_on_data_loss() {
    let recreate = |kafka: &Kafka, topic: &str| {
        kafka.delete_topics(&[topic]);
        kafka.create_topic(topic, 1, &[]);
    };
    after_a_loss(recreate, "created again");
}

#[test]
fn a_missing_topic_is_named_and_offsets_can_be_edited() {
    let (mut rig, kafka, topic) = from_topic(1);
    kafka.delete_topics(&[&topic]);
    let (worker, path) = (rig.start(), format!("/connectors/{}", rig.name));
    worker.wait_for_log(&format!("the topic {topic} does not exist"));
    kafka.create_topic(&topic, 1, &[]);
    rig.produce(&kafka, &topic, 5);
    rig.wait_for_all();

    worker.call("PUT", &format!("{path}/stop"), &Value::Null);
    worker.wait_for_state(&rig.name, "STOPPED", 0);
    let edit = json!({ "offsets": [{ "partition": { "kafka_topic": topic, "kafka_partition": 0 }, "offset": { "kafka_offset": 3 } }] });
    let (code, reply) = worker.call("PATCH", &format!("{path}/offsets"), &edit);
    assert_eq!(code, 200, "{reply}");
    worker.call("PUT", &format!("{path}/resume"), &Value::Null);
    assert_eq!(rig.tail(Isolation::Committed).wait_for(7)[5].value, "key-3#3");
}

#[test]
fn a_group_that_is_named_later_keeps_the_offsets_that_others_have_stored() {
    let (mut rig, kafka, topic) = from_topic(1);
    rig.produce(&kafka, &topic, 10);
    let worker = rig.start();
    rig.finish(worker);
    let other: BaseConsumer = kafka.config().set("group.id", &topic).create().unwrap();
    other.commit(&at(&topic, 3), CommitMode::Sync).unwrap();
    rig.source(json!({ "group_id": topic }));
    rig.produce(&kafka, &topic, 10);
    let worker = rig.start();
    rig.wait_for_all();
    let log = worker.log();
    rig.finish(worker);
    assert_eq!(other.committed_offsets(at(&topic, 0), PATIENCE).unwrap(), at(&topic, 3), "{log}");
    rig.start().wait_for_log("they are not overwritten");
}

#[test]
fn a_router_that_leads_back_into_the_source_stops_the_task() {
    let (mut rig, kafka, topic) = from_topic(1);
    rig.produce(&kafka, &topic, 1);
    rig.pipeline["transforms"] =
        json!([{ "type": "regex_router", "regex": ".*", "replacement": topic }]);
    assert!(rig.start().wait_for_failure().contains("loop forever"));
    assert_eq!(kafka.read(&topic, Isolation::Committed).len(), 1);
}

#[test]
fn a_record_that_the_topic_s_retention_would_delete_at_once_is_not_written() {
    let (mut rig, kafka, topic) = from_topic(1);
    let (month_ago, value) =
        (jiff::Timestamp::now().as_millisecond() - 30 * 86_400_000, rig.ledger.next("key"));
    kafka.send([BaseRecord::to(&topic).key("key").payload(&value).timestamp(month_ago)]);
    rig.sink(json!({ "topic_config": { "retention.ms": 7 * 86_400_000 } }));
    assert!(rig.start().wait_for_failure().contains("would delete it at once"));
    assert!(rig.read(Isolation::Uncommitted).is_empty());
    kafka.configure_topic(&rig.name, &[("retention.ms", "-1")]);
    let worker = rig.start();
    assert_eq!(rig.finish(worker)[0].timestamp, month_ago);
}
