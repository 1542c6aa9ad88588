//! The status topic, in which each worker publishes its heartbeat, its files and its tasks' states.
//!
//! A worker's entries count only while its heartbeat is fresh. Nothing here decides who runs a
//! task.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use shardgate_api::{Result, Timestamp};
use shardgate_kafka::{Contents, Table};
use shardgate_runtime::{DeadLetterCounts, TaskState};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout_at};
use tracing::debug;

use super::catalog::{Definition, ManagedBy};
use super::entries::{below, decode, encode, key, values_below};
use super::lock;
use crate::config::State;
use crate::history::Run;

/// A heartbeat's age is normally measured from its arrival, which says nothing about heartbeats
/// that were in the topic at startup. So its own timestamp is checked too, with this tolerance for
/// clock skew.
const CLOCK_SLACK: Duration = Duration::from_secs(120);

/// The entries of a dead worker are deleted after this time.
const KEPT_FOR: Duration = Duration::from_secs(600);

#[derive(Serialize, Deserialize)]
pub(super) struct Heartbeat {
    worker_id: String,
    at: Timestamp,
    lasts_ms: u64,
}

/// The pipelines in a worker's files. A worker that was started without a path has no such entry.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct FileInventory {
    pub pipelines: BTreeMap<String, FileVersion>,
    /// The errors of files that have never been valid, and so belong to no pipeline.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub errors: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct FileVersion {
    /// The digest of the file's last good version.
    pub definition: String,
    pub state: State,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

/// One worker's status for one pipeline.
#[derive(Serialize, Deserialize)]
pub(crate) struct Report {
    pub definition: String,
    /// Why the worker cannot run any of the pipeline's tasks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub refusal: Option<String>,
    pub task_count: u32,
    pub tasks: BTreeMap<u32, TaskReport>,
    /// By task number. Tasks that neither read nor lag are left out.
    #[serde(rename = "paces", default, skip_serializing_if = "BTreeMap::is_empty")]
    pub rates: BTreeMap<u32, TaskRate>,
    /// Recent errors, newest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub errors: Vec<TaskError>,
    /// Since the worker was given its tasks.
    #[serde(default, skip_serializing_if = "DeadLetterCounts::is_empty")]
    pub dead_letters: DeadLetterCounts,
}

impl Report {
    /// In a backfill: the average progress of the tasks, from 0 to 1.
    pub(crate) fn share_done<'a>(reports: impl IntoIterator<Item = &'a Self>) -> Option<f32> {
        let tasks = reports.into_iter().flat_map(|report| report.tasks.values());
        let shares: Vec<_> = tasks.filter_map(|task| task.share_done).collect();
        (!shares.is_empty()).then(|| shares.iter().sum::<f32>() / shares.len() as f32)
    }
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct TaskRate {
    /// The rate's whole part.
    records_per_second: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    thousandths: Option<u16>,
    pub lag_seconds: u64,
    /// Whether the task has just been assigned. Its lag may then be only an estimate.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_new: bool,
}

impl TaskRate {
    pub(super) fn new(per_second: f64, lag_seconds: u64) -> Self {
        let thousandths = Some((per_second.fract() * 1000.0) as u16).filter(|part| *part > 0);
        Self { records_per_second: per_second as u64, thousandths, lag_seconds, is_new: false }
    }

    pub(crate) fn per_second(self) -> f64 {
        self.records_per_second as f64 + f64::from(self.thousandths.unwrap_or(0)) / 1000.0
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct TaskError {
    pub at: Timestamp,
    pub task: u32,
    pub message: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct TaskReport {
    pub state: TaskState,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trace: Option<String>,
    /// The stream and the name of the split whose record has stopped the task.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failed_split: Option<[String; 2]>,
    /// In a backfill: the task's progress, from 0 to 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub share_done: Option<f32>,
}

/// The workers whose heartbeats are fresh.
pub(crate) struct LiveWorkers {
    /// Worker ids, by instance id.
    workers: BTreeMap<String, String>,
    inventory: Vec<FileInventory>,
    /// Whether this worker is among them. If not, this worker is the one that is disconnected.
    pub has_self: bool,
}

impl LiveWorkers {
    pub(crate) fn worker_ids(&self) -> BTreeSet<&str> {
        self.workers.values().map(String::as_str).collect()
    }

    pub(crate) fn file_versions<'a>(
        &'a self,
        name: &'a str,
    ) -> impl Iterator<Item = &'a FileVersion> {
        self.inventory.iter().filter_map(move |all| all.pipelines.get(name))
    }

    /// The errors of files that belong to no pipeline.
    pub(crate) fn file_errors(&self) -> BTreeSet<&str> {
        self.inventory.iter().flat_map(|all| &all.errors).map(String::as_str).collect()
    }

    /// Whether some worker has the files of both pipelines.
    pub(crate) fn has_both_files(&self, one: &str, other: &str) -> bool {
        self.inventory
            .iter()
            .any(|all| [one, other].iter().all(|name| all.pipelines.contains_key(*name)))
    }

    /// Whether the pipeline came from a file that no worker has any more. While no live worker
    /// watches files, the definition's `is_removed` flag decides.
    pub(crate) fn is_removed(&self, definition: &Definition) -> bool {
        definition.managed_by == ManagedBy::File
            && (definition.is_removed || !self.inventory.is_empty())
            && self.file_versions(definition.name()).next().is_none()
    }
}

#[derive(Default)]
struct PendingStatus {
    /// The entries that this worker should have in the topic, except its heartbeat.
    entries: BTreeMap<String, Option<Vec<u8>>>,
    /// The keys of entries to add for output topics that this worker has written to.
    topics: BTreeSet<String>,
}

pub(crate) struct StatusStore {
    table: Table,
    contents: watch::Receiver<Contents>,
    /// A random id for this run of this worker.
    instance: String,
    worker_id: String,
    heartbeat_ttl: Duration,
    pending: Mutex<PendingStatus>,
    posted: Notify,
}

impl StatusStore {
    pub(super) fn new(table: Table, worker_id: &str, heartbeat_ttl: Duration) -> Self {
        Self {
            contents: table.contents(),
            table,
            instance: format!("{:016x}", fastrand::u64(..)),
            worker_id: worker_id.into(),
            heartbeat_ttl,
            pending: Mutex::default(),
            posted: Notify::new(),
        }
    }

    pub(super) fn changes(&self) -> watch::Receiver<Contents> {
        self.table.contents()
    }

    pub(crate) async fn sync(&self) -> Result<()> {
        self.table.sync().await
    }

    pub(crate) fn live_workers(&self) -> LiveWorkers {
        self.live_workers_since(None)
    }

    /// Counts only the workers whose heartbeat arrived after `since`.
    pub(crate) fn live_workers_since(&self, since: Option<std::time::Instant>) -> LiveWorkers {
        let contents = self.contents.borrow();
        let workers: BTreeMap<_, _> = below(&contents, &["worker"])
            .filter_map(|(instance, cell)| {
                let Heartbeat { worker_id, at, lasts_ms } = decode(&cell.value)?;
                let heartbeat_ttl = Duration::from_millis(lasts_ms);
                let is_old = Timestamp::now().duration_since(at).unsigned_abs()
                    > heartbeat_ttl.saturating_add(CLOCK_SLACK);
                (cell.seen.elapsed() < heartbeat_ttl && !is_old && Some(cell.seen) > since)
                    .then_some((instance, worker_id))
            })
            .collect();
        let inventory =
            below(&contents, &["files"]).filter(|(instance, _)| workers.contains_key(instance));
        let inventory = inventory.filter_map(|(_, cell)| decode(&cell.value)).collect();
        LiveWorkers { has_self: workers.contains_key(&self.instance), inventory, workers }
    }

    /// The reports of the live workers for a pipeline, oldest first, each with the worker's id.
    pub(crate) fn reports(&self, name: &str, live_workers: &LiveWorkers) -> Vec<(String, Report)> {
        let contents = self.contents.borrow();
        let mut cells: Vec<_> = below(&contents, &["report", name]).collect();
        cells.sort_by_key(|(_, cell)| cell.offset);
        let reports = cells.into_iter().filter_map(|(instance, cell)| {
            Some((live_workers.workers.get(&instance)?.clone(), decode(&cell.value)?))
        });
        reports.collect()
    }

    /// Whether this worker has read its own heartbeat back from the topic.
    pub(crate) fn has_published(&self) -> bool {
        self.contents.borrow().cells.contains_key(&key(&["worker", &self.instance]))
    }

    pub(crate) fn topics(&self, name: &str) -> Vec<String> {
        below(&self.contents.borrow(), &["topic", name]).map(|(topic, _)| topic).collect()
    }

    /// The epochs that the pipeline's tasks are known to have committed, for each store that it has
    /// used.
    pub(crate) fn epochs(&self, name: &str) -> Vec<Run> {
        values_below(&self.contents.borrow(), &["epochs", name])
    }

    pub(crate) async fn put_epochs(&self, runs: &[Run]) -> Result<()> {
        let write = |run: &Run| (key(&["epochs", &run.name, &run.store_digest()]), encode(run));
        self.table.write(runs.iter().map(write).collect()).await
    }

    pub(crate) async fn forget_topics(&self, name: &str) -> Result<()> {
        self.table
            .write(
                self.topics(name)
                    .iter()
                    .map(|topic| (key(&["topic", name, topic]), None))
                    .collect(),
            )
            .await
    }

    /// Replaces the status that `publish` writes. `topics` holds pairs of a pipeline and a topic
    /// that it has written to.
    pub(super) fn post(
        &self,
        inventory: Option<FileInventory>,
        reports: Vec<(String, Report)>,
        topics: Vec<(String, String)>,
    ) {
        let inventory =
            inventory.map(|inventory| (key(&["files", &self.instance]), encode(&inventory)));
        let reports = reports
            .iter()
            .map(|(name, report)| (key(&["report", name, &self.instance]), encode(report)));
        let mut pending = lock(&self.pending);
        pending.entries = inventory.into_iter().chain(reports).collect();
        pending.topics.extend(topics.iter().map(|(name, topic)| key(&["topic", name, topic])));
        self.posted.notify_one();
    }

    /// Writes the posted status and the heartbeats to the topic. Never returns.
    pub(super) async fn publish(&self) {
        // Wait for the first status. A heartbeat without it would imply that this worker has no
        // files.
        self.posted.notified().await;
        let mut beat = Instant::now();
        loop {
            let topics = std::mem::take(&mut lock(&self.pending).topics);
            let mut writes = self.differences(&topics);
            if Instant::now() >= beat {
                beat = Instant::now() + self.heartbeat_ttl / 4;
                let lasts_ms = self.heartbeat_ttl.as_millis() as u64;
                let heartbeat =
                    Heartbeat { worker_id: self.worker_id.clone(), at: Timestamp::now(), lasts_ms };
                writes.push((key(&["worker", &self.instance]), encode(&heartbeat)));
                writes.extend(self.stale_entries());
                self.table.start_snapshot_if_due();
            }
            if let Err(error) = self.table.write(writes).await {
                debug!(%error, "cannot publish this worker's status");
                lock(&self.pending).topics.extend(topics);
                sleep(Duration::from_millis(500)).await;
            }
            let _ = timeout_at(beat, self.posted.notified()).await;
        }
    }

    pub(super) async fn withdraw(&self) {
        lock(&self.pending).entries.clear();
        let mut writes = vec![(key(&["worker", &self.instance]), None)];
        writes.extend(self.differences(&BTreeSet::new()));
        let _ = self.table.write(writes).await;
    }

    fn differences(&self, topics: &BTreeSet<String>) -> Vec<(String, Option<Vec<u8>>)> {
        let (contents, pending) = (self.contents.borrow(), lock(&self.pending));
        let stored = |key: &String| contents.cells.get(key).map(|cell| &cell.value[..]);
        let changed = pending.entries.iter().filter(|(key, value)| stored(key) != value.as_deref());
        let gone = contents.cells.keys().filter(|key| {
            owner(key) == Some(&self.instance)
                && !key.starts_with(r#"["worker""#)
                && !pending.entries.contains_key(*key)
        });
        let new_topics = topics.iter().filter(|key| stored(key).is_none());
        (changed.map(|(key, value)| (key.clone(), value.clone())))
            .chain(gone.map(|key| (key.clone(), None)))
            .chain(new_topics.map(|key| (key.clone(), encode(&()))))
            .collect()
    }

    /// Tombstones for the entries of workers that are long dead. A worker that turns out to be
    /// alive writes its entries again.
    fn stale_entries(&self) -> Vec<(String, Option<Vec<u8>>)> {
        let (live_workers, contents) = (self.live_workers(), self.contents.borrow());
        let old = contents.cells.iter().filter(|(key, cell)| {
            cell.seen.elapsed() > KEPT_FOR
                && owner(key).is_some_and(|instance| !live_workers.workers.contains_key(instance))
        });
        old.filter(|_| live_workers.has_self).map(|(key, _)| (key.clone(), None)).collect()
    }
}

/// The id of the worker instance that owns an entry, if any.
fn owner(key: &str) -> Option<&str> {
    let kind = key.split('"').nth(1)?;
    ["worker", "files", "report"].contains(&kind).then(|| key.rsplit('"').nth(1))?
}
