//! Notices that the process was frozen. Another worker may then have taken over the task, and a request
//! with old records could undo what that worker has sent.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tokio::time::{Instant, sleep};

const TICK: Duration = Duration::from_secs(1);

/// A busy process is never this late, and destinations remember deletions for longer.
const MAX_GAP: Duration = Duration::from_secs(15);

/// The time of the last tick. It stops at the first gap.
pub(super) struct FreezeDetector(Arc<Mutex<Instant>>);

impl FreezeDetector {
    /// Must be called within a Tokio runtime.
    pub(super) fn start() -> Self {
        let last_tick = Arc::new(Mutex::new(Instant::now()));
        let weak = Arc::downgrade(&last_tick);
        tokio::spawn(async move {
            loop {
                sleep(TICK).await;
                let Some(detector) = weak.upgrade().map(Self).filter(|own| !own.was_frozen())
                else {
                    return;
                };
                *detector.0.lock().unwrap_or_else(PoisonError::into_inner) = Instant::now();
            }
        });
        Self(last_tick)
    }

    pub(super) fn was_frozen(&self) -> bool {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).elapsed() > MAX_GAP
    }
}
