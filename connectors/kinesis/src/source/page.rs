//! Converts one GetRecords page or subscription event into batches of records.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use jiff::Timestamp;
use metrics::Counter;
use shardgate_api::{Batch, Header, Origin, Record, Rejected, SplitId};
use tokio::time::Instant;
use tracing::warn;

use crate::client::arn::Arn;
use crate::client::response::{KinesisRecord, SHARED_BUFFER_BYTES};
use crate::kpl::aggregate::{Aggregate, Unpacked, unpack};
use crate::position::Position;
use crate::source::config::OutOfRange;
use crate::source::listing::{Distribution, arn_of};

/// An aggregate can expand into millions of records, or repeat one long key many times. So a page
/// is split into batches of at most this many records, and about this many bytes.
const MAX_BATCH_RECORDS: usize = 10_000;
const MAX_BATCH_BYTES: usize = 10 << 20;

/// The memory of one record's slot in a batch. Doubled, because the batch's `Vec` may be half
/// empty.
const SLOT_BYTES: usize = 2 * size_of::<Record>();

/// The maximum size of a record's sequence number. The record's JSON took about as much again,
/// which leaves room in the reservation for its batch.
const RECORD_OVERHEAD: usize = 128;

const HEADERS: [&str; 4] = [
    "kinesis.stream",
    "kinesis.shard_id",
    "kinesis.sequence_number",
    "kinesis.sub_sequence_number",
];

/// The memory that those headers and their values add to a record.
const HEADER_BYTES: usize = HEADERS.len() * size_of::<Header>() + 64;

/// The bytes that count against a shard's read throughput limit.
pub(crate) fn size(records: &[KinesisRecord]) -> usize {
    records.iter().map(|record| record.data.len() + record.key.len()).sum()
}

/// The source's settings for converting records.
pub(crate) struct RecordOptions {
    pub deaggregate: bool,
    pub out_of_range: OutOfRange,
    pub metadata_headers: bool,
    pub out_of_range_records: Counter,
    pub has_warned: AtomicBool,
}

impl RecordOptions {
    fn count(&self, aggregate: &Aggregate) {
        self.out_of_range_records.increment(aggregate.out_of_range_records);
        if aggregate.out_of_range_records > 0 && !self.has_warned.swap(true, Ordering::Relaxed) {
            warn!(
                "an aggregate holds records whose keys belong to another shard; check that \
                 `out_of_range` suits the producer. Further such records are only counted"
            );
        }
    }
}

/// The state that all pages of one shard share.
pub(crate) struct ShardContext {
    options: Arc<RecordOptions>,
    range: RangeInclusive<u128>,
    /// The metadata headers of a plain record, with an empty sequence number. Empty unless
    /// `metadata_headers` is set.
    headers: Vec<Header>,
}

impl ShardContext {
    pub(crate) fn new(
        options: Arc<RecordOptions>,
        shard: &SplitId,
        range: RangeInclusive<u128>,
    ) -> Self {
        let stream = Arn::parse(arn_of(&shard.stream)).unwrap_or_default().name;
        let header = |(name, value): (&str, &str)| {
            Header::new(name.into(), Some(Bytes::copy_from_slice(value.as_bytes())))
        };
        let headers = HEADERS.into_iter().zip([stream, &shard.name, "", "0"]).map(header);
        Self { headers: headers.filter(|_| options.metadata_headers).collect(), options, range }
    }

    fn slot_bytes(&self) -> usize {
        SLOT_BYTES + if self.headers.is_empty() { 0 } else { HEADER_BYTES }
    }

    fn record(
        &self,
        key: Option<Bytes>,
        data: Bytes,
        arrival: Option<i64>,
        origin: Origin,
    ) -> Record {
        let mut record = Record::new(key, Some(data));
        record.headers = self.headers.clone();
        if let [.., number, sub_number] = &mut record.headers[..] {
            number.value = Some(origin.offset.clone());
            if let Some(index) = origin.part {
                sub_number.value = Some(index.to_string().into());
            }
        }
        (record.timestamp, record.origin) = (arrival, origin);
        record
    }
}

/// An aggregate whose sub-records have not all been put into batches yet.
struct Unpacking {
    aggregate: Aggregate,
    sequence_number: Bytes,
    arrival: Option<i64>,
    /// Sub-records before this index were delivered before the shard was reopened.
    first: u32,
    /// What happens to sub-records that belong to another shard, unless the stream's distribution
    /// is AUTO.
    rule: OutOfRange,
}

pub(crate) struct Page {
    records: std::vec::IntoIter<KinesisRecord>,
    unpacking: Option<Unpacking>,
    /// Chosen so that a batch takes no more memory than the page's response did.
    batch_records: usize,
    /// The memory of neighbouring batches that a batch may keep allocated, through shared buffers.
    overlap: usize,
    /// The position that the page was fetched from.
    from: Option<Position>,
    shard_context: Arc<ShardContext>,
    pub received: Instant,
    /// Fetched only when the page has a record that may be dropped.
    distribution: Option<Distribution>,
}

impl Page {
    /// Skips the records that `from` covers. Kinesis sends them again when a shard is opened by
    /// time.
    pub(crate) fn new(
        mut records: Vec<KinesisRecord>,
        from: Option<Position>,
        shard_context: Arc<ShardContext>,
    ) -> Self {
        if let Some(from) = &from {
            let covered = records.iter().take_while(|each| from.covers(&each.sequence_number));
            records.drain(..covered.count());
        }
        let room = size(&records) + records.len() * RECORD_OVERHEAD;
        let batch_records = (room / shard_context.slot_bytes()).clamp(16, MAX_BATCH_RECORDS);
        let (records, overlap) = (records.into_iter(), room.min(2 * SHARED_BUFFER_BYTES));
        Self {
            records,
            unpacking: None,
            batch_records,
            overlap,
            from,
            shard_context,
            received: Instant::now(),
            distribution: None,
        }
    }

    /// The memory of the page's remaining records, plus one batch that waits for the runtime.
    pub(crate) fn memory(&self) -> usize {
        let left = self.records.as_slice();
        size(left)
            + size_of_val(left)
            + left.len() * RECORD_OVERHEAD
            + self.batch_records * self.shard_context.slot_bytes()
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.unpacking.is_none() && self.records.len() == 0
    }

    /// Whether [`set_distribution`](Self::set_distribution) must be called before the page can
    /// continue.
    pub(crate) fn needs_distribution(&self) -> bool {
        self.distribution.is_none()
            && self.unpacking.as_ref().is_some_and(|next| next.rule != OutOfRange::Keep)
    }

    pub(crate) fn set_distribution(&mut self, distribution: Distribution) {
        self.distribution = Some(distribution);
    }

    /// Returns the next batch. Its position covers all consumed input, including input that
    /// produced no record.
    pub(crate) fn next_batch(&mut self) -> Batch<Position> {
        let mut batch = Batch::empty();
        batch.retained = self.overlap;
        batch.records.reserve_exact(self.records.len().min(self.batch_records));
        let (mut last, mut unpacked_bytes) = (None, 0);
        while !self.is_full(&batch.records, unpacked_bytes)
            && batch.rejected.is_none()
            && !self.needs_distribution()
        {
            let Some(mut unpacking) = self.unpacking.take() else {
                let Some(record) = self.records.next() else { break };
                last = self.open(record, &mut batch).or(last);
                continue;
            };
            batch.retained += unpacking.aggregate.size();
            let part = self.take_from(&mut unpacking, &mut batch.records, &mut unpacked_bytes);
            last = Some((Origin::new(unpacking.sequence_number.clone(), part), unpacking.arrival));
            self.unpacking = part.map(|_| unpacking);
        }
        if let Some((origin, arrival)) = last {
            batch.position = Some(position_after(&origin));
            batch.read_through =
                arrival.and_then(|millis| Timestamp::from_millisecond(millis).ok());
        }
        batch
    }

    fn is_full(&self, records: &[Record], unpacked_bytes: usize) -> bool {
        records.len() >= self.batch_records || unpacked_bytes >= MAX_BATCH_BYTES
    }

    /// Adds a plain record to the batch, and returns its origin and arrival time. For an aggregate,
    /// starts unpacking and returns `None`.
    fn open(
        &mut self,
        record: KinesisRecord,
        batch: &mut Batch<Position>,
    ) -> Option<(Origin, Option<i64>)> {
        let first = match &self.from {
            Some(Position::Within(number, index)) if record.sequence_number == *number => {
                index.saturating_add(1)
            }
            _ => 0,
        };
        let KinesisRecord { sequence_number, key, data, arrival } = record;
        let origin = Origin::new(sequence_number, None);
        // A partly delivered aggregate is finished, even if `deaggregate` has been turned off
        // since.
        let unpacked = if self.shard_context.options.deaggregate || first > 0 {
            unpack(&data, &self.shard_context.range)
        } else {
            Unpacked::Plain
        };

        let has_key = !key.is_empty();
        let whole = |origin: &Origin| {
            let key = Some(key).filter(|key| !key.is_empty());
            self.shard_context.record(key, data, arrival, origin.clone())
        };
        match unpacked {
            // The KCL gives a plain record the sub-sequence number 0. So a position within a plain
            // record means that the record was delivered.
            Unpacked::Plain if first > 0 => {}
            Unpacked::Plain => {
                let record = whole(&origin);
                batch.retained += record.size() + origin.offset.len();
                batch.records.push(record);
            }
            Unpacked::Invalid(reason) => {
                let reason =
                    format!("{reason}. With `deaggregate: false` it is delivered as it is");
                batch.rejected = Some(Rejected::new(whole(&origin), reason));
            }
            Unpacked::Aggregate(aggregate) => {
                self.shard_context.options.count(&aggregate);
                // A producer sends an aggregate to the shard of its first sub-record. If the
                // aggregate is in another shard or has no key, AUTO placed it, even if AUTO is off
                // now.
                let may_drop =
                    aggregate.out_of_range_records > 0 && aggregate.is_first_in_range && has_key;
                let rule = if may_drop {
                    self.shard_context.options.out_of_range
                } else {
                    OutOfRange::Keep
                };
                let sequence_number = origin.offset;
                self.unpacking =
                    Some(Unpacking { aggregate, sequence_number, arrival, first, rule });
                return None;
            }
        }
        Some((origin, arrival))
    }

    /// Moves sub-records into `records`. If the batch becomes full, returns the index of the last
    /// sub-record moved.
    fn take_from(
        &self,
        unpacking: &mut Unpacking,
        records: &mut Vec<Record>,
        bytes: &mut usize,
    ) -> Option<u32> {
        let keeps_out_of_range = match (self.distribution, unpacking.rule) {
            (Some(Distribution::Auto), _) | (_, OutOfRange::Keep) => true,
            (_, OutOfRange::DropRecord) => false,
            (_, OutOfRange::DropAggregate) => return None,
        };
        for sub in &mut unpacking.aggregate {
            if sub.index >= unpacking.first && (sub.in_range || keeps_out_of_range) {
                *bytes += sub.key.len() + sub.data.len();
                let origin = Origin::new(unpacking.sequence_number.clone(), Some(sub.index));
                records.push(self.shard_context.record(
                    Some(sub.key),
                    sub.data,
                    unpacking.arrival,
                    origin,
                ));
                if self.is_full(records, *bytes) {
                    return Some(sub.index);
                }
            }
        }
        None
    }
}

pub(crate) fn position_after(origin: &Origin) -> Position {
    let number = String::from_utf8_lossy(&origin.offset).into_owned();
    match origin.part {
        Some(index) => Position::Within(number, index),
        None => Position::After(number),
    }
}

#[cfg(test)]
mod tests;
