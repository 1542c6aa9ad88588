//! Reading a checkpoint store.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::watch;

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
    /// A committed entry, of any holder, this one included.
    Entry(Entry),
    /// Everything that was committed before the claim has been yielded, or its replacement. Comes once.
    Loaded,
}

/// How much the reader of a [`CheckpointLog`] needs of an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Interest {
    /// All of it.
    Whole,
    /// Only that such entries exist. The log may yield an empty key and value in their place.
    Presence,
    /// Nothing.
    None,
}

/// Judges an entry by its key and its value.
pub type EntryFilter = fn(&[u8], Option<&[u8]>) -> Interest;

/// The committed entries of the checkpoint store: first those stored, then new ones as they come.
/// For a store that is a table, [`TableLog`] implements it.
#[async_trait]
pub trait CheckpointLog: Send {
    /// Waits for the next event. An entry comes after all that were committed before it was
    /// written, except those since replaced or deleted. Before [`LogEvent::Loaded`], this need hold
    /// only among the entries of one key, and among those of the transforms' state. Must be cancel safe.
    async fn next(&mut self) -> Result<LogEvent>;

    /// Says which entries the caller needs, so that the log may leave the others out. Called only
    /// before the first [`next`](Self::next). A [`replay`](Self::replay) still has every entry,
    /// but for those of which only the presence is needed.
    fn set_filter(&mut self, filter: EntryFilter) {
        let _ = filter;
    }

    /// Whether the log is getting closer to [`LogEvent::Loaded`], although it has yielded nothing for
    /// a while. The runtime takes other silence for a writer that blocks the log, and gives up after 30 s.
    fn is_advancing(&self) -> bool {
        false
    }

    /// Another log of the same store, from its beginning. It yields [`LogEvent::Loaded`] once it has
    /// passed the newest event of this one that was not a deletion. It must cost nothing until it is
    /// first read.
    fn replay(&self) -> Box<dyn CheckpointLog>;

    /// For a replay that has not been read yet: how far it will go. Among replays of one store, the
    /// one with the highest reach can be read in place of all, so that a worker's tasks share one
    /// pass. With `None`, each task makes its own.
    fn replay_reach(&self) -> Option<i64> {
        None
    }
}

/// A table with a row for each key that has a value. A row gets a new number each time that it is
/// written, which is above those of all rows that were *committed* before it.
#[async_trait]
pub trait EntryTable: Send + Sync + 'static {
    /// The first `limit` rows whose numbers are above `after`, in order, as of one moment.
    async fn rows(&self, after: i64, limit: usize) -> Result<Vec<(i64, Entry)>>;
}

const PAGE_ROWS: usize = 256;

/// How soon the commits of other processes are noticed.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

type Page = Pin<Box<dyn Future<Output = Result<Vec<(i64, Entry)>>> + Send>>;

/// Follows an [`EntryTable`] by asking it for new rows.
pub struct TableLog {
    table: Arc<dyn EntryTable>,
    commits: watch::Receiver<()>,
    after: i64,
    rows: std::vec::IntoIter<(i64, Entry)>,
    /// Kept over cancelled calls, or a slow table would be asked again and again.
    asking: Option<Page>,
    is_at_end: bool,
    is_loaded: bool,
}

impl TableLog {
    /// Make it after the fence. It asks twice a second, and whenever `commits` is sent to.
    pub fn new(table: Arc<dyn EntryTable>, commits: watch::Receiver<()>) -> Self {
        let (rows, asking, is_at_end, is_loaded) = Default::default();
        Self { table, commits, after: 0, rows, asking, is_at_end, is_loaded }
    }

    fn ask(&self) -> Page {
        let (table, after) = (Arc::clone(&self.table), self.after);
        let mut commits = self.is_at_end.then(|| self.commits.clone());
        Box::pin(async move {
            if let Some(commits) = &mut commits {
                tokio::select! {
                    Ok(()) = commits.changed() => {}
                    () = tokio::time::sleep(POLL_INTERVAL) => {}
                }
            }
            crate::deadline::read_table(table.rows(after, PAGE_ROWS)).await
        })
    }
}

#[async_trait]
impl CheckpointLog for TableLog {
    async fn next(&mut self) -> Result<LogEvent> {
        loop {
            if let Some((number, entry)) = self.rows.next() {
                self.after = number;
                return Ok(LogEvent::Entry(entry));
            }
            // A row that is written again moves to the end, so only there are all keys known.
            if self.is_at_end && !std::mem::replace(&mut self.is_loaded, true) {
                return Ok(LogEvent::Loaded);
            }
            let asking = match &mut self.asking {
                Some(asking) => asking,
                None => {
                    let asking = self.ask();
                    self.commits.mark_unchanged();
                    self.asking.insert(asking)
                }
            };
            let rows = asking.await;
            self.asking = None;
            let rows = rows?;
            (self.is_at_end, self.rows) = (rows.len() < PAGE_ROWS, rows.into_iter());
        }
    }

    fn replay(&self) -> Box<dyn CheckpointLog> {
        Box::new(Self::new(Arc::clone(&self.table), self.commits.clone()))
    }

    /// Every replay reads to the table's end, whenever it was made.
    fn replay_reach(&self) -> Option<i64> {
        Some(0)
    }
}
