//! Decides how many bytes a consumer requests in one fetch. This module does no I/O.
//!
//! Brokers apply the fetch size to compressed bytes, and librdkafka decompresses a whole response
//! at once. So the size starts small, and grows only while responses are full and expand little. A
//! broker always sends at least one batch, however small the size is.

use std::time::{Duration, Instant};

/// Batches of this size stay within a few MiB even where they expand several thousand times.
const MIN_BYTES: usize = 1 << 10;

/// The memory that one response should take once it is expanded.
const TARGET_BYTES: usize = 2 << 20;

const GROWTH: usize = 4;

/// How long the highest expansion ratio is remembered. Partitions compress differently, and a
/// response does not always include all of them.
const EXPANSION_TTL: Duration = Duration::from_secs(30);

pub(super) struct FetchSize {
    bytes: usize,
    max_bytes: usize,
    /// The highest recent ratio of memory to received bytes, and when it was seen.
    expansion: Option<(usize, Instant)>,
    received_before: usize,
}

impl FetchSize {
    pub(super) fn new(max_bytes: usize) -> Self {
        let max_bytes = max_bytes.max(MIN_BYTES);
        Self { bytes: MIN_BYTES, max_bytes, expansion: None, received_before: 0 }
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Updates the size. Since the last call, `received` bytes of responses have arrived, and
    /// messages that take `expanded` bytes of memory have been queued.
    pub(super) fn observe(&mut self, received: usize, expanded: usize, now: Instant) {
        // A response is counted before it is decompressed, so the messages may come from a response
        // of the previous interval.
        let source = received + std::mem::replace(&mut self.received_before, received);
        self.expansion.take_if(|(_, seen)| now - *seen > EXPANSION_TTL);
        if let Some(ratio) = expanded.checked_div(source)
            && self.expansion.is_none_or(|(highest, _)| ratio >= highest)
        {
            self.expansion = Some((ratio, now));
        }

        let wanted = if received.min(expanded) >= self.bytes {
            self.bytes.saturating_mul(GROWTH)
        } else if expanded < self.bytes / GROWTH {
            // Shrink while idle, because the next records may compress better than the earlier
            // ones.
            self.bytes / 2
        } else {
            self.bytes
        };
        let safe = TARGET_BYTES / self.expansion.map_or(1, |(ratio, _)| ratio.max(1));
        self.bytes = wanted.min(safe).clamp(MIN_BYTES, self.max_bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Fetches five full responses in each of 20 intervals. Returns the largest decompressed size.
    fn catch_up(size: &mut FetchSize, ratio: usize, now: Instant) -> usize {
        let interval = |_| {
            let response = size.bytes();
            size.observe(5 * response, 5 * response * ratio, now);
            response * ratio
        };
        (0..20).map(interval).max().unwrap()
    }

    #[test]
    fn uncompressed_records_reach_the_configured_size() {
        let mut size = FetchSize::new(1 << 20);
        assert_eq!(catch_up(&mut size, 1, Instant::now()), 1 << 20);
    }

    #[test]
    fn a_response_of_compressed_records_stays_near_the_target() {
        for ratio in [5, 100, 2000] {
            let largest = catch_up(&mut FetchSize::new(2 << 20), ratio, Instant::now());
            assert!((TARGET_BYTES / 2..=2 * TARGET_BYTES).contains(&largest), "{ratio}: {largest}");
        }
    }

    #[test]
    fn a_high_expansion_is_remembered_for_a_while_and_a_quiet_time_resets_the_size() {
        let (mut size, start) = (FetchSize::new(2 << 20), Instant::now());
        catch_up(&mut size, 1000, start);
        assert!(catch_up(&mut size, 1, start) < 8 << 10);
        let later = start + 2 * EXPANSION_TTL;
        assert_eq!(catch_up(&mut size, 1, later), 2 << 20);
        (0..20).for_each(|_| size.observe(40_000, 0, later));
        assert_eq!(size.bytes(), MIN_BYTES);
    }
}
