//! A pipeline's checkpoint topic, and the transactions that write to it.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicUsize, Ordering};
use std::time::Duration;

use shardgate_api::config::ConfigError;
use shardgate_api::{CheckpointLog, Context, Entry, Error, Holder, Record, Result};
use shardgate_log::{PointerRepeater, Settings, Views, claim_record};

use crate::client::Blueprint;
use crate::log::Topic;
use crate::producer::ProducerThread;
use crate::size::BATCH_BYTES;
use crate::transactions::Transactions;
use crate::{Connection, TopicSpec};

/// Smaller writes wait for one another, or for a flush. Waking the producer's threads costs more than they do.
const GATHERED_BYTES: usize = 512 << 10;

/// How much longer than the commit interval a transaction may stay open.
const TIMEOUT_MARGIN: Duration = Duration::from_secs(60);

/// The compacted topic that holds one pipeline's checkpoints, in its partition 0.
pub(crate) struct CheckpointTopic {
    connection: Connection,
    views: Views,
    /// Each id is this and a holder, whose name has no dot, so no two pipelines share one.
    id_prefix: String,
    pub topic: Arc<str>,
    /// Its `max.message.bytes`, once that is known.
    size_limit: Arc<AtomicUsize>,
    transaction_timeout_ms: usize,
    /// The highest offset that this worker has committed there.
    highest_offset: Arc<AtomicI64>,
}

impl CheckpointTopic {
    /// The topic of the pipeline in `context`. Connects to nothing.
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

    /// What the pipeline's transactional ids start with.
    pub(crate) fn id_prefix(&self) -> &str {
        &self.id_prefix
    }

    /// How the topic is created.
    pub(crate) fn spec(&self, context: &Context) -> TopicSpec {
        TopicSpec::compacted(&self.topic, &context.internal_topics)
    }

    /// Creates the topic if it is missing, and checks that it keeps checkpoints for good.
    pub(crate) async fn prepare(&self, context: &Context) -> Result<()> {
        let spec = self.spec(context);
        let limit = self.connection.ensure_compacted(&spec, context.create_topics).await?;
        self.size_limit.store(limit.unwrap_or(usize::MAX), Ordering::Relaxed);
        Ok(())
    }

    /// Takes over from `holder`: fence, commit a claim, read up to it. Safety rests on this order.
    /// It fails unless the `topics` exist, and sends batches within `limits.start()` and records
    /// within `limits.end()`.
    pub(crate) async fn claim(
        &self,
        holder: Holder,
        topics: &[Arc<str>],
        limits: RangeInclusive<usize>,
    ) -> Result<(Transaction, Box<dyn CheckpointLog>)> {
        let wanted = self.connection.properties.number("batch.size").unwrap_or(BATCH_BYTES);
        // A topic's limit applies to a batch, and a refused batch is not split.
        let lowest_limit = self.size_limit.load(Ordering::Relaxed).min(*limits.start());
        let batch_bytes = wanted.min(lowest_limit).min(BATCH_BYTES);
        // The client's own check counts more overhead than the broker's.
        let record_bytes = *limits.end();
        let message_bytes = record_bytes.saturating_add(1024).clamp(BATCH_BYTES, 1_000_000_000);
        let mut blueprint = self.producer_blueprint(holder).await?;
        blueprint
            .config
            .set("batch.size", batch_bytes.to_string())
            .set("message.max.bytes", message_bytes.to_string());
        let checkpoints = Arc::clone(&self.topic);
        let topics = [&[Arc::clone(&checkpoints)], topics].concat();
        let producer = ProducerThread::start(blueprint, topics).await?;
        let mut transaction = Transaction {
            producer,
            checkpoints,
            limits: batch_bytes..=record_bytes,
            gathered: Vec::new(),
            gathered_bytes: 0,
            pointer: PointerRepeater::default(),
            last_offset: -1,
            highest_offset: Arc::clone(&self.highest_offset),
        };

        let known_end = self.highest_offset.load(Ordering::Relaxed);
        let offset = transaction.commit_at(vec![claim_record(holder)]).await?;
        if offset < 0 {
            // A retried write that the broker recognises can be acknowledged without an offset.
            return Err(Error::retry("the offset of the claim is unknown"));
        }

        if offset <= known_end {
            // The topic was cut short, so what was read of it before is no longer there.
            self.highest_offset.store(offset, Ordering::Relaxed);
            self.views.forget();
        }

        let (log, pointer) = self.views.open(holder, offset).await;
        Ok((Transaction { pointer, ..transaction }, log))
    }

    /// Fences `holder`. Kafka has no call for that but to take its id.
    pub(crate) async fn fence(&self, holder: Holder) -> Result<()> {
        let blueprint = self.producer_blueprint(holder).await?;
        ProducerThread::start(blueprint, vec![Arc::clone(&self.topic)]).await.map(drop)
    }

    async fn producer_blueprint(&self, holder: Holder) -> Result<Blueprint> {
        let mut blueprint = self.connection.blueprint().await?;
        blueprint
            .config
            .set("transactional.id", format!("{}{holder}", self.id_prefix))
            .set("transaction.timeout.ms", self.transaction_timeout_ms.to_string());
        Ok(blueprint)
    }
}

/// Writes records and their checkpoint in one Kafka transaction after another.
pub(crate) struct Transaction {
    producer: ProducerThread,
    checkpoints: Arc<str>,
    limits: RangeInclusive<usize>,
    /// Records that the producer has yet to be given.
    gathered: Vec<Vec<Record>>,
    gathered_bytes: usize,
    pointer: PointerRepeater,
    /// That of its last entry.
    last_offset: i64,
    highest_offset: Arc<AtomicI64>,
}

impl Transaction {
    /// Whether it can write to a topic with this `max.message.bytes`.
    pub(crate) fn suits(&self, limit: usize) -> bool {
        self.limits.contains(&limit)
    }

    /// Queues records, each for the topic that it names.
    pub(crate) async fn send(&mut self, records: Vec<Record>) -> Result<()> {
        let bytes = |record: &Record| record.size() + size_of::<Record>();
        self.gathered_bytes += records.iter().map(bytes).sum::<usize>();
        self.gathered.push(records);
        if self.gathered_bytes < GATHERED_BYTES { Ok(()) } else { self.run(|_| Ok(())).await }
    }

    /// Runs `job` on the producer's thread, after the records that were gathered.
    async fn run<T: Send + 'static>(
        &mut self,
        job: impl FnOnce(&mut Transactions) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let gathered = std::mem::take(&mut self.gathered);
        self.gathered_bytes = 0;
        let job = move |producer: &mut Transactions| {
            gathered.into_iter().try_for_each(|records| producer.send(records))?;
            job(producer)
        };
        self.producer.run(job).await
    }

    /// Waits until every queued record is acknowledged.
    pub(crate) async fn flush(&mut self) -> Result<()> {
        self.run(Transactions::flush).await
    }

    /// Commits what was sent, together with `checkpoint`.
    pub(crate) async fn commit(&mut self, mut checkpoint: Vec<Entry>) -> Result<()> {
        self.pointer.add_to(&mut checkpoint);
        self.commit_at(checkpoint).await.map(drop)
    }

    /// Aborts the open transaction, if there is one and the brokers answer quickly.
    pub(crate) async fn abort(self) {
        let abort = self.producer.run(|producer| {
            producer.abort();
            Ok(())
        });
        let _ = abort.await;
    }

    /// Returns the offset of the checkpoint's last entry.
    async fn commit_at(&mut self, checkpoint: Vec<Entry>) -> Result<i64> {
        let (topic, before) = (Arc::clone(&self.checkpoints), self.last_offset);
        let has_entries = !checkpoint.is_empty();
        let commit = move |producer: &mut Transactions| {
            // Whatever ends this transaction early must never find a checkpoint without its data.
            producer.flush()?;
            let record = |Entry { key, value, .. }| {
                let mut record = Record::new(Some(key.into()), value.map(Into::into));
                (record.topic, record.partition) = (Some(Arc::clone(&topic)), Some(0));
                record
            };
            producer.send(checkpoint.into_iter().map(record).collect())?;
            producer.flush()?;
            // G1: offsets that go back show a topic that has lost commits, or was created again.
            if has_entries && (0..=before).contains(&producer.last_offset()) {
                return Err(Error::retry(format!(
                    "the topic {topic} has lost what this task has committed"
                )));
            }
            producer.commit()
        };
        let offset = self.run(commit).await?;
        if has_entries {
            self.last_offset = before.max(offset);
            self.highest_offset.fetch_max(offset, Ordering::Relaxed);
        }
        Ok(offset)
    }
}
