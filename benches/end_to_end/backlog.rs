//! Compares the worker with a bare loop of the same two libraries, on the same backlog.

use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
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
    let value: Vec<_> = (0..RECORD_BYTES).map(|_| fastrand::alphanumeric() as u8).collect();
    compare(value.into(), &[("worker", json!([]))]);
}

/// The worker parses each record, changes a field and writes it again. The bare loop does not.
pub fn with_a_transform() {
    let text = |length| (0..length).map(|_| fastrand::alphanumeric()).collect::<String>();
    let item = |n: u32| json!({ "sku": text(12), "quantity": n, "price": 19.99, "gift": false });
    let mut order = json!({
        "id": text(36), "status": "new", "created_at": "2026-01-31T08:00:00Z", "total": 119.94,
        "customer": { "id": 123_456, "name": text(16), "email": text(24), "tags": ["a", "b"] },
        "address": { "street": text(24), "city": text(10), "zip": "12345", "country": "NO" },
        "items": (1..=6).map(item).collect::<Value>(), "note": "",
    });
    order["note"] = text(RECORD_BYTES - order.to_string().len()).into();
    let jq = json!([{ "type": "jq", "value": r#".status = "paid""# }]);
    let mask = json!([{ "type": "mask_field", "fields": "status" }]);
    compare(order.to_string().into_bytes().into(), &[("jq", jq), ("mask_field", mask)]);
}

/// Each of `workers` is a name and its transforms.
fn compare(value: Arc<[u8]>, workers: &[(&str, Value)]) {
    println!("{RECORDS} records of {} bytes on {SHARDS} shards; memory_limit 64MiB\n", value.len());
    println!("{:<10}{:<11}{:>20}{:>12}", "", "", "records/CPU-second", "peak MiB");
    let print = |round: &str, name: &str, cost: Cost| {
        println!(
            "{round:<10}{name:<11}{:>20.0}{:>12.0}",
            cost.records_per_cpu_second, cost.peak_mib
        );
        cost
    };
    let (mut bare, mut costs) = (Vec::new(), vec![Vec::new(); workers.len()]);
    for round in 1..=ROUNDS {
        bare.push(print(&format!("round {round}"), "bare loop", run_bare_loop(&value)));
        for ((name, transforms), costs) in workers.iter().zip(&mut costs) {
            costs.push(print("", name, run_worker(&value, transforms)));
        }
    }
    println!("\n(overall: the median rate and the highest peak)");
    let bare = print("overall", "bare loop", overall(bare));
    for ((name, _), costs) in workers.iter().zip(costs) {
        let ratio =
            print("", name, overall(costs)).records_per_cpu_second / bare.records_per_cpu_second;
        println!("{:<10}{name} / bare loop: {ratio:.2}", "");
    }
}

fn overall(mut costs: Vec<Cost>) -> Cost {
    costs.sort_by(|a, b| a.records_per_cpu_second.total_cmp(&b.records_per_cpu_second));
    let peak_mib = costs.iter().map(|cost| cost.peak_mib).fold(0.0, f64::max);
    Cost { peak_mib, ..costs[costs.len() / 2] }
}

fn backlog(value: &Arc<[u8]>) -> Rig {
    let rig = Rig::new(PROGRAM, Kafka::shared(), SHARDS);
    rig.kafka.create_topic(&rig.name, PARTITIONS, &[]);

    rig.kinesis.stream(|stream| {
        for index in 0..RECORDS {
            stream.put_in(index % SHARDS, &format!("key-{index}"), Arc::clone(value));
        }
    });
    rig
}

fn run_bare_loop(value: &Arc<[u8]>) -> Cost {
    let rig = backlog(value);
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["bare-loop", &rig.kinesis.endpoint(), &rig.kafka.brokers, &rig.name]);
    measure(&rig, &Process::start(&mut command))
}

fn run_worker(value: &Arc<[u8]>, transforms: &Value) -> Cost {
    let mut rig = backlog(value);
    rig.pipeline["transforms"] = transforms.clone();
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
