//! The service's time, as the `Date` headers of its answers tell it.

use std::sync::{Mutex, PoisonError};

use http::HeaderMap;
use http::header::DATE;
use jiff::fmt::rfc2822::DateTimeParser;
use jiff::{SignedDuration, Timestamp};
use tokio::time::Instant;

/// A `Date` has whole seconds, and its answer takes time to arrive.
const TOLERANCE: SignedDuration = SignedDuration::from_mins(1);

/// The last `Date`, and when it was received.
#[derive(Debug, Default)]
pub(crate) struct ServiceClock(Mutex<Option<(Timestamp, Instant)>>);

impl ServiceClock {
    pub(super) fn observe(&self, headers: &HeaderMap) {
        let date = headers.get(DATE).map(|date| DateTimeParser::new().parse_timestamp(date));
        if let Some(Ok(date)) = date {
            *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Some((date, Instant::now()));
        }
    }

    /// Whether the service's clock is known to have reached `time`, give or take a minute.
    pub(crate) fn has_reached(&self, time: Timestamp) -> bool {
        let last = *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        last.and_then(|(date, received)| date.checked_add(received.elapsed()).ok())
            .is_some_and(|now| time.duration_since(now) <= TOLERANCE)
    }
}
