//! What only fan-out has: consumers and subscriptions.

use std::time::Duration;

use jiff::{Timestamp, ToSpan};
use serde_json::json;
use shardgate_kinesis_fake::{Call, Fault, aggregate};
use shardgate_test_rig::{Isolation, Rig, wait_until};

use crate::modes::Mode;
use crate::records::mixed_keys;

fn consumer_name(rig: &Rig) -> String {
    format!("{}.{}", rig.cluster, rig.name)
}

/// Ends every subscription as its five minutes would, and waits for those that replace them.
fn expire_subscriptions(rig: &Rig, shards: usize) {
    let before = rig.kinesis.calls(Call::SubscribeToShard, None);
    rig.kinesis.age_iterators(Duration::from_secs(301));
    wait_until("they are renewed", || {
        rig.kinesis.calls(Call::SubscribeToShard, None) >= before + shards
    });
}

#[test]
fn a_first_event_that_holds_only_a_filtered_aggregate_neither_crashes_nor_loses_the_start() {
    let mut rig = Mode::FanOut.rig(2);
    rig.kinesis.stream(|stream| {
        (0..2).for_each(|shard| drop(stream.put_in(shard, "old", &b"old"[..])));
        stream.backdate(2 * 3_600_000);
        let strays: Vec<_> = mixed_keys(stream).map(|key| (key, "dropped")).collect();
        stream.put_in(0, "a", aggregate(&strays));
    });
    let start = Timestamp::now() - 1.hour();
    rig.source(json!({ "start": start, "out_of_range": "drop_aggregate" }));
    // Nothing is committed until the end, so the new subscription has only the reader to go by.
    rig.pipeline["commit"] = json!({ "interval": "10m" });
    let worker = rig.start();
    worker.wait_for_log("belong to another shard");
    wait_until("both shards have had an event", || rig.kinesis.calls(Call::Event, Some(1)) > 0);
    let strays = worker.metric("kinesis_out_of_range_records_total");

    expire_subscriptions(&rig, 2);
    assert_eq!(worker.metric("records_read_total"), 0.0);
    rig.put(50);
    worker.wait_for_metric("records_read_total", 50);
    assert_eq!(worker.metric("kinesis_out_of_range_records_total"), strays, "it was read once");
    assert_eq!(worker.metric("task_restarts_total") + worker.metric("source_errors_total"), 0.0);
    worker.stop();
    rig.ledger.assert_matches(&rig.read(Isolation::Committed));
}

#[test]
fn a_subscription_is_renewed_without_gap_or_repeat_after_a_record_and_after_idle_events() {
    let mut rig = Mode::FanOut.rig(1);
    rig.put(10);
    let worker = rig.start();
    rig.wait_for_all();

    // The continuation is the last record's own number.
    expire_subscriptions(&rig, 1);
    wait_until("an idle event has come", || rig.kinesis.calls(Call::Event, None) > 1);
    rig.kinesis.age_iterators(Duration::from_secs(301));
    // These come between two subscriptions.
    rig.put(10);
    rig.wait_for_all();
    assert_eq!(rig.kinesis.calls(Call::SubscribeToShard, None), 3);
    assert_eq!(rig.kinesis.refusals("ResourceInUseException"), 0);
    assert!(!worker.log().contains("WARN"), "{}", worker.log());
    rig.finish(worker);
    assert_eq!(rig.kinesis.calls(Call::GetRecords, None), 0);
}

#[test]
fn a_shard_that_closes_between_two_subscriptions_ends() {
    let mut rig = Mode::FanOut.rig(1);
    let worker = rig.start();
    wait_until("an idle event has come", || rig.kinesis.calls(Call::Event, None) > 0);
    worker.process.freeze();
    rig.kinesis.age_iterators(Duration::from_secs(301));
    rig.kinesis.stream(|stream| stream.split(0));
    rig.put(50);
    worker.process.thaw();
    rig.finish(worker);
}

#[test]
fn a_silent_subscription_is_replaced_and_counted() {
    let mut rig = Mode::FanOut.rig(2);
    rig.put(50);
    let worker = rig.start();
    rig.wait_for_all();

    rig.kinesis.inject(Call::Event, Some(0), Fault::Silence, 1);
    rig.put(50);
    worker.wait_for_metric("lag_seconds", 1);
    rig.wait_for_all();
    worker.wait_for_log("was silent");
    assert_eq!(worker.metric("kinesis_subscription_stalls_total"), 1.0);
    assert_eq!(
        rig.kinesis.calls(Call::SubscribeToShard, Some(1)),
        1,
        "an idle shard is not silent"
    );
    rig.finish(worker);
}

#[test]
fn every_error_inside_a_subscription_is_outlasted_and_ends_no_shard() {
    let errors = [
        "KMSThrottlingException",
        "KMSAccessDeniedException",
        "InternalFailureException",
        "ResourceInUseException",
        "ResourceNotFoundException",
        "AnExceptionOfTheFuture",
    ];
    let mut rig = Mode::FanOut.rig(7);
    rig.put(300);
    let worker = rig.start();
    rig.wait_for_all();

    for (shard, fault) in
        errors.map(Fault::Exception).into_iter().chain([Fault::CutBody]).enumerate()
    {
        rig.kinesis.inject(Call::Event, Some(shard), fault, 1);
        rig.put_in(0, shard, 10);
    }
    rig.kinesis.inject(Call::SubscribeToShard, None, Fault::Exception("LimitExceededException"), 2);
    rig.wait_for_all();
    assert_eq!(rig.kinesis.clear_faults(), 0);
    assert_eq!(worker.metric("task_restarts_total"), 0.0);
    assert!(worker.metric("source_errors_total") >= 6.0);
    assert!(worker.log().to_lowercase().contains("kmsaccessdenied"), "{}", worker.log());
    rig.finish(worker);
    assert!((0..7).all(|shard| rig.checkpoints(shard).iter().all(|c| c.stage == "open")));
}

#[test]
fn a_consumer_that_is_being_deleted_or_is_deleted_later_is_registered_anew_and_never_deregistered()
{
    let mut rig = Mode::FanOut.rig(3);
    let name = consumer_name(&rig);
    rig.kinesis.stream(|stream| {
        stream.register(&name);
        stream.deregister(&name, Duration::from_secs(3600));
    });
    rig.put(100);
    let worker = rig.start();
    wait_until("it waits", || rig.kinesis.calls(Call::DescribeStreamConsumer, None) > 2);
    rig.kinesis.stream(|stream| stream.deregister(&name, Duration::ZERO));
    rig.wait_for_all();

    rig.kinesis.stream(|stream| stream.deregister(&name, Duration::from_secs(1)));
    rig.put(100);
    rig.finish(worker);
    assert_eq!(rig.kinesis.calls(Call::RegisterStreamConsumer, None), 2);
    assert_eq!(rig.kinesis.stream(|stream| stream.consumer_arns()).len(), 1);
    assert_eq!(rig.kinesis.refusals("UnknownOperationException"), 0);
    assert!((0..3).all(|shard| rig.checkpoints(shard).iter().all(|c| c.stage == "open")));
}

#[test]
fn an_exhausted_quota_is_named_once_and_a_named_consumer_is_adopted() {
    let mut rig = Mode::FanOut.rig(4);
    rig.kinesis
        .stream(|stream| (0..20).for_each(|index| drop(stream.register(&format!("app-{index}")))));
    rig.put(100);
    let worker = rig.start();
    assert!(worker.wait_for_error("quota of consumers").contains("`consumer_name`"));
    worker.wait_for_metric("source_errors_total", 8);
    assert_eq!(worker.log().matches("WARN").count(), 1, "{}", worker.log());
    worker.stop();

    rig.source(json!({ "consumer_name": "app-7" }));
    let worker = rig.start();
    rig.finish(worker);
}

#[test]
fn another_account_s_stream_is_read_through_the_consumer_that_its_owner_registered() {
    let mut rig = Mode::FanOut.rig(1);
    let theirs = rig.kinesis.add_stream("222222222222", "orders", 1);
    let (stream, consumer) = rig.kinesis.stream_at(theirs, |stream| {
        stream.is_shared = true;
        (stream.arn(), stream.register("shared"))
    });
    rig.put_in(theirs, 0, 10);

    // The bare name is our own account's stream, whose positions must not be those of theirs.
    rig.source(json!({ "consumer_arn": consumer }));
    assert!(rig.start().wait_for_failure().contains("is not a consumer of"));
    rig.source(json!({ "stream": stream }));
    let worker = rig.start();
    rig.finish(worker);
    assert_eq!(rig.kinesis.calls(Call::RegisterStreamConsumer, None), 0);
}

#[test]
fn a_pipeline_switches_between_polling_and_fan_out_and_keeps_its_positions() {
    let mut rig = crate::rig(2);
    for mode in [Mode::Polling, Mode::FanOut, Mode::Polling] {
        rig = mode.apply(rig);
        rig.put(100);
        rig.put_aggregate(&["key-0", "key-0"]);
        let reads = rig.kinesis.calls(mode.read(), None);
        let worker = rig.start();
        rig.finish(worker);
        assert!(rig.kinesis.calls(mode.read(), None) > reads);
    }
}
