//! G6: what expires unread or vanishes with its stream is reported, and nothing else is.

use std::time::Duration;

use jiff::{Timestamp, ToSpan};
use serde_json::json;
use shardgate_kinesis_fake::{Call, Fault, Shard};
use shardgate_test_rig::{Gate, Isolation, Rig, wait_until};

use crate::modes::{Mode, in_both_modes};

in_both_modes!(
    after_a_stop_longer_than_the_retention_period_on_data_loss_decides,
    records_that_are_past_their_time_but_still_kept_raise_no_alarm,
    an_idle_shard_whose_last_record_has_expired_raises_no_alarm,
    an_open_reader_that_the_horizon_overtakes_stops_rather_than_skip,
    lag_and_headroom_are_told_for_each_shard_and_the_worst_for_the_pipeline,
    a_closed_shard_hands_its_children_the_time_of_its_last_record,
    a_stream_that_is_created_again_stops_the_pipeline_or_is_read_from_its_beginning,
);

const HOUR_MILLIS: u64 = 3_600_000;

/// Makes a crawl through a day without records take seconds.
const FAST_CRAWL: Duration = Duration::from_secs(2 * 3600);

/// Delivers ten records, and then makes it look as if the worker had stopped `hours` ago.
fn stop_for(rig: &mut Rig, hours: i64, meanwhile: impl FnOnce(&mut Rig)) {
    rig.put(10);
    let worker = rig.start();
    rig.finish(worker);
    meanwhile(rig);
    rig.kinesis.stream(|stream| stream.empty_time_per_page = FAST_CRAWL);
    rig.kinesis.stream(|stream| stream.backdate(hours as u64 * HOUR_MILLIS));
    rig.edit_checkpoint(0, |value| value["read_through"] = json!(Timestamp::now() - hours.hours()));
}

fn after_a_stop_longer_than_the_retention_period_on_data_loss_decides(mode: Mode) {
    for unread in [0, 5] {
        let mut rig = mode.rig(1);
        stop_for(&mut rig, 25, |rig| {
            (0..unread)
                .for_each(|_| drop(rig.kinesis.stream(|stream| stream.put("lost", &b"lost"[..]))));
        });
        rig.put(10);

        let worker = rig.start();
        let error = worker.wait_for_failure();
        assert!(
            error.contains(&Shard::id(0)) && error.contains("may have expired unread"),
            "{error}"
        );
        assert_eq!(worker.metric("retention_headroom_seconds"), 0.0);
        worker.stop();
        assert_eq!(rig.read(Isolation::Uncommitted).len(), 10);

        rig.source(json!({ "on_data_loss": "continue" }));
        rig.kinesis.inject(mode.read(), None, Fault::Exception("InternalFailureException"), 1);
        let worker = rig.start();
        rig.wait_for_all();
        assert_eq!(worker.metric("kinesis_data_loss_total"), 1.0);
        assert_eq!(worker.log().matches("may have expired unread").count(), 1);
        rig.finish(worker);
    }
}

fn records_that_are_past_their_time_but_still_kept_raise_no_alarm(mode: Mode) {
    let mut rig = mode.rig(1);
    rig.kinesis.stream(|stream| stream.trims_late_hours = 2);
    stop_for(&mut rig, 25, |rig| rig.put(10));
    let worker = rig.start();
    rig.finish(worker);
}

fn an_idle_shard_whose_last_record_has_expired_raises_no_alarm(mode: Mode) {
    let mut rig = mode.rig(1);
    stop_for(&mut rig, 23, |_| ());
    let worker = rig.start();
    wait_until("having read nothing, it stores that it is up to date", || {
        let stored = rig.checkpoints(0).pop().unwrap().value;
        stored["read_through"].as_str().unwrap().parse::<Timestamp>().unwrap()
            > Timestamp::now() - 1.hour()
    });

    rig.kinesis.stream(|stream| stream.backdate(2 * HOUR_MILLIS));
    let opened = rig.kinesis.calls(mode.open(), None);
    rig.kinesis.age_iterators(301.seconds().try_into().unwrap());
    wait_until("it is opened again", || rig.kinesis.calls(mode.open(), None) > opened);
    worker.stop();
    rig.put(10);
    let worker = rig.start();
    rig.wait_for_all();
    assert!(!worker.log().contains("WARN"), "{}", worker.log());
    rig.finish(worker);
}

fn an_open_reader_that_the_horizon_overtakes_stops_rather_than_skip(mode: Mode) {
    let mut rig = mode.rig(1);
    rig.worker_file["memory_limit"] = json!("16MiB");
    let worker = rig.start_gated();
    wait_until("the shard is open", || rig.kinesis.calls(mode.read(), None) > 0);

    // The blocked sink keeps the reader from the backlog's last records until they have expired.
    rig.close_gate(Gate::HoldRecords);
    let large = vec![b'x'; 900_000];
    rig.kinesis.stream(|stream| {
        (0..60).for_each(|_| drop(stream.put("large", large.clone())));
        stream.backdate(24 * HOUR_MILLIS - 15_000);
        stream.put("after the gap", &b""[..]);
    });
    let expiry = Timestamp::now() + 16.seconds();
    worker.wait_for_log("is held");
    wait_until("the backlog has expired", || Timestamp::now() > expiry);
    rig.open_gate(Gate::HoldRecords);

    assert!(worker.wait_for_failure().contains("may have expired unread"));
    assert!(rig.read(Isolation::Uncommitted).iter().all(|message| message.key == "large"));
}

fn lag_and_headroom_are_told_for_each_shard_and_the_worst_for_the_pipeline(mode: Mode) {
    let mut rig = mode.rig(2);
    rig.kinesis.stream(|stream| stream.retention_hours = 48);
    rig.put_in(0, 1, 10_001);
    rig.kinesis.stream(|stream| stream.backdate(HOUR_MILLIS));
    rig.kinesis.inject(mode.read(), Some(1), Fault::Spared, 1);
    rig.kinesis.inject(mode.read(), Some(1), Fault::EmptyPage, usize::MAX);
    let worker = rig.start();
    worker.wait_for_metric("records_committed_total", 1);

    let of_shard = |name, shard| {
        let labels =
            format!("stream=\"orders\",shard=\"{}\",account=\"123456789012\"", Shard::id(shard));
        worker.metric_where(name, &labels)
    };
    let is_near = |value: f64, hours: f64| (value - hours * 3600.0).abs() < 300.0;
    wait_until("the idle shard has no lag", || of_shard("split_lag_seconds", 0) == 0.0);
    assert!(is_near(of_shard("split_retention_headroom_seconds", 0), 48.0));
    assert!(
        is_near(of_shard("split_lag_seconds", 1), 1.0)
            && is_near(worker.metric("lag_seconds"), 1.0)
    );
    assert!(is_near(of_shard("split_retention_headroom_seconds", 1), 47.0));
    assert!(is_near(worker.metric("retention_headroom_seconds"), 47.0));

    rig.kinesis.clear_faults();
    rig.kinesis.stream(|stream| stream.split(1));
    wait_until("the ended shard has no series, and nothing lags", || {
        !worker.get("/metrics").1.contains(&Shard::id(1)) && worker.metric("lag_seconds") == 0.0
    });
    rig.finish(worker);
}

fn a_closed_shard_hands_its_children_the_time_of_its_last_record(mode: Mode) {
    let mut rig = mode.rig(1);
    rig.put(10);
    rig.kinesis.stream(|stream| {
        stream.backdate(23 * 3_600_000);
        stream.empty_time_per_page = FAST_CRAWL;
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

fn a_stream_that_is_created_again_stops_the_pipeline_or_is_read_from_its_beginning(mode: Mode) {
    for policy in ["fail", "restart"] {
        let mut rig = mode.rig(1);
        rig.source(json!({ "start": "latest", "on_stream_recreated": policy }));
        let mut worker = rig.start();
        rig.put(10);
        rig.wait_for_all();

        rig.kinesis.recreate(2);
        rig.put(20);
        if policy == "fail" {
            assert!(worker.wait_for_failure().contains("on_stream_recreated"));
            assert_eq!(rig.read(Isolation::Uncommitted).len(), 10);
            worker.stop();
            rig.source(json!({ "on_stream_recreated": "restart" }));
            worker = rig.start();
        }
        worker.wait_for_log("the new one is read from its beginning");
        rig.finish(worker);
    }
}

#[test]
fn a_denied_look_past_the_retention_period_is_no_loss() {
    let mut rig = crate::rig(1);
    rig.kinesis.stream(|stream| stream.trims_late_hours = 2);
    stop_for(&mut rig, 25, |rig| rig.put(10));
    rig.kinesis.inject(Call::GetRecords, None, Fault::Exception("AccessDeniedException"), 2);
    let worker = rig.start();
    rig.finish(worker);
}

#[test]
fn a_backlog_that_cannot_be_read_at_all_counts_from_the_start() {
    for (start, hours) in [("23h ago", 23.0), ("trim_horizon", 24.0)] {
        let mut rig = crate::rig(1);
        rig.source(json!({ "start": start }));
        rig.kinesis.inject(
            Call::GetRecords,
            None,
            Fault::Exception("KMSDisabledException"),
            usize::MAX,
        );
        let worker = rig.start();
        worker.wait_for_log("KMSDisabledException");
        assert!((worker.metric("lag_seconds") / 3600.0 - hours).abs() < 0.1);
        assert!(worker.metric("retention_headroom_seconds") <= (24.0 - hours) * 3600.0);
    }
}
