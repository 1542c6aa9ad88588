//! One pass over a checkpoint topic, from its beginning, on a thread of its own.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rdkafka::consumer::Consumer as _;
use rdkafka::consumer::base_consumer::PartitionQueue;
use rdkafka::error::{KafkaError, KafkaResult};
use rdkafka::{Message, Offset, TopicPartitionList};
use shardgate_api::{Entry, EntryFilter, Error, Interest, Result};
use tokio::sync::{mpsc, oneshot};
use tracing::{Instrument, Span};

use super::Topic;
use super::consumers::LogConsumer;
use crate::checkpoints::CLAIM_KEY_PREFIX;
use crate::context::Callbacks;
use crate::errors::{Acl, classify, heals_by_itself, no_thread};
use crate::{AnyClient, Consumer};

const RUN_RECORDS: usize = 1000;
const RUN_BYTES: usize = 256 << 10;
const POLL: Duration = Duration::from_millis(250);

/// A commit that is under way holds readers up for a moment. Only a longer wait counts as blocked.
const BLOCKED_AFTER: Duration = Duration::from_millis(500);

/// A reader that is neither blocked nor moving for this long has lost its broker.
const SILENT_AFTER: Duration = Duration::from_secs(15);

/// Consecutive committed records. Handing them over one by one takes longer than reading them.
#[derive(Default)]
pub(super) struct Run {
    /// Each with its offset. Claims, and entries of no interest, are left out.
    pub entries: Vec<(i64, Entry)>,
    /// The offset after the last record, also if that record was left out.
    pub end: i64,
}

#[derive(Clone, Copy, Default)]
enum Status {
    /// It waits for its turn to connect.
    #[default]
    Starting,
    /// It last got further at this time.
    Moving(Instant),
    /// Since this time it is at the topic's visible end, which may be an open transaction.
    AtEnd(Instant),
}

/// What a reader is doing. It can pass over millions of commit markers without finding a record.
#[derive(Default)]
pub(super) struct Activity(Mutex<Status>);

impl Activity {
    pub(super) fn is_advancing(&self) -> bool {
        match *self.status() {
            Status::Starting => true,
            Status::Moving(at) => at.elapsed() < SILENT_AFTER,
            Status::AtEnd(since) => since.elapsed() < BLOCKED_AFTER,
        }
    }

    /// Whether the reader has lost its broker. A new consumer may do better.
    pub(super) fn is_silent(&self) -> bool {
        matches!(*self.status(), Status::Moving(at) if at.elapsed() >= SILENT_AFTER)
    }

    fn status(&self) -> MutexGuard<'_, Status> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The pass ends when this is dropped.
pub(super) struct Reader {
    runs: mpsc::Receiver<Result<Run>>,
    pub activity: Arc<Activity>,
}

impl Reader {
    /// Starts to read a topic of about `length` offsets.
    pub(super) fn start(topic: Topic, length: i64, filter: Option<EntryFilter>) -> Self {
        let ((sender, runs), activity) = (mpsc::channel(2), Arc::<Activity>::default());
        let pass = Pass { topic, filter, runs: sender.clone(), activity: Arc::clone(&activity) };
        let supervise = async move {
            tokio::select! {
                Err(error) = pass.run(length) => drop(sender.send(Err(error)).await),
                () = sender.closed() => {}
            }
        };
        tokio::spawn(supervise.in_current_span());
        Self { runs, activity }
    }

    /// Cancel safe.
    pub(super) async fn next(&mut self) -> Result<Run> {
        let ended = || Err(Error::retry("the checkpoint reader has ended"));
        self.runs.recv().await.unwrap_or_else(ended)
    }
}

struct Pass {
    topic: Topic,
    filter: Option<EntryFilter>,
    runs: mpsc::Sender<Result<Run>>,
    activity: Arc<Activity>,
}

impl Pass {
    /// Starts the thread, and then waits until it ends or its consumer hangs.
    async fn run(self, length: i64) -> Result<()> {
        let Topic { connection, name, group } = &self.topic;
        let LogConsumer { consumer, hang } = connection.log_consumer(name, length, group).await?;
        self.set(Status::Moving(Instant::now()));
        let span = Span::current();
        let (finished, outcome) = oneshot::channel();
        let read = move || drop(finished.send(span.in_scope(|| self.read(&consumer))));
        std::thread::Builder::new().name("kafka-follower".into()).spawn(read).map_err(no_thread)?;
        let crashed = |_| Err(Error::retry("the checkpoint reader's thread has crashed"));
        tokio::select! {
            outcome = outcome => outcome.unwrap_or_else(crashed),
            error = hang.wait() => Err(error.clone()),
        }
    }

    /// Reads through a queue of the topic's own, since other threads may read other topics with `consumer`.
    fn read(&self, consumer: &Arc<Consumer>) -> Result<()> {
        let topic = &*self.topic.name;
        let failed =
            |error| classify(format_args!("read {topic}"), &error, &[Acl::Topic("Read", topic)]);
        let partition = first_partition(consumer, topic, Offset::Beginning).map_err(failed)?;
        let queue = consumer.split_partition_queue(topic, 0).ok_or_else(|| {
            Error::retry(format!("cannot read {topic}: the consumer has no queue for it"))
        })?;
        consumer.incremental_assign(&partition).map_err(failed)?;
        let followed = self.follow(consumer, &queue);
        let _ = consumer.incremental_unassign(&partition);
        // Frees what was fetched ahead.
        while queue.poll(Duration::ZERO).is_some() {}
        followed.map_err(failed)
    }

    fn follow(&self, consumer: &Consumer, queue: &PartitionQueue<Callbacks>) -> KafkaResult<()> {
        let (mut position, mut is_at_end) = (None, false);
        while !self.runs.is_closed() {
            serve_callbacks(consumer)?;
            let (mut run, mut records, mut bytes) = (Run::default(), 0, 0);
            let mut has_reached_end = false;
            while records < RUN_RECORDS && bytes < RUN_BYTES && !has_reached_end {
                match queue.poll(if records == 0 { POLL } else { Duration::ZERO }) {
                    Some(Ok(message)) => {
                        records += 1;
                        bytes += message.payload_len();
                        self.add(&message, &mut run);
                    }
                    Some(Err(KafkaError::PartitionEOF(_))) => has_reached_end = true,
                    Some(Err(error)) if !heals_by_itself(&error) => return Err(error),
                    Some(Err(_)) | None => break,
                }
            }
            if has_reached_end {
                is_at_end = true;
                self.set(Status::AtEnd(Instant::now()));
            } else if records > 0 || !is_at_end && self.has_moved(consumer, &mut position) {
                is_at_end = false;
                self.set(Status::Moving(Instant::now()));
            }
            if records > 0 {
                consumer.context().reports().connection_error = None;
                let _ = self.runs.blocking_send(Ok(run));
            }
        }
        Ok(())
    }

    fn add(&self, message: &impl Message, run: &mut Run) {
        let (key, value) = (message.key().unwrap_or_default(), message.payload());
        let entry = match self.filter.map_or(Interest::Whole, |filter| filter(key, value)) {
            _ if key.starts_with(CLAIM_KEY_PREFIX.as_bytes()) => None,
            Interest::None => None,
            Interest::Presence => Some(Entry::new(Vec::new(), Some(Vec::new()))),
            _ => Some(Entry::new(key.to_vec(), value.map(<[u8]>::to_vec))),
        };
        run.entries.extend(entry.map(|entry| (message.offset(), entry)));
        run.end = message.offset() + 1;
    }

    /// librdkafka yields nothing for commit markers, but its position passes them.
    fn has_moved(&self, consumer: &Consumer, last: &mut Option<Offset>) -> bool {
        let Ok(positions) = consumer.position() else { return false };
        let position = positions.find_partition(&self.topic.name, 0).map(|found| found.offset());
        std::mem::replace(last, position) != position
    }

    fn set(&self, status: Status) {
        *self.activity.status() = status;
    }
}

/// Serves the consumer's own queue, which has its callbacks and the errors that concern no single topic.
fn serve_callbacks(consumer: &Consumer) -> KafkaResult<()> {
    consumer.renew_token();
    // A poll without a timeout would serve only one log line.
    while let Some(event) = consumer.poll(Duration::from_millis(1)) {
        match event {
            Err(error) if !heals_by_itself(&error) => return Err(error),
            _ => {}
        }
    }
    Ok(())
}

/// Partition 0 of `topic` from `offset` on, to be assigned to `consumer`.
pub(crate) fn first_partition(
    consumer: &Consumer,
    topic: &str,
    offset: Offset,
) -> KafkaResult<TopicPartitionList> {
    // Without a leader at hand, librdkafka puts off asking for the first offset by half a second.
    let _ = consumer.fetch_metadata(Some(topic), Duration::from_secs(1));
    let mut partitions = TopicPartitionList::new();
    partitions.add_partition_offset(topic, 0, offset)?;
    Ok(partitions)
}
