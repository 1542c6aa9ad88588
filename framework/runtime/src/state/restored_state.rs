//! Rebuilds one split's state in memory from its stored entries.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use shardgate_api::{Entry, Error, Result, SplitId};
use tracing::warn;

use crate::checkpoint::format::state::{Cell, Key, decode_value, encode_key};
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
    /// The cells of each transform that the pipeline no longer has. No set is empty.
    discarded: BTreeMap<Arc<str>, BTreeSet<Cell>>,
    /// Why the newest value of each of these keys cannot be used.
    unusable: BTreeMap<Vec<u8>, Error>,
}

impl RestoredState {
    pub(crate) fn new(pipeline: &Pipeline, usage: &Usage) -> Self {
        let state = State::for_loading(pipeline.transforms.len(), usage.clone());
        let (displaced, discarded) = (BTreeSet::new(), BTreeMap::new());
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
    pub(crate) fn add(&mut self, step: Option<usize>, key: &Key, entry: &Entry) -> Result<()> {
        self.unusable.remove(&entry.key);
        match (step, &entry.value) {
            (Some(step), _) => self.fill(step, key.cell, entry),
            (None, Some(_)) => {
                self.discarded.entry(Arc::clone(&key.owner)).or_default().insert(key.cell);
            }
            (None, None) => self.discarded.retain(|owner, cells| {
                if *owner == key.owner {
                    cells.remove(&key.cell);
                }
                !cells.is_empty()
            }),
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
        for owner in self.discarded.keys() {
            if !pipeline.discard_state.iter().any(|name| **name == **owner) {
                return Err(orphaned(owner));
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
                    entries = discarded.values().map(BTreeSet::len).sum::<usize>(),
                    "deleting state, as `discard_state` says"
                );
            }
            let has_state = |has| Progress { has_state: Some(has), ..Progress::default() };
            // A commit can happen between any two entries, so the checkpoint must say first that the
            // split has state.
            buffer.report(&at.id, has_state(true)).await;
            for (owner, cells) in discarded {
                let delete = |cell| Entry::new(encode_key(&at.id, &owner, cell), None);
                buffer.store(&at.id, cells.into_iter().map(delete)).await;
            }
            if inherits {
                buffer.store(&at.id, state.stored(&at.id, steps)).await;
            }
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
