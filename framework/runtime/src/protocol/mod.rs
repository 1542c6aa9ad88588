//! The exactly-once protocol: recover, write, commit. Tasks and replays of dead letters both use it.
//!
//! A checkpoint is a set of key-value *entries* in a *store*. A *claim* makes its caller the only
//! writer of one task. A *generation* is one version of the pipeline, with a fixed number of tasks.
//! A sink is either *transactional*, and then it is the store itself, or *separate*. An exactly-once
//! separate sink *prepares* its output where readers cannot see it, and returns *tokens* that name it.
//!
//! # What connectors must promise
//!
//! - **S1, atomic commit.** A store commits all entries and dead letters of a transaction, or none.
//!   If the store is also the sink, that includes the records.
//! - **S2, fencing.** A claim settles the open transaction of the task's previous writer, one way or
//!   the other. That writer can never commit again.
//! - **S3, complete load.** A load after a claim shows every entry that was committed before the claim,
//!   unless a later commit has replaced it. By S2, that leaves none of the task's own entries out.
//! - **S4, no silent rollback.** A commit fails if the store has lost the writer's claim or one of its
//!   earlier commits. A later writer notices such a loss if the pipeline's history has recorded it.
//! - **A separate sink** keeps prepared output through a crash. Publishing a token again changes
//!   nothing, whoever does it and when. Discarding spares the given epoch and all later ones.
//! - **A source** resumes with exactly the record that follows a position.
//!
//! # Invariants
//!
//! - **I1.** The stored checkpoint describes exactly the committed output. `task::writer` writes whole
//!   bundles, and commits each bundle's position and state changes together with its records.
//! - **I2.** At most one writer can commit a split's position. S2 ensures this within a generation. A
//!   task runs only in the newest generation, and a new generation first fences all tasks.
//! - **I3.** A writer starts from the stored checkpoint and from nothing else. After any error, also
//!   after a commit of unknown outcome, `task::runner` drops it with everything that it has read.
//!
//! For a replay the source is the dead letters, and the checkpoint says which of them were replayed.
//! It has a claim of its own, and needs no generation.
//!
//! # Why a crash loses and repeats nothing
//!
//! | A crash during | Leaves | And the next writer |
//! |---|---|---|
//! | Recovery | No new output | Recovers again |
//! | Write, flush or prepare | An open transaction, or hidden output without stored tokens | Aborts or discards that output, and reads the same records again |
//! | The commit | One of the two neighbouring cases, by S1 | Learns which one from its load, by S2 and S3 |
//! | Publishing, or deleting the tokens | The new checkpoint, perhaps with tokens | Publishes those tokens, and reads on after the checkpoint |
//!
//! A separate sink that cannot hide its output shows it at the flush. A crash between the flush and
//! the commit then repeats records, so such a sink delivers at least once.

pub(crate) mod backfill;
pub(crate) mod generation;
pub(crate) mod history;
pub(crate) mod lineage;
pub(crate) mod pending_checkpoint;
mod rename;
pub(crate) mod separate_sink;
pub(crate) mod start_positions;

use std::sync::Arc;

use shardgate_api::{
    AnySink, CheckpointLog, Claim, DeadLetter, Entry, Error, Holder, Offered, Record, Rejected,
    Result, Transaction, WriteSize, WriterId,
};

use self::history::{History, Past};
use self::separate_sink::{SeparateSink, discard_before, publish};
use crate::Pipeline;
use crate::checkpoint::format::{LastWriter, Phase, Prepared, REPLAY, Stored};
use crate::checkpoint::loader::{Checkpoints, Loader};
use crate::transform::dead_letter;

/// A transaction with this many bytes of records commits without waiting for the interval.
const TRANSACTION_BYTES: usize = 64 << 20;

/// The first step of recovery: the previous writer is fenced, and the checkpoints are being loaded.
pub(crate) struct Claimed {
    task: u32,
    past: Past,
    transaction: Box<dyn Transaction>,
    pub log: Box<dyn CheckpointLog>,
    pub loader: Loader,
}

/// A writer that may continue from `checkpoints`.
pub(crate) struct Recovered {
    pub committer: Committer,
    pub checkpoints: Checkpoints,
    /// Yields the entries that any task commits from now on.
    pub log: Box<dyn CheckpointLog>,
}

/// Why a task may not run on the checkpoints that it has loaded.
pub(crate) enum Refused {
    /// The newest generation is not ready, or belongs to another definition of the pipeline.
    WrongGeneration,
    /// This worker's variables name another source or sink than those of the other workers.
    WrongVariables(Error),
}

/// Fences the previous writer of `task`, which is [`REPLAY`] for a replay of dead letters.
pub(crate) async fn claim(pipeline: &Pipeline, task: u32) -> Result<Claimed> {
    // The history is read before the claim, so by S3 the load must show every commit that it knows.
    let past = pipeline.history.recall().await?;
    let holder = if task == REPLAY { Holder::Replay } else { Holder::Task(task) };
    let Claim { transaction, mut log, .. } = pipeline.store.claim(holder).await?;
    Ok(Claimed { task, past, transaction, loader: Loader::new(&mut *log), log })
}

impl Claimed {
    /// Loads the checkpoints up to the claim, checks them, and finishes the previous writer's last
    /// commit. `record_run` notes in the history that the pipeline has run.
    pub(crate) async fn recover(
        self,
        pipeline: &Pipeline,
        record_run: impl Future<Output = Result<()>>,
    ) -> Result<Result<Recovered, Refused>> {
        let Self { task, past, transaction, mut log, loader } = self;
        let checkpoints = loader.complete(&mut *log).await?;
        if task == REPLAY {
            // A replay owns no split, so it needs no generation of its own.
            pipeline.check_replay(&past, &checkpoints).await?;
        } else {
            let newest = match checkpoints.newest() {
                Some((_, Phase::Ready, newest)) if pipeline.matches(newest) => newest,
                _ => return Ok(Err(Refused::WrongGeneration)),
            };
            if let Err(error) = pipeline.check_expansion(newest) {
                return Ok(Err(Refused::WrongVariables(error)));
            }
            pipeline.check_epochs(&past, &checkpoints).await?;
        }
        if checkpoints.newest().is_some() {
            record_run.await?;
        }
        let committer = Committer::open(pipeline, task, transaction, &checkpoints).await?;
        Ok(Ok(Recovered { committer, checkpoints, log }))
    }
}

/// Writes and commits for one task. After any error, only [`close`](Self::close) may be called (I3).
pub(crate) struct Committer {
    task: u32,
    generation: u32,
    /// Rises with each writer and each commit. Its first value labels this writer's hidden output.
    /// The history keeps a copy of the latest, so that lost commits are noticed.
    epoch: u64,
    /// `None` if the sink's output is restored together with its checkpoints, and needs no such check.
    history: Option<Arc<dyn History>>,
    transaction: Box<dyn Transaction>,
    separate: Option<SeparateSink>,
    transaction_bytes: usize,
}

impl Committer {
    async fn open(
        pipeline: &Pipeline,
        task: u32,
        mut transaction: Box<dyn Transaction>,
        checkpoints: &Checkpoints,
    ) -> Result<Self> {
        let generation = checkpoints.newest().map_or(0, |(number, ..)| number);
        // This output precedes ours, so it must become visible first. It includes the output of all
        // tasks of earlier generations, so none of their tokens is deleted below before it is published.
        let tokens = checkpoints.tokens_to_publish(task, pipeline.sink.replaces_when_published());
        publish(&pipeline.sink, &tokens).await.map_err(|error| match task {
            REPLAY => error.context(
                "an interrupted replay must first be finished, by one with the sink that it had",
            ),
            _ => error,
        })?;

        let (epoch, mut separate) = (checkpoints.next_epoch(task), None);
        if let AnySink::Separate(sink) = &pipeline.sink {
            // Each task also cleans up after some of the tasks that no longer exist.
            let is_ours =
                |other: u32| other == task || other != REPLAY && other % pipeline.tasks == task;
            let published = checkpoints.prepared.keys().filter(|(owner, _)| is_ours(*owner));
            let mut entries: Vec<_> = published.map(|place| Stored::unprepared(*place)).collect();
            let states = &checkpoints.sink_states;
            let writer = LastWriter { epoch, sink: states.get(&task).cloned() };
            entries.push(Stored::Writer(task, writer).encode());
            transaction.commit(entries).await?;

            // That commit proves that our claim holds. So whatever earlier epochs still hide was never
            // committed, and never can be.
            separate = Some(SeparateSink::open(sink, WriterId::new(task, epoch), states).await?);
            for &other in checkpoints.epochs.keys().filter(|other| is_ours(**other)) {
                discard_before(&**sink, WriterId::new(other, checkpoints.next_epoch(other))).await;
            }
        }
        let history = pipeline.counts_commits().then(|| Arc::clone(&pipeline.history));
        Ok(Self { task, generation, epoch, history, transaction, separate, transaction_bytes: 0 })
    }

    /// Writes records that take `bytes` of memory, and returns the rejected ones with their indexes.
    /// Without `keeps_dead_letters`, the caller must not commit after a rejection.
    pub(crate) async fn write(
        &mut self,
        records: Vec<Record>,
        bytes: usize,
        keeps_dead_letters: bool,
    ) -> Result<Vec<(usize, Rejected)>> {
        if let Some(separate) = &mut self.separate {
            return separate.write(&records, keeps_dead_letters).await;
        }
        self.transaction_bytes += bytes;
        self.transaction.write(records).await
    }

    /// Like [`write`](Self::write), but the sink may ask for a commit first.
    pub(crate) async fn offer(
        &mut self,
        records: Vec<Record>,
        bytes: usize,
        keeps_dead_letters: bool,
    ) -> Result<Offered> {
        if self.separate.is_some() {
            return self.write(records, bytes, keeps_dead_letters).await.map(Offered::Written);
        }
        self.transaction_bytes += bytes;
        self.transaction.offer(records).await
    }

    pub(crate) async fn write_dead_letters(&mut self, letters: Vec<DeadLetter>) -> Result<()> {
        if let Some(separate) = &mut self.separate {
            separate.hold_dead_letters(letters);
            return Ok(());
        }
        self.transaction_bytes += letters.iter().map(dead_letter::memory).sum::<usize>();
        self.transaction.set_aside(letters).await
    }

    pub(crate) fn write_size(&self) -> WriteSize {
        self.separate.as_ref().map(|separate| separate.writer.write_size()).unwrap_or_default()
    }

    /// Whether so much was written that the commit should not wait for the interval.
    pub(crate) fn wants_commit(&self) -> bool {
        self.transaction_bytes >= TRANSACTION_BYTES
            || self.transaction.wants_commit()
            || self.separate.as_ref().is_some_and(SeparateSink::wants_commit)
    }

    /// Waits until the sink has acknowledged every record. Only the result can commit, and it borrows
    /// the committer. So a commit without a flush, or a write during a commit, does not compile.
    pub(crate) async fn flush(&mut self) -> Result<Flushed<'_>> {
        match &mut self.separate {
            Some(separate) => separate.writer.flush().await,
            None => self.transaction.flush().await,
        }?;
        Ok(Flushed(self))
    }

    /// Aborts the open transaction, so that consumers need not wait for the next claim to do that.
    pub(crate) async fn close(self) {
        drop(self.separate);
        self.transaction.close().await;
    }
}

/// A committer whose records have all been acknowledged.
pub(crate) struct Flushed<'a>(&'a mut Committer);

impl Flushed<'_> {
    /// Commits the output together with `checkpoint` (I1), and then makes the output visible.
    pub(crate) async fn commit(self, mut checkpoint: Vec<Entry>) -> Result<()> {
        let Committer {
            task,
            generation,
            epoch,
            history,
            transaction,
            separate,
            transaction_bytes,
        } = self.0;
        let mut tokens = Vec::new();
        if let Some(separate) = separate {
            tokens = separate.writer.prepare().await?;
            for (index, token) in (0..).zip(tokens.iter().cloned()) {
                let prepared = Prepared { generation: *generation, token };
                checkpoint.push(Stored::Prepared((*task, index), prepared).encode());
            }
            separate.release_dead_letters(&mut **transaction).await?;
        }
        if history.is_some() {
            *epoch = epoch.saturating_add(1);
            let sink = separate.as_ref().and_then(|separate| separate.writer.state());
            checkpoint.push(Stored::Writer(*task, LastWriter { epoch: *epoch, sink }).encode());
        }

        // The commit point. Before it, recovery undoes everything. After it, recovery finishes everything.
        transaction.commit(checkpoint).await?;

        *transaction_bytes = 0;
        if let Some(history) = history {
            history.record_commit(*task, *epoch);
        }
        if let Some(SeparateSink { sink, id, .. }) = separate
            && !tokens.is_empty()
        {
            sink.publish(&tokens).await?;
            let places = (0..tokens.len() as u32).map(|index| (*task, index));
            transaction.commit(places.map(Stored::unprepared).collect()).await?;
            // A previous writer that was frozen may have woken up and prepared more output.
            discard_before(&**sink, *id).await;
        }
        Ok(())
    }
}
