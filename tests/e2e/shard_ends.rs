//! G2 and G3: a shard ends after its last position, and its children start after that.

use serde_json::json;
use shardgate_kinesis_fake::Fault;
use shardgate_test_rig::{Gate, Isolation, Rig, wait_until};

use crate::modes::{Mode, in_both_modes};

in_both_modes!(
    records_in_the_final_batch_commit_before_the_end,
    an_empty_final_batch_does_not_end_a_shard_whose_batch_before_is_uncommitted,
    a_shard_that_never_had_a_record_ends_without_waiting,
    after_a_crash_between_its_last_position_and_its_end_a_shard_ends_unopened,
    a_shard_that_closed_at_its_stored_position_ends_although_kinesis_refuses_to_reopen_it,
    descendants_proceed_past_a_short_lived_shard_without_records,
    a_merged_child_waits_for_a_slow_parent_of_another_task,
    children_of_a_parent_that_expired_before_the_first_run_are_read_without_alarm,
    a_parent_that_expired_unread_stops_the_task_until_the_loss_is_accepted,
);

/// The shard's end follows its last position in a later transaction, and nothing follows the end.
#[track_caller]
fn assert_ends_after(rig: &Rig, shard: usize, last_sequence_number: &str) {
    let checkpoints = rig.checkpoints(shard);
    let [.., last, end] = &checkpoints[..] else { panic!("{checkpoints:?}") };
    assert_eq!((end.stage.as_str(), &end.position), ("SHARD_END", &json!(null)));
    assert_eq!(
        (last.stage.as_str(), &last.position["sequence_number"]),
        ("drained", &json!(last_sequence_number))
    );
    assert!(last.transaction < end.transaction, "{checkpoints:?}");
}

fn records_in_the_final_batch_commit_before_the_end(mode: Mode) {
    let mut rig = mode.rig(1);
    rig.put(4);
    let last = rig.put_aggregate(&["key-0"]);
    rig.kinesis.stream(|stream| stream.split(0));
    rig.put(50);

    let worker = rig.start();
    rig.finish(worker);
    assert_eq!(rig.kinesis.calls(mode.read(), Some(0)), 1, "the five records came with the end");
    assert_ends_after(&rig, 0, &last);
}

fn an_empty_final_batch_does_not_end_a_shard_whose_batch_before_is_uncommitted(mode: Mode) {
    let mut rig = mode.rig(1);
    rig.put(99);
    let last = rig.put_aggregate(&["key-0"]);
    rig.kinesis.stream(|stream| {
        stream.ends_with_empty_page = true;
        stream.split(0);
    });
    rig.put(50);
    rig.pipeline["commit"] = json!({ "interval": "10m" });

    let worker = rig.start();
    worker.wait_for_log("read to its end");
    rig.tail(Isolation::Uncommitted).wait_for(100);
    worker.kill();
    assert!(rig.checkpoints(0).iter().all(|checkpoint| checkpoint.stage == "open"));
    assert_eq!(rig.kinesis.calls(mode.open(), None), 1, "no child was opened");

    // Again both batches are in one transaction, and this time it commits.
    let worker = rig.start();
    worker.wait_for_log("read to its end");
    worker.stop();
    assert_ends_after(&rig, 0, &last);

    rig.pipeline["commit"] = json!({});
    let worker = rig.start();
    let messages = rig.finish(worker);
    let serial =
        |index: usize| messages[index].value.split_once('#').unwrap().1.parse::<usize>().unwrap();
    assert!((0..100).map(serial).eq(0..100), "the parent's records come before any child's");
}

fn a_shard_that_never_had_a_record_ends_without_waiting(mode: Mode) {
    let mut rig = mode.rig(1);
    rig.kinesis.stream(|stream| stream.split(0));
    rig.pipeline["commit"] = json!({ "interval": "10m" });

    let worker = rig.start();
    rig.wait_for_stage(0, "SHARD_END");
    worker.stop();
    let stored: Vec<_> = rig.checkpoints(0).into_iter().map(|c| (c.stage, c.position)).collect();
    assert_eq!(stored, [("open".into(), json!(null)), ("SHARD_END".into(), json!(null))]);
}

fn after_a_crash_between_its_last_position_and_its_end_a_shard_ends_unopened(mode: Mode) {
    let mut rig = mode.rig(1);
    let last = rig.put_aggregate(&["key-0", "key-1"]);
    rig.kinesis.stream(|stream| stream.split(0));
    rig.put(50);
    rig.close_gate(Gate::HoldEnds);

    let worker = rig.start_gated();
    worker.wait_for_log("is held");
    worker.kill();
    assert_eq!(rig.read(Isolation::Uncommitted).len(), 2, "no child was read");

    let worker = rig.start();
    rig.finish(worker);
    assert_eq!(rig.kinesis.calls(mode.open(), Some(0)), 1);
    assert_ends_after(&rig, 0, &last);
}

fn a_shard_that_closed_at_its_stored_position_ends_although_kinesis_refuses_to_reopen_it(
    mode: Mode,
) {
    let mut rig = mode.rig(1);
    rig.put(10);
    let worker = rig.start();
    rig.finish(worker);

    rig.kinesis.stream(|stream| stream.split(0));
    rig.put(10);
    let worker = rig.start();
    rig.finish(worker);
    assert_eq!(rig.kinesis.refusals("InvalidArgumentException"), 1);
}

fn descendants_proceed_past_a_short_lived_shard_without_records(mode: Mode) {
    let mut rig = mode.rig(1);
    rig.pipeline["tasks"] = json!(3);
    rig.put(100);
    let worker = rig.start();
    rig.wait_for_all();

    let between = rig.kinesis.stream(|stream| {
        let [lower, upper] = stream.split(0);
        let [_, middle] = stream.split(lower);
        stream.merge(middle, upper);
        [lower, upper, middle]
    });
    rig.put(100);
    rig.finish(worker);
    for shard in between {
        let stages: Vec<_> =
            rig.checkpoints(shard).into_iter().map(|checkpoint| checkpoint.stage).collect();
        assert_eq!(stages, ["open", "SHARD_END"]);
    }
}

fn a_merged_child_waits_for_a_slow_parent_of_another_task(mode: Mode) {
    let mut rig = mode.rig(2);
    rig.pipeline["tasks"] = json!(2);
    rig.put(100);
    let child = rig.kinesis.stream(|stream| stream.merge(0, 1));
    rig.put(100);

    // Placement differs from stream to stream, so a first run finds out whose the child is.
    rig.kinesis.inject(mode.read(), None, Fault::EmptyPage, usize::MAX);
    let worker = rig.start();
    (0..=child).for_each(|shard| rig.wait_for_stage(shard, "open"));
    worker.stop();
    let task = |shard| rig.checkpoints(shard)[0].value["placement"].as_u64().unwrap() >> 31;
    let slow = (0..2).find(|&parent| task(parent) != task(child)).unwrap();
    rig.kinesis.clear_faults();
    rig.kinesis.inject(mode.read(), Some(slow), Fault::EmptyPage, usize::MAX);

    let worker = rig.start();
    rig.wait_for_stage(1 - slow, "SHARD_END");
    let polls = || rig.kinesis.calls(mode.read(), Some(slow));
    let before = polls();
    wait_until("the slow parent is read on", || polls() > before + 5);
    assert_eq!(rig.kinesis.calls(mode.open(), Some(child)), 0);
    rig.kinesis.clear_faults();
    rig.finish(worker);
}

fn children_of_a_parent_that_expired_before_the_first_run_are_read_without_alarm(mode: Mode) {
    let mut rig = mode.rig(1);
    rig.kinesis.stream(|stream| {
        stream.split(0);
        stream.shards[0].is_expired = true;
    });
    rig.put(100);

    let worker = rig.start();
    rig.wait_for_all();
    assert!(!worker.log().contains("WARN"), "{}", worker.log());
    rig.finish(worker);
}

fn a_parent_that_expired_unread_stops_the_task_until_the_loss_is_accepted(mode: Mode) {
    let mut rig = mode.rig(1);
    rig.put(10);
    let worker = rig.start();
    rig.finish(worker);
    rig.kinesis.stream(|stream| {
        stream.put("lost", &b"lost"[..]);
        stream.split(0);
        stream.shards[0].is_expired = true;
    });
    rig.put(10);

    let worker = rig.start();
    let error = worker.wait_for_failure();
    assert!(error.contains("shardId-000000000000") && error.contains("on_data_loss"), "{error}");
    worker.stop();
    assert_eq!(rig.read(Isolation::Committed).len(), 10);

    rig.pipeline["source"]["on_data_loss"] = json!("continue");
    let worker = rig.start();
    worker.wait_for_log("may have expired unread");
    rig.finish(worker);
    assert_eq!(rig.checkpoints(0).pop().unwrap().value["expired"], true);
}
