//! Creating topics under the rules of managed Kafka. The shared broker enforces MSK Serverless's.

use serde_json::json;
use shardgate_test_rig::{Isolation, Kafka, Rig, Service, wait_until};

use crate::{PROGRAM, manual, rig, rig_with_broker};

const MIB: usize = 1 << 20;

/// The topics of definitions, statuses, checkpoints and tasks.
fn internal_topics(rig: &Rig) -> [String; 4] {
    let tasks = format!("{}.tasks", rig.name);
    let checkpoints = format!("{}.checkpoints", rig.name);
    ["pipelines", "status", &checkpoints, &tasks].map(|name| format!("{}.{name}", rig.cluster))
}

/// Puts a record whose value has `bytes` bytes, under the longest key that Kinesis allows.
pub fn put_large(rig: &mut Rig, bytes: usize) {
    let (key, value) = ("k".repeat(256), "x".repeat(bytes));
    rig.kinesis.stream(|stream| stream.put(&key, value.as_bytes()));
    rig.ledger.expect(&key, &value);
}

fn size_limit(rig: &Rig, topic: &str) -> usize {
    rig.kafka.setting(topic, "max.message.bytes").parse().unwrap()
}

#[test]
fn internal_topics_take_the_worker_file_s_settings() {
    let mut rig = rig(1);
    let config = json!({ "compression.type": "lz4", "cleanup.policy": "compact" });
    rig.worker_file["internal_topics"] = json!({ "replication_factor": 1, "config": config });
    rig.put(10);
    let worker = rig.start();
    rig.finish(worker);
    let setting = |name| internal_topics(&rig).map(|topic| rig.kafka.setting(&topic, name));
    assert_eq!(setting("compression.type"), ["lz4"; 4]);
    assert_eq!(setting("cleanup.policy"), ["compact", "compact", "compact", "delete"]);
    assert_eq!(rig.kafka.setting(&rig.name, "compression.type"), "producer");
}

#[test]
fn a_low_size_limit_on_the_internal_topics_refuses_no_commit() {
    let mut rig = rig(1);
    rig.worker_file["internal_topics"] = json!({ "config": { "max.message.bytes": 10_000 } });
    rig.pipeline["transforms"] = json!([{ "type": "dedupe", "by": "$text", "ttl": "1h" }]);
    rig.put(3000);
    let worker = rig.start();
    rig.finish(worker);
    assert!(rig.state(0).len() >= 3000);
}

#[test]
fn a_refused_setting_is_reported_in_the_broker_s_words_with_the_key_to_change() {
    let mut rig = rig(1);
    let words = "msk-serverless does not allow segment.ms=1000";
    rig.sink(json!({ "topic_config": { "segment.ms": 1000 } }));
    rig.tool("check", &[]).expect(1, &[words, "`sink.topic_config`"]);
    assert!(rig.start().wait_for_error(words).contains("`sink.topic_config`"));

    let mut rig = crate::rig(1);
    rig.worker_file["internal_topics"] = json!({ "config": { "segment.ms": 1000 } });
    rig.tool("check", &[]).expect(1, &[words, "`internal_topics.config`"]);
    assert!(rig.start().wait_for_error(words).contains("`internal_topics.config`"));

    rig.worker_file["internal_topics"] = json!({ "replication_factor": 2 });
    rig.tool("check", &[]).expect(1, &["1 broker(s)", "`internal_topics.replication_factor`"]);
}

#[test]
fn a_used_up_partition_quota_is_named_and_awaited_and_loses_no_position() {
    let mut rig = rig(1);
    rig.put(10);
    let worker = rig.start();
    rig.finish(worker);

    let letters = rig.keep_dead_letters();
    rig.kafka.set_quota_used_up(&letters, true);
    rig.put(10);
    let worker = rig.start();
    let error = worker.wait_for_error("The partition quota of this cluster is used up");
    assert!(error.contains(&letters) && error.contains("`errors.dead_letter_topic`"), "{error}");
    worker.wait_for_metric("task_restarts_total", 3);
    assert_eq!(worker.log().matches("is used up\\\"").count(), 1);
    rig.kafka.set_quota_used_up(&letters, false);
    rig.finish(worker);
}

#[test]
fn new_topics_take_the_largest_record_of_a_default_stream_also_as_a_dead_letter() {
    let mut rig = rig(1);
    rig.source(json!({ "metadata_headers": true }));
    put_large(&mut rig, MIB);
    let worker = rig.start();
    rig.finish(worker);
    assert!(!rig.tool("check", &[]).expect(0, &[]).stdout.contains("too small"));

    let letters = rig.keep_dead_letters();
    rig.pipeline["transforms"] = json!([{ "type": "jq", "value": ".field" }]);
    put_large(&mut rig, MIB);
    let _worker = rig.start();
    let letter = rig.kafka.tail(&letters, Isolation::Committed).wait_for(1)[0].clone();
    assert_eq!((letter.value.len(), letter.header("shardgate.omitted")), (MIB, None));
}

#[test]
fn a_stream_of_larger_records_gets_the_highest_limit_that_the_service_allows() {
    let mut rig = rig(1);
    rig.kinesis.stream(|stream| stream.set_max_record_bytes(10 * MIB));
    let words = "msk-serverless does not allow max.message.bytes";
    rig.tool("check", &[]).expect(0, &["too small for the source's largest records", words]);
    put_large(&mut rig, 7 * MIB);
    let worker = rig.start();
    worker.wait_for_log(words);
    rig.finish(worker);
    assert_eq!(size_limit(&rig, &rig.name), 8 * MIB);
}

#[test]
fn check_warns_about_topics_that_are_too_small_and_a_running_task_uses_the_raised_limit() {
    let mut rig = rig(1);
    let topics = [rig.keep_dead_letters(), rig.name.clone()];
    topics.iter().for_each(|topic| rig.kafka.create_topic(topic, 1, &[]));
    let warnings =
        topics.each_ref().map(|topic| format!("warning  the topic {topic} is too small"));
    rig.put(10);
    let worker = rig.start();
    rig.wait_for_all();
    let printed = rig.tool("check", &[]).expect(0, &[&warnings[0], &warnings[1]]).stdout;

    let advised = printed.split_once("Set max.message.bytes=").unwrap().1.lines().next().unwrap();
    for topic in &topics {
        rig.kafka.configure_topic(topic, &[("max.message.bytes", advised)]);
    }
    assert!(!rig.tool("check", &[]).expect(0, &[]).stdout.contains("too small"));
    put_large(&mut rig, MIB);
    rig.finish(worker);
}

#[test]
fn a_copy_of_a_topic_takes_what_its_source_takes() {
    let (mut rig, kafka) = (rig(1), Kafka::shared());
    let source = rig.read_from_kafka(&kafka, 1);
    kafka.configure_topic(&source, &[("max.message.bytes", "3000000")]);
    rig.produce(&kafka, &source, 10);
    let worker = rig.start();
    rig.finish(worker);
    assert!(size_limit(&rig, &rig.name) > 3_000_000);

    kafka.configure_topic(&rig.name, &[("max.message.bytes", "3000000")]);
    assert!(!rig.tool("check", &[]).expect(0, &[]).stdout.contains("too small"));
}

#[test]
fn on_a_new_self_managed_broker_check_passes_and_topics_keep_the_better_settings() {
    let mut rig = rig_with_broker(1, &["message.max.bytes=20000000"]);
    rig.kafka.set_service(Service::SelfManaged);
    rig.tool("check", &[]).expect(0, &["ok       use the group"]);

    rig.kinesis.stream(|stream| stream.set_max_record_bytes(10 * MIB));
    put_large(&mut rig, 10 * MIB);
    let worker = rig.start();
    rig.finish(worker);
    assert_eq!(size_limit(&rig, &rig.name), 20_000_000);
    assert_eq!(rig.kafka.setting(&rig.checkpoint_topic(), "segment.bytes"), "8388608");
}

#[test]
fn three_brokers_run_the_quick_start_under_each_policy_and_give_3_replicas_while_one_is_down() {
    let [first, second, mut third] = Kafka::cluster_of_three();
    let mut kafka = first;
    for service in [Service::MskExpress, Service::ConfluentCloud] {
        [&kafka, &second, &third].iter().for_each(|broker| broker.set_service(service));
        let mut rig = Rig::new(PROGRAM, kafka, 1);
        manual::run_the_quick_start(&mut rig);
        rig.kafka.delete_topics(&["orders"]);
        kafka = rig.into_kafka();
        wait_until("the topic is gone", || !kafka.topics().contains(&"orders".into()));
    }

    [&kafka, &second, &third].iter().for_each(|broker| broker.set_service(Service::SelfManaged));
    third.process().kill();
    wait_until("the broker is no longer listed", || kafka.live_brokers() == 2);
    let mut rig = Rig::new(PROGRAM, kafka, 1);
    let letters = rig.keep_dead_letters();
    rig.put(10);
    let worker = rig.start();
    rig.finish(worker);
    for topic in internal_topics(&rig).into_iter().chain([letters, rig.name.clone()]) {
        assert_eq!(rig.kafka.replicas(&topic), 3, "{topic}");
    }
}

/// With ZooKeeper, the only broker that is up of three looks like a cluster of one.
#[test]
fn with_zookeeper_no_topic_gets_fewer_replicas_than_the_brokers_are_set_up_for() {
    let (kafka, _zookeeper) = Kafka::with_zookeeper("2.8.2", &["default.replication.factor=3"]);
    let mut rig = Rig::new(PROGRAM, kafka, 1);
    let error = rig.start().wait_for_error("larger than available brokers: 1");
    assert!(error.contains("`internal_topics.replication_factor`"), "{error}");
    assert_eq!(rig.topics(), [""; 0]);

    rig.worker_file["internal_topics"] = json!({ "replication_factor": 1 });
    rig.sink(json!({ "replication_factor": 1 }));
    rig.put(10);
    let worker = rig.start();
    rig.finish(worker);
}
