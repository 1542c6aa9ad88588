//! Consumer methods that the `rdkafka` crate lacks.

use crate::client::ffi::fetching::{self, Setting};
use crate::client::{AnyClient, Consumer};

/// Token renewal and fetch tuning for a running [`Consumer`]. Do not implement this trait.
pub trait ConsumerExt {
    /// Hands the newest OAUTHBEARER token to the consumer. Call this about once a second while polling.
    fn renew_token(&self);

    /// Returns the current `fetch.max.bytes`.
    fn fetch_max_bytes(&self) -> Option<usize>;

    /// Sets `fetch.max.bytes` for later fetch requests. A value out of range is ignored.
    fn set_fetch_max_bytes(&self, bytes: usize);

    /// Returns the current `fetch.wait.max.ms`.
    fn fetch_wait_millis(&self) -> Option<usize>;

    /// Sets `fetch.wait.max.ms` for later fetch requests. A value out of range is ignored.
    fn set_fetch_wait_millis(&self, millis: usize);

    /// Starts the count that [`take_received_bytes`](Self::take_received_bytes) returns.
    fn count_received_bytes(&self);

    /// Returns the compressed size of the fetch responses since the last call. Polling updates the count.
    fn take_received_bytes(&self) -> usize;

    /// Returns the number of messages and events that wait to be polled.
    fn queue_length(&self) -> usize;

    /// Returns a partition's end offset according to the last fetch response. It sends no request.
    fn known_end(&self, topic: &str, partition: i32) -> Option<i64>;
}

impl ConsumerExt for Consumer {
    fn renew_token(&self) {
        AnyClient::renew_token(self);
    }

    fn fetch_max_bytes(&self) -> Option<usize> {
        Setting::MaxBytes.get(self)
    }

    fn set_fetch_max_bytes(&self, bytes: usize) {
        Setting::MaxBytes.set(self, bytes);
    }

    fn fetch_wait_millis(&self) -> Option<usize> {
        Setting::MaxWaitMillis.get(self)
    }

    fn set_fetch_wait_millis(&self, millis: usize) {
        Setting::MaxWaitMillis.set(self, millis);
    }

    fn count_received_bytes(&self) {
        fetching::count_received_bytes(self);
    }

    fn take_received_bytes(&self) -> usize {
        fetching::take_received_bytes(self)
    }

    fn queue_length(&self) -> usize {
        fetching::queue_length(self)
    }

    fn known_end(&self, topic: &str, partition: i32) -> Option<i64> {
        fetching::known_end(self, topic, partition)
    }
}
