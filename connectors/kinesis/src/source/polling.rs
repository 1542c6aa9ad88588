//! Reads one shard with GetRecords.
//!
//! A shard that is behind is polled as fast as its limits allow. A shard that is caught up is
//! polled at an interval.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use shardgate_api::{Budget, Error, Result, async_trait};
use tokio::time::{Instant, sleep_until};

use crate::client::error::{CallError, Cause};
use crate::position::Position;
use crate::source::context::StreamContext;
use crate::source::feed::{Delivery, Feed};
use crate::source::page;

/// A shard serves five calls and 2 MiB a second.
const CALLS_PER_SECOND: usize = 5;
const BYTES_PER_SECOND: f64 = (2 << 20) as f64;

/// The pauses between calls on a shard that is caught up, unless `poll_interval` is set.
const PAUSE_AFTER_RECORDS: Duration = Duration::from_millis(200);
const PAUSE_WHEN_IDLE: Duration = Duration::from_secs(1);

/// Each call's `Limit` aims at a page of this size. A full page of 10 MiB would take that much
/// memory for each shard, and would throttle the shard's other readers for five seconds.
const TARGET_PAGE_BYTES: usize = 1 << 20;
const MAX_TARGET_BYTES: usize = 8 << 20;
const FIRST_LIMIT: usize = 25;
const MAX_LIMIT: usize = 10_000;

/// The number of records to request, if their average size is `record_bytes`. The page grows with
/// the time `lost` to a slow or throttled call, so that the reader still gets 1.5 MiB a second and
/// catches up with the producers.
fn limit(record_bytes: Option<usize>, lost: Duration) -> usize {
    let bytes = (3.0 * BYTES_PER_SECOND * lost.as_secs_f64()) as usize;
    let bytes = bytes.clamp(TARGET_PAGE_BYTES, MAX_TARGET_BYTES);
    record_bytes.map_or(FIRST_LIMIT, |each| bytes.div_ceil(each.max(1)).min(MAX_LIMIT))
}

/// Computes when the next call may be made. It measures from the time of each response, because the
/// service cannot have counted the call any later.
struct RateLimiter {
    /// When each of the last calls leaves the shard's one-second window, oldest first.
    window: [Instant; CALLS_PER_SECOND],
    next: Instant,
}

impl RateLimiter {
    fn new(now: Instant) -> Self {
        Self { window: [now; CALLS_PER_SECOND], next: now }
    }

    fn record_response(&mut self, now: Instant, bytes: usize, pause: Duration) {
        self.window.rotate_left(1);
        self.window[CALLS_PER_SECOND - 1] = now + Duration::from_secs(1);
        let transfer_time = Duration::from_secs_f64(bytes as f64 / BYTES_PER_SECOND);
        self.next = self.window[0].max(now + pause.max(transfer_time));
    }
}

pub(crate) struct Polling {
    context: Arc<StreamContext>,
    shard: Arc<str>,
    budget: Budget,
    /// The average record size in the last page that had records.
    record_bytes: Option<usize>,
    last_call: Duration,
    iterator: Option<String>,
    limiter: RateLimiter,
}

impl Polling {
    pub(crate) fn new(context: Arc<StreamContext>, shard: Arc<str>, budget: Budget) -> Self {
        let (limiter, last_call) = (RateLimiter::new(Instant::now()), Duration::ZERO);
        Self { context, shard, budget, record_bytes: None, last_call, iterator: None, limiter }
    }
}

#[async_trait]
impl Feed for Polling {
    async fn open(&mut self, position: Option<&Position>) -> Result<Result<(), CallError>> {
        loop {
            sleep_until(self.limiter.next).await;
            match self.context.stream.client.iterator(&self.shard, position).await {
                Err(error) if error.is_throttling() => {
                    self.limiter.next = Instant::now() + self.context.throttled(&error);
                }
                opened => return Ok(opened.map(|iterator| self.iterator = Some(iterator))),
            }
        }
    }

    async fn next(&mut self, _: Option<&Position>) -> Result<Option<Delivery>> {
        let Some(iterator) = self.iterator.take() else { return Ok(None) };
        let mut lost = self.last_call;
        let (output, reservation, generated_after, limit) = loop {
            sleep_until(self.limiter.next).await;
            // Call only once the budget has room. A response that waits for memory occupies one of the
            // connections that the pipeline's other tasks need too.
            drop(self.budget.reserve(1).await);
            let (sent_at, began) = (Timestamp::now(), Instant::now());
            let (client, limit) = (&self.context.stream.client, limit(self.record_bytes, lost));
            let response = client.records(&iterator, limit, Some(&self.budget)).await;
            match response {
                Ok((output, reservation, waited)) => {
                    // Exclude the wait for memory, because a larger page would make that wait
                    // worse.
                    self.last_call = began.elapsed().saturating_sub(waited);
                    break (output, reservation, Some(sent_at), limit);
                }
                Err(error) if error.is_throttling() => {
                    let pause = self.context.throttled(&error);
                    self.limiter.record_response(Instant::now(), 0, pause);
                    lost += pause;
                }
                Err(error) if error.cause == Cause::ExpiredIterator => {
                    self.limiter.record_response(Instant::now(), 0, PAUSE_AFTER_RECORDS);
                    return Ok(None);
                }
                // Reopening the shard either fixes a problem with the iterator or reports its
                // cause.
                Err(error) => return Err(Error::retry(error)),
            }
        };
        let (count, bytes) = (output.records.len(), page::size(&output.records));
        // More records may follow a full page, however recent its last record is.
        let min_behind = u64::from(count >= limit);
        let behind =
            output.millis_behind_latest.map(|millis| millis.unsigned_abs().max(min_behind));
        let behind = behind.map(Duration::from_millis);
        self.record_bytes = bytes.checked_div(count).or(self.record_bytes);
        let pause = match self.context.poll_interval {
            _ if behind.is_some_and(|behind| !behind.is_zero()) => Duration::ZERO,
            Some(interval) => interval,
            None if output.records.is_empty() => PAUSE_WHEN_IDLE,
            None => PAUSE_AFTER_RECORDS,
        };
        // A closed shard gets no more records, so a long pause would only delay its end.
        let is_closed = (self.context.stream.latest())
            .is_some_and(|listing| listing.ending_sequence_number(&self.shard).is_some());
        let pause = if is_closed { pause.min(PAUSE_AFTER_RECORDS) } else { pause };
        self.limiter.record_response(Instant::now(), bytes, pause);
        self.iterator = output.next_shard_iterator;
        Ok(Some(Delivery {
            records: output.records,
            behind,
            generated_after,
            idle_for: pause,
            is_last: self.iterator.is_none(),
            has_children: output.has_children,
            reservation,
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The times of the calls in milliseconds, if each response takes 10 ms.
    fn call_times(bytes: usize, pause_ms: u64) -> Vec<u128> {
        let start = Instant::now();
        let mut limiter = RateLimiter::new(start);
        let call = |_| {
            let made = limiter.next;
            limiter.record_response(
                made + Duration::from_millis(10),
                bytes,
                Duration::from_millis(pause_ms),
            );
            (made - start).as_millis()
        };
        (0..7).map(call).collect()
    }

    #[test]
    fn a_shard_that_is_behind_is_polled_at_once_but_only_five_times_a_second() {
        assert_eq!(call_times(0, 0), [0, 10, 20, 30, 40, 1010, 1020]);
    }

    #[test]
    fn a_shard_gains_on_its_writers_however_much_time_its_calls_lose() {
        for lost in [0, 100, 300, 600, 1000, 2000, 3000].map(Duration::from_millis) {
            let bytes = (limit(Some(1000), lost) * 1000) as f64;
            let rate = bytes / (bytes / BYTES_PER_SECOND + lost.as_secs_f64());
            assert!(rate > 1.1 * f64::from(1 << 20), "{lost:?}");
        }
    }

    #[test]
    fn a_large_page_is_paid_off_and_a_pause_is_kept() {
        assert_eq!(call_times(10 << 20, 200)[..3], [0, 5010, 10020]);
        assert_eq!(call_times(1000, 2000)[..3], [0, 2010, 4020]);
    }
}
