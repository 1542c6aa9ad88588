//! How fast one task of the `http` sink sends to a server that answers in 50 ms.

use std::time::{Duration, Instant};

use rdkafka::producer::BaseRecord;
use serde_json::json;
use shardgate_test_rig::{Kafka, Respond, Rig, Webhook};

use crate::PROGRAM;

const RECORDS: usize = 400_000;
const ANSWER_AFTER: Duration = Duration::from_millis(50);

pub fn run() {
    println!(
        "a backlog of {RECORDS} records of 1 KiB from Kafka; one task; answers after {ANSWER_AFTER:?}\n"
    );
    println!("{:<8}{:<26}{:>12}{:>8}{:>10}", "keys", "sink", "records/s", "cores", "peak MiB");
    let server = Webhook::start();
    server.respond(|_| {
        std::thread::sleep(ANSWER_AFTER);
        Respond::Status(204)
    });
    let value = json!({ "text": "x".repeat(1013) }).to_string();
    for keys in [10_000, 100] {
        let (kafka, mut rig) = (Kafka::shared(), Rig::new(PROGRAM, Kafka::shared(), 1));
        let (topic, names) = (
            rig.read_from_kafka(&kafka, 4),
            Vec::from_iter((0..keys).map(|key| format!("key-{key}"))),
        );
        kafka.send(
            (0..RECORDS)
                .map(|index| BaseRecord::to(&topic).key(&names[index % keys]).payload(&value)),
        );
        for sink in [json!({}), json!({ "id_field": "id" })] {
            let (source, mut rig) =
                (rig.pipeline["source"].clone(), Rig::new(PROGRAM, Kafka::shared(), 1));
            rig.pipeline["source"] = source;
            rig.pipeline["sink"] = json!({ "type": "http", "url": server.url() });
            rig.sink(sink.clone());
            let (worker, started) = (rig.start(), Instant::now());
            worker.wait_for_metric("records_committed_total", RECORDS);
            let seconds = started.elapsed().as_secs_f64();
            let (rate, cores) =
                (RECORDS as f64 / seconds, worker.process.cpu_time().as_secs_f64() / seconds);
            println!(
                "{keys:<8}{:<26}{rate:>12.0}{cores:>8.2}{:>10.0}",
                sink.to_string(),
                worker.process.peak_memory()
            );
            worker.stop();
        }
        kafka.delete_topics(&[&topic]);
    }
}
