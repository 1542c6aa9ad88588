//! The task's side of the transaction: bundles in, flushes and commits.

use std::sync::PoisonError;
use std::time::Duration;

use shardgate_api::{Error, Rejected, Result, SplitId};
use tokio::time::Instant;
use tracing::{info, warn};

use super::Task;
use crate::conveyor::{HELD_BACK, Refusal};
use crate::hold::{Bundle, Held};
use crate::letters::seal;
use crate::output::{Letter, Original, Rejecter};

/// Written records count against the hold budget until a flush. These two limits keep a long
/// commit interval from tying the budget up.
const FLUSH_BYTES: usize = 8 << 20;
const FLUSH_AFTER: Duration = Duration::from_millis(250);

/// Small bundles are written together, up to this size: a write may cost the sink a round trip.
const WRITE_BYTES: usize = 1 << 20;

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
    /// Writes a bundle, and those that wait behind it.
    pub(super) async fn write(&mut self, first: (Bundle, Held)) -> Result<()> {
        let (mut bytes, mut bundles) = (0, Vec::new());
        let mut next = Some(first);
        while let Some((bundle, held)) = next {
            bytes += held.bytes;
            if !bundle.output.is_empty() {
                self.unflushed.bytes += held.bytes;
                self.unflushed.due.get_or_insert(Instant::now() + FLUSH_AFTER);
                self.unflushed.held.push(held);
            }
            bundles.push(bundle);
            next = if bytes < WRITE_BYTES { self.outlet.try_recv().ok() } else { None };
        }
        self.deliver(&mut bundles, bytes).await?;

        let mut rate = Ok(());
        for Bundle { split, output, progress } in bundles {
            let (rejections, most) =
                (&self.shared.rejections, self.shared.pipeline.max_rejected_share);
            let rejections = || rejections.lock().unwrap_or_else(PoisonError::into_inner);
            rate = rate.and(rejections().note(output.passed, output.letters.len(), most));
            self.set_aside(&split, output.letters).await?;
            if progress.end.is_some() {
                info!(split = &*split.name, stream = &*split.stream, "read to its end");
            }
            self.lag().written(&split, &progress);
            self.cycle.written(split, progress, Instant::now());
        }
        // Where too many were rejected, the letters are the evidence.
        if rate.is_err() || self.destination.wants_commit() {
            self.commit().await?;
        } else if self.unflushed.bytes >= FLUSH_BYTES {
            self.flush().await?;
        }
        rate
    }

    /// Takes the bundles' records and writes them. Those that the sink rejects join their letters.
    async fn deliver(&mut self, bundles: &mut [Bundle], bytes: usize) -> Result<()> {
        let (mut records, mut starts) = (Vec::new(), Vec::new());
        for Bundle { output, .. } in &mut *bundles {
            starts.push(records.len());
            if records.is_empty() {
                records = std::mem::take(&mut output.records);
            }
            records.append(&mut output.records);
        }
        if records.is_empty() {
            return Ok(());
        }
        self.uncommitted.records += records.len();
        self.status.note_topics(&records);
        let keeps_letters = self.shared.pipeline.keeps_dead_letters;
        let refused = self.destination.write(records, bytes, keeps_letters).await?;
        for (index, Rejected { record, reason, .. }) in refused {
            let which = starts.partition_point(|start| *start <= index) - 1;
            let Bundle { split, output, .. } = &mut bundles[which];
            if !keeps_letters {
                return Err(self.refuse(split, Refusal { origin: record.origin, reason }));
            }
            let original = output.originals.get(index - starts[which]).cloned();
            let original = original.unwrap_or(Original::of_source(record));
            output.letters.push(Letter { original, by: Rejecter::Sink, reason });
            output.passed = output.passed.saturating_sub(1);
            self.uncommitted.records = self.uncommitted.records.saturating_sub(1);
        }
        Ok(())
    }

    async fn set_aside(&mut self, split: &SplitId, letters: Vec<Letter>) -> Result<()> {
        let Some(first) = letters.first() else { return Ok(()) };
        if self.shared.repeats.is_news(&Error::reject("dead letters")) {
            warn!(split = &*split.name, reason = ?first.reason, "setting records aside as dead letters");
            self.metrics
                .remember(&Error::reject("records were set aside; `shardgate dlq show` says why"));
        }
        self.uncommitted.letters += letters.len();
        let seal = |letter| seal(letter, &self.shared.pipeline, self.status.number, split);
        let letters = letters.into_iter().map(seal).collect();
        self.destination.set_aside(letters).await
    }

    /// The transaction lacks a record, and must not commit.
    fn refuse(&mut self, split: &SplitId, refusal: Refusal) -> Error {
        if refusal.origin.offset.is_empty() {
            let cause = Error::reject(refusal.reason);
            return self.shared.pipeline.undeliverable(HELD_BACK, &cause).context(split);
        }
        self.refusals.insert(split.clone(), refusal);
        Error::retry(format!("{split}: the sink refused a record; committing those before it"))
    }

    pub(super) async fn flush(&mut self) -> Result<()> {
        self.destination.flush().await?;
        self.unflushed = Unflushed::default();
        Ok(())
    }

    pub(super) async fn commit(&mut self) -> Result<()> {
        let started = Instant::now();
        let (mut commit, checkpoint) = self.cycle.begin(started);
        self.flush().await?;
        self.destination.commit(checkpoint).await?;
        self.herald.note(std::mem::take(&mut commit.positions));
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
        while let Ok(first) = self.outlet.try_recv() {
            self.write(first).await?;
        }
        while self.cycle.has_work() {
            self.commit().await?;
        }
        self.herald.finish().await;
        Ok(())
    }
}
