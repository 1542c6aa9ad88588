//! How long each kind of call may go without progress.
//!
//! A connector need not report progress, so a slow call can look like one that hangs. The limit
//! therefore doubles each time that it is exceeded, until the call fits.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use shardgate_api::{Error, Result, with_deadline};
use tokio::time::Instant;

const FIRST_LIMIT: Duration = Duration::from_secs(60);

/// A raised limit is dropped when no call has needed it for this long.
const RAISED_FOR: Duration = Duration::from_secs(3600);

/// The limits of one pipeline in one worker, by the call's description.
#[derive(Default)]
pub(super) struct Limits(Mutex<BTreeMap<&'static str, Raised>>);

struct Raised {
    limit: Duration,
    last_needed: Instant,
}

impl Limits {
    /// Runs `call` under its deadline. `name` is the subject of the error's sentence.
    pub(super) async fn run<T>(
        &self,
        name: &'static str,
        call: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let (limit, started) = (self.limit(name), Instant::now());
        let Some(result) = with_deadline(limit, call).await else {
            self.raise(name, limit.saturating_mul(2));
            return Err(Error::retry(format!(
                "{name} has made no progress for {} s, and was given up",
                limit.as_secs()
            )));
        };
        if limit > FIRST_LIMIT && started.elapsed() > FIRST_LIMIT {
            self.raise(name, limit);
        }
        result
    }

    fn limit(&self, name: &str) -> Duration {
        let raised = self.raised();
        let current = raised.get(name).filter(|raised| raised.last_needed.elapsed() < RAISED_FOR);
        current.map_or(FIRST_LIMIT, |raised| raised.limit)
    }

    fn raise(&self, name: &'static str, limit: Duration) {
        let limit = limit.max(self.limit(name));
        self.raised().insert(name, Raised { limit, last_needed: Instant::now() });
    }

    fn raised(&self) -> MutexGuard<'_, BTreeMap<&'static str, Raised>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use shardgate_api::{ErrorKind, Progress, without_deadline};
    use tokio::time::{advance, sleep};

    use super::*;

    async fn take(seconds: u64) -> Result<()> {
        sleep(Duration::from_secs(seconds)).await;
        Ok(())
    }

    #[tokio::test(start_paused = true)]
    async fn a_call_that_hangs_fails_with_a_retriable_error_that_names_it() {
        let error = Limits::default().run::<()>("the call", pending()).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Retry);
        assert_eq!(error.to_string(), "the call has made no progress for 60 s, and was given up");
    }

    #[tokio::test(start_paused = true)]
    async fn a_call_that_reports_progress_is_given_up_only_when_it_stops() {
        let mut parts = 0;
        let upload = async {
            while parts < 10 {
                take(50).await?;
                Progress::current().report();
                parts += 1;
            }
            pending::<Result<()>>().await
        };
        assert!(Limits::default().run("the call", upload).await.is_err());
        assert_eq!(parts, 10);
    }

    #[tokio::test(start_paused = true)]
    async fn a_wait_in_a_queue_or_under_another_deadline_does_not_count() {
        let call = async {
            without_deadline(take(500)).await?;
            with_deadline(Duration::from_secs(600), take(500)).await.unwrap()?;
            take(50).await
        };
        assert!(Limits::default().run("the call", call).await.is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn time_in_which_the_process_is_frozen_does_not_count() {
        let limits = Limits::default();
        let freeze = async {
            sleep(Duration::from_millis(1500)).await;
            advance(Duration::from_secs(600)).await;
        };
        let (result, ()) = tokio::join!(limits.run("the call", take(620)), freeze);
        assert!(result.is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_call_that_reports_nothing_gets_more_time_for_as_long_as_it_needs_that() {
        let limits = Limits::default();
        let succeeds = async |seconds| limits.run("the call", take(seconds)).await.is_ok();
        assert!(!succeeds(200).await && succeeds(1).await && !succeeds(200).await);
        for _ in 0..30 {
            assert!(succeeds(200).await);
        }
        assert!(limits.run("another call", take(200)).await.is_err());
        sleep(RAISED_FOR).await;
        assert!(!succeeds(200).await);
    }
}
