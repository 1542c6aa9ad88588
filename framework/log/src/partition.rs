//! How the log is reached.

use std::time::Duration;

use shardgate_api::{Entry, EntryFilter, Interest, Result, async_trait};

use crate::{OWN_KEY_PREFIX, snapshot};

/// One partition with transactions and compaction, as Kafka has them.
///
/// Compaction removes a record once a later record has its key, and goes through the log in order.
/// It removes a tombstone no sooner than the tombstone retention after it first came to it.
#[async_trait]
pub trait Partition: Send + Sync + 'static {
    /// For messages.
    fn name(&self) -> &str;

    /// A reader of committed records. The partition has about `length` offsets.
    fn reader(&self, length: i64) -> Box<dyn Reader>;

    /// A writer that needs no transaction.
    async fn appender(&self) -> Result<Box<dyn Appender>>;

    /// Tells this partition from an earlier one of the same name. `None` if that is not known.
    async fn id(&self) -> Option<String>;

    /// Kafka's `delete.retention.ms`. `None` if we may not read it.
    async fn tombstone_retention(&self) -> Result<Option<Duration>>;
}

/// Reads committed records in order. It stops in front of an open transaction.
#[async_trait]
pub trait Reader: Send {
    /// Says where the next run begins. Called before the first [`next`](Self::next).
    fn seek(&mut self, start: Start, selection: Selection);

    /// Waits for the next run. A run without records says that the reader has connected, has passed
    /// commit markers, or has reached the end. Cancel safe.
    async fn next(&mut self) -> Result<Run>;
}

/// A key and its new value. `None` is a tombstone.
pub type Write = (String, Option<Vec<u8>>);

/// Writes records outside any transaction.
#[async_trait]
pub trait Appender: Send {
    /// Writes in order, and returns the offset of the last record. After an error, any part may still arrive.
    async fn append(&mut self, writes: Vec<Write>) -> Result<i64>;

    /// The size of the largest value that the partition takes.
    fn max_value_bytes(&self) -> usize;
}

/// Where a [`Reader`] goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// At the oldest record.
    Beginning,
    /// At this offset, or at the first record after it.
    Offset(i64),
    /// This many offsets before the last that a reader may see.
    BeforeEnd(i64),
}

/// Which records a [`Run`] keeps.
#[derive(Clone, Copy)]
pub enum Selection {
    /// Only the records of snapshots.
    Snapshots,
    /// Those, and the runtime's entries as far as the filter wants them.
    Entries(Option<EntryFilter>),
}

/// Consecutive committed records. Handing them over one by one takes longer than reading them.
#[derive(Default)]
pub struct Run {
    /// Whether the reader is now at the visible end, which may be an open transaction.
    pub is_at_end: bool,
    /// The runtime's entries, each with its offset. Those of a snapshot have negative offsets.
    pub(crate) entries: Vec<(i64, Entry)>,
    pub(crate) snapshot_records: Vec<(i64, Entry)>,
    /// The offset after the last record, also if that record was left out. 0 without any record.
    pub(crate) end: i64,
    /// The size of the runtime's entries, including those that were left out.
    pub(crate) bytes: u64,
    /// If the entries come from a snapshot: the offset as of which it was taken. Otherwise 0.
    pub(crate) snapshot_anchor: i64,
}

impl Run {
    /// Takes the entries that are not the log's own records.
    pub fn take_entries(&mut self) -> impl Iterator<Item = (i64, Entry)> {
        self.entries.drain(..)
    }

    /// Adds the next record.
    pub fn add(&mut self, offset: i64, key: &[u8], value: Option<&[u8]>, selection: Selection) {
        self.end = offset + 1;
        if snapshot::is_snapshot_key(key) {
            let record = Entry::new(key.to_vec(), value.map(<[u8]>::to_vec));
            self.snapshot_records.push((offset, record));
        } else if let Selection::Entries(filter) = selection
            && !key.starts_with(OWN_KEY_PREFIX.as_bytes())
        {
            self.bytes += (key.len() + value.map_or(0, <[u8]>::len)) as u64;
            self.add_entry(offset, key, value, filter);
        }
    }

    pub(crate) fn add_entry(
        &mut self,
        offset: i64,
        key: &[u8],
        value: Option<&[u8]>,
        filter: Option<EntryFilter>,
    ) {
        let entry = match filter.map_or(Interest::Whole, |filter| filter(key, value)) {
            Interest::None => return,
            Interest::Presence => Entry::new(Vec::new(), Some(Vec::new())),
            _ => Entry::new(key.to_vec(), value.map(<[u8]>::to_vec)),
        };
        self.entries.push((offset, entry));
    }
}
