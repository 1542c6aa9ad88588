//! Measures what a consumer fetches, and adjusts its fetch size and fetch wait.

use std::time::Instant;

use shardgate_kafka::{Consumer, ConsumerExt};

use super::fetch_size::FetchSize;

/// A broker delays a fetch that finds no records, and the consumer sends that broker no other fetch
/// meanwhile. A long wait would therefore delay the resumption of suspended partitions.
const SHORT_WAIT_MILLIS: usize = 10;

pub(super) struct FetchTuner<'a> {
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

impl<'a> FetchTuner<'a> {
    /// Call this before any partition is assigned. The configured fetch size becomes the upper
    /// limit.
    pub(super) fn new(consumer: &'a Consumer) -> Self {
        let size = FetchSize::new(consumer.fetch_max_bytes().unwrap_or_default());
        consumer.set_fetch_max_bytes(size.bytes());
        consumer.count_received_bytes();
        Self {
            consumer,
            size,
            configured_wait_millis: consumer.fetch_wait_millis().unwrap_or(SHORT_WAIT_MILLIS),
            polled: 0,
            polled_bytes: 0,
            queued: 0,
            message_bytes: 0,
        }
    }

    /// Counts polled messages, and the memory that their copies take.
    pub(super) fn record_polled(&mut self, messages: usize, bytes: usize) {
        self.polled += messages;
        self.polled_bytes += bytes;
    }

    /// Sets the fetch size from what has arrived since the last call. Returns whether any message
    /// was polled in that time.
    pub(super) fn adjust(&mut self, now: Instant) -> bool {
        let (polled, bytes) =
            (std::mem::take(&mut self.polled), std::mem::take(&mut self.polled_bytes));
        self.message_bytes = bytes.checked_div(polled).unwrap_or(self.message_bytes);
        // librdkafka reports only the length of its queue, so the queued bytes are an estimate.
        let queued = self.consumer.queue_length();
        let arrived = (polled + queued).saturating_sub(std::mem::replace(&mut self.queued, queued));
        let received = self.consumer.take_received_bytes();
        self.size.observe(received, arrived.saturating_mul(self.message_bytes), now);
        self.consumer.set_fetch_max_bytes(self.size.bytes());
        polled > 0
    }

    pub(super) fn shorten_wait(&self) {
        self.consumer.set_fetch_wait_millis(self.configured_wait_millis.min(SHORT_WAIT_MILLIS));
    }

    pub(super) fn restore_wait(&self) {
        self.consumer.set_fetch_wait_millis(self.configured_wait_millis);
    }
}
