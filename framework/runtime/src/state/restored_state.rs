//! Rebuilds one split's state in memory from its stored entries.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use shardgate_api::{Entry, Error, Result, SplitId};
use tracing::warn;

use crate::checkpoint::format::state::{decode_key, decode_value};
use crate::pipeline::Pipeline;
use crate::protocol::lineage::Released;
use crate::protocol::pending_checkpoint::Progress;
use crate::state::cell_allocator::FreeCells;
use crate::state::table::{State, Usage};
use crate::task::buffer::BufferSender;
use crate::transform::step::Step;

/// A load may hold this many times `state_limit` for each task.
pub(crate) const LIMITS_WHILE_LOADING: usize = 2;

pub(crate) struct RestoredState {
    pub state: State,
    /// For each step, while the log is read: the key that each cell holds.
    cells: Vec<BTreeMap<u64, Arc<str>>>,
    /// Keys of the store that belong to a transform in `discard_state`.
    discarded: BTreeSet<Vec<u8>>,
    /// Why the newest value of each of these keys cannot be used.
    unusable: BTreeMap<Vec<u8>, Error>,
}

impl RestoredState {
    pub(crate) fn new(pipeline: &Pipeline, usage: &Usage) -> Self {
        let state = State::new(pipeline.transforms.len(), usage.clone());
        let cells = vec![BTreeMap::new(); pipeline.transforms.len()];
        Self { state, cells, discarded: BTreeSet::new(), unusable: BTreeMap::new() }
    }

    /// Applies a newer value of a cell. `step` is the transform that owns it, or `None` if the pipeline
    /// no longer has that transform.
    pub(crate) fn add(&mut self, step: Option<usize>, cell: u64, entry: &Entry) -> Result<()> {
        self.unusable.remove(&entry.key);
        match (step, &entry.value) {
            (Some(step), _) => self.fill(step, cell, entry),
            (None, Some(_)) => drop(self.discarded.insert(entry.key.clone())),
            (None, None) => drop(self.discarded.remove(&entry.key)),
        }
        // Entries count against the limit even if the log deletes them later.
        self.state.usage().check_bytes(self.state.bytes(), LIMITS_WHILE_LOADING)
    }

    fn fill(&mut self, step: usize, cell: u64, entry: &Entry) {
        let Self { state, cells, unusable, .. } = self;
        // A commit that moves a key can write its new cell first.
        let is_here = |key: &Arc<str>| state.get(step, key).is_some_and(|slot| slot.cell == cell);
        if let Some(key) = cells[step].remove(&cell).filter(is_here) {
            state.restore(step, key, None);
        }
        match entry.value.as_ref().map(|value| decode_value(&entry.key, cell, value)) {
            Some(Ok((key, slot))) => {
                cells[step].insert(cell, Arc::clone(&key));
                state.restore(step, key, Some(slot));
            }
            Some(Err(error)) => drop(unusable.insert(entry.key.clone(), error)),
            None => {}
        }
    }

    /// Fails if any remaining entry is damaged, or belongs to a removed transform and may not be
    /// discarded.
    pub(crate) fn finish(&mut self, split: &SplitId, pipeline: &Pipeline) -> Result<()> {
        self.unusable.values().next().cloned().map_or(Ok(()), Err)?;
        for key in &self.discarded {
            let owner = decode_key(key)?.owner;
            if !pipeline.discard_state.iter().any(|name| **name == *owner) {
                return Err(orphaned(&owner));
            }
        }
        for (step, cells) in std::mem::take(&mut self.cells).into_iter().enumerate() {
            let is_lost = |(cell, key): &(&u64, &Arc<str>)| {
                self.state.get(step, key).is_none_or(|slot| slot.cell != **cell)
            };
            if let Some((cell, _)) = cells.iter().find(is_lost) {
                return Err(Error::retry(format!(
                    "the cell {cell} of the state of {} in {split} has the `key` of another. \
                     Either another worker has taken the task, or that cell must be deleted",
                    pipeline.transforms[step]
                )));
            }
            self.state.set_free(step, FreeCells::except(cells.into_keys()));
        }
        Ok(())
    }

    /// Sends the bundles that store the parents' copied state and delete discarded state. Returns the
    /// state.
    pub(crate) async fn reconcile(
        self,
        at: &Released,
        steps: &[Step],
        buffer: &BufferSender,
    ) -> State {
        let Self { state, discarded, .. } = self;
        let inherits = !at.inherits.is_empty();
        if inherits || !discarded.is_empty() {
            if !discarded.is_empty() {
                warn!(
                    split = &*at.id.name,
                    entries = discarded.len(),
                    "deleting state, as `discard_state` says"
                );
            }
            let has_state = |has| Progress { has_state: Some(has), ..Progress::default() };
            // A commit can happen between any two entries, so the checkpoint must say first that the
            // split has state.
            buffer.report(&at.id, has_state(true)).await;
            let deletions = discarded.into_iter().map(|key| Entry::new(key, None));
            let copies = state.stored(&at.id, steps).take_while(|_| inherits);
            buffer.store(&at.id, deletions.chain(copies)).await;
            let done = Progress { inherited: inherits, ..has_state(state.bytes() > 0) };
            buffer.report(&at.id, done).await;
        }
        state
    }
}

fn orphaned(owner: &str) -> Error {
    let owner = owner.escape_debug();
    Error::fail(format!(
        "state is stored for the transform `{owner}`, which this pipeline no longer has. It may \
         hold records that were never delivered. Put the transform back, with the same `type` and \
         `id`, or delete its state with `discard_state: [{owner}]`"
    ))
}
