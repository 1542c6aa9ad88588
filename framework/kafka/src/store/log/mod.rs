//! Implements `shardgate_log::Partition` for a compacted Kafka topic.

mod reader;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use shardgate_api::{Result, async_trait};
use shardgate_log::{Partition, Reader, Write};
use tokio::time::timeout;

use self::reader::TopicReader;
pub(crate) use self::reader::first_partition;
use crate::Connection;
use crate::producer::appender::Appender;
use crate::producer::record_size::DEFAULT_MAX_MESSAGE_BYTES;

/// The topic id is needed only to share a view, which is not worth a longer wait.
const ID_TIMEOUT: Duration = Duration::from_secs(2);

/// A compacted topic, and how to reach it.
#[derive(Clone)]
pub(crate) struct Topic {
    pub connection: Connection,
    pub name: Arc<str>,
    /// librdkafka requires a group even for a consumer that joins none and commits nothing.
    pub group: String,
    /// The topic's `max.message.bytes`, once that is known.
    pub size_limit: Arc<AtomicUsize>,
}

#[async_trait]
impl Partition for Topic {
    fn name(&self) -> &str {
        &self.name
    }

    fn reader(&self, length: i64) -> Box<dyn Reader> {
        Box::new(TopicReader::new(self.clone(), length))
    }

    async fn appender(&self) -> Result<Box<dyn shardgate_log::Appender>> {
        let size_limit = self.size_limit.load(Ordering::Relaxed).min(DEFAULT_MAX_MESSAGE_BYTES);
        let appender = Appender::start(&self.connection, &self.name, Some(size_limit)).await?;
        Ok(Box::new(SnapshotAppender { appender, size_limit }))
    }

    async fn id(&self) -> Option<String> {
        timeout(ID_TIMEOUT, self.connection.topic_info(&self.name, "Read")).await.ok()?.ok()?.id
    }

    async fn tombstone_retention(&self) -> Result<Option<Duration>> {
        let settings = self.connection.topic_settings(&self.name).await?;
        Ok(settings.and_then(|settings| settings.tombstone_retention))
    }
}

struct SnapshotAppender {
    appender: Appender,
    size_limit: usize,
}

#[async_trait]
impl shardgate_log::Appender for SnapshotAppender {
    async fn append(&mut self, writes: Vec<Write>) -> Result<i64> {
        self.appender.append(writes).await
    }

    fn max_value_bytes(&self) -> usize {
        self.size_limit
    }
}
