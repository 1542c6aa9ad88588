//! What it costs to reject records that were made to be costly, on many shards at once.

use std::io::Write;
use std::sync::Arc;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::json;
use shardgate_test_rig::{Kafka, Rig};

use crate::PROGRAM;

const SHARDS: usize = 50;

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn run() {
    println!(
        "one record on each of {SHARDS} shards; decompress, split and jq; memory_limit 256MiB\n"
    );
    println!("{:<36}{:>18}{:>10}", "", "CPU ms per record", "peak MiB");
    for (name, value) in [
        ("invalid JSON", b"{".to_vec()),
        ("500,000 levels of JSON", vec![b'['; 500_000]),
        ("gzip of 800 MiB", gzip(&vec![0; 1 << 20]).repeat(800)),
        ("gzip of 7 million lines", gzip(&b"1\n".repeat(7_000_000))),
        (
            "gzip of an array of 7 million",
            gzip(&[&b"["[..], &b"0,".repeat(7_000_000), b"0]"].concat()),
        ),
    ] {
        let mut rig = Rig::new(PROGRAM, Kafka::shared(), SHARDS);
        rig.pipeline["transforms"] = json!([
            { "type": "decompress", "pass_uncompressed": true },
            { "type": "split" },
            { "type": "jq", "value": "." },
        ]);
        let (letters, value) = (rig.keep_dead_letters(), Arc::<[u8]>::from(value));
        for shard in 0..SHARDS {
            rig.kinesis.stream(|stream| stream.put_in(shard, "key", Arc::clone(&value)));
        }
        let worker = rig.start();
        worker.wait_for_metric("dead_letters_total", SHARDS);
        let millis = worker.process.cpu_time().as_secs_f64() * 1e3 / SHARDS as f64;
        println!("{name:<36}{millis:>18.0}{:>10.0}", worker.process.peak_memory());
        worker.stop();
        rig.kafka.delete_topics(&[&rig.name, &letters]);
    }
}
