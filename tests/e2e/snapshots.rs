//! Snapshots keep a start short however old the logs are, and change nothing that is loaded.

use std::time::Duration;

use rdkafka::producer::BaseRecord;
use serde_json::{Value, json};
use shardgate_test_rig::{
    Isolation, Kafka, NO_COMPACTION, Proxy, Rig, Worker, commits_in, wait_until,
};

use crate::{PROGRAM, rig, rig_with_broker, rig_with_eager_compaction};

const POINTER_KEY: &str = r#"["claim","snapshot"]"#;

fn start(rig: &mut Rig) -> Worker {
    rig.start_with(&[("RUST_LOG", "info,shardgate_log=debug")])
}

/// A pipeline on a broker that compacts nothing, behind a proxy that counts what workers read.
fn rig_behind_proxy(shards: usize) -> (Rig, Proxy) {
    let (kafka, proxy) = Kafka::behind_proxy_with(&[NO_COMPACTION]);
    let mut rig = Rig::new(PROGRAM, kafka, shards);
    rig.sink(json!({ "brokers": proxy.address }));
    (rig, proxy)
}

/// Drops repeated numbers, and holds the others back until it has three.
fn with_state(mut rig: Rig) -> Rig {
    rig.pipeline["transforms"] = json!([
        { "type": "dedupe", "by": ".", "ttl": "1h" },
        { "type": "batch", "max_count": 3, "max_wait": "1h" },
    ]);
    rig
}

/// Puts these numbers, and waits until the worker's checkpoint has passed them.
fn pass(rig: &Rig, numbers: &[u32]) {
    let put = |number: &u32| {
        rig.kinesis.stream(|stream| stream.put_in(0, "key", number.to_string().into_bytes()))
    };
    let last = numbers.iter().map(put).collect::<Vec<_>>().pop().unwrap();
    wait_until("the numbers are committed", || {
        rig.checkpoints(0)
            .last()
            .is_some_and(|checkpoint| checkpoint.position["sequence_number"] == last)
    });
}

fn batches(rig: &Rig) -> Vec<String> {
    rig.read(Isolation::Committed).into_iter().map(|message| message.value).collect()
}

/// The snapshot holds 1 and 2 as an open batch. That batch is then delivered, which deletes it.
fn stop_with_deletions_after_a_snapshot(rig: &mut Rig) {
    let worker = start(rig);
    pass(rig, &[1, 2]);
    rig.kafka.lengthen(&rig.checkpoint_topic());
    worker.wait_for_log("stored a snapshot");
    pass(rig, &[3]);
    worker.stop();
}

/// Returns the worker's log.
fn assert_resumes(rig: &mut Rig) -> String {
    let worker = start(rig);
    pass(rig, &[2, 4, 3, 5, 6]);
    assert_eq!(batches(rig), ["[1,2,3]", "[4,5,6]"]);
    assert_eq!(worker.metric("task_restarts_total"), 0.0);
    worker.log()
}

fn is_compacted_past_the_snapshot(rig: &Rig) -> bool {
    rig.kafka.produce(&rig.checkpoint_topic(), r#"["claim","filler"]"#, "{}");
    rig.checkpoints(0).len() == 1
}

#[test]
fn state_is_loaded_from_a_snapshot_and_the_deletions_after_it() {
    let mut rig = with_state(rig(1));
    stop_with_deletions_after_a_snapshot(&mut rig);
    assert_eq!(assert_resumes(&mut rig).matches("reading a snapshot").count(), 2);
}

#[test]
fn a_young_snapshot_is_used_after_compaction_has_passed_it() {
    let mut rig = with_state(rig_with_broker(1, &["log.cleaner.max.compaction.lag.ms=100"]));
    stop_with_deletions_after_a_snapshot(&mut rig);
    wait_until("the log is compacted", || is_compacted_past_the_snapshot(&rig));
    assert_eq!(assert_resumes(&mut rig).matches("reading a snapshot").count(), 2);
}

#[test]
fn a_snapshot_brings_back_nothing_whose_tombstone_compaction_has_removed() {
    let mut rig = with_state(rig_with_eager_compaction(1));
    rig.kafka.exempt_from_policy(&rig.checkpoint_topic());
    let keep_tombstones_for =
        |millis| [("cleanup.policy", "compact"), ("delete.retention.ms", millis)];
    rig.kafka.create_topic(&rig.checkpoint_topic(), 1, &keep_tombstones_for("3600000"));
    let worker = start(&mut rig);
    pass(&rig, &[1, 2]);
    rig.kafka.lengthen(&rig.checkpoint_topic());
    worker.wait_for_log("stored a snapshot");
    wait_until("the log is compacted", || is_compacted_past_the_snapshot(&rig));

    // The snapshot's anchor now has an hour to live, and outlasts the later tombstones.
    rig.kafka.configure_topic(&rig.checkpoint_topic(), &keep_tombstones_for("100"));
    pass(&rig, &[3]);
    worker.stop();
    wait_until("the batch's tombstones are gone", || {
        is_compacted_past_the_snapshot(&rig)
            && rig.kafka.read(&rig.checkpoint_topic(), Isolation::Committed).iter().all(|record| {
                !record.key.starts_with(r#"["state""#) || !record.key.contains("batch")
            })
    });
    assert!(assert_resumes(&mut rig).contains("compacted or copied after its last snapshot"));
}

#[test]
fn a_damaged_pointer_or_a_copy_with_other_offsets_falls_back_to_the_whole_log() {
    for damage in ["checksum", "chunks", "anchor", "offsets"] {
        let mut rig = with_state(rig(1));
        stop_with_deletions_after_a_snapshot(&mut rig);
        let topic = rig.checkpoint_topic();
        let log = rig.kafka.read(&topic, Isolation::Committed);
        if damage == "offsets" {
            rig.worker_file["names"] = json!({ "checkpoint_topic": "{pipeline}-copy" });
            let copy = format!("{}-copy", rig.name);
            rig.kafka.create_topic(&copy, 1, &[("cleanup.policy", "compact")]);
            let fillers = std::iter::repeat_n(
                log.iter().find(|record| record.key.contains("filler")).unwrap(),
                1000,
            );
            rig.kafka.send(fillers.chain(&log).map(|record| {
                let copied = BaseRecord::to(&copy).key(&record.key);
                if record.nulls.1 { copied } else { copied.payload(&record.value) }
            }));
        } else {
            let pointer = log.iter().rfind(|record| record.key == POINTER_KEY).unwrap();
            let mut pointer: Value = serde_json::from_str(&pointer.value).unwrap();
            pointer[damage] = json!(pointer[damage].as_i64().unwrap() + 1);
            rig.kafka.produce(&topic, POINTER_KEY, &pointer.to_string());
        }
        let worker = start(&mut rig);
        rig.kinesis.stream(|stream| {
            [2, 4, 3, 5, 6].map(|number| stream.put_in(0, "key", number.to_string().into_bytes()))
        });
        rig.tail(Isolation::Committed).wait_for(2);
        // It is replaced.
        worker.wait_for_log("stored a snapshot");
        assert!(
            worker.log().contains("reading the whole topic")
                || worker.log().contains("reading all of it"),
            "{damage}"
        );
        worker.stop();
        assert_eq!(batches(&rig), ["[1,2,3]", "[4,5,6]"], "{damage}");
    }
}

#[test]
fn each_snapshot_builds_on_the_last_and_deletes_it() {
    let mut rig = with_state(rig(1));
    let (worker, topic) = (start(&mut rig), rig.checkpoint_topic());
    for (count, number) in (1..=2).zip([[1], [2]]) {
        pass(&rig, &number);
        rig.kafka.lengthen(&topic);
        wait_until("a snapshot is stored", || {
            worker.log().matches("stored a snapshot").count() == count
        });
    }
    pass(&rig, &[3]);
    worker.kill();
    assert_resumes(&mut rig);
    let log = rig.kafka.read(&topic, Isolation::Committed);
    let chunks = log.iter().filter(|record| {
        record.key.starts_with(r#"["claim","snapshot","#) && record.key.ends_with(",0]")
    });
    assert_eq!(Vec::from_iter(chunks.map(|chunk| chunk.nulls.1)), [false, false, true]);
}

#[test]
fn commits_keep_the_pointer_near_the_end() {
    let mut rig = rig(1);
    let (worker, topic) = (start(&mut rig), rig.checkpoint_topic());
    rig.put(1);
    rig.wait_for_all();
    rig.kafka.lengthen(&topic);
    worker.wait_for_log("stored a snapshot");
    rig.kafka
        .send((0..2000).map(|_| BaseRecord::to(&topic).key(r#"["claim","filler"]"#).payload("{}")));
    wait_until("the pointer is repeated", || {
        rig.put(1);
        let log = rig.kafka.read(&topic, Isolation::Committed);
        log.iter().rev().take(1000).any(|record| record.key == POINTER_KEY)
    });
    rig.finish(worker);
}

#[test]
fn the_topic_of_statuses_is_loaded_from_a_snapshot_too() {
    let (mut rig, proxy) = rig_behind_proxy(1);
    rig.put(1);
    let (worker, topic) = (start(&mut rig), format!("{}.status", rig.cluster));
    let topics_used =
        |worker: &Worker, name: &str| worker.get(&format!("/connectors/{name}/topics")).1;
    wait_until("the topic is reported", || {
        topics_used(&worker, &rig.name).matches(&rig.name).count() == 2
    });
    rig.finish(worker);
    let report = "x".repeat(300);
    rig.kafka
        .send((0..80_000).map(|_| BaseRecord::to(&topic).key(r#"["other"]"#).payload(&report)));
    let worker = start(&mut rig);
    worker.wait_for_log("stored a snapshot");
    worker.stop();

    let (before, worker) = (proxy.reply_bytes(), start(&mut rig));
    worker.wait_until_ready();
    assert_eq!(topics_used(&worker, &rig.name).matches(&rig.name).count(), 2);
    assert!(proxy.reply_bytes() - before < 80_000 * report.len() / 2);
}

#[test]
fn a_log_that_is_hours_old_is_read_once_and_never_again() {
    const TASKS: usize = 16;
    let (mut rig, proxy) = rig_behind_proxy(TASKS);
    rig.pipeline["tasks"] = json!(TASKS);
    rig.put(100);
    let worker = rig.start();
    rig.finish(worker);
    let topic = rig.checkpoint_topic();
    rig.kafka.repeat_last_marker(&topic, commits_in(Duration::from_hours(2), TASKS as u64));

    rig.put(100);
    let worker = start(&mut rig);
    proxy.wait_while_replies_flow(|| worker.log().contains("stored a snapshot"));
    assert_eq!(worker.metric("task_restarts_total"), 0.0);
    rig.finish(worker);

    rig.put(100);
    let (before, worker) = (proxy.reply_bytes(), rig.start());
    rig.finish(worker);
    // The log has 90 MB.
    assert!(proxy.reply_bytes() - before < 10 << 20);
}
