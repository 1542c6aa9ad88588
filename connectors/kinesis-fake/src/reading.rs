//! Where a starting position lies, and what the next page holds: the same in both ways of reading.

use serde_json::{Value, json};

use crate::faults::Fault;
use crate::stream::{Record, Shard, Stream, now_millis, serial};
use crate::wire::{Exception, StartingPosition, invalid, not_found};

pub(crate) const RECORDS_PER_PAGE: usize = 10_000;

pub(crate) struct Page {
    pub records: Vec<Record>,
    pub bytes: usize,
    /// The index of the record that follows.
    pub next: usize,
    /// `MillisBehindLatest`, and `ChildShards` at the end.
    pub fields: Value,
    /// Whether the answer must say that nothing follows.
    pub is_last: bool,
}

impl Stream {
    pub(crate) fn live_shard(&mut self, index: usize) -> Result<&mut Shard, Exception> {
        match self.shards.get_mut(index) {
            Some(shard) if !shard.is_expired => Ok(shard),
            _ => not_found("Shard not found"),
        }
    }

    /// At most `limit` records from `first` on. A trimmed position raises no error.
    pub(crate) fn page(
        &self,
        index: usize,
        first: usize,
        limit: (usize, usize),
        fault: Option<Fault>,
    ) -> Page {
        let (shard, (most_records, most_bytes)) = (&self.shards[index], limit);
        let kept_hours = u64::from(self.retention_hours + self.trims_late_hours);
        let horizon = now_millis().saturating_sub(kept_hours * 3_600_000);
        let first =
            first.max(shard.records.partition_point(|record| record.arrival_millis < horizon));

        let is_withheld = matches!(fault, Some(Fault::EmptyPage | Fault::FalseEnd));
        let (mut records, mut bytes) = (Vec::new(), 0);
        for record in
            shard.records.iter().skip(first).take(if is_withheld { 0 } else { most_records })
        {
            if bytes + record.data.len() > most_bytes && !records.is_empty() {
                break;
            }
            bytes += record.data.len();
            records.push(record.clone());
        }
        let next = first + records.len();
        let unread = shard.records.get(next);
        let behind =
            unread.map_or(0, |record| now_millis().saturating_sub(record.arrival_millis).max(1));
        let is_end = shard.is_closed()
            && unread.is_none()
            && !is_withheld
            && (records.is_empty() || !self.ends_with_empty_page);
        let mut fields = json!({ "MillisBehindLatest": behind });
        if is_end {
            fields["ChildShards"] = self.children(index);
        }
        Page { records, bytes, next, fields, is_last: is_end || fault == Some(Fault::FalseEnd) }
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
    /// The index of the first record to be read.
    pub(crate) fn locate(&self, start: &StartingPosition) -> Result<usize, Exception> {
        let records = &self.records;
        let named = start.sequence_number.as_deref().and_then(serial).filter(|serial| {
            *serial == self.first_serial
                || self.continuations.contains(serial)
                || records.binary_search_by_key(serial, |record| record.serial).is_ok()
        });
        match (start.r#type.as_str(), named, start.timestamp) {
            ("TRIM_HORIZON", ..) => Ok(0),
            ("LATEST", ..) => Ok(records.len()),
            ("AT_SEQUENCE_NUMBER", Some(at), _) => Ok(records.partition_point(|r| r.serial < at)),
            ("AFTER_SEQUENCE_NUMBER", Some(at), _)
                if self.last_serial.is_some_and(|last| at >= last) =>
            {
                invalid("StartingSequenceNumber is the ending sequence number of a closed shard")
            }
            ("AFTER_SEQUENCE_NUMBER", Some(at), _) => {
                Ok(records.partition_point(|r| r.serial <= at))
            }
            ("AT_TIMESTAMP", _, Some(seconds)) => match (seconds * 1000.0).round() as u64 {
                millis if millis > now_millis() => {
                    invalid("The timestamp cannot be later than the current time")
                }
                millis => Ok(records.partition_point(|record| record.arrival_millis < millis)),
            },
            _ => invalid("The starting position is incomplete, or did not come from this shard"),
        }
    }

    pub(crate) fn hash_range(&self) -> Value {
        json!({ "StartingHashKey": self.range.start().to_string(), "EndingHashKey": self.range.end().to_string() })
    }
}
