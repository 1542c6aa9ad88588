//! Where a backfill stops.

use jiff::Timestamp;
use serde_json::Value;

use crate::{Batch, Origin, Record, Result};

/// A source's `end` key, as it was resolved when the pipeline first ran with it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct EndPoint {
    /// Records from this time on are not read.
    pub time: Timestamp,
    /// Anything else that the source's readers need, such as end offsets. It is stored, so later
    /// versions of the source must still be able to read it. Keep it under 1 MB as JSON.
    pub details: Value,
}

impl EndPoint {
    /// An end at `time`. `details` may be null.
    pub fn new(time: Timestamp, details: Value) -> Self {
        Self { time, details }
    }
}

impl<P> Batch<P> {
    /// If a record `is_past` the [`EndPoint`], removes that record and all later ones, moves the
    /// position back to just before it, and sets [`reaches_end_point`](Self::reaches_end_point).
    pub fn stop_before(
        &mut self,
        is_past: impl Fn(&Record) -> bool,
        position_after: impl FnOnce(&Origin) -> Result<P>,
    ) -> Result<()> {
        let all = self.records.iter().chain(self.rejected.as_ref().map(|last| &last.record));
        let Some((index, first)) = all.enumerate().find(|(_, record)| is_past(record)) else {
            return Ok(());
        };
        let time = first.timestamp.and_then(|millis| Timestamp::from_millisecond(millis).ok());
        self.read_through = self.read_through.min(time);
        self.records.truncate(index);
        self.position = self.records.last().map(|last| position_after(&last.origin)).transpose()?;
        self.rejected = None;
        // The split has unread records, so it has not ended.
        self.end = None;
        self.reaches_end_point = true;
        Ok(())
    }
}
