//! Where records come from.

use std::path::Path;
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{Budget, Checklist, Need, Origin, Record, Rejected, Result, Split, SplitId};

/// A system that holds records in ordered splits.
///
/// All tasks of a pipeline in one worker share one source and call it concurrently. Any call may
/// be cancelled. After [`Error::retry`](crate::Error::retry) the call is repeated with backoff.
#[async_trait]
pub trait Source: Send + Sync + 'static {
    /// Where to resume a split. It is stored as JSON, so later versions must still read it.
    /// Parse strictly: a damaged position that is read as another one loses or repeats records.
    type Position: Serialize + DeserializeOwned + Send + 'static;

    /// Says where each stream starts. The runtime stores the first answer for a stream and ignores
    /// later ones, so "latest" is worked out once. `pinned` lists the streams that it has stored.
    ///
    /// Called before anything is read, and again when a listing shows a new stream. A source that
    /// always starts at the beginning needs no starts; any other must name every stream it lists,
    /// and at least one. The name `*` may stand for the streams that appear later.
    async fn starts(&self, pinned: &[&str]) -> Result<Vec<Start<Self::Position>>> {
        let _ = pinned;
        Ok(Vec::new())
    }

    /// Hears of the stored positions of all tasks' splits, when a task starts and before it lists the
    /// splits. Only a source whose listing depends on what was read before needs this.
    fn resumes_from(&self, positions: &mut dyn Iterator<Item = (SplitId, Self::Position)>) {
        let _ = positions;
    }

    /// Lists every split that still exists, finished or not. Called at a task's start, whenever a
    /// split without listed children has ended, and every ten seconds.
    async fn splits(&self) -> Result<Vec<Split>>;

    /// Opens a split whose parents have ended. A split that was listed once is opened even if it
    /// has vanished since: then fail, or let the reader answer [`End::Expired`].
    async fn open(
        &self,
        split: &SplitId,
        resume: Resume<Self::Position>,
    ) -> Result<Box<dyn Reader<Self::Position>>>;

    /// The position just after the record at `origin`. With it, the runtime commits a part of a
    /// batch: when transforms make much of it, or when one of its records stops the task.
    fn position_after(&self, origin: &Origin) -> Result<Self::Position>;

    /// Where the record at `origin` itself is, for messages, such as `offset 7`.
    fn describe(&self, origin: &Origin) -> String {
        let part = origin.part.map(|part| format!(", part {part}")).unwrap_or_default();
        format!("offset {}{part}", origin.offset.escape_ascii())
    }

    /// Hears of committed positions, for a system that shows how far its readers are. A task calls
    /// it beside its other work, at most once a second, with the newest of each split that moved.
    /// Any error is only logged, and the call repeated. Never resume from what is stored here.
    async fn committed(&self, positions: Vec<(SplitId, Self::Position)>) -> Result<()> {
        let _ = positions;
        Ok(())
    }

    /// Refuses a position that an operator has typed, if it cannot be one of this split's.
    async fn check_position(&self, split: &SplitId, position: Self::Position) -> Result<()> {
        let _ = (split, position);
        Ok(())
    }

    /// The size of the largest record that its streams allow, key and value together, if it is known.
    /// The topics that the pipeline creates are made to take a record of this size. Called whenever
    /// such a topic is created, and by `shardgate check`.
    async fn max_record_bytes(&self) -> Result<Option<usize>> {
        Ok(None)
    }

    /// Whether it would read what is written to `destination`. The pipeline then refuses to write there.
    async fn reads(&self, destination: Destination<'_>) -> Result<bool> {
        let _ = destination;
        Ok(false)
    }

    /// The most bytes that one task's readers hold outside [`Resume::budget`], as in a client library.
    /// It goes into the memory that a worker says it needs. 192 KiB for each open split are counted anyway.
    fn task_memory(&self) -> usize {
        0
    }

    /// For `shardgate check`: tries every connection and permission, and changes nothing.
    async fn check(&self, list: &mut Checklist) {
        list.tried("list the splits", self.splits().await);
    }

    /// For `shardgate resources`: what it needs to be there or allowed. It must not connect.
    fn needs(&self) -> Vec<Need> {
        Vec::new()
    }

    /// What operators see, and type, as the offset of a split that has ended. It is no position.
    fn end_offset(&self) -> Value {
        json!({ "end": true })
    }

    /// What people know a split by. These are the labels of its metrics, and the placeholders of a
    /// sink's templates. The first two name its stream and the split itself, and the first is its
    /// records' topic where the sink has none.
    fn label_names(&self) -> &'static [&'static str] {
        &["stream", "split"]
    }

    /// A value for each of [`label_names`](Self::label_names), in their order. It must not change
    /// for a split, since it can decide where the split's records go.
    fn label_values(&self, split: &SplitId) -> Vec<String> {
        vec![split.stream.to_string(), split.name.to_string()]
    }
}

/// Something that a pipeline writes to, and that a source could read.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Destination<'a> {
    /// A Kafka topic.
    Topic {
        /// The id of its cluster.
        cluster_id: &'a str,
        /// Its name.
        name: &'a str,
    },
    /// A local file.
    File(&'a Path),
}

/// Reads one split.
#[async_trait]
pub trait Reader<P>: Send {
    /// Returns the next batch, which may be empty. It is called again as soon as the runtime has
    /// room for the last one, so an idle reader must wait here.
    ///
    /// It need not be cancel safe: after a cancelled call, an error or an end, the reader is
    /// dropped. After a retriable error a new one is opened at the last position returned.
    async fn next(&mut self) -> Result<Batch<P>>;
}

/// Where the splits of a stream start while they have no position of their own.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Start<P> {
    /// The stream, as in [`SplitId::stream`].
    pub stream: String,
    /// The setting as the user wrote it, so that a later edit can be pointed out.
    pub setting: String,
    /// The start. `None` is the beginning.
    pub position: Option<P>,
    /// No record from there on is older than this. A split's lag counts from it until it is read.
    pub oldest: Option<Timestamp>,
    /// Refuse to run unless checkpoints for this stream are stored already.
    pub needs_stored: bool,
}

impl<P> Start<P> {
    /// Starts `stream` at `position`.
    pub fn new(stream: impl Into<String>, setting: impl Into<String>, position: Option<P>) -> Self {
        Self {
            stream: stream.into(),
            setting: setting.into(),
            position,
            oldest: None,
            needs_stored: false,
        }
    }
}

/// What a reader is opened with.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Resume<P> {
    /// The split's position, else its stream's [`Start`]. `None` is the beginning.
    pub position: Option<P>,
    /// No unread record is older than this. Compare it with the retention period to detect loss.
    pub read_through: Option<Timestamp>,
    /// Reserve from this before a page enters memory. Keep the reservation until `next` is called
    /// after the page's last batch, and hold none while waiting for data.
    pub budget: Budget,
    /// The task's number. Its readers come and go together, so they may share a client.
    pub task: u32,
    /// Asks to begin no later than the record that `position` follows. A replay of dead letters sets
    /// this to read a record again. If the source ignores it, such letters stay waiting.
    pub repeats_last: bool,
}

impl<P> Resume<P> {
    /// Resumes at `position`.
    pub fn new(position: Option<P>, budget: Budget) -> Self {
        Self { position, read_through: None, budget, task: 0, repeats_last: false }
    }
}

/// Why a split has no more records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum End {
    /// Every record was read.
    Drained,
    /// The split is gone, perhaps with unread records.
    Expired,
}

/// Consecutive records of one split.
#[derive(Debug)]
#[non_exhaustive]
pub struct Batch<P> {
    /// The records, in order.
    pub records: Vec<Record>,
    /// A record that follows `records` and cannot be delivered. `position` lies after it.
    pub rejected: Option<Rejected>,
    /// The position after this batch, also if all of its input was filtered out. `None` leaves the
    /// position as it is, and is allowed only without records.
    pub position: Option<P>,
    /// After this batch, no unread record is older than this.
    pub read_through: Option<Timestamp>,
    /// If the reader has caught up: how old `read_through` may get before it next finds out more.
    /// Until then the split's lag counts as zero.
    pub idle_for: Duration,
    /// Set on the split's last batch.
    pub end: Option<End>,
    /// The bytes that the records keep alive, if they are slices of something larger.
    pub retained: usize,
}

impl<P> Batch<P> {
    /// A batch of `records` that ends at `position`.
    pub fn new(records: Vec<Record>, position: P) -> Self {
        Self { records, position: Some(position), ..Self::empty() }
    }

    /// A batch that says that the split is [drained](End::Drained).
    pub fn ended() -> Self {
        Self { end: Some(End::Drained), ..Self::empty() }
    }

    /// A batch that says that there was nothing to read.
    pub fn empty() -> Self {
        Self {
            records: Vec::new(),
            rejected: None,
            position: None,
            read_through: None,
            idle_for: Duration::ZERO,
            end: None,
            retained: 0,
        }
    }
}
