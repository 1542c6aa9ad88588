//! Reports committed positions to the source in the background, so that commits never wait for it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use serde_json::Value;
use shardgate_api::{AnySource, Result, SplitId};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tracing::warn;

use crate::status::log_throttle::LogThrottle;

const INTERVAL: Duration = Duration::from_secs(1);
const AFTER_AN_ERROR: Duration = Duration::from_secs(5);

/// How long a stopping task waits for the last report.
const FINAL_CALL_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct CommitNotifier {
    source: AnySource,
    log_throttle: LogThrottle,
    /// A position stays here until a call with it has succeeded.
    unsent: Mutex<BTreeMap<SplitId, Value>>,
    wake_up: Notify,
}

impl CommitNotifier {
    pub(crate) fn new(source: AnySource, log_throttle: LogThrottle) -> Arc<Self> {
        Arc::new(Self { source, log_throttle, unsent: Mutex::default(), wake_up: Notify::new() })
    }

    pub(crate) fn note(&self, positions: impl IntoIterator<Item = (SplitId, Value)>) {
        self.unsent.lock().unwrap_or_else(PoisonError::into_inner).extend(positions);
        self.wake_up.notify_one();
    }

    /// Never returns.
    pub(crate) async fn serve(self: Arc<Self>) -> Result<()> {
        loop {
            self.wake_up.notified().await;
            while !self.tell().await {
                sleep(AFTER_AN_ERROR).await;
            }
            sleep(INTERVAL).await;
        }
    }

    pub(crate) async fn finish(&self) {
        let _ = timeout(FINAL_CALL_TIMEOUT, self.tell()).await;
    }

    async fn tell(&self) -> bool {
        let unsent = || self.unsent.lock().unwrap_or_else(PoisonError::into_inner);
        let told = unsent().clone();
        if told.is_empty() {
            return true;
        }
        let result = self.source.committed(told.clone().into_iter().collect()).await;
        match &result {
            Ok(()) => unsent().retain(|split, position| told.get(split) != Some(position)),
            Err(error) if self.log_throttle.should_log(error) => {
                warn!(%error, "cannot tell the source what is committed; delivery is not affected");
            }
            Err(_) => {}
        }
        result.is_ok()
    }
}
