//! What it costs to catch up through many shards that have ended.

use std::thread::sleep;
use std::time::{Duration, Instant};

use shardgate_test_rig::{Isolation, Kafka, Rig};

use crate::programs;

/// Each of this many ranges of keys is split and merged again and again.
const OPEN_SHARDS: usize = 56;

pub fn run() {
    println!("one task; {OPEN_SHARDS} open shards; one record in each shard that has ended\n");
    println!("{:<12}{:>14}{:>10}{:>14}", "", "ended shards", "seconds", "CPU seconds");
    for (build, program) in programs() {
        for rounds in [3, 30] {
            measure(build, &program, rounds);
        }
    }
}

fn measure(build: &str, program: &str, rounds: usize) {
    let mut rig = Rig::new(program, Kafka::shared(), OPEN_SHARDS);
    for mut shard in 0..OPEN_SHARDS {
        for _ in 0..rounds {
            rig.put_in(0, shard, 1);
            let children = rig.kinesis.stream(|stream| stream.split(shard));
            children.iter().for_each(|child| rig.put_in(0, *child, 1));
            shard = rig.kinesis.stream(|stream| stream.merge(children[0], children[1]));
        }
        rig.put_in(0, shard, 1);
    }
    let (started, worker) = (Instant::now(), rig.start());
    let mut tail = rig.tail(Isolation::Committed);
    while tail.poll().len() < rig.ledger.count() {
        sleep(Duration::from_millis(50));
    }
    let [seconds, cpu] =
        [started.elapsed(), worker.process.cpu_time()].map(|time| time.as_secs_f64());
    println!("{build:<12}{:>14}{seconds:>10.1}{cpu:>14.2}", 3 * rounds * OPEN_SHARDS);
    rig.finish(worker);
}
