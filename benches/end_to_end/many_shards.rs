//! What many shards cost while they are idle, and while Kafka is down.

use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use serde_json::json;
use shardgate_kinesis_fake::Call;
use shardgate_test_rig::{Kafka, Rig, wait_until};

use crate::{MODES, PROGRAM};

/// It holds one commit of the idle shards' times, and outlasts the producer's deadline.
const WATCHED: Duration = Duration::from_secs(60);

fn wait_until_open(rig: &Rig, shards: usize) {
    let opened = || {
        [Call::GetShardIterator, Call::SubscribeToShard].map(|call| rig.kinesis.calls(call, None))
    };
    wait_until("every shard is open", || opened().iter().sum::<usize>() >= shards);
}

pub fn idle() {
    const SHARDS: usize = 1200;
    println!("{SHARDS} idle shards, one task, for {WATCHED:?}");
    println!("{:<22}{:>10}{:>12}", "", "peak MiB", "% of a core");
    for (name, keys) in [
        ("polling", json!({})),
        ("polling every 10s", json!({ "poll_interval": "10s" })),
        ("fan_out", json!({ "mode": "fan_out" })),
    ] {
        let mut rig = Rig::new(PROGRAM, Kafka::shared(), SHARDS);
        rig.source(keys);
        let worker = rig.start();
        wait_until_open(&rig, SHARDS);
        sleep(Duration::from_secs(5));
        let before = worker.process.cpu_time();
        sleep(WATCHED);
        let share = (worker.process.cpu_time() - before).div_duration_f64(WATCHED);
        assert_eq!(worker.metric("lag_seconds") + worker.metric("source_errors_total"), 0.0);
        println!("{name:<22}{:>10.0}{:>12.1}", worker.process.peak_memory(), share * 100.0);
    }
}

pub fn outage() {
    const SHARDS: usize = 200;
    println!("{SHARDS} shards with 20 MiB each, Kafka down for {WATCHED:?} and then back");
    println!("{:<10}{:>14}{:>10}{:>10}", "", "memory_limit", "record", "peak MiB");
    for mode in MODES {
        for (limit, record_kib) in [("64MiB", 1), ("64MiB", 512), ("256MiB", 1)] {
            let mut kafka = Kafka::own(&[]);
            kafka.start();
            let mut rig = Rig::new(PROGRAM, kafka, SHARDS);
            rig.source(json!({ "mode": mode }));
            rig.worker_file["memory_limit"] = json!(limit);
            let worker = rig.start();
            wait_until_open(&rig, SHARDS);

            rig.kafka.process().kill();
            let value: Arc<[u8]> = vec![b'x'; record_kib << 10].into();
            let per_shard = (20 << 10) / record_kib;
            rig.kinesis.stream(|stream| {
                for shard in (0..SHARDS).cycle().take(SHARDS * per_shard) {
                    stream.put_in(shard, "key", Arc::clone(&value));
                }
            });
            sleep(WATCHED);
            assert!(worker.metric("records_read_total") > 0.0);
            rig.kafka.start();
            worker.wait_for_metric("records_committed_total", 25 * per_shard);
            println!(
                "{mode:<10}{limit:>14}{record_kib:>6} KiB{:>10.0}",
                worker.process.peak_memory()
            );
        }
    }
}
