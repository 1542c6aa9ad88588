//! The sink and its writer.

use std::sync::Arc;
use std::time::Duration;

use shardgate_api::config::{ConfigError, Template};
use shardgate_api::{
    Claim, Entry, Error, Holder, Record, Rejected, Result, TransactionalSink, Writer, async_trait,
};
use shardgate_kafka::{CheckpointTopic, Transaction, check_topic_name};

use crate::size;
use crate::topics::Topics;

pub(crate) struct KafkaSink {
    pub checkpoints: CheckpointTopic,
    pub template: Template,
    pub topics: Arc<Topics>,
}

impl KafkaSink {
    /// The topic of the split with these labels.
    pub(crate) fn render(&self, labels: &[(&str, impl AsRef<str>)]) -> Result<String, ConfigError> {
        let topic = self.template.render(labels)?;
        check_topic_name(&topic)?;
        if self.checkpoints.is_like(&topic) {
            return Err(ConfigError::new("this is the name of a checkpoint topic; choose another"));
        }
        Ok(topic)
    }

    fn fixed_topic(&self) -> Option<Arc<str>> {
        self.template.as_fixed().map(Arc::from)
    }
}

#[async_trait]
impl TransactionalSink for KafkaSink {
    fn default_commit_interval(&self) -> Duration {
        Duration::from_millis(100)
    }

    async fn prepare(&self) -> Result<()> {
        if let Some(topic) = self.fixed_topic() {
            self.topics.prepare(&topic).await?;
        }
        self.checkpoints.prepare(&self.topics.admin().await?).await
    }

    async fn topic_for(&self, labels: &[(&str, String)]) -> Result<Option<Arc<str>>> {
        if self.template.as_fixed().is_some() {
            return Ok(None);
        }
        let unusable = |error| Error::fail(format!("`sink.topic` yields no usable name: {error}"));
        let topic = self.render(labels).map_err(unusable)?.into();
        self.topics.prepare(&topic).await?;
        Ok(Some(topic))
    }

    fn fencing_scope(&self) -> String {
        self.checkpoints.id_prefix().to_owned()
    }

    async fn claim(&self, holder: Holder) -> Result<Claim> {
        let (fixed, lowest) =
            (self.fixed_topic(), self.topics.lowest_limit().unwrap_or(usize::MAX));
        let limits = lowest..=if fixed.is_some() { lowest } else { usize::MAX };
        let (transaction, log) = self.checkpoints.claim(holder, fixed.as_slice(), limits).await?;
        let writer = KafkaWriter { transaction, fixed, topics: Arc::clone(&self.topics) };
        Ok(Claim::new(Box::new(writer), log))
    }

    async fn fence(&self, holder: Holder) -> Result<()> {
        self.checkpoints.fence(holder).await
    }
}

struct KafkaWriter {
    transaction: Transaction,
    /// The topic of records that name none.
    fixed: Option<Arc<str>>,
    topics: Arc<Topics>,
}

impl KafkaWriter {
    async fn write_to(&self, topic: Arc<str>, mut records: Vec<Record>) -> Result<Vec<Rejected>> {
        let limit = self.topics.prepare(&topic).await?;
        if limit < self.transaction.batch_bytes() {
            return Err(Error::retry(format!(
                "the topic {topic} takes smaller batches than those before it, so the producer is replaced"
            )));
        }
        // The broker would refuse the record's whole batch, without saying which record it was.
        let too_large = records.extract_if(.., |record| size::as_batch(record) > limit);
        let rejected = too_large.map(|record| reject(record, &topic, limit)).collect();
        self.transaction.send(topic, records).await?;
        Ok(rejected)
    }
}

fn reject(record: Record, topic: &str, limit: usize) -> Rejected {
    let reason = format!(
        "its {} bytes take {} in Kafka, and the topic {topic} takes {limit}. Raise the topic's \
         `max.message.bytes` (and `sink.max_message_bytes`, if the topic's settings may not be read)",
        record.size(),
        size::as_batch(&record),
    );
    Rejected::new(record, reason)
}

#[async_trait]
impl Writer for KafkaWriter {
    async fn write(&mut self, mut records: Vec<Record>) -> Result<Vec<Rejected>> {
        let mut rejected = Vec::new();
        while let Some(first) = records.first() {
            let topic = first.topic.clone().or_else(|| self.fixed.clone());
            let topic = topic.ok_or_else(|| Error::fail("a record has no topic"))?;
            let run = match records.iter().position(|record| record.topic != first.topic) {
                Some(length) => records.drain(..length).collect(),
                None => std::mem::take(&mut records),
            };
            rejected.extend(self.write_to(topic, run).await?);
        }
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
