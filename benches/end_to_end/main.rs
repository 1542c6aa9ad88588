//! Compares the worker with a bare loop of the same two libraries, on the same backlog.
//!
//!     tests/servers/with-kafka cargo bench
//!
//! Linux only: it reads each contender's CPU time and peak memory from `/proc`.

mod bare_loop;

use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use shardgate_test_rig::{Isolation, Kafka, Process, Rig, wait_until};

const PROGRAM: &str = env!("CARGO_BIN_EXE_shardgate");
const SHARDS: usize = 8;
const RECORDS: usize = 400_000;
const RECORD_BYTES: usize = 1024;
const PARTITIONS: i32 = 12;
const ROUNDS: usize = 5;
const SMALL_COMMITS: usize = 100;

#[derive(Clone, Copy)]
struct Cost {
    records_per_cpu_second: f64,
    peak_mib: f64,
}

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    if let [mode, endpoint, brokers, topic] = &arguments[..]
        && mode == "bare-loop"
    {
        return bare_loop::run(endpoint, brokers, topic);
    }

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
    small_commits();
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

/// Commits of a few records over several partitions, as the worker's own histogram has them.
fn small_commits() {
    let mut rig = Rig::new(PROGRAM, Kafka::shared(), 2);
    rig.pipeline["sink"]["partitions"] = json!(PARTITIONS);
    let worker = rig.start();
    while worker.metric("commit_duration_seconds_count") < SMALL_COMMITS as f64 {
        rig.put(10);
        std::thread::sleep(Duration::from_millis(100));
    }
    let count = worker.metric("commit_duration_seconds_count");
    println!(
        "\n{count} small commits: mean {:.1} ms",
        worker.metric("commit_duration_seconds_sum") / count * 1000.0
    );
    for millis in [2.5, 5.0, 10.0, 20.0] {
        let within = worker
            .metric_where("commit_duration_seconds_bucket", &format!("le=\"{}\"", millis / 1000.0));
        println!("  within {millis:>4} ms: {:>3.0}%", within / count * 100.0);
    }
    rig.finish(worker);
}
