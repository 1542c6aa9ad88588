//! The state of one pipeline on this worker, and the status report that is built from it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};

use jiff::{SignedDuration, Timestamp};
use shardgate_runtime::{DeadLetterCounts, PipelineMemory, TaskState, TaskStatus};

use super::lock;
use super::status_store::{Report, TaskError, TaskRate, TaskReport};
use crate::config::secrets::Scrubber;
use crate::offsets::record_name;
use crate::terminal::{one_line, shell_word};

/// All pipelines take their samples at the same multiples of this period, so that their reports are
/// published together.
const SAMPLE_SECONDS: i64 = 3;

/// A rate is the average over this many samples.
const SAMPLES_PER_RATE: usize = 5;

/// An error that is retried recurs within this time. After that, it counts as resolved.
pub(crate) const ERROR_IS_CURRENT_FOR: SignedDuration = SignedDuration::from_secs(30);

const TASK_IS_NEW_FOR: SignedDuration = SignedDuration::from_mins(1);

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
    /// Each task's count of records at the last samples, oldest first.
    records_read: BTreeMap<u32, VecDeque<(Timestamp, u64)>>,
    first_sampled: BTreeMap<u32, Timestamp>,
    shares_done: BTreeMap<u32, f32>,
    dead_letters: DeadLetterCounts,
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

    pub(super) fn has_recent_errors(&self) -> bool {
        let is_current =
            |(at, _): &(Timestamp, _)| Timestamp::now().duration_since(*at) < ERROR_IS_CURRENT_FOR;
        self.tasks()
            .iter()
            .any(|task| task.get().1.is_some() || task.errors().iter().any(is_current))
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
                    failed_split: task.failed_record().map(|record| {
                        [record.split.stream, record.split.name].map(|name| local_state.show(&name))
                    }),
                    share_done: local_state.sample.shares_done.get(number).copied(),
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
            dead_letters: local_state.sample.dead_letters.clone(),
        })
    }
}

impl LocalState {
    fn show(&self, text: &str) -> String {
        shortened(&self.scrubber.scrub(text))
    }

    fn advice(&self, task: &TaskStatus) -> String {
        let Self { name, arguments, .. } = self;
        let skip = task.failed_record().map(|failed| {
            let (shard, record) =
                (one_line(shell_word(&failed.split.name)), shell_word(record_name(&failed.origin)));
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
        let mut sample = Sample { at: Some(now), ..Sample::default() };
        for (&number, task) in &self.tasks {
            let read = task.records_read();
            let mut counts = self.sample.records_read.remove(&number).unwrap_or_default();
            let (since, before) = counts.front().copied().unwrap_or((now, read));
            let seconds = now.duration_since(since).as_secs_f64().max(1.0);
            let per_second = read.saturating_sub(before) as f64 / seconds;
            let mut rate = TaskRate::new(per_second, task.longest_lag().as_secs());
            let first = self.sample.first_sampled.get(&number).copied().unwrap_or(now);
            rate.is_new = rate.lag_seconds > 0 && now.duration_since(first) < TASK_IS_NEW_FOR;
            sample.first_sampled.insert(number, first);
            counts.push_back((now, read));
            counts.drain(..counts.len().saturating_sub(SAMPLES_PER_RATE));
            sample.records_read.insert(number, counts);
            sample.shares_done.extend(task.share_done().map(|share| (number, share)));
            sample.dead_letters.merge(&task.dead_letters());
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
        sample.dead_letters.0.iter_mut().for_each(|each| each.reason = self.show(&each.reason));
        self.sample = sample;
    }
}
