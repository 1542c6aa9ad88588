//! G1 and G4: what is read during a commit, and commits that go wrong.

use jiff::{Timestamp, ToSpan};
use serde_json::json;
use shardgate_test_rig::{Gate, Isolation, Rig, Worker, wait_until};

use crate::rig;

/// Holds the commit of 10 records, and has 100 more read meanwhile, in two pages. Also returns
/// the sequence number of the tenth.
fn read_during_a_commit() -> (Rig, Worker, String) {
    let mut rig = rig(1);
    rig.put(9);
    let tenth = rig.put_aggregate(&["key-9"]);
    rig.close_gate(Gate::HoldRecords);
    let worker = rig.start_gated();
    worker.wait_for_log("is held");
    for _ in 0..2 {
        rig.put(50);
        worker.wait_for_metric("records_read_total", rig.ledger.count());
    }
    assert!(worker.metric("buffered_bytes") > 1000.0);
    assert_eq!(rig.read(Isolation::Uncommitted).len(), 10, "nothing joins a closing transaction");
    (rig, worker, tenth)
}

#[test]
fn what_is_read_during_a_commit_lands_in_a_later_transaction() {
    let (rig, worker, tenth) = read_during_a_commit();
    rig.open_gate(Gate::HoldRecords);

    let messages = rig.finish(worker);
    assert!(messages.iter().enumerate().all(|(index, m)| m.value == format!("{}#{index}", m.key)));
    assert_eq!((messages[9].offset, messages[10].offset), (9, 11), "a commit marker lies between");
    let positions: Vec<_> =
        rig.checkpoints(0).into_iter().filter(|c| !c.position.is_null()).collect();
    assert_eq!(
        positions[0].position["sequence_number"], tenth,
        "the held commit has its own position"
    );
    assert_ne!(positions[1].position["sequence_number"], tenth);
}

#[test]
fn what_is_read_during_a_commit_is_not_visible_if_the_worker_dies() {
    let (mut rig, worker, _) = read_during_a_commit();
    worker.kill();
    assert_eq!(rig.read(Isolation::Committed).len(), 0);

    let worker = rig.start();
    rig.finish(worker);
    assert_eq!(rig.read(Isolation::Uncommitted).len(), 120, "the first ten were aborted");
}

#[test]
fn a_commit_of_unknown_outcome_leaves_one_copy_either_way() {
    for (gate, copies_in_the_log) in [(Gate::LoseReply, 100), (Gate::LoseRequest, 200)] {
        let mut rig = rig(1);
        rig.put(100);
        rig.close_gate(gate);
        let worker = rig.start_gated();
        worker.wait_for_metric("task_restarts_total", 1);
        rig.wait_for_all();
        rig.put(10);
        rig.finish(worker);
        assert_eq!(rig.read(Isolation::Uncommitted).len(), copies_in_the_log + 10);
    }
}

#[test]
fn nothing_becomes_visible_when_the_checkpoint_s_send_fails_at_once() {
    let mut rig = rig(1);
    rig.put(100);
    rig.close_gate(Gate::SpoilCheckpoint);

    let worker = rig.start_gated();
    assert!(worker.wait_for_failure().contains(&rig.checkpoint_topic()));
    worker.stop();
    assert_eq!(rig.read(Isolation::Uncommitted).len(), 100);
    assert_eq!(rig.read(Isolation::Committed).len(), 0);

    let worker = rig.start();
    rig.finish(worker);
}

#[test]
fn lag_shows_the_backlog_until_it_is_committed_and_rises_while_the_task_is_down() {
    let mut rig = rig(1);
    let worker = rig.start();
    rig.put(10);
    rig.finish(worker);
    let two_hours_ago = (Timestamp::now() - 2.hours()).to_string();
    rig.edit_checkpoint(0, |value| value["read_through"] = json!(two_hours_ago));
    rig.put(10);
    rig.close_gate(Gate::HoldRecords);

    let worker = rig.start_gated();
    worker.wait_for_log("is held");
    assert!((7200.0..7400.0).contains(&worker.metric("lag_seconds")));
    rig.open_gate(Gate::HoldRecords);
    rig.kinesis.stream(|stream| stream.split(0));
    rig.wait_for_stage(0, "SHARD_END");
    wait_until("there is no lag", || worker.metric("lag_seconds") == 0.0);

    rig.close_gate(Gate::SpoilCheckpoint);
    rig.put(10);
    worker.wait_for_failure();
    worker.wait_for_metric("lag_seconds", 5);
}

#[test]
fn sigterm_commits_what_was_read() {
    let mut rig = rig(2);
    rig.pipeline["commit"] = json!({ "interval": "10m" });
    rig.put(100);

    let worker = rig.start();
    worker.wait_for_metric("records_read_total", 100);
    assert_eq!(worker.metric("records_committed_total"), 0.0);
    worker.stop();
    rig.ledger.assert_matches(&rig.read(Isolation::Committed));
}
