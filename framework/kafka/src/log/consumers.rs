//! The consumers that read checkpoint topics. Pipelines that start together share them, because
//! each consumer takes three connections.
//!
//! A consumer reads each topic only once in its life. So a reader never meets records, offsets or
//! leader epochs that an earlier reader of its topic has left in the consumer.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use shardgate_api::{Error, Result};
use tokio::sync::{Mutex, SetOnce};

use crate::client::{Blueprint, Detached};
use crate::{Connection, Consumer, watch_for_hang};

/// A consumer takes further topics for this long. It remembers every topic until it is dropped.
const OPEN_FOR: Duration = Duration::from_secs(60);

/// A longer log gets a consumer of its own, so that its fetches never wait for those of idle topics.
const LONGEST_SHARED_LOG: i64 = 10_000;

/// A topic that joins a shared consumer waits up to this long for the fetch that is under way.
const SHARED_FETCH_WAIT_MS: &str = "100";

/// A consumer on which one reader may assign itself one topic.
pub(super) struct LogConsumer {
    pub consumer: Detached<Arc<Consumer>>,
    /// Set when the consumer hangs.
    pub hang: Arc<SetOnce<Error>>,
}

struct OpenConsumer {
    consumer: Weak<Consumer>,
    hang: Arc<SetOnce<Error>>,
    created: Instant,
    /// Every topic that it has been given.
    topics: BTreeSet<Arc<str>>,
}

#[derive(Default)]
pub(crate) struct LogConsumers(Mutex<Vec<OpenConsumer>>);

impl Connection {
    /// A consumer for a reader of `topic`, which has about `length` offsets. librdkafka wants a
    /// `group` even of a consumer that joins none and commits nothing.
    pub(super) async fn log_consumer(
        &self,
        topic: &Arc<str>,
        length: i64,
        group: &str,
    ) -> Result<LogConsumer> {
        if length > LONGEST_SHARED_LOG {
            return create(self.blueprint().await?, group);
        }
        let open = &self.shared.log_consumers.0;
        if let Some(found) = find(&mut *open.lock().await, topic) {
            return Ok(found);
        }
        let mut blueprint = self.blueprint().await?;
        let mut open = open.lock().await;
        // Another reader may have created one while this reader waited for its turn.
        if let Some(found) = find(&mut open, topic) {
            return Ok(found);
        }
        blueprint.config.set("fetch.wait.max.ms", SHARED_FETCH_WAIT_MS);
        let new = create(blueprint, group)?;
        open.push(OpenConsumer {
            consumer: Arc::downgrade(&new.consumer),
            hang: Arc::clone(&new.hang),
            created: Instant::now(),
            topics: [Arc::clone(topic)].into(),
        });
        Ok(new)
    }
}

fn find(open: &mut Vec<OpenConsumer>, topic: &Arc<str>) -> Option<LogConsumer> {
    open.retain(|each| {
        each.consumer.strong_count() > 0
            && each.created.elapsed() < OPEN_FOR
            && !each.hang.initialized()
    });
    open.iter_mut().filter(|each| !each.topics.contains(topic)).find_map(|each| {
        let consumer = Detached::new(each.consumer.upgrade()?);
        each.topics.insert(Arc::clone(topic));
        Some(LogConsumer { consumer, hang: Arc::clone(&each.hang) })
    })
}

fn create(mut blueprint: Blueprint, group: &str) -> Result<LogConsumer> {
    blueprint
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
    let consumer: Arc<Consumer> = Arc::new(blueprint.create(true)?);
    let hang = Arc::new(SetOnce::new());
    let (watched, alarm) = (Arc::downgrade(&consumer), Arc::clone(&hang));
    tokio::spawn(async move { alarm.set(watch_for_hang(watched).await?).ok() });
    Ok(LogConsumer { consumer: Detached::new(consumer), hang })
}
