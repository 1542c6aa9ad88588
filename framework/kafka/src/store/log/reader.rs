//! Reads a checkpoint topic on a thread of its own. While the topic is idle, the reader has no thread
//! and shares its consumer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::consumer::Consumer as _;
use rdkafka::consumer::base_consumer::PartitionQueue;
use rdkafka::error::{KafkaError, KafkaResult};
use rdkafka::{Message, Offset, TopicPartitionList};
use shardgate_api::{Error, Result, async_trait};
use shardgate_log::{Reader, Run, Selection, Start};
use tokio::sync::{Notify, mpsc, watch};
use tracing::Instrument;

use super::Topic;
use crate::client::TIMEOUT;
use crate::client::callbacks::Callbacks;
use crate::client::consumer_pool::{LogConsumer, Purpose};
use crate::client::errors::{Acl, classify, is_transient};
use crate::client::on_demand::{FIRST_LINGER, on_new_thread, until_needed};
use crate::client::{AnyClient, Consumer};

const THREAD_NAME: &str = "kafka-follower";

const RUN_RECORDS: usize = 1000;
const RUN_BYTES: usize = 256 << 10;
const POLL: Duration = Duration::from_millis(250);

#[derive(Clone, Copy)]
struct Seek {
    /// The sequence number of this seek. Each run carries that number, so stale runs can be
    /// dropped.
    number: u64,
    start: Start,
    selection: Selection,
}

/// The async side of a `CheckpointReader`. Dropping it ends the reader's thread.
pub(super) struct TopicReader {
    seeks: watch::Sender<Seek>,
    runs: mpsc::Receiver<Result<(u64, Run)>>,
    wake: Arc<Notify>,
    /// The reader, until the first read starts it.
    unstarted: Option<CheckpointReader>,
}

impl TopicReader {
    /// A reader of a topic with about `length` offsets.
    pub(super) fn new(topic: Topic, length: i64) -> Self {
        let first = Seek { number: 0, start: Start::Beginning, selection: Selection::Snapshots };
        let (seeks, (sender, runs)) = (watch::Sender::new(first), mpsc::channel(2));
        let wake = Arc::new(Notify::new());
        let reader = CheckpointReader {
            topic,
            length,
            seeks: seeks.subscribe(),
            runs: sender,
            wake: Arc::clone(&wake),
        };
        Self { seeks, runs, wake, unstarted: Some(reader) }
    }
}

#[async_trait]
impl Reader for TopicReader {
    fn seek(&mut self, start: Start, selection: Selection) {
        self.seeks.send_modify(|last| *last = Seek { number: last.number + 1, start, selection });
        self.wake.notify_one();
    }

    async fn next(&mut self) -> Result<Run> {
        if let Some(reader) = self.unstarted.take() {
            let runs = reader.runs.clone();
            let supervise = async move {
                tokio::select! {
                    Err(error) = reader.run() => {
                        let _ = runs.send(Err(error)).await;
                    }
                    () = runs.closed() => {}
                }
            };
            tokio::spawn(supervise.in_current_span());
        }
        loop {
            let ended = || Err(Error::retry("the checkpoint reader has ended"));
            let (number, run) = self.runs.recv().await.unwrap_or_else(ended)?;
            if number == self.seeks.borrow().number {
                return Ok(run);
            }
        }
    }
}

#[derive(Clone)]
struct CheckpointReader {
    topic: Topic,
    length: i64,
    seeks: watch::Receiver<Seek>,
    runs: mpsc::Sender<Result<(u64, Run)>>,
    /// Notified of each seek, and when a record arrives in an empty queue.
    wake: Arc<Notify>,
}

impl CheckpointReader {
    /// Reads until an error occurs or a consumer hangs.
    async fn run(self) -> Result<()> {
        let Topic { connection, name, group, .. } = &self.topic;
        let (mut purpose, mut seek) = (Purpose::load(self.length), *self.seeks.borrow());
        loop {
            let consumers = &connection.pool.log_consumers;
            let consumer = consumers.get(name, purpose, group, connection.client_builder()).await?;
            let hang = Arc::clone(&consumer.hang);
            seek = tokio::select! {
                rest = self.read_with(consumer, purpose, seek) => rest?,
                error = hang.wait() => return Err(error.clone()),
            };
            purpose = Purpose::Idle;
        }
    }

    /// Reads from `seek` on. If `consumer` is not shared, returns once the topic is idle, with the
    /// place at which a shared consumer can take over.
    async fn read_with(&self, consumer: LogConsumer, purpose: Purpose, seek: Seek) -> Result<Seek> {
        let LogConsumer { consumer, .. } = consumer;
        let reader = self.clone();
        // A topic that is handed over to a shared consumer has been idle already.
        let linger = if purpose == Purpose::Idle { POLL } else { FIRST_LINGER };
        let first = move || {
            let consumer = consumer.into_inner();
            Assignment::new(reader, consumer, seek)?.follow(linger)
        };
        let mut idle = on_new_thread(THREAD_NAME, first).await?;
        loop {
            let assignment = idle.as_ref().map_err(Error::clone)?;
            if let Some(rest) = assignment.rest().filter(|_| purpose == Purpose::LongLoad) {
                return Ok(rest);
            }
            let linger = until_needed(&self.wake).await;
            idle = on_new_thread(THREAD_NAME, move || idle.into_inner()?.follow(linger)).await?;
        }
    }

    fn failed(&self, error: &KafkaError) -> Error {
        let topic = &*self.topic.name;
        classify(format_args!("read {topic}"), error, &[Acl::Topic("Read", topic)])
    }

    /// Resolves `start` to an offset that the topic still has. Some brokers advance a topic's start
    /// offset when they compact it.
    fn offset(&self, consumer: &Consumer, start: Start) -> KafkaResult<Offset> {
        // For a `read_committed` consumer, the end is the last stable offset.
        let range = || consumer.fetch_watermarks(&self.topic.name, 0, TIMEOUT);
        match start {
            Start::Beginning => Ok(Offset::Beginning),
            Start::Offset(offset) => range().map(|(first, _)| Offset::Offset(offset.max(first))),
            Start::BeforeEnd(count) => {
                range().map(|(first, end)| Offset::Offset(first.max(end - count)))
            }
        }
    }

    fn send(&self, seek: Seek, run: Run) {
        // If the receiver is gone, the thread is about to end.
        let _ = self.runs.blocking_send(Ok((seek.number, run)));
    }
}

/// The topic while it is assigned to a consumer. Dropping it blocks, as do all methods but `rest`.
struct Assignment {
    reader: CheckpointReader,
    consumer: Arc<Consumer>,
    partition: TopicPartitionList,
    /// The partition's own queue, because other threads may read other topics with `consumer`.
    queue: PartitionQueue<Callbacks>,
    seek: Seek,
    /// The consumer's position when it was last looked up.
    position: Option<Offset>,
    is_at_end: bool,
}

impl Assignment {
    fn new(reader: CheckpointReader, consumer: Arc<Consumer>, seek: Seek) -> Result<Self> {
        let (topic, failed) = (&*reader.topic.name, |error| reader.failed(&error));
        reader.send(seek, Run::default());
        let first = reader.offset(&consumer, seek.start).map_err(failed)?;
        let partition = first_partition(&consumer, topic, first).map_err(failed)?;
        let mut queue = consumer.split_partition_queue(topic, 0).ok_or_else(|| {
            Error::retry(format!("cannot read {topic}: the consumer has no queue for it"))
        })?;
        let wake = Arc::clone(&reader.wake);
        queue.set_nonempty_callback(move || wake.notify_one());
        consumer.incremental_assign(&partition).map_err(failed)?;
        Ok(Self { reader, consumer, partition, queue, seek, position: None, is_at_end: false })
    }

    /// Passes runs on until the reader has been at the end for `linger`.
    fn follow(mut self, linger: Duration) -> Result<Self> {
        let mut last_run = Instant::now();
        while !self.reader.runs.is_closed() {
            if self.step(linger.min(POLL)).map_err(|error| self.reader.failed(&error))? {
                last_run = Instant::now();
            } else if self.is_at_end && last_run.elapsed() >= linger {
                self.update_position();
                return Ok(self);
            }
        }
        Err(Error::retry("the checkpoint reader has ended"))
    }

    /// Waits up to `wait` for a run. Returns whether it has passed one on.
    fn step(&mut self, wait: Duration) -> KafkaResult<bool> {
        serve_callbacks(&self.consumer)?;
        let wanted = *self.reader.seeks.borrow();
        if wanted.number != self.seek.number {
            // librdkafka drops what it has fetched for the old position.
            let offset = self.reader.offset(&self.consumer, wanted.start)?;
            self.consumer.seek(&self.reader.topic.name, 0, offset, TIMEOUT)?;
            (self.seek, self.is_at_end) = (wanted, false);
        }
        let wait = if self.is_at_end { wait } else { POLL };
        let (run, records) = poll_run(&self.queue, self.seek.selection, wait)?;
        if records > 0 {
            self.consumer.context().reports().connection_error = None;
        }
        let has_news = records > 0 || run.is_at_end || !self.is_at_end && self.update_position();
        if has_news {
            self.is_at_end = run.is_at_end;
            self.reader.send(self.seek, run);
        }
        Ok(has_news)
    }

    /// Returns whether the position has advanced. librdkafka yields no message for a commit marker,
    /// but its position moves past the marker.
    fn update_position(&mut self) -> bool {
        let positions = self.consumer.position().ok();
        let found =
            positions.as_ref().and_then(|all| all.find_partition(&self.reader.topic.name, 0));
        let position = found.map(|found| found.offset());
        std::mem::replace(&mut self.position, position) != position
    }

    /// After [`follow`](Self::follow): where another consumer can take over. Returns `None` if the
    /// position is unknown, as it is right after a seek, or if the topic only looks idle because its
    /// broker is unreachable.
    fn rest(&self) -> Option<Seek> {
        if self.consumer.context().reports().connection_error.is_some() {
            return None;
        }
        let Some(Offset::Offset(next)) = self.position else { return None };
        Some(Seek { start: Start::Offset(next), ..self.seek })
    }
}

impl Drop for Assignment {
    fn drop(&mut self) {
        let _ = self.consumer.incremental_unassign(&self.partition);
        // Free the prefetched messages.
        while self.queue.poll(Duration::ZERO).is_some() {}
    }
}

/// Waits up to `wait` for a record, and adds the records that are already queued behind it. Returns the
/// run and the number of records.
fn poll_run(
    queue: &PartitionQueue<Callbacks>,
    selection: Selection,
    wait: Duration,
) -> KafkaResult<(Run, usize)> {
    let (mut run, mut records, mut bytes) = (Run::default(), 0, 0);
    while records < RUN_RECORDS && bytes < RUN_BYTES && !run.is_at_end {
        match queue.poll(if records == 0 { wait } else { Duration::ZERO }) {
            Some(Ok(message)) => {
                records += 1;
                bytes += message.payload_len();
                run.add(
                    message.offset(),
                    message.key().unwrap_or_default(),
                    message.payload(),
                    selection,
                );
            }
            Some(Err(KafkaError::PartitionEOF(_))) => run.is_at_end = true,
            Some(Err(error)) if !is_transient(&error) => return Err(error),
            Some(Err(_)) | None => break,
        }
    }
    Ok((run, records))
}

/// Polls the consumer's main queue, which carries its callbacks and the errors that concern no
/// single topic.
fn serve_callbacks(consumer: &Consumer) -> KafkaResult<()> {
    consumer.renew_token();
    // A poll without a timeout would serve only one log line.
    while let Some(event) = consumer.poll(Duration::from_millis(1)) {
        match event {
            Err(error) if !is_transient(&error) => return Err(error),
            _ => {}
        }
    }
    Ok(())
}

/// Returns an assignment of partition 0 of `topic`, starting at `offset`.
pub(crate) fn first_partition(
    consumer: &Consumer,
    topic: &str,
    offset: Offset,
) -> KafkaResult<TopicPartitionList> {
    // If the leader is not known yet, librdkafka delays the first offset lookup by half a second.
    let _ = consumer.fetch_metadata(Some(topic), Duration::from_secs(1));
    let mut partitions = TopicPartitionList::new();
    partitions.add_partition_offset(topic, 0, offset)?;
    Ok(partitions)
}
