//! G5 and G6: where a pipeline starts, and that it never starts anew by itself.

use std::time::Duration;

use jiff::{Timestamp, ToSpan};
use serde_json::json;
use shardgate_kinesis_fake::{Call, Fault, aggregate};
use shardgate_test_rig::{Isolation, Rig, wait_until};

use crate::rig;

/// Puts a record in each open shard, two hours ago, that must not arrive.
fn put_old_records(rig: &Rig) {
    rig.kinesis.stream(|stream| {
        for shard in 0..stream.shards.len() {
            stream.put_in(shard, "old", &b"old"[..]);
        }
        stream.backdate(2 * 3_600_000);
    });
}

#[test]
fn a_time_or_an_age_skips_older_records_in_children_too() {
    for start in [(Timestamp::now() - 1.hour()).to_string(), "1h ago".to_owned()] {
        let mut rig = rig(1);
        rig.kinesis.stream(|stream| {
            stream.put("old", &b"old"[..]);
            stream.split(0);
            stream.put("old", &b"old"[..]);
            stream.backdate(2 * 3_600_000);
        });
        rig.put(50);
        rig.pipeline["source"]["start"] = json!(start);
        let worker = rig.start();
        rig.finish(worker);
    }
}

#[test]
fn latest_on_an_idle_shard_misses_nothing_when_the_iterator_expires_or_the_worker_is_down() {
    let mut rig = rig(2);
    put_old_records(&rig);
    rig.pipeline["source"]["start"] = json!("latest");
    let worker = rig.start();
    wait_until("both shards are polled", || {
        (0..2).all(|shard| rig.kinesis.calls(Call::GetRecords, Some(shard)) > 0)
    });

    rig.kinesis.inject(Call::GetRecords, Some(0), Fault::EmptyPage, usize::MAX);
    let put_in = |rig: &mut Rig, shard: usize| {
        for _ in 0..10 {
            let key = format!("in-{shard}");
            let value = rig.ledger.next(&key);
            rig.kinesis.stream(|stream| stream.put_in(shard, &key, value.into_bytes()));
        }
    };
    put_in(&mut rig, 0);
    rig.kinesis.age_iterators(Duration::from_secs(301));
    wait_until("the shard is reopened", || rig.kinesis.calls(Call::GetShardIterator, Some(0)) > 1);
    rig.kinesis.clear_faults();
    rig.wait_for_all();
    worker.kill();

    put_in(&mut rig, 1);
    let worker = rig.start();
    rig.finish(worker);
}

#[test]
fn a_first_page_that_drop_aggregate_removes_whole_advances_the_position_and_keeps_the_start() {
    let mut rig = rig(2);
    put_old_records(&rig);
    let strays: Vec<_> = (0..20).map(|index| (format!("stray-{index}"), "dropped")).collect();
    let dropped = rig.kinesis.stream(|stream| stream.put_in(0, "a", aggregate(&strays)));
    rig.pipeline["source"]["start"] = json!((Timestamp::now() - 1.hour()).to_string());
    rig.pipeline["source"]["out_of_range"] = json!("drop_aggregate");

    // Killed before the filtered page's position is committed, it must reopen at the start.
    rig.pipeline["commit"] = json!({ "interval": "10m" });
    let worker = rig.start();
    worker.wait_for_log("belong to another shard");
    worker.kill();

    rig.pipeline["commit"] = json!({});
    let worker = rig.start();
    let has_advanced =
        || rig.checkpoints(0).iter().any(|c| c.position["sequence_number"] == dropped);
    wait_until("the position is past the aggregate", has_advanced);
    assert_eq!(worker.metric("task_restarts_total") + worker.metric("records_read_total"), 0.0);
    worker.kill();

    rig.put(50);
    let worker = rig.start();
    rig.finish(worker);
}

#[test]
fn an_edited_start_warns_and_changes_nothing() {
    let mut rig = rig(1);
    put_old_records(&rig);
    rig.pipeline["source"]["start"] = json!("latest");
    let worker = rig.start();
    worker.wait_until_ready();
    worker.stop();

    rig.put(10);
    rig.pipeline["source"]["start"] = json!("trim_horizon");
    let worker = rig.start();
    assert_eq!(worker.wait_for_log("`start` was edited")["pinned"], "latest");
    rig.finish(worker);
}

#[test]
fn stored_runs_only_with_checkpoints() {
    let mut rig = rig(1);
    rig.put(10);
    for start in ["stored", "trim_horizon", "stored"] {
        rig.pipeline["source"]["start"] = json!(start);
        let worker = rig.start();
        if rig.ledger.count() == 10 {
            assert!(worker.wait_for_failure().contains("no checkpoints are stored"));
            assert!(rig.generations().is_empty());
        } else {
            rig.finish(worker);
        }
        rig.put(10);
    }
}

#[test]
fn a_start_in_the_future_is_waited_for() {
    let mut rig = rig(1);
    put_old_records(&rig);
    rig.pipeline["source"]["start"] = json!("latest");
    rig.kinesis.inject(
        Call::GetShardIterator,
        None,
        Fault::Exception("InvalidArgumentException"),
        2,
    );
    let worker = rig.start();
    worker.wait_for_log("is in the future");
    rig.put(10);
    rig.finish(worker);
}

#[test]
fn a_stored_position_inside_an_aggregate_yields_exactly_the_rest() {
    let mut rig = rig(1);
    let worker = rig.start();
    rig.wait_for_stage(0, "open");
    worker.stop();

    let records: Vec<_> = (0..10).map(|index| ("key", format!("sub-{index}"))).collect();
    let number = rig.kinesis.stream(|stream| stream.put("key", aggregate(&records)));
    records[4..].iter().for_each(|(key, value)| rig.ledger.expect(key, value));
    rig.edit_checkpoint(0, |value| {
        value["position"] = json!({ "sequence_number": number, "sub_sequence_number": 3 })
    });
    let worker = rig.start();
    rig.finish(worker);
}

#[test]
fn a_backlog_that_has_left_the_retention_period_is_reported() {
    let mut rig = rig(1);
    let large = "x".repeat(900_000);
    for _ in 0..12 {
        rig.kinesis.stream(|stream| stream.put("large", large.as_bytes()));
        rig.ledger.expect("large", &large);
    }
    rig.kinesis.stream(|stream| stream.backdate(23 * 3_600_000));
    // The first page, which lacks the last record, commits. The second is never served.
    rig.kinesis.inject(Call::GetRecords, None, Fault::Spared, 1);
    rig.kinesis.inject(
        Call::GetRecords,
        None,
        Fault::Exception("InternalFailureException"),
        usize::MAX,
    );
    let worker = rig.start();
    worker.wait_for_metric("records_committed_total", 11);
    worker.kill();
    rig.kinesis.clear_faults();

    rig.kinesis.stream(|stream| stream.retention_hours = 22);
    assert!(rig.start().wait_for_failure().contains("may have expired unread"));
    rig.kinesis.stream(|stream| stream.retention_hours = 24);
    let worker = rig.start();
    rig.finish(worker);
}

#[test]
fn a_closed_shard_hands_its_children_the_time_of_its_last_record() {
    let mut rig = rig(1);
    rig.put(10);
    rig.kinesis.stream(|stream| {
        stream.backdate(23 * 3_600_000);
        stream.ends_with_empty_page = true;
        stream.split(0);
    });
    let worker = rig.start();
    rig.wait_for_stage(0, "SHARD_END");
    rig.finish(worker);
    let end = rig.checkpoints(0).pop().unwrap().value;
    assert!(
        end["read_through"].as_str().unwrap().parse::<Timestamp>().unwrap()
            < Timestamp::now() - 22.hours()
    );
}

#[test]
fn a_stream_that_is_created_again_is_not_taken_for_the_old_one() {
    let mut rig = rig(1);
    let worker = rig.start();
    wait_until("the shard is polled", || rig.kinesis.calls(Call::GetRecords, None) > 0);

    rig.kinesis.recreate(1);
    rig.put(10);
    assert!(worker.wait_for_failure().contains("deleted and created again"));
    assert_eq!(rig.read(Isolation::Uncommitted).len(), 0);
}
