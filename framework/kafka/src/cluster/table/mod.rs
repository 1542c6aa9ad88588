//! A key-value table in a compacted topic. Every worker writes to it and keeps all of it in memory.
//! The last write wins.

mod reader;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use shardgate_api::{Bytes, Entry, Error, Result, with_deadline};
use shardgate_log::{Settings, Snapshotter, Write};
use tokio::sync::watch;

use crate::producer::appender::{Appender, DEADLINE, no_response};
use crate::store::log::Topic;
use crate::{Connection, TopicSpec};

/// The key of a record that is written only to learn the topic's end offset.
const SYNC_KEY: &str = r#"["sync"]"#;

/// The part of a [`Table`] that this worker has read.
#[derive(Default)]
pub struct Contents {
    /// The newest value of each key.
    pub cells: BTreeMap<String, Cell>,
    /// The offset that is read next.
    pub end: i64,
    error: Option<Error>,
}

/// A value of a [`Table`].
pub struct Cell {
    /// The value.
    pub value: Bytes,
    /// The value's offset in the topic, or 0 if the value came from a snapshot.
    pub offset: i64,
    /// When this worker read the value.
    pub seen: Instant,
}

/// A key-value table that the workers share. Dropping it ends its threads.
pub struct Table {
    topic: String,
    backing: Backing,
    contents: watch::Receiver<Contents>,
    snapshots: Option<Arc<Snapshotter>>,
}

/// How a [`Table`] is loaded.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Loading {
    /// From the topic's beginning, so that every value has its offset.
    Whole,
    /// From the newest snapshot, for a topic that is written all the time.
    FromSnapshot,
}

enum Backing {
    Topic(Appender),
    Memory(watch::Sender<Contents>),
}

fn sync_record() -> Write {
    (SYNC_KEY.into(), Some(br#"{"version":1}"#.to_vec()))
}

impl Contents {
    fn set_entry(&mut self, Entry { key, value, .. }: Entry, offset: i64) {
        self.set(String::from_utf8_lossy(&key).into_owned(), value.map(Bytes::from), offset);
    }

    fn set(&mut self, key: String, value: Option<Bytes>, offset: i64) {
        match value {
            Some(value) => self.cells.insert(key, Cell { value, offset, seen: Instant::now() }),
            None => self.cells.remove(&key),
        };
        (self.end, self.error) = (offset + 1, None);
    }
}

impl Table {
    /// Creates a table without a topic, for a worker that has no Kafka connection.
    pub fn in_memory() -> Self {
        let (sender, contents) = watch::channel(Contents::default());
        Self { topic: String::new(), backing: Backing::Memory(sender), contents, snapshots: None }
    }

    /// Creates the [compacted](TopicSpec::compacted) topic if it is missing, and reads it to its
    /// end.
    pub async fn open(
        connection: &Connection,
        spec: &TopicSpec,
        group: &str,
        may_create: bool,
        loading: Loading,
    ) -> Result<Self> {
        let topic = &spec.name;
        connection.require_idempotence().await?;
        let size_limit = connection.ensure_compacted(spec, may_create).await?;
        let appender = Appender::start(connection, topic, size_limit).await?;
        let (mut first, mut snapshots) = (Contents::default(), None);
        if loading == Loading::FromSnapshot {
            let partition = Topic {
                connection: connection.clone(),
                name: topic.as_str().into(),
                group: group.into(),
                size_limit: Arc::new(size_limit.unwrap_or(usize::MAX).into()),
            };
            let snapshots = snapshots
                .insert(Arc::new(Snapshotter::new(Arc::new(partition), Settings::default())));
            let length = appender.append(vec![sync_record()]).await?;
            if let Some((entries, anchor)) = snapshots.read_newest(length).await? {
                entries.into_iter().for_each(|entry| first.set_entry(entry, 0));
                first.end = anchor;
            }
        }
        let contents = reader::start(connection, topic, group, first, snapshots.clone()).await?;
        let table = Self {
            topic: topic.to_owned(),
            backing: Backing::Topic(appender),
            contents,
            snapshots,
        };
        table.sync().await.map(|()| table)
    }

    /// Starts to write a snapshot if one is due. Workers call this regularly. Commands never call
    /// it.
    pub fn start_snapshot_if_due(&self) {
        self.snapshots.iter().for_each(|snapshots| snapshots.start_if_due(None));
    }

    /// Returns a receiver of the contents. Keep borrows short, because they block the reader
    /// thread.
    pub fn contents(&self) -> watch::Receiver<Contents> {
        self.contents.clone()
    }

    /// Returns once the contents include everything that any worker wrote before this call.
    pub async fn sync(&self) -> Result<()> {
        self.write(vec![sync_record()]).await
    }

    /// Writes the records in order, and returns once the contents include them. After an error, any
    /// of the records may still be written.
    pub async fn write(&self, mut writes: Vec<Write>) -> Result<()> {
        if writes.is_empty() {
            return Ok(());
        }
        let appender = match &self.backing {
            Backing::Topic(appender) => appender,
            Backing::Memory(contents) => {
                contents.send_modify(|now| {
                    for (key, value) in writes {
                        now.set(key, value.map(Bytes::from), now.end);
                    }
                });
                return Ok(());
            }
        };
        writes.extend(
            self.snapshots.as_ref().and_then(|snapshots| snapshots.pointer_to_repeat(writes.len())),
        );
        let offset = appender.append(writes).await?;

        // The deadline restarts with each change, so a long topic can take any time while it makes
        // progress.
        let mut contents = self.contents();
        loop {
            let (end, error) = {
                let now = contents.borrow_and_update();
                (now.end, now.error.clone())
            };
            match error {
                _ if end > offset => return Ok(()),
                Some(error) => return Err(error),
                None => with_deadline(DEADLINE, contents.changed())
                    .await
                    .and_then(Result::ok)
                    .ok_or_else(|| no_response(&self.topic))?,
            }
        }
    }
}
