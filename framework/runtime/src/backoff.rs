//! Exponential backoff between attempts.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use tokio::time::Instant;

const LONGEST: Duration = Duration::from_secs(5);

/// The delay returns to its minimum after this long without a failure. A single success does not reset
/// it, because two workers that fence each other would then never leave each other time to work.
const RESET_AFTER: Duration = Duration::from_secs(60);

/// A delay that doubles from 100 ms to 5 s, plus a random jitter of up to the same amount.
pub struct Backoff {
    delays: ExponentialBackoff,
    last: Instant,
}

impl Default for Backoff {
    fn default() -> Self {
        let delays = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(100))
            .with_max_delay(LONGEST)
            .with_jitter()
            .without_max_times();
        Self { delays: delays.build(), last: Instant::now() }
    }
}

impl Backoff {
    /// The delay before the next attempt.
    pub fn next_delay(&mut self) -> Duration {
        if self.last.elapsed() > RESET_AFTER {
            *self = Self::default();
        }
        // Whole milliseconds read better in the log.
        let delay = Duration::from_millis(self.delays.next().unwrap_or(LONGEST).as_millis() as u64);
        self.last = Instant::now() + delay;
        delay
    }
}
