//! What a pipeline with hostile records does to another pipeline, to `/healthz` and to a stop.
//!
//! `SHARDGATE_BASELINE` can name another binary, which is then measured in the same way.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::json;
use shardgate_test_rig::{Isolation, Kafka, Rig, Tail, Worker};

use crate::PROGRAM;

const MASKING: &str = r#".text |= gsub("[\\w.]+@[\\w.]+|\\d"; "*")"#;
const HOSTILE_RECORDS_PER_SHARD: usize = 100;

const WARM_UP: Duration = Duration::from_secs(2);
const PHASE: Duration = Duration::from_secs(15);
const PROBE_INTERVAL: Duration = Duration::from_millis(50);

/// A health check or a stop is given up after this time.
const TIMEOUT: Duration = Duration::from_secs(10);

pub fn run() {
    let baseline = std::env::var("SHARDGATE_BASELINE").ok();
    let programs = [("this build", Some(PROGRAM)), ("baseline", baseline.as_deref())];
    println!("goals: the other pipeline keeps 80% of its rate; /healthz answers within 100 ms\n");
    println!(
        "{:<12}{:<12}{:>10}{:>10}{:>7}{:>18}{:>18}{:>9}",
        "",
        "offered",
        "alone/s",
        "beside/s",
        "kept",
        "healthz alone ms",
        "healthz beside ms",
        "stop ms"
    );
    for (offered, rate) in [("2,000/s", 2e3), ("unlimited", 1e9)] {
        for (name, program) in programs {
            if let Some(program) = program {
                println!("{name:<12}{offered:<12}{}", measure(program, rate));
            }
        }
    }
}

/// Returns the figures of one row.
fn measure(program: &str, rate: f64) -> String {
    let cores = std::thread::available_parallelism().unwrap().get();
    let mut rig = Rig::new(program, Kafka::shared(), cores);
    let letters = rig.keep_dead_letters();
    rig.worker_file["memory_limit"] = json!(format!("{}MiB", (64 * cores).max(256)));
    rig.pipeline["transforms"] = json!([{ "type": "jq", "value": MASKING }]);
    let topic = format!("{}-other", rig.name);
    let other = json!({
        "name": topic,
        "source": { "type": "generate", "splits": cores, "rate": rate / cores as f64 },
        "transforms": [{ "type": "jq", "value": ".seen = true" }],
        "sink": { "type": "kafka", "brokers": rig.kafka.brokers, "topic": topic },
    });
    let file = rig.folder().join("both.yaml");
    std::fs::write(&file, format!("{}\n---\n{other}\n", rig.pipeline)).unwrap();
    rig.paths = Some(vec![file]);
    rig.kafka.create_topic(&topic, 1, &[]);

    let mut worker = rig.start();
    worker.wait_until_ready();
    let tail = rig.kafka.tail(&topic, Isolation::Uncommitted);
    let (alone, slowest_alone) = observe(&worker, &tail);

    let hostile = json!({ "text": "0123456789abcdef".repeat(6400) }).to_string();
    let hostile = Arc::<[u8]>::from(hostile.into_bytes());
    for index in 0..cores * HOSTILE_RECORDS_PER_SHARD {
        rig.kinesis.stream(|stream| stream.put_in(index % cores, "key", Arc::clone(&hostile)));
    }
    let (beside, slowest_beside) = observe(&worker, &tail);

    let asked = Instant::now();
    worker.process.terminate();
    while !worker.process.has_exited() && asked.elapsed() < TIMEOUT {
        sleep(Duration::from_millis(5));
    }
    let stop = asked.elapsed();
    drop(worker);
    rig.kafka.delete_topics(&[&topic, &letters]);
    format!(
        "{alone:>10.0}{beside:>10.0}{:>6.0}%{:>18}{:>18}{:>9}",
        100.0 * beside / alone,
        millis(slowest_alone),
        millis(slowest_beside),
        millis(stop)
    )
}

/// Returns the records a second that reach the topic, and the slowest health check meanwhile.
fn observe(worker: &Worker, tail: &Tail) -> (f64, Duration) {
    sleep(WARM_UP);
    let (first, began) = (tail.end_offsets()[0], Instant::now());
    let mut slowest = Duration::ZERO;
    while began.elapsed() < PHASE {
        slowest = slowest.max(health_check(&worker.address));
        sleep(PROBE_INTERVAL);
    }
    ((tail.end_offsets()[0] - first) as f64 / began.elapsed().as_secs_f64(), slowest)
}

fn health_check(address: &str) -> Duration {
    let (asked, mut answer) = (Instant::now(), String::new());
    let mut socket = TcpStream::connect(address).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    socket.write_all(b"GET /healthz HTTP/1.0\r\nHost: localhost\r\n\r\n").unwrap();
    let is_healthy = socket.read_to_string(&mut answer).is_ok() && answer.contains(" 200 ");
    if is_healthy { asked.elapsed() } else { TIMEOUT }
}

fn millis(time: Duration) -> String {
    if time < TIMEOUT { time.as_millis().to_string() } else { format!(">{}", TIMEOUT.as_millis()) }
}
