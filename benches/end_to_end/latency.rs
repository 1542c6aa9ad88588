//! How long a commit takes, and how long a record takes from its put until a consumer has it.

use std::thread;
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::{Message, Offset, TopicPartitionList};
use serde_json::json;
use shardgate_test_rig::{Kafka, Rig};

use crate::{MODES, PARTITIONS, PROGRAM};

const SMALL_COMMITS: usize = 100;

/// One record is put each millisecond.
const WARM_UP: u32 = 10_000;
const MEASURED: u32 = 30_000;

pub fn put_to_visible() {
    println!("1,000 records of 1 KiB a second on 4 shards; milliseconds from put to visible");
    println!("{:<10}{:>10}{:>8}{:>8}{:>8}", "", "interval", "median", "99%", "most");
    for (mode, interval) in [(MODES[1], "100ms"), (MODES[1], "500ms"), (MODES[0], "100ms")] {
        let mut rig = Rig::new(PROGRAM, Kafka::shared(), 4);
        rig.kafka.create_topic(&rig.name, PARTITIONS, &[]);
        rig.source(json!({ "mode": mode }));
        rig.pipeline["commit"] = json!({ "interval": interval });
        let worker = rig.start();
        worker.wait_until_ready();

        let start = Instant::now();
        let mut waits = thread::scope(|scope| {
            scope.spawn(|| produce(&rig, start));
            consume(&rig, start)
        });
        waits.sort();
        let at =
            |share: f64| waits[((waits.len() - 1) as f64 * share) as usize].as_secs_f64() * 1000.0;
        println!("{mode:<10}{interval:>10}{:>8.0}{:>8.0}{:>8.0}", at(0.5), at(0.99), at(1.0));
        worker.stop();
        rig.kafka.delete_topics(&[&rig.name]);
    }
}

/// Each value is the time of its put, in microseconds from `start`.
fn produce(rig: &Rig, start: Instant) {
    for index in 0..WARM_UP + MEASURED {
        thread::sleep((Duration::from_millis(1) * index).saturating_sub(start.elapsed()));
        let value = format!("{:1024}", start.elapsed().as_micros());
        rig.kinesis.stream(|stream| stream.put(&index.to_string(), value.into_bytes()));
    }
}

fn consume(rig: &Rig, start: Instant) -> Vec<Duration> {
    let mut config = rig.kafka.config();
    config
        .set("group.id", "bench")
        .set("isolation.level", "read_committed")
        .set("fetch.wait.max.ms", "10");
    let consumer: BaseConsumer = config.set("enable.auto.commit", "false").create().unwrap();
    let mut partitions = TopicPartitionList::new();
    for partition in 0..PARTITIONS {
        partitions.add_partition_offset(&rig.name, partition, Offset::Beginning).unwrap();
    }
    consumer.assign(&partitions).unwrap();

    let number =
        |text: Option<&[u8]>| str::from_utf8(text.unwrap()).unwrap().trim().parse::<u64>().unwrap();
    let wait = |_| {
        let message = consumer.poll(Duration::from_secs(30)).expect("a record is missing").unwrap();
        let wait = start.elapsed() - Duration::from_micros(number(message.payload()));
        (number(message.key()) >= WARM_UP.into()).then_some(wait)
    };
    let waits: Vec<_> = (0..WARM_UP + MEASURED).filter_map(wait).collect();
    assert_eq!(waits.len(), MEASURED as usize);
    waits
}

/// Commits of a few records over several partitions, as the worker's own histogram has them.
pub fn small_commits() {
    let mut rig = Rig::new(PROGRAM, Kafka::shared(), 2);
    rig.pipeline["sink"]["partitions"] = json!(PARTITIONS);
    let worker = rig.start();
    while worker.metric("commit_duration_seconds_count") < SMALL_COMMITS as f64 {
        rig.put(10);
        thread::sleep(Duration::from_millis(100));
    }
    let count = worker.metric("commit_duration_seconds_count");
    println!(
        "{count} small commits: mean {:.1} ms",
        worker.metric("commit_duration_seconds_sum") / count * 1000.0
    );
    for millis in [2.5, 5.0, 10.0, 20.0] {
        let within = worker
            .metric_where("commit_duration_seconds_bucket", &format!("le=\"{}\"", millis / 1000.0));
        println!("  within {millis:>4} ms: {:>3.0}%", within / count * 100.0);
    }
    rig.finish(worker);
}
