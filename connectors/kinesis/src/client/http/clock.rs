//! Estimates the service's clock from the `Date` headers of its responses.

use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Mutex, PoisonError};

use http::HeaderMap;
use http::header::{AGE, DATE};
use jiff::fmt::rfc2822::DateTimeParser;
use jiff::{SignedDuration, Timestamp};
use tokio::time::Instant;

use super::READ_TIMEOUT;

/// Allows for `Date` having only whole seconds, and for the response's time in transit.
const TOLERANCE: SignedDuration = SignedDuration::from_mins(1);

#[derive(Clone, Copy, Debug)]
struct Observation {
    date: Timestamp,
    /// The service read its clock between `sent` and `received`.
    sent: Instant,
    received: Instant,
}

#[derive(Debug, Default)]
pub(crate) struct ServiceClock {
    last: Mutex<Option<Observation>>,
    skew_millis: AtomicI64,
}

impl ServiceClock {
    /// Records the `Date` of the response to a request that was sent at `sent`.
    pub(super) fn observe(&self, headers: &HeaderMap, sent: Instant) {
        let date = headers.get(DATE).map(|date| DateTimeParser::new().parse_timestamp(date));
        if let Some(Ok(date)) = date {
            let observation = Observation { date, sent, received: Instant::now() };
            *self.last.lock().unwrap_or_else(PoisonError::into_inner) = Some(observation);
            // `Date` is stale if a cache served the response, or if the process was frozen meanwhile.
            if !headers.contains_key(AGE) && sent.elapsed() <= READ_TIMEOUT {
                let skew = date.as_millisecond() - Timestamp::now().as_millisecond();
                self.skew_millis.store(skew, Ordering::Relaxed);
            }
        }
    }

    /// How far the service's clock is ahead of the local one, for signatures. Zero before any response.
    pub(crate) fn skew(&self) -> SignedDuration {
        SignedDuration::from_millis(self.skew_millis.load(Ordering::Relaxed))
    }

    /// The earliest and the latest time that the service's clock can show at `instant`.
    fn bounds(&self, instant: Instant) -> Option<(Timestamp, Timestamp)> {
        let last = *self.last.lock().unwrap_or_else(PoisonError::into_inner);
        let Observation { date, sent, received } = last?;
        let shifted = |since: Instant| {
            date.checked_add(instant - since).ok()?.checked_sub(since - instant).ok()
        };
        Some((shifted(received)?, shifted(sent)?.checked_add(SignedDuration::from_secs(1)).ok()?))
    }

    /// The service's time at `instant`, when the local clock showed `ours`.
    ///
    /// The local clock is more precise, so it is used unless it is provably wrong. If it is wrong,
    /// the earliest possible time is used, because an early time skips no record.
    pub(crate) fn at(&self, ours: Timestamp, instant: Instant) -> Timestamp {
        self.bounds_if_wrong(ours, instant).map_or(ours, |(earliest, _)| earliest)
    }

    /// The service's time now. Unlike [`at`](Self::at), it errs towards a later time.
    pub(crate) fn latest_now(&self) -> Timestamp {
        let ours = Timestamp::now();
        self.bounds_if_wrong(ours, Instant::now()).map_or(ours, |(_, latest)| latest)
    }

    /// The bounds at `instant`, if they prove that the local time `ours` is wrong.
    fn bounds_if_wrong(&self, ours: Timestamp, instant: Instant) -> Option<(Timestamp, Timestamp)> {
        self.bounds(instant).filter(|(earliest, latest)| !(*earliest..=*latest).contains(&ours))
    }

    /// Whether the service's clock is known to have reached `time`, within `TOLERANCE`.
    pub(crate) fn has_reached(&self, time: Timestamp) -> bool {
        self.bounds(Instant::now()).is_some_and(|(now, _)| time.duration_since(now) <= TOLERANCE)
    }
}
