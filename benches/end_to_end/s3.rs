//! The memory of the `s3` sink with many paths open.

use std::collections::BTreeSet;

use jiff::Timestamp;
use rdkafka::producer::BaseRecord;
use serde_json::json;
use shardgate_test_rig::{Kafka, Rig, S3};

use crate::PROGRAM;

const RECORDS: usize = 400_000;
const PATHS: usize = 1000;

pub fn many_paths() {
    let (kafka, mut rig) = (Kafka::shared(), Rig::new(PROGRAM, Kafka::shared(), 1));
    let (topic, now) = (rig.read_from_kafka(&kafka, 4), Timestamp::now().as_millisecond());
    let value = |_| {
        json!({ "text": std::iter::repeat_with(fastrand::lowercase).take(1013).collect::<String>() }).to_string()
    };
    let values: Vec<_> = (0..4999).map(value).collect();
    kafka.send((0..RECORDS).map(|index| {
        let record = BaseRecord::<(), _>::to(&topic).payload(&values[index % values.len()]);
        record
            .timestamp(now - (index % PATHS) as i64 * 60_000)
            .partition((index / PATHS % 4) as i32)
    }));

    println!("a backlog of {RECORDS} records of 1 KiB, from Kafka to moto; peak resident MiB\n");
    println!("{:<14}{:>8}{:>10}{:>10}{:>10}", "memory_limit", "paths", "none", "gzip", "zstd");
    let by_minute = "{date}/{hour}/{minute}";
    for (limit, path, paths) in
        [("256MiB", by_minute, PATHS), ("64MiB", by_minute, PATHS), ("64MiB", "all", 1)]
    {
        print!("{limit:<14}{paths:>8}");
        for compression in ["none", "gzip", "zstd"] {
            let (s3, checkpoints) =
                (S3::start(), rig.folder().join(format!("{limit}{paths}{compression}")));
            rig.worker_file["memory_limit"] = json!(limit);
            rig.pipeline["checkpoints"] = json!({ "path": checkpoints });
            rig.pipeline["sink"] = s3.sink("s3://lake");
            rig.sink(json!({ "path": path, "compression": compression, "roll": { "age": "10s" }, "spool": { "limit": "200MiB" } }));
            let worker = rig.start();
            worker.wait_for_metric("records_committed_total", 1);
            worker.wait_for_metric("records_committed_total", RECORDS);
            print!("{:>10.0}", worker.process.peak_memory());
            worker.stop();
            let folders: BTreeSet<_> =
                s3.visible().iter().map(|key| key.rsplit_once('/').unwrap().0.to_owned()).collect();
            assert_eq!(folders.len(), paths);
        }
        println!();
    }
    kafka.delete_topics(&[&topic]);
}
