//! Keeps a pipeline's tasks running. This is the one recovery path: whatever went wrong, the
//! attempt is dropped whole, and the next one claims and reads the checkpoints.

use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use futures_util::FutureExt;
use shardgate_api::{Error, ErrorKind, Result};
use tokio::sync::{RwLock, SetOnce};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, error, error_span, warn};

use crate::backoff::Backoff;
use crate::generation::{self, StillWanted};
use crate::rejections::Rejections;
use crate::repeats::Repeats;
use crate::state_loader::StateLoader;
use crate::task::{History, Outcome, attempt};
use crate::{Memory, Pipeline, TaskState, TaskStatus};

/// Workers that make a generation at the same time fence each other. So one that does not have
/// task 0 first looks this often whether the worker that does has made it.
const LOOKS: u32 = 4;

/// What all tasks of a pipeline in one worker share.
pub(crate) struct Shared {
    pub pipeline: Pipeline,
    pub memory: Memory,
    pub repeats: Repeats,
    pub states: StateLoader,
    pub rejections: Mutex<Rejections>,
    /// Whether a task has seen the pipeline's generation.
    pub has_run: AtomicBool,
    /// Keeps a settlement from fencing this worker's own claims halfway, which would count as errors.
    pub fencing: RwLock<()>,
    /// Set once this worker has turned out to disagree with the others about the pipeline.
    pub disagreement: SetOnce<Error>,
    authority: StillWanted,
    /// Whether this worker found the store missing, so that it cannot hold a generation yet.
    is_new: AtomicBool,
    prepared: Joint,
    settled: Joint,
    unblocked: Joint,
    recorded: Joint,
}

impl Shared {
    /// Records that the pipeline has run, once for all tasks.
    pub(crate) async fn record_run(&self) -> Result<()> {
        self.recorded.ensure(None, self.pipeline.history.record_run()).await
    }

    /// Fences the leftovers that may block the log, once for all tasks that have waited since `since`.
    pub(crate) async fn unblock(&self, since: Instant, most_tasks: u32) -> Result<()> {
        let fence = async {
            let _no_settlement = self.fencing.read().await;
            generation::fence_leftovers(&self.pipeline, most_tasks).await
        };
        self.unblocked.ensure(Some(since), fence).await
    }
}

/// Work that serves all tasks, and that one of them does.
#[derive(Default)]
struct Joint(tokio::sync::Mutex<Option<(Instant, Result<()>)>>);

impl Joint {
    /// Does `work`, unless it has succeeded after `since`, or has failed while this call waited.
    async fn ensure(
        &self,
        since: Option<Instant>,
        work: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let asked = Instant::now();
        let mut last = self.0.lock().await;
        match &*last {
            Some((at, Ok(()))) if Some(*at) > since => Ok(()),
            Some((at, Err(error))) if *at > asked => Err(error.clone()),
            _ => {
                let result = work.await;
                last.insert((Instant::now(), result)).1.clone()
            }
        }
    }
}

/// Runs those tasks of one pipeline that a worker is given. Clones are the same runner.
#[derive(Clone)]
pub struct Runner(Arc<Shared>);

impl Runner {
    /// `authority` says whether this is still the definition that should run.
    pub fn new(pipeline: Pipeline, memory: Memory, authority: StillWanted) -> Self {
        Self(Arc::new(Shared {
            pipeline,
            memory,
            authority,
            repeats: Repeats::default(),
            states: StateLoader::default(),
            rejections: Mutex::default(),
            has_run: AtomicBool::new(false),
            fencing: RwLock::default(),
            is_new: AtomicBool::new(false),
            prepared: Joint::default(),
            settled: Joint::default(),
            unblocked: Joint::default(),
            recorded: Joint::default(),
            disagreement: SetOnce::new(),
        }))
    }

    /// The pipeline.
    pub fn pipeline(&self) -> &Pipeline {
        &self.0.pipeline
    }

    /// Waits until this worker turns out to expand the pipeline differently from the workers that run
    /// it. It should then leave the tasks to them.
    pub async fn disagreement(&self) -> Error {
        self.0.disagreement.wait().await.clone()
    }

    /// Sets the store up ahead of the first task, which will report any error.
    pub async fn warm_up(&self) {
        let _ = catch_panic(self.prepare(None, false)).await;
    }

    /// Runs a task until it has failed, or `stop` is cancelled and it has committed. The worker
    /// `leads` if it has task 0. Dropping the future is as safe as a crash.
    pub async fn run(&self, status: &Arc<TaskStatus>, leads: bool, stop: &CancellationToken) {
        let span = error_span!(parent: None, "task", pipeline = self.0.pipeline.name, task = status.number);
        Box::pin(self.keep_running(status, leads, stop)).instrument(span).await;
    }

    async fn keep_running(&self, status: &Arc<TaskStatus>, leads: bool, stop: &CancellationToken) {
        let (mut backoff, mut history) = (Backoff::default(), History::default());
        // While it is set, the generation must have been settled after that time.
        let (mut settle_since, mut looks) = (None, 0);
        history.is_impatient = leads;
        status.set(TaskState::Starting, None);
        loop {
            let mut began = Instant::now();
            let outcome = catch_panic(async {
                if stop
                    .run_until_cancelled(self.prepare(settle_since, leads))
                    .await
                    .transpose()?
                    .is_none()
                {
                    return Ok(Outcome::Stopped);
                }
                (settle_since, began) = (None, Instant::now());
                attempt(&self.0, status, &mut history, stop).await
            });
            let outcome = outcome.await;
            let delay = backoff.next_delay();
            match outcome {
                Ok(Outcome::Stopped) => return,
                Ok(Outcome::Unsettled) => {
                    status.set(TaskState::Starting, None);
                    looks = (looks + 1) % LOOKS;
                    settle_since = (leads || looks == 0).then_some(began);
                    if std::mem::take(&mut history.is_impatient) {
                        continue;
                    }
                }
                Err(error) if stop.is_cancelled() => {
                    return warn!(%error, "stopped without a last commit; the next run resumes from the checkpoint");
                }
                Err(error) if error.kind() == ErrorKind::Retry => {
                    if history.is_new_error(&error) {
                        warn!(%error, retry_in = ?delay, "cannot run; trying again");
                    }
                    history.has_failed = true;
                    status.set(TaskState::Restarting, Some(&error));
                    status.metrics.restarts.increment(1);
                }
                Err(error) => {
                    error!(%error, "stopped until the cause is mended and the task restarted");
                    return status.set(TaskState::Failed, Some(&error));
                }
            }
            if stop.run_until_cancelled(sleep(delay)).await.is_none() {
                return;
            }
        }
    }

    async fn prepare(&self, settle_since: Option<Instant>, leads: bool) -> Result<()> {
        let shared = &*self.0;
        let set_up = async {
            let store = &shared.pipeline.store;
            shared.is_new.fetch_or(!store.exists().await?, Ordering::Relaxed);
            store.set_up().await
        };
        shared.prepared.ensure(None, set_up).await?;
        // In a new store, a task's claim would only find that the first generation is missing.
        let lacks_generation =
            shared.is_new.load(Ordering::Relaxed) && !shared.has_run.load(Ordering::Relaxed);
        if settle_since.is_none() && !(leads && lacks_generation) {
            return Ok(());
        }
        let settle = async {
            let _no_claims = shared.fencing.write().await;
            generation::settle(&shared.pipeline, &shared.authority).await
        };
        shared.settled.ensure(settle_since, settle).await
    }
}

/// A bug in a connector fails its task, not the worker.
async fn catch_panic<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let result = AssertUnwindSafe(work).catch_unwind().await;
    result.unwrap_or_else(|_| Err(Error::fail("a bug caused a panic, which is printed above")))
}
