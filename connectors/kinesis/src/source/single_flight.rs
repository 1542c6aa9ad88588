//! An answer that many shards want, and that is costly to ask for.

use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};

pub(crate) struct SingleFlight<T> {
    /// The least time between two questions.
    min_interval: Duration,
    /// When the last one was asked, and its answer.
    last: Mutex<Option<(Instant, T)>>,
}

impl<T: Clone> SingleFlight<T> {
    pub(crate) fn new(min_interval: Duration) -> Self {
        Self { min_interval, last: Mutex::new(None) }
    }

    /// The answer to a question that was asked at `since` or later, by this caller or another.
    pub(crate) async fn since<F: Future<Output = T>>(
        &self,
        since: Instant,
        call: impl FnOnce() -> F,
    ) -> T {
        let mut last = self.last.lock().await;
        match &*last {
            Some((started, result)) if *started >= since => return result.clone(),
            Some((started, _)) => sleep_until(*started + self.min_interval).await,
            None => {}
        }
        let started = Instant::now();
        let result = Box::pin(call()).await;
        *last = Some((started, result.clone()));
        result
    }
}
