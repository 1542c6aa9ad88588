//! Sinks: the traits of a connector that writes records and keeps its checkpoints in a separate
//! store.

mod erased;

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use async_trait::async_trait;
use serde_json::Value;

pub use self::erased::AnySink;
use crate::{Checklist, Error, Need, Record, Result};

/// A system that records are written to.
///
/// [`open`](Self::open) and a [`Writer`] are enough to deliver at least once. To deliver exactly
/// once, the writer keeps its output hidden and returns tokens for it from [`Writer::prepare`].
/// After the tokens are committed, [`publish`](Self::publish) makes the output visible. A system
/// that has transactions can implement [`TransactionalSink`](crate::TransactionalSink) instead.
///
/// # Concurrency and cancellation
///
/// All tasks of a pipeline in one worker share one sink, and call it concurrently. Any call may be
/// cancelled. A call that reports no [`Progress`](crate::Progress) for a minute is always
/// cancelled. After that, or after [`Error::retry`], the task returns to its checkpoint and opens a
/// new writer.
#[async_trait]
pub trait Sink: Send + Sync + 'static {
    /// Connects, checks the destination, and returns the task's writer.
    ///
    /// Called each time a task starts, concurrently with other tasks. An earlier writer of the same
    /// task may still be alive in another process, but it can no longer commit. The call may be
    /// cancelled.
    async fn open(&self, id: WriterId) -> Result<Box<dyn Writer>>;

    /// The sink's delivery guarantee.
    fn delivery(&self) -> Delivery {
        Delivery::AtLeastOnce
    }

    /// What the sink does beyond its [`delivery`](Self::delivery), in a sentence for `shardgate validate`.
    fn delivery_details(&self) -> Option<String> {
        None
    }

    /// Whether each record must have its [`identity`](Record::identity). That costs a hash of each record.
    fn needs_identity(&self) -> bool {
        false
    }

    /// The commit interval of a pipeline that sets none.
    fn default_commit_interval(&self) -> Duration {
        Duration::from_secs(1)
    }

    /// Makes the output behind these tokens from [`Writer::prepare`] visible.
    ///
    /// Called after the tokens are committed, and again after a crash or a cancelled call. The
    /// repeated call may come from another worker, from a later version with other settings, or
    /// from two workers at once. It must therefore be idempotent: output that is already visible
    /// must not appear again.
    async fn publish(&self, tokens: &[Value]) -> Result<()> {
        let _ = tokens;
        Err(Error::fail(
            "another sink has committed output that it has not published yet. Run the pipeline \
             with its former sink once, or reset its offsets",
        ))
    }

    /// Deletes the hidden output of this task's writers with *lower* epochs.
    ///
    /// Called when a task starts, after everything that those writers committed has been published.
    /// The caller may itself be out of date, so the hidden output of later writers must stay. The
    /// call may be cancelled.
    async fn discard_before(&self, id: WriterId) -> Result<()> {
        let _ = id;
        Ok(())
    }

    /// Whether a record can replace the last one of its key, as in an upsert. If so, implement
    /// [`replaced_keys`](Self::replaced_keys) too.
    fn replaces_by_key(&self) -> bool {
        false
    }

    /// Returns, for each record, the key of the row that the record would replace. The key is `None` for a
    /// record that only adds data.
    ///
    /// A dead-letter replay uses this to keep an old record from replacing a newer one. Must change
    /// nothing.
    async fn replaced_keys(&self, records: &[Record]) -> Result<Vec<Option<Vec<u8>>>> {
        Ok(vec![None; records.len()])
    }

    /// The maximum number of bytes that one task's writer holds in addition to its unflushed
    /// records. The worker includes this in the memory that it reports as needed.
    fn task_memory(&self) -> usize {
        0
    }

    /// Tests every connection and permission for `shardgate check`. Must change nothing.
    async fn check(&self, list: &mut Checklist) {
        list.warn("write records", "this sink has no check");
    }

    /// Lists the required resources and permissions for `shardgate resources`. Must not connect.
    fn needs(&self) -> Vec<Need> {
        Vec::new()
    }
}

/// Writes one task's records.
///
/// Each commit cycle calls [`write`](Self::write) any number of times, then [`flush`](Self::flush),
/// and for an exactly-once sink then [`prepare`](Self::prepare). Calls never overlap. No method
/// needs to be cancel safe, because the writer is dropped after an error or a cancelled call.
#[async_trait]
pub trait Writer: Send {
    /// Accepts records in order, up to the first record that can never be written. The writer may
    /// buffer them until the next [`flush`](Self::flush).
    ///
    /// Each record has a [`topic`](Record::topic). It is the name of the record's stream, unless a
    /// transform has set another.
    async fn write(&mut self, records: &[Record]) -> Result<Written>;

    /// Returns once the records accepted so far no longer take up memory. Called before each
    /// commit.
    ///
    /// Unless the sink is exactly-once, the records must also be stored durably, because their
    /// positions are committed next.
    async fn flush(&mut self) -> Result<()>;

    /// Durably stores all records since the previous call, where readers cannot see them. Called on
    /// an exactly-once sink, after a flush and before the commit.
    ///
    /// Returns tokens for [`Sink::publish`], each of up to 256 KiB. The tokens are committed with
    /// the positions, so later versions of the sink must still be able to read them.
    async fn prepare(&mut self) -> Result<Vec<Value>> {
        Ok(Vec::new())
    }

    /// A value of up to 256 KiB to store with each commit, such as the id of the destination. Called
    /// after [`prepare`](Self::prepare). Later versions of the sink must still be able to read it.
    fn state(&self) -> Option<Value> {
        None
    }

    /// Receives the last committed [`state`](Self::state) of each task, before the first write.
    ///
    /// A state may come from a sink of another type. There are none after an operator has reset,
    /// imported or accepted the pipeline's offsets.
    async fn restore(&mut self, states: &BTreeMap<u32, Value>) -> Result<()> {
        let _ = states;
        Ok(())
    }

    /// Whether to commit without waiting for the commit interval, for example to roll a file.
    /// Called after a write.
    fn wants_commit(&self) -> bool {
        false
    }

    /// How many records the runtime should collect for the next write.
    fn write_size(&self) -> WriteSize {
        WriteSize::default()
    }
}

/// How the runtime collects the records for one [`Writer::write`]. Sizes are those in memory. The limits are
/// approximate, so a write can be larger.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WriteSize {
    /// Records that are already waiting are added up to this size. Default: 1 MiB. At most 8 MiB count.
    pub max_bytes: usize,
    /// Nothing is committed during a write, so a slow sink should take few records at a time. Default: no limit.
    pub max_records: usize,
    /// Below this size, the runtime waits for more records. Default: 0.
    pub enough_bytes: usize,
    /// How long it waits for them. Default: not at all.
    pub linger: Duration,
}

impl Default for WriteSize {
    fn default() -> Self {
        Self {
            max_bytes: 1 << 20,
            max_records: usize::MAX,
            enough_bytes: 0,
            linger: Duration::ZERO,
        }
    }
}

/// How many records [`Writer::write`] accepted.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Written {
    /// The writer accepted every record.
    All,
    /// The writer accepted the records before this index, and rejects the record at the index for
    /// this reason. If that record can go to the dead-letter queue, the remaining records are
    /// offered again.
    Until(usize, String),
}

/// Identifies a writer within its pipeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WriterId {
    /// The task's number.
    pub task: u32,
    /// Higher than the epoch of every earlier writer of the task.
    pub epoch: u64,
}

impl WriterId {
    #[doc(hidden)]
    pub const REPLAY_TASK: u32 = 256;

    /// An id from its parts.
    pub fn new(task: u32, epoch: u64) -> Self {
        Self { task, epoch }
    }

    /// Whether the writer replays dead letters, which are older than what the tasks have written.
    pub fn is_replay(self) -> bool {
        self.task == Self::REPLAY_TASK
    }
}

/// A delivery guarantee: how often a record's output becomes visible.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    serde::Serialize,
    serde::Deserialize,
    schemars::JsonSchema,
)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Delivery {
    /// Output that was not committed is written again after a recovery.
    AtLeastOnce,
    /// Output becomes visible once.
    ExactlyOnce,
}

impl fmt::Display for Delivery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::AtLeastOnce => "at least once",
            Self::ExactlyOnce => "exactly once",
        })
    }
}
