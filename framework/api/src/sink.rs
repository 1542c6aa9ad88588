//! Where records and checkpoints go.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use crate::{Record, Rejected, Result};

/// A sink that is also the pipeline's checkpoint store, and commits both in one transaction.
///
/// All tasks of a pipeline in one worker share one sink and call it concurrently. Any call may be
/// cancelled, and each must end within a deadline of the sink's choosing.
#[async_trait]
pub trait TransactionalSink: Send + Sync + 'static {
    /// The commit interval of a pipeline that sets none.
    fn default_commit_interval(&self) -> Duration;

    /// Creates and checks what the pipeline writes to. Called until it succeeds, before any claim.
    async fn prepare(&self) -> Result<()>;

    /// Picks the topic for the split with these [labels](crate::Source::label_names), and makes it
    /// ready. Called before the split is read; its records that name no topic then get this one.
    async fn topic_for(&self, labels: &[(&str, String)]) -> Result<Option<Arc<str>>> {
        let _ = labels;
        Ok(None)
    }

    /// Names the set of writers that [`fence`](Self::fence) reaches. It is stored, and a worker
    /// with another scope refuses to run, since it could not fence those before it.
    fn fencing_scope(&self) -> String;

    /// Takes over from whoever acts as `holder`, in this process or another. Fences them as
    /// [`fence`](Self::fence) does, and only then fixes the point up to which the log is loaded.
    async fn claim(&self, holder: Holder) -> Result<Claim>;

    /// Makes sure that no earlier writer of `holder` commits again. Its open transaction is
    /// committed or aborted by the time that this returns.
    async fn fence(&self, holder: Holder) -> Result<()>;
}

/// A role that only one writer of a pipeline can have at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Holder {
    /// The task with this number.
    Task(u32),
    /// The maker of generations.
    Generations,
    /// Someone who only looks at the checkpoints.
    Observer,
}

/// The text is part of stored names, such as transactional ids.
impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Task(task) => write!(f, "task-{task}"),
            Self::Generations => f.write_str("generations"),
            Self::Observer => f.write_str("observer"),
        }
    }
}

/// What a [`Holder`] works with until it is fenced or fails.
#[non_exhaustive]
pub struct Claim {
    /// Writes records and checkpoints.
    pub writer: Box<dyn Writer>,
    /// Reads the checkpoints of all tasks.
    pub log: Box<dyn CheckpointLog>,
}

impl Claim {
    /// A claim from its parts.
    pub fn new(writer: Box<dyn Writer>, log: Box<dyn CheckpointLog>) -> Self {
        Self { writer, log }
    }
}

/// Writes one transaction after another. Calls never overlap, and after an error or a cancelled
/// call only [`close`](Self::close) may follow.
#[async_trait]
pub trait Writer: Send {
    /// Adds records to the transaction in order, opening one if needed. Returns those that can
    /// never be written, in order, each with its index in `records`.
    async fn write(&mut self, records: Vec<Record>) -> Result<Vec<(usize, Rejected)>>;

    /// Adds dead letters to the same transaction. Called only if the [`Context`](crate::Context)
    /// names a place for them. One that is too large is never left out: it is shortened if its
    /// position says where the rest is, and else fails the task.
    async fn set_aside(&mut self, letters: Vec<Record>) -> Result<()>;

    /// Returns once the records written so far no longer take up memory.
    async fn flush(&mut self) -> Result<()>;

    /// Commits the records written since the last commit and `checkpoint`, all or nothing. After
    /// an error the runtime assumes neither: it claims again and reads the log.
    async fn commit(&mut self, checkpoint: Vec<Entry>) -> Result<()>;

    /// Aborts an open transaction if that can be done quickly.
    async fn close(self: Box<Self>);
}

/// A key of the checkpoint store and its newest value. The runtime owns both formats.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// The key.
    pub key: Vec<u8>,
    /// The value, or `None` if the key was deleted.
    pub value: Option<Vec<u8>>,
}

impl Entry {
    /// An entry from its parts.
    pub fn new(key: Vec<u8>, value: Option<Vec<u8>>) -> Self {
        Self { key, value }
    }
}

/// What a [`CheckpointLog`] yields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum LogEvent {
    /// A committed entry, of any holder, this one included.
    Entry(Entry),
    /// Everything that was committed before the claim has been yielded. Comes once.
    Loaded,
}

/// The committed entries of the checkpoint store: first those stored, then new ones as they come.
#[async_trait]
pub trait CheckpointLog: Send {
    /// Waits for the next event. An entry comes after all that were committed before it was
    /// written, except those since replaced. Must be cancel safe.
    async fn next(&mut self) -> Result<LogEvent>;

    /// Another log of the same store, from its beginning. It yields [`LogEvent::Loaded`] once it has
    /// passed the newest event of this one that was not a deletion. It must cost nothing until it is
    /// first read.
    fn replay(&self) -> Box<dyn CheckpointLog>;
}
