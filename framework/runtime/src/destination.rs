//! Where a task's output goes, and the order of a commit's steps.
//!
//! G1 with a transactional sink: records, letters and checkpoint are one transaction.
//!
//! G1 with a separate sink: flush; prepare; commit the checkpoint with the letters and the tokens;
//! publish; delete the tokens. A token that is stored may be unpublished, so a task publishes what
//! it finds before it writes. Each writer has an epoch that was committed after that, so whatever
//! lower epochs still hide was never committed, and never can be.

use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use shardgate_api::{
    AnySink, DeadLetter, Entry, Error, Record, Rejected, Result, Sink, Transaction, Writer,
    WriterId, Written,
};
use tracing::warn;

use crate::snapshot::Snapshot;
use crate::stored::{LastWriter, Prepared, REPLAY, Stored};
use crate::{History, Pipeline, letters};

/// A transaction with this many bytes of records commits without waiting for the interval.
const TRANSACTION_BYTES: usize = 64 << 20;

/// So does a separate sink with this many bytes of letters. They wait in memory, so that the
/// store's transaction does not stay open while the sink fills or uploads.
pub(crate) const LETTER_BYTES: usize = 4 << 20;

/// The first commit interval after a restart.
const FIRST_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) struct Destination {
    transaction: Box<dyn Transaction>,
    separate: Option<Separate>,
    counter: Option<CommitCounter>,
    /// Of the records in `transaction`, or else of the letters that wait.
    bytes: usize,
}

/// Raises the task's epoch with each commit, so that a store which has lost commits can be told.
struct CommitCounter {
    history: Arc<dyn History>,
    task: u32,
    epoch: u64,
}

struct Separate {
    sink: Arc<dyn Sink>,
    id: WriterId,
    generation: u32,
    writer: Box<dyn Writer>,
    letters: Vec<DeadLetter>,
}

/// Shows committed output.
pub(crate) async fn publish(sink: &AnySink, tokens: &[Value]) -> Result<()> {
    match sink {
        _ if tokens.is_empty() => Ok(()),
        AnySink::Separate(sink) => sink.publish(tokens).await,
        AnySink::Transactional(_) => Err(Error::fail(
            "the former sink has committed output that it has not published yet. Run the pipeline \
             with that sink once, or reset its offsets",
        )),
    }
}

/// What stays is hidden, so a failure need not stop the task.
async fn discard_before(sink: &dyn Sink, id: WriterId) {
    if let Err(error) = sink.discard_before(id).await {
        warn!(%error, "cannot delete what earlier runs have left unfinished");
    }
}

impl Destination {
    /// Finishes what `snapshot`, which was loaded under `transaction`'s claim, shows as unfinished.
    pub(crate) async fn open(
        pipeline: &Pipeline,
        task: u32,
        generation: u32,
        mut transaction: Box<dyn Transaction>,
        snapshot: &Snapshot,
    ) -> Result<Self> {
        // Any task of an earlier generation may have had this one's splits.
        let found = snapshot.prepared.iter().filter(|((owner, _), output)| {
            *owner == task || *owner != REPLAY && task != REPLAY && output.generation < generation
        });
        let tokens: Vec<_> = found.map(|(_, output)| output.token.clone()).collect();
        publish(&pipeline.sink, &tokens).await?;
        let next = |task| snapshot.epochs.get(&task).map_or(1, |last| last.saturating_add(1));
        let counter = pipeline.counts_commits().then(|| CommitCounter {
            history: Arc::clone(&pipeline.history),
            task,
            epoch: next(task),
        });
        let AnySink::Separate(sink) = &pipeline.sink else {
            return Ok(Self { transaction, separate: None, counter, bytes: 0 });
        };

        // Each task also tidies up after some of those that no longer exist.
        let is_ours =
            |other: u32| other == task || other != REPLAY && other % pipeline.tasks == task;
        let id = WriterId::new(task, next(task));
        let published = snapshot.prepared.keys().filter(|(owner, _)| is_ours(*owner));
        let mut entries: Vec<_> = published.map(|place| Stored::unprepared(*place)).collect();
        entries.push(Stored::Writer(task, LastWriter { epoch: id.epoch }).encode());
        transaction.commit(entries).await?;

        let writer = sink.open(id).await?;
        for &other in snapshot.epochs.keys().filter(|other| is_ours(**other)) {
            discard_before(&**sink, WriterId::new(other, next(other))).await;
        }
        let (sink, letters) = (Arc::clone(sink), Vec::new());
        let separate = Some(Separate { sink, id, generation, writer, letters });
        Ok(Self { transaction, separate, counter, bytes: 0 })
    }

    /// Each commit of a separate sink may make files, so it does not start as low.
    pub(crate) fn first_interval(&self, configured: Duration) -> Duration {
        if self.separate.is_some() { FIRST_INTERVAL.max(configured / 16) } else { FIRST_INTERVAL }
    }

    /// Writes records that take `bytes`. Returns the rejected ones with their indexes. Unless it
    /// `goes_on`, nothing may be committed after one, and later ones are kept from the sink.
    pub(crate) async fn write(
        &mut self,
        records: Vec<Record>,
        bytes: usize,
        goes_on: bool,
    ) -> Result<Vec<(usize, Rejected)>> {
        let Some(Separate { writer, .. }) = &mut self.separate else {
            self.bytes += bytes;
            return self.transaction.write(records).await;
        };
        let (mut rejected, mut next) = (Vec::new(), 0);
        while next < records.len() && (goes_on || rejected.is_empty()) {
            let (index, reason) = match writer.write(&records[next..]).await? {
                Written::All => break,
                Written::Until(index, reason) if index < records.len() - next => {
                    (next + index, reason)
                }
                _ => {
                    return Err(Error::fail(
                        "the sink has rejected a record that it was not given",
                    ));
                }
            };
            rejected.push((index, Rejected::new(records[index].clone(), reason)));
            next = index + 1;
        }
        Ok(rejected)
    }

    pub(crate) async fn set_aside(&mut self, letters: Vec<DeadLetter>) -> Result<()> {
        let Some(separate) = &mut self.separate else {
            self.bytes += letters.iter().map(letters::memory).sum::<usize>();
            return self.transaction.set_aside(letters).await;
        };
        for mut letter in letters {
            letters::detach(&mut letter);
            self.bytes += letters::memory(&letter);
            separate.letters.push(letter);
        }
        Ok(())
    }

    pub(crate) fn wants_commit(&self) -> bool {
        match &self.separate {
            Some(separate) => self.bytes >= LETTER_BYTES || separate.writer.wants_commit(),
            None => self.bytes >= TRANSACTION_BYTES,
        }
    }

    pub(crate) async fn flush(&mut self) -> Result<()> {
        match &mut self.separate {
            Some(separate) => separate.writer.flush().await,
            None => self.transaction.flush().await,
        }
    }

    /// Commits what was written and flushed, and makes it visible.
    pub(crate) async fn commit(&mut self, mut checkpoint: Vec<Entry>) -> Result<()> {
        self.bytes = 0;
        let mut tokens = Vec::new();
        if let Some(Separate { id, generation, writer, letters, .. }) = &mut self.separate {
            tokens = writer.prepare().await?;
            for (index, token) in (0..).zip(tokens.iter().cloned()) {
                let prepared = Prepared { generation: *generation, token };
                checkpoint.push(Stored::Prepared((id.task, index), prepared).encode());
            }
            if !letters.is_empty() {
                self.transaction.set_aside(std::mem::take(letters)).await?;
            }
        }
        if let Some(CommitCounter { task, epoch, .. }) = &mut self.counter {
            *epoch = epoch.saturating_add(1);
            checkpoint.push(Stored::Writer(*task, LastWriter { epoch: *epoch }).encode());
        }
        self.transaction.commit(checkpoint).await?;
        if let Some(CommitCounter { history, task, epoch }) = &self.counter {
            history.record_commit(*task, *epoch);
        }
        if let Some(Separate { sink, id, .. }) = &self.separate
            && !tokens.is_empty()
        {
            sink.publish(&tokens).await?;
            let places = (0..tokens.len() as u32).map(|index| (id.task, index));
            self.transaction.commit(places.map(Stored::unprepared).collect()).await?;
            // An earlier writer that was frozen may have woken since.
            discard_before(&**sink, *id).await;
        }
        Ok(())
    }

    pub(crate) async fn close(self) {
        drop(self.separate);
        self.transaction.close().await;
    }
}
