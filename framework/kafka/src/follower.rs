//! Reads the checkpoint topic up to a claim, and then follows it.

use std::sync::Arc;
use std::time::Duration;

use rdkafka::consumer::Consumer as _;
use rdkafka::consumer::base_consumer::PartitionQueue;
use rdkafka::error::KafkaResult;
use rdkafka::{Message, Offset, TopicPartitionList};
use shardgate_api::{CheckpointLog, Entry, Error, LogEvent, Result, async_trait};
use tokio::sync::{SetOnce, mpsc};
use tracing::Span;

use crate::checkpoints::CLAIM_KEY_PREFIX;
use crate::context::Callbacks;
use crate::errors::{Acl, classify, heals_by_itself, no_thread};
use crate::log_consumers::{Admission, LogConsumer};
use crate::{AnyClient, Connection, Consumer};

/// Events, each with the offset at which it lies. Handing them over one by one takes longer than reading them.
type Run = Vec<(LogEvent, i64)>;

/// What the reading thread sends, and the alarm for a consumer that hangs.
struct Events {
    runs: mpsc::Receiver<Result<Run>>,
    hang: Arc<SetOnce<Error>>,
}

const RUN_EVENTS: usize = 1000;
const RUN_BYTES: usize = 256 << 10;

#[derive(Clone)]
pub(crate) struct Topic {
    pub connection: Connection,
    pub name: Arc<str>,
    /// librdkafka wants a group even of a consumer that joins none and commits nothing.
    pub group: String,
}

pub(crate) struct Follower {
    topic: Topic,
    /// The offset of a committed record. Loading ends there and nowhere earlier: the partition's
    /// apparent end may be another task's open transaction, with commits behind it.
    target: i64,
    /// The consumer to read with, if it was chosen before the first read.
    consumer: Option<LogConsumer>,
    events: Option<Events>,
    run: std::vec::IntoIter<(LogEvent, i64)>,
}

impl Follower {
    /// Waits until it may connect, so that this wait is not taken for a silent log.
    pub(crate) async fn connect(topic: Topic, target: i64) -> Result<Self> {
        let consumer = topic.consumer(target, Admission::InTurn).await?;
        Ok(Self { consumer: Some(consumer), ..Self::new(topic, target) })
    }

    /// Connects when it is first read.
    fn new(topic: Topic, target: i64) -> Self {
        Self { topic, target, consumer: None, events: None, run: Vec::new().into_iter() }
    }

    async fn start(&mut self) -> Result<Events> {
        let LogConsumer { consumer, hang } = match self.consumer.take() {
            Some(consumer) => consumer,
            None => self.topic.consumer(self.target, Admission::AtOnce).await?,
        };
        let (sender, runs) = mpsc::channel(2);
        let (topic, target, span) = (Arc::clone(&self.topic.name), self.target, Span::current());
        let read = move || {
            if let Err(error) = span.in_scope(|| read(&consumer, &topic, target, &sender)) {
                let _ = sender.blocking_send(Err(error));
            }
        };
        std::thread::Builder::new().name("kafka-follower".into()).spawn(read).map_err(no_thread)?;
        Ok(Events { runs, hang })
    }
}

impl Topic {
    async fn consumer(&self, length: i64, admission: Admission) -> Result<LogConsumer> {
        self.connection.log_consumer(&self.name, length, &self.group, admission).await
    }
}

impl Events {
    async fn next_run(&mut self) -> Result<Run> {
        let ended = || Err(Error::retry("the checkpoint reader's thread has ended"));
        tokio::select! {
            run = self.runs.recv() => run.unwrap_or_else(ended),
            error = self.hang.wait() => Err(error.clone()),
        }
    }
}

#[async_trait]
impl CheckpointLog for Follower {
    async fn next(&mut self) -> Result<LogEvent> {
        let (event, offset) = loop {
            match (self.run.next(), &mut self.events) {
                (Some(next), _) => break next,
                (None, Some(events)) => self.run = events.next_run().await?.into_iter(),
                (None, None) => self.events = Some(Box::pin(self.start()).await?),
            }
        };
        // Compaction removes a tombstone without leaving anything after it.
        if !matches!(&event, LogEvent::Entry(entry) if entry.value.is_none()) {
            self.target = self.target.max(offset);
        }
        Ok(event)
    }

    fn replay(&self) -> Box<dyn CheckpointLog> {
        Box::new(Self::new(self.topic.clone(), self.target))
    }
}

/// Reads `topic` through a queue of its own, since other threads may read other topics with `consumer`.
fn read(
    consumer: &Arc<Consumer>,
    topic: &str,
    target: i64,
    events: &mpsc::Sender<Result<Run>>,
) -> Result<()> {
    let failed =
        |error| classify(format_args!("read {topic}"), &error, &[Acl::Topic("Read", topic)]);
    let partition = first_partition(consumer, topic, Offset::Beginning).map_err(failed)?;
    let queue = consumer.split_partition_queue(topic, 0).ok_or_else(|| {
        Error::retry(format!("cannot read {topic}: the consumer has no queue for it"))
    })?;
    consumer.incremental_assign(&partition).map_err(failed)?;
    let followed = follow(consumer, &queue, target, events);
    let _ = consumer.incremental_unassign(&partition);
    // Frees what was fetched ahead.
    while queue.poll(Duration::ZERO).is_some() {}
    followed.map_err(failed)
}

fn follow(
    consumer: &Consumer,
    queue: &PartitionQueue<Callbacks>,
    target: i64,
    events: &mpsc::Sender<Result<Run>>,
) -> KafkaResult<()> {
    let (mut is_loaded, mut run, mut bytes) = (false, Run::new(), 0);
    while !events.is_closed() {
        if run.is_empty() {
            consumer.renew_token();
            // The consumer's own queue has the callbacks and the errors that concern no single topic.
            // A poll without a timeout would serve only one log line.
            while let Some(event) = consumer.poll(Duration::from_millis(1)) {
                event
                    .map(drop)
                    .or_else(|error| heals_by_itself(&error).then_some(()).ok_or(error))?;
            }
        }
        let polled = queue.poll(Duration::from_millis(if run.is_empty() { 250 } else { 0 }));
        if !run.is_empty() && (polled.is_none() || run.len() >= RUN_EVENTS || bytes >= RUN_BYTES) {
            let _ = events.blocking_send(Ok(std::mem::take(&mut run)));
            bytes = 0;
        }
        let message = match polled {
            Some(Ok(message)) => message,
            Some(Err(error)) if !heals_by_itself(&error) => return Err(error),
            _ => continue,
        };
        consumer.context().reports().connection_error = None;
        let (key, offset) = (message.key().unwrap_or_default(), message.offset());
        let mut entry = (!key.starts_with(CLAIM_KEY_PREFIX.as_bytes()))
            .then(|| Entry::new(key.to_vec(), message.payload().map(<[u8]>::to_vec)))
            .map(LogEvent::Entry);
        // If compaction has removed the target, a newer record with its key lies further on.
        let loaded = (!is_loaded && offset >= target).then_some(LogEvent::Loaded);
        is_loaded |= loaded.is_some();
        let in_order = entry.take_if(|_| offset <= target).into_iter().chain(loaded).chain(entry);
        run.extend(in_order.map(|event| (event, offset)));
        bytes += message.payload_len();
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
