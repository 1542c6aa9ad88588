//! The main job under `kill -9`, reshards and a changed task count, all at once.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use serde_json::json;
use shardgate_test_rig::{Isolation, Kafka, Message, Rig, wait_until};

use crate::PROGRAM;
use crate::modes::{Mode, in_both_modes};

in_both_modes!(a_hundred_thousand_records_survive_ten_kills_a_split_a_merge_and_a_change_of_tasks,);

const RECORDS: usize = 100_000;
const KILLS: usize = 10;

/// Each worker gets an equal share of the records, so that every one of them has work.
const SHARE: usize = RECORDS / (KILLS + 1);

/// Puts 50 records: 30 plain ones, and an aggregate of 20.
fn put_some(rig: &mut Rig) {
    rig.put(30);
    rig.put_aggregate(&vec![format!("key-{}", fastrand::usize(..500)); 20]);
}

fn a_hundred_thousand_records_survive_ten_kills_a_split_a_merge_and_a_change_of_tasks(mode: Mode) {
    crash_and_reshard(mode.rig(4));
}

#[test]
fn on_kafka_3_9() {
    crash_and_reshard(Rig::new(PROGRAM, Kafka::of_version("3.9.1"), 4));
}

#[test]
fn on_kafka_2_8() {
    let (kafka, _zookeeper) = Kafka::with_zookeeper("2.8.2", &[]);
    crash_and_reshard(Rig::new(PROGRAM, kafka, 4));
}

/// The stream of `rig` has four shards.
fn crash_and_reshard(mut rig: Rig) {
    rig.pipeline["tasks"] = json!(4);
    rig.pipeline["sink"]["partitions"] = json!(6);
    rig.pipeline["commit"] = json!({ "interval": "400ms" });
    let mut worker = rig.start();
    let (mut committed, mut uncommitted) =
        (rig.tail(Isolation::Committed), rig.tail(Isolation::Uncommitted));

    // The producer never stops while there are kills to come. It slows down when it is ahead.
    let (rig, allowance) = (Mutex::new(rig), AtomicUsize::new(SHARE));
    let mut written_before_each_kill = Vec::new();
    let worker = thread::scope(|scope| {
        let producer = scope.spawn(|| {
            loop {
                let mut rig = rig.lock().unwrap();
                let count = rig.ledger.count();
                if count == RECORDS {
                    break;
                }
                put_some(&mut rig);
                drop(rig);
                let is_ahead = count > allowance.load(Ordering::Relaxed);
                thread::sleep(Duration::from_millis(if is_ahead { 200 } else { 10 }));
            }
        });
        for kill in 1..=KILLS {
            wait_until("this worker has committed records", || {
                worker.metric("records_committed_total") > 0.0
            });
            wait_until("its share is put", || {
                rig.lock().unwrap().ledger.count() >= kill * SHARE - 1000
            });
            match kill {
                3 => drop(rig.lock().unwrap().kinesis.stream(|stream| stream.split(1))),
                6 => drop(rig.lock().unwrap().kinesis.stream(|stream| stream.merge(2, 3))),
                8 => rig.lock().unwrap().pipeline["tasks"] = json!(3),
                _ => {}
            }
            let seen = uncommitted.poll().len();
            uncommitted.wait_for(seen + 1);
            worker.kill();
            allowance.store((kill + 1) * SHARE, Ordering::Relaxed);
            written_before_each_kill.push(uncommitted.end_offsets());
            worker = rig.lock().unwrap().start();
        }
        producer.join().unwrap();
        worker
    });
    let rig = rig.into_inner().unwrap();
    committed.wait_for(RECORDS);

    // The last worker never restarts a task, so it commits exactly what it reads.
    wait_until("the counters agree", || {
        worker.metric("records_committed_total") == worker.metric("records_read_total")
    });
    assert_eq!(worker.metric("task_restarts_total"), 0.0);
    let by_last_worker = between(committed.poll(), written_before_each_kill.last(), None).count();
    assert_eq!(worker.metric("records_committed_total"), by_last_worker as f64);
    assert_eq!(worker.metric_where("task_state", "\"running\""), 3.0);
    assert_eq!(worker.metric("task_state"), 3.0);
    assert_eq!(worker.metric("buffered_bytes"), 0.0);
    assert!(
        worker.metric("commit_duration_seconds_count") >= 1.0
            && worker.metric("commit_duration_seconds_sum") > 0.0
    );
    assert_eq!(worker.get("/healthz").0, 200);
    assert_eq!(worker.get("/readyz").0, 200);

    let (committed, written) = (rig.finish(worker), rig.read(Isolation::Uncommitted));
    assert_eq!(committed.len(), RECORDS);
    let mut hits = 0;
    for (kill, end) in written_before_each_kill.iter().enumerate() {
        let start = kill.checked_sub(1).map(|before| &written_before_each_kill[before]);
        let kept = between(&committed, start, Some(end)).count();
        assert!(kept > 0, "worker {kill} delivered nothing");
        hits += usize::from(between(&written, start, Some(end)).count() > kept);
    }
    println!("{hits} of {KILLS} kills hit an open transaction");
    assert!(hits >= KILLS / 2, "only {hits} kills hit an open transaction");
    assert_eq!(rig.generations(), ["1 changing", "1 ready", "2 changing", "2 ready"]);
    for parent in [1, 2, 3] {
        assert_eq!(rig.checkpoints(parent).pop().unwrap().stage, "SHARD_END");
    }
}

/// The messages from the offsets `start` up to the offsets `end`, which have one per partition.
fn between<'a>(
    messages: &'a [Message],
    start: Option<&'a Vec<i64>>,
    end: Option<&'a Vec<i64>>,
) -> impl Iterator<Item = &'a Message> {
    messages.iter().filter(move |message| {
        let is_before = |offsets: &Vec<i64>| message.offset < offsets[message.partition as usize];
        !start.is_some_and(is_before) && end.is_none_or(is_before)
    })
}
