//! The `kinesis` sink.

use rdkafka::producer::BaseRecord;
use serde_json::json;
use shardgate_kinesis_fake::{Call, Fault, STREAM};
use shardgate_test_rig::{Isolation, Kafka, KinesisLocal, Rig, block_on, kinesis_client};

use crate::rig;

/// From a topic, whose name it returns, into the rig's stream.
fn reversed(shards: usize) -> (Rig, String) {
    let mut rig = rig(shards);
    rig.pipeline["sink"] = rig.pipeline["source"].clone();
    let topic = rig.read_from_kafka(&Kafka::shared(), 1);
    (rig, topic)
}

fn values(rig: &Rig) -> Vec<String> {
    let contents = rig.kinesis.stream(|stream| stream.contents());
    contents.iter().map(|(_, data)| String::from_utf8_lossy(data).into()).collect()
}

#[test]
fn failed_entries_and_throttling_reorder_no_key() {
    let (mut rig, topic) = reversed(1);
    rig.produce(&Kafka::shared(), &topic, 2500);
    rig.kinesis.inject(Call::PutRecords, None, Fault::SomeEntries, 6);
    rig.start().wait_for_metric("records_committed_total", 2500);
    assert_eq!(rig.kinesis.clear_faults(), 0);
    rig.ledger.assert_values(&values(&rig));
}

#[test]
fn aggregates_keep_each_key_in_order_through_failed_entries() {
    let (mut rig, topic) = reversed(4);
    rig.sink(json!({ "aggregate": true, "max_record_size": "1KiB" }));
    rig.produce(&Kafka::shared(), &topic, 10_000);
    rig.kinesis.inject(Call::PutRecords, None, Fault::SomeEntries, 4);
    let worker = rig.start();
    worker.wait_for_metric("records_committed_total", 10_000);
    worker.stop();
    assert_eq!(rig.kinesis.clear_faults(), 0);
    let stored = rig.kinesis.stream(|stream| stream.contents());
    assert!(stored.len() < 2000, "{}", stored.len());
    assert!(stored.iter().all(|(key, data)| key.len() + data.len() <= 1024));

    // Read them back by the KCL's rule, which drops an aggregate that has a key of another shard.
    let stream = json!({ "type": "kinesis", "stream": STREAM, "endpoint": rig.kinesis.endpoint() });
    (rig.pipeline["name"], rig.pipeline["source"]) = (json!(format!("{}-back", rig.name)), stream);
    rig.source(json!({ "out_of_range": "drop_aggregate" }));
    rig.pipeline["sink"] =
        json!({ "type": "kafka", "brokers": rig.kafka.brokers, "topic": rig.name });
    let worker = rig.start();
    rig.finish(worker);
}

#[test]
fn a_stream_that_ignores_keys_gets_no_aggregates_because_the_kcl_would_drop_them() {
    let (mut rig, topic) = reversed(2);
    rig.sink(json!({ "aggregate": true }));
    rig.kinesis.stream(|stream| stream.is_auto = true);
    rig.produce(&Kafka::shared(), &topic, 500);
    let worker = rig.start();
    worker.wait_for_metric("records_committed_total", 500);
    worker.wait_for_log("its records are not aggregated");
    assert_eq!(values(&rig).len(), 500);
}

#[test]
fn calls_stay_within_the_limits_and_what_cannot_fit_is_set_aside() {
    let (mut rig, _) = reversed(4);
    let large = format!("{}\n", "x".repeat(900_000)).repeat(14);
    rig.read_from_file(format!("{}{large}{}\n", "small\n".repeat(1200), "x".repeat(1 << 20)));
    rig.pipeline["checkpoints"] = json!({ "brokers": rig.kafka.brokers });
    let letters = rig.keep_dead_letters();
    let worker = rig.start();
    let letter = rig.kafka.tail(&letters, Isolation::Committed).wait_for(1)[0].clone();
    assert!(
        letter.header("__connect.errors.exception.message").unwrap().contains("max_record_size")
    );
    assert_eq!((values(&rig).len(), worker.metric("task_restarts_total")), (1214, 0.0));
}

#[test]
fn a_missing_stream_is_named_and_another_kinesis_takes_the_records() {
    let ((mut rig, topic), local) = (reversed(1), KinesisLocal::start());
    rig.kafka.send(["1", "2", "3"].map(|value| BaseRecord::to(&topic).key("é").payload(value)));
    rig.sink(json!({ "endpoint": local.endpoint, "stream": "late" }));
    let (worker, client) = (rig.start(), kinesis_client(&local.endpoint));
    worker.wait_for_log("the stream late");
    block_on(client.create_stream().stream_name("late").shard_count(1).send()).unwrap();
    worker.wait_for_metric("records_committed_total", 3);

    let client = kinesis_client(&local.endpoint);
    let page = block_on(async {
        let start =
            client.get_shard_iterator().stream_name("late").shard_id("shardId-000000000000");
        let start = start.shard_iterator_type("TRIM_HORIZON".into()).send().await.unwrap();
        client.get_records().set_shard_iterator(start.shard_iterator).send().await.unwrap()
    });
    assert_eq!(
        page.records.iter().map(|record| record.data.as_ref()).collect::<Vec<_>>(),
        [b"1", b"2", b"3"]
    );
}

#[test]
fn a_record_above_the_stream_s_own_limit_is_refused_until_that_is_raised() {
    let mut rig = reversed(1).0;
    rig.pipeline["checkpoints"] = json!({ "brokers": rig.kafka.brokers });
    rig.read_from_file("x".repeat(1 << 20) + "\n");
    rig.sink(json!({ "max_record_size": "2MiB" }));
    assert!(rig.start().wait_for_failure().contains("`max_record_size`"));
    rig.kinesis.stream(|stream| stream.set_max_record_bytes(2 << 20));
    rig.start().wait_for_metric("records_committed_total", 1);
    assert_eq!(values(&rig).len(), 1);
}
