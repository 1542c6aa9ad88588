//! Enforces the service's rate limits.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

const BYTES_PER_SECOND: f64 = (2 << 20) as f64;

/// Counts the calls of the last second.
#[derive(Clone, Default)]
pub(crate) struct CallRate(VecDeque<Instant>);

impl CallRate {
    pub(crate) fn admit(&mut self, per_second: usize) -> bool {
        while self.0.pop_front_if(|call| call.elapsed() >= Duration::from_secs(1)).is_some() {}
        let admitted = self.0.len() < per_second;
        if admitted {
            self.0.push_back(Instant::now());
        }
        admitted
    }
}

/// A response of any size is served. The shard is then throttled until its average rate is back
/// within the limit.
#[derive(Clone, Default)]
pub(crate) struct ByteRate(Option<Instant>);

impl ByteRate {
    pub(crate) fn is_paid_off(&self) -> bool {
        self.0.is_none_or(|paid_off| paid_off <= Instant::now())
    }

    pub(crate) fn spend(&mut self, bytes: usize) {
        self.0 = Some(Instant::now() + Duration::from_secs_f64(bytes as f64 / BYTES_PER_SECOND));
    }
}
