//! Limits how many connections this process opens to one Kafka cluster each second.
//!
//! Managed services limit that rate, and delay or refuse the connections beyond it. Every socket
//! that librdkafka opens passes through here, reconnects included.
//!
//! A client that waited for its first sockets would run into the timeouts of its first calls, and
//! its replacement would queue again. So a new client waits before it is created, and brings a
//! [`Permit`] for the sockets that it needs to start.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ffi::{CString, c_int, c_void};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use rdkafka::bindings as c;
use rdkafka::client::Client;
use socket2::Socket;

use crate::context::Callbacks;

/// Half of what Amazon MSK allows with IAM access control, which leaves room for other clients.
pub const DEFAULT_CONNECTIONS_PER_SECOND: u32 = 50;

/// A new client connects to a bootstrap address, then to a broker, and perhaps to a coordinator.
const CONNECTIONS_TO_START: u32 = 3;

static CONNECTIONS_PER_SECOND: AtomicU32 = AtomicU32::new(DEFAULT_CONNECTIONS_PER_SECOND);

/// Sets the limit for every cluster that this process connects to.
pub fn limit_connections_per_second(limit: u32) {
    CONNECTIONS_PER_SECOND.store(limit.max(1), Ordering::Relaxed);
}

/// The times that were given to the latest connections, oldest first.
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

/// Paces the connections to one cluster.
#[derive(Default)]
pub(crate) struct Pacer {
    schedule: Mutex<Schedule>,
    /// New clients book one at a time, so a running client's connection never waits behind all of them.
    new_clients: tokio::sync::Mutex<()>,
}

impl Pacer {
    /// Waits until a new client may start.
    pub(crate) async fn admit(self: &Arc<Self>) -> Permit {
        let _first_in_line = self.new_clients.lock().await;
        let (at, count) = self.book(CONNECTIONS_TO_START);
        if at > Instant::now() {
            tokio::time::sleep_until(at.into()).await;
        }
        Permit { pacer: Arc::clone(self), booked: count.into() }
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
    pacer: Arc<Pacer>,
    /// How many connections were booked in advance and are not opened yet.
    booked: AtomicU32,
}

impl Permit {
    /// Blocks until the client may open one more connection.
    fn wait(&self) {
        let take_one = |left: u32| left.checked_sub(1);
        if self.booked.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take_one).is_err() {
            let (at, _) = self.pacer.book(1);
            std::thread::sleep(at.saturating_duration_since(Instant::now()));
        }
    }
}

/// Gives `brokers` to a client that was created without any, and paces its connections to them.
///
/// The Rust client has no way to set a socket callback before the client is created.
pub(crate) fn connect(client: &Client<Callbacks>, brokers: &str) {
    let brokers = CString::new(brokers).unwrap_or_default();
    // SAFETY: the client and its configuration are alive. Only a thread that connects to a broker
    // reads the callback, and no such thread exists before the brokers are added.
    unsafe {
        let configuration = c::rd_kafka_conf(client.native_ptr()).cast_mut();
        c::rd_kafka_conf_set_socket_cb(configuration, Some(open_socket));
        c::rd_kafka_brokers_add(client.native_ptr(), brokers.as_ptr());
    }
}

/// Runs on the thread that librdkafka keeps for one broker, with no lock held.
///
/// # Safety
///
/// `callbacks` is the context of a client that is alive.
unsafe extern "C" fn open_socket(
    domain: c_int,
    kind: c_int,
    protocol: c_int,
    callbacks: *mut c_void,
) -> c_int {
    use std::os::fd::IntoRawFd;

    // SAFETY: the Rust client registers its context as the opaque pointer, and drops the context
    // only after the client's threads have ended.
    if let Some(permit) = &unsafe { &*callbacks.cast::<Callbacks>() }.permit {
        permit.wait();
    }
    // After a failure, librdkafka reads the cause from `errno`.
    Socket::new(domain.into(), kind.into(), Some(protocol.into())).map_or(-1, Socket::into_raw_fd)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The milliseconds at which each booking may connect. A booking is a time and a count.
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
