//! Writes a log's snapshots in the background, for one reader that follows the log.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use shardgate_api::{Entry, EntryFilter, Result};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use tracing::{Instrument, warn};

use super::schedule::Schedule;
use super::write::write_snapshot;
use super::{Pointer, ReadError, SnapshotReader, find_pointer};
use crate::{Log, Partition, Run, Settings, Write, lock};

/// The delay after a failed snapshot starts at this value, and doubles up to about 20 minutes.
const FIRST_RETRY: Duration = Duration::from_secs(10);
const MAX_DOUBLINGS: u32 = 7;

/// Tracks snapshots in the records that it observes, and writes the next snapshot when it is due.
pub struct Snapshotter {
    pub(crate) log: Arc<Log>,
    schedule: Mutex<Schedule>,
    /// The task that writes a snapshot. All forks share it, so only one runs at a time. It is
    /// aborted when the last fork is dropped.
    job: Arc<Mutex<JoinSet<()>>>,
}

impl Snapshotter {
    /// Creates a snapshotter without connecting.
    pub fn new(partition: Arc<dyn Partition>, settings: Settings) -> Self {
        let log = Arc::new(Log {
            partition,
            settings,
            unusable: Mutex::default(),
            failed_snapshots: 0.into(),
        });
        Self { log, schedule: Mutex::new(Schedule::new(settings)), job: Arc::default() }
    }

    /// A snapshotter for another reader of the same log.
    pub(crate) fn fork(&self) -> Self {
        let schedule = Mutex::new(Schedule::new(self.log.settings));
        Self { log: Arc::clone(&self.log), schedule, job: Arc::clone(&self.job) }
    }

    /// Reads the newest usable snapshot in a log of about `length` offsets. Returns its entries,
    /// and the offset from which to read the rest of the log.
    pub async fn read_newest(&self, length: i64) -> Result<Option<(Vec<Entry>, i64)>> {
        let reader = &mut super::WithDeadline(self.log.partition.reader(length));
        let Some(pointer) = find_pointer(&self.log, reader, length).await? else { return Ok(None) };
        let read = async {
            let mut snapshot = SnapshotReader::open(&self.log, reader, &pointer).await?;
            let mut entries = Vec::new();
            while let Some(chunk) = snapshot.next_chunk(reader).await? {
                entries.extend(
                    chunk
                        .into_iter()
                        .map(|(key, value)| Entry::new(key.into(), Some(value.into()))),
                );
            }
            Ok(entries)
        };
        ReadError::unless_unusable(read.await.map(|entries| (entries, pointer.anchor)))
    }

    /// Updates the schedule with the next records of the log.
    pub fn observe(&self, run: &Run) {
        lock(&self.schedule).observe(run, |pointer| self.log.may_use(pointer), Instant::now());
    }

    /// Forgets the records so far, because the log was deleted and created again.
    pub fn reset(&self) {
        *lock(&self.schedule) = Schedule::new(self.log.settings);
    }

    pub(crate) fn newest(&self) -> Option<Pointer> {
        lock(&self.schedule).newest().cloned()
    }

    /// Returns the pointer to write after `count` other records, if the last pointer would
    /// otherwise be too far from the end of the log.
    pub fn pointer_to_repeat(&self, count: usize) -> Option<Write> {
        lock(&self.schedule).pointer_to_repeat(count).map(Pointer::encode)
    }

    /// Starts to write a snapshot in the background, if one is due. `filter` is the filter that
    /// loads use.
    pub fn start_if_due(&self, filter: Option<EntryFilter>) {
        let mut schedule = lock(&self.schedule);
        if !schedule.is_due(Instant::now()) {
            return;
        }
        let mut job = lock(&self.job);
        job.try_join_next();
        if !job.is_empty() {
            return;
        }
        schedule.mark_in_progress(Instant::now());
        let (log, base) = (Arc::clone(&self.log), schedule.newest().cloned());
        let write = async move {
            let Err(error) = write_snapshot(&log, base, filter).await else {
                return log.failed_snapshots.store(0, Ordering::Relaxed);
            };
            let failures = log.failed_snapshots.fetch_add(1, Ordering::Relaxed);
            let retry_in = FIRST_RETRY * 2_u32.pow(failures.min(MAX_DOUBLINGS));
            warn!(topic = log.partition.name(), %error, ?retry_in, "cannot store a snapshot; starts take longer until an attempt succeeds");
            // Sleeping inside the job keeps other attempts from starting.
            sleep(retry_in).await;
        };
        job.spawn(write.in_current_span());
    }
}
