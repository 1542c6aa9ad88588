//! Keeps a pipeline's tasks running. There is only one recovery path: after any error the whole attempt
//! is dropped, and the next attempt claims the task and loads the checkpoints.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures_util::FutureExt;
use shardgate_api::{Error, ErrorKind, Result};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, error, error_span, warn};

use crate::backoff::Backoff;
use crate::protocol::generation::{self, StillWanted};
use crate::task::attempt::{Outcome, PreviousAttempts, attempt};
use crate::task::context::PipelineContext;
use crate::{Memory, Pipeline, TaskState, TaskStatus};

/// The worker with task 0 normally creates the generation. Other workers poll this many times before
/// they try, because concurrent attempts fence each other.
const POLLS_BEFORE_CREATING: u32 = 4;

/// Runs the tasks of one pipeline that are assigned to this worker. Clones share one runner.
#[derive(Clone)]
pub struct Runner(Arc<PipelineContext>);

impl Runner {
    /// `still_wanted` checks that this definition is still the one that should run.
    pub fn new(pipeline: Pipeline, memory: Memory, still_wanted: StillWanted) -> Self {
        Self(Arc::new(PipelineContext::new(pipeline, memory, still_wanted)))
    }

    /// The pipeline.
    pub fn pipeline(&self) -> &Pipeline {
        &self.0.pipeline
    }

    /// Resolves if this worker's variables name another source or sink than the running pipeline has.
    /// The worker should then leave the tasks to the others.
    pub async fn disagreement(&self) -> Error {
        self.0.disagreement.wait().await.clone()
    }

    /// Sets up the store before the first task starts. That task reports any error.
    pub async fn warm_up(&self) {
        let _ = catch_panic(self.prepare(None, false)).await;
    }

    /// Runs a task until it fails, or until `stop` is cancelled and the task has committed.
    /// `has_task_zero` says whether this worker runs task 0. Dropping the future is as safe as a crash.
    pub async fn run(
        &self,
        status: &Arc<TaskStatus>,
        has_task_zero: bool,
        stop: &CancellationToken,
    ) {
        let span = error_span!(parent: None, "task", pipeline = self.0.pipeline.name, task = status.number);
        Box::pin(self.keep_running(status, has_task_zero, stop)).instrument(span).await;
    }

    async fn keep_running(
        &self,
        status: &Arc<TaskStatus>,
        has_task_zero: bool,
        stop: &CancellationToken,
    ) {
        let (mut backoff, mut previous) = (Backoff::default(), PreviousAttempts::default());
        // While `settle_since` is set, the generation must have been checked after that time.
        let (mut settle_since, mut polls) = (None, 0);
        let mut running_mark = None;
        previous.may_fence_blockers = has_task_zero;
        status.set(TaskState::Starting, None);
        loop {
            let mut began = Instant::now();
            let outcome = catch_panic(async {
                if stop
                    .run_until_cancelled(self.prepare(settle_since, has_task_zero))
                    .await
                    .transpose()?
                    .is_none()
                {
                    return Ok(Outcome::Stopped);
                }
                (settle_since, began) = (None, Instant::now());
                if running_mark.is_none() {
                    running_mark = Some(self.0.pipeline.store.mark_running().await?);
                }
                attempt(&self.0, status, &mut previous, stop).await
            });
            let outcome = outcome.await;
            let delay = backoff.next_delay();
            match outcome {
                Ok(Outcome::Stopped) => return,
                Ok(Outcome::NeedsGeneration) => {
                    status.set(TaskState::Starting, None);
                    polls = (polls + 1) % POLLS_BEFORE_CREATING;
                    settle_since = (has_task_zero || polls == 0).then_some(began);
                    if std::mem::take(&mut previous.may_fence_blockers) {
                        continue;
                    }
                }
                Err(error) if stop.is_cancelled() => {
                    return warn!(%error, "stopped without a last commit; the next run resumes from the checkpoint");
                }
                Err(error) if error.kind() == ErrorKind::Retry => {
                    if previous.is_new_error(&error) {
                        warn!(%error, retry_in = ?delay, "cannot run; trying again");
                    }
                    previous.has_failed = true;
                    status.set(TaskState::Restarting, Some(&error));
                    status.metrics.restarts.increment(1);
                }
                Err(error) => {
                    error!(%error, "stopped until the cause is fixed and the task restarted");
                    return status.set(TaskState::Failed, Some(&error));
                }
            }
            if stop.run_until_cancelled(sleep(delay)).await.is_none() {
                return;
            }
        }
    }

    async fn prepare(&self, settle_since: Option<Instant>, has_task_zero: bool) -> Result<()> {
        let context = &*self.0;
        let set_up = async {
            let store = &context.pipeline.store;
            context.is_new.fetch_or(!store.exists().await?, Ordering::Relaxed);
            store.set_up().await
        };
        context.prepared.ensure(None, set_up).await?;
        // In a new store, a task's claim would only find that the first generation is missing.
        let lacks_generation =
            context.is_new.load(Ordering::Relaxed) && !context.has_run.load(Ordering::Relaxed);
        if settle_since.is_none() && !(has_task_zero && lacks_generation) {
            return Ok(());
        }
        let settle = async {
            let _no_claims = context.fencing.write().await;
            generation::ensure_current(&context.pipeline, &context.still_wanted).await
        };
        context.settled.ensure(settle_since, settle).await
    }
}

/// A bug in a connector fails its task, not the worker.
async fn catch_panic<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let result = AssertUnwindSafe(work).catch_unwind().await;
    result.unwrap_or_else(|_| Err(Error::fail("a bug caused a panic, which is printed above")))
}
