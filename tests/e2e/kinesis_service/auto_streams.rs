//! Streams with the distribution strategy AUTO, on which keys do not decide the shard.

use serde_json::json;
use shardgate_kinesis_fake::aggregate;
use shardgate_kinesis_fake::{Call, Fault};
use shardgate_test_rig::Rig;

use crate::modes::{Mode, in_both_modes};

in_both_modes!(no_rule_drops_records_once_a_running_stream_is_switched_to_auto);

/// A key that belongs to each of the two shards.
fn keys(rig: &Rig) -> [String; 2] {
    let key_of = |shard| {
        let mut keys = (0..).map(|index| format!("key-{index}"));
        keys.find(|key| rig.kinesis.stream(|stream| stream.shard_for(key)) == shard).unwrap()
    };
    [0, 1].map(key_of)
}

/// Puts an aggregate into shard 0, and expects all of its records.
fn put_aggregate(rig: &mut Rig, outer_key: &str, keys: [&String; 2]) {
    let records = keys.map(|key| (key, rig.ledger.next(key)));
    rig.kinesis.stream(|stream| stream.put_in(0, outer_key, aggregate(&records)));
}

fn no_rule_drops_records_once_a_running_stream_is_switched_to_auto(mode: Mode) {
    for rule in ["drop_aggregate", "drop_record"] {
        let mut rig = mode.rig(2);
        let [ours, theirs] = keys(&rig);
        rig.source(json!({ "out_of_range": rule }));
        put_aggregate(&mut rig, "a", [&ours, &ours]);
        let worker = rig.start();
        rig.wait_for_all();

        rig.kinesis.stream(|stream| stream.is_auto = true);
        let throttling = Fault::Exception("LimitExceededException");
        rig.kinesis.inject(Call::DescribeStreamSummary, None, throttling, 1);
        put_aggregate(&mut rig, "a", [&ours, &theirs]);
        rig.wait_for_all();
        assert_eq!(worker.metric("kinesis_throttled_total"), 1.0);
        assert_eq!(worker.log().matches("AUTO").count(), 1);
        rig.finish(worker);
    }
}

#[test]
fn what_auto_placed_is_kept_after_the_stream_was_switched_back() {
    let mut rig = crate::rig(2);
    let [ours, theirs] = keys(&rig);
    rig.source(json!({ "out_of_range": "drop_aggregate" }));
    put_aggregate(&mut rig, "a", [&theirs, &theirs]);
    put_aggregate(&mut rig, "", [&ours, &theirs]);
    let worker = rig.start();
    rig.finish(worker);
}
