//! Where checkpoints go, and with them dead letters and perhaps the records.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use crate::{
    Checklist, CheckpointLog, DeadLetter, Entry, Error, LetterPlace, LetterReader, Need, Record,
    Rejected, Result,
};

/// Holds one pipeline's checkpoints, and fences its writers.
///
/// All tasks of a pipeline in one worker share one store and call it concurrently. Any call may be
/// cancelled, and is once it has reported no [`Progress`](crate::Progress) for a minute.
#[async_trait]
pub trait CheckpointStore: Send + Sync + 'static {
    /// Creates and checks what the pipeline writes to. Called until it succeeds, before any claim.
    async fn set_up(&self) -> Result<()>;

    /// Takes over from whoever acts as `holder`, in this process or another. Fences them as
    /// [`fence`](Self::fence) does, and only then fixes the point up to which the log is loaded.
    async fn claim(&self, holder: Holder) -> Result<Claim>;

    /// Makes sure that no earlier transaction of `holder` commits, and that none holds up others.
    /// One that is open is committed or aborted by the time that this returns.
    async fn fence(&self, holder: Holder) -> Result<()>;

    /// Which kind of place it has for dead letters, if any. The [`Context`](crate::Context) names it.
    fn letter_place(&self) -> Option<LetterPlace> {
        None
    }

    /// Names the set of writers that [`fence`](Self::fence) reaches, if settings can change that.
    /// It is stored, and a worker with another scope refuses to run.
    fn fencing_scope(&self) -> String {
        String::new()
    }

    /// Where it is, for messages, such as `the topic NAME at HOST`. It must hold no secret.
    fn location(&self) -> String {
        String::new()
    }

    /// Whether it was ever [set up](Self::set_up). If so, a [`Holder::Observer`] claims without
    /// that. A store that does not implement this is set up by merely being looked at.
    async fn exists(&self) -> Result<bool> {
        self.set_up().await.map(|()| true)
    }

    /// Reads this pipeline's dead letters, of those that are committed by now.
    async fn letters(&self) -> Result<Box<dyn LetterReader>> {
        Err(Error::fail("this store cannot read its dead letters"))
    }

    /// For `shardgate check`: tries every connection and permission, and changes nothing.
    async fn check(&self, list: &mut Checklist) {
        list.warn("store checkpoints", "this store has no check");
    }

    /// For `shardgate resources`: what it needs to be there or allowed. It must not connect.
    fn needs(&self) -> Vec<Need> {
        Vec::new()
    }
}

/// A store whose transactions also take the records, which makes them exactly-once.
#[async_trait]
pub trait TransactionalSink: CheckpointStore {
    /// The commit interval of a pipeline that sets none.
    fn default_commit_interval(&self) -> Duration;

    /// Picks the topic for the split with these [labels](crate::Source::label_names), and makes it
    /// ready. Called before the split is read; its records that name no topic then get this one.
    /// `None` stands for the name of its stream.
    async fn topic_for(&self, labels: &[(&str, String)]) -> Result<Option<Arc<str>>> {
        let _ = labels;
        Ok(None)
    }

    /// Whether a restore or a failover takes records and checkpoints back to the same commit, as in
    /// a database. Tasks then write again what was lost. Otherwise checkpoints that have gone back
    /// in time stop the pipeline.
    fn is_restored_as_a_whole(&self) -> bool {
        true
    }

    /// For each record, what names the row or entry that it replaces, as the key of an upsert does.
    /// `None` for a record that only adds. A replay of dead letters uses this to keep an old record
    /// from replacing a newer one. It must change nothing.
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
    /// The maker of generations.
    Generations,
    /// Someone who only looks at the checkpoints.
    Observer,
    /// Who replays dead letters. Like a task, it writes records and letters.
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

/// What a [`Holder`] works with until it is fenced or fails.
#[non_exhaustive]
pub struct Claim {
    /// Writes.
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

/// One transaction after another: the next begins with the first call after a commit. Calls never
/// overlap, and after an error or a cancelled call only [`close`](Self::close) may follow.
#[async_trait]
pub trait Transaction: Send {
    /// For a [`TransactionalSink`]: adds records in order. Returns those that can never be
    /// written, in order, each with its index in `records`.
    async fn write(&mut self, records: Vec<Record>) -> Result<Vec<(usize, Rejected)>> {
        let _ = records;
        Err(Error::fail("the sink's transactions lack `write`"))
    }

    /// For a store with a [`letter_place`](CheckpointStore::letter_place): adds dead letters. One
    /// that is too large is never left out: it is shortened if its position says where the rest
    /// is, and else fails the task.
    async fn set_aside(&mut self, letters: Vec<DeadLetter>) -> Result<()> {
        let _ = letters;
        Err(Error::fail("the store's transactions lack `set_aside`"))
    }

    /// Returns once what was added so far no longer takes up memory.
    async fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    /// Commits what was added and `checkpoint`, all or nothing, unless it was fenced. No key comes
    /// twice. After an error the runtime assumes neither: it claims again and reads the log.
    ///
    /// It must also fail if the store has lost this transaction's claim or an earlier commit of it,
    /// as after a restore from a backup.
    async fn commit(&mut self, checkpoint: Vec<Entry>) -> Result<()>;

    /// Aborts what is open, if that can be done quickly.
    async fn close(self: Box<Self>) {}
}
