//! Measures how long a polling loop has waited, excluding time in which the process was frozen.

use std::time::{Duration, Instant};

/// The loops read the stopwatch about once a second, so a longer gap means that the process was
/// frozen.
const MAX_STEP: Duration = Duration::from_secs(2);

pub(crate) struct Stopwatch {
    last_read: Instant,
    elapsed: Duration,
}

impl Stopwatch {
    pub(crate) fn start() -> Self {
        Self { last_read: Instant::now(), elapsed: Duration::ZERO }
    }

    pub(crate) fn elapsed(&mut self) -> Duration {
        let now = Instant::now();
        self.elapsed += (now - self.last_read).min(MAX_STEP);
        self.last_read = now;
        self.elapsed
    }
}
