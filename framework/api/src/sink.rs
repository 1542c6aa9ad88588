//! Where records go, if that is not where the checkpoints are.

use std::fmt;
use std::time::Duration;

use async_trait::async_trait;
use serde_json::Value;

use crate::{Checklist, Error, Need, Record, Result};

/// A system that takes records.
///
/// [`open`](Self::open) and a [`Writer`] deliver at least once. For exactly once, a writer keeps
/// its output hidden and names it in [`Writer::prepare`], and [`publish`](Self::publish) shows it
/// once it is committed. A system that has transactions can instead be a
/// [`TransactionalSink`](crate::TransactionalSink).
///
/// All tasks of a pipeline in one worker share one sink and call it concurrently. Any call may be
/// cancelled, and is once it has reported no [`Progress`](crate::Progress) for a minute. After that or
/// [`Error::retry`] the task goes back to its checkpoint and opens a new writer.
#[async_trait]
pub trait Sink: Send + Sync + 'static {
    /// Connects, and checks what is written to. Called at each start of a task. An earlier writer
    /// of the task may still be alive in another process, but nothing of it commits any more.
    async fn open(&self, id: WriterId) -> Result<Box<dyn Writer>>;

    /// What it promises.
    fn delivery(&self) -> Delivery {
        Delivery::AtLeastOnce
    }

    /// The commit interval of a pipeline that sets none.
    fn default_commit_interval(&self) -> Duration {
        Duration::from_secs(1)
    }

    /// Makes visible what these tokens of [`Writer::prepare`] stand for. Called
    /// after their commit, and again after a crash: perhaps in another worker, by a later version
    /// with other settings, or by two at once. So what is visible already must not appear again.
    async fn publish(&self, tokens: &[Value]) -> Result<()> {
        let _ = tokens;
        Err(Error::fail(
            "another sink has committed output that it has not published yet. Run the pipeline \
             with its former sink once, or reset its offsets",
        ))
    }

    /// Deletes the hidden output of this task's writers of *lower* epochs. All that they committed
    /// is published. The caller may be out of date, so what a later writer has hidden must stay.
    async fn discard_before(&self, id: WriterId) -> Result<()> {
        let _ = id;
        Ok(())
    }

    /// The most bytes that one task's writer holds beside the records that it has not flushed. It goes
    /// into the memory that a worker says it needs.
    fn task_memory(&self) -> usize {
        0
    }

    /// For `shardgate check`: tries every connection and permission, and changes nothing.
    async fn check(&self, list: &mut Checklist) {
        list.warn("write records", "this sink has no check");
    }

    /// For `shardgate resources`: what it needs to be there or allowed. It must not connect.
    fn needs(&self) -> Vec<Need> {
        Vec::new()
    }
}

/// Writes one task's records. Calls never overlap. After an error or a cancelled call it is dropped.
#[async_trait]
pub trait Writer: Send {
    /// Takes records in order, up to the first that can never be written. Each has a
    /// [`topic`](Record::topic): the name of its stream, unless a transform has set another.
    async fn write(&mut self, records: &[Record]) -> Result<Written>;

    /// Returns once the records taken so far take up no memory. Unless the sink is exactly-once
    /// they must also be safely stored, since their positions are committed next.
    async fn flush(&mut self) -> Result<()>;

    /// For an exactly-once sink, after a flush: safely stores all records since the last call,
    /// where readers do not see them. Returns tokens for [`Sink::publish`], each up to 256 KiB.
    /// They are committed with the positions, so later versions must still read them.
    async fn prepare(&mut self) -> Result<Vec<Value>> {
        Ok(Vec::new())
    }

    /// Whether to commit without waiting for the interval, as to roll a file. Asked after a write.
    fn wants_commit(&self) -> bool {
        false
    }
}

/// How far [`Writer::write`] has come.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Written {
    /// It has taken every record.
    All,
    /// It has taken those before this index, and rejects that one for this reason. The rest is
    /// offered again if the record can be set aside.
    Until(usize, String),
}

/// Tells the writers of a pipeline apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WriterId {
    /// The task's number.
    pub task: u32,
    /// Higher than that of every earlier writer of the task.
    pub epoch: u64,
}

impl WriterId {
    /// An id from its parts.
    pub fn new(task: u32, epoch: u64) -> Self {
        Self { task, epoch }
    }
}

/// How often a record's output becomes visible.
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
    /// Again after a recovery, if it was not committed.
    AtLeastOnce,
    /// Once.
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
