//! G5: where a pipeline starts, and that it never starts anew by itself.

use std::time::Duration;

use jiff::{Timestamp, ToSpan};
use serde_json::json;
use shardgate_kinesis_fake::{Fault, aggregate};
use shardgate_test_rig::{Rig, wait_until};

use crate::modes::{Mode, in_both_modes};
use crate::records::mixed_keys;
use crate::rig;

in_both_modes!(
    a_time_or_an_age_skips_older_records_in_children_too,
    latest_on_an_idle_shard_misses_nothing_when_the_iterator_expires_or_the_worker_is_down,
    a_first_page_that_drop_aggregate_removes_whole_advances_the_position_and_keeps_the_start,
    a_start_that_is_in_the_future_by_the_service_s_clock_is_waited_for,
    a_stored_position_inside_an_aggregate_yields_exactly_the_rest,
);

/// Puts a record in each open shard, two hours ago, that must not arrive.
fn put_old_records(rig: &Rig) {
    rig.kinesis.stream(|stream| {
        for shard in 0..stream.shards.len() {
            stream.put_in(shard, "old", &b"old"[..]);
        }
        stream.backdate(2 * 3_600_000);
    });
}

fn a_time_or_an_age_skips_older_records_in_children_too(mode: Mode) {
    for start in [(Timestamp::now() - 1.hour()).to_string(), "1h ago".to_owned()] {
        let mut rig = mode.rig(1);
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

fn latest_on_an_idle_shard_misses_nothing_when_the_iterator_expires_or_the_worker_is_down(
    mode: Mode,
) {
    let mut rig = mode.rig(2);
    put_old_records(&rig);
    rig.pipeline["source"]["start"] = json!("latest");
    let worker = rig.start();
    wait_until("both shards are polled", || {
        (0..2).all(|shard| rig.kinesis.calls(mode.read(), Some(shard)) > 0)
    });

    rig.kinesis.inject(mode.read(), Some(0), Fault::EmptyPage, usize::MAX);
    rig.put_in(0, 0, 10);
    rig.kinesis.age_iterators(Duration::from_secs(301));
    wait_until("the shard is reopened", || rig.kinesis.calls(mode.open(), Some(0)) > 1);
    rig.kinesis.clear_faults();
    rig.wait_for_all();
    worker.kill();

    rig.put_in(0, 1, 10);
    let worker = rig.start();
    rig.finish(worker);
}

fn a_first_page_that_drop_aggregate_removes_whole_advances_the_position_and_keeps_the_start(
    mode: Mode,
) {
    let mut rig = mode.rig(2);
    put_old_records(&rig);
    let strays: Vec<_> =
        rig.kinesis.stream(|stream| mixed_keys(stream).map(|key| (key, "dropped")).collect());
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

fn a_start_that_is_in_the_future_by_the_service_s_clock_is_waited_for(mode: Mode) {
    let mut rig = mode.rig(1);
    put_old_records(&rig);
    rig.pipeline["source"]["start"] = json!("latest");
    rig.kinesis.inject(mode.open(), None, Fault::Exception("InvalidArgumentException"), 2);
    let worker = rig.start();
    worker.wait_for_log("is in the future");
    rig.put(10);
    rig.finish(worker);
}

fn a_stored_position_inside_an_aggregate_yields_exactly_the_rest(mode: Mode) {
    let mut rig = mode.rig(1);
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
fn a_start_in_the_future_is_named_once_and_waited_for() {
    let mut rig = rig(4);
    let start = Timestamp::now() + 10.seconds();
    rig.source(json!({ "start": start.to_string() }));
    rig.kinesis.stream(|stream| stream.put("early", &b"early"[..]));
    let worker = rig.start();
    worker.wait_for_log("is in the future");
    wait_until("the start has come", || {
        let (lag, has_come) = (worker.metric("split_lag_seconds"), Timestamp::now() > start);
        assert!(has_come || lag == 0.0 || lag.is_nan(), "{lag}");
        has_come
    });
    rig.put(100);
    rig.wait_for_all();
    assert_eq!(worker.log().matches("WARN").count(), 1, "{}", worker.log());
    rig.finish(worker);
}

#[test]
fn a_start_older_than_the_retention_period_is_pointed_out() {
    let mut rig = rig(1);
    rig.source(json!({ "start": "2d ago" }));
    rig.put(10);
    let worker = rig.start();
    worker.wait_for_log("older than the retention period");
    rig.finish(worker);
}
