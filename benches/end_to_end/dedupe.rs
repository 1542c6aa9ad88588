//! What the size of `dedupe`'s state does to a commit, and to a restart.

use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::json;
use shardgate_test_rig::{Kafka, Rig, Worker, wait_until};

use crate::{PROGRAM, median};

const SHARDS: usize = 4;

/// While commits are measured, this many new keys are put every `PACE`.
const BURST: usize = 100;
const BURSTS: usize = 40;
const PACE: Duration = Duration::from_millis(500);

pub fn run() {
    println!("one task, {SHARDS} shards; {BURST} new keys every {PACE:?} on top of those held\n");
    println!(
        "{:>10}{:>12}{:>22}{:>14}{:>12}{:>11}{:>10}",
        "keys held",
        "commit ms",
        "offsets per new key",
        "CPU ms/burst",
        "restart s",
        "state MiB",
        "peak MiB"
    );
    for keys in [1_000, 1_000_000] {
        measure(keys);
    }
}

/// Loads the same state in few tasks and in many.
pub fn by_tasks() {
    const KEYS: usize = 192_000;
    const SHARDS: usize = 64;
    println!("{KEYS} keys in {SHARDS} shards; medians of three restarts\n");
    println!(
        "{:>6}{:>22}{:>12}{:>22}",
        "tasks", "CPU µs per new key", "restart s", "restart CPU seconds"
    );
    for tasks in [1, 16, 64] {
        let mut rig = Rig::new(PROGRAM, Kafka::shared(), SHARDS);
        rig.pipeline["tasks"] = json!(tasks);
        rig.pipeline["transforms"] = json!([{ "type": "dedupe", "by": ".id", "ttl": "1h" }]);
        let worker = rig.start();
        worker.wait_for_state(&rig.name, "RUNNING", tasks);
        let before = worker.process.cpu_time();
        put(&rig, SHARDS, 0..KEYS);
        worker.wait_for_metric("records_committed_total", KEYS);
        // This takes in the snapshot that those keys make due.
        sleep(Duration::from_secs(3));
        let micros = (worker.process.cpu_time() - before).as_secs_f64() * 1e6 / KEYS as f64;
        worker.stop();

        let rounds = [0, 1, 2].map(|round| {
            put(&rig, SHARDS, 0..SHARDS);
            put(&rig, SHARDS, KEYS + round * SHARDS..KEYS + (round + 1) * SHARDS);
            let (started, worker) = (Instant::now(), rig.start());
            while worker.metric("records_committed_total") < SHARDS as f64 {
                sleep(Duration::from_millis(200));
            }
            let figures =
                [started.elapsed(), worker.process.cpu_time()].map(|time| time.as_secs_f64());
            assert_eq!(worker.metric("records_committed_total"), SHARDS as f64);
            worker.stop();
            figures
        });
        let [seconds, cpu] = [0, 1].map(|index| median(rounds.map(|figures| figures[index])));
        println!("{tasks:>6}{micros:>22.1}{seconds:>12.1}{cpu:>22.2}");
        rig.kafka.delete_topics(&[&rig.name, &rig.checkpoint_topic()]);
    }
}

fn put(rig: &Rig, shards: usize, ids: std::ops::Range<usize>) {
    rig.kinesis.stream(|stream| {
        for id in ids {
            stream.put_in(id % shards, "key", format!(r#"{{"id":{id}}}"#).into_bytes());
        }
    });
}

fn measure(keys: usize) {
    let mut rig = Rig::new(PROGRAM, Kafka::shared(), SHARDS);
    rig.pipeline["transforms"] = json!([{ "type": "dedupe", "by": ".id", "ttl": "1h" }]);
    put(&rig, SHARDS, 0..keys);
    let worker = rig.start();
    worker.wait_for_metric("records_committed_total", keys);
    // The task is still reading its own entries back.
    sleep(Duration::from_secs(5));

    let totals = |worker: &Worker| {
        let offsets = rig.kafka.committed_offsets(&rig.checkpoint_topic(), 1) as f64;
        let [seconds, commits] =
            ["sum", "count"].map(|part| worker.metric(&format!("commit_duration_seconds_{part}")));
        [seconds, commits, offsets, worker.process.cpu_time().as_secs_f64()]
    };
    let (before, all) = (totals(&worker), keys + BURSTS * BURST);
    for first in (keys..all).step_by(BURST) {
        put(&rig, SHARDS, first..first + BURST);
        sleep(PACE);
    }
    worker.wait_for_metric("records_committed_total", all);
    let after = totals(&worker);
    let [seconds, commits, offsets, cpu] =
        std::array::from_fn(|index| after[index] - before[index]);
    let (state, peak) = (worker.metric("state_bytes"), worker.process.peak_memory());
    worker.kill();

    // Each shard gets a repeat, and then a new key.
    put(&rig, SHARDS, 0..SHARDS);
    put(&rig, SHARDS, all..all + SHARDS);
    let started = Instant::now();
    let worker = rig.start();
    wait_until("the new keys are committed", || {
        worker.metric("records_committed_total") >= SHARDS as f64
    });
    let restart = started.elapsed().as_secs_f64();
    sleep(PACE);
    assert_eq!(worker.metric("records_committed_total"), SHARDS as f64);
    println!(
        "{keys:>10}{:>12.1}{:>22.2}{:>14.1}{restart:>12.1}{:>11.0}{:>10.0}",
        seconds * 1e3 / commits,
        offsets / (BURSTS * BURST) as f64,
        cpu * 1e3 / BURSTS as f64,
        state / f64::from(1 << 20),
        peak.max(worker.process.peak_memory()),
    );
    worker.stop();
    rig.kafka.delete_topics(&[&rig.name, &rig.checkpoint_topic()]);
}
