//! A compacted topic that every worker writes, and keeps whole in memory. The last write wins.

mod reader;
mod supervisor;
mod writer;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use shardgate_api::{Bytes, Error, Result, with_deadline};
use tokio::sync::{mpsc, oneshot, watch};

use crate::{Connection, TopicSpec};

/// How long a write may take, and then how long its way back.
const DEADLINE: Duration = Duration::from_secs(8);

/// Written to learn where the topic ends.
const SYNC_KEY: &str = r#"["sync"]"#;

/// Keys with their new values. `None` deletes one.
type Writes = Vec<(String, Option<Vec<u8>>)>;
type Job = (Writes, oneshot::Sender<Result<i64>>);

/// What has been read of a [`Table`].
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
    /// Its offset in the topic.
    pub offset: i64,
    /// When this worker read it.
    pub seen: Instant,
}

/// The topic. Its threads end when it is dropped.
pub struct Table {
    topic: String,
    backing: Backing,
    contents: watch::Receiver<Contents>,
}

enum Backing {
    Topic(mpsc::UnboundedSender<Job>),
    Memory(watch::Sender<Contents>),
}

impl Contents {
    fn set(&mut self, key: String, value: Option<Bytes>, offset: i64) {
        match value {
            Some(value) => self.cells.insert(key, Cell { value, offset, seen: Instant::now() }),
            None => self.cells.remove(&key),
        };
        (self.end, self.error) = (offset + 1, None);
    }
}

impl Table {
    /// One without a topic, for a worker that knows no Kafka.
    pub fn in_memory() -> Self {
        let (sender, contents) = watch::channel(Contents::default());
        Self { topic: String::new(), backing: Backing::Memory(sender), contents }
    }

    /// Creates the [compacted](TopicSpec::compacted) topic if need be, and reads it to its end.
    pub async fn open(
        connection: &Connection,
        spec: &TopicSpec,
        group: &str,
        may_create: bool,
    ) -> Result<Self> {
        let topic = &spec.name;
        connection.require_idempotence().await?;
        let size_limit = connection.ensure_compacted(spec, may_create).await?;
        let jobs = supervisor::start(connection, topic, size_limit).await?;
        let contents = reader::start(connection, topic, group).await?;
        let table = Self { topic: topic.to_owned(), backing: Backing::Topic(jobs), contents };
        table.sync().await.map(|()| table)
    }

    /// Follows the contents. Do not keep them borrowed: that holds up the reading.
    pub fn contents(&self) -> watch::Receiver<Contents> {
        self.contents.clone()
    }

    /// Returns once the contents hold all that anyone wrote before this call.
    pub async fn sync(&self) -> Result<()> {
        self.write(vec![(SYNC_KEY.into(), Some(br#"{"version":1}"#.to_vec()))]).await
    }

    /// Writes in order, and returns once the contents show it. After an error, any part of it may
    /// still arrive.
    pub async fn write(&self, writes: Writes) -> Result<()> {
        if writes.is_empty() {
            return Ok(());
        }
        let jobs = match &self.backing {
            Backing::Topic(jobs) => jobs,
            Backing::Memory(contents) => {
                contents.send_modify(|now| {
                    for (key, value) in writes {
                        now.set(key, value.map(Bytes::from), now.end);
                    }
                });
                return Ok(());
            }
        };
        let (reply, written) = oneshot::channel();
        let _ = jobs.send((writes, reply));
        let silent = || Error::retry(format!("Kafka does not answer for the topic {}", self.topic));
        let offset = with_deadline(DEADLINE * 2, written)
            .await
            .and_then(Result::ok)
            .ok_or_else(silent)??;

        // A long topic may take long, as long as it keeps coming.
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
                    .ok_or_else(silent)?,
            }
        }
    }
}
