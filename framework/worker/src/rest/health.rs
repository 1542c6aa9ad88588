//! Sums a pipeline's status up as one health, with its reason.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::Serialize;
use shardgate_runtime::{DeadLetterCounts, TaskState};

use crate::cluster::ERROR_IS_CURRENT_FOR;
use crate::cluster::status_store::{Report, TaskReport};
use crate::config::State;

/// A dead letter is a warning for this long. Some sinks commit only every five minutes.
const DEAD_LETTER_WARNS_FOR: SignedDuration = SignedDuration::from_mins(15);

const LAG_WARNS_AT_SECONDS: u64 = 300;

/// The worst comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Level {
    Failed,
    Warning,
    Starting,
    Paused,
    Stopped,
    Running,
    Finished,
}

#[derive(Serialize)]
pub(super) struct Health {
    pub state: Level,
    /// Sorts the worst first, for clients that do not know the order of the states.
    rank: u8,
    reason: String,
}

/// What the live workers say about one pipeline.
pub(super) struct Evidence<'a> {
    pub state: State,
    /// Why no worker can run it.
    pub refusal: Option<&'a str>,
    pub file_error: Option<&'a str>,
    pub task_count: u32,
    /// Oldest first.
    pub reports: &'a [(String, Report)],
    pub dead_letters: &'a DeadLetterCounts,
}

impl Evidence<'_> {
    pub(super) fn health(&self, now: Timestamp) -> Health {
        let (state, reason) = self.judge(now);
        Health {
            state,
            rank: state as u8,
            reason: reason.lines().next().unwrap_or_default().into(),
        }
    }

    fn judge(&self, now: Timestamp) -> (Level, String) {
        let reports = || self.reports.iter().map(|(_, report)| report);
        let tasks: BTreeMap<_, _> = reports().flat_map(|report| &report.tasks).collect();
        let in_state = |state| tasks.iter().find(|(_, task)| task.state == state);
        let cause = |task: &TaskReport| task.trace.clone().unwrap_or_default();
        let is_current = |at, lasts| now.duration_since(at) < lasts;

        if let Some(refusal) = self.refusal {
            return (Level::Failed, format!("no worker can run it: {refusal}"));
        }
        if let Some((number, task)) = in_state(TaskState::Failed) {
            return (Level::Failed, format!("task {number} has failed: {}", cause(task)));
        }
        if let Some((number, task)) = in_state(TaskState::Restarting) {
            return (Level::Warning, format!("task {number} is restarting: {}", cause(task)));
        }
        let error = reports().flat_map(|report| &report.errors).max_by_key(|error| error.at);
        if let Some(error) = error.filter(|error| is_current(error.at, ERROR_IS_CURRENT_FOR))
            && self.state == State::Running
            && in_state(TaskState::Finished).is_none()
        {
            return (
                Level::Warning,
                format!("task {} has just had an error: {}", error.task, error.message),
            );
        }
        if let Some(error) = self.file_error {
            return (Level::Warning, format!("its file: {error}"));
        }
        match self.state {
            State::Stopped => {
                return (Level::Stopped, "it reads nothing until it is resumed".into());
            }
            State::Paused => return (Level::Paused, "it reads nothing until it is resumed".into()),
            State::Running => {}
        }
        let letters = self.dead_letters.total();
        if in_state(TaskState::Finished).is_some() {
            let letters =
                if letters > 0 { format!(", with {letters} dead letters") } else { String::new() };
            return (Level::Finished, format!("it has reached its end{letters}"));
        }
        if let Some(latest) = self.dead_letters.0.iter().max_by_key(|each| each.last_at)
            && is_current(latest.last_at, DEAD_LETTER_WARNS_FOR)
        {
            return (Level::Warning, format!("{letters} dead letters, lately: {}", latest.reason));
        }
        if self.reports.is_empty() {
            return (Level::Warning, "no worker runs it".into());
        }
        if let Some(number) = (0..self.task_count).find(|number| !tasks.contains_key(number)) {
            return (Level::Starting, format!("task {number} waits for a worker"));
        }
        if let Some((number, _)) = in_state(TaskState::Starting).or(in_state(TaskState::Paused)) {
            return (Level::Starting, format!("task {number} is starting"));
        }
        if let Some(share) = Report::share_done(reports()) {
            return (Level::Running, format!("its backfill is about {:.0}% done", share * 100.0));
        }
        let rates = reports().flat_map(|report| report.rates.values());
        let lag = rates.filter(|rate| !rate.is_new).map(|rate| rate.lag_seconds).max();
        match lag.filter(|lag| *lag >= LAG_WARNS_AT_SECONDS) {
            Some(lag) => (Level::Warning, format!("it is {} minutes behind", lag / 60)),
            None => (Level::Running, "all tasks are running".into()),
        }
    }
}
