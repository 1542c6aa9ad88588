//! Follows the output, and expects each record once, whole, and in its shard's order.

use std::time::{Duration, Instant};

use rdkafka::Message;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use shardgate_test_rig::{Isolation, Kafka, consumer_from_start, wait_until};

use crate::data::Data;
use crate::workload::PARTITIONS;

const PATIENCE: Duration = Duration::from_secs(30);

pub struct Checker<'a> {
    consumer: BaseConsumer,
    data: &'a Data,
    seen: Vec<bool>,
    count: usize,
    /// The last number of each shard in each partition.
    last: Vec<[Option<usize>; PARTITIONS as usize]>,
}

impl<'a> Checker<'a> {
    pub fn new(kafka: &Kafka, topic: &str, data: &'a Data) -> Self {
        let mut config = kafka.config();
        config.set("fetch.wait.max.ms", "100");
        let consumer =
            consumer_from_start(config, topic, PARTITIONS as usize, Isolation::Committed);
        // A new topic is listed before its partitions take records.
        let answers = |partition| consumer.fetch_watermarks(topic, partition, PATIENCE).is_ok();
        wait_until("each partition has its leader", || (0..PARTITIONS).all(answers));
        Self {
            consumer,
            seen: vec![false; data.workload.records_in(data.entries)],
            last: vec![Default::default(); data.workload.shards],
            count: 0,
            data,
        }
    }

    /// Returns once `count` records have been seen in all. Tells `note` the number of each.
    pub fn wait_for(&mut self, count: usize, mut note: impl FnMut(usize)) {
        while self.count < count {
            let seen = self.count;
            note(self.next(PATIENCE).unwrap_or_else(|| panic!("only {seen} of {count} came")));
        }
    }

    /// Takes the rest, and expects nothing after it.
    pub fn finish(mut self) {
        self.wait_for(self.seen.len(), drop);
        assert_eq!(self.next(Duration::from_millis(500)), None);
    }

    fn next(&mut self, patience: Duration) -> Option<usize> {
        let deadline = Instant::now() + patience;
        let message = loop {
            match self.consumer.poll(deadline.saturating_duration_since(Instant::now()))? {
                Err(KafkaError::PartitionEOF(_)) => {}
                polled => break polled.unwrap(),
            }
        };
        let number: usize = str::from_utf8(message.key().unwrap()).unwrap().parse().unwrap();
        assert!(!std::mem::replace(&mut self.seen[number], true), "{number} came twice");
        let last = &mut self.last[number % self.data.workload.shards][message.partition() as usize];
        assert!(last.replace(number) < Some(number), "{number} came late");
        assert!(message.payload() == Some(self.data.expected(number)), "{number} has changed");
        assert_eq!(message.timestamp().to_millis(), Some(self.data.timestamp(number)));
        self.count += 1;
        Some(number)
    }
}
