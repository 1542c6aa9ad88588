//! Limits how many connections this process opens to one Kafka cluster each second.
//!
//! Managed services limit that rate, and delay or refuse connections above it. The limit here
//! covers every socket that librdkafka opens, including reconnects.
//!
//! If a new client had to wait for its first sockets, its first calls would time out, and its
//! replacement would have to queue again. So a client waits before it is created, and gets a
//! [`Permit`] for the sockets that it needs to start.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

/// The default limit. It is half of what Amazon MSK allows with IAM access control, which leaves
/// room for other clients.
pub const DEFAULT_CONNECTIONS_PER_SECOND: u32 = 50;

/// A new client connects to a bootstrap address, then to a broker, and perhaps to a coordinator.
const CONNECTIONS_TO_START: u32 = 3;

static CONNECTIONS_PER_SECOND: AtomicU32 = AtomicU32::new(DEFAULT_CONNECTIONS_PER_SECOND);

/// Sets the limit for every cluster that this process connects to.
pub fn limit_connections_per_second(limit: u32) {
    CONNECTIONS_PER_SECOND.store(limit.max(1), Ordering::Relaxed);
}

/// The times that were booked for the most recent connections, oldest first.
#[derive(Default)]
struct Schedule(VecDeque<Instant>);

impl Schedule {
    /// Books `count` connections at the earliest time that keeps every second within `limit`.
    fn book(&mut self, count: usize, limit: usize, now: Instant) -> Instant {
        let times = &mut self.0;
        let must_expire = (times.len() + count).saturating_sub(limit);
        let freed = times.drain(..must_expire).next_back().map(|at| at + Duration::from_secs(1));
        let at = freed.into_iter().chain(times.back().copied()).fold(now, Instant::max);
        times.extend(std::iter::repeat_n(at, count));
        at
    }
}

/// Limits the rate of new connections to one cluster.
#[derive(Default)]
pub(crate) struct RateLimiter {
    schedule: Mutex<Schedule>,
    /// New clients book one at a time, so that a running client's connection never waits behind all
    /// of them.
    new_clients: tokio::sync::Mutex<()>,
}

impl RateLimiter {
    /// Waits until a new client may start.
    pub(crate) async fn admit(self: &Arc<Self>) -> Permit {
        let _first_in_line = self.new_clients.lock().await;
        let (at, count) = self.book(CONNECTIONS_TO_START);
        if at > Instant::now() {
            tokio::time::sleep_until(at.into()).await;
        }
        Permit { rate_limiter: Arc::clone(self), booked: count.into() }
    }

    /// Returns when the connections may be opened, and how many were booked.
    fn book(&self, wanted: u32) -> (Instant, u32) {
        let limit = CONNECTIONS_PER_SECOND.load(Ordering::Relaxed);
        let count = wanted.min(limit);
        let mut schedule = self.schedule.lock().unwrap_or_else(PoisonError::into_inner);
        (schedule.book(count as usize, limit as usize, Instant::now()), count)
    }
}

/// One client's right to open connections.
pub(crate) struct Permit {
    rate_limiter: Arc<RateLimiter>,
    /// How many connections were booked in advance and are not opened yet.
    booked: AtomicU32,
}

impl Permit {
    /// Blocks until the client may open one more connection.
    pub(crate) fn wait(&self) {
        let take_one = |left: u32| left.checked_sub(1);
        if self.booked.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take_one).is_err() {
            let (at, _) = self.rate_limiter.book(1);
            std::thread::sleep(at.saturating_duration_since(Instant::now()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the time in milliseconds at which each booking may connect. A booking is a time and
    /// a count.
    fn times(limit: usize, bookings: &[(u64, usize)]) -> Vec<u128> {
        let (start, mut schedule) = (Instant::now(), Schedule::default());
        let book = |&(millis, count)| {
            (schedule.book(count, limit, start + Duration::from_millis(millis)) - start).as_millis()
        };
        bookings.iter().map(book).collect()
    }

    #[test]
    fn connections_within_the_limit_do_not_wait() {
        assert_eq!(times(4, &[(0, 3), (10, 1), (1500, 3), (1500, 1)]), [0, 10, 1500, 1500]);
    }

    #[test]
    fn no_second_holds_more_connections_than_the_limit() {
        let bookings = [(0, 3), (0, 3), (0, 1), (0, 1), (100, 3), (100, 1)];
        assert_eq!(times(4, &bookings), [0, 1000, 1000, 2000, 2000, 3000]);
        assert_eq!(times(1, &[(0, 1), (0, 1), (0, 1)]), [0, 1000, 2000]);
    }
}
