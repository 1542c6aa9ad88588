//! The state of one pipeline on this worker, and the status report that is built from it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use shardgate_api::Timestamp;
use shardgate_runtime::{PipelineMemory, TaskState, TaskStatus};

use super::lock;
use super::status_store::{Report, TaskError, TaskRate, TaskReport};
use crate::config::secrets::Scrubber;
use crate::offsets::record_name;
use crate::terminal::{one_line, shell_word};

/// All pipelines take their samples at the same multiples of this period, so that their reports are
/// published together.
const SAMPLE_SECONDS: i64 = 3;

const MAX_ERRORS: usize = 10;

const MAX_TRACE_BYTES: usize = 1500;

pub(super) fn shortened(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_TRACE_BYTES)].to_owned()
}

/// The state that a pipeline's supervisor shares with the rest of the worker.
#[derive(Default)]
pub(crate) struct LocalPipeline(pub(super) Mutex<LocalState>);

#[derive(Default)]
pub(super) struct LocalState {
    pub name: String,
    /// The arguments that select the pipeline in a `shardgate offsets` command.
    pub arguments: String,
    /// `None` until the supervisor has read its plan, and while the pipeline is stopped.
    pub digest: Option<String>,
    pub is_stopped: bool,
    pub refusal: Option<String>,
    pub task_count: u32,
    pub subscription: Option<String>,
    pub tasks: BTreeMap<u32, Arc<TaskStatus>>,
    pub memory: PipelineMemory,
    pub scrubber: Scrubber,
    pub sample: Sample,
}

/// Values that change constantly, and are therefore only sampled periodically.
#[derive(Default)]
pub(super) struct Sample {
    at: Option<Timestamp>,
    records_read: BTreeMap<u32, u64>,
    rates: BTreeMap<u32, TaskRate>,
    errors: Vec<TaskError>,
}

impl LocalPipeline {
    pub(crate) fn tasks(&self) -> Vec<Arc<TaskStatus>> {
        lock(&self.0).tasks.values().cloned().collect()
    }

    /// The memory that the pipeline's tasks can use in addition to `memory_limit`.
    pub(super) fn memory_needed(&self) -> usize {
        let memory = lock(&self.0).memory;
        memory.of(&self.tasks())
    }

    pub(crate) fn wants_tasks(&self) -> bool {
        !lock(&self.0).is_stopped
    }

    pub(crate) fn subscription(&self) -> Option<String> {
        lock(&self.0).subscription.clone()
    }

    pub(crate) fn report(&self) -> Option<Report> {
        let mut local_state = lock(&self.0);
        local_state.take_sample(Timestamp::now());
        let tasks = local_state.tasks.iter().map(|(number, task)| {
            // A cause can quote a record. Keep it on one line, so that it cannot pose as part of
            // the advice.
            let (state, cause) = task.get();
            let advice =
                if state == TaskState::Failed { local_state.advice(task) } else { String::new() };
            (
                *number,
                TaskReport {
                    state,
                    trace: cause.map(|cause| one_line(local_state.show(&cause)) + &advice),
                },
            )
        });
        Some(Report {
            definition: local_state.digest.clone()?,
            refusal: local_state.refusal.as_ref().map(|refusal| local_state.show(refusal)),
            task_count: local_state.task_count,
            tasks: tasks.collect(),
            rates: local_state.sample.rates.clone(),
            errors: local_state.sample.errors.clone(),
        })
    }
}

impl LocalState {
    fn show(&self, text: &str) -> String {
        shortened(&self.scrubber.scrub(text))
    }

    fn advice(&self, task: &TaskStatus) -> String {
        let Self { name, arguments, .. } = self;
        let skip = task.poison().map(|poison| {
            let (shard, record) =
                (one_line(shell_word(&poison.split.name)), shell_word(record_name(&poison.origin)));
            format!(
                "\nOr drop the record: shardgate stop {name} && shardgate offsets skip {arguments} \
                 --shard={shard} --record={record}; shardgate resume {name}"
            )
        });
        format!(
            "\nOnce the cause is fixed: shardgate restart {name} --only-failed{}",
            skip.unwrap_or_default()
        )
    }

    fn take_sample(&mut self, now: Timestamp) {
        let period = |time: Timestamp| time.as_second() / SAMPLE_SECONDS;
        if self.sample.at.map(period) == Some(period(now)) {
            return;
        }
        let seconds =
            self.sample.at.map_or(1.0, |at| now.duration_since(at).as_secs_f64().max(1.0));
        let mut sample = Sample { at: Some(now), ..Sample::default() };
        for (&number, task) in &self.tasks {
            let (read, before) = (task.records_read(), self.sample.records_read.get(&number));
            let rate = TaskRate {
                records_per_second: (read.saturating_sub(before.copied().unwrap_or(0)) as f64
                    / seconds)
                    .ceil() as u64,
                lag_seconds: task.longest_lag().as_secs(),
            };
            sample.records_read.insert(number, read);
            sample.rates.extend((rate != TaskRate::default()).then_some((number, rate)));
            sample.errors.extend(task.errors().into_iter().map(|(at, message)| TaskError {
                at,
                task: number,
                message,
            }));
        }
        sample.errors.sort_by_key(|error| std::cmp::Reverse(error.at));
        sample.errors.truncate(MAX_ERRORS);
        sample.errors.iter_mut().for_each(|error| error.message = self.show(&error.message));
        self.sample = sample;
    }
}
