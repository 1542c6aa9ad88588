//! Reads a checkpoint topic on a thread of its own.

use std::sync::Arc;
use std::time::Duration;

use rdkafka::consumer::Consumer as _;
use rdkafka::consumer::base_consumer::PartitionQueue;
use rdkafka::error::{KafkaError, KafkaResult};
use rdkafka::{Message, Offset, TopicPartitionList};
use shardgate_api::{Error, Result, async_trait};
use shardgate_log::{Reader, Run, Selection, Start};
use tokio::sync::{mpsc, oneshot, watch};
use tracing::{Instrument, Span};

use super::Topic;
use crate::client::TIMEOUT;
use crate::client::callbacks::Callbacks;
use crate::client::consumer_pool::LogConsumer;
use crate::client::errors::{Acl, classify, is_transient, thread_spawn_error};
use crate::client::{AnyClient, Consumer};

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
    /// The reader, until the first read starts it.
    unstarted: Option<CheckpointReader>,
}

impl TopicReader {
    /// A reader of a topic with about `length` offsets.
    pub(super) fn new(topic: Topic, length: i64) -> Self {
        let first = Seek { number: 0, start: Start::Beginning, selection: Selection::Snapshots };
        let (seeks, (sender, runs)) = (watch::Sender::new(first), mpsc::channel(2));
        let reader = CheckpointReader { topic, length, seeks: seeks.subscribe(), runs: sender };
        Self { seeks, runs, unstarted: Some(reader) }
    }
}

#[async_trait]
impl Reader for TopicReader {
    fn seek(&mut self, start: Start, selection: Selection) {
        self.seeks.send_modify(|last| *last = Seek { number: last.number + 1, start, selection });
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

struct CheckpointReader {
    topic: Topic,
    length: i64,
    seeks: watch::Receiver<Seek>,
    runs: mpsc::Sender<Result<(u64, Run)>>,
}

impl CheckpointReader {
    /// Starts the thread, and then waits until it ends or its consumer hangs.
    async fn run(self) -> Result<()> {
        let Topic { connection, name, group, .. } = &self.topic;
        let LogConsumer { consumer, hang } = connection
            .pool
            .log_consumers
            .get(name, self.length, group, connection.client_builder())
            .await?;
        let span = Span::current();
        let (finished, outcome) = oneshot::channel();
        let read = move || drop(finished.send(span.in_scope(|| self.read(&consumer))));
        std::thread::Builder::new()
            .name("kafka-follower".into())
            .spawn(read)
            .map_err(thread_spawn_error)?;
        let crashed = |_| Err(Error::retry("the checkpoint reader's thread has crashed"));
        tokio::select! {
            outcome = outcome => outcome.unwrap_or_else(crashed),
            error = hang.wait() => Err(error.clone()),
        }
    }

    /// Reads from the partition's own queue, because other threads may read other topics with
    /// `consumer`.
    fn read(&self, consumer: &Arc<Consumer>) -> Result<()> {
        let (topic, seek) = (&*self.topic.name, *self.seeks.borrow());
        let failed =
            |error| classify(format_args!("read {topic}"), &error, &[Acl::Topic("Read", topic)]);
        self.send(seek, Run::default());
        let first = self.offset(consumer, seek.start).map_err(failed)?;
        let partition = first_partition(consumer, topic, first).map_err(failed)?;
        let queue = consumer.split_partition_queue(topic, 0).ok_or_else(|| {
            Error::retry(format!("cannot read {topic}: the consumer has no queue for it"))
        })?;
        consumer.incremental_assign(&partition).map_err(failed)?;
        let followed = self.follow(consumer, &queue, seek);
        let _ = consumer.incremental_unassign(&partition);
        // Free the prefetched messages.
        while queue.poll(Duration::ZERO).is_some() {}
        followed.map_err(failed)
    }

    fn follow(
        &self,
        consumer: &Consumer,
        queue: &PartitionQueue<Callbacks>,
        mut seek: Seek,
    ) -> KafkaResult<()> {
        let (mut position, mut is_at_end) = (None, false);
        while !self.runs.is_closed() {
            serve_callbacks(consumer)?;
            let wanted = *self.seeks.borrow();
            if wanted.number != seek.number {
                // librdkafka drops what it has fetched for the old position.
                consumer.seek(
                    &self.topic.name,
                    0,
                    self.offset(consumer, wanted.start)?,
                    TIMEOUT,
                )?;
                (seek, is_at_end) = (wanted, false);
            }
            let (run, records) = poll_run(queue, seek.selection)?;
            if records > 0 {
                consumer.context().reports().connection_error = None;
            }
            if records > 0 || run.is_at_end || !is_at_end && self.has_moved(consumer, &mut position)
            {
                is_at_end = run.is_at_end;
                self.send(seek, run);
            }
        }
        Ok(())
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

    /// Whether the position has advanced. librdkafka yields no message for a commit marker, but its
    /// position moves past the marker.
    fn has_moved(&self, consumer: &Consumer, last: &mut Option<Offset>) -> bool {
        let Ok(positions) = consumer.position() else { return false };
        let position = positions.find_partition(&self.topic.name, 0).map(|found| found.offset());
        std::mem::replace(last, position) != position
    }
}

/// Waits briefly for a record, and adds the records that are already queued behind it. Returns the
/// run and the number of records.
fn poll_run(queue: &PartitionQueue<Callbacks>, selection: Selection) -> KafkaResult<(Run, usize)> {
    let (mut run, mut records, mut bytes) = (Run::default(), 0, 0);
    while records < RUN_RECORDS && bytes < RUN_BYTES && !run.is_at_end {
        match queue.poll(if records == 0 { POLL } else { Duration::ZERO }) {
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
