//! Polling Kinesis: its pages, limits and errors.

use std::time::Duration;

use serde_json::json;
use shardgate_kinesis_fake::{Call, Fault, aggregate, hash_key, seal};
use shardgate_test_rig::{Isolation, TlsFront, wait_until};

use crate::rig;

const THROTTLED: &str = "ProvisionedThroughputExceededException";

#[test]
fn empty_pages_and_false_ends_end_no_shard() {
    let mut rig = rig(2);
    rig.put(100);
    let [open, _] = rig.kinesis.stream(|stream| stream.split(0));
    rig.put(100);
    for shard in [0, 1] {
        rig.kinesis.inject(Call::GetRecords, Some(shard), Fault::EmptyPage, 3);
    }
    rig.kinesis.inject(Call::GetRecords, Some(open), Fault::FalseEnd, 2);

    let worker = rig.start();
    rig.finish(worker);
    assert_eq!(rig.kinesis.clear_faults(), 0);
}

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
    rig.kinesis.inject(
        Call::DescribeStreamSummary,
        None,
        Fault::Exception("LimitExceededException"),
        1,
    );
    rig.put(300);
    rig.wait_for_all();
    assert_eq!(rig.kinesis.clear_faults(), 0);
    assert_eq!(worker.metric("task_restarts_total"), 0.0);
    assert_eq!(worker.metric("kinesis_throttled_total"), 4.0);
    assert!(worker.metric("source_errors_total") >= 10.0);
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
fn an_aggregate_of_100_keys_on_4_shards_arrives_whole_by_default_and_filters_count_what_they_drop()
{
    let records: Vec<_> = (0..100).map(|_| (format!("{:x}", fastrand::u64(..)), "value")).collect();
    let belongs = |key: &str| hash_key(key) <= u128::MAX / 4;
    let strays = records.iter().filter(|(key, _)| !belongs(key)).count();
    for rule in [None, Some("drop_record"), Some("drop_aggregate")] {
        let mut rig = rig(4);
        if let Some(rule) = rule {
            rig.pipeline["source"]["out_of_range"] = json!(rule);
        }
        for (key, value) in &records {
            if rule.is_none() || (rule == Some("drop_record") && belongs(key)) {
                rig.ledger.expect(key, value);
            }
        }
        rig.ledger.expect("last", "last");
        rig.kinesis.stream(|stream| {
            stream.put_in(0, "a", aggregate(&records));
            stream.put_in(0, "last", &b"last"[..]);
        });

        let worker = rig.start();
        rig.wait_for_all();
        assert_eq!(worker.metric("kinesis_out_of_range_records_total"), strays as f64);
        assert_eq!(worker.log().matches("belong to another shard").count(), 1);
        rig.finish(worker);
    }
}

#[test]
fn an_aggregate_with_a_bad_index_stops_the_task_after_the_records_before_it() {
    let mut rig = rig(1);
    rig.put(10);
    let bad = seal(b"\x0a\x01k\x1a\x05\x08\x00\x1a\x01x\x1a\x05\x08\x09\x1a\x01y");
    let number = rig.kinesis.stream(|stream| stream.put("a", bad));

    let worker = rig.start();
    let error = worker.wait_for_failure();
    assert!(error.contains(&number) && error.contains("key table"), "{error}");
    rig.finish(worker);
}

#[test]
fn a_missing_stream_is_named_and_awaited() {
    let mut rig = rig(1);
    rig.kinesis.stream(|stream| stream.exists = false);
    let worker = rig.start();
    let error = worker.wait_for_log("ResourceNotFoundException")["error"].to_string();
    assert!(error.contains("the stream orders"), "{error}");
    worker.wait_for_metric("task_restarts_total", 3);
    assert_eq!((worker.get("/healthz").0, worker.get("/readyz").0), (200, 503));

    rig.kinesis.stream(|stream| stream.exists = true);
    rig.put(10);
    rig.finish(worker);
}

#[test]
fn a_stream_is_found_by_its_arn_with_credentials_from_a_profile_that_never_reach_the_log() {
    let mut rig = rig(1);
    rig.pipeline["source"]["stream"] = json!(rig.kinesis.stream(|stream| stream.arn()));
    let file = rig.folder().join("credentials");
    let profile =
        "[team]\naws_access_key_id=id\naws_secret_access_key=hunter2\naws_session_token=hunter2\n";
    std::fs::write(&file, profile).unwrap();
    rig.put(10);

    let worker = rig.start_with(&[
        ("AWS_ACCESS_KEY_ID", ""),
        ("AWS_SECRET_ACCESS_KEY", ""),
        ("AWS_PROFILE", "team"),
        ("AWS_SHARED_CREDENTIALS_FILE", file.to_str().unwrap()),
        ("RUST_LOG", "trace"),
    ]);
    rig.wait_for_all();
    assert!(!worker.log().contains("hunter2"));
    rig.finish(worker);
}

#[test]
fn tls_needs_a_trusted_certificate_and_never_shares_a_connection_through_http_2() {
    let mut rig = rig(1);
    let front = TlsFront::start(&rig.kinesis.endpoint(), rig.folder());
    rig.pipeline["source"]["endpoint"] = json!(front.endpoint);
    rig.put(10);
    rig.start().wait_for_log("invalid peer certificate");

    // The front offers HTTP/2, and the fake behind it does not speak it.
    let worker = rig.start_with(&[("SSL_CERT_FILE", front.certificate.to_str().unwrap())]);
    rig.finish(worker);
}

#[test]
fn twelve_hundred_shards_are_all_found_and_read_within_the_memory_limit() {
    let mut rig = rig(1200);
    rig.pipeline["tasks"] = json!(2);
    rig.worker_file["memory_limit"] = json!("16MiB");
    rig.kinesis.inject(
        Call::ListMoreShards,
        None,
        Fault::Exception("ExpiredNextTokenException"),
        1,
    );
    rig.kinesis.stream(|stream| {
        for shard in 0..1200 {
            let key = format!("in-{shard}");
            stream.put_in(shard, &key, rig.ledger.next(&key).into_bytes());
        }
    });

    let worker = rig.start();
    rig.wait_for_all();
    assert_eq!(worker.metric("task_restarts_total") + worker.metric("source_errors_total"), 0.0);
    println!("peak memory: {:.0} MiB", worker.process.peak_memory());
    assert!(worker.process.peak_memory() < 16.0 + 100.0);
    rig.finish(worker);
}
