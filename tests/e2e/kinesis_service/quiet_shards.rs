//! A quiet shard is opened again without crawling through its empty time, and G1 still holds.

use std::time::Duration;

use jiff::{Timestamp, ToSpan};
use serde_json::json;
use shardgate_test_rig::{Rig, wait_until};

use super::read_through;
use crate::modes::{Mode, in_both_modes};

in_both_modes!(
    after_twenty_quiet_hours_a_restart_takes_few_calls_and_neither_skips_nor_repeats,
    a_worker_whose_clock_is_ahead_skips_nothing,
);

const HOUR: Duration = Duration::from_secs(3600);

/// Runs a worker until it has stored that the shard has been quiet for `hours`.
fn run_through_quiet_hours(rig: &mut Rig, hours: u64) {
    rig.put_in(0, 0, 10);
    let began = Timestamp::now();
    rig.kinesis.stream(|stream| {
        stream.backdate(hours * 3_600_000);
        stream.empty_time_per_page = HOUR;
    });
    let worker = rig.start();
    rig.wait_for_all();
    wait_until("the quiet time is stored", || read_through(rig, 0) > Some(began - 1.minute()));
    worker.stop();
}

fn put_aged(rig: &mut Rig, age: Duration) {
    let value = rig.ledger.next("aged").into_bytes();
    rig.kinesis.stream(|stream| stream.put_aged(0, "aged", value, age));
}

fn after_twenty_quiet_hours_a_restart_takes_few_calls_and_neither_skips_nor_repeats(mode: Mode) {
    let mut rig = mode.rig(1);
    run_through_quiet_hours(&mut rig, 20);
    let quiet = read_through(&rig, 0);
    rig.kinesis.stream(|stream| stream.empty_time_per_page = HOUR / 12);

    // This arrival time lies before the time through which the shard was read.
    put_aged(&mut rig, HOUR / 15);
    rig.put(10);
    let (reads, worker) = (rig.kinesis.calls(mode.read(), None), rig.start());
    wait_until("the new records are read", || {
        assert!(rig.kinesis.calls(mode.read(), None) - reads < 40, "a crawl takes 240 calls");
        worker.metric("records_read_total") == 11.0
    });
    rig.finish(worker);

    // A commit of a part of a page moves the position, and leaves the time as it was.
    rig.edit_checkpoint(0, |value| value["read_through"] = json!(quiet));
    rig.put(10);
    let worker = rig.start();
    rig.finish(worker);
}

fn a_worker_whose_clock_is_ahead_skips_nothing(mode: Mode) {
    let mut rig = mode.rig(1);
    rig.kinesis.set_clock_back(HOUR);
    run_through_quiet_hours(&mut rig, 3);
    put_aged(&mut rig, HOUR);
    let worker = rig.start();
    rig.finish(worker);
}

#[test]
fn latest_goes_by_the_service_s_clock() {
    let mut rig = crate::rig(1);
    rig.kinesis.set_clock_back(HOUR);
    rig.source(json!({ "start": "latest" }));
    let worker = rig.start();
    worker.wait_until_ready();
    put_aged(&mut rig, HOUR);
    rig.finish(worker);
}

/// A commit of a part of a shard's first page can leave the pipeline's start as its time.
#[test]
fn a_stored_time_without_the_quiet_mark_skips_nothing() {
    let mut rig = crate::rig(1);
    put_aged(&mut rig, HOUR);
    let worker = rig.start();
    rig.finish(worker);

    put_aged(&mut rig, HOUR);
    rig.edit_checkpoint(0, |value| value["read_through"] = json!(Timestamp::now()));
    let worker = rig.start();
    rig.finish(worker);
}
