//! A pool of consumers for checkpoint topics. Pipelines that start together share a consumer,
//! because each consumer opens three connections.
//!
//! A consumer reads each topic only once in its lifetime. So a reader never sees records, offsets
//! or leader epochs that an earlier reader of the same topic left in the consumer.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use shardgate_api::{Error, Result};
use tokio::sync::{Mutex, SetOnce};

use crate::client::builder::ClientBuilder;
use crate::client::watchdog::watch_for_hang;
use crate::client::{Consumer, Detached};

/// A longer log is loaded by a consumer of its own, so that its fetches never wait behind fetches of
/// idle topics.
const MAX_SHARED_LOG_OFFSETS: i64 = 10_000;

/// What a reader needs a consumer for. Only readers with the same purpose share a consumer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    LongLoad,
    ShortLoad,
    Idle,
}

impl Purpose {
    /// The purpose of a new reader of a topic with about `length` offsets.
    pub(crate) fn load(length: i64) -> Self {
        if length > MAX_SHARED_LOG_OFFSETS { Self::LongLoad } else { Self::ShortLoad }
    }

    /// A consumer accepts more topics for this long. It remembers every topic until it is dropped.
    fn open_for(self) -> Duration {
        Duration::from_mins(if self == Self::Idle { 60 } else { 1 })
    }
}

/// A short log that is added to a consumer waits up to this long for the fetch in progress.
const SHORT_LOG_FETCH_WAIT_MS: &str = "100";

/// A consumer to which one reader may assign one topic.
pub(crate) struct LogConsumer {
    pub consumer: Detached<Arc<Consumer>>,
    /// Set when the consumer hangs.
    pub hang: Arc<SetOnce<Error>>,
}

struct OpenConsumer {
    consumer: Weak<Consumer>,
    hang: Arc<SetOnce<Error>>,
    purpose: Purpose,
    created: Instant,
    /// Every topic that the consumer has been used for.
    topics: BTreeSet<Arc<str>>,
}

#[derive(Default)]
pub(crate) struct ConsumerPool(Mutex<Vec<OpenConsumer>>);

impl ConsumerPool {
    /// Returns a consumer for a reader of `topic`. `new_builder`
    /// is awaited only if no open consumer can be shared. librdkafka requires a `group` even for a
    /// consumer that joins none and commits nothing.
    pub(crate) async fn get(
        &self,
        topic: &Arc<str>,
        purpose: Purpose,
        group: &str,
        new_builder: impl Future<Output = Result<ClientBuilder>>,
    ) -> Result<LogConsumer> {
        if purpose == Purpose::LongLoad {
            return create(new_builder.await?, group);
        }
        let open = &self.0;
        if let Some(found) = find(&mut *open.lock().await, topic, purpose) {
            return Ok(found);
        }
        let mut builder = new_builder.await?;
        let mut open = open.lock().await;
        // Another reader may have created a consumer while this reader waited for the rate limit.
        if let Some(found) = find(&mut open, topic, purpose) {
            return Ok(found);
        }
        if purpose == Purpose::ShortLoad {
            builder.config.set("fetch.wait.max.ms", SHORT_LOG_FETCH_WAIT_MS);
        }
        let new = create(builder, group)?;
        open.push(OpenConsumer {
            consumer: Arc::downgrade(&new.consumer),
            hang: Arc::clone(&new.hang),
            purpose,
            created: Instant::now(),
            topics: [Arc::clone(topic)].into(),
        });
        Ok(new)
    }
}

fn find(open: &mut Vec<OpenConsumer>, topic: &Arc<str>, purpose: Purpose) -> Option<LogConsumer> {
    open.retain(|each| {
        each.consumer.strong_count() > 0
            && each.created.elapsed() < each.purpose.open_for()
            && !each.hang.initialized()
    });
    open.iter_mut().filter(|each| each.purpose == purpose && !each.topics.contains(topic)).find_map(
        |each| {
            let consumer = Detached::new(each.consumer.upgrade()?);
            each.topics.insert(Arc::clone(topic));
            Some(LogConsumer { consumer, hang: Arc::clone(&each.hang) })
        },
    )
}

fn create(mut builder: ClientBuilder, group: &str) -> Result<LogConsumer> {
    builder
        .config
        .set("group.id", group)
        .set("isolation.level", "read_committed")
        .set("enable.auto.commit", "false")
        .set("auto.offset.reset", "error")
        .set("enable.partition.eof", "true")
        .set("queued.max.messages.kbytes", "512")
        .set("queued.min.messages", "1000")
        .set("fetch.queue.backoff.ms", "2")
        .set("fetch.error.backoff.ms", "50");
    let consumer: Arc<Consumer> = Arc::new(builder.create(true)?);
    let hang = Arc::new(SetOnce::new());
    let (watched, alarm) = (Arc::downgrade(&consumer), Arc::clone(&hang));
    tokio::spawn(async move { alarm.set(watch_for_hang(watched).await?).ok() });
    Ok(LogConsumer { consumer: Detached::new(consumer), hang })
}
