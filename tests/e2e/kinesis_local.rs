//! The main job on a Kinesis that we did not write.

use aws_sdk_kinesis::primitives::Blob;
use aws_sdk_kinesis::types::{PutRecordsRequestEntry, StreamStatus};
use serde_json::json;
use shardgate_kinesis_fake::{STREAM, Shard, aggregate};
use shardgate_test_rig::{KinesisLocal, Ledger, Rig, block_on, kinesis_client, wait_until};

use crate::modes::Mode;

pub(crate) fn wait_until_active(endpoint: &str) {
    wait_until("the stream is active", || {
        let summary =
            block_on(kinesis_client(endpoint).describe_stream_summary().stream_name(STREAM).send());
        summary.is_ok_and(|output| {
            output.stream_description_summary.unwrap().stream_status == StreamStatus::Active
        })
    });
}

/// Puts 100 plain records and 100 aggregates of two.
fn put(endpoint: &str, ledger: &mut Ledger) {
    for is_aggregated in [false, true] {
        let entry = |index: usize| {
            let key = format!("key-{index}");
            let data = match is_aggregated {
                true => aggregate(&[(&key, ledger.next(&key)), (&key, ledger.next(&key))]),
                false => ledger.next(&key).into_bytes(),
            };
            PutRecordsRequestEntry::builder()
                .partition_key(key)
                .data(Blob::new(data))
                .build()
                .unwrap()
        };
        let call = kinesis_client(endpoint)
            .put_records()
            .stream_name(STREAM)
            .set_records(Some((0..100).map(entry).collect()));
        assert_eq!(block_on(call.send()).unwrap().failed_record_count.unwrap_or(0), 0);
    }
}

/// A pipeline from a stream of two shards, with records in it.
fn rig_on_kinesis_local(mode: Mode) -> (Rig, KinesisLocal) {
    let (mut rig, server) = (mode.rig(1), KinesisLocal::start());
    let endpoint = server.endpoint.as_str();
    block_on(kinesis_client(endpoint).create_stream().stream_name(STREAM).shard_count(2).send())
        .unwrap();
    wait_until_active(endpoint);
    rig.pipeline["source"]["endpoint"] = json!(endpoint);
    rig.pipeline["tasks"] = json!(2);
    put(endpoint, &mut rig.ledger);
    (rig, server)
}

/// Its subscriptions never end a shard, so this has no reshard.
#[test]
fn records_survive_a_kill_under_fan_out_from_kinesis_local() {
    let (mut rig, server) = rig_on_kinesis_local(Mode::FanOut);
    let worker = rig.start();
    worker.wait_for_log("registered a fan-out consumer");
    rig.wait_for_all();
    put(&server.endpoint, &mut rig.ledger);
    worker.wait_for_metric("records_read_total", rig.ledger.count());
    worker.kill();

    put(&server.endpoint, &mut rig.ledger);
    let worker = rig.start();
    rig.finish(worker);
}

#[test]
fn records_survive_a_split_a_merge_and_a_kill_on_kinesis_local() {
    let (mut rig, server) = rig_on_kinesis_local(Mode::Polling);
    let endpoint = server.endpoint.as_str();
    let worker = rig.start();
    rig.wait_for_all();

    let split =
        kinesis_client(endpoint).split_shard().stream_name(STREAM).shard_to_split(Shard::id(0));
    block_on(split.new_starting_hash_key((u128::MAX / 4).to_string()).send()).unwrap();
    wait_until_active(endpoint);
    put(endpoint, &mut rig.ledger);
    worker.wait_for_metric("records_read_total", rig.ledger.count());
    worker.kill();

    put(endpoint, &mut rig.ledger);
    let merge =
        kinesis_client(endpoint).merge_shards().stream_name(STREAM).shard_to_merge(Shard::id(2));
    block_on(merge.adjacent_shard_to_merge(Shard::id(3)).send()).unwrap();
    wait_until_active(endpoint);
    put(endpoint, &mut rig.ledger);
    let worker = rig.start();
    rig.finish(worker);
}
