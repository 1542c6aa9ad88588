//! Rebuilds one split's state in memory from its stored entries.

use std::collections::{BTreeMap, BTreeSet};

use shardgate_api::{Entry, Error, Result, SplitId};
use tracing::warn;

use crate::checkpoint::format::state::{Cell, decode_key, decode_value};
use crate::pipeline::Pipeline;
use crate::protocol::lineage::Released;
use crate::protocol::pending_checkpoint::Progress;
use crate::state::split_state::{State, Usage};
use crate::task::buffer::BufferSender;
use crate::transform::step::Step;

/// A load may hold this many times `state_limit` for each task.
pub(crate) const LIMITS_WHILE_LOADING: usize = 2;

pub(crate) struct RestoredState {
    pub state: State,
    /// While the log is read: the steps and cells whose key was written to another cell since. A commit
    /// that moves a key can write its new cell first, and then clears or reuses the old one.
    displaced: BTreeSet<(usize, Cell)>,
    /// Keys of the store that belong to a transform in `discard_state`.
    discarded: BTreeSet<Vec<u8>>,
    /// Why the newest value of each of these keys cannot be used.
    unusable: BTreeMap<Vec<u8>, Error>,
}

impl RestoredState {
    pub(crate) fn new(pipeline: &Pipeline, usage: &Usage) -> Self {
        let state = State::for_loading(pipeline.transforms.len(), usage.clone());
        let (displaced, discarded) = (BTreeSet::new(), BTreeSet::new());
        Self { state, displaced, discarded, unusable: BTreeMap::new() }
    }

    /// The state of a split that has none stored.
    pub(crate) fn empty(pipeline: &Pipeline, usage: &Usage) -> Self {
        let mut empty = Self::new(pipeline, usage);
        empty.state.finish_loading();
        empty
    }

    /// Applies a newer value of a cell. `step` is the transform that owns it, or `None` if the pipeline
    /// no longer has that transform.
    pub(crate) fn add(&mut self, step: Option<usize>, cell: Cell, entry: &Entry) -> Result<()> {
        self.unusable.remove(&entry.key);
        match (step, &entry.value) {
            (Some(step), _) => self.fill(step, cell, entry),
            (None, Some(_)) => drop(self.discarded.insert(entry.key.clone())),
            (None, None) => drop(self.discarded.remove(&entry.key)),
        }
        // Entries count against the limit even if the log deletes them later.
        self.state.usage().check_bytes(self.state.bytes(), LIMITS_WHILE_LOADING)
    }

    fn fill(&mut self, step: usize, cell: Cell, entry: &Entry) {
        let Self { state, displaced, unusable, .. } = self;
        displaced.remove(&(step, cell));
        state.clear_cell(step, cell);
        match entry.value.as_ref().map(|value| decode_value(&entry.key, cell, value)) {
            Some(Ok((key, slot))) => {
                let moved = state.restore(step, &key, Some(slot.borrowed()));
                displaced.extend(moved.map(|old| (step, old.cell)));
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
        if let Some((step, cell)) = self.displaced.first() {
            return Err(Error::retry(format!(
                "the cell {cell} of the state of {} in {split} has the `key` of another. \
                 Either another worker has taken the task, or that cell must be deleted",
                pipeline.transforms[*step]
            )));
        }
        self.state.finish_loading();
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
