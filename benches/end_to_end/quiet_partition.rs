//! How long the records of a quiet partition take while the same task reads backlogs of others.
//!
//! A transform makes the backlogs slow to process, and drops their records.
//! `SHARDGATE_BASELINE` may name another `shardgate` binary, which is then measured too.

use std::time::{Duration, Instant};

use rdkafka::producer::BaseRecord;
use serde_json::json;
use shardgate_test_rig::{Isolation, Kafka, Rig, wait_until};

use crate::{PROGRAM, programs};

const BACKLOG_RECORDS: usize = 30_000;
const PROBES: usize = 7;

/// A record that takes longer is reported with this time, and ends the measurement.
const LONGEST_WAIT: Duration = Duration::from_secs(15);

pub fn run() {
    println!("seconds from writing a quiet partition's record until its output is visible");
    println!("{:<10}{:<12}{:>8}{:>8}{:>16}", "backlogs", "", "median", "longest", "backlog MB/s");
    let value = json!({ "padding": "x".repeat(2000) }).to_string();
    for backlogs in [1, 3] {
        let kafka = Kafka::shared();
        let topic = Rig::new(PROGRAM, Kafka::shared(), 1).read_from_kafka(&kafka, backlogs + 1);
        for partition in 0..backlogs {
            let record = |_| BaseRecord::<str, _>::to(&topic).partition(partition).payload(&value);
            kafka.send((0..BACKLOG_RECORDS).map(record));
        }
        for (name, program) in programs() {
            let (waits, records_per_second) = measure(&program, &topic, backlogs);
            let [median, longest] =
                [waits[waits.len() / 2], waits[waits.len() - 1]].map(|wait| wait.as_secs_f64());
            let rate = records_per_second * value.len() as f64 / 1e6;
            println!("{backlogs:<10}{name:<12}{median:>8.1}{longest:>8.1}{rate:>16.1}");
        }
    }
}

/// Returns the sorted waits, and how many records of the backlogs were read in a second.
fn measure(program: &str, topic: &str, quiet_partition: i32) -> (Vec<Duration>, f64) {
    let mut rig = Rig::new(program, Kafka::shared(), 1);
    rig.pipeline["source"] =
        json!({ "type": "kafka", "brokers": rig.kafka.brokers, "topics": [topic] });
    // Only this run's probes pass. The others' were written to the same partition.
    let filter = format!(r#"select(.run == "{}" or ([range(200)] | add) < 0)"#, rig.name);
    rig.pipeline["transforms"] = json!([{ "type": "jq", "value": filter }]);
    let worker = rig.start();
    worker.wait_for_metric("records_read_total", 5000);

    let mut tail = rig.tail(Isolation::Committed);
    let probe = json!({ "run": rig.name }).to_string();
    let (began, read_before) = (Instant::now(), worker.metric("records_read_total"));
    let mut waits = Vec::new();
    while waits.len() < PROBES && waits.last() < Some(&LONGEST_WAIT) {
        rig.kafka
            .send([BaseRecord::<str, _>::to(topic).partition(quiet_partition).payload(&probe)]);
        let start = Instant::now();
        wait_until("the record arrives", || {
            tail.poll().len() > waits.len() || start.elapsed() > LONGEST_WAIT
        });
        waits.push(start.elapsed());
    }
    let read = worker.metric("records_read_total") - read_before;
    waits.sort();
    (waits, read / began.elapsed().as_secs_f64())
}
