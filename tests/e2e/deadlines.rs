//! Calls that hang are given up, and do no harm if they complete later.

use serde_json::{Value, json};
use shardgate_test_rig::{Gate, wait_until};

use crate::rig;

#[test]
fn a_commit_that_hangs_is_given_up_and_its_records_are_delivered_once() {
    let mut rig = rig(1);
    rig.close_gate(Gate::HoldRecords);
    rig.put(20);
    let worker = rig.start_gated();
    worker.wait_for_log("a commit has made no progress for 60 s");
    rig.open_gate(Gate::HoldRecords);
    rig.finish(worker);
}

#[test]
#[cfg(target_os = "linux")]
fn a_producer_that_hangs_is_replaced_and_repeats_nothing_when_it_wakes() {
    let mut rig = rig(1);
    rig.put(20);
    let worker = rig.start();
    rig.wait_for_all();
    wait_until("only the task has a producer", || {
        worker.process.threads_named("kafka-producer") == 1
    });

    let hang = worker.process.hang_threads("kafka-producer");
    rig.put(20);
    worker.wait_for_log("a Kafka producer has hung");
    rig.wait_for_all();
    drop(hang);
    wait_until("the old producer has ended", || {
        worker.process.threads_named("kafka-producer") <= 1
    });
    rig.put(20);
    rig.finish(worker);
}

#[test]
#[cfg(target_os = "linux")]
fn a_group_member_that_hangs_is_replaced_and_gets_its_tasks_back() {
    let mut rig = rig(1).clustered();
    rig.put(20);
    let worker = rig.start();
    rig.wait_for_all();

    let hang = worker.process.hang_kafka_clients("kafka-group");
    worker.wait_for_log("joining the group with a new consumer");
    wait_until("the task runs again", || worker.log().matches("task is running").count() > 1);
    drop(hang);
    wait_until("the old member has ended", || worker.process.threads_named("kafka-group") == 1);
    rig.put(20);
    rig.finish(worker);
}

#[test]
#[cfg(target_os = "linux")]
fn a_writer_of_the_cluster_s_topics_that_hangs_is_replaced() {
    let mut rig = rig(1);
    rig.worker_file["kafka"] = json!({ "brokers": rig.kafka.brokers });
    let worker = rig.start();
    worker.wait_for_state(&rig.name, "RUNNING", 1);

    let _hang = worker.process.hang_threads("kafka-writer");
    let path = format!("/connectors/{}/pause", rig.name);
    wait_until("a write succeeds", || worker.call("PUT", &path, &Value::Null).0 < 300);
    worker.wait_for_state(&rig.name, "PAUSED", 1);
    worker.wait_for_log("a Kafka producer has hung");
}
