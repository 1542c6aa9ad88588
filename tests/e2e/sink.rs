//! What the Kafka sink writes, and what it refuses to.

use jiff::Timestamp;
use rdkafka::admin::NewPartitions;
use serde_json::json;
use shardgate_kinesis_fake::aggregate;
use shardgate_test_rig::{Isolation, Service, block_on, wait_until};

use crate::rig;

#[test]
fn a_record_has_the_partition_that_java_picks_and_its_arrival_time() {
    let mut rig = rig(2);
    rig.pipeline["sink"]["partitions"] = json!(12);
    let before = Timestamp::now().as_millisecond();
    rig.put(50);
    rig.put_aggregate(&["größe-中", "", "a"]);
    let after = Timestamp::now().as_millisecond();
    rig.kinesis.stream(|stream| stream.backdate(60_000));

    let worker = rig.start();
    let messages = rig.finish(worker);
    assert!(
        messages.iter().all(|message| (before..=after).contains(&(message.timestamp + 60_000)))
    );

    // What `BuiltInPartitioner.partitionForKey` of Apache Kafka 4.4 gives for 12 partitions.
    let keys = ["key-0", "key-1", "key-2", "key-10", "key-49", "größe-中", "", "a"];
    let partitions =
        keys.map(|key| messages.iter().find(|message| message.key == key).unwrap().partition);
    assert_eq!(partitions, [1, 0, 2, 2, 11, 4, 9, 4]);
}

#[test]
fn each_partition_has_its_shard_s_order_with_keys_and_without() {
    for transforms in
        [json!([]), json!([{ "type": "jq", "key": "if . % 3 == 0 then null else $key end" }])]
    {
        let mut rig = rig(1);
        (rig.pipeline["sink"]["partitions"], rig.pipeline["transforms"]) = (json!(3), transforms);
        rig.kinesis.stream(|stream| {
            (0..3000).for_each(|n| {
                drop(stream.put(&format!("k{}", n % 50), n.to_string().into_bytes()))
            });
        });
        let _worker = rig.start();
        let mut last = [None; 3];
        for message in rig.tail(Isolation::Committed).wait_for(3000) {
            let number = message.value.parse::<u32>().unwrap();
            assert!(last[message.partition as usize].replace(number) < Some(number), "{message:?}");
        }
    }
}

#[test]
fn partitions_that_are_added_are_used_without_a_restart() {
    let mut rig = rig(1);
    rig.sink(
        json!({ "partitions": 1, "properties": { "topic.metadata.refresh.interval.ms": 500 } }),
    );
    rig.put(50);
    let worker = rig.start();
    rig.wait_for_all();
    let (admin, more) = (rig.kafka.admin(), NewPartitions::new(&rig.name, 4));
    block_on(admin.create_partitions([&more], &Default::default())).unwrap()[0].as_ref().unwrap();
    wait_until("a record is in the last partition", || {
        rig.put(50);
        rig.read(Isolation::Committed).iter().any(|message| message.partition == 3)
    });
    assert_eq!(worker.metric("task_restarts_total"), 0.0);
}

#[test]
fn missing_topics_are_created_with_their_settings() {
    let mut rig = rig(1);
    rig.pipeline["sink"]["partitions"] = json!(3);
    rig.pipeline["sink"]["topic_config"] = json!({ "retention.ms": 123_456_789 });
    rig.put(10);

    let worker = rig.start();
    assert_eq!(worker.wait_for_log("created a topic")["replication"], 1);
    rig.finish(worker);
    assert_eq!(rig.kafka.partitions(&rig.name), 3);
    assert_eq!(rig.kafka.setting(&rig.name, "retention.ms"), "123456789");
    assert_eq!(rig.kafka.partitions(&rig.checkpoint_topic()), 1);
    assert_eq!(rig.kafka.setting(&rig.checkpoint_topic(), "cleanup.policy"), "compact");

    // There is one broker.
    rig.sink(json!({ "topic": format!("{}-more", rig.name), "replication_factor": 2 }));
    rig.tool("check", &[]).expect(1, &["`sink.replication_factor`"]);
    assert!(rig.start().wait_for_failure().contains("`sink.replication_factor`"));
}

#[test]
fn a_producer_queue_of_10_drops_and_reorders_none_of_10_000_records() {
    let mut rig = rig(1);
    rig.pipeline["sink"]["properties"] = json!({ "queue.buffering.max.messages": 10 });
    rig.put(10_000);
    let worker = rig.start();
    rig.wait_for_all();
    assert_eq!(worker.metric("task_restarts_total"), 0.0);
    rig.finish(worker);
}

#[test]
fn a_record_too_large_for_the_topic_stops_its_task_after_those_before_it() {
    let mut rig = rig(1);
    rig.kafka.create_topic(&rig.name, 1, &[("max.message.bytes", "10000")]);
    // More than the limit together, and then the largest record that the broker takes.
    rig.put(2_000);
    let (fits, too_large) = ("x".repeat(9_927), "x".repeat(9_928));
    let records = [("k", fits.as_str()), ("k", &too_large), ("k", "after")];
    let number = rig.kinesis.stream(|stream| stream.put("k", aggregate(&records)));
    rig.ledger.expect("k", &fits);

    let worker = rig.start();
    let error = worker.wait_for_failure();
    for part in [
        "shardId-000000000000",
        &number,
        "sub sequence number 1",
        "9929 bytes",
        "`max.message.bytes`",
    ] {
        assert!(error.contains(part), "{part} is not in: {error}");
    }
    rig.finish(worker);

    rig.kafka.configure_topic(&rig.name, &[("max.message.bytes", "3000000")]);
    records[1..].iter().for_each(|(key, value)| rig.ledger.expect(key, value));
    let above_the_client_s_default = "x".repeat(2 << 20);
    rig.kinesis.stream(|stream| stream.put("k", above_the_client_s_default.as_bytes()));
    rig.ledger.expect("k", &above_the_client_s_default);
    let worker = rig.start();
    rig.finish(worker);
}

#[test]
fn a_record_that_the_broker_refuses_commits_no_position() {
    let mut rig = crate::rig_with_broker(1, &[]);
    rig.kafka.set_service(Service::SelfManaged);
    rig.kafka.create_topic(&rig.name, 1, &[("message.timestamp.before.max.ms", "1000")]);
    rig.put(10);
    rig.kinesis.stream(|stream| stream.backdate(60_000));

    let error = rig.start().wait_for_failure();
    assert!(error.contains("message.timestamp.before.max.ms"), "{error}");
    assert_eq!(rig.read(Isolation::Committed).len(), 0);
    rig.kafka.configure_topic(&rig.name, &[("message.timestamp.before.max.ms", "600000")]);
    let worker = rig.start();
    rig.finish(worker);
}

#[test]
fn every_codec_reaches_the_broker_s_log() {
    for codec in ["none", "gzip", "snappy", "lz4", "zstd"] {
        let mut rig = rig(1);
        rig.sink(json!({ "properties": { "compression.type": codec } }));
        // A batch that compression would not shrink is sent as it is.
        let value = "x".repeat(1000);
        rig.kinesis.stream(|stream| stream.put("key", value.as_bytes()));
        rig.ledger.expect("key", &value);
        let worker = rig.start();
        rig.finish(worker);
        assert_eq!(rig.kafka.stored_codec(&rig.name), codec);
    }
}
