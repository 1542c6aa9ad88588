//! How long a pipeline with many tasks takes to start from a checkpoint topic that is days old.

use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::json;
use shardgate_test_rig::{Isolation, Kafka, Rig, Worker, commits_in};

use crate::{PROGRAM, median};

const TASKS: u64 = 16;
const WEEK: Duration = Duration::from_hours(7 * 24);

/// Just too few to make the next snapshot due.
const COMMITS_AFTER_SNAPSHOT: u64 = 45_000;

const ROUNDS: usize = 5;

pub fn run() {
    println!("{TASKS} tasks that each commit ten times a second; no compaction\n");
    println!(
        "{:>6}{:>12}{:>34}{:>34}",
        "", "", "first start, without a snapshot", "later starts: median (longest)"
    );
    println!(
        "{:>6}{:>12}{:>20}{:>14}{:>20}{:>14}",
        "days", "commits", "seconds", "CPU seconds", "seconds", "CPU seconds"
    );
    for age in [WEEK / 10, WEEK] {
        measure(age);
    }
}

fn measure(age: Duration) {
    let mut rig = Rig::new(PROGRAM, Kafka::without_compaction(), TASKS as usize);
    rig.pipeline["tasks"] = json!(TASKS);
    start_and_deliver(&mut rig).0.stop();
    let (topic, commits) = (rig.checkpoint_topic(), commits_in(age, TASKS));
    rig.kafka.repeat_last_marker(&topic, commits);

    let (worker, [first_seconds, first_cpu]) = start_and_deliver(&mut rig);
    while !worker.log().contains("stored a snapshot") {
        sleep(Duration::from_millis(200));
    }
    worker.stop();
    rig.kafka.repeat_last_marker(&topic, COMMITS_AFTER_SNAPSHOT);
    // Real commits would have repeated the pointer. This run does, and warms the broker up.
    start_and_deliver(&mut rig).0.stop();

    let rounds = [(); ROUNDS].map(|()| {
        let (worker, figures) = start_and_deliver(&mut rig);
        worker.stop();
        figures
    });
    let [seconds, cpu] = [0, 1].map(|index| rounds.map(|figures| figures[index]));
    let longest = seconds.into_iter().fold(0.0, f64::max);
    let seconds = format!("{:.1} ({longest:.1})", median(seconds));
    let days = age.as_secs_f64() / 86_400.0;
    println!(
        "{days:>6.1}{commits:>12}{first_seconds:>20.1}{first_cpu:>14.1}{seconds:>20}{:>14.2}",
        median(cpu)
    );
    rig.ledger.assert_matches(&rig.read(Isolation::Committed));
}

/// Returns the seconds and CPU seconds from the worker's start until each shard's new record is visible.
fn start_and_deliver(rig: &mut Rig) -> (Worker, [f64; 2]) {
    (0..TASKS as usize).for_each(|shard| rig.put_in(0, shard, 1));
    let started = Instant::now();
    let worker = rig.start_with(&[("RUST_LOG", "info,shardgate_log=debug")]);
    let mut tail = rig.tail(Isolation::Committed);
    while tail.poll().len() < rig.ledger.count() {
        sleep(Duration::from_millis(20));
    }
    let figures = [started.elapsed(), worker.process.cpu_time()].map(|time| time.as_secs_f64());
    (worker, figures)
}
