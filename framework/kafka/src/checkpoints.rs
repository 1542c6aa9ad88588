//! A pipeline's checkpoint topic, and the transactions that write to it.

use std::sync::Arc;
use std::time::Duration;

use rdkafka::ClientConfig;
use shardgate_api::config::ConfigError;
use shardgate_api::{CheckpointLog, Context, Entry, Error, Holder, Record, Result};
use tracing::warn;

use crate::follower::Follower;
use crate::names::Names;
use crate::producer::ProducerThread;
use crate::{Admin, Connection, TopicSpec};

/// Claims are this store's own records. The runtime never sees them.
pub(crate) const CLAIM_KEY_PREFIX: &str = r#"["claim","#;

/// librdkafka's default, which a topic with the default limit takes.
const BATCH_BYTES: usize = 1_000_000;

/// How much longer than the commit interval a transaction may stay open.
const TIMEOUT_MARGIN: Duration = Duration::from_secs(60);

/// The compacted topic that holds one pipeline's checkpoints, in its partition 0.
pub struct CheckpointTopic {
    connection: Connection,
    names: Names,
    topic: Arc<str>,
    transaction_timeout_ms: usize,
}

impl CheckpointTopic {
    /// The topic of the pipeline in `context`. Connects to nothing.
    pub fn new(connection: Connection, context: &Context) -> Result<Self, ConfigError> {
        const TIMEOUT: &str = "transaction.timeout.ms";
        let interval = context.commit_interval.unwrap_or_default();
        let transaction_timeout_ms = match connection.properties.number(TIMEOUT) {
            Some(timeout) if timeout as u128 <= interval.as_millis() => {
                let error =
                    ConfigError::new("must be longer than `commit.interval`, or nothing commits");
                return Err(error.under(TIMEOUT).under("properties"));
            }
            Some(timeout) => timeout,
            None => (interval + TIMEOUT_MARGIN).as_millis() as usize,
        };
        let names = Names::new(context);
        Ok(Self {
            topic: names.checkpoint_topic().into(),
            connection,
            names,
            transaction_timeout_ms,
        })
    }

    /// The topic's name.
    pub fn name(&self) -> &str {
        &self.topic
    }

    /// Creates the topic if it is missing, and checks that it keeps checkpoints for good.
    pub async fn prepare(&self, admin: &Admin) -> Result<()> {
        // Only closed segments are compacted, so small ones keep the load at a task's start short.
        let config = [
            ("cleanup.policy", "compact"),
            ("segment.bytes", "8388608"),
            ("segment.ms", "3600000"),
            ("min.compaction.lag.ms", "0"),
            ("max.message.bytes", "1048588"),
        ];
        let spec = TopicSpec {
            name: self.topic.to_string(),
            partitions: Some(1),
            replication_factor: None,
            config: config.map(|(name, value)| (name.to_owned(), value.to_owned())).into(),
        };
        match admin.ensure(&spec).await? {
            Some(settings) if settings.cleanup_policy != "compact" => Err(Error::fail(format!(
                "the checkpoint topic {} has cleanup.policy={}, so its checkpoints would expire. \
                 Set cleanup.policy=compact",
                self.topic, settings.cleanup_policy
            ))),
            Some(_) => Ok(()),
            None => {
                warn!(
                    topic = &*self.topic,
                    "may not read the topic's settings; it must have cleanup.policy=compact"
                );
                Ok(())
            }
        }
    }

    /// Takes over from `holder`: fence, commit a claim, read up to it. Safety rests on this order.
    /// The returned producer is for `topic`, which takes batches of `max_batch_bytes`.
    pub async fn claim(
        &self,
        holder: Holder,
        topic: Arc<str>,
        max_batch_bytes: usize,
    ) -> Result<(Transaction, Box<dyn CheckpointLog>)> {
        let batch_bytes = self.connection.properties.number("batch.size").unwrap_or(BATCH_BYTES);
        let mut config = self.producer_config(holder);
        config
            // The topic's limit applies to a batch, and a refused batch is not split.
            .set("batch.size", batch_bytes.min(max_batch_bytes).min(BATCH_BYTES).to_string())
            // The client's own check counts more overhead than the broker's.
            .set(
                "message.max.bytes",
                (max_batch_bytes + 1024).clamp(BATCH_BYTES, 1_000_000_000).to_string(),
            );
        let producer =
            ProducerThread::start(config, vec![Arc::clone(&self.topic), Arc::clone(&topic)])
                .await?;
        let transaction = Transaction { producer, topic, checkpoints: Arc::clone(&self.topic) };

        let key = format!(r#"{CLAIM_KEY_PREFIX}"{holder}"]"#);
        let claim = Entry::new(key.into_bytes(), Some(br#"{"version":1}"#.to_vec()));
        let offset = transaction.commit_at(vec![claim]).await?;
        if offset < 0 {
            // A retried write that the broker recognises can be acknowledged without an offset.
            return Err(Error::retry("the offset of the claim is unknown"));
        }

        let mut config = self.connection.client_config();
        config.set("group.id", self.names.group());
        Ok((transaction, Box::new(Follower::start(config, self.topic.to_string(), offset)?)))
    }

    /// Fences `holder`. Kafka has no call for that but to take its id.
    pub async fn fence(&self, holder: Holder) -> Result<()> {
        ProducerThread::start(self.producer_config(holder), vec![Arc::clone(&self.topic)])
            .await
            .map(drop)
    }

    fn producer_config(&self, holder: Holder) -> ClientConfig {
        let mut config = self.connection.client_config();
        config
            .set("transactional.id", self.names.transactional_id(holder))
            .set("transaction.timeout.ms", self.transaction_timeout_ms.to_string());
        config
    }
}

/// Writes records and their checkpoint in one Kafka transaction after another.
pub struct Transaction {
    producer: ProducerThread,
    topic: Arc<str>,
    checkpoints: Arc<str>,
}

impl Transaction {
    /// Queues `records`, for the claim's topic unless they name their own.
    pub async fn send(&self, records: Vec<Record>) -> Result<()> {
        let topic = Arc::clone(&self.topic);
        self.producer
            .run(move |producer| {
                records
                    .into_iter()
                    .try_for_each(|r| producer.send(r.topic.as_ref().unwrap_or(&topic), &r))
            })
            .await
    }

    /// Waits until every queued record is acknowledged.
    pub async fn flush(&self) -> Result<()> {
        self.producer.run(|producer| producer.flush()).await
    }

    /// Commits what was sent, together with `checkpoint`.
    pub async fn commit(&self, checkpoint: Vec<Entry>) -> Result<()> {
        self.commit_at(checkpoint).await.map(drop)
    }

    /// Aborts the open transaction, if there is one and the brokers answer quickly.
    pub async fn abort(self) {
        let abort = self.producer.run(|producer| {
            producer.abort();
            Ok(())
        });
        let _ = abort.await;
    }

    /// Returns the offset of the checkpoint's last entry.
    async fn commit_at(&self, checkpoint: Vec<Entry>) -> Result<i64> {
        let topic = Arc::clone(&self.checkpoints);
        self.producer
            .run(move |producer| {
                // Whatever ends this transaction early must never find a checkpoint without its data.
                producer.flush()?;
                for Entry { key, value, .. } in checkpoint {
                    let mut record = Record::new(Some(key.into()), value.map(Into::into));
                    record.partition = Some(0);
                    producer.send(&topic, &record)?;
                }
                producer.commit()
            })
            .await
    }
}
