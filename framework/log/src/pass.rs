//! Reads the log once: the newest snapshot, and then every record after it.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use shardgate_api::{EntryFilter, Error, Result, Timestamp, async_trait};
use tokio::sync::mpsc;
use tokio::time::Instant;
use tracing::Instrument;

use crate::snapshot::{Pointer, ReadError, SnapshotReader, find_pointer};
use crate::{Log, Reader, Run, Selection, Start, lock};

/// A commit in progress blocks readers briefly. Only a longer wait than this counts as blocked.
const BLOCKED_AFTER: Duration = Duration::from_millis(500);

/// A reader that is not blocked and makes no progress for this long has lost its broker.
const STALLED_AFTER: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Default)]
enum Status {
    /// The reader is waiting to connect.
    #[default]
    Starting,
    /// The reader last made progress at this time.
    Moving(Instant),
    /// The reader has been at the log's visible end since this time. That end may be an open
    /// transaction.
    AtEnd(Instant),
}

/// Tracks whether a pass makes progress. A pass can skip millions of commit markers without finding
/// a record.
#[derive(Default)]
pub(crate) struct Activity(Mutex<Status>);

impl Activity {
    pub(crate) fn is_advancing(&self) -> bool {
        match *lock(&self.0) {
            Status::Starting => true,
            Status::Moving(at) => at.elapsed() < STALLED_AFTER,
            Status::AtEnd(since) => since.elapsed() < BLOCKED_AFTER,
        }
    }

    /// Whether the reader has lost its broker, so that a new reader should be tried.
    pub(crate) fn is_stalled(&self) -> bool {
        matches!(*lock(&self.0), Status::Moving(at) if at.elapsed() >= STALLED_AFTER)
    }
}

/// A reader that keeps an [`Activity`] up to date.
struct MonitoredReader {
    reader: Box<dyn Reader>,
    activity: Arc<Activity>,
}

#[async_trait]
impl Reader for MonitoredReader {
    fn seek(&mut self, start: Start, selection: Selection) {
        let mut status = lock(&self.activity.0);
        if !matches!(*status, Status::Starting) {
            *status = Status::Moving(Instant::now());
        }
        self.reader.seek(start, selection);
    }

    async fn next(&mut self) -> Result<Run> {
        let run = self.reader.next().await?;
        let status = if run.is_at_end { Status::AtEnd } else { Status::Moving };
        *lock(&self.activity.0) = status(Instant::now());
        Ok(run)
    }
}

/// Which snapshot a pass begins with.
pub(crate) enum SnapshotChoice {
    /// Search the end of the log for a pointer to the newest snapshot.
    Search,
    /// Use this snapshot. `None` reads the whole log.
    Known(Option<Pointer>),
}

/// A pass that runs in a background task. Dropping this value stops the task.
pub(crate) struct Pass {
    runs: mpsc::Receiver<Result<Run>>,
    pub activity: Arc<Activity>,
}

impl Pass {
    /// Starts to read a log of about `length` offsets.
    pub(crate) fn start(
        log: Arc<Log>,
        length: i64,
        choice: SnapshotChoice,
        filter: Option<EntryFilter>,
    ) -> Self {
        let ((sender, runs), activity) = (mpsc::channel(2), Arc::<Activity>::default());
        let reader = MonitoredReader {
            reader: log.partition.reader(length),
            activity: Arc::clone(&activity),
        };
        let driver = Driver {
            log,
            reader,
            filter,
            runs: sender.clone(),
            has_sent: false,
            snapshot_expires_at: None,
        };
        let drive = async move {
            tokio::select! {
                biased;
                () = sender.closed() => {}
                Err(error) = driver.run(length, choice) => {
                    let _ = sender.send(Err(error)).await;
                }
            }
        };
        tokio::spawn(drive.in_current_span());
        Self { runs, activity }
    }

    /// Waits for the next run. Cancel safe.
    pub(crate) async fn next(&mut self) -> Result<Run> {
        let ended = || Err(Error::retry("the checkpoint reader has ended"));
        self.runs.recv().await.unwrap_or_else(ended)
    }
}

struct Driver {
    log: Arc<Log>,
    reader: MonitoredReader,
    filter: Option<EntryFilter>,
    runs: mpsc::Sender<Result<Run>>,
    has_sent: bool,
    snapshot_expires_at: Option<Timestamp>,
}

impl Driver {
    async fn run(mut self, length: i64, choice: SnapshotChoice) -> Result<()> {
        let pointer = match choice {
            SnapshotChoice::Search => find_pointer(&self.log, &mut self.reader, length).await?,
            SnapshotChoice::Known(pointer) => pointer,
        };
        let mut start = Start::Beginning;
        if let Some(pointer) = pointer {
            match self.send_snapshot(&pointer).await {
                Ok(()) => start = Start::Offset(pointer.anchor),
                Err(ReadError::Unusable) if !self.has_sent => {}
                Err(error) => return Err(error.into()),
            }
        }
        self.reader.seek(start, Selection::Entries(self.filter));
        loop {
            let run = self.reader.next().await?;
            // G1: a pass that took this long, for example in a frozen process, may have missed
            // tombstones.
            if self.snapshot_expires_at.is_some_and(|time| (self.log.settings.clock)() >= time) {
                return Err(Error::retry(
                    "the snapshot of the checkpoints has expired while they were read",
                ));
            }
            self.snapshot_expires_at.take_if(|_| run.end > length);
            if run.end > 0 {
                self.send(run).await;
            }
        }
    }

    /// Sends the snapshot's entries. With a filter there are few entries, so they are held back
    /// until the whole snapshot has been verified.
    async fn send_snapshot(&mut self, pointer: &Pointer) -> Result<(), ReadError> {
        let (log, filter) = (Arc::clone(&self.log), self.filter);
        let mut snapshot = SnapshotReader::open(&log, &mut self.reader, pointer).await?;
        let empty_run = || Run { snapshot_anchor: pointer.anchor, ..Run::default() };
        let (mut run, mut offset) = (empty_run(), i64::MIN);
        while let Some(entries) = snapshot.next_chunk(&mut self.reader).await? {
            for (key, value) in entries {
                run.add_entry(offset, key, Some(value), filter);
                offset += 1;
            }
            if filter.is_none() {
                self.send(std::mem::replace(&mut run, empty_run())).await;
            }
        }
        self.snapshot_expires_at = snapshot.expires_at;
        self.send(run).await;
        Ok(())
    }

    async fn send(&mut self, run: Run) {
        self.has_sent = true;
        // If the receiver is gone, this future is about to be dropped.
        let _ = self.runs.send(Ok(run)).await;
    }
}
