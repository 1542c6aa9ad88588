//! Drives a split's chain, and cuts what comes out into bundles for the hold buffer.
//!
//! G4: a bundle is all that the chain has done since the last one, with the position of the last
//! record that it was given. A timer's bundle is no different, and waits in the same queue.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use shardgate_api::{Batch, Clock, Error, ErrorKind, Origin, Rejected, Result};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::sleep;

use crate::chain::{Chain, Job, TurnEnd};
use crate::cycle::Progress;
use crate::hold::{Bundle, Inlet};
use crate::lineage::Released;
use crate::runner::Shared;
use crate::status::{FailedRecord, TaskMetrics};

/// Timers are on the wall clock, which can be set while a lane sleeps.
const LONGEST_SLEEP: i64 = 10_000;

const CHAIN_IS_HERE: &str = "a conveyor is not used while, or after, a turn has kept its chain";

/// What has no place in the source.
pub(crate) const HELD_BACK: &str = "what a transform held back";

/// A record whose output the sink has refused, in a pipeline without dead letters.
///
/// By then the transaction holds records that follow it, so the task recovers, and the lane stops
/// short of the record when it meets it again.
#[derive(Clone)]
pub(crate) struct Refusal {
    pub origin: Origin,
    pub reason: String,
}

pub(crate) struct Conveyor {
    /// Moves on with every bundle that enters the buffer.
    pub at: Released,
    /// `None` while another thread runs a turn of it.
    pub chain: Option<Box<Chain>>,
    pub refusal: Option<Refusal>,
    pub shared: Arc<Shared>,
    pub inlet: Inlet,
    pub metrics: TaskMetrics,
    pub open: OpenBundle,
}

/// What the next bundle has beside the chain's output.
#[derive(Default)]
pub(crate) struct OpenBundle {
    progress: Progress,
    /// The last record that went into it, while its batch is not finished.
    last: Option<Origin>,
    records_read: usize,
    turn: Option<OwnedSemaphorePermit>,
}

impl Conveyor {
    pub(crate) fn chain(&mut self) -> &mut Chain {
        self.chain.as_mut().expect(CHAIN_IS_HERE)
    }

    /// Hands on a batch, or as much of it as precedes an error. The error stops the task.
    pub(crate) async fn convey(&mut self, batch: Batch<Value>) -> Result<()> {
        let done = self.load(batch).await;
        self.hand_on().await.and(done)
    }

    /// Hands on what the transforms were holding back.
    pub(crate) async fn drain(&mut self) -> Result<()> {
        let done = self.drain_chain().await;
        self.hand_on().await.and(done)
    }

    /// Fires timers until `work` is done, which is never cancelled for one.
    pub(crate) async fn meanwhile<T>(&mut self, work: impl Future<Output = T>) -> Result<T> {
        let mut work = pin!(work);
        while let Some(due) = self.chain().state().next_due(Clock::Wall) {
            let wait = due.saturating_sub((self.shared.pipeline.clock)().as_millisecond());
            if wait > 0 {
                let wait = Duration::from_millis(wait.min(LONGEST_SLEEP).unsigned_abs());
                tokio::select! {
                    biased;
                    done = &mut work => return Ok(done),
                    () = sleep(wait) => continue,
                }
            }
            let fired = self.run(Job::fire_timers()).await;
            self.hand_on().await.and(fired)?;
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
        if let Some(Refusal { origin, reason }) = &self.refusal
            && let Some(index) = records.iter().position(|record| record.origin == *origin)
        {
            rejected = records.drain(index..).next().map(|record| Rejected::new(record, reason));
        }

        if self.shared.pipeline.transforms.is_empty() {
            self.open.last = records.last().map(|record| record.origin.clone());
            self.open.records_read += records.len();
            self.chain().pass(records, batch.retained);
        } else {
            self.chain().read_at = std::time::Instant::now();
            if !records.is_empty() {
                self.run(Job::feed(records)).await?;
            }
        }
        if let Some(rejected) = rejected {
            let origin = rejected.record.origin.clone();
            self.chain().set_aside(rejected).map_err(|error| self.stopped_at(&origin, &error))?;
            self.open.records_read += 1;
        }

        self.open.last = None;
        self.open.progress = Progress { position, read_through, idle_for, ..Progress::default() };
        if end.is_some() {
            // G3: nothing may follow the end.
            self.drain_chain().await?;
            self.open.progress.end = end;
        }
        Ok(())
    }

    async fn drain_chain(&mut self) -> Result<()> {
        if self.chain().state().bytes() == 0 {
            return Ok(());
        }
        self.run(Job::drain()).await
    }

    /// Does a job in turns, and hands on a bundle between them. The last turn's bundle stays open.
    async fn run(&mut self, mut job: Job) -> Result<()> {
        loop {
            let end;
            (job, end) = self.run_turn(job).await;
            match end {
                TurnEnd::Finished => return Ok(()),
                TurnEnd::BundleIsDue => {
                    self.hand_on().await?;
                    tokio::task::yield_now().await;
                }
                TurnEnd::Needs(fetch) => {
                    // This gives up the turn, which other splits need.
                    self.hand_on().await?;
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
            None => self.shared.memory.turn().await,
        };
        let (mut chain, clock) =
            (self.chain.take().expect(CHAIN_IS_HERE), self.shared.pipeline.clock);
        // The permit goes along, so a turn that outlives its task still counts against the memory.
        let turn = self.shared.memory.cores.run(move || {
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

    async fn hand_on(&mut self) -> Result<()> {
        // First, so that after a failure the output is still not handed on without its position.
        let reached = self.open.last.as_ref().map(|last| self.position_after(last)).transpose()?;
        let OpenBundle { mut progress, records_read, turn, .. } = std::mem::take(&mut self.open);
        progress.position = reached.or(progress.position);
        if progress.position.is_some() {
            self.at.position.clone_from(&progress.position);
        }
        self.at.read_through = progress.read_through.or(self.at.read_through);
        let chain = self.chain.as_mut().expect(CHAIN_IS_HERE);
        let (output, changes) = chain.take(&self.at.id);
        progress.has_output = !output.is_empty();
        progress.has_state = (!changes.is_empty()).then(|| chain.state().bytes() > 0);
        progress.changes = changes;
        self.inlet.push(Bundle { split: self.at.id.clone(), output, progress }).await;
        drop(turn);
        self.metrics.read(records_read as u64);
        Ok(())
    }

    /// The chain is ahead of the last position, so reading on from there would repeat records.
    fn position_after(&self, origin: &Origin) -> Result<Value> {
        self.shared.pipeline.source.position_after(origin).map_err(Error::fail)
    }

    fn stopped_at(&self, origin: &Origin, error: &Error) -> Error {
        let place = self.shared.pipeline.source.describe(origin);
        let stopped = self.shared.pipeline.undeliverable(&format!("the record at {place}"), error);
        if error.kind() == ErrorKind::Reject {
            let poison = FailedRecord { split: self.at.id.clone(), origin: origin.clone() };
            self.metrics.suspect(poison, &stopped.clone().context(&self.at.id));
        }
        stopped
    }

    fn stopped_by_timer(&self, error: &Error) -> Error {
        self.shared.pipeline.undeliverable(HELD_BACK, error)
    }
}
