//! Tests that must outwait one of the worker's own long timers, or need user namespaces or `ptrace`.
//! `tests/run --full` runs them.

use std::fs;

use jiff::Timestamp;
use serde_json::json;
use shardgate_test_rig::{Gate, Isolation, Kafka, wait_until};

use crate::local::{append, text_below, without_servers};
use crate::{rig, rig_with_broker};

#[test]
fn an_outage_longer_than_every_deadline_is_recovered_from() {
    let mut rig = rig_with_broker(2, &[]);
    rig.pipeline["tasks"] = json!(2);
    rig.put(100);
    let worker = rig.start();
    rig.wait_for_all();

    rig.kafka.process().kill();
    rig.put(100);
    worker.wait_for_log("lost its place in the group");
    wait_until("the tasks have given up, and their lag rises", || {
        worker.metric("buffered_bytes") == 0.0 && worker.metric("lag_seconds") > 25.0
    });
    assert_eq!([worker.get("/readyz").0, worker.get("/health").0], [503, 500]);
    assert_eq!(worker.status(&rig.name)["connector"]["state"], "UNASSIGNED");
    rig.kinesis.stream(|stream| stream.merge(0, 1));
    rig.put(100);
    rig.kafka.start();
    rig.finish(worker);
}

/// The consumers of the source, of the checkpoints, and of the definitions and statuses.
#[test]
#[cfg(target_os = "linux")]
fn each_consumer_that_hangs_is_replaced() {
    let (mut rig, kafka) = (rig(1), Kafka::shared());
    let topic = rig.read_from_kafka(&kafka, 2);
    rig.produce(&kafka, &topic, 10);
    let worker = rig.start();
    rig.wait_for_all();

    // The follower comes first, because it gives its thread up when it is idle.
    for (owner, reports) in [("kafka-follower", 1), ("kafka-source", 1), ("kafka-reader", 2)] {
        let count = || worker.log().matches("a Kafka consumer has hung").count();
        let (before, hang) = (count(), worker.process.hang_kafka_clients(owner));
        wait_until(&format!("{owner} is reported"), || count() >= before + reports);
        rig.produce(&kafka, &topic, 10);
        rig.wait_for_all();
        // One that comes back to life must do no harm.
        drop(hang);
    }
    for (action, state) in [("pause", "PAUSED"), ("resume", "RUNNING")] {
        worker.call("PUT", &format!("/connectors/{}/{action}", rig.name), &json!(null));
        worker.wait_for_state(&rig.name, state, 1);
    }
    rig.produce(&kafka, &topic, 10);
    rig.finish(worker);
}

#[test]
fn a_transaction_that_timed_out_is_delivered_again_once() {
    let mut rig = rig(1);
    rig.pipeline["sink"]["properties"] = json!({ "transaction.timeout.ms": 3000 });
    rig.put(100);
    rig.close_gate(Gate::HoldRecords);
    let worker = rig.start_gated();
    worker.wait_for_log("is held");

    let visible = rig.tail(Isolation::Committed);
    wait_until("the broker has aborted the transaction", || visible.end_offsets()[0] > 0);
    rig.open_gate(Gate::HoldRecords);
    worker.wait_for_metric("task_restarts_total", 1);
    rig.finish(worker);
}

#[test]
fn a_deleted_topic_is_named_and_not_created_again_behind_the_operator_s_back() {
    let mut rig = rig(1);
    let worker = rig.start();
    worker.wait_until_ready();
    rig.kafka.delete_topics(&[&rig.name]);
    rig.put(10);

    worker.wait_for_log(&format!("the topic {} does not exist", rig.name));
    assert_eq!(worker.get("/readyz").0, 503);
    rig.kafka.create_topic(&rig.name, 1, &[]);
    rig.finish(worker);
}

#[test]
fn an_idle_task_commits_only_to_store_how_far_it_has_read() {
    let mut rig = rig(1);
    rig.put(10);
    let worker = rig.start();
    worker.wait_for_metric("records_committed_total", 10);
    let commits = worker.metric("commit_duration_seconds_count");

    worker.wait_for_metric("commit_duration_seconds_count", commits as usize + 1);
    let checkpoints = rig.checkpoints(0);
    let [.., busy, idle] = &checkpoints[..] else { panic!("{checkpoints:?}") };
    let time = |value: &serde_json::Value| {
        value["read_through"].as_str().unwrap().parse::<Timestamp>().unwrap()
    };
    assert_eq!(busy.position, idle.position);
    assert!(time(&idle.value).as_second() - time(&busy.value).as_second() > 30);
}

#[test]
fn a_full_disk_under_the_spool_the_objects_or_the_checkpoints_is_named_and_loses_nothing() {
    for (place, words) in
        [("spool", "No space left"), ("lake", "No space left"), ("checkpoints", "disk is full")]
    {
        let mut rig = rig(1);
        let ((input, lake), disk) = (without_servers(&mut rig, "0\n"), rig.folder().join(place));
        rig.sink(
            json!({ "spool": { "path": rig.folder().join("spool") }, "roll": { "age": "2s" } }),
        );
        let worker = rig.start_with_disk(&disk, "40m");
        worker.wait_for_metric("records_committed_total", 1);

        let (filler, lake) =
            (worker.process.sees(&disk.join("_filler")), worker.process.sees(&lake));
        fs::write(&filler, vec![0; 41 << 20]).unwrap_err();
        let lines: String = (0..10_000).map(|number| format!("[{number:1000}]\n")).collect();
        append(&input, &lines);
        worker.wait_for_log(words);
        fs::remove_file(filler).unwrap();
        wait_until("all has arrived", || text_below(&lake).len() >= lines.len() + 2);
        assert!(text_below(&lake) == format!("0\n{lines}"), "{place}");
    }
}

/// The hole that `docs/guarantees.md` admits. This fails on the day that a client library closes it.
#[test]
fn a_commit_request_that_is_doubled_unseen_repeats_records_and_loses_none() {
    let mut rig = crate::fencing::repeat_a_commit_request(shardgate_test_rig::Keep::Copy);
    let worker = rig.start();
    let mut messages = rig.tail(Isolation::Committed).wait_for(40).to_vec();
    worker.stop();
    messages.drain(20..30);
    rig.ledger.assert_matches(&messages);
}
