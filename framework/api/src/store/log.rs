//! The checkpoint log: the committed entries of a checkpoint store, as a stream.

use async_trait::async_trait;

use crate::Result;

/// A key of the checkpoint store and its newest value. The runtime owns both formats.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// The key, of up to 8 KiB.
    pub key: Vec<u8>,
    /// The value, or `None` if the key was deleted.
    pub value: Option<Vec<u8>>,
}

impl Entry {
    /// An entry from its parts.
    pub fn new(key: Vec<u8>, value: Option<Vec<u8>>) -> Self {
        Self { key, value }
    }
}

/// What a [`CheckpointLog`] yields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum LogEvent {
    /// A committed entry. It may come from any holder, including the one that reads the log.
    Entry(Entry),
    /// The log has yielded every entry that was committed before the claim, except those that a later
    /// entry has replaced. That entry may still follow. This event occurs once.
    Loaded,
}

/// How much the reader of a [`CheckpointLog`] needs of an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Interest {
    /// The key and the value.
    Whole,
    /// Only that such entries exist. The log may yield an empty key and value in their place.
    Presence,
    /// Nothing. The log may skip the entry.
    None,
}

/// Decides from an entry's key and value how much of the entry is needed.
pub type EntryFilter = fn(&[u8], Option<&[u8]>) -> Interest;

/// The committed entries of a checkpoint store: first the existing entries, then each new one.
///
/// Calls never overlap. If the store is a table, use [`TableLog`](crate::TableLog), which
/// implements this trait.
#[async_trait]
pub trait CheckpointLog: Send {
    /// Waits for the next event. Must be cancel safe.
    ///
    /// An entry must come after every entry that was committed before it was written, except
    /// entries that have since been replaced or deleted. Before [`LogEvent::Loaded`], this order is
    /// required only among the entries of one key, and among the entries of the transforms' state.
    async fn next(&mut self) -> Result<LogEvent>;

    /// Says which entries the caller needs, so that the log may skip the others.
    ///
    /// Called only before the first [`next`](Self::next). A [`replay`](Self::replay) must still
    /// yield every entry, except those marked [`Interest::Presence`].
    fn set_filter(&mut self, filter: EntryFilter) {
        let _ = filter;
    }

    /// Whether the log is getting closer to [`LogEvent::Loaded`], although it has yielded nothing
    /// for a while.
    ///
    /// Called between calls to [`next`](Self::next). If a silent log is not advancing, the runtime
    /// assumes that a writer blocks the log, and gives up after 30 s.
    fn is_advancing(&self) -> bool {
        false
    }

    /// Returns a second log of the same store, which starts at the beginning.
    ///
    /// The new log yields [`LogEvent::Loaded`] once it has passed this log's newest event that was
    /// not a deletion. It must cost nothing until it is first read.
    fn replay(&self) -> Box<dyn CheckpointLog>;

    /// How far this replay will read. Called only on a replay that has not been read yet.
    ///
    /// The replay with the highest reach can replace the other replays of the same store, so that a
    /// worker's tasks share one pass. With `None`, each task makes its own pass.
    fn replay_reach(&self) -> Option<i64> {
        None
    }
}
