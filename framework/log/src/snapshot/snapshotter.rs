//! Keeps a log's snapshots current, on behalf of one reader that follows the log.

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

/// The wait after a failed snapshot doubles from this, up to about 20 minutes.
const FIRST_RETRY: Duration = Duration::from_secs(10);
const MOST_DOUBLINGS: u32 = 7;

/// Learns of snapshots from the records that it is shown, and writes the next when that is due.
pub struct Snapshotter {
    pub(crate) log: Arc<Log>,
    schedule: Mutex<Schedule>,
    /// Writes at most one snapshot at a time. It ends when its last snapshotter is dropped.
    job: Arc<Mutex<JoinSet<()>>>,
}

impl Snapshotter {
    /// Connects to nothing.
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

    /// The entries of the newest usable snapshot in a log of about `length` offsets, and the offset
    /// from which the log must be read after them.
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

    /// Takes in the next records of the log.
    pub fn note(&self, run: &Run) {
        lock(&self.schedule).note(run, |pointer| self.log.may_use(pointer), Instant::now());
    }

    /// Forgets the records so far, because the log was deleted and created again.
    pub fn reset(&self) {
        *lock(&self.schedule) = Schedule::new(self.log.settings);
    }

    pub(crate) fn newest(&self) -> Option<Pointer> {
        lock(&self.schedule).newest().cloned()
    }

    /// The pointer to write after `count` other records, if it would else be too far from the log's end.
    pub fn pointer_to_repeat(&self, count: usize) -> Option<Write> {
        lock(&self.schedule).pointer_to_repeat(count).map(Pointer::encode)
    }

    /// Begins to write a snapshot in the background, if one is due. `filter` is that of the loads.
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
        schedule.note_under_way(Instant::now());
        let (log, base) = (Arc::clone(&self.log), schedule.newest().cloned());
        let write = async move {
            let Err(error) = write_snapshot(&log, base, filter).await else {
                return log.failed_snapshots.store(0, Ordering::Relaxed);
            };
            let failures = log.failed_snapshots.fetch_add(1, Ordering::Relaxed);
            let retry_in = FIRST_RETRY * 2_u32.pow(failures.min(MOST_DOUBLINGS));
            warn!(topic = log.partition.name(), %error, ?retry_in, "cannot store a snapshot; starts take longer until an attempt succeeds");
            // No other attempt begins while this job lasts.
            sleep(retry_in).await;
        };
        job.spawn(write.in_current_span());
    }
}
