//! Kafka is away, or takes nothing.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use shardgate_kinesis_fake::{Call, aggregate};
use shardgate_test_rig::{Gate, Isolation, Kafka, Rig, wait_until};

use crate::modes::{Mode, in_both_modes};
use crate::{PROGRAM, rig_with_broker};

in_both_modes!(
    the_largest_records_stay_within_the_memory_limit,
    tiny_records_with_headers_stay_within_the_memory_limit,
    an_unreachable_broker_is_named_and_awaited_and_an_outage_past_the_iterator_s_life_leaves_no_gap,
    two_hundred_shards_of_full_pages_stay_within_the_memory_limit_while_the_sink_is_blocked,
    two_hundred_shards_of_tiny_aggregated_records_stay_within_the_memory_limit_too,
);

fn an_unreachable_broker_is_named_and_awaited_and_an_outage_past_the_iterator_s_life_leaves_no_gap(
    mode: Mode,
) {
    let mut rig = mode.apply(Rig::new(PROGRAM, Kafka::own(&[]), 2));
    rig.pipeline["source"]["start"] = json!("latest");
    let worker = rig.start();
    rig.put(100);
    let error = worker.wait_for_log("cannot reach Kafka")["error"].to_string();
    assert!(error.contains(&rig.kafka.brokers) && error.contains("refused"), "{error}");
    assert_eq!((worker.get("/healthz").0, worker.get("/readyz").0), (200, 503));
    rig.kafka.start();
    worker.wait_for_metric("records_committed_total", 100);

    rig.kafka.process().kill();
    rig.put(100);
    assert!(
        worker.wait_for_log("cannot reach a Kafka broker")["error"]
            .to_string()
            .contains(&rig.kafka.brokers)
    );
    worker.wait_for_metric("records_read_total", 200);
    rig.kinesis.age_iterators(Duration::from_secs(301));
    rig.put(100);
    rig.kafka.start();
    rig.finish(worker);
    assert!(rig.kinesis.calls(mode.open(), None) >= 4, "both shards were opened again");
}

#[test]
fn with_the_coordinator_gone_mid_commit_the_endpoints_answer_and_sigterm_keeps_its_deadline() {
    let mut rig = rig_with_broker(1, &[]);
    rig.worker_file["shutdown_timeout"] = json!("1s");
    rig.put(100);
    rig.close_gate(Gate::HoldRecords);
    let mut worker = rig.start_gated();
    worker.wait_for_log("is held");

    rig.kafka.process().freeze();
    rig.open_gate(Gate::HoldRecords);
    rig.put(100);
    worker.wait_for_metric("records_read_total", 200);
    assert_eq!(worker.get("/healthz").0, 200);
    worker.process.terminate();
    assert_eq!(worker.process.wait().code(), Some(1));
    worker.wait_for_log("stopped before the last commit ended");

    rig.kafka.process().thaw();
    let worker = rig.start();
    rig.finish(worker);
}

fn two_hundred_shards_of_full_pages_stay_within_the_memory_limit_while_the_sink_is_blocked(
    mode: Mode,
) {
    assert_memory_is_bounded(mode.rig(200), vec![b'x'; 512 << 10].into(), 40);
}

fn two_hundred_shards_of_tiny_aggregated_records_stay_within_the_memory_limit_too(mode: Mode) {
    assert_memory_is_bounded(
        mode.rig(200),
        aggregate(&vec![("key", "twenty bytes of data"); 10_000]).into(),
        1,
    );
}

fn the_largest_records_stay_within_the_memory_limit(mode: Mode) {
    let rig = mode.rig(40);
    rig.kafka.exempt_from_policy(&rig.name);
    rig.kinesis.stream(|stream| stream.set_max_record_bytes(10 << 20));
    assert_memory_is_bounded(rig, vec![b'x'; 10 << 20].into(), 1);
}

fn tiny_records_with_headers_stay_within_the_memory_limit(mode: Mode) {
    let mut rig = mode.rig(40);
    rig.source(json!({ "metadata_headers": true }));
    assert_memory_is_bounded(rig, b"twenty bytes of data"[..].into(), 10_000);
}

fn assert_memory_is_bounded(mut rig: Rig, data: Arc<[u8]>, records_per_shard: usize) {
    rig.pipeline["tasks"] = json!(2);
    rig.worker_file["memory_limit"] = json!("64MiB");
    rig.kinesis.stream(|stream| {
        let shards = stream.shards.len();
        for shard in (0..shards).cycle().take(shards * records_per_shard) {
            stream.put_in(shard, "key", Arc::clone(&data));
        }
    });
    rig.close_gate(Gate::HoldRecords);

    let worker = rig.start_gated();
    worker.wait_for_log("is held");
    let (mut progress, mut unchanged) = ((0, 0.0), 0);
    wait_until("reading has come to a halt", || {
        let now = (rig.kinesis.calls(Call::GetRecords, None), worker.metric("records_read_total"));
        unchanged = if std::mem::replace(&mut progress, now) == now { unchanged + 1 } else { 0 };
        unchanged == 100
    });
    let buffered = worker.metric("buffered_bytes");
    assert!((f64::from(8 << 20)..=f64::from(32 << 20)).contains(&buffered), "{buffered}");
    println!("peak memory: {:.0} MiB", worker.process.peak_memory());
    assert!(worker.process.peak_memory() < 64.0 + 100.0);
    assert_eq!(rig.read(Isolation::Committed).len(), 0);

    rig.open_gate(Gate::HoldRecords);
    worker.wait_for_metric("records_committed_total", progress.1 as usize + 10);
    assert!(worker.process.peak_memory() < 64.0 + 100.0);
    worker.kill();
    rig.kafka.delete_topics(&[&rig.name]);
}
