//! The worker's peak memory while it catches up on a topic whose records compress well.
//!
//! `SHARDGATE_BASELINE` may name another `shardgate` binary, which is then measured too.

use std::time::Instant;

use rdkafka::producer::BaseRecord;
use serde_json::json;
use shardgate_test_rig::{Kafka, Rig, wait_until};

use crate::{PROGRAM, programs};

const MEMORY_LIMIT_MIB: f64 = 256.0;
const TARGET_MIB: f64 = MEMORY_LIMIT_MIB + 100.0;
const PARTITIONS: i32 = 2;

pub fn run() {
    let frame =
        |line| format!("\tat com.example.orders.Stage{line}.handle(Stage{line}.java:{line})\n");
    let stack_trace = (100..260).map(frame).collect::<String>().into_bytes();
    let workloads = [
        ("stack traces", "zstd", stack_trace.clone(), 80_000),
        ("blank images", "zstd", vec![0; 200_000], 4000),
        ("uncompressed", "none", stack_trace, 20_000),
    ];
    println!("memory_limit is {MEMORY_LIMIT_MIB} MiB; the target is {TARGET_MIB} MiB");
    println!("{:<14}{:<12}{:>10}{:>8}", "", "", "peak MiB", "MB/s");
    for (workload, codec, value, count) in workloads {
        let kafka = Kafka::shared();
        let mut owner = Rig::new(PROGRAM, Kafka::shared(), 1);
        let topic = owner.read_from_kafka(&kafka, PARTITIONS);
        let record = |index: usize| {
            BaseRecord::<[u8], _>::to(&topic).partition(index as i32 % PARTITIONS).payload(&value)
        };
        let properties = [
            ("compression.type", codec),
            ("linger.ms", "200"),
            ("queue.buffering.max.kbytes", "65536"),
        ];
        kafka.send_with(&properties, (0..count).map(record));

        for (name, program) in programs() {
            let mut rig = Rig::new(&program, Kafka::shared(), 1);
            rig.pipeline["source"] = owner.pipeline["source"].clone();
            rig.sink(json!({ "properties": { "compression.type": "lz4" } }));
            rig.worker_file["memory_limit"] = json!(format!("{MEMORY_LIMIT_MIB}MiB"));
            let worker = rig.start();
            worker.wait_until_ready();
            let start = Instant::now();
            wait_until("all is committed", || {
                worker.metric("records_committed_total") >= count as f64
            });
            let rate = (count * value.len()) as f64 / 1e6 / start.elapsed().as_secs_f64();
            let peak = worker.process.peak_memory();
            let verdict = if peak <= TARGET_MIB { "" } else { "  over the target" };
            println!("{workload:<14}{name:<12}{peak:>10.0}{rate:>8.0}{verdict}");
            worker.stop();
        }
    }
}
