//! Tracks how far a shard has been read, and decides where to reopen it. This module does no I/O.
//!
//! The position says which records have been delivered. The "read through" time says that no unread
//! record is older than that time. Two rules depend on it:
//!
//! - A shard that starts at the trim horizon races against trimming, so it gets a grace period.
//! - A quiet shard is opened by time. After a sequence number, Kinesis advances through time
//!   without records by only a few minutes per call.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use shardgate_api::Batch;

use crate::position::Position;
use crate::source::listing::Listing;

/// Records that expire within this time of a shard's first delivery are not reported as lost.
const HORIZON_GRACE: SignedDuration = SignedDuration::from_mins(5);

/// A quiet shard is opened this long before its "read through" time. An event can be up to five
/// minutes (a subscription's lifetime) older than it appears. The rest of the margin covers arrival
/// times that go backwards, and the error of the local clock.
const REOPEN_MARGIN: SignedDuration = SignedDuration::from_mins(10);

/// A "read through" time with exactly this fraction of a second marks a quiet shard. The mark is
/// part of the stored format, which has no room for another field.
///
/// Opening a shard at an unmarked time could skip records. An unmarked time may come from a clock
/// that is ahead, or from the grace period. It may also be the pipeline's start time, if only a
/// part of the shard's first page was committed. Releases that do not know the mark read it as an
/// ordinary time.
const QUIET_MARK_NANOS: i32 = 1;

/// The mark rounds a time down by less than this.
const MARK_ROUNDING: Duration = Duration::from_secs(1);

pub(crate) struct Progress {
    /// The position after the last batch returned, or else the pinned start.
    pub position: Option<Position>,
    read_through: Option<Timestamp>,
    /// The sequence number to begin with, while there is no position.
    first: Option<String>,
    /// The shard is known to have had no records from this time until `read_through`.
    empty_since: Option<Timestamp>,
    /// The time that empty pages of a closed shard have reached. It is not stored, because the
    /// shard's children inherit the stored time, and this time may be later than their first
    /// records.
    passed: Option<Timestamp>,
    /// Whether this reader has been ahead of the trim horizon by more than the grace period.
    is_clear_of_horizon: bool,
}

impl Progress {
    pub(crate) fn new(position: Option<Position>, read_through: Option<Timestamp>) -> Self {
        let empty_since = read_through.and_then(quiet_since);
        Self {
            position,
            read_through,
            first: None,
            empty_since,
            passed: None,
            is_clear_of_horizon: false,
        }
    }

    /// Rewinds to the last Kinesis record that was delivered, completely or in part.
    pub(crate) fn repeat_last(&mut self) {
        if let Some(Position::After(number) | Position::Within(number, _)) = &self.position {
            (self.first, self.position) = (Some(number.clone()), None);
        }
    }

    /// Where to open the shard. This may be before the position, so the caller must skip the
    /// records that the position covers.
    pub(crate) fn opening(&self) -> Option<Position> {
        match (self.read_through.and_then(quiet_since), &self.position) {
            (Some(time), Some(Position::At(start))) => Some(Position::At(time.max(*start))),
            (Some(time), _) => Some(Position::At(time)),
            (None, None) => self.first.clone().map(|number| Position::Within(number, 0)),
            (None, position) => position.clone(),
        }
    }

    /// The time from which the reader needs records, if that time is before the trim horizon.
    pub(crate) fn at_risk(&self, shard: &str, listing: &Listing) -> Option<Timestamp> {
        let wanted = match &self.position {
            Some(Position::At(start)) => self.read_through.max(Some(*start)),
            Some(Position::After(last)) if listing.ending_sequence_number(shard) == Some(last) => {
                None
            }
            _ => self.read_through,
        };
        wanted
            .map(|wanted| wanted.max(self.passed.unwrap_or(wanted)))
            .filter(|wanted| *wanted < listing.horizon())
    }

    /// Whether the expiry of the whole shard does not count as data loss. That holds if its records
    /// precede the start, or if the shard is still in its grace period.
    pub(crate) fn is_expiry_harmless(&self, horizon: Timestamp, now: Timestamp) -> bool {
        let is_within_grace = |from: Timestamp, until: Timestamp| {
            (SignedDuration::ZERO..=HORIZON_GRACE).contains(&until.duration_since(from))
        };
        match &self.position {
            Some(Position::At(start)) if *start >= horizon => true,
            None | Some(Position::At(_)) => {
                self.read_through.is_some_and(|started| is_within_grace(started, now))
            }
            Some(_) => self.read_through.is_some_and(|through| is_within_grace(horizon, through)),
        }
    }

    /// Records that an empty page of a closed shard has reached `time`.
    pub(crate) fn pass(&mut self, time: Option<Timestamp>) {
        self.passed = self.passed.max(time);
    }

    /// Records a batch that is passed to the runtime, and sets its "read through" time to the value
    /// to store. `is_clock_checked` means that the local clock is not ahead of the service's.
    pub(crate) fn advance(
        &mut self,
        batch: &mut Batch<Position>,
        horizon: Timestamp,
        is_clock_checked: bool,
    ) {
        // Truncate to milliseconds, so that no time carries the quiet mark by chance.
        let reached = batch.read_through.map(whole_millis);
        let grace_end = whole_millis(horizon.checked_add(HORIZON_GRACE).unwrap_or(horizon));
        self.is_clear_of_horizon |= reached > Some(grace_end);
        if batch.position.is_some() {
            // An unread shard's time is the pipeline's start time, so its first records set the
            // floor to the end of the grace period. Later records keep that floor, even after a
            // restart.
            let floor = self.read_through.min(Some(grace_end));
            let floor = floor.filter(|_| !self.is_clear_of_horizon);
            self.read_through = reached.or(self.read_through).max(floor);
            self.position.clone_from(&batch.position);
            self.empty_since = reached;
        } else if let Some(mut reached) = reached {
            let empty_for = reached.duration_since(*self.empty_since.get_or_insert(reached));
            // Mark only quiet shards. A marked busy shard would reread its last minutes at each
            // opening.
            if is_clock_checked && empty_for >= REOPEN_MARGIN {
                reached = Timestamp::new(reached.as_second(), QUIET_MARK_NANOS).unwrap_or(reached);
                if !batch.idle_for.is_zero() {
                    batch.idle_for += MARK_ROUNDING;
                }
            }
            // Never move backwards. Empty pages can cover time that was already read, or that
            // precedes the start.
            self.read_through = self.read_through.max(Some(reached));
        }
        batch.read_through = self.read_through;
    }
}

/// If `read_through` carries the mark, the time at which the shard can be opened.
fn quiet_since(read_through: Timestamp) -> Option<Timestamp> {
    let is_marked = read_through.subsec_nanosecond() == QUIET_MARK_NANOS;
    whole_millis(read_through).checked_sub(REOPEN_MARGIN).ok().filter(|_| is_marked)
}

fn whole_millis(time: Timestamp) -> Timestamp {
    Timestamp::from_millisecond(time.as_millisecond()).unwrap_or(time)
}

#[cfg(test)]
mod tests;
