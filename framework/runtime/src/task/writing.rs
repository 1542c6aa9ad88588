//! The task's side of the transaction: bundles in, flushes and commits.

use std::sync::PoisonError;
use std::time::Duration;

use shardgate_api::{Error, Rejected, Result, SplitId};
use tokio::time::Instant;
use tracing::{info, warn};

use super::Task;
use crate::conveyor::{Refusal, stopped_by_timer};
use crate::hold::{Bundle, Held};
use crate::letters::seal;
use crate::output::{Letter, Original, Output, Rejecter};

/// Written records count against the hold budget until a flush. These two limits keep a long
/// commit interval from tying the budget up.
const FLUSH_BYTES: usize = 8 << 20;
const FLUSH_AFTER: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct Unflushed {
    held: Vec<Held>,
    bytes: usize,
    pub due: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Counts {
    records: usize,
    letters: usize,
}

impl Task<'_> {
    pub(super) async fn write(&mut self, bundle: Bundle, held: Held) -> Result<()> {
        let Bundle { split, output, progress } = bundle;
        let (bytes, has_output) = (held.bytes, !output.is_empty());
        let (passed, rejected) = self.deliver(&split, output).await?;
        if has_output {
            self.unflushed.held.push(held);
            self.unflushed.bytes += bytes;
            self.unflushed.due.get_or_insert(Instant::now() + FLUSH_AFTER);
        }
        if progress.end.is_some() {
            info!(split = &*split.name, stream = &*split.stream, "read to its end");
        }
        self.lag().written(&split, &progress);
        self.cycle.written(split, progress, bytes, Instant::now());

        let rate = (self.shared.rejections.lock().unwrap_or_else(PoisonError::into_inner)).note(
            passed,
            rejected,
            self.shared.pipeline.max_rejected_share,
        );
        if rate.is_err() {
            // The letters are the evidence.
            self.commit().await?;
        } else if self.unflushed.bytes >= FLUSH_BYTES {
            self.flush().await?;
        }
        rate
    }

    /// Writes records and dead letters. Returns how many records passed, and how many did not.
    async fn deliver(&mut self, split: &SplitId, output: Output) -> Result<(usize, usize)> {
        let Output { records, originals, mut letters, mut passed, .. } = output;
        let pipeline = &self.shared.pipeline;
        self.uncommitted.records += records.len();
        self.status.note_topics(&records);
        let refused =
            if records.is_empty() { Vec::new() } else { self.writer.write(records).await? };
        for (index, Rejected { record, reason, .. }) in refused {
            if !pipeline.keeps_dead_letters {
                return Err(self.refuse(split, Refusal { origin: record.origin, reason }));
            }
            let original =
                originals.get(index).cloned().unwrap_or(Original { record, made_by: None });
            letters.push(Letter { original, by: Rejecter::Sink, reason });
            (passed, self.uncommitted.records) = (passed - 1, self.uncommitted.records - 1);
        }

        let rejected = letters.len();
        if let Some(first) = letters.first() {
            if self.shared.repeats.is_news(&Error::reject("dead letters")) {
                warn!(split = &*split.name, reason = ?first.reason, "setting records aside as dead letters");
            }
            let letters =
                letters.into_iter().map(|letter| seal(letter, pipeline, self.status.number, split));
            self.writer.set_aside(letters.collect()).await?;
            self.uncommitted.letters += rejected;
        }
        Ok((passed, rejected))
    }

    /// The transaction lacks a record, and must not commit.
    fn refuse(&mut self, split: &SplitId, refusal: Refusal) -> Error {
        if refusal.origin.offset.is_empty() {
            return stopped_by_timer(Error::reject(refusal.reason)).context(split);
        }
        self.refusals.insert(split.clone(), refusal);
        Error::retry(format!("{split}: the sink refused a record; committing those before it"))
    }

    pub(super) async fn flush(&mut self) -> Result<()> {
        self.writer.flush().await?;
        self.unflushed = Unflushed::default();
        Ok(())
    }

    pub(super) async fn commit(&mut self) -> Result<()> {
        let started = Instant::now();
        let (commit, checkpoint) = self.cycle.begin(started);
        self.flush().await?;
        self.writer.commit(checkpoint).await?;
        self.cycle.committed(commit, Instant::now());
        self.lag().committed();
        self.metrics.commit_duration.record(started.elapsed());
        let Counts { records, letters } = std::mem::take(&mut self.uncommitted);
        self.metrics.records_committed.increment(records as u64);
        self.metrics.dead_letters.increment(letters as u64);
        Ok(())
    }

    pub(super) async fn commit_what_was_read(&mut self) -> Result<()> {
        self.readers.shutdown().await;
        while let Ok((bundle, held)) = self.outlet.try_recv() {
            self.write(bundle, held).await?;
        }
        while self.cycle.has_work() {
            self.commit().await?;
        }
        Ok(())
    }
}
