//! G7's formula: the most memory that a worker can need. `docs/guarantees.md` explains each term.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use shardgate_api::AnySink;

use crate::protocol::separate_sink::DEAD_LETTER_BYTES;
use crate::task::buffer::TURN_BYTES;
use crate::{Memory, Pipeline, TaskStatus};

/// The program, the clients of the cluster, and the allocator's slack.
const PROGRAM_BYTES: usize = 100 << 20;

/// The lowest `memory_limit` that the formula uses. One page is always admitted, and decoding the
/// largest page takes half of this.
const LOWEST_LIMIT: usize = 80 << 20;

/// A task's producer, and its share of the reader of checkpoints.
const TASK_BYTES: usize = 4 << 20;

const OPEN_SPLIT_BYTES: usize = 192 << 10;
const STORED_SPLIT_BYTES: usize = 1 << 10;

/// Beside a task's running state, a load can hold twice its limit.
const STATE_COPIES: usize = 3;

/// A snapshot takes 4 bytes for each state entry of every task, and an entry counts as at least 60.
const STATE_PER_INDEX_BYTE: usize = 15;

/// What the tasks of one pipeline in one worker can take on top of `memory_limit`.
#[derive(Clone, Copy, Debug, Default)]
pub struct PipelineMemory {
    once: usize,
    each_task: usize,
}

impl PipelineMemory {
    /// For `pipeline` in a worker with `memory`.
    pub fn new(pipeline: &Pipeline, memory: &Memory) -> Self {
        let has_state = pipeline.transforms.iter().any(|step| step.transform.is_stateful());
        let state = if has_state { pipeline.state_limit } else { 0 };
        let turns = if pipeline.transforms.is_empty() { 0 } else { memory.max_turns };
        let sink = match &pipeline.sink {
            AnySink::Transactional(_) => 0,
            AnySink::Separate(sink) => sink.task_memory().saturating_add(DEAD_LETTER_BYTES),
        };
        let index = (state / STATE_PER_INDEX_BYTE).saturating_mul(pipeline.tasks as usize);
        let source = pipeline.source.task_memory();
        Self {
            once: sum([turns * TURN_BYTES, index]),
            each_task: sum([TASK_BYTES, source, sink, state.saturating_mul(STATE_COPIES)]),
        }
    }

    /// The bytes for these tasks, with the splits that they have now.
    pub fn of(&self, tasks: &[Arc<TaskStatus>]) -> usize {
        let task = |task: &Arc<TaskStatus>| {
            let stored = task.stored_splits.load(Ordering::Relaxed) * STORED_SPLIT_BYTES;
            sum([self.each_task, stored, task.lag().open_splits() * OPEN_SPLIT_BYTES])
        };
        if tasks.is_empty() { 0 } else { sum(tasks.iter().map(task).chain([self.once])) }
    }
}

/// The most memory that a worker with this `memory_limit` needs. `pipelines` has what each takes on top.
pub fn worker_memory(memory_limit: usize, pipelines: impl Iterator<Item = usize>) -> usize {
    sum(pipelines.chain([memory_limit.max(LOWEST_LIMIT), PROGRAM_BYTES]))
}

fn sum(terms: impl IntoIterator<Item = usize>) -> usize {
    terms.into_iter().fold(0, usize::saturating_add)
}
