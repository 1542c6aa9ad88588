//! Deadlines that count only the time in which a call makes no progress.
//!
//! The runtime runs each call to a sink or a store under [`with_deadline`]. The call finds its
//! deadline through a task-local value, so the traits need no parameter for it.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tokio::time::timeout;

use crate::{Error, Result};

/// Time is counted in steps of this length. A freeze of the process counts as one step, however
/// long it lasts.
const STEP: Duration = Duration::from_secs(1);

const TABLE_DEADLINE: Duration = Duration::from_secs(60);

tokio::task_local! {
    static CURRENT: Progress;
}

/// Tells the runtime that a long call to a sink or a store is still advancing.
///
/// Clones report for the same call, and may be sent to other tasks and threads.
#[derive(Clone, Debug, Default)]
pub struct Progress(Option<Arc<Signals>>);

#[derive(Debug, Default)]
struct Signals {
    has_advanced: AtomicBool,
    /// How many futures of the call are running under [`without_deadline`].
    exemptions: AtomicUsize,
}

impl Progress {
    /// The handle of the call that is running. Outside of a call, the handle does nothing.
    pub fn current() -> Self {
        CURRENT.try_with(Clone::clone).unwrap_or_default()
    }

    /// Restarts the call's deadline. Call this after each finished piece of work, such as an
    /// uploaded part.
    pub fn report(&self) {
        if let Some(signals) = &self.0 {
            signals.has_advanced.store(true, Relaxed);
        }
    }
}

/// Runs `call`, and drops it once it has reported no [`Progress`] for `limit`, rounded up to whole
/// seconds. Returns `None` in that case. Any enclosing deadline is suspended meanwhile.
///
/// Time in which the process is frozen does not count.
pub async fn with_deadline<T>(limit: Duration, call: impl Future<Output = T>) -> Option<T> {
    let _exemption = Exemption::begin();
    let signals = Arc::new(Signals::default());
    let mut call = pin!(CURRENT.scope(Progress(Some(Arc::clone(&signals))), call));
    let mut silence = Duration::ZERO;
    while silence < limit {
        if let Ok(output) = timeout(STEP, &mut call).await {
            return Some(output);
        }
        let has_advanced = signals.has_advanced.swap(false, Relaxed);
        if has_advanced || signals.exemptions.load(Relaxed) > 0 {
            silence = Duration::ZERO;
        } else {
            silence += STEP;
        }
    }
    None
}

/// Suspends the deadline of the running call until `wait` has ended.
///
/// Use this only for a wait that is sure to end, such as waiting behind other calls that have
/// deadlines.
pub async fn without_deadline<T>(wait: impl Future<Output = T>) -> T {
    let _exemption = Exemption::begin();
    wait.await
}

/// Runs one read of an [`EntryTable`](crate::EntryTable) under a deadline.
pub(crate) async fn read_table<T>(read: impl Future<Output = Result<T>>) -> Result<T> {
    with_deadline(TABLE_DEADLINE, read).await.unwrap_or_else(|| {
        Err(Error::retry(format!(
            "reading the checkpoints has made no progress for {} s, and was given up",
            TABLE_DEADLINE.as_secs()
        )))
    })
}

/// Suspends the running call's deadline until it is dropped.
struct Exemption(Option<Arc<Signals>>);

impl Exemption {
    fn begin() -> Self {
        let Progress(signals) = Progress::current();
        if let Some(signals) = &signals {
            signals.exemptions.fetch_add(1, Relaxed);
        }
        Self(signals)
    }
}

impl Drop for Exemption {
    fn drop(&mut self) {
        if let Some(signals) = &self.0 {
            signals.has_advanced.store(true, Relaxed);
            signals.exemptions.fetch_sub(1, Relaxed);
        }
    }
}
