//! A pipeline's checkpoint topic, and the transactions that write to it.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicUsize, Ordering};
use std::time::Duration;

use shardgate_api::config::ConfigError;
use shardgate_api::{CheckpointLog, Context, Entry, Error, Holder, Record, Result};
use shardgate_log::{PointerRepeater, Settings, Views, claim_record};

use crate::client::builder::ClientBuilder;
use crate::producer::ProducerThread;
use crate::producer::record_size::BATCH_BYTES;
use crate::producer::transactional::TransactionalProducer;
use crate::store::log::Topic;
use crate::{Connection, TopicSpec};

/// Records are buffered up to this size or until a flush, because waking the producer's threads
/// costs more than a small write.
const BUFFER_BYTES: usize = 512 << 10;

/// Larger batches cost less CPU time. Lingering delays no record, because a commit sends all at once.
const LINGER_MS: &str = "30";
const LINGER_PROPERTIES: [&str; 2] = ["linger.ms", "queue.buffering.max.ms"];

/// How much longer than the commit interval a transaction may stay open.
const TIMEOUT_MARGIN: Duration = Duration::from_secs(60);

/// The compacted topic that holds one pipeline's checkpoints, in its partition 0.
pub(crate) struct CheckpointTopic {
    connection: Connection,
    views: Views,
    /// A transactional id is this prefix plus the holder's name. That name has no dot, so two
    /// pipelines never share an id.
    id_prefix: String,
    pub topic: Arc<str>,
    /// The topic's `max.message.bytes`, once that is known.
    size_limit: Arc<AtomicUsize>,
    transaction_timeout_ms: usize,
    /// The highest offset that this worker has committed to the topic.
    highest_offset: Arc<AtomicI64>,
}

impl CheckpointTopic {
    /// Describes the checkpoint topic of the pipeline in `context`, without connecting.
    pub(crate) fn new(connection: Connection, context: &Context) -> Result<Self, ConfigError> {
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
        let (names, pipeline) = (&context.names, &context.pipeline);
        let (before, after) = &names.checkpoint_topic;
        let topic: Arc<str> = format!("{before}{pipeline}{after}").into();
        let size_limit = Arc::new(AtomicUsize::new(usize::MAX));
        let partition = Topic {
            connection: connection.clone(),
            name: Arc::clone(&topic),
            group: names.group.clone(),
            size_limit: Arc::clone(&size_limit),
        };
        Ok(Self {
            views: Views::new(Arc::new(partition), Settings::default()),
            topic,
            id_prefix: format!("{}{pipeline}.", names.transactional_id_prefix),
            connection,
            size_limit,
            transaction_timeout_ms,
            highest_offset: Arc::new(AtomicI64::new(-1)),
        })
    }

    /// The prefix of the pipeline's transactional ids.
    pub(crate) fn id_prefix(&self) -> &str {
        &self.id_prefix
    }

    /// How the topic is created.
    pub(crate) fn spec(&self, context: &Context) -> TopicSpec {
        TopicSpec::compacted(&self.topic, &context.internal_topics)
    }

    /// Creates the topic if it is missing, and checks that its checkpoints never expire.
    pub(crate) async fn prepare(&self, context: &Context) -> Result<()> {
        let spec = self.spec(context);
        let limit = self.connection.ensure_compacted(&spec, context.create_topics).await?;
        self.size_limit.store(limit.unwrap_or(usize::MAX), Ordering::Relaxed);
        Ok(())
    }

    /// Claims `holder` in three steps: fence the previous producer, commit a claim record, and
    /// return a log that loads up to that record. Exactly-once depends on this order.
    ///
    /// Fails unless all `topics` exist. The producer keeps batches within `limits.start()` bytes,
    /// and records within `limits.end()` bytes.
    pub(crate) async fn claim(
        &self,
        holder: Holder,
        topics: &[Arc<str>],
        limits: RangeInclusive<usize>,
    ) -> Result<(Transaction, Box<dyn CheckpointLog>)> {
        let wanted = self.connection.properties.number("batch.size").unwrap_or(BATCH_BYTES);
        // A topic's limit applies to a whole batch, and librdkafka does not split a refused batch.
        let lowest_limit = self.size_limit.load(Ordering::Relaxed).min(*limits.start());
        let batch_bytes = wanted.min(lowest_limit).min(BATCH_BYTES);
        // librdkafka's size check counts more overhead than the broker's check.
        let record_bytes = *limits.end();
        let message_bytes = record_bytes.saturating_add(1024).clamp(BATCH_BYTES, 1_000_000_000);
        let mut builder = self.producer_builder(holder).await?;
        builder
            .config
            .set("batch.size", batch_bytes.to_string())
            .set("message.max.bytes", message_bytes.to_string());
        if LINGER_PROPERTIES.iter().all(|name| builder.config.get(name).is_none()) {
            builder.config.set(LINGER_PROPERTIES[0], LINGER_MS);
        }
        let checkpoints = Arc::clone(&self.topic);
        let topics = [&[Arc::clone(&checkpoints)], topics].concat();
        let producer = ProducerThread::start(builder, topics).await?;
        let mut transaction = Transaction {
            producer,
            checkpoints,
            limits: batch_bytes..=record_bytes,
            buffered: Vec::new(),
            buffered_bytes: 0,
            pointer: PointerRepeater::default(),
            last_offset: -1,
            highest_offset: Arc::clone(&self.highest_offset),
        };

        let known_end = self.highest_offset.load(Ordering::Relaxed);
        let offset = transaction.commit_at(vec![claim_record(holder)]).await?;
        if offset < 0 {
            // The broker can acknowledge a retry that it recognises as a duplicate without an
            // offset.
            return Err(Error::retry("the offset of the claim is unknown"));
        }

        if offset <= known_end {
            // The topic was truncated, so the entries that were read from it earlier may be gone.
            self.highest_offset.store(offset, Ordering::Relaxed);
            self.views.forget();
        }

        let (log, pointer) = self.views.open(holder, offset).await;
        Ok((Transaction { pointer, ..transaction }, log))
    }

    /// Fences `holder` by initializing a producer with its transactional id. Kafka has no other
    /// way.
    pub(crate) async fn fence(&self, holder: Holder) -> Result<()> {
        let builder = self.producer_builder(holder).await?;
        ProducerThread::start(builder, vec![Arc::clone(&self.topic)]).await.map(drop)
    }

    async fn producer_builder(&self, holder: Holder) -> Result<ClientBuilder> {
        let mut builder = self.connection.client_builder().await?;
        builder
            .config
            .set("transactional.id", format!("{}{holder}", self.id_prefix))
            .set("transaction.timeout.ms", self.transaction_timeout_ms.to_string());
        Ok(builder)
    }
}

/// Writes records and their checkpoints in consecutive Kafka transactions.
pub(crate) struct Transaction {
    producer: ProducerThread,
    checkpoints: Arc<str>,
    limits: RangeInclusive<usize>,
    /// Records that have not been passed to the producer yet.
    buffered: Vec<Vec<Record>>,
    buffered_bytes: usize,
    pointer: PointerRepeater,
    /// The offset of the last checkpoint entry that this producer has committed.
    last_offset: i64,
    highest_offset: Arc<AtomicI64>,
}

impl Transaction {
    /// Whether the producer's size settings suit a topic with this `max.message.bytes`.
    pub(crate) fn supports_limit(&self, limit: usize) -> bool {
        self.limits.contains(&limit)
    }

    /// Queues records. Each record names its topic.
    pub(crate) async fn send(&mut self, records: Vec<Record>) -> Result<()> {
        let bytes = |record: &Record| record.size() + size_of::<Record>();
        self.buffered_bytes += records.iter().map(bytes).sum::<usize>();
        self.buffered.push(records);
        if self.buffered_bytes < BUFFER_BYTES { Ok(()) } else { self.run(|_| Ok(())).await }
    }

    /// Sends the buffered records, and then runs `job` on the producer's thread.
    async fn run<T: Send + 'static>(
        &mut self,
        job: impl FnOnce(&mut TransactionalProducer) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let buffered = std::mem::take(&mut self.buffered);
        self.buffered_bytes = 0;
        let job = move |producer: &mut TransactionalProducer| {
            buffered.into_iter().try_for_each(|records| producer.send(records))?;
            job(producer)
        };
        self.producer.run(job).await
    }

    /// Waits until every queued record is acknowledged.
    pub(crate) async fn flush(&mut self) -> Result<()> {
        self.run(TransactionalProducer::flush).await
    }

    /// Commits the records that were sent, together with `checkpoint`.
    pub(crate) async fn commit(&mut self, mut checkpoint: Vec<Entry>) -> Result<()> {
        self.pointer.add_to(&mut checkpoint);
        self.commit_at(checkpoint).await.map(drop)
    }

    /// Aborts the open transaction, if there is one and the brokers respond quickly.
    pub(crate) async fn abort(self) {
        let abort = self.producer.run(|producer| {
            producer.abort();
            Ok(())
        });
        let _ = abort.await;
    }

    /// Commits with `checkpoint`, and returns the offset of its last entry.
    async fn commit_at(&mut self, checkpoint: Vec<Entry>) -> Result<i64> {
        let (topic, before) = (Arc::clone(&self.checkpoints), self.last_offset);
        let has_entries = !checkpoint.is_empty();
        let commit = move |producer: &mut TransactionalProducer| {
            // Flush the records before the checkpoint is sent. If anything ends this transaction
            // early, it must not contain a checkpoint without its records.
            producer.flush()?;
            let record = |Entry { key, value, .. }| {
                let mut record = Record::new(Some(key.into()), value.map(Into::into));
                (record.topic, record.partition) = (Some(Arc::clone(&topic)), Some(0));
                record
            };
            let offset =
                producer.write_with_offset(checkpoint.into_iter().map(record).collect())?;
            // G1: if offsets go backwards, the topic has lost commits or was recreated.
            if has_entries && (0..=before).contains(&offset) {
                return Err(Error::retry(format!(
                    "the topic {topic} has lost what this task has committed"
                )));
            }
            producer.commit().map(|()| offset)
        };
        let offset = self.run(commit).await?;
        if has_entries {
            self.last_offset = before.max(offset);
            self.highest_offset.fetch_max(offset, Ordering::Relaxed);
        }
        Ok(offset)
    }
}
