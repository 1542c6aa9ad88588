//! Keeps a pipeline's tasks running. This is the one recovery path: whatever went wrong, the
//! attempt is dropped whole, and the next one claims and reads the checkpoints.

use std::ops::Range;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use shardgate_api::{AnySource, Error, ErrorKind, Result, TransactionalSink};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, error, error_span, warn};

use crate::backoff::Backoff;
use crate::rejections::Rejections;
use crate::repeats::Repeats;
use crate::stored::{Generation, MAX_TASKS};
use crate::task::{History, Outcome, attempt};
use crate::{Memory, Status, Step, TaskState, generation};

/// A pipeline, ready to run.
pub struct Pipeline {
    /// Its name.
    pub name: String,
    /// A digest of its definition. Another one makes a new generation.
    pub definition: String,
    /// A lower revision never replaces a higher one.
    pub revision: u64,
    /// The number of tasks, from 1 to [`Self::MAX_TASKS`].
    pub tasks: u32,
    /// How long a transaction stays open.
    pub commit_interval: Duration,
    /// Where records come from.
    pub source: AnySource,
    /// What happens to them, in order.
    pub transforms: Arc<[Step]>,
    /// The most memory that the transforms' state may take in one task.
    pub state_limit: usize,
    /// The [`state_name`](Step::state_name)s of former transforms whose state may be deleted.
    pub discard_state: Vec<String>,
    /// Whether the sink takes dead letters. If not, a rejected record stops its task.
    pub keeps_dead_letters: bool,
    /// The share of recent records that may be rejected, from 0 to 1.
    pub max_rejected_share: f64,
    /// Where records and checkpoints go.
    pub sink: Arc<dyn TransactionalSink>,
}

/// What all tasks of a pipeline share.
pub(crate) struct Shared {
    pub pipeline: Pipeline,
    pub memory: Memory,
    pub status: Status,
    pub repeats: Repeats,
    pub rejections: Mutex<Rejections>,
}

impl Pipeline {
    /// The most tasks that a pipeline may have.
    pub const MAX_TASKS: u32 = MAX_TASKS;

    /// Runs all tasks, until each has failed or `stop` is cancelled and each has committed.
    /// Dropping the future is as safe as a crash.
    pub async fn run(self, memory: Memory, status: Status, stop: CancellationToken) {
        let span = error_span!("pipeline", pipeline = self.name);
        let (repeats, rejections) = Default::default();
        let shared = Shared { pipeline: self, memory, status, repeats, rejections };
        Arc::new(shared).run(stop).instrument(span).await;
    }

    pub(crate) fn matches(&self, generation: &Generation) -> bool {
        (&self.definition, self.revision, self.tasks)
            == (&generation.definition, generation.revision, generation.tasks)
    }
}

impl Shared {
    async fn run(self: Arc<Self>, stop: CancellationToken) {
        let all = 0..self.pipeline.tasks;
        let mut backoff = Backoff::new();
        let (mut is_prepared, mut is_starting) = (false, true);
        loop {
            let settled = stop.run_until_cancelled(catch_panic(async {
                if !is_prepared {
                    self.pipeline.sink.prepare().await?;
                    is_prepared = true;
                }
                generation::settle(&self.pipeline, is_starting).await
            }));
            let error = match settled.await {
                None => return,
                Some(Err(error)) => error,
                Some(Ok(())) => {
                    is_starting = false;
                    match self.run_tasks(&stop).await {
                        Outcome::Stopped => return,
                        Outcome::Unsettled => {
                            Error::retry("the pipeline's definition or its streams have changed")
                        }
                    }
                }
            };
            if !self.wait_to_retry(all.clone(), &error, &mut backoff, &stop).await {
                return;
            }
        }
    }

    async fn run_tasks(self: &Arc<Self>, stop: &CancellationToken) -> Outcome {
        let stop = stop.child_token();
        let mut tasks = JoinSet::new();
        for number in 0..self.pipeline.tasks {
            let task = Arc::clone(self).run_task(number, stop.clone());
            let span =
                error_span!(parent: None, "task", pipeline = self.pipeline.name, task = number);
            tasks.spawn(task.instrument(span));
        }
        let mut outcome = Outcome::Stopped;
        while let Some(finished) = tasks.join_next().await {
            if let Ok(Outcome::Unsettled) = finished {
                outcome = Outcome::Unsettled;
                stop.cancel();
            }
        }
        outcome
    }

    async fn run_task(self: Arc<Self>, number: u32, stop: CancellationToken) -> Outcome {
        let mut backoff = Backoff::new();
        let mut history = History::default();
        loop {
            match catch_panic(attempt(&self, number, &mut history, &stop)).await {
                Ok(outcome) => return outcome,
                Err(error) => {
                    history.has_failed = true;
                    if !self.wait_to_retry(number..number + 1, &error, &mut backoff, &stop).await {
                        return Outcome::Stopped;
                    }
                }
            }
        }
    }

    /// Reports an error of `tasks`. Returns whether they should try again, once it is time to.
    async fn wait_to_retry(
        &self,
        tasks: Range<u32>,
        error: &Error,
        backoff: &mut Backoff,
        stop: &CancellationToken,
    ) -> bool {
        if error.kind() != ErrorKind::Retry {
            error!(%error, "stopped until the cause is mended and the worker restarted");
            tasks.for_each(|task| self.status.set(task, TaskState::Failed));
            return false;
        }
        if stop.is_cancelled() {
            warn!(%error, "stopped without a last commit; the next run resumes from the checkpoint");
            return false;
        }
        let delay = backoff.next();
        warn!(%error, retry_in = ?delay, "cannot run; trying again");
        for task in tasks {
            self.status.set(task, TaskState::Restarting);
            self.status.metrics(task).restarts.increment(1);
        }
        stop.run_until_cancelled(sleep(delay)).await.is_some()
    }
}

/// A bug in a connector fails its task, not the worker.
async fn catch_panic<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let result = AssertUnwindSafe(work).catch_unwind().await;
    result.unwrap_or_else(|_| Err(Error::fail("a bug caused a panic, which is printed above")))
}
