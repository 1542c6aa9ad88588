//! Reads the checkpoint topic up to a claim, and then follows it.

use std::sync::Arc;
use std::time::Duration;

use rdkafka::consumer::Consumer as _;
use rdkafka::error::KafkaResult;
use rdkafka::{Message, Offset, TopicPartitionList};
use shardgate_api::{CheckpointLog, Entry, Error, LogEvent, Result, async_trait};
use tokio::sync::mpsc;
use tracing::Span;

use crate::checkpoints::CLAIM_KEY_PREFIX;
use crate::errors::{Acl, classify, heals_by_itself, no_thread};
use crate::{AnyClient, Connection, Consumer, watch_for_hang};

/// Events, each with the offset at which it lies. Handing them over one by one takes longer than reading them.
type Run = Vec<(LogEvent, i64)>;
type Events = mpsc::Receiver<Result<Run>>;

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
    events: Option<Events>,
    run: std::vec::IntoIter<(LogEvent, i64)>,
}

impl Follower {
    /// Connects when it is first read.
    pub(crate) fn new(topic: Topic, target: i64) -> Self {
        Self { topic, target, events: None, run: Vec::new().into_iter() }
    }

    async fn start(topic: Topic, target: i64) -> Result<Events> {
        let mut blueprint = topic.connection.blueprint().await?;
        blueprint
            .config
            .set("group.id", &topic.group)
            .set("isolation.level", "read_committed")
            .set("enable.auto.commit", "false")
            .set("auto.offset.reset", "error")
            .set("queued.max.messages.kbytes", "512")
            .set("queued.min.messages", "1000")
            .set("fetch.queue.backoff.ms", "2")
            .set("fetch.error.backoff.ms", "50");
        let (sender, events) = mpsc::channel(2);
        let consumer: Arc<Consumer> = Arc::new(blueprint.create(true)?);
        let (watched, alarm) = (Arc::downgrade(&consumer), sender.downgrade());
        let span = Span::current();
        let follow = move || {
            if let Err(error) = span.in_scope(|| follow(&consumer, &topic.name, target, &sender)) {
                let _ = sender.blocking_send(Err(error));
            }
        };
        std::thread::Builder::new()
            .name("kafka-follower".into())
            .spawn(follow)
            .map_err(no_thread)?;
        tokio::spawn(async move {
            let error = watch_for_hang(watched).await?;
            alarm.upgrade()?.send(Err(error)).await.ok()
        });
        Ok(events)
    }
}

#[async_trait]
impl CheckpointLog for Follower {
    async fn next(&mut self) -> Result<LogEvent> {
        let events = match &mut self.events {
            Some(events) => events,
            none => none.insert(Box::pin(Self::start(self.topic.clone(), self.target)).await?),
        };
        let ended = || Err(Error::retry("the checkpoint reader's thread has ended"));
        let (event, offset) = loop {
            match self.run.next() {
                Some(next) => break next,
                None => self.run = events.recv().await.unwrap_or_else(ended)?.into_iter(),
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

fn follow(
    consumer: &Consumer,
    topic: &str,
    target: i64,
    events: &mpsc::Sender<Result<Run>>,
) -> Result<()> {
    let failed =
        |error| classify(format_args!("read {topic}"), &error, &[Acl::Topic("Read", topic)]);

    read_from(consumer, topic, Offset::Beginning).map_err(failed)?;

    let (mut is_loaded, mut run, mut bytes) = (false, Run::new(), 0);
    while !events.is_closed() {
        consumer.renew_token();
        let polled = consumer.poll(Duration::from_millis(if run.is_empty() { 250 } else { 0 }));
        if !run.is_empty() && (polled.is_none() || run.len() >= RUN_EVENTS || bytes >= RUN_BYTES) {
            let _ = events.blocking_send(Ok(std::mem::take(&mut run)));
            bytes = 0;
        }
        let message = match polled {
            Some(Ok(message)) => message,
            Some(Err(error)) if !heals_by_itself(&error) => return Err(failed(error)),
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

pub(crate) fn read_from(consumer: &Consumer, topic: &str, offset: Offset) -> KafkaResult<()> {
    // Without a leader at hand, librdkafka puts off asking for the first offset by half a second.
    let _ = consumer.fetch_metadata(Some(topic), Duration::from_secs(1));
    let mut partitions = TopicPartitionList::new();
    partitions.add_partition_offset(topic, 0, offset)?;
    consumer.assign(&partitions)
}
