//! Reads a topic with an ordinary Kafka consumer.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use rdkafka::consumer::Consumer as _;
use rdkafka::error::KafkaError;
use rdkafka::{Message as _, Offset, TopicPartitionList};
use shardgate_kafka::{Consumer, ConsumerExt, is_transient};

use crate::cluster::Cluster;
use crate::{PATIENCE, signals};

pub(crate) struct Message {
    pub key: String,
    pub value: String,
}

pub(crate) struct Topic {
    consumer: Consumer,
    partitions: usize,
    messages: Vec<Message>,
}

impl Topic {
    /// Reads from the beginning, once the topic exists.
    pub(crate) fn open(cluster: &Cluster, name: &str, isolation: &str) -> Result<Self> {
        let settings = [
            ("group.id", &*cluster.name),
            ("isolation.level", isolation),
            ("enable.partition.eof", "true"),
            ("fetch.wait.max.ms", "20"),
        ];
        let consumer = cluster.runtime.block_on(cluster.connection.consumer(&[], &settings))?;
        let deadline = Instant::now() + PATIENCE;
        let partitions = loop {
            let metadata = consumer.fetch_metadata(Some(name), PATIENCE)?;
            match metadata.topics().first().map_or(0, |topic| topic.partitions().len()) {
                0 if Instant::now() > deadline => {
                    bail!("the worker did not create the topic {name}")
                }
                0 => signals::pause(Duration::from_millis(50))?,
                partitions => break partitions,
            }
        };
        let mut assignment = TopicPartitionList::new();
        for partition in 0..partitions {
            assignment.add_partition_offset(name, partition as i32, Offset::Beginning)?;
        }
        consumer.assign(&assignment)?;
        Ok(Self { consumer, partitions, messages: Vec::new() })
    }

    pub(crate) fn len(&self) -> usize {
        self.messages.len()
    }

    /// Consumes the messages that have arrived, and returns all messages so far.
    pub(crate) fn poll(&mut self) -> Result<&[Message]> {
        while self.take(Duration::ZERO)?.is_some() {}
        Ok(&self.messages)
    }

    /// Reads all committed messages of a topic. No producer may be writing to the topic.
    pub(crate) fn read_whole(cluster: &Cluster, name: &str) -> Result<Vec<Message>> {
        let mut topic = Self::open(cluster, name, "read_committed")?;
        let (mut ends, deadline) = (0, Instant::now() + PATIENCE);
        while ends < topic.partitions {
            ensure!(Instant::now() < deadline, "cannot read {name} to its end");
            ends += usize::from(topic.take(Duration::from_millis(100))? == Some(true));
        }
        Ok(topic.messages)
    }

    /// Consumes one event, and returns whether it was the end of a partition.
    fn take(&mut self, timeout: Duration) -> Result<Option<bool>> {
        let text =
            |bytes: Option<&[u8]>| String::from_utf8_lossy(bytes.unwrap_or_default()).into_owned();
        self.consumer.renew_token();
        match self.consumer.poll(timeout) {
            None => Ok(None),
            Some(Err(KafkaError::PartitionEOF(_))) => Ok(Some(true)),
            Some(Err(error)) if is_transient(&error) => Ok(Some(false)),
            Some(message) => {
                let message = message?;
                self.messages
                    .push(Message { key: text(message.key()), value: text(message.payload()) });
                Ok(Some(false))
            }
        }
    }
}
