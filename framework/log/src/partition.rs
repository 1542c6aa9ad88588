//! The traits through which this crate reads and writes a log partition.

use std::time::Duration;

use shardgate_api::{Entry, EntryFilter, Interest, Result, async_trait};

use crate::{INTERNAL_KEY_PREFIX, snapshot};

/// A partition with Kafka's transactions and compaction.
///
/// Compaction goes through the log in order, and removes a record once a later record has the same
/// key. It keeps a tombstone for at least the tombstone retention after it first reaches that
/// tombstone.
#[async_trait]
pub trait Partition: Send + Sync + 'static {
    /// The name to use in log and error messages.
    fn name(&self) -> &str;

    /// Creates a reader of committed records. `length` is the partition's approximate end offset.
    fn reader(&self, length: i64) -> Box<dyn Reader>;

    /// Creates a writer that uses no transactions.
    async fn appender(&self) -> Result<Box<dyn Appender>>;

    /// An id that distinguishes this partition from an earlier one with the same name, if it is
    /// known.
    async fn id(&self) -> Option<String>;

    /// Kafka's `delete.retention.ms`, or `None` if the client may not read it.
    async fn tombstone_retention(&self) -> Result<Option<Duration>>;
}

/// Reads committed records in order, and stops before an open transaction.
#[async_trait]
pub trait Reader: Send {
    /// Sets where the next run starts. It is called at least once before [`next`](Self::next).
    fn seek(&mut self, start: Start, selection: Selection);

    /// Waits for the next run. An empty run means that the reader has connected, has skipped commit
    /// markers, or has reached the end. Cancel safe.
    async fn next(&mut self) -> Result<Run>;
}

/// A key and its new value. `None` is a tombstone.
pub type Write = (String, Option<Vec<u8>>);

/// Writes records outside any transaction.
#[async_trait]
pub trait Appender: Send {
    /// Writes the records in order, and returns the offset of the last one. After an error, any of
    /// the records may still be written.
    async fn append(&mut self, writes: Vec<Write>) -> Result<i64>;

    /// The size of the largest value that the partition accepts.
    fn max_value_bytes(&self) -> usize;
}

/// Where a [`Reader`] continues after a seek.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// At the oldest record.
    Beginning,
    /// At this offset, or at the first record after it.
    Offset(i64),
    /// This many offsets before the end that readers can see.
    BeforeEnd(i64),
}

/// Which records a [`Run`] keeps.
#[derive(Clone, Copy)]
pub enum Selection {
    /// Only the records of snapshots.
    Snapshots,
    /// The records of snapshots, and the runtime's entries that pass the filter.
    Entries(Option<EntryFilter>),
}

/// A batch of consecutive committed records. Passing records on one at a time would take longer
/// than reading them.
#[derive(Default)]
pub struct Run {
    /// Whether the reader is now at the visible end, which may be an open transaction.
    pub is_at_end: bool,
    /// The runtime's entries with their offsets. Entries from a snapshot have negative offsets.
    pub(crate) entries: Vec<(i64, Entry)>,
    pub(crate) snapshot_records: Vec<(i64, Entry)>,
    /// The offset after the last record, even if that record was filtered out. 0 if there was no
    /// record.
    pub(crate) end: i64,
    /// The size of the runtime's entries, including those that were filtered out.
    pub(crate) bytes: u64,
    /// The offset of the snapshot's anchor, if the entries come from a snapshot. Otherwise 0.
    pub(crate) snapshot_anchor: i64,
}

impl Run {
    /// Removes and returns the runtime's entries, which exclude claims and snapshot records.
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
            && !key.starts_with(INTERNAL_KEY_PREFIX.as_bytes())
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
