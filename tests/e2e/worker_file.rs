//! What the worker file changes for its pipelines.

use serde_json::json;
use shardgate_test_rig::{Isolation, Worker};

use crate::rig;

#[test]
fn a_source_and_a_sink_take_the_keys_of_their_connections_and_their_own_win() {
    let mut rig = rig(1);
    rig.worker_file["connections"] = json!({
        "aws": { "endpoint": rig.kinesis.endpoint(), "stream": "overridden" },
        "main": { "brokers": rig.kafka.brokers, "properties": { "compression.type": "gzip", "linger.ms": 1 } },
    });
    rig.source(json!({ "connection": "aws", "endpoint": null }));
    rig.sink(json!({ "connection": "main", "brokers": null, "properties": { "linger.ms": 100 } }));
    rig.put(1000);
    let worker = rig.start();
    rig.finish(worker);
    assert_eq!(rig.kafka.stored_codec(&rig.name), "gzip");
}

#[test]
fn names_replace_the_checkpoint_topic_and_the_ids_whose_prefix_can_then_not_change() {
    let mut rig = rig(1);
    let names = |prefix| json!({ "checkpoint_topic": "acme-{pipeline}-{cluster}", "transactional_id_prefix": prefix });
    rig.worker_file["names"] = names("acme-");
    rig.put(10);
    let worker = rig.start();
    rig.finish(worker);
    assert!(
        !rig.kafka
            .read(&format!("acme-{}-{}", rig.name, rig.cluster), Isolation::Committed)
            .is_empty()
    );
    let ids = rig.kafka.read("__transaction_state", Isolation::Uncommitted);
    assert!(ids.iter().any(|state| state.key.ends_with(&format!("acme-{}.task-0", rig.name))));

    rig.put(10);
    rig.worker_file["names"] = names("other-");
    assert!(rig.start().wait_for_failure().contains("`names.transactional_id_prefix`"));
    assert_eq!(rig.read(Isolation::Uncommitted).len(), 10);
    rig.worker_file["names"] = names("acme-");
    let worker = rig.start();
    rig.finish(worker);
}

#[test]
fn without_create_topics_each_missing_topic_is_named_and_awaited() {
    let mut rig = rig(1);
    rig.worker_file["create_topics"] = json!(false);
    rig.put(10);
    let worker = rig.start();
    for topic in ["pipelines", "status"].map(|name| format!("{}.{name}", rig.cluster)) {
        worker.wait_for_log(&format!("{topic} does not exist, and `create_topics` is false. Create it with cleanup.policy=compact"));
        rig.kafka.create_topic(&topic, 1, &[("cleanup.policy", "compact")]);
    }
    let tasks = format!("{}.{}.tasks", rig.cluster, rig.name);
    worker.wait_for_log(&format!("the topic {tasks} needs 1 or more partitions"));
    rig.kafka.create_topic(&tasks, 1, &[]);
    worker.wait_for_log(&format!("{} does not exist", rig.checkpoint_topic()));
    rig.kafka.create_topic(&rig.checkpoint_topic(), 1, &[("cleanup.policy", "compact")]);
    worker.wait_for_log(&format!(
        "the topic {} does not exist, and `create_topics` is false",
        rig.name
    ));
    rig.kafka.create_topic(&rig.name, 1, &[]);
    rig.finish(worker);
}

#[test]
fn metrics_and_health_are_served_on_a_second_port() {
    let mut rig = rig(1);
    rig.worker_file["metrics"] = json!({ "listen": "127.0.0.1:0" });
    let worker = rig.start();
    worker.wait_until_ready();
    let address = worker.wait_for_log("serving metrics")["address"].as_str().unwrap().to_owned();
    assert_ne!(address, worker.wait_for_log("\"listening\"")["address"]);
    assert_eq!(["/healthz", "/readyz"].map(|path| Worker::get_from(&address, path).0), [200; 2]);
    assert!(Worker::get_from(&address, "/metrics").1.contains("shardgate_task_state{"));
}
