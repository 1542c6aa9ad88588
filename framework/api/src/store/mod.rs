//! Checkpoint stores, which also take the dead letters. A transactional sink takes the records too.

mod dead_letter;
mod log;
mod table_log;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

pub use self::dead_letter::{DeadLetter, LetterPlace, LetterReader, StoredLetter};
pub use self::log::{CheckpointLog, Entry, EntryFilter, Interest, LogEvent};
pub use self::table_log::{EntryTable, TableLog};
use crate::{Checklist, Error, Need, Record, Rejected, Result};

/// Stores one pipeline's checkpoints, and fences its writers.
///
/// The runtime calls [`set_up`](Self::set_up), and then [`claim`](Self::claim) each time a task
/// starts or recovers.
///
/// # Concurrency and cancellation
///
/// All tasks of a pipeline in one worker share one store, and call it concurrently. Any call may be
/// cancelled, so every async method must leave the store usable when its future is dropped. A call
/// that reports no [`Progress`](crate::Progress) for a minute is always cancelled.
#[async_trait]
pub trait CheckpointStore: Send + Sync + 'static {
    /// Creates and checks the topics, tables or folders that the pipeline writes to.
    ///
    /// Called before any claim, and repeated until it succeeds. Other workers may call it at the
    /// same time, and a call may be cancelled, so it must be idempotent.
    async fn set_up(&self) -> Result<()>;

    /// Takes over the role `holder` from its current owner, in this process or another.
    ///
    /// The store must first fence that owner, as [`fence`](Self::fence) does. Only then may it
    /// choose the point up to which the log is loaded. Claims may run concurrently, even for the
    /// same holder, and may be cancelled.
    async fn claim(&self, holder: Holder) -> Result<Claim>;

    /// Ensures that no earlier transaction of `holder` can still commit, or block other holders.
    ///
    /// When this returns, any open transaction of `holder` has been committed or aborted. Called
    /// when the pipeline changes its generation. It may run concurrently with calls of the fenced
    /// holder, and may be cancelled.
    async fn fence(&self, holder: Holder) -> Result<()>;

    /// The kind of dead-letter queue that the store has, if any. The [`Context`](crate::Context)
    /// holds the queue's name.
    fn letter_place(&self) -> Option<LetterPlace> {
        None
    }

    /// Names the set of writers that [`fence`](Self::fence) reaches, if settings can change that
    /// set. The scope is stored, and a worker with a different scope refuses to run.
    fn fencing_scope(&self) -> String {
        String::new()
    }

    /// Describes the store's location for messages, such as `the topic NAME at HOST`. Must not
    /// contain a secret.
    fn location(&self) -> String {
        String::new()
    }

    /// Whether the store was ever [set up](Self::set_up). If so, a [`Holder::Observer`] claims
    /// without setting it up.
    ///
    /// The default implementation calls `set_up`, so merely inspecting the pipeline creates the
    /// store.
    async fn exists(&self) -> Result<bool> {
        self.set_up().await.map(|()| true)
    }

    /// Returns a value that makes [`has_running_task`](Self::has_running_task) true until it is dropped. A
    /// task keeps one until it stops or fails, also between its attempts. Called after `set_up`.
    async fn mark_running(&self) -> Result<Box<dyn Send + Sync>> {
        Ok(Box::new(()))
    }

    /// Whether a live process runs a task. A store that cannot tell returns false.
    ///
    /// Commands ask this to refuse what is safe only in a stopped pipeline.
    async fn has_running_task(&self) -> Result<bool> {
        Ok(false)
    }

    /// Returns a reader of this pipeline's dead letters that are committed at the time of the call.
    async fn letters(&self) -> Result<Box<dyn LetterReader>> {
        Err(Error::fail("this store cannot read its dead letters"))
    }

    /// Tests every connection and permission for `shardgate check`. Must change nothing.
    async fn check(&self, list: &mut Checklist) {
        list.warn("store checkpoints", "this store has no check");
    }

    /// Lists the required resources and permissions for `shardgate resources`. Must not connect.
    fn needs(&self) -> Vec<Need> {
        Vec::new()
    }
}

/// A store whose transactions also take the records, so that they are delivered exactly once.
///
/// The concurrency and cancellation rules of [`CheckpointStore`] apply.
#[async_trait]
pub trait TransactionalSink: CheckpointStore {
    /// The commit interval of a pipeline that sets none.
    fn default_commit_interval(&self) -> Duration;

    /// Chooses and prepares the topic for the split with these
    /// [labels](crate::Source::label_names).
    ///
    /// Called before the split is read. The split's records that name no topic get this topic.
    /// `None` means the name of the split's stream.
    async fn topic_for(&self, labels: &[(&str, String)]) -> Result<Option<Arc<str>>> {
        let _ = labels;
        Ok(None)
    }

    /// Whether a restore or a failover takes records and checkpoints back to the same commit, as in
    /// a database.
    ///
    /// If so, tasks write the lost records again. If not, checkpoints that have gone back in time
    /// stop the pipeline.
    fn is_restored_as_a_whole(&self) -> bool {
        true
    }

    /// Returns, for each record, the key of the row or entry that the record would replace, as in
    /// an upsert. The key is `None` for a record that only adds data.
    ///
    /// A dead-letter replay calls this while its transaction may be open, to keep an old record
    /// from replacing a newer one. Must change nothing.
    async fn replaced_keys(&self, records: &[Record]) -> Result<Vec<Option<Vec<u8>>>> {
        Ok(vec![None; records.len()])
    }
}

/// A role that only one writer of a pipeline can have at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Holder {
    /// The task with this number.
    Task(u32),
    /// The writer that creates generations.
    Generations,
    /// A client that only inspects the checkpoints.
    Observer,
    /// A dead-letter replay. Like a task, it writes records and dead letters.
    Replay,
}

/// The text is part of stored names, such as transactional ids.
impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Task(task) => write!(f, "task-{task}"),
            Self::Generations => f.write_str("generations"),
            Self::Observer => f.write_str("observer"),
            Self::Replay => f.write_str("replay"),
        }
    }
}

/// A [`Holder`]'s access to the store, which lasts until the holder is fenced or fails.
#[non_exhaustive]
pub struct Claim {
    /// Writes and commits.
    pub transaction: Box<dyn Transaction>,
    /// Reads the checkpoints of all tasks.
    pub log: Box<dyn CheckpointLog>,
}

impl Claim {
    /// A claim from its parts.
    pub fn new(transaction: Box<dyn Transaction>, log: Box<dyn CheckpointLog>) -> Self {
        Self { transaction, log }
    }
}

/// The result of [`Transaction::offer`].
pub enum Offered {
    /// The result of a write.
    Written(Vec<(usize, Rejected)>),
    /// The transaction has taken none of these records, and must commit before it can.
    CommitFirst(Vec<Record>),
}

/// A sequence of transactions. The next transaction begins with the first call after a commit.
///
/// Each transaction is any number of calls to [`write`](Self::write),
/// [`set_aside`](Self::set_aside) and [`flush`](Self::flush), followed by [`commit`](Self::commit).
/// Calls never overlap. No method needs to be cancel safe, because only [`close`](Self::close) may
/// follow an error or a cancelled call.
#[async_trait]
pub trait Transaction: Send {
    /// Adds records to the transaction, in order. Called only for a [`TransactionalSink`].
    ///
    /// Returns the records that can never be written, in order, each with its index in `records`.
    async fn write(&mut self, records: Vec<Record>) -> Result<Vec<(usize, Rejected)>> {
        let _ = records;
        Err(Error::fail("the sink's transactions do not implement `write`"))
    }

    /// Like [`write`](Self::write), for a caller that can commit and then offer the records again.
    /// Tasks call this method.
    ///
    /// A sink that must wait for another task's locks can ask for a commit first, so that it waits
    /// while it holds no locks itself. It must accept the first records of a transaction.
    async fn offer(&mut self, records: Vec<Record>) -> Result<Offered> {
        self.write(records).await.map(Offered::Written)
    }

    /// Whether to commit without waiting for the commit interval. Called after a write.
    fn wants_commit(&self) -> bool {
        false
    }

    /// Adds dead letters to the transaction. Called only for a store with a
    /// [`letter_place`](CheckpointStore::letter_place).
    ///
    /// Never drop a dead letter that is too large. Truncate it if its position says where the whole
    /// record is, and otherwise fail the task.
    async fn set_aside(&mut self, letters: Vec<DeadLetter>) -> Result<()> {
        let _ = letters;
        Err(Error::fail("the store's transactions do not implement `set_aside`"))
    }

    /// Returns once everything added so far no longer takes up memory.
    async fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    /// Atomically commits `checkpoint` and everything that was added. No key occurs twice in
    /// `checkpoint`.
    ///
    /// The commit must fail if the holder was fenced. It must also fail if the store has lost this
    /// claim or one of its earlier commits, as after a restore from a backup.
    ///
    /// After an error or a cancelled call, the runtime treats the outcome as unknown. It claims
    /// again and reads the log.
    async fn commit(&mut self, checkpoint: Vec<Entry>) -> Result<()>;

    /// Aborts the open transaction, if that can be done quickly. This is the last call, and a crash
    /// can skip it.
    async fn close(self: Box<Self>) {}
}
