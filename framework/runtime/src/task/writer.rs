//! Writes a task's bundles to the committer, and decides when to flush and commit.

use std::sync::PoisonError;
use std::time::Duration;

use shardgate_api::{Error, Offered, Rejected, Result, SplitId};
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use crate::status::dead_letters::DeadLetterCounts;
use crate::task::attempt::Task;
use crate::task::buffer::{Bundle, FLUSH_BYTES, Held};
use crate::task::bundler::{HELD_BACK, SinkRejection};
use crate::transform::dead_letter::to_dead_letter;
use crate::transform::output::{Original, RejectedRecord, Rejecter};

/// Written records count against the buffer's memory budget until they are flushed. This limit and
/// [`FLUSH_BYTES`] free that memory early when the commit interval is long.
const FLUSH_AFTER: Duration = Duration::from_millis(250);

/// When a task stops, a slow sink gets this long for the records in the buffer. The rest is read again.
const DRAIN_TIME: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Unflushed {
    held: Vec<Held>,
    bytes: usize,
    pub due: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Counts {
    records: usize,
    letters: DeadLetterCounts,
}

impl Task<'_> {
    /// Writes a bundle, together with the bundles that are waiting behind it. Each write may cost a round
    /// trip.
    pub(super) async fn write(&mut self, first: (Bundle, Held)) -> Result<()> {
        let (mut bytes, mut bundles) = (0, Vec::new());
        let (mut next, size) = (Some(first), self.committer.write_size());
        let (mut records, linger_until) = (0, Instant::now() + size.linger);
        while let Some((bundle, held)) = next {
            bytes += held.bytes;
            if !bundle.output.is_empty() {
                self.unflushed.bytes += held.bytes;
                self.unflushed.due.get_or_insert(Instant::now() + FLUSH_AFTER);
                self.unflushed.held.push(held);
            }
            records += bundle.output.records.len();
            bundles.push(bundle);
            next = if bytes >= size.max_bytes.min(FLUSH_BYTES) || records >= size.max_records {
                None
            } else if records > 0 && bytes < size.enough_bytes && Instant::now() < linger_until {
                timeout_at(linger_until, self.buffered.recv()).await.ok().flatten()
            } else {
                self.buffered.try_recv().ok()
            };
        }
        self.deliver(&mut bundles, bytes).await?;

        let mut rate = Ok(());
        for Bundle { split, output, progress } in bundles {
            let (error_rate, most) =
                (&self.context.error_rate, self.context.pipeline.max_rejected_share);
            let error_rate = || error_rate.lock().unwrap_or_else(PoisonError::into_inner);
            rate = rate.and(error_rate().note(output.passed, output.letters.len(), most));
            self.write_dead_letters(&split, output.letters).await?;
            if progress.end.is_some() {
                info!(split = &*split.name, stream = &*split.stream, "read to its end");
            }
            if let Some((backfill, share)) = self.backfill.as_mut().zip(progress.share_done) {
                backfill.advance(&split, share);
            }
            self.lag().written(&split, &progress);
            self.pending.written(split, progress, Instant::now());
        }
        // If too many records were rejected, commit first, so that the operator can read the dead
        // letters.
        if rate.is_err() || self.committer.wants_commit() {
            self.commit().await?;
        } else if self.unflushed.bytes >= FLUSH_BYTES {
            self.flush().await?;
        }
        rate
    }

    /// Writes the bundles' records. A record that the sink rejects is added to its bundle's dead
    /// letters.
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
        let count = records.len();
        self.status.note_topics(&records);
        let keeps_letters = self.context.pipeline.keeps_dead_letters;
        let refused = loop {
            match self.committer.offer(records, bytes, keeps_letters).await? {
                Offered::Written(refused) => break refused,
                Offered::CommitFirst(returned) => records = returned,
            }
            // These bundles are not in the pending checkpoint yet, and their memory stays in use.
            let unflushed = std::mem::take(&mut self.unflushed);
            self.commit().await?;
            self.unflushed = unflushed;
        };
        self.uncommitted.records += count;
        for (index, Rejected { record, reason, .. }) in refused {
            let which = starts.partition_point(|start| *start <= index) - 1;
            let Bundle { split, output, .. } = &mut bundles[which];
            if !keeps_letters {
                return Err(self.refuse(split, SinkRejection { origin: record.origin, reason }));
            }
            let original = output.originals.get(index - starts[which]).cloned();
            let original = original.unwrap_or(Original::of_source(record));
            output.letters.push(RejectedRecord { original, by: Rejecter::Sink, reason });
            output.passed = output.passed.saturating_sub(1);
            self.uncommitted.records = self.uncommitted.records.saturating_sub(1);
        }
        Ok(())
    }

    async fn write_dead_letters(
        &mut self,
        split: &SplitId,
        letters: Vec<RejectedRecord>,
    ) -> Result<()> {
        let Some(first) = letters.first() else { return Ok(()) };
        if self.context.log_throttle.should_log(&Error::reject("dead letters")) {
            warn!(split = &*split.name, reason = ?first.reason, "sending records to the dead-letter queue");
        }
        let now = (self.context.pipeline.clock)();
        letters.iter().for_each(|letter| self.uncommitted.letters.add(&letter.reason, 1, now));
        let to_dead_letter =
            |letter| to_dead_letter(letter, &self.context.pipeline, self.status.number, split);
        let letters = letters.into_iter().map(to_dead_letter).collect();
        self.committer.write_dead_letters(letters).await
    }

    /// Returns the error for a record that the sink has rejected in a pipeline without dead letters.
    /// The transaction lacks that record, so it must not commit.
    fn refuse(&mut self, split: &SplitId, rejection: SinkRejection) -> Error {
        if rejection.origin.offset.is_empty() {
            let cause = Error::reject(rejection.reason);
            return self.context.pipeline.undeliverable(HELD_BACK, &cause).context(split);
        }
        self.rejections_by_sink.insert(split.clone(), rejection);
        Error::retry(format!("{split}: the sink refused a record; committing those before it"))
    }

    pub(super) async fn flush(&mut self) -> Result<()> {
        self.committer.flush().await?;
        self.unflushed = Unflushed::default();
        self.show_share_done();
        Ok(())
    }

    pub(super) async fn commit(&mut self) -> Result<()> {
        let started = Instant::now();
        let (mut commit, checkpoint) = self.pending.begin(started);
        let flushed = self.committer.flush().await?;
        self.unflushed = Unflushed::default();
        flushed.commit(checkpoint).await?;
        self.notifier.note(std::mem::take(&mut commit.positions));
        commit.succeeded(Instant::now());
        self.lag().committed();
        self.show_share_done();
        self.metrics.commit_duration.record(started.elapsed());
        let Counts { records, letters } = std::mem::take(&mut self.uncommitted);
        self.metrics.records_committed.increment(records as u64);
        self.metrics.dead_letters.increment(letters.total());
        self.status.note_dead_letters(&letters);
        Ok(())
    }

    pub(super) async fn commit_what_was_read(&mut self, stop: &CancellationToken) -> Result<()> {
        self.readers.shutdown().await;
        let (started, is_slow) =
            (Instant::now(), self.committer.write_size().max_records < usize::MAX);
        while !(is_slow && stop.is_cancelled() && started.elapsed() > DRAIN_TIME)
            && let Ok(first) = self.buffered.try_recv()
        {
            self.write(first).await?;
            if is_slow && self.pending.due().is_some_and(|due| due <= Instant::now()) {
                self.commit().await?;
            }
        }
        while self.pending.has_work() {
            self.commit().await?;
        }
        self.notifier.finish().await;
        Ok(())
    }
}
