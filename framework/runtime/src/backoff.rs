//! The wait between attempts.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use tokio::time::Instant;

const LONGEST: Duration = Duration::from_secs(5);

/// A failure this long after the last wait is a new one, and waits briefly again. One success is
/// not enough: two workers that fence each other would then never leave each other time to work.
const FORGIVEN_AFTER: Duration = Duration::from_secs(60);

/// Doubles from 100 ms to 5 s, plus up to as much again at random.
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
    /// The next wait.
    pub fn next_delay(&mut self) -> Duration {
        if self.last.elapsed() > FORGIVEN_AFTER {
            *self = Self::default();
        }
        // Whole milliseconds read better in the log.
        let delay = Duration::from_millis(self.delays.next().unwrap_or(LONGEST).as_millis() as u64);
        self.last = Instant::now() + delay;
        delay
    }
}
