//! Measures what a consumer fetches, and applies the fetch size and the fetch wait to it.

use std::time::Instant;

use shardgate_kafka::Consumer;
use shardgate_kafka::native::fetching::{self, Setting};

use super::fetch_size::FetchSize;

/// A broker holds a fetch that finds no records, and the consumer sends it no other meanwhile.
/// While partitions are suspended, a long wait would delay their return.
const SHORT_WAIT_MILLIS: usize = 10;

pub(super) struct Throttle<'a> {
    consumer: &'a Consumer,
    size: FetchSize,
    configured_wait_millis: usize,
    /// The messages that were polled since the last adjustment, and the memory that they took.
    polled: usize,
    polled_bytes: usize,
    /// The queue's length and the average memory of a message, at the last adjustment.
    queued: usize,
    message_bytes: usize,
}

impl<'a> Throttle<'a> {
    /// Call it before a partition is assigned. The configured fetch size becomes the upper limit.
    pub(super) fn new(consumer: &'a Consumer) -> Self {
        let size = FetchSize::new(Setting::MaxBytes.get(consumer).unwrap_or_default());
        Setting::MaxBytes.set(consumer, size.bytes());
        fetching::count_received_bytes(consumer);
        Self {
            consumer,
            size,
            configured_wait_millis: Setting::MaxWaitMillis
                .get(consumer)
                .unwrap_or(SHORT_WAIT_MILLIS),
            polled: 0,
            polled_bytes: 0,
            queued: 0,
            message_bytes: 0,
        }
    }

    /// Notes messages that were polled, and the memory that their copies take.
    pub(super) fn note_polled(&mut self, messages: usize, bytes: usize) {
        self.polled += messages;
        self.polled_bytes += bytes;
    }

    /// Sets the fetch size from what has arrived since the last call. Returns whether any message
    /// was polled in that time.
    pub(super) fn adjust(&mut self, now: Instant) -> bool {
        let (polled, bytes) =
            (std::mem::take(&mut self.polled), std::mem::take(&mut self.polled_bytes));
        self.message_bytes = bytes.checked_div(polled).unwrap_or(self.message_bytes);
        // librdkafka tells only the length of its queue, so the bytes in it are an estimate.
        let queued = fetching::queue_length(self.consumer);
        let arrived = (polled + queued).saturating_sub(std::mem::replace(&mut self.queued, queued));
        let received = fetching::take_received_bytes(self.consumer);
        self.size.observe(received, arrived.saturating_mul(self.message_bytes), now);
        Setting::MaxBytes.set(self.consumer, self.size.bytes());
        polled > 0
    }

    pub(super) fn shorten_wait(&self) {
        Setting::MaxWaitMillis
            .set(self.consumer, self.configured_wait_millis.min(SHORT_WAIT_MILLIS));
    }

    pub(super) fn restore_wait(&self) {
        Setting::MaxWaitMillis.set(self.consumer, self.configured_wait_millis);
    }
}
