//! An answer that many shards want, and that is costly to ask for.

use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};

pub(crate) struct Recent<T> {
    /// The least time between two questions.
    spacing: Duration,
    /// When the last one was asked, and its answer.
    last: Mutex<Option<(Instant, T)>>,
}

impl<T: Clone> Recent<T> {
    pub(crate) fn new(spacing: Duration) -> Self {
        Self { spacing, last: Mutex::new(None) }
    }

    /// The answer to a question that was asked at `since` or later, by this caller or another.
    pub(crate) async fn since<F: Future<Output = T>>(
        &self,
        since: Instant,
        ask: impl FnOnce() -> F,
    ) -> T {
        let mut last = self.last.lock().await;
        match &*last {
            Some((asked, answer)) if *asked >= since => return answer.clone(),
            Some((asked, _)) => sleep_until(*asked + self.spacing).await,
            None => {}
        }
        let asked = Instant::now();
        let answer = Box::pin(ask()).await;
        *last = Some((asked, answer.clone()));
        answer
    }
}
