//! Transforms with state and timers, through crashes, reshards and commits.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use shardgate_kinesis_fake::{ACCOUNT, aggregate};
use shardgate_test_rig::{Gate, Isolation, Message, Rig, wait_until};

use crate::rig;

fn dedupe() -> Value {
    json!({ "type": "dedupe", "by": "$text", "ttl": "1h" })
}

fn batch(max_wait: &str) -> Value {
    json!({ "type": "batch", "format": "lines", "max_wait": max_wait })
}

/// A message for each line of each batch.
fn unbatched(batches: &[Message]) -> Vec<Message> {
    let lines = batches.iter().flat_map(|batch| batch.value.lines().map(move |line| (batch, line)));
    lines.map(|(batch, line)| Message { value: line.into(), ..batch.clone() }).collect()
}

fn put(rig: &Rig, key: &str, value: &str) {
    rig.kinesis.stream(|stream| stream.put(key, value.as_bytes()));
}

fn put_new(rig: &mut Rig, key: &str) -> String {
    let value = rig.ledger.next(key);
    put(rig, key, &value);
    value
}

fn has_position(rig: &Rig, shard: usize) -> bool {
    rig.checkpoints(shard).iter().any(|checkpoint| !checkpoint.position.is_null())
}

#[test]
fn an_outage_longer_than_the_ttl_ages_no_identity_of_a_file() {
    let mut rig = rig(1);
    let file = rig.read_from_file("a\n");
    rig.pipeline["transforms"] = json!([{ "type": "dedupe", "by": "$text", "ttl": "3s" }]);
    let worker = rig.start();
    worker.wait_for_metric("records_committed_total", 1);
    worker.stop();
    crate::local::append(&file, "a\nb\n");
    std::thread::sleep(std::time::Duration::from_secs(3));

    let _worker = rig.start();
    assert_eq!(rig.tail(Isolation::Committed).wait_for(2)[1].value, "b");
}

#[test]
fn the_identities_of_streams_that_are_gone_never_add_up_to_the_limit() {
    let mut rig = rig(1);
    rig.pipeline["state_limit"] = json!("100KiB");
    rig.pipeline["transforms"] = json!([dedupe()]);
    // Each stream's identities take two thirds of the limit.
    for index in 1..=6 {
        let name = format!("day-{index}");
        rig.kinesis.add_stream(shardgate_kinesis_fake::ACCOUNT, &name, 1);
        rig.source(json!({ "stream": name }));
        rig.put_in(index, 0, 1100);
        let worker = rig.start();
        rig.finish(worker);
    }
    rig.put_in(6, 0, 1);
    let worker = rig.start();
    wait_until("every split is loaded", || {
        let log = worker.log();
        let passes = log.lines().filter(|line| line.contains("loaded the transforms' state"));
        passes
            .map(|line| serde_json::from_str::<Value>(line).unwrap()["splits"].as_u64().unwrap())
            .sum::<u64>()
            == 6
    });
    assert!(worker.log().matches("loaded the transforms' state").count() > 1);
    rig.wait_for_all();
    assert!(!worker.log().contains("ERROR"));
    rig.finish(worker);
}

#[test]
fn the_tasks_of_a_worker_share_their_passes_over_the_state() {
    let mut rig = rig(8);
    rig.pipeline["tasks"] = json!(8);
    rig.pipeline["transforms"] = json!([{ "type": "dedupe", "by": ".", "ttl": "1h" }]);
    let put = |rig: &Rig, value: &str| {
        rig.kinesis.stream(|stream| {
            (0..8).for_each(|shard| _ = stream.put_in(shard, "key", value.as_bytes()))
        });
    };
    put(&rig, "1");
    let worker = rig.start();
    worker.wait_for_metric("records_committed_total", 8);
    worker.stop();

    put(&rig, "1");
    put(&rig, "2");
    let worker = rig.start();
    worker.wait_for_metric("records_read_total", 16);
    let passes = worker.log().matches("loaded the transforms' state").count();
    worker.stop();
    assert!(passes <= 4, "{passes} passes");
    assert_eq!(rig.read(Isolation::Committed).len(), 16);
}

#[test]
fn repeats_batches_and_dead_letters_are_exact_through_kills_reshards_and_a_change_of_tasks() {
    let mut rig = rig(3);
    rig.pipeline["tasks"] = json!(3);
    rig.pipeline["commit"] = json!({ "interval": "300ms" });
    rig.sink(json!({ "partitions": 4 }));
    rig.pipeline["transforms"] = json!([
        { "type": "dedupe", "by": ".id", "ttl": "1h" },
        { "type": "jq", "value": ".id", "raw_output": true },
        { "type": "batch", "format": "lines", "max_count": 7, "max_wait": "400ms" },
    ]);
    let letters = rig.keep_dead_letters();
    let (mut sent, mut junk) = (Vec::new(), Vec::new());
    let mut put_some = |rig: &mut Rig| {
        for _ in 0..20 {
            // A few keys are busy enough to fill their batches.
            let key = format!("key-{}", fastrand::usize(..[3, 200][fastrand::usize(..2)]));
            let value = json!({ "id": rig.ledger.next(&key) }).to_string();
            junk.push(format!("junk {}", junk.len()));
            let records = [(&key, &value), (&key, junk.last().unwrap())];
            rig.kinesis.stream(|stream| stream.put(&key, aggregate(&records)));
            sent.push((key, value));
            let (key, repeat) = fastrand::choice(&sent).unwrap();
            put(rig, key, repeat);
        }
    };

    let mut worker = rig.start();
    let mut written = rig.kafka.tail(&letters, Isolation::Uncommitted);
    for kill in 1..=8 {
        wait_until("this worker has committed batches", || {
            put_some(&mut rig);
            worker.metric("records_committed_total") > 0.0
        });
        match kill {
            2 => drop(rig.kinesis.stream(|stream| stream.split(0))),
            4 => drop(rig.kinesis.stream(|stream| stream.merge(1, 2))),
            5 => rig.pipeline["tasks"] = json!(2),
            6 => drop(rig.kinesis.stream(|stream| stream.merge(3, 4))),
            _ => {}
        }
        let seen = written.poll().len();
        wait_until("a transaction is open", || {
            put_some(&mut rig);
            written.poll().len() > seen
        });
        worker.kill();
        worker = rig.start();
    }
    put_some(&mut rig);

    let mut batches = rig.tail(Isolation::Committed);
    wait_until("every record is in a batch", || {
        unbatched(batches.poll()).len() >= rig.ledger.count()
    });
    rig.kafka.tail(&letters, Isolation::Committed).wait_for(junk.len());
    wait_until("the parents' state is gone", || (0..5).all(|shard| rig.state(shard).is_empty()));
    worker.stop();
    let batches = rig.read(Isolation::Committed);
    rig.ledger.assert_matches(&unbatched(&batches));
    assert!([1, 7].iter().all(|count| batches.iter().any(|b| b.value.lines().count() == *count)));

    let mut set_aside: Vec<_> =
        rig.kafka.read(&letters, Isolation::Committed).into_iter().map(|m| m.value).collect();
    set_aside.sort();
    junk.sort();
    assert!(set_aside == junk, "{} letters for {} bad records", set_aside.len(), junk.len());
    assert!(written.poll().len() > junk.len(), "no kill hit an open transaction");
}

#[test]
fn a_repeat_is_dropped_after_a_crash_in_a_child_and_in_a_merged_grandchild() {
    let mut rig = rig(1);
    rig.pipeline["tasks"] = json!(2);
    rig.pipeline["transforms"] = json!([dedupe()]);
    let mut sent = Vec::new();
    let mut repeat_all_and_add = |rig: &mut Rig| {
        sent.iter().for_each(|(key, value): &(String, String)| put(rig, key, value));
        for key in (0..20).map(|index| format!("key-{index}")) {
            let value = put_new(rig, &key);
            sent.push((key, value));
        }
        rig.wait_for_all();
    };
    let worker = rig.start();
    repeat_all_and_add(&mut rig);
    worker.kill();
    let worker = rig.start();
    repeat_all_and_add(&mut rig);
    rig.kinesis.stream(|stream| stream.split(0));
    repeat_all_and_add(&mut rig);
    rig.kinesis.stream(|stream| stream.merge(1, 2));
    repeat_all_and_add(&mut rig);

    wait_until("the parents' state is gone", || {
        (0..3).all(|shard| rig.checkpoints(shard).pop().unwrap().value["has_state"].is_null())
    });
    assert_eq!([0, 1, 2, 3].map(|shard| rig.state(shard).len()), [0, 0, 0, 80]);
    worker.kill();
    let worker = rig.start();
    repeat_all_and_add(&mut rig);
    assert!(worker.metric("state_bytes") > 0.0);
    rig.finish(worker);
}

#[test]
fn a_shard_whose_last_records_sit_in_an_open_batch_ends_only_after_they_are_committed() {
    let mut rig = rig(1);
    rig.pipeline["transforms"] = json!([batch("1h")]);
    rig.put_in(0, 0, 5);
    rig.close_gate(Gate::HoldRecords);
    let worker = rig.start_gated();
    wait_until("the open batch is stored", || has_position(&rig, 0));
    assert_eq!((rig.state(0).len(), rig.read(Isolation::Uncommitted).len()), (6, 0));

    rig.kinesis.stream(|stream| stream.split(0));
    worker.wait_for_log("is held at HoldRecords");
    assert_eq!(rig.checkpoints(0).pop().unwrap().stage, "open");
    worker.kill();

    rig.open_gate(Gate::HoldRecords);
    rig.close_gate(Gate::HoldEnds);
    let worker = rig.start_gated();
    worker.wait_for_log("is held at HoldEnds");
    rig.ledger.assert_matches(&unbatched(rig.tail(Isolation::Committed).wait_for(1)));
    assert!(rig.state(0).is_empty());
    rig.open_gate(Gate::HoldEnds);
    rig.wait_for_stage(0, "SHARD_END");
    worker.stop();
    assert_eq!(rig.read(Isolation::Committed).len(), 1);
}

#[test]
fn a_timer_that_fires_during_a_commit_goes_into_the_next_with_its_key_and_its_state() {
    let mut rig = rig(1);
    let mut batch = batch("2s");
    batch["when"] = json!(r#"$key != "direct""#);
    rig.pipeline["transforms"] = json!([batch]);
    for key in ["a", "b", "a", "direct"] {
        put_new(&mut rig, key);
    }
    rig.close_gate(Gate::HoldRecords);
    let worker = rig.start_gated();
    worker.wait_for_log("is held at HoldRecords");
    wait_until("the timers have fired", || worker.metric("state_bytes") == 0.0);

    // The held commit succeeds unseen, and the task loses the timers' output with its buffer.
    rig.close_gate(Gate::LoseReply);
    rig.open_gate(Gate::HoldRecords);
    let mut tail = rig.tail(Isolation::Committed);
    tail.wait_for(3);
    assert_eq!(worker.metric("task_restarts_total"), 1.0);

    // Again, and this time nothing goes wrong.
    for key in ["a", "direct"] {
        put_new(&mut rig, key);
    }
    rig.close_gate(Gate::HoldRecords);
    wait_until("a batch is open", || worker.metric("state_bytes") > 0.0);
    wait_until("its timer has fired", || worker.metric("state_bytes") == 0.0);
    rig.open_gate(Gate::HoldRecords);
    tail.wait_for(5);
    worker.stop();

    let messages = rig.read(Isolation::Committed);
    rig.ledger.assert_matches(&unbatched(&messages));
    let offsets: BTreeMap<_, _> =
        messages.iter().map(|message| (&*message.key, message.offset)).collect();
    assert!(
        offsets["a"] > offsets["direct"] + 1,
        "no transaction ended between them: {messages:?}"
    );
    assert!(rig.state(0).is_empty());
}

#[test]
fn an_open_batch_outlasts_a_stop_and_is_sent_when_its_stream_is_taken_out() {
    let mut rig = rig(1);
    rig.pipeline["transforms"] = json!([batch("1h")]);
    rig.put_in(0, 0, 3);
    let worker = rig.start();
    wait_until("the open batch is stored", || has_position(&rig, 0));
    worker.stop();
    assert_eq!(rig.read(Isolation::Committed).len(), 0);

    rig.kinesis.add_stream(ACCOUNT, "other", 1);
    rig.source(json!({ "stream": "other" }));
    let worker = rig.start();
    rig.ledger.assert_matches(&unbatched(rig.tail(Isolation::Committed).wait_for(1)));
    worker.stop();
    assert!(rig.state(0).is_empty());
}

#[test]
fn state_over_its_limit_stops_the_task_and_is_never_dropped() {
    let mut rig = rig(1);
    rig.pipeline["transforms"] = json!([dedupe()]);
    rig.pipeline["state_limit"] = json!("3KiB");
    let values: Vec<_> = (0..100).map(|_| put_new(&mut rig, "key")).collect();
    let error = rig.start().wait_for_failure();
    assert!(error.contains("larger than `state_limit` (3072 bytes)"), "{error}");
    let delivered = rig.read(Isolation::Committed).len();
    assert!((10..100).contains(&delivered) && rig.state(0).len() == delivered);

    rig.pipeline["state_limit"] = json!("2KiB");
    let error = rig.start().wait_for_failure();
    assert!(
        error.starts_with("the state of this task") && error.contains("Nothing was dropped"),
        "{error}"
    );
    rig.pipeline["state_limit"] = json!("1MiB");
    values.iter().for_each(|value| put(&rig, "key", value));
    put_new(&mut rig, "key");
    let worker = rig.start();
    rig.finish(worker);
}

#[test]
fn the_state_of_a_removed_transform_stops_the_task_until_it_is_discarded() {
    let mut rig = rig(1);
    rig.pipeline["transforms"] = json!([dedupe()]);
    rig.put(5);
    let worker = rig.start();
    rig.finish(worker);

    rig.pipeline["transforms"] = json!([]);
    let error = rig.start().wait_for_failure();
    assert!(error.contains("`discard_state: [dedupe]`"), "{error}");
    assert_eq!(rig.state(0).len(), 5);
    rig.pipeline["discard_state"] = json!(["dedupe"]);
    rig.put(5);
    let worker = rig.start();
    rig.finish(worker);
    assert!(rig.state(0).is_empty());
}

#[test]
fn an_identity_expires_by_arrival_times_and_its_entry_is_deleted() {
    let mut rig = rig(1);
    rig.pipeline["transforms"] = json!([dedupe()]);
    let (old, _) = (put_new(&mut rig, "key"), put_new(&mut rig, "key"));
    put(&rig, "key", &old);
    rig.kinesis.stream(|stream| stream.backdate(2 * 3_600_000));
    let worker = rig.start();
    rig.wait_for_all();
    put(&rig, "key", &old);
    rig.ledger.expect("key", &old);
    rig.finish(worker);
    assert_eq!(rig.state(0).len(), 1);
}

#[test]
fn a_batch_that_the_topic_refuses_stays_in_the_state_until_it_can_be_set_aside() {
    let mut rig = rig(1);
    rig.kafka.create_topic(&rig.name, 1, &[("max.message.bytes", "2000")]);
    rig.pipeline["transforms"] = json!([batch("1s")]);
    (0..3).for_each(|_| put(&rig, "key", &"x".repeat(999)));
    let error = rig.start().wait_for_failure();
    assert!(
        error.contains("what a transform held back cannot be delivered: its 3003 bytes"),
        "{error}"
    );

    let letters = rig.keep_dead_letters();
    let worker = rig.start();
    let letter = rig.kafka.tail(&letters, Isolation::Committed).wait_for(1)[0].clone();
    worker.stop();
    assert_eq!((letter.value.len(), letter.header("shardgate.made_by")), (3000, Some("batch")));
    assert!(rig.state(0).is_empty());
}

#[test]
fn a_copy_of_many_commits_is_whole_when_it_says_so_also_from_a_compacted_log() {
    let mut rig = crate::rig_with_eager_compaction(2);
    rig.pipeline["transforms"] = json!([dedupe()]);
    let records: Vec<_> = (0..25_000).map(|_| ("key", rig.ledger.next("key"))).collect();
    let put_all = |rig: &Rig| rig.kinesis.stream(|stream| stream.put("key", aggregate(&records)));
    put_all(&rig);
    rig.close_gate(Gate::HoldAfterInheriting);
    let worker = rig.start_gated();
    rig.wait_for_all();
    rig.kinesis.stream(|stream| stream.merge(0, 1));
    worker.wait_for_log("is held");
    worker.kill();

    put_all(&rig);
    put_new(&mut rig, "key");
    let worker = rig.start();
    rig.finish(worker);
}

#[test]
fn a_batch_too_large_for_the_dead_letters_too_stops_its_task_and_loses_nothing() {
    let mut rig = rig(1);
    rig.pipeline["transforms"] =
        json!([{ "type": "batch", "format": "lines", "max_size": "2MiB", "max_count": 3 }]);
    rig.keep_dead_letters();
    (0..3).for_each(|_| put(&rig, "key", &"x".repeat(400_000)));
    assert!(rig.start().wait_for_failure().contains("too large for the dead-letter topic"));

    rig.kafka.configure_topic(&rig.name, &[("max.message.bytes", "3000000")]);
    let _worker = rig.start();
    let mut batches = rig.tail(Isolation::Committed);
    wait_until("all three have arrived", || unbatched(batches.poll()).len() == 3);
}
