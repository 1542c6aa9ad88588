//! The sink and its writer.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use shardgate_api::{
    Claim, Entry, Holder, Record, Rejected, Result, TransactionalSink, Writer, async_trait,
};
use shardgate_kafka::{Admin, CheckpointTopic, Connection, TopicSpec, Transaction};
use tracing::warn;

use crate::size;

pub(crate) struct KafkaSink {
    connection: Connection,
    checkpoints: CheckpointTopic,
    topic: TopicSpec,
    /// The topic's `max.message.bytes`: as configured, until `prepare` has read it.
    limit: AtomicUsize,
}

impl KafkaSink {
    pub(crate) fn new(
        connection: Connection,
        checkpoints: CheckpointTopic,
        topic: TopicSpec,
        limit: usize,
    ) -> Self {
        Self { connection, checkpoints, topic, limit: AtomicUsize::new(limit) }
    }
}

#[async_trait]
impl TransactionalSink for KafkaSink {
    fn default_commit_interval(&self) -> Duration {
        Duration::from_millis(100)
    }

    async fn prepare(&self) -> Result<()> {
        let admin = Admin::new(&self.connection)?;
        match admin.ensure(&self.topic).await? {
            Some(settings) => self.limit.store(settings.max_message_bytes, Ordering::Relaxed),
            None => warn!(
                topic = self.topic.name,
                max_message_bytes = self.limit.load(Ordering::Relaxed),
                "may not read the topic's settings; taking its limit from `sink.max_message_bytes`"
            ),
        }
        self.checkpoints.prepare(&admin).await
    }

    async fn claim(&self, holder: Holder) -> Result<Claim> {
        let limit = self.limit.load(Ordering::Relaxed);
        let topic: Arc<str> = self.topic.name.as_str().into();
        let (transaction, log) = self.checkpoints.claim(holder, Arc::clone(&topic), limit).await?;
        let writer = KafkaWriter { transaction, topic, limit };
        Ok(Claim::new(Box::new(writer), log))
    }

    async fn fence(&self, holder: Holder) -> Result<()> {
        self.checkpoints.fence(holder).await
    }
}

struct KafkaWriter {
    transaction: Transaction,
    topic: Arc<str>,
    limit: usize,
}

impl KafkaWriter {
    fn reject(&self, record: Record) -> Rejected {
        let reason = format!(
            "its {} bytes take {} in Kafka, and the topic {} takes {}. Raise the topic's \
             `max.message.bytes` (and `sink.max_message_bytes`, if the topic's settings may not be read)",
            record.size(),
            size::as_batch(&record),
            self.topic,
            self.limit,
        );
        Rejected::new(record, reason)
    }
}

#[async_trait]
impl Writer for KafkaWriter {
    async fn write(&mut self, mut records: Vec<Record>) -> Result<Vec<Rejected>> {
        // The broker would refuse the record's whole batch, without saying which record it was.
        let too_large = records.extract_if(.., |record| size::as_batch(record) > self.limit);
        let rejected = too_large.map(|record| self.reject(record)).collect();
        self.transaction.send(records).await?;
        Ok(rejected)
    }

    async fn flush(&mut self) -> Result<()> {
        self.transaction.flush().await
    }

    async fn commit(&mut self, checkpoint: Vec<Entry>) -> Result<()> {
        self.transaction.commit(checkpoint).await
    }

    async fn close(self: Box<Self>) {
        self.transaction.abort().await;
    }
}
