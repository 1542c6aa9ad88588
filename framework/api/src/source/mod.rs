//! Sources: the traits of a connector that reads records.

mod budget;
mod end_point;
pub(crate) mod erased;
mod offsets;
mod split;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

pub use self::budget::{Budget, Reservation};
pub use self::end_point::EndPoint;
pub use self::erased::AnySource;
pub use self::offsets::{
    ExportedSplit, ImportOptions, ImportedOffsets, Offset, OffsetFormat, Place,
};
pub use self::split::{Split, SplitId};
use crate::config::EndSetting;
use crate::{Checklist, Need, Origin, Record, Rejected, Result};

/// A system that holds records in ordered splits.
///
/// A task calls [`starts`](Self::starts) and [`splits`](Self::splits), and then calls
/// [`open`](Self::open) for each split that it owns.
///
/// # Concurrency and cancellation
///
/// All tasks of a pipeline in one worker share one source, and call it concurrently. Any call may
/// be cancelled, so every async method must leave the source usable when its future is dropped.
/// After [`Error::retry`](crate::Error::retry), the call is repeated with backoff.
#[async_trait]
pub trait Source: Send + Sync + 'static {
    /// Where to resume a split.
    ///
    /// A position is stored as JSON, so later versions of the source must still be able to read it.
    /// Parse it strictly: a damaged position that is read as a different position loses or repeats
    /// records.
    type Position: Serialize + DeserializeOwned + Send + 'static;

    /// Says where each stream starts.
    ///
    /// The runtime stores the first start that it gets for a stream and ignores later ones, so
    /// "latest" is resolved only once. `pinned` lists the streams whose starts are already stored.
    ///
    /// Called before anything is read, and again when a listing shows a new stream. A source that
    /// always starts at the beginning returns no starts. Any other source must return at least one
    /// start, and must name every stream that it lists. The name `*` may stand for streams that
    /// appear later.
    async fn starts(&self, pinned: &[&str]) -> Result<Vec<Start<Self::Position>>> {
        let _ = pinned;
        Ok(Vec::new())
    }

    /// The source's `end` key, if it has one and the key is set. Its readers must then stop at
    /// [`Resume::end`].
    fn end(&self) -> Option<EndSetting> {
        None
    }

    /// Resolves the `end` key. The runtime stores the result, and calls this again only after the
    /// key has changed or the offsets were reset.
    async fn resolve_end(&self, end: EndSetting) -> Result<EndPoint> {
        Ok(EndPoint::new(end.0.resolve(Timestamp::now()), Value::Null))
    }

    /// Receives the stored positions of all tasks' splits.
    ///
    /// Called when a task starts, before it lists the splits. Implement this only if the listing
    /// depends on what was read before.
    fn resumes_from(&self, positions: &mut dyn Iterator<Item = (SplitId, Self::Position)>) {
        let _ = positions;
    }

    /// Lists every split that still exists, finished or not.
    ///
    /// Called when a task starts, every ten seconds, and whenever a split without listed children
    /// has ended. Tasks call this concurrently, and a call may be cancelled.
    async fn splits(&self) -> Result<Vec<Split>>;

    /// Opens a reader for a split.
    ///
    /// Called after the split's parents have ended, and again after a reader has returned a
    /// retriable error. Different splits are opened concurrently, and a call may be cancelled.
    ///
    /// A split that was once listed is opened even if it has since vanished. In that case, fail or
    /// let the reader return [`End::Expired`].
    async fn open(
        &self,
        split: &SplitId,
        resume: Resume<Self::Position>,
    ) -> Result<Box<dyn Reader<Self::Position>>>;

    /// Returns the position just after the record at `origin`.
    ///
    /// The runtime uses this to commit part of a batch. That happens when the transforms produce a
    /// lot of output from the batch, or when one of its records stops the task.
    fn position_after(&self, origin: &Origin) -> Result<Self::Position>;

    /// Whether `record`, which was read from `split`, comes before `position`. `None` if the source
    /// cannot tell, in which case `shardgate verify` gives no verdict.
    fn is_before(
        &self,
        split: &SplitId,
        record: &Record,
        position: &Self::Position,
    ) -> Option<bool> {
        let _ = (split, record, position);
        None
    }

    /// For `shardgate verify`: whether the split may have lost its oldest records, other than by
    /// its [`retention`](Split::retention). Fails if the split can lose records in its middle.
    async fn may_have_expired(&self, split: &SplitId) -> Result<bool> {
        let _ = split;
        Ok(false)
    }

    /// Describes the place of the record at `origin` for messages, such as `offset 7`.
    fn describe(&self, origin: &Origin) -> String {
        let part = origin.part.map(|part| format!(", part {part}")).unwrap_or_default();
        format!("offset {}{part}", origin.offset.escape_ascii())
    }

    /// Receives committed positions, for a system that displays the progress of its readers.
    ///
    /// A task calls this concurrently with its other work, at most once a second. It passes the
    /// newest position of each split that moved. An error is only logged, and the call is repeated.
    /// Never resume from the positions that this method stores.
    async fn committed(&self, positions: Vec<(SplitId, Self::Position)>) -> Result<()> {
        let _ = positions;
        Ok(())
    }

    /// Validates a position that an operator has entered. Returns an error if the position cannot
    /// belong to this split.
    async fn check_position(&self, split: &SplitId, position: Self::Position) -> Result<()> {
        let _ = (split, position);
        Ok(())
    }

    /// The size of the largest record that the source's streams allow, key and value together, if
    /// known.
    ///
    /// The topics that the pipeline creates are configured to accept a record of this size. Called
    /// whenever such a topic is created, and by `shardgate check`.
    async fn max_record_bytes(&self) -> Result<Option<usize>> {
        Ok(None)
    }

    /// Whether the source would read what is written to `destination`. If so, the pipeline refuses
    /// to write there.
    async fn reads(&self, destination: Destination<'_>) -> Result<bool> {
        let _ = destination;
        Ok(false)
    }

    /// The maximum number of bytes that one task's readers hold outside [`Resume::budget`], for
    /// example in a client library.
    ///
    /// The worker includes this in the memory that it reports as needed. It already counts 192 KiB
    /// for each open split.
    fn task_memory(&self) -> usize {
        0
    }

    /// Tests every connection and permission for `shardgate check`. Must change nothing.
    async fn check(&self, list: &mut Checklist) {
        list.tried("list the splits", self.splits().await);
    }

    /// Lists the required resources and permissions for `shardgate resources`. Must not connect.
    fn needs(&self) -> Vec<Need> {
        Vec::new()
    }

    /// Another program's format in which this source's offsets can be imported and exported.
    fn offset_format(&self) -> Option<&dyn OffsetFormat> {
        None
    }

    /// The offset that operators see, and enter, for a split that has ended. This value is not a
    /// position.
    fn end_offset(&self) -> Value {
        json!({ "end": true })
    }

    /// The names of the labels that identify a split to operators.
    ///
    /// They are the labels of the split's metrics, and the placeholders of a sink's templates. The
    /// first label names the stream, and the second names the split. If the sink has no topic, the
    /// first label's value is the topic of the split's records.
    fn label_names(&self) -> &'static [&'static str] {
        &["stream", "split"]
    }

    /// Returns a value for each of [`label_names`](Self::label_names), in the same order. A split's
    /// values must never change, because they can decide where its records go.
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
        /// The id of the topic's Kafka cluster.
        cluster_id: &'a str,
        /// The topic's name.
        name: &'a str,
    },
    /// A local file.
    File(&'a Path),
}

/// Reads one split.
#[async_trait]
pub trait Reader<P>: Send {
    /// Returns the next batch, which may be empty.
    ///
    /// The runtime calls this again as soon as it has room for the previous batch, so an idle
    /// reader must wait here. Calls never overlap.
    ///
    /// Need not be cancel safe: the reader is dropped after a cancelled call, an error or the
    /// split's end. After a retriable error, a new reader is opened at the last position returned.
    async fn next(&mut self) -> Result<Batch<P>>;
}

/// Where a stream's splits start until they have a position of their own.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Start<P> {
    /// The stream, as in [`SplitId::stream`].
    pub stream: String,
    /// The setting as the user wrote it, so that the runtime can report a later change.
    pub setting: String,
    /// The start position. `None` is the beginning.
    pub position: Option<P>,
    /// No record from the start onwards is older than this. Until a split is read, its lag is
    /// measured from this time.
    pub oldest: Option<Timestamp>,
    /// Whether the pipeline must refuse to run unless checkpoints for this stream are already
    /// stored.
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

/// The arguments for opening a reader.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Resume<P> {
    /// The split's stored position, or else its stream's [`Start`]. `None` is the beginning.
    pub position: Option<P>,
    /// No unread record is older than this. Compare it with the retention period to detect loss.
    pub read_through: Option<Timestamp>,
    /// Reserve from this before a page enters memory. Keep the reservation until `next` is called
    /// after the page's last batch, and hold none while waiting for data.
    pub budget: Budget,
    /// The task's number. A task's readers start and stop together, so they may share a client.
    pub task: u32,
    /// Asks the reader to begin no later than the record just before `position`. A dead-letter
    /// replay sets this to read a record again. If the source ignores it, such dead letters are not
    /// replayed and stay waiting.
    pub repeats_last: bool,
    /// Where to stop, if the source has an [`end`](Source::end). Return no record past this point,
    /// and set [`Batch::reaches_end_point`] once there is no unread record before it.
    pub end: Option<Arc<EndPoint>>,
}

impl<P> Resume<P> {
    /// Resumes at `position`.
    pub fn new(position: Option<P>, budget: Budget) -> Self {
        Self { position, read_through: None, budget, task: 0, repeats_last: false, end: None }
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
    /// The position after this batch. Set it even if all of the batch's input was filtered out.
    /// `None` leaves the position unchanged, and is allowed only in a batch without records.
    pub position: Option<P>,
    /// After this batch, no unread record is older than this.
    pub read_through: Option<Timestamp>,
    /// For a reader that has caught up: how old `read_through` may become before the reader next
    /// learns more. Until then, the split's lag counts as zero. A replay of dead letters also needs
    /// this, to know that it has read to the split's current end.
    pub idle_for: Duration,
    /// Set on the split's last batch.
    pub end: Option<End>,
    /// Set on the last batch before [`Resume::end`]. The reader is then dropped, but the split stays
    /// open.
    pub reaches_end_point: bool,
    /// With [`Resume::end`]: roughly how much of its way there the reader has covered, from 0 to 1.
    /// Used only for display.
    pub share_done: Option<f32>,
    /// The size of the buffers that the records keep alive, if the records are slices of larger
    /// buffers.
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
            reaches_end_point: false,
            share_done: None,
            retained: 0,
        }
    }
}
