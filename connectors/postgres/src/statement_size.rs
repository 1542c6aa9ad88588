//! How many rows one statement may write to a table.
//!
//! A statement that timed out would time out again at the same size, for example where a trigger
//! takes time for each row. So the size shrinks after a timeout, and grows while statements are quick.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use shardgate_api::Result;
use tokio_postgres::error::SqlState;
use tracing::warn;

use crate::connection::{Answer, Connection};

/// After this long without a timeout, the size grows however long statements take. The server's
/// limit may have been raised, or the statement may have been cancelled by a person.
const TIMEOUT_COUNTS_FOR: Duration = Duration::from_secs(600);

/// The size for one table. It is shared by a pipeline's tasks, and outlives their recoveries.
#[derive(Default)]
pub(crate) struct StatementSize(Mutex<Option<Limit>>);

struct Limit {
    rows: usize,
    /// How long the statement ran that timed out last, and when it ended.
    timeout: Duration,
    timed_out_at: Instant,
}

impl StatementSize {
    /// The most rows for the next statement. It is at least 1.
    pub(crate) fn rows(&self) -> usize {
        self.limit().as_ref().map_or(usize::MAX, |limit| limit.rows)
    }

    /// Waits for a statement that writes `rows` rows, and learns from how it ends.
    pub(crate) async fn run<T>(
        &self,
        connection: &Connection,
        action: &str,
        rows: usize,
        statement: impl Future<Output = Answer<T>>,
    ) -> Result<T> {
        let started = Instant::now();
        let outcome = connection.attempt(action, statement).await;
        self.observe(action, rows, started.elapsed(), &outcome);
        outcome?.map_err(|error| connection.failed(action, &error))
    }

    /// Learns from the `outcome` that [`Connection::attempt`] returned for a statement.
    pub(crate) fn observe<T>(
        &self,
        action: &str,
        rows: usize,
        took: Duration,
        outcome: &Result<Answer<T>>,
    ) {
        match outcome {
            Ok(Ok(_)) => self.succeeded(rows, took),
            Ok(Err(error)) if error.code() != Some(&SqlState::QUERY_CANCELED) => {}
            // The server's `statement_timeout` has passed, or our own deadline.
            Ok(Err(_)) | Err(_) => {
                self.timed_out(rows, took);
                if rows > 1 {
                    let next = self.rows();
                    warn!(action, rows, next, "a statement timed out; the next has fewer rows");
                }
            }
        }
    }

    fn timed_out(&self, rows: usize, took: Duration) {
        let rows = (rows / 4).clamp(1, self.rows());
        *self.limit() = Some(Limit { rows, timeout: took, timed_out_at: Instant::now() });
    }

    fn succeeded(&self, rows: usize, took: Duration) {
        if let Some(limit) = &mut *self.limit()
            && rows >= limit.rows
            && (took < limit.timeout / 4 || limit.timed_out_at.elapsed() > TIMEOUT_COUNTS_FOR)
        {
            limit.rows = limit.rows.saturating_mul(2);
        }
    }

    fn limit(&self) -> MutexGuard<'_, Option<Limit>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_size_shrinks_to_one_row_and_grows_back_to_half_of_the_timeout() {
        let size = StatementSize::default();
        for rows in [4000, 1000, 250, 62, 15, 3, 1] {
            size.timed_out(rows, Duration::from_secs(3));
            assert_eq!(size.rows(), (rows / 4).max(1));
        }
        for _ in 0..20 {
            size.succeeded(size.rows(), Duration::from_millis(2) * size.rows() as u32);
        }
        assert_eq!(size.rows(), 512);
    }
}
