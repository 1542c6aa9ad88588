//! How long a pipeline with many tasks takes to start from a checkpoint topic that is a day old.

use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::json;
use shardgate_test_rig::{Isolation, Kafka, Rig};

use crate::PROGRAM;

const TASKS: u64 = 16;

/// Each task commits ten times a second.
const MARKERS: u64 = TASKS * 10 * 24 * 3600;

const GIVE_UP_AFTER: Duration = Duration::from_secs(150);

/// `SHARDGATE_BASELINE` may name another build to measure beside this one.
pub fn run() {
    println!("{TASKS} tasks; {MARKERS} commit markers in the checkpoint topic; no compaction\n");
    let mut rig = Rig::new(PROGRAM, Kafka::without_compaction(), TASKS as usize);
    rig.pipeline["tasks"] = json!(TASKS);
    rig.put(100);
    let worker = rig.start();
    rig.finish(worker);
    let topic = rig.checkpoint_topic();
    rig.kafka.repeat_last_marker(&topic, MARKERS);

    println!("{:<12}{:>34}{:>14}", "", "seconds until all is delivered", "CPU seconds");
    let baseline = std::env::var("SHARDGATE_BASELINE").ok().map(|path| ("baseline", path));
    for (build, program) in [("this build", PROGRAM.to_owned())].into_iter().chain(baseline) {
        rig.program = program.into();
        rig.put(100);
        let mut tail = rig.tail(Isolation::Committed);
        let (started, worker) = (Instant::now(), rig.start());
        while tail.poll().len() < rig.ledger.count() && started.elapsed() < GIVE_UP_AFTER {
            sleep(Duration::from_millis(50));
        }
        let took = match started.elapsed() {
            took if took < GIVE_UP_AFTER => format!("{:.1}", took.as_secs_f64()),
            _ => format!("not within {}", GIVE_UP_AFTER.as_secs()),
        };
        println!("{build:<12}{took:>34}{:>14.1}", worker.process.cpu_time().as_secs_f64());
    }
}
