//! A task's status and metrics.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use jiff::Timestamp;
use metrics::{Counter, Gauge, Histogram, counter, gauge, histogram};
use serde::{Deserialize, Serialize};
use shardgate_api::{Error, Origin, Record, SplitId};
use tokio::sync::Notify;

use crate::status::dead_letters::DeadLetterCounts;
use crate::status::lag::{self, Lag};

const ERRORS_KEPT: usize = 5;

/// What a task is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TaskState {
    /// It is about to run.
    Starting,
    /// It holds its claim and moves records.
    Running,
    /// It met an error and is going to try again.
    Restarting,
    /// It met an error that needs a person.
    Failed,
    /// It was told not to run.
    Paused,
    /// All tasks of its pipeline have reached the source's `end`.
    Finished,
}

impl TaskState {
    const ALL: [Self; 6] = [
        Self::Starting,
        Self::Running,
        Self::Restarting,
        Self::Failed,
        Self::Paused,
        Self::Finished,
    ];

    /// The name used in metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Running => "running",
            Self::Restarting => "restarting",
            Self::Failed => "failed",
            Self::Paused => "paused",
            Self::Finished => "finished",
        }
    }
}

/// A record that has stopped its task.
#[derive(Clone)]
pub struct FailedRecord {
    /// The record's split.
    pub split: SplitId,
    /// The record's place in that split.
    pub origin: Origin,
}

/// The status of one task, for as long as it is assigned to this worker.
pub struct TaskStatus {
    /// The task's number.
    pub number: u32,
    state: Mutex<(TaskState, Option<String>)>,
    lag: Mutex<Lag>,
    topics: Mutex<BTreeSet<Arc<str>>>,
    changed: Arc<Notify>,
    /// How many splits the checkpoints of all tasks hold.
    pub(crate) stored_splits: AtomicUsize,
    pub(crate) metrics: TaskMetrics,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl TaskStatus {
    /// `changed` is notified of each new state.
    pub fn new(pipeline: &str, number: u32, changed: Arc<Notify>) -> Self {
        Self {
            state: Mutex::new((TaskState::Starting, None)),
            lag: Mutex::new(Lag::new(Timestamp::now())),
            topics: Mutex::default(),
            stored_splits: AtomicUsize::new(0),
            metrics: TaskMetrics::new(pipeline, number),
            number,
            changed,
        }
    }

    /// Its state, and the error that caused it.
    pub fn get(&self) -> (TaskState, Option<String>) {
        lock(&self.state).clone()
    }

    /// Sets the state, and the error that caused it.
    pub fn set(&self, state: TaskState, cause: Option<&Error>) {
        cause.inspect(|cause| self.metrics.remember(cause));
        if state != TaskState::Failed {
            lock(&self.metrics.notes).failed_records.clear();
        }
        *lock(&self.state) = (state, cause.map(Error::to_string));
        self.changed.notify_one();
    }

    /// The record that made the task fail, if any.
    pub fn failed_record(&self) -> Option<FailedRecord> {
        let cause = self.get().1?;
        lock(&self.metrics.notes).failed_records.get(&cause).cloned()
    }

    /// How many records it has read.
    pub fn records_read(&self) -> u64 {
        lock(&self.metrics.notes).records_read
    }

    /// Its last few errors, each with the time at which it was last met.
    pub fn errors(&self) -> Vec<(Timestamp, String)> {
        lock(&self.metrics.notes).errors.iter().cloned().collect()
    }

    /// The dead letters that it has committed since it was assigned to this worker.
    pub fn dead_letters(&self) -> DeadLetterCounts {
        lock(&self.metrics.notes).dead_letters.clone()
    }

    pub(crate) fn note_dead_letters(&self, committed: &DeadLetterCounts) {
        lock(&self.metrics.notes).dead_letters.merge(committed);
    }

    /// In a backfill: roughly how much of its work is done, from 0 to 1.
    pub fn share_done(&self) -> Option<f32> {
        lock(&self.metrics.notes).share_done
    }

    pub(crate) fn set_share_done(&self, share: Option<f32>) {
        lock(&self.metrics.notes).share_done = share;
    }

    /// The lag of its slowest split.
    pub fn longest_lag(&self) -> Duration {
        self.lag().all(Timestamp::now()).max().flatten().unwrap_or_default()
    }

    /// The topics that it has written to since this was last called.
    pub fn take_topics(&self) -> BTreeSet<Arc<str>> {
        std::mem::take(&mut lock(&self.topics))
    }

    pub(crate) fn note_topics(&self, records: &[Record]) {
        let runs = records.chunk_by(|a, b| a.topic == b.topic);
        lock(&self.topics).extend(runs.filter_map(|run| run[0].topic.clone()));
    }

    pub(crate) fn lag(&self) -> MutexGuard<'_, Lag> {
        lock(&self.lag)
    }
}

/// Records the gauges of a pipeline's `tasks` in this worker. Tasks and splits come and go, so give
/// each scrape a recorder of its own. Lag is at least the time since `cut_off`.
pub fn record_gauges(pipeline: &str, tasks: &[Arc<TaskStatus>], cut_off: Option<Timestamp>) {
    let now = Timestamp::now();
    let pipeline = [("pipeline", pipeline.to_owned())];
    let (mut lags, mut headrooms) = (Vec::new(), Vec::new());
    if let Some(since) = cut_off {
        lags.extend(Lag::new(since).all(now));
    }
    for task in tasks {
        let (state, _) = task.get();
        for each in TaskState::ALL {
            let labels = [
                pipeline[0].clone(),
                ("task", task.number.to_string()),
                ("state", each.name().into()),
            ];
            gauge!("shardgate_task_state", &labels).set(u8::from(each == state));
        }
        let lag = task.lag();
        // A task without splits is known to have no lag.
        lags.extend(lag.all(now).chain([Some(Duration::ZERO)]));
        for split in lag.splits(now) {
            let labels = [&pipeline[..], &split.labels].concat();
            if let Some(lag) = split.lag {
                gauge!("shardgate_split_lag_seconds", &labels).set(lag);
            }
            if let Some(headroom) = split.headroom {
                gauge!("shardgate_split_retention_headroom_seconds", &labels).set(headroom);
                headrooms.push(headroom);
            }
        }
    }
    if let Some(highest) = lag::highest(&lags) {
        gauge!("shardgate_lag_seconds", &pipeline).set(highest);
    }
    if let Some(least) = headrooms.into_iter().min() {
        gauge!("shardgate_retention_headroom_seconds", &pipeline).set(least);
    }
}

/// Makes a pipeline's counters read zero, rather than be absent until a task has run.
pub fn register_metrics(pipeline: &str, tasks: u32) {
    (0..tasks).for_each(|task| drop(TaskMetrics::new(pipeline, task)));
}

/// The parts of a task's status that are not metrics.
#[derive(Default)]
struct Notes {
    records_read: u64,
    share_done: Option<f32>,
    dead_letters: DeadLetterCounts,
    errors: VecDeque<(Timestamp, String)>,
    /// Keyed by the error that each record caused. Several readers may fail, but only one error stops
    /// the task.
    failed_records: BTreeMap<String, FailedRecord>,
}

#[derive(Clone)]
pub(crate) struct TaskMetrics {
    notes: Arc<Mutex<Notes>>,
    records_read: Counter,
    pub records_committed: Counter,
    pub dead_letters: Counter,
    pub state_bytes: Gauge,
    source_errors: Counter,
    pub commit_duration: Histogram,
    pub buffered_bytes: Gauge,
    pub restarts: Counter,
}

impl TaskMetrics {
    pub(crate) fn read(&self, records: u64) {
        self.records_read.increment(records);
        lock(&self.notes).records_read += records;
    }

    pub(crate) fn source_error(&self, error: &Error) {
        self.source_errors.increment(1);
        self.remember(error);
    }

    pub(crate) fn remember(&self, error: &Error) {
        let (errors, message) = (&mut lock(&self.notes).errors, error.to_string());
        errors.retain(|(_, other)| *other != message);
        errors.push_front((Timestamp::now(), message));
        errors.truncate(ERRORS_KEPT);
    }

    pub(crate) fn note_failed_record(&self, record: FailedRecord, error: &Error) {
        lock(&self.notes).failed_records.insert(error.to_string(), record);
    }

    fn new(pipeline: &str, task: u32) -> Self {
        let pipeline = [("pipeline", pipeline.to_owned())];
        let task = [pipeline[0].clone(), ("task", task.to_string())];
        Self {
            notes: Arc::default(),
            records_read: counter!("shardgate_records_read_total", &pipeline),
            records_committed: counter!("shardgate_records_committed_total", &pipeline),
            dead_letters: counter!("shardgate_dead_letters_total", &pipeline),
            state_bytes: gauge!("shardgate_state_bytes", &task),
            source_errors: counter!("shardgate_source_errors_total", &pipeline),
            commit_duration: histogram!("shardgate_commit_duration_seconds", &pipeline),
            buffered_bytes: gauge!("shardgate_buffered_bytes", &pipeline),
            restarts: counter!("shardgate_task_restarts_total", &task),
        }
    }
}
