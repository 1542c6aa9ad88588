//! What `verify` costs beside the worker, and how that grows with the number of records.

use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::json;
use shardgate_test_rig::{Kafka, Rig};

use crate::{PARTITIONS, PROGRAM};

const SHARDS: usize = 128;

pub fn run() {
    println!("a backlog in {SHARDS} shards; CPU time includes each program's startup\n");
    println!(
        "{:>10}{:>7}{:>22}{:>22}{:>10}{:>10}",
        "records", "bytes", "worker records/CPU s", "verify records/CPU s", "verify s", "peak MiB"
    );
    for (records, bytes) in [(100_000, 1024), (1_000_000, 1024), (300_000, 100), (3_000_000, 100)] {
        let mut rig = Rig::new(PROGRAM, Kafka::shared(), SHARDS);
        rig.sink(json!({ "partitions": PARTITIONS }));
        let value: Arc<[u8]> = (0..bytes).map(|_| fastrand::alphanumeric() as u8).collect();
        rig.kinesis.stream(|stream| {
            for number in 0..records {
                stream.put_in(number % SHARDS, &format!("{number:016}"), Arc::clone(&value));
            }
        });
        let worker = rig.start();
        while worker.metric("records_committed_total") < records as f64 {
            sleep(Duration::from_millis(300));
        }
        let copying = worker.process.cpu_time();
        worker.stop();

        let (began, running) = (Instant::now(), rig.start_tool("verify", &[]));
        let (verifying, peak) = running.process.usage_at_exit();
        let seconds = began.elapsed().as_secs_f64();
        running.finish().expect(0, &[&format!("{records} records")]);
        let [copied, verified] = [copying, verifying].map(|cpu| records as f64 / cpu.as_secs_f64());
        println!(
            "{records:>10}{bytes:>7}{copied:>22.0}{verified:>22.0}{seconds:>10.1}{peak:>10.0}"
        );
        rig.kafka.delete_topics(&[&rig.name, &rig.checkpoint_topic()]);
    }
}
