//! Several streams in one pipeline, and a topic for each.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::json;
use shardgate_kinesis_fake::{ACCOUNT, Call, Role};
use shardgate_test_rig::{Isolation, Rig, wait_until};

use crate::modes::{Mode, in_both_modes};
use crate::rig;

in_both_modes!(
    fifty_streams_stay_within_the_account_s_limits,
    streams_of_one_name_in_three_accounts_each_reach_their_own_topic_through_a_kill_and_a_split,
);

/// Waits for `count` records in `topic`, and checks that they all came from one stream's shards.
#[track_caller]
fn wait_for_stream(rig: &Rig, topic: &str, stream: usize, count: usize) {
    let mut tail = rig.kafka.tail(topic, Isolation::Committed);
    let keys: BTreeSet<_> = tail.wait_for(count).iter().map(|message| &message.key).collect();
    assert!(keys.iter().all(|key| key.starts_with(&format!("in-{stream}-"))), "{topic}: {keys:?}");
}

fn streams_of_one_name_in_three_accounts_each_reach_their_own_topic_through_a_kill_and_a_split(
    mode: Mode,
) {
    let mut rig = mode.rig(2);
    let accounts = [ACCOUNT, "222222222222", "333333333333"];
    let [by_policy, by_role] =
        [1, 2].map(|index| rig.kinesis.add_stream(accounts[index], "orders", 2));
    let role = format!("arn:aws:iam::{}:role/reader", accounts[by_role]);
    let life = Duration::from_secs(3600);
    rig.kinesis.add_role(Role { arn: role.clone(), external_id: None, life });
    let consumer = format!("{}.{}", rig.cluster, rig.name);
    let shared = rig.kinesis.stream_at(by_policy, |stream| {
        stream.is_shared = true;
        stream.register(&consumer);
        stream.arn()
    });
    let ours = rig.kinesis.stream(|stream| stream.arn());
    let streams =
        json!(["orders", shared, { "stream": "orders", "assume_role": { "arn": role } }, ours]);
    rig.source(json!({ "stream": null, "streams": streams }));
    rig.sink(json!({ "topic": format!("{}.{{account}}.{{stream}}", rig.name), "partitions": 2 }));
    rig.pipeline["tasks"] = json!(2);
    let topics = accounts.map(|account| format!("{}.{account}.orders", rig.name));

    let put = |rig: &mut Rig, shard| (0..3).for_each(|stream| rig.put_in(stream, shard, 50));
    put(&mut rig, 0);
    let worker = rig.start();
    worker.wait_for_metric("records_read_total", 150);
    worker.kill();
    put(&mut rig, 1);
    for stream in 0..3 {
        rig.kinesis.stream_at(stream, |stream| stream.split(1));
    }
    put(&mut rig, 2);

    let worker = rig.start();
    (0..3).for_each(|stream| wait_for_stream(&rig, &topics[stream], stream, 150));
    worker.stop();
    rig.ledger.assert_matches(
        &topics.each_ref().map(|topic| rig.kafka.read(topic, Isolation::Committed)).concat(),
    );
    assert_eq!(rig.kafka.partitions(&topics[2]), 2);
}

#[test]
fn a_stream_that_is_added_later_begins_at_start_and_one_that_comes_back_where_it_was() {
    let mut rig = rig(1);
    let clicks = rig.kinesis.add_stream(ACCOUNT, "clicks", 1);
    rig.source(json!({ "stream": null, "streams": ["orders"], "start": "latest" }));
    let worker = rig.start();
    rig.put(10);
    rig.finish(worker);

    rig.kinesis.stream_at(clicks, |stream| {
        stream.put("early", &b"before the stream was added"[..]);
        stream.backdate(1);
    });
    rig.source(json!({ "streams": ["clicks"] }));
    let worker = rig.start();
    rig.put_in(clicks, 0, 10);
    rig.finish(worker);

    rig.put(10);
    rig.put_in(clicks, 0, 10);
    rig.source(json!({ "streams": ["orders", "clicks"] }));
    let worker = rig.start();
    rig.finish(worker);
}

#[test]
fn a_stream_that_is_gone_is_named_and_does_not_hold_up_another_s_reshard() {
    let mut rig = rig(1);
    let clicks = rig.kinesis.add_stream(ACCOUNT, "clicks", 1);
    rig.source(json!({ "stream": null, "streams": ["clicks", "orders"] }));
    let worker = rig.start();
    wait_until("both are read", || rig.kinesis.calls(Call::GetShardIterator, None) == 2);

    rig.kinesis.stream_at(clicks, |stream| stream.exists = false);
    assert!(worker.wait_for_error("ResourceNotFoundException").contains("the stream clicks"));
    rig.kinesis.stream(|stream| stream.split(0));
    rig.put(50);
    rig.wait_for_all();

    rig.kinesis.stream_at(clicks, |stream| stream.exists = true);
    rig.put_in(clicks, 0, 10);
    rig.finish(worker);
}

fn fifty_streams_stay_within_the_account_s_limits(mode: Mode) {
    let mut rig = mode.rig(1);
    let names: Vec<_> = (1..=50).map(|index| format!("stream-{index}")).collect();
    for name in &names {
        let stream = rig.kinesis.add_stream(ACCOUNT, name, 1);
        rig.put_in(stream, 0, 1);
    }
    rig.source(json!({ "stream": null, "streams": names }));
    let worker = rig.start();
    rig.finish(worker);
    assert_eq!(rig.kinesis.refusals("LimitExceededException"), 0);
}

#[test]
fn each_topic_of_a_template_keeps_to_its_own_size_limit() {
    let mut rig = rig(1);
    let small = rig.kinesis.add_stream(ACCOUNT, "small", 1);
    let topics = ["orders", "small"].map(|stream| format!("{}.{stream}", rig.name));
    rig.kafka.create_topic(&topics[0], 1, &[("max.message.bytes", "3000000")]);
    rig.kafka.create_topic(&topics[1], 1, &[("max.message.bytes", "2000")]);
    rig.source(json!({ "stream": null, "streams": ["orders", "small"] }));
    rig.sink(json!({ "topic": format!("{}.{{stream}}", rig.name) }));
    rig.kinesis.stream(|stream| stream.put("in-0-0", vec![b'x'; 2 << 20]));
    rig.put_in(small, 0, 2000);

    let worker = rig.start();
    wait_for_stream(&rig, &topics[0], 0, 1);
    wait_for_stream(&rig, &topics[1], small, 2000);
    rig.kinesis.stream_at(small, |stream| stream.put("k", vec![b'x'; 2000]));
    assert!(worker.wait_for_failure().contains(&format!("the topic {} takes 2000", topics[1])));
    rig.ledger.assert_matches(&rig.kafka.read(&topics[1], Isolation::Committed));
}
