//! The topic that a Kafka source reads. A transaction holds each round back until all of it is written.

use std::ops::Range;
use std::time::Duration;

use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use shardgate_test_rig::Kafka;

use crate::data::{Data, key};

const TIMEOUT: Duration = Duration::from_secs(60);

pub struct InputTopic<'a> {
    producer: BaseProducer,
    topic: String,
    data: &'a Data,
}

impl<'a> InputTopic<'a> {
    pub fn create(kafka: &Kafka, topic: &str, data: &'a Data) -> Self {
        kafka.create_topic(topic, data.workload.shards as i32, &[]);
        let mut config = kafka.config();
        config.set("transactional.id", topic).set("linger.ms", "50");
        let producer: BaseProducer = config.create().unwrap();
        producer.init_transactions(TIMEOUT).unwrap();
        Self { producer, topic: topic.to_owned(), data }
    }

    pub fn write(&self, numbers: Range<usize>) {
        self.producer.begin_transaction().unwrap();
        for number in numbers {
            let key = key(number);
            let record = BaseRecord::to(&self.topic).key(&key).payload(self.data.value(number));
            let record = record.partition((number % self.data.workload.shards) as i32);
            self.producer.send(record.timestamp(self.data.timestamp(number))).unwrap();
            while self.producer.in_flight_count() > 50_000 {
                self.producer.poll(Duration::from_millis(5));
            }
        }
        self.producer.flush(TIMEOUT).unwrap();
    }

    pub fn commit(&self) {
        self.producer.commit_transaction(TIMEOUT).unwrap();
    }
}
