//! Adapts the number of rows per statement to the server's timeout.
//!
//! A statement that timed out would time out again at the same size, for example if a trigger takes
//! time for each row. So the size shrinks after a timeout, and grows while statements are fast.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use shardgate_api::Result;
use tokio_postgres::error::SqlState;
use tracing::warn;

use crate::client::connection::{Connection, PgResult};

/// After this long without a timeout, the size grows even if statements are slow. The server's
/// limit may have been raised, or an administrator may have cancelled the statement.
const TIMEOUT_COUNTS_FOR: Duration = Duration::from_secs(600);

/// The size for one table. It is shared by a pipeline's tasks, and outlives their recoveries.
#[derive(Default)]
pub(crate) struct StatementSize(Mutex<Option<Limit>>);

struct Limit {
    rows: usize,
    /// How long the last statement that timed out had run.
    timeout: Duration,
    timed_out_at: Instant,
}

impl StatementSize {
    /// The maximum number of rows for the next statement. At least 1.
    pub(crate) fn rows(&self) -> usize {
        self.limit().as_ref().map_or(usize::MAX, |limit| limit.rows)
    }

    /// Waits for a statement that writes `rows` rows, and adjusts the size from the outcome.
    pub(crate) async fn run<T>(
        &self,
        connection: &Connection,
        action: &str,
        rows: usize,
        statement: impl Future<Output = PgResult<T>>,
    ) -> Result<T> {
        let started = Instant::now();
        let outcome = connection.attempt(action, statement).await;
        self.observe(action, rows, started.elapsed(), &outcome);
        outcome?.map_err(|error| connection.failed(action, error))
    }

    /// Adjusts the size from the `outcome` that [`Connection::attempt`] returned for a statement.
    pub(crate) fn observe<T>(
        &self,
        action: &str,
        rows: usize,
        took: Duration,
        outcome: &Result<PgResult<T>>,
    ) {
        match outcome {
            Ok(Ok(_)) => self.succeeded(rows, took),
            Ok(Err(error)) if error.code() != Some(&SqlState::QUERY_CANCELED) => {}
            // The server's `statement_timeout` or the client's deadline has passed.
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
