//! The least that moves records from GetRecords into Kafka transactions. It keeps no checkpoint,
//! knows no reshards and has no memory limit.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use aws_sdk_kinesis::Client;
use aws_sdk_kinesis::types::{Record, ShardIteratorType};
use rdkafka::ClientConfig;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use shardgate_kinesis_fake::{STREAM, Shard};
use shardgate_test_rig::kinesis_client;

use crate::workload::{Job, KEY_BYTES, SHARD_RATE};

const TIMEOUT: Duration = Duration::from_secs(30);

/// Runs until it is killed.
pub fn run(job: &Job) {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let (sender, pages) = mpsc::channel();
    let client = kinesis_client(&job.endpoint);
    for shard in 0..job.shards {
        runtime.spawn(read(client.clone(), shard, job.page_records as i32, sender.clone()));
    }

    let producer: BaseProducer = ClientConfig::new()
        .set("bootstrap.servers", &job.brokers)
        .set("transactional.id", &job.topic)
        .set("linger.ms", "20")
        .set("batch.size", "524288")
        .set("queue.buffering.max.messages", "0")
        .set("partitioner", "murmur2_random")
        .set("retry.backoff.ms", "5")
        .create()
        .unwrap();
    producer.init_transactions(TIMEOUT).unwrap();
    while let Ok(first) = pages.recv() {
        producer.begin_transaction().unwrap();
        let due = Instant::now() + Duration::from_millis(job.commit_millis);
        let more = std::iter::from_fn(|| {
            pages.recv_timeout(due.checked_duration_since(Instant::now())?).ok()
        });
        for record in std::iter::once(first).chain(more).flatten() {
            let message = BaseRecord::to(&job.topic)
                .key(record.partition_key.as_deref().unwrap())
                .payload(record.data.as_ref())
                .timestamp(
                    record.approximate_arrival_timestamp.unwrap().as_secs_f64().mul_add(1000.0, 0.5)
                        as i64,
                );
            producer.send(message).unwrap();
        }
        // Left to the commit, this wait would go in steps of 100 ms.
        while producer.flush(Duration::ZERO).is_err() {
            let waiting = producer.in_flight_count();
            producer.poll(Duration::ZERO);
            if producer.in_flight_count() == waiting {
                std::thread::sleep(Duration::from_micros(500));
            }
        }
        producer.commit_transaction(TIMEOUT).unwrap();
    }
}

async fn read(client: Client, shard: usize, limit: i32, pages: mpsc::Sender<Vec<Record>>) {
    let open = client.get_shard_iterator().stream_name(STREAM).shard_id(Shard::id(shard));
    let mut iterator = open
        .shard_iterator_type(ShardIteratorType::TrimHorizon)
        .send()
        .await
        .unwrap()
        .shard_iterator;
    loop {
        let page =
            client.get_records().set_shard_iterator(iterator).limit(limit).send().await.unwrap();
        iterator = page.next_shard_iterator;
        let bytes: usize = page.records.iter().map(|r| r.data.as_ref().len() + KEY_BYTES).sum();
        if bytes > 0 {
            pages.send(page.records).unwrap();
        }
        tokio::time::sleep(Duration::from_secs_f64((bytes as f64 / SHARD_RATE as f64).max(0.2)))
            .await;
    }
}
