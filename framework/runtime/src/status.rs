//! What a pipeline tells the outside: task states and metrics.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use jiff::Timestamp;
use metrics::{Counter, Gauge, Histogram, counter, gauge, histogram};

use crate::lag::Lag;

/// What a task is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TaskState {
    /// It has not run yet.
    Starting,
    /// It holds its claim and moves records.
    Running,
    /// It met an error and is going to try again.
    Restarting,
    /// It met an error that needs a person.
    Failed,
    /// It was told not to run.
    Stopped,
}

impl TaskState {
    const ALL: [Self; 5] =
        [Self::Starting, Self::Running, Self::Restarting, Self::Failed, Self::Stopped];

    /// The name used in metrics and replies.
    pub fn name(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Running => "running",
            Self::Restarting => "restarting",
            Self::Failed => "failed",
            Self::Stopped => "stopped",
        }
    }
}

/// The states of one pipeline's tasks. Clones share them.
#[derive(Clone, Debug)]
pub struct Status {
    pipeline: Arc<str>,
    tasks: Arc<Mutex<Vec<TaskState>>>,
    lags: Arc<[Mutex<Lag>]>,
}

impl Status {
    /// The status of a pipeline whose tasks are all in `state`.
    pub fn new(pipeline: &str, tasks: u32, state: TaskState) -> Self {
        let states = Mutex::new(vec![state; tasks as usize]);
        let lags = (0..tasks).map(|_| Mutex::new(Lag::new(Timestamp::now()))).collect();
        let status = Self { pipeline: pipeline.into(), tasks: Arc::new(states), lags };
        for task in 0..tasks {
            status.set(task, state);
            // Registered now, so that they read zero rather than being absent.
            status.metrics(task);
        }
        status
    }

    /// The pipeline's name.
    pub fn pipeline(&self) -> &str {
        &self.pipeline
    }

    /// The state of each task.
    pub fn tasks(&self) -> Vec<TaskState> {
        self.tasks.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Records the gauges of lag. Splits come and go, so give each scrape a recorder of its own.
    pub fn record_lag(&self) {
        let now = Timestamp::now();
        let pipeline = [("pipeline", self.pipeline.to_string())];
        let (mut lags, mut headrooms) = (Vec::new(), Vec::new());
        for task in 0..self.lags.len() as u32 {
            let lag = self.lag(task);
            lags.extend(lag.while_starting(now));
            for split in lag.splits(now) {
                let labels = [&pipeline[..], &split.labels].concat();
                gauge!("shardgate_split_lag_seconds", &labels).set(split.lag);
                if let Some(headroom) = split.headroom {
                    gauge!("shardgate_split_retention_headroom_seconds", &labels).set(headroom);
                    headrooms.push(headroom);
                }
                lags.push(split.lag);
            }
        }
        gauge!("shardgate_lag_seconds", &pipeline).set(lags.into_iter().max().unwrap_or_default());
        if let Some(least) = headrooms.into_iter().min() {
            gauge!("shardgate_retention_headroom_seconds", &pipeline).set(least);
        }
    }

    pub(crate) fn lag(&self, task: u32) -> MutexGuard<'_, Lag> {
        self.lags[task as usize].lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn set(&self, task: u32, state: TaskState) {
        self.tasks.lock().unwrap_or_else(PoisonError::into_inner)[task as usize] = state;
        for each in TaskState::ALL {
            let (pipeline, task) = (Arc::clone(&self.pipeline), task.to_string());
            gauge!("shardgate_task_state", "pipeline" => pipeline, "task" => task, "state" => each.name())
                .set(u8::from(each == state));
        }
    }

    pub(crate) fn metrics(&self, task: u32) -> TaskMetrics {
        let pipeline = [("pipeline", self.pipeline.to_string())];
        let task = [pipeline[0].clone(), ("task", task.to_string())];
        TaskMetrics {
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

#[derive(Clone)]
pub(crate) struct TaskMetrics {
    pub records_read: Counter,
    pub records_committed: Counter,
    pub dead_letters: Counter,
    pub state_bytes: Gauge,
    pub source_errors: Counter,
    pub commit_duration: Histogram,
    pub buffered_bytes: Gauge,
    pub restarts: Counter,
}
