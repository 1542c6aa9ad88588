//! A pipeline's parts and settings.

use std::sync::Arc;
use std::time::Duration;

use shardgate_api::{
    AnySink, AnySource, CheckpointStore, Error, ErrorKind, Result, SplitId, Timestamp,
};

use crate::checkpoint::format::{Generation, MAX_TASKS};
use crate::{History, Step};

/// A pipeline, ready to run.
pub struct Pipeline {
    /// The name from its definition.
    pub name: String,
    /// A digest of the definition. A different digest starts a new generation.
    pub definition: String,
    /// A digest of the stream, topic and table names, with this worker's variables expanded.
    pub expansion: String,
    /// The same pipeline under the name that it was renamed from.
    pub former: Option<Box<Self>>,
    /// The record of its earlier runs, which is kept apart from the checkpoints.
    pub history: Arc<dyn History>,
    /// The number of tasks, from 1 to [`Self::MAX_TASKS`].
    pub tasks: u32,
    /// How long a transaction stays open.
    pub commit_interval: Duration,
    /// Where records come from.
    pub source: AnySource,
    /// The transforms, in order.
    pub transforms: Arc<[Step]>,
    /// The most memory that the transforms' state may take in one task.
    pub state_limit: usize,
    /// The [`state_name`](Step::state_name)s of former transforms whose state may be deleted.
    pub discard_state: Vec<String>,
    /// Whether the store takes dead letters. If not, a rejected record stops its task.
    pub keeps_dead_letters: bool,
    /// The share of recent records that may be rejected, from 0 to 1.
    pub max_rejected_share: f64,
    /// Where records go.
    pub sink: AnySink,
    /// Where checkpoints and dead letters go. A transactional sink must be its own store.
    pub store: Arc<dyn CheckpointStore>,
    /// The wall clock for timers and resolved starts. The simulation replaces it.
    pub clock: fn() -> Timestamp,
}

impl Pipeline {
    /// The most tasks that a pipeline may have.
    pub const MAX_TASKS: u32 = MAX_TASKS;

    /// The labels that name `split` in metrics and messages.
    pub fn labels(&self, split: &SplitId) -> Vec<(&'static str, String)> {
        self.source.label_names().iter().copied().zip(self.source.label_values(split)).collect()
    }

    /// The name of the stream or topic that `split` belongs to.
    pub(crate) fn source_name(&self, split: &SplitId) -> Arc<str> {
        let first_label = self.source.label_values(split).into_iter().next();
        first_label.map_or_else(|| Arc::clone(&split.stream), Arc::from)
    }

    /// The default topic for the records of `split`. The sink creates it if necessary.
    pub async fn topic_for(&self, split: &SplitId) -> Result<Arc<str>> {
        let labels = self.labels(split);
        let chosen = match &self.sink {
            AnySink::Transactional(sink) => sink.topic_for(&labels).await?,
            AnySink::Separate(_) => None,
        };
        Ok(chosen.unwrap_or_else(|| self.source_name(split)))
    }

    /// The current time for a resolved start, in whole milliseconds. A source receives it as a "read
    /// through" time, and may give its own meaning to finer digits.
    pub(crate) fn pin_time(&self) -> Timestamp {
        let now = (self.clock)();
        Timestamp::from_millisecond(now.as_millisecond()).unwrap_or(now)
    }

    /// How many steps have the same type as `step`. `None` if it is the only one.
    pub(crate) fn count_of_same_type(&self, step: usize) -> Option<usize> {
        let kind = self.transforms[step].kind;
        Some(self.transforms.iter().filter(|other| other.kind == kind).count())
            .filter(|count| *count > 1)
    }

    /// A generation of this pipeline. No task runs in one without a `definition`.
    pub(crate) fn generation(&self, definition: Option<String>) -> Generation {
        Generation {
            expansion: definition.is_some().then(|| self.expansion.clone()),
            definition,
            tasks: self.tasks,
            fencing_scope: self.store.fencing_scope(),
            renamed_to: None,
            starts: None,
        }
    }

    /// Fails if this worker would read or write elsewhere than the worker that made `generation`.
    pub(crate) fn check_expansion(&self, generation: &Generation) -> Result<()> {
        if generation.expansion.as_ref().is_none_or(|theirs| *theirs == self.expansion) {
            return Ok(());
        }
        Err(Error::fail(
            "this worker's variables name another source or destination, or another `end`, than the pipeline runs with, \
             so the records would be divided. Give it the same values as the other workers. To move \
             the pipeline on purpose, also raise its `revision`",
        ))
    }

    pub(crate) fn matches(&self, generation: &Generation) -> bool {
        (generation.definition.as_ref(), generation.tasks) == (Some(&self.definition), self.tasks)
            && generation.fencing_scope == self.store.fencing_scope()
    }

    /// The error that stops a task because `what` cannot be delivered.
    pub(crate) fn undeliverable(&self, what: &str, cause: &Error) -> Error {
        let place = self.store.letter_place().filter(|_| cause.kind() == ErrorKind::Reject);
        let advice =
            place.map(|place| format!(". To set such records aside, name an `{}`", place.key()));
        Error::fail(format!("{what} cannot be delivered: {cause}{}", advice.unwrap_or_default()))
    }
}
