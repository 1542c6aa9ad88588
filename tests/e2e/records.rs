//! What pages and records can hold, however they are fetched.

use serde_json::json;
use shardgate_kinesis_fake::{Call, Fault, Shard, Stream, aggregate, hash_key, seal};

use crate::modes::{Mode, in_both_modes};
use crate::rig;

in_both_modes!(
    empty_pages_and_false_ends_end_no_shard,
    an_aggregate_of_100_keys_on_4_shards_arrives_whole_by_default_and_filters_count_what_they_drop,
    twelve_hundred_shards_are_all_found_and_read_within_the_memory_limit,
    records_of_ten_mebibytes_of_nothing_and_without_a_key_arrive_as_they_are,
);

/// Keys of several shards. The first belongs to shard 0, so a producer sends their aggregate there.
pub fn mixed_keys(stream: &Stream) -> impl Iterator<Item = String> {
    let keys = (0..).map(|index| format!("mixed-{index}"));
    keys.skip_while(|key| stream.shard_for(key) != 0).take(20)
}

fn empty_pages_and_false_ends_end_no_shard(mode: Mode) {
    let mut rig = mode.rig(2);
    rig.put(100);
    let [open, _] = rig.kinesis.stream(|stream| stream.split(0));
    rig.put(100);
    rig.kinesis.inject(mode.read(), Some(0), Fault::FalseEnd, 2);
    for shard in [0, 1] {
        rig.kinesis.inject(mode.read(), Some(shard), Fault::EmptyPage, 3);
    }
    rig.kinesis.inject(mode.read(), Some(open), Fault::FalseEnd, 2);

    let worker = rig.start();
    rig.finish(worker);
    assert_eq!(rig.kinesis.clear_faults(), 0);
}

fn an_aggregate_of_100_keys_on_4_shards_arrives_whole_by_default_and_filters_count_what_they_drop(
    mode: Mode,
) {
    let belongs = |key: &str| hash_key(key) <= u128::MAX / 4;
    let keys = std::iter::repeat_with(|| format!("{:x}", fastrand::u64(..)));
    let records: Vec<_> =
        keys.skip_while(|key| !belongs(key)).take(100).map(|key| (key, "value")).collect();
    let strays = records.iter().filter(|(key, _)| !belongs(key)).count();
    for rule in [None, Some("drop_record"), Some("drop_aggregate")] {
        let mut rig = mode.rig(4);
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

fn twelve_hundred_shards_are_all_found_and_read_within_the_memory_limit(mode: Mode) {
    let mut rig = mode.rig(1200);
    rig.pipeline["tasks"] = json!(2);
    rig.worker_file["memory_limit"] = json!("16MiB");
    rig.kinesis.inject(
        Call::ListMoreShards,
        None,
        Fault::Exception("ExpiredNextTokenException"),
        1,
    );
    (0..1200).for_each(|shard| rig.put_in(0, shard, 1));

    let worker = rig.start();
    rig.wait_for_all();
    assert_eq!(worker.metric("task_restarts_total") + worker.metric("source_errors_total"), 0.0);
    println!("peak memory: {:.0} MiB", worker.process.peak_memory());
    assert!(worker.process.peak_memory() < 16.0 + 100.0);
    rig.finish(worker);
}

fn records_of_ten_mebibytes_of_nothing_and_without_a_key_arrive_as_they_are(mode: Mode) {
    let mut rig = mode.rig(1);
    rig.kafka.exempt_from_policy(&rig.name);
    rig.kinesis.stream(|stream| stream.set_max_record_bytes(10 << 20));
    rig.worker_file["memory_limit"] = json!("16MiB");
    let largest = "x".repeat(10 << 20);
    for (key, value) in [("empty", ""), ("", "keyless"), ("largest", &largest), ("last", "last")] {
        rig.kinesis.stream(|stream| stream.put_in(0, key, value.as_bytes()));
        rig.ledger.expect(key, value);
    }
    let worker = rig.start();
    let messages = rig.finish(worker);
    let nulls: Vec<_> = messages.iter().map(|message| message.nulls).collect();
    assert_eq!(nulls, [(false, false), (true, false), (false, false), (false, false)]);
    assert!(messages.iter().all(|message| message.headers.is_empty()));
    rig.kafka.delete_topics(&[&rig.name]);
}

#[test]
fn metadata_headers_say_where_each_record_came_from() {
    let mut rig = rig(2);
    rig.source(json!({ "metadata_headers": true }));
    rig.ledger.expect("plain", "plain");
    let plain = rig.kinesis.stream(|stream| stream.put("plain", &b"plain"[..]));
    let aggregated = rig.put_aggregate(&["plain", "plain"]);
    let shard = Shard::id(rig.kinesis.stream(|stream| stream.shard_for("plain")));

    let worker = rig.start();
    let headers: Vec<_> = rig.finish(worker).into_iter().map(|message| message.headers).collect();
    let expected = [(&plain, 0), (&aggregated, 0), (&aggregated, 1)].map(|(number, index)| {
        [
            "kinesis.stream=orders".to_owned(),
            format!("kinesis.shard_id={shard}"),
            format!("kinesis.sequence_number={number}"),
            format!("kinesis.sub_sequence_number={index}"),
        ]
    });
    assert_eq!(headers, expected);
}
