//! What all tasks of one pipeline in one worker share.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use shardgate_api::{Error, Result};
use tokio::sync::{RwLock, SetOnce};
use tokio::time::Instant;

use crate::protocol::generation::{self, StillWanted};
use crate::state::loader::StateLoader;
use crate::status::log_throttle::LogThrottle;
use crate::transform::error_rate::ErrorRate;
use crate::{Memory, Pipeline};

pub(super) struct PipelineContext {
    pub pipeline: Arc<Pipeline>,
    pub memory: Memory,
    pub log_throttle: LogThrottle,
    pub states: Arc<StateLoader>,
    pub error_rate: Mutex<ErrorRate>,
    /// Whether a task has seen the pipeline's generation.
    pub has_run: AtomicBool,
    /// Claims hold this for reading, and a change of generation for writing. The change would otherwise
    /// fence this worker's own claims, which would be reported as errors.
    pub fencing: RwLock<()>,
    /// Set if this worker's variables name another source or sink than the running pipeline has.
    pub disagreement: SetOnce<Error>,
    pub still_wanted: StillWanted,
    /// Whether this worker found the store missing, so that it cannot hold a generation yet.
    pub is_new: AtomicBool,
    pub prepared: SingleFlight,
    pub settled: SingleFlight,
    unblocked: SingleFlight,
    recorded: SingleFlight,
}

impl PipelineContext {
    pub(super) fn new(pipeline: Pipeline, memory: Memory, still_wanted: StillWanted) -> Self {
        Self {
            pipeline: Arc::new(pipeline),
            memory,
            still_wanted,
            log_throttle: LogThrottle::default(),
            states: Arc::default(),
            error_rate: Mutex::default(),
            has_run: AtomicBool::new(false),
            fencing: RwLock::default(),
            is_new: AtomicBool::new(false),
            prepared: SingleFlight::default(),
            settled: SingleFlight::default(),
            unblocked: SingleFlight::default(),
            recorded: SingleFlight::default(),
            disagreement: SetOnce::new(),
        }
    }

    /// Records that the pipeline has run, once for all tasks.
    pub(super) async fn record_run(&self) -> Result<()> {
        self.recorded.ensure(None, self.pipeline.history.record_run()).await
    }

    /// Fences the dead writers that may block the log. One call serves all tasks that have waited since
    /// `since`.
    pub(super) async fn unblock(&self, since: Instant, max_tasks: u32) -> Result<()> {
        let fence = async {
            let _no_settlement = self.fencing.read().await;
            generation::fence_leftovers(&self.pipeline, max_tasks).await
        };
        self.unblocked.ensure(Some(since), fence).await
    }
}

/// Work that all tasks need, and that only one of them has to do.
#[derive(Default)]
pub(super) struct SingleFlight(tokio::sync::Mutex<Option<(Instant, Result<()>)>>);

impl SingleFlight {
    /// Runs `work`, unless it has already succeeded after `since`. If it fails while this call waits,
    /// this call returns that error.
    pub(super) async fn ensure(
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
