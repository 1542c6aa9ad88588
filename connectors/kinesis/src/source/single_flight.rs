//! Lets many shards share the result of one expensive call, and limits the rate of that call.

use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};

pub(crate) struct SingleFlight<T> {
    /// The minimum time between two calls.
    min_interval: Duration,
    /// When the last call started, and its result.
    last: Mutex<Option<(Instant, T)>>,
}

impl<T: Clone> SingleFlight<T> {
    pub(crate) fn new(min_interval: Duration) -> Self {
        Self { min_interval, last: Mutex::new(None) }
    }

    /// Returns the result of a call that started at `since` or later. Runs `call` only if no other
    /// caller has such a result.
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
