//! Tells the source of committed positions, without ever holding up a commit.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use serde_json::Value;
use shardgate_api::{AnySource, Result, SplitId};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tracing::warn;

use crate::repeats::Repeats;

const INTERVAL: Duration = Duration::from_secs(1);
const AFTER_AN_ERROR: Duration = Duration::from_secs(5);

/// A task that stops has little time, and its last commit comes first.
const LAST_CALL: Duration = Duration::from_secs(1);

pub(crate) struct Herald {
    source: AnySource,
    repeats: Repeats,
    /// A position stays here until a call with it has succeeded.
    untold: Mutex<BTreeMap<SplitId, Value>>,
    news: Notify,
}

impl Herald {
    pub(crate) fn new(source: AnySource, repeats: Repeats) -> Arc<Self> {
        Arc::new(Self { source, repeats, untold: Mutex::default(), news: Notify::new() })
    }

    pub(crate) fn note(&self, positions: impl IntoIterator<Item = (SplitId, Value)>) {
        self.untold.lock().unwrap_or_else(PoisonError::into_inner).extend(positions);
        self.news.notify_one();
    }

    /// Never returns.
    pub(crate) async fn serve(self: Arc<Self>) -> Result<()> {
        loop {
            self.news.notified().await;
            while !self.tell().await {
                sleep(AFTER_AN_ERROR).await;
            }
            sleep(INTERVAL).await;
        }
    }

    pub(crate) async fn finish(&self) {
        let _ = timeout(LAST_CALL, self.tell()).await;
    }

    async fn tell(&self) -> bool {
        let untold = || self.untold.lock().unwrap_or_else(PoisonError::into_inner);
        let told = untold().clone();
        if told.is_empty() {
            return true;
        }
        let result = self.source.committed(told.clone().into_iter().collect()).await;
        match &result {
            Ok(()) => untold().retain(|split, position| told.get(split) != Some(position)),
            Err(error) if self.repeats.is_news(error) => {
                warn!(%error, "cannot tell the source what is committed; delivery is not affected");
            }
            Err(_) => {}
        }
        result.is_ok()
    }
}
