//! Measures the worker between the fake Kinesis and real servers.
//!
//!     tests/servers/with-kafka cargo bench [-- NAME...]
//!
//! Linux only: it reads CPU time and peak memory from `/proc`.

mod bad_input;
mod cluster;
mod compressed_topic;
mod connections;
mod dedupe;
mod ended_shards;
mod http;
mod iceberg;
mod isolation;
mod kinesis_sink;
mod latency;
mod many_shards;
mod old_log;
mod postgres;
mod quiet_partition;
mod quiet_shard;
mod s3;
mod verify;

const PROGRAM: &str = env!("CARGO_BIN_EXE_shardgate");
const PARTITIONS: i32 = 12;
const MODES: [&str; 2] = ["polling", "fan_out"];

const BENCHMARKS: [(&str, fn()); 24] = [
    ("dedupe", dedupe::run),
    ("dedupe-tasks", dedupe::by_tasks),
    ("ended-shards", ended_shards::run),
    ("bad-input", bad_input::run),
    ("http", http::run),
    ("iceberg", iceberg::beside_connect),
    ("iceberg-partitions", iceberg::many_partitions),
    ("iceberg-commits", iceberg::many_commits),
    ("isolation", isolation::run),
    ("kinesis-sink", kinesis_sink::one_key),
    ("commit", latency::small_commits),
    ("latency", latency::put_to_visible),
    ("handover", cluster::handover),
    ("old-log", old_log::run),
    ("pipelines", cluster::many_pipelines),
    ("connections", connections::run),
    ("idle", many_shards::idle),
    ("outage", many_shards::outage),
    ("postgres", postgres::run),
    ("quiet-shard", quiet_shard::run),
    ("quiet-partition", quiet_partition::run),
    ("compressed-topic", compressed_topic::run),
    ("s3", s3::many_paths),
    ("verify", verify::run),
];

/// This build, and the binary that `SHARDGATE_BASELINE` names, each with a label.
fn programs() -> Vec<(&'static str, String)> {
    let baseline = std::env::var("SHARDGATE_BASELINE").ok().map(|path| ("baseline", path));
    [("this build", PROGRAM.to_owned())].into_iter().chain(baseline).collect()
}

fn median<const N: usize>(mut values: [f64; N]) -> f64 {
    values.sort_by(f64::total_cmp);
    values[N / 2]
}

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|a| a != "--bench").collect();
    let names = BENCHMARKS.map(|(name, _)| name);
    assert!(arguments.iter().all(|name| names.contains(&&**name)), "choose from {names:?}");
    for (name, run) in BENCHMARKS {
        if arguments.is_empty() || arguments.iter().any(|wanted| wanted == name) {
            println!("\n== {name}");
            run();
        }
    }
}
