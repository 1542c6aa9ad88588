//! Drives a split's chain, and cuts what comes out into bundles for the hold buffer.
//!
//! G4: a bundle is all that the chain has done since the last one, with the position of the last
//! record that it was given. A timer's bundle is no different, and waits in the same queue.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use shardgate_api::{Batch, Clock, Error, ErrorKind, Origin, Record, Rejected, Result};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, sleep};

use crate::chain::{Chain, MOST_WAITS, waited_too_often};
use crate::cycle::Progress;
use crate::hold::{Bundle, Inlet};
use crate::lineage::Released;
use crate::runner::Shared;
use crate::status::{Poison, TaskMetrics};

/// A bundle is cut once it is this large, or has had the thread for this long.
const BUNDLE_BYTES: usize = 1 << 20;
const TURN: Duration = Duration::from_millis(20);

/// Timers are on the wall clock, which can be set while a lane sleeps.
const LONGEST_SLEEP: i64 = 10_000;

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
    pub chain: Chain,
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
    turn: Option<(OwnedSemaphorePermit, Instant)>,
}

impl Conveyor {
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
        while let Some(due) = self.chain.state().next_due(Clock::Wall) {
            let wait = due.saturating_sub((self.shared.pipeline.clock)().as_millisecond());
            if wait > 0 {
                let wait = Duration::from_millis(wait.min(LONGEST_SLEEP).unsigned_abs());
                tokio::select! {
                    biased;
                    done = &mut work => return Ok(done),
                    () = sleep(wait) => continue,
                }
            }
            let fired = self.fire_timers().await;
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
            self.chain.pass(records, batch.retained);
        } else {
            self.chain.read_at = std::time::Instant::now();
            for record in records {
                self.feed(record).await?;
            }
        }
        if let Some(rejected) = rejected {
            let origin = rejected.record.origin.clone();
            self.chain.set_aside(rejected).map_err(|error| self.stopped_at(&origin, &error))?;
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

    async fn feed(&mut self, record: Record) -> Result<()> {
        self.take_turn().await?;
        self.chain.expect(&record);
        self.fire_timers().await?;
        let fed = self.insist(|chain| chain.feed(record.clone())).await?;
        fed.map_err(|error| self.stopped_at(&record.origin, &error))?;
        self.open.last = Some(record.origin);
        self.open.records_read += 1;
        Ok(())
    }

    async fn fire_timers(&mut self) -> Result<()> {
        if self.open.turn.is_none() {
            self.take_turn().await?;
        }
        while self.insist(Chain::fire).await?.map_err(|error| self.stopped_by_timer(&error))? {
            self.take_turn().await?;
        }
        Ok(())
    }

    async fn drain_chain(&mut self) -> Result<()> {
        let mut cursor = None;
        while self.chain.state().bytes() > 0 {
            self.take_turn().await?;
            let drained = self.insist(|chain| chain.drain(&mut cursor)).await?;
            if !drained.map_err(|error| self.stopped_by_timer(&error))? {
                break;
            }
        }
        Ok(())
    }

    /// Repeats a call for as long as it wants something fetched. The inner error is the call's own.
    async fn insist<T>(
        &mut self,
        mut call: impl FnMut(&mut Chain) -> Result<T>,
    ) -> Result<Result<T>> {
        for _ in 0..MOST_WAITS {
            let done = call(&mut self.chain);
            let Some(fetch) = self.chain.take_wanted().filter(|_| done.is_err()) else {
                return Ok(done);
            };
            // This gives up the turn, which other splits need.
            self.hand_on().await?;
            fetch.await?;
            self.take_turn().await?;
        }
        Ok(Err(waited_too_often()))
    }

    /// Returns when the chain may do one more thing.
    async fn take_turn(&mut self) -> Result<()> {
        if let Some((_, began)) = &self.open.turn {
            if self.chain.pending_bytes() < BUNDLE_BYTES && began.elapsed() < TURN {
                return Ok(());
            }
            self.hand_on().await?;
            tokio::task::yield_now().await;
        }
        self.open.turn = Some((self.shared.memory.turn().await, Instant::now()));
        self.chain.set_wall_clock((self.shared.pipeline.clock)().as_millisecond());
        Ok(())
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
        let (output, changes) = self.chain.take(&self.at.id);
        progress.has_output = !output.is_empty();
        progress.has_state = (!changes.is_empty()).then(|| self.chain.state().bytes() > 0);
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
        let place = match self.position_after(origin) {
            Ok(Value::Object(fields)) => {
                let fields = fields.iter().map(|(name, value)| format!("{name} {value}"));
                fields.collect::<Vec<_>>().join(", ").replace('_', " ").replace('"', "")
            }
            _ => format!("offset {}", origin.offset.escape_ascii()),
        };
        let stopped = self.shared.pipeline.undeliverable(&format!("the record at {place}"), error);
        if error.kind() == ErrorKind::Reject {
            let poison = Poison { split: self.at.id.clone(), origin: origin.clone() };
            self.metrics.suspect(poison, &stopped.clone().context(&self.at.id));
        }
        stopped
    }

    fn stopped_by_timer(&self, error: &Error) -> Error {
        self.shared.pipeline.undeliverable(HELD_BACK, error)
    }
}
