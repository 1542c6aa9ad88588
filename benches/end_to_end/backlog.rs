//! Compares the worker with a bare loop of the same two libraries, on the same backlog.

use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use shardgate_test_rig::{Isolation, Kafka, Process, Rig, wait_until};

use crate::{PARTITIONS, PROGRAM};

pub const SHARDS: usize = 8;
const RECORDS: usize = 400_000;
const RECORD_BYTES: usize = 1024;
const ROUNDS: usize = 5;

#[derive(Clone, Copy)]
struct Cost {
    records_per_cpu_second: f64,
    peak_mib: f64,
}

pub fn run() {
    println!("{RECORDS} records of {RECORD_BYTES} bytes on {SHARDS} shards; memory_limit 64MiB\n");
    println!("{:<10}{:<11}{:>20}{:>12}", "", "", "records/CPU-second", "peak MiB");
    let print = |round: &str, name: &str, cost: Cost| {
        println!(
            "{round:<10}{name:<11}{:>20.0}{:>12.0}",
            cost.records_per_cpu_second, cost.peak_mib
        );
        cost
    };
    let (mut bare, mut worker) = (Vec::new(), Vec::new());
    for round in 1..=ROUNDS {
        bare.push(print(&format!("round {round}"), "bare loop", run_bare_loop()));
        worker.push(print("", "worker", run_worker()));
    }
    let (bare, worker) =
        (print("overall", "bare loop", overall(bare)), print("", "worker", overall(worker)));
    println!("\n(overall: the median rate and the highest peak)");
    println!(
        "worker / bare loop: {:.2}",
        worker.records_per_cpu_second / bare.records_per_cpu_second
    );
}

fn overall(mut costs: Vec<Cost>) -> Cost {
    costs.sort_by(|a, b| a.records_per_cpu_second.total_cmp(&b.records_per_cpu_second));
    let peak_mib = costs.iter().map(|cost| cost.peak_mib).fold(0.0, f64::max);
    Cost { peak_mib, ..costs[costs.len() / 2] }
}

fn backlog() -> Rig {
    let rig = Rig::new(PROGRAM, Kafka::shared(), SHARDS);
    rig.kafka.create_topic(&rig.name, PARTITIONS, &[]);
    let value: Arc<[u8]> = (0..RECORD_BYTES).map(|_| fastrand::alphanumeric() as u8).collect();
    rig.kinesis.stream(|stream| {
        for index in 0..RECORDS {
            stream.put_in(index % SHARDS, &format!("key-{index}"), Arc::clone(&value));
        }
    });
    rig
}

fn run_bare_loop() -> Cost {
    let rig = backlog();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["bare-loop", &rig.kinesis.endpoint(), &rig.kafka.brokers, &rig.name]);
    measure(&rig, &Process::start(&mut command))
}

fn run_worker() -> Cost {
    let mut rig = backlog();
    rig.worker_file["memory_limit"] = json!("64MiB");
    let worker = rig.start();
    measure(&rig, &worker.process)
}

/// Takes the process's cost from its start until the backlog is committed, then checks the topic.
fn measure(rig: &Rig, process: &Process) -> Cost {
    // Consuming meanwhile would take a core from the contender, so only the offsets are watched.
    wait_until("the backlog is committed", || {
        std::thread::sleep(Duration::from_millis(250));
        rig.kafka.committed_offsets(&rig.name, PARTITIONS) >= RECORDS
    });
    let cost = Cost {
        records_per_cpu_second: RECORDS as f64 / process.cpu_time().as_secs_f64(),
        peak_mib: process.peak_memory(),
    };
    let mut keys: Vec<_> =
        rig.tail(Isolation::Committed).wait_for(RECORDS).iter().map(|m| m.key.clone()).collect();
    keys.sort();
    assert!(keys.len() == RECORDS && keys.windows(2).all(|pair| pair[0] != pair[1]));
    rig.kafka.delete_topics(&[&rig.name]);
    cost
}
