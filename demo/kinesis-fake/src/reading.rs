//! Resolves starting positions and builds pages, for both polling and fan-out.

use serde_json::{Value, json};

use crate::faults::Fault;
use crate::stream::{Record, Shard, Stream, now_millis, serial};
use crate::wire::{Exception, StartingPosition, invalid, not_found};

pub(crate) const RECORDS_PER_PAGE: usize = 10_000;

/// A position in a shard. Between two records, a reader advances through time at a limited rate.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cursor {
    /// The index of the next record.
    pub record: usize,
    /// The time that the reader has reached.
    pub millis: u64,
}

pub(crate) struct Page {
    pub records: Vec<Record>,
    pub bytes: usize,
    pub next: Cursor,
    /// Whether the page ends before the next record or the present, because it covers only a
    /// limited time without records.
    pub is_crawling: bool,
    /// The response's `MillisBehindLatest`, and its `ChildShards` at the shard's end.
    pub fields: Value,
    /// Whether the response must report the end of the shard.
    pub is_last: bool,
}

impl Stream {
    pub(crate) fn live_shard(&mut self, index: usize) -> Result<&mut Shard, Exception> {
        match self.shards.get_mut(index) {
            Some(shard) if !shard.is_expired => Ok(shard),
            _ => not_found("Shard not found"),
        }
    }

    /// Reads a page that starts at `from`, with at most `limit` records and bytes. A trimmed
    /// position causes no error.
    pub(crate) fn page(
        &self,
        index: usize,
        from: Cursor,
        limit: (usize, usize),
        fault: Option<Fault>,
    ) -> Page {
        let (shard, (max_records, max_bytes), now) = (&self.shards[index], limit, now_millis());
        let kept_hours = u64::from(self.retention_hours + self.trims_late_hours);
        let horizon = now.saturating_sub(kept_hours * 3_600_000);
        let first_kept = shard.records.partition_point(|record| record.arrival_millis < horizon);
        let mut next = Cursor {
            record: from.record.max(first_kept),
            millis: from.millis.max(horizon).max(shard.opened_millis),
        };

        let stride = self.empty_time_per_page.as_millis() as u64;
        let is_withheld = matches!(fault, Some(Fault::EmptyPage | Fault::FalseEnd));
        let (mut records, mut bytes) = (Vec::new(), 0);
        for record in shard.records.iter().skip(next.record).take(max_records) {
            let is_full = bytes + record.data.len() > max_bytes && !records.is_empty();
            if is_withheld || is_full || record.arrival_millis > next.millis + stride {
                break;
            }
            bytes += record.data.len();
            records.push(record.clone());
            next =
                Cursor { record: next.record + 1, millis: next.millis.max(record.arrival_millis) };
        }

        // A period without records lasts until the next record, the shard's end or the present.
        let unread = shard.records.get(next.record).map(|record| record.arrival_millis);
        let empty_until = unread.or(shard.closed_millis).unwrap_or(now);
        let is_crawling = empty_until > next.millis + stride;
        next.millis = empty_until.min(next.millis + stride);
        let has_more = is_crawling || unread.is_some();
        let behind = if has_more { now.saturating_sub(next.millis).max(1) } else { 0 };
        let is_end = shard.is_closed()
            && !has_more
            && !is_withheld
            && (records.is_empty() || !self.ends_with_empty_page);
        let mut fields = json!({ "MillisBehindLatest": behind });
        if is_end {
            fields["ChildShards"] = self.children(index);
        }
        let is_last = is_end || fault == Some(Fault::FalseEnd);
        Page { records, bytes, next, is_crawling, fields, is_last }
    }

    fn children(&self, parent: usize) -> Value {
        let shards = self.shards.iter().enumerate();
        let describe = |(index, shard): (usize, &Shard)| {
            let parents: Vec<_> = shard.parents.iter().copied().map(Shard::id).collect();
            json!({ "ShardId": Shard::id(index), "ParentShards": parents, "HashKeyRange": shard.hash_range() })
        };
        shards.filter(|(_, shard)| shard.parents.contains(&parent)).map(describe).collect()
    }
}

impl Shard {
    /// Resolves the position at which reading starts.
    pub(crate) fn locate(&self, start: &StartingPosition) -> Result<Cursor, Exception> {
        let records = &self.records;
        let named = start.sequence_number.as_deref().and_then(serial);
        let named = named.and_then(|serial| Some((serial, self.time_of(serial)?)));
        let (record, millis) = match (start.r#type.as_str(), named, start.timestamp) {
            ("TRIM_HORIZON", ..) => (0, 0),
            ("LATEST", ..) => (records.len(), now_millis()),
            ("AT_SEQUENCE_NUMBER", Some((at, time)), _) => {
                (records.partition_point(|record| record.serial < at), time)
            }
            ("AFTER_SEQUENCE_NUMBER", Some((at, _)), _)
                if self.last_serial.is_some_and(|last| at >= last) =>
            {
                return invalid(
                    "StartingSequenceNumber is the ending sequence number of a closed shard",
                );
            }
            ("AFTER_SEQUENCE_NUMBER", Some((at, time)), _) => {
                (records.partition_point(|record| record.serial <= at), time)
            }
            ("AT_TIMESTAMP", _, Some(seconds)) => {
                let time = (seconds * 1000.0).round() as u64;
                if time > now_millis() {
                    return invalid("The timestamp cannot be later than the current time");
                }
                // Arrival times can go backwards, so a binary search would not work.
                (records.iter().take_while(|record| record.arrival_millis < time).count(), time)
            }
            _ => {
                return invalid(
                    "The starting position is incomplete, or did not come from this shard",
                );
            }
        };
        Ok(Cursor { record, millis })
    }

    /// The time that a sequence number represents, if this shard issued the number.
    fn time_of(&self, serial: u64) -> Option<u64> {
        match self.records.binary_search_by_key(&serial, |record| record.serial) {
            Ok(index) => Some(self.records[index].arrival_millis),
            Err(_) if serial == self.first_serial => Some(self.opened_millis),
            Err(_) => self.continuations.get(&serial).copied(),
        }
    }

    pub(crate) fn hash_range(&self) -> Value {
        json!({ "StartingHashKey": self.range.start().to_string(), "EndingHashKey": self.range.end().to_string() })
    }
}
