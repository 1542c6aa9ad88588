//! The `iceberg` sink beside Iceberg's own sink for Kafka Connect, with many partitions, and after many commits.

use std::process::Command;
use std::time::{Duration, Instant};

use rdkafka::producer::BaseRecord;
use serde_json::{Value, json};
use shardgate_test_rig::{
    Connect, IcebergCatalog, Kafka, Process, Rig, fetch_jars, request, wait_until,
};

use crate::{PROGRAM, median};

const CONNECTOR: &str = "org.apache.iceberg.connect.IcebergSinkConnector";
/// The sink needs a class that Kafka 4.4 has moved.
const RUNTIME: &str = "org.apache.kafka:connect-runtime:3.9.1";
const JARS: &str = "org.apache.iceberg:iceberg-kafka-connect:1.12.0 org.apache.iceberg:iceberg-parquet:1.12.0 \
    org.apache.iceberg:iceberg-orc:1.12.0 org.apache.hadoop:hadoop-client-api:3.5.0 org.apache.hadoop:hadoop-client-runtime:3.5.0";
const ROWS: usize = 2_000_000;

fn order(id: usize) -> String {
    let note: String = std::iter::repeat_with(fastrand::lowercase).take(100).collect();
    json!({
        "id": id, "customer_id": fastrand::u32(..100_000), "shop": id % 1000, "status": "paid", "is_gift": id.is_multiple_of(9),
        "total": f64::from(fastrand::u16(1..)) / 4.0 + 0.125, "created_at": "2026-01-31T08:00:00Z", "note": note,
    })
    .to_string()
}

fn produce(rig: &Rig, topic: &str, ids: std::ops::Range<usize>) {
    for chunk in Vec::from_iter(ids).chunks(100_000) {
        let values = Vec::from_iter(chunk.iter().map(|id| order(*id)));
        rig.kafka.send(values.iter().map(|value| BaseRecord::<(), _>::to(topic).payload(value)));
    }
}

fn from_topic(catalog: &IcebergCatalog, table: &str, interval: &str) -> (Rig, String) {
    let mut rig = Rig::new(PROGRAM, Kafka::shared(), 1);
    let topic = rig.read_from_kafka(&Kafka::shared(), 4);
    rig.pipeline["sink"] = catalog.sink(table);
    rig.pipeline["commit"] = json!({ "interval": interval });
    (rig, topic)
}

fn wait_for_rows(catalog: &IcebergCatalog, table: &str, rows: usize) {
    let deadline = Instant::now() + Duration::from_mins(2);
    while catalog.total_records(table) < rows {
        assert!(Instant::now() < deadline, "{table} has {} rows", catalog.total_records(table));
        std::thread::sleep(Duration::from_millis(500));
    }
}

fn start_connect(rig: &Rig, catalog: &IcebergCatalog, topic: &str) -> Connect {
    let folder = rig.folder().join("connect");
    std::fs::create_dir(&folder).unwrap();
    let mut java = Command::new("java");
    java.args([
        "-Xmx1g",
        "-cp",
        &format!("{}:{}:{}", fetch_jars(RUNTIME), fetch_jars(JARS), folder.display()),
    ]);
    let settings = [
        "key.converter=org.apache.kafka.connect.storage.StringConverter",
        "value.converter=org.apache.kafka.connect.json.JsonConverter",
        "value.converter.schemas.enable=false",
    ];
    let connect = Connect::launch(java, &rig.kafka.brokers, &folder, CONNECTOR, &settings);
    let control = format!("{topic}.control");
    rig.kafka.create_topic(&control, 1, &[]);
    let config = json!({
        "connector.class": CONNECTOR, "topics": topic, "iceberg.tables": "connect.orders", "iceberg.tables.auto-create-enabled": true,
        "iceberg.catalog.type": "rest", "iceberg.catalog.uri": catalog.url(), "iceberg.catalog.io-impl": "org.apache.iceberg.hadoop.HadoopFileIO",
        "iceberg.control.topic": control, "iceberg.control.commit.interval-ms": 10_000, "iceberg.control.commit.timeout-ms": 5000,
        "iceberg.kafka.bootstrap.servers": rig.kafka.brokers,
    });
    let reply =
        request(&connect.address, "PUT", "/connectors/orders/config", &[], &config.to_string());
    assert_eq!(reply.code, 201, "{}", reply.text);
    connect
}

/// Both read the same topic. The first half of the rows is a warm-up, for Java's compiler.
pub fn beside_connect() {
    let catalog = IcebergCatalog::start(None);
    let (mut rig, topic) = from_topic(&catalog, "shardgate.orders", "10s");
    let (connect, worker) = (start_connect(&rig, &catalog, &topic), rig.start());
    let sinks: [(&str, &Process); 2] =
        [("shardgate", &worker.process), ("connect", &connect.process)];
    let [warm, done] = [0, ROWS].map(|first| {
        produce(&rig, &topic, first..first + ROWS);
        sinks.map(|(name, process)| {
            wait_for_rows(&catalog, &format!("{name}.orders"), first + ROWS);
            process.cpu_time()
        })
    });
    println!(
        "{ROWS} rows of JSON with 8 fields, after as many for a warm-up; one task; a commit every 10 s\n"
    );
    for (index, (name, process)) in sinks.into_iter().enumerate() {
        let rate = ROWS as f64 / (done[index] - warm[index]).as_secs_f64();
        println!(
            "{name:<12}{rate:>8.0} rows per CPU-second{:>8.0} MiB at the peak",
            process.peak_memory()
        );
    }
    rig.kafka.delete_topics(&[&topic]);
}

pub fn many_partitions() {
    let catalog = IcebergCatalog::start(None);
    let (mut rig, topic) = from_topic(&catalog, "shop.orders", "10s");
    rig.sink(json!({ "partition_by": ["shop"] }));
    produce(&rig, &topic, 0..ROWS);
    let worker = rig.start();
    wait_for_rows(&catalog, "shop.orders", ROWS);
    let bound = worker
        .log()
        .lines()
        .rev()
        .find_map(|line| line.parse::<Value>().ok()?["needed_mib"].as_u64());
    println!(
        "{ROWS} rows in 1000 partitions: {:.0} MiB at the peak, and G7 allows {}",
        worker.process.peak_memory(),
        bound.unwrap()
    );
    rig.kafka.delete_topics(&[&topic]);
}

/// Snapshots expire by their number alone. By default that is so once commits are a minute apart.
pub fn many_commits() {
    let catalog = IcebergCatalog::start_with(None, &["-Xmx600m"]);
    let (mut rig, _) = from_topic(&catalog, "shop.orders", "1ms");
    rig.pipeline["source"] = json!({ "type": "generate", "rate": 500 });
    rig.pipeline["checkpoints"] = json!({ "path": rig.folder() });
    rig.sink(json!({ "expire_snapshots": { "after": "1ms" } }));
    let worker = rig.start();
    let metadata = || catalog.metadata("shop.orders");
    for commit in [100, 1000, 10_000] {
        while metadata()["last-sequence-number"].as_u64() < Some(commit + 50) {
            let before = worker.metric("records_committed_total");
            std::thread::sleep(Duration::from_millis(500));
            wait_until("a commit is made", || worker.metric("records_committed_total") > before);
        }
        // One commit follows another at once, so the time between two snapshots is that of a commit.
        let metadata = metadata();
        let snapshots = metadata["snapshots"].as_array().unwrap();
        let mut times =
            Vec::from_iter(snapshots.iter().map(|each| each["timestamp-ms"].as_f64().unwrap()));
        times.sort_by(f64::total_cmp);
        let millis =
            median(std::array::from_fn::<_, 90, _>(|index| times[index + 1] - times[index]));
        let (kept, bytes) = (snapshots.len(), metadata.to_string().len());
        println!(
            "around commit {commit:>6}: {millis:>4.0} ms, {kept} snapshots, {bytes} bytes of metadata, {:.0} MiB",
            worker.process.memory()
        );
    }
}
