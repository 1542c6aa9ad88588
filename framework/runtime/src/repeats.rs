//! Keeps a thousand splits with one problem from logging it a thousand times.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use shardgate_api::Error;
use tokio::time::Instant;

const QUIET_FOR: Duration = Duration::from_secs(30);

/// The errors that a pipeline has logged lately. Clones share them.
#[derive(Clone, Default)]
pub(crate) struct Repeats(Arc<Mutex<BTreeMap<String, Instant>>>);

impl Repeats {
    /// Whether `error` is worth logging. If so, it is not again for a while.
    pub(crate) fn is_news(&self, error: &Error) -> bool {
        let mut logged = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        logged.retain(|_, at| at.elapsed() < QUIET_FOR);
        let before = logged.len();
        logged.entry(error.to_string()).or_insert_with(Instant::now);
        logged.len() > before
    }
}
