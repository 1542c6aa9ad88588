//! Stops a shard's reader at the end of a backfill.

use jiff::{SignedDuration, Timestamp};
use shardgate_api::{Batch, Result};

use crate::position::Position;
use crate::source::page::position_after;

/// A record becomes readable a moment after its arrival time. So a shard without a record past the
/// end is read this much further.
const VISIBILITY_DELAY: SignedDuration = SignedDuration::from_secs(3);

pub(crate) struct ShardEnd {
    time: Timestamp,
    /// The arrival time of the first record that this reader has read, in milliseconds.
    first: Option<i64>,
}

impl ShardEnd {
    pub(crate) fn new(time: Timestamp) -> Self {
        Self { time, first: None }
    }

    /// Whether an open shard that is read up to `time`, by the service's clock, has reached the end.
    pub(crate) fn is_reached_at(&self, time: Timestamp) -> bool {
        time.duration_since(self.time) >= VISIBILITY_DELAY
    }

    /// Removes the records past the end.
    pub(crate) fn apply(&mut self, batch: &mut Batch<Position>) -> Result<()> {
        let end = self.time.as_millisecond();
        batch.stop_before(
            |record| record.timestamp.is_some_and(|arrival| arrival >= end),
            |origin| Ok(position_after(origin)),
        )?;
        self.first = self.first.or(batch.records.first().and_then(|record| record.timestamp));
        let last = batch.records.last().and_then(|record| record.timestamp);
        batch.share_done =
            self.first.zip(last).map(|(first, last)| (last - first) as f32 / (end - first) as f32);
        Ok(())
    }
}
