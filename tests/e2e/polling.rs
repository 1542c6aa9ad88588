//! Polling Kinesis: its pages, limits and errors.

use std::time::Duration;

use serde_json::json;
use shardgate_kinesis_fake::{Call, Fault};
use shardgate_test_rig::{Isolation, wait_until};

use crate::rig;

const THROTTLED: &str = "ProvisionedThroughputExceededException";

#[test]
fn every_passing_error_is_outlasted_without_a_restart() {
    let mut rig = rig(6);
    let errors = [
        THROTTLED,
        "LimitExceededException",
        "KMSThrottlingException",
        "InternalFailureException",
        "AccessDeniedException",
    ];
    let faults = errors.map(Fault::Exception).into_iter().chain([Fault::CutBody]);
    rig.put(300);
    let worker = rig.start();
    rig.wait_for_all();

    for (shard, fault) in faults.enumerate() {
        rig.kinesis.inject(Call::GetRecords, Some(shard), fault, 2);
    }
    rig.kinesis.inject(Call::GetShardIterator, None, Fault::Exception(THROTTLED), 2);
    rig.kinesis.inject(Call::ListShards, None, Fault::Exception("ResourceInUseException"), 1);
    rig.put(300);
    rig.wait_for_all();
    assert_eq!(rig.kinesis.clear_faults(), 0);
    assert_eq!(worker.metric("task_restarts_total"), 0.0);
    assert_eq!(worker.metric("kinesis_throttled_total"), 8.0);
    assert!(worker.metric("source_errors_total") >= 6.0);
    assert!(worker.log().contains("AccessDeniedException"));
    rig.finish(worker);
}

#[test]
fn an_expired_iterator_is_reopened_after_the_last_record_handed_on() {
    let mut rig = rig(1);
    rig.pipeline["commit"] = json!({ "interval": "10m" });
    rig.put(10);
    let worker = rig.start();
    worker.wait_for_metric("records_read_total", 10);

    rig.kinesis.age_iterators(Duration::from_secs(301));
    rig.put(10);
    worker.wait_for_metric("records_read_total", 20);
    assert_eq!(rig.kinesis.refusals("ExpiredIteratorException"), 1);
    worker.stop();
    rig.ledger.assert_matches(&rig.read(Isolation::Committed));
}

#[test]
fn a_reader_alone_stays_within_the_shard_s_limits() {
    let mut rig = rig(1);
    let worker = rig.start();
    let large = "x".repeat(900_000);
    for _ in 0..4 {
        rig.kinesis.stream(|stream| stream.put("large", large.as_bytes()));
        rig.ledger.expect("large", &large);
    }
    wait_until("a busy shard was polled 15 times", || {
        rig.put(1);
        rig.kinesis.calls(Call::GetRecords, None) >= 15
    });
    rig.finish(worker);
    assert_eq!(rig.kinesis.refusals(THROTTLED), 0);
}

#[test]
fn a_reader_that_shares_its_shard_backs_off_and_stays_alive() {
    let mut rig = rig(1);
    rig.kinesis.share_shards(4);
    let worker = rig.start();
    wait_until("it was throttled three times", || {
        rig.put(5);
        rig.kinesis.refusals(THROTTLED) >= 3
    });
    let (refused, calls) =
        (rig.kinesis.refusals(THROTTLED), rig.kinesis.calls(Call::GetRecords, None));
    assert!(refused * 2 <= calls, "after each refusal it waits long enough to be served");
    assert_eq!(worker.metric("task_restarts_total"), 0.0);
    rig.finish(worker);
}

#[test]
fn a_throttled_reader_makes_up_for_its_wait_with_a_larger_page() {
    let mut rig = rig(1);
    rig.kinesis.share_shards(4);
    let value = "x".repeat(50_000);
    for _ in 0..130 {
        rig.kinesis.stream(|stream| stream.put("large", value.as_bytes()));
        rig.ledger.expect("large", &value);
    }
    let worker = rig.start();
    rig.wait_for_all();
    let served = rig.kinesis.calls(Call::GetRecords, None) - rig.kinesis.refusals(THROTTLED);
    assert!(served < 6, "pages of 1 MiB would take six calls, and it took {served}");
    rig.finish(worker);
}

#[test]
fn poll_interval_is_kept_only_once_a_shard_is_caught_up_and_is_no_lag() {
    let mut rig = rig(2);
    rig.source(json!({ "poll_interval": "4m" }));
    rig.put_in(0, 0, 15_000);
    rig.kinesis.inject(Call::GetRecords, Some(0), Fault::EmptyPage, 12);
    let worker = rig.start();
    rig.wait_for_all();

    // Fifteen calls take three seconds, in which the idle shard would have been polled again.
    assert_eq!([0, 1].map(|shard| rig.kinesis.calls(Call::GetRecords, Some(shard))), [15, 1]);
    assert_eq!(rig.kinesis.refusals(THROTTLED), 0);
    wait_until("there is no lag", || worker.metric("lag_seconds") == 0.0);
    rig.finish(worker);
}
