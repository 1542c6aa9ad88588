//! Runs a split's batches through its chain of transforms, and cuts the output into bundles for the
//! buffer.
//!
//! G4: a bundle holds everything that the chain has produced since the last bundle, and the position of
//! the last record that went in. Output from a timer forms a bundle too, and waits in the same queue.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use shardgate_api::{Batch, Clock, EndPoint, Error, ErrorKind, Origin, Record, Rejected, Result};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::sleep;

use crate::protocol::lineage::Released;
use crate::protocol::pending_checkpoint::Progress;
use crate::status::task::{FailedRecord, TaskMetrics};
use crate::task::buffer::{BufferSender, Bundle, Room};
use crate::task::context::PipelineContext;
use crate::transform::chain::{BUNDLE_BYTES, Chain, Job, TurnEnd};

/// Timers use the wall clock, which can be adjusted during a sleep. So sleep no longer than this at a
/// time.
const MAX_SLEEP_MILLIS: i64 = 10_000;

const CHAIN_IS_HERE: &str = "the bundler is not used during a turn, or after a cancelled one";

/// Names output that has no position in the source, in error messages.
pub(crate) const HELD_BACK: &str = "what a transform held back";

/// A record whose output the sink has refused, in a pipeline without dead letters.
///
/// The transaction already holds later records by then. So the task recovers, and the bundler stops
/// just before this record when it is read again.
#[derive(Clone)]
pub(crate) struct SinkRejection {
    pub origin: Origin,
    pub reason: String,
}

pub(crate) struct Bundler {
    /// The split, and its position after the last bundle that entered the buffer.
    pub at: Released,
    /// `None` while another thread runs a turn of the chain.
    pub chain: Option<Box<Chain>>,
    pub rejection: Option<SinkRejection>,
    pub end_point: Option<Arc<EndPoint>>,
    pub context: Arc<PipelineContext>,
    pub buffer: BufferSender,
    pub metrics: TaskMetrics,
    pub open: OpenBundle,
    /// See [`WriteSize::max_records`](shardgate_api::WriteSize::max_records).
    pub max_records: usize,
}

/// The parts of the next bundle other than the chain's output.
#[derive(Default)]
pub(crate) struct OpenBundle {
    progress: Progress,
    /// The last record that went into the bundle. `None` once its batch is finished.
    last: Option<Origin>,
    records_read: usize,
    turn: Option<OwnedSemaphorePermit>,
    room: Option<Room>,
}

impl Bundler {
    pub(crate) fn chain(&mut self) -> &mut Chain {
        self.chain.as_mut().expect(CHAIN_IS_HERE)
    }

    /// Sends the output of a batch to the buffer. After an error, it still sends the output from before
    /// that error.
    pub(crate) async fn process(&mut self, batch: Batch<Value>) -> Result<()> {
        let done = self.load(batch).await;
        self.send_bundle().await.and(done)
    }

    /// Sends the records that the transforms were holding back to the buffer.
    pub(crate) async fn drain(&mut self) -> Result<()> {
        let done = self.drain_chain().await;
        self.send_bundle().await.and(done)
    }

    /// Waits for `work`, and fires the timers that fall due in the meantime. A timer never cancels
    /// `work`.
    pub(crate) async fn fire_timers_during<T>(
        &mut self,
        work: impl Future<Output = T>,
    ) -> Result<T> {
        let mut work = pin!(work);
        while let Some(due) = self.chain().state().next_due(Clock::Wall) {
            let wait = due.saturating_sub((self.context.pipeline.clock)().as_millisecond());
            if wait > 0 {
                let wait = Duration::from_millis(wait.min(MAX_SLEEP_MILLIS).unsigned_abs());
                tokio::select! {
                    biased;
                    done = &mut work => return Ok(done),
                    () = sleep(wait) => continue,
                }
            }
            let fired = self.run(Job::fire_timers()).await;
            self.send_bundle().await.and(fired)?;
            // Timers that are always due must not keep the split from being read.
            if let Some(done) = futures_util::FutureExt::now_or_never(&mut work) {
                return Ok(done);
            }
        }
        Ok(work.await)
    }

    async fn load(&mut self, batch: Batch<Value>) -> Result<()> {
        let Batch { mut records, mut rejected, position, read_through, idle_for, end, .. } = batch;
        if position.is_none() && !(records.is_empty() && rejected.is_none()) {
            return Err(Error::fail("the source returned records without a position"));
        }
        if let Some(SinkRejection { origin, reason }) = &self.rejection
            && let Some(index) = records.iter().position(|record| record.origin == *origin)
        {
            rejected = records.drain(index..).next().map(|record| Rejected::new(record, reason));
        }

        self.chain().read_at = std::time::Instant::now();
        if records.len() > self.max_records {
            let mut rest = records.into_iter();
            while rest.len() > self.max_records {
                self.feed(rest.by_ref().take(self.max_records).collect(), 0).await?;
                self.send_bundle().await?;
            }
            records = rest.collect();
        }
        self.feed(records, batch.retained).await?;
        if let Some(rejected) = rejected {
            let origin = rejected.record.origin.clone();
            self.chain()
                .add_dead_letter(rejected)
                .map_err(|error| self.stopped_at(&origin, &error))?;
            self.open.records_read += 1;
        }

        self.open.last = None;
        self.open.progress = Progress { position, read_through, idle_for, ..Progress::default() };
        if end.is_some() {
            // G3: nothing may follow the end.
            self.drain_chain().await?;
            self.open.progress.end = end;
        } else if batch.reaches_end_point {
            self.drain_chain().await?;
            self.open.progress.finished_at = self.end_point.as_ref().map(|end| end.time);
        }
        self.open.progress.share_done = batch.share_done;
        Ok(())
    }

    /// The records keep at least `retained` bytes in memory.
    async fn feed(&mut self, records: Vec<Record>, retained: usize) -> Result<()> {
        if self.context.pipeline.transforms.is_empty() {
            self.open.last = records.last().map(|record| record.origin.clone());
            self.open.records_read += records.len();
            let now = (self.context.pipeline.clock)().as_millisecond();
            self.chain().set_wall_clock(now);
            self.chain().pass(records, retained);
        } else if !records.is_empty() {
            self.run(Job::feed(records)).await?;
        }
        Ok(())
    }

    async fn drain_chain(&mut self) -> Result<()> {
        if self.chain().state().bytes() == 0 {
            return Ok(());
        }
        self.run(Job::drain()).await
    }

    /// Runs a job in turns, and sends a bundle between them. The last turn's bundle stays open.
    async fn run(&mut self, mut job: Job) -> Result<()> {
        loop {
            let end;
            (job, end) = self.run_turn(job).await;
            match end {
                TurnEnd::Finished => return Ok(()),
                TurnEnd::BundleIsDue => {
                    self.send_bundle().await?;
                    tokio::task::yield_now().await;
                }
                TurnEnd::Needs(fetch) => {
                    // Sending the bundle releases the permit, which other splits need during the fetch.
                    self.send_bundle().await?;
                    fetch.await?;
                }
                TurnEnd::RecordFailed(origin, error) => {
                    return Err(self.stopped_at(&origin, &error));
                }
                TurnEnd::TimerFailed(error) => return Err(self.stopped_by_timer(&error)),
            }
        }
    }

    /// Lends the chain to another thread for one turn. If this is cancelled, the chain is lost.
    async fn run_turn(&mut self, mut job: Job) -> (Job, TurnEnd) {
        let permit = match self.open.turn.take() {
            Some(permit) => permit,
            None => {
                // The pipeline's other tasks need the permits too. So wait for this task's sink now,
                // and not while holding a permit.
                self.open.room = Some(self.buffer.room(BUNDLE_BYTES).await);
                self.context.memory.turn().await
            }
        };
        let (mut chain, clock) =
            (self.chain.take().expect(CHAIN_IS_HERE), self.context.pipeline.clock);
        // The permit moves to that thread, so a turn that outlives its task still counts against the
        // memory limit.
        let turn = self.context.memory.cores.run(move || {
            chain.set_wall_clock(clock().as_millisecond());
            let (report, end) = job.run_turn(&mut chain);
            let has_rejected = report.has_rejected_last;
            ((chain, permit, job, report, end), has_rejected)
        });
        let (chain, permit, job, report, end) = turn.await;
        (self.chain, self.open.turn) = (Some(chain), Some(permit));
        self.open.records_read += report.records_fed;
        self.open.last = report.last_fed.or(self.open.last.take());
        (job, end)
    }

    async fn send_bundle(&mut self) -> Result<()> {
        // This can fail, so it comes first: output must never be sent without its position.
        let reached = self.open.last.as_ref().map(|last| self.position_after(last)).transpose()?;
        let OpenBundle { mut progress, records_read, turn, room, .. } =
            std::mem::take(&mut self.open);
        progress.position = reached.or(progress.position);
        if progress.position.is_some() {
            self.at.position.clone_from(&progress.position);
        }
        self.at.read_through = progress.read_through.or(self.at.read_through);
        let chain = self.chain.as_mut().expect(CHAIN_IS_HERE);
        let (output, changes) = chain.take(&self.at.id);
        progress.version = chain.identifier.as_ref().map(|identifier| identifier.version);
        progress.has_output = !output.is_empty();
        progress.has_state = (!changes.is_empty()).then(|| chain.state().bytes() > 0);
        progress.changes = changes;
        self.buffer.push(Bundle { split: self.at.id.clone(), output, progress }, room).await;
        drop(turn);
        self.metrics.read(records_read as u64);
        Ok(())
    }

    /// An error here is fatal. The chain has already processed records after the last position, so
    /// reopening the reader there would repeat them.
    fn position_after(&self, origin: &Origin) -> Result<Value> {
        self.context.pipeline.source.position_after(origin).map_err(Error::fail)
    }

    fn stopped_at(&self, origin: &Origin, error: &Error) -> Error {
        let place = self.context.pipeline.source.describe(origin);
        let stopped = self.context.pipeline.undeliverable(&format!("the record at {place}"), error);
        if error.kind() == ErrorKind::Reject {
            let record = FailedRecord { split: self.at.id.clone(), origin: origin.clone() };
            self.metrics.note_failed_record(record, &stopped.clone().context(&self.at.id));
        }
        stopped
    }

    fn stopped_by_timer(&self, error: &Error) -> Error {
        self.context.pipeline.undeliverable(HELD_BACK, error)
    }
}
