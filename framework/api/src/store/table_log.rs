//! A checkpoint log for stores that keep their entries in a table.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::watch;

use crate::{CheckpointLog, Entry, LogEvent, Result};

/// A checkpoint table, with one row for each key that has a value.
///
/// Each write gives the row a new number. That number must be higher than the numbers of all rows
/// that were *committed* before it.
#[async_trait]
pub trait EntryTable: Send + Sync + 'static {
    /// Returns the first `limit` rows whose numbers are above `after`, in order, from one
    /// consistent snapshot.
    ///
    /// Logs that share the table call this concurrently. A call is cancelled when its log is
    /// dropped, or after a minute without [`Progress`](crate::Progress).
    async fn rows(&self, after: i64, limit: usize) -> Result<Vec<(i64, Entry)>>;
}

const PAGE_ROWS: usize = 256;

/// How often the table is polled for the commits of other processes.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

type Page = Pin<Box<dyn Future<Output = Result<Vec<(i64, Entry)>>> + Send>>;

/// A [`CheckpointLog`] that polls an [`EntryTable`] for new rows.
pub struct TableLog {
    table: Arc<dyn EntryTable>,
    commits: watch::Receiver<()>,
    after: i64,
    rows: std::vec::IntoIter<(i64, Entry)>,
    /// The query in flight. It survives a cancelled `next`, because otherwise a slow query would
    /// restart for ever.
    query: Option<Page>,
    is_at_end: bool,
    is_loaded: bool,
}

impl TableLog {
    /// Creates the log. Call this after fencing the previous holder. The log polls twice a second,
    /// and whenever `commits` is notified.
    pub fn new(table: Arc<dyn EntryTable>, commits: watch::Receiver<()>) -> Self {
        Self {
            table,
            commits,
            after: 0,
            rows: Vec::new().into_iter(),
            query: None,
            is_at_end: false,
            is_loaded: false,
        }
    }

    fn next_page(&self) -> Page {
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
            // A rewritten row moves to the end of the table, so all keys are known only at the end.
            if self.is_at_end && !std::mem::replace(&mut self.is_loaded, true) {
                return Ok(LogEvent::Loaded);
            }
            let query = match &mut self.query {
                Some(query) => query,
                None => {
                    let query = self.next_page();
                    self.commits.mark_unchanged();
                    self.query.insert(query)
                }
            };
            let rows = query.await;
            self.query = None;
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
