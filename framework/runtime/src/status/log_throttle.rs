//! Logs an error once, even if a thousand splits meet it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use shardgate_api::Error;
use tokio::time::Instant;

const QUIET_FOR: Duration = Duration::from_secs(30);

/// The errors that a pipeline has logged lately. Clones share them.
#[derive(Clone, Default)]
pub(crate) struct LogThrottle(Arc<Mutex<BTreeMap<String, Instant>>>);

impl LogThrottle {
    /// Whether to log `error`. It returns false for the same text during the next 30 seconds.
    pub(crate) fn should_log(&self, error: &Error) -> bool {
        let mut logged = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        logged.retain(|_, at| at.elapsed() < QUIET_FOR);
        let before = logged.len();
        logged.entry(error.to_string()).or_insert_with(Instant::now);
        logged.len() > before
    }
}
