//! How far a shard has been read, and where it is opened again. There is no I/O here.
//!
//! The position says which records are delivered. The "read through" time says that no unread
//! record is older. Two rules build on that time:
//!
//! - A shard that begins at the trim horizon races the trimming, so it gets a grace period.
//! - A quiet shard is opened by time, because Kinesis crawls through the empty time after a
//!   sequence number, a few minutes for each call.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use shardgate_api::Batch;

use crate::position::Position;
use crate::source::listing::Listing;

/// Records that expire within this time of a shard's first delivery are not reported as lost.
const HORIZON_GRACE: SignedDuration = SignedDuration::from_mins(5);

/// A quiet shard is opened this long before its "read through" time. An event can be up to a
/// subscription's five minutes older than it looks. The rest is for arrival times that run
/// backwards, and for the error of our clock.
const REOPEN_MARGIN: SignedDuration = SignedDuration::from_mins(10);

/// A "read through" time with exactly this fraction of a second marks a quiet shard. This is part
/// of the stored format, which has no room for another field.
///
/// Opening at any other such time could skip records. That time may come from a clock that is
/// ahead, from the grace period, or from the pipeline's start, when only a part of a shard's first
/// page was committed. Releases that do not know the mark read it as an ordinary time.
const QUIET_MARK_NANOS: i32 = 1;

/// The mark rounds a time down by less than this.
const MARK_ROUNDING: Duration = Duration::from_secs(1);

pub(crate) struct Progress {
    /// After the last batch returned, or the pinned start.
    pub position: Option<Position>,
    read_through: Option<Timestamp>,
    /// The sequence number to begin with, while there is no position.
    first: Option<String>,
    /// The shard is known to have had no records from this time until `read_through`.
    empty_since: Option<Timestamp>,
    /// How far empty pages of a closed shard have led. It is not stored, because the shard's
    /// children inherit its stored time, and this one may lie after their first records.
    passed: Option<Timestamp>,
    /// Whether this reader has come further from the horizon than the grace period.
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

    /// Begins at the Kinesis record that the position follows or lies in.
    pub(crate) fn repeat_last(&mut self) {
        if let Some(Position::After(number) | Position::Within(number, _)) = &self.position {
            (self.first, self.position) = (Some(number.clone()), None);
        }
    }

    /// Where to open the shard. That may be before the position, so skip the records that it covers.
    pub(crate) fn opening(&self) -> Option<Position> {
        match (self.read_through.and_then(quiet_since), &self.position) {
            (Some(time), Some(Position::At(start))) => Some(Position::At(time.max(*start))),
            (Some(time), _) => Some(Position::At(time)),
            (None, None) => self.first.clone().map(|number| Position::Within(number, 0)),
            (None, position) => position.clone(),
        }
    }

    /// The time from which records are wanted, if it has left the retention period.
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

    /// Whether it is no loss that the whole shard has expired: its records precede the start, or
    /// it is still in its grace period.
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

    /// Notes that an empty page of a closed shard has led to `time`.
    pub(crate) fn pass(&mut self, time: Option<Timestamp>) {
        self.passed = self.passed.max(time);
    }

    /// Notes a batch that is handed on, and sets its "read through" time to the one to store.
    /// `is_clock_checked` says that our clock is not ahead of the service's.
    pub(crate) fn advance(
        &mut self,
        batch: &mut Batch<Position>,
        horizon: Timestamp,
        is_clock_checked: bool,
    ) {
        // Without their finer digits, no time can carry the mark by chance.
        let reached = batch.read_through.map(whole_millis);
        let grace_end = whole_millis(horizon.checked_add(HORIZON_GRACE).unwrap_or(horizon));
        self.is_clear_of_horizon |= reached > Some(grace_end);
        if batch.position.is_some() {
            // An unread shard's time is the pipeline's start, so its first records set this to
            // the end of the grace period. Later ones keep it there, also after a restart.
            let floor = self.read_through.min(Some(grace_end));
            let floor = floor.filter(|_| !self.is_clear_of_horizon);
            self.read_through = reached.or(self.read_through).max(floor);
            self.position.clone_from(&batch.position);
            self.empty_since = reached;
        } else if let Some(mut reached) = reached {
            let empty_for = reached.duration_since(*self.empty_since.get_or_insert(reached));
            // The mark would make a busy shard read its last minutes again at each opening.
            if is_clock_checked && empty_for >= REOPEN_MARGIN {
                reached = Timestamp::new(reached.as_second(), QUIET_MARK_NANOS).unwrap_or(reached);
                if !batch.idle_for.is_zero() {
                    batch.idle_for += MARK_ROUNDING;
                }
            }
            // Empty pages can pass over time that was read before, or that nobody asked for.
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
