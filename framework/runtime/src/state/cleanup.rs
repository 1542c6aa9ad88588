//! Deletes the state of an ended split, once every child holds a copy.
//!
//! A child counts as having its copy only when its committed checkpoint says so. Children are known
//! from the log and from the newest listing, which shows either all children of a split or none.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use shardgate_api::{CheckpointLog, Entry, Result, Split, SplitId};

use crate::checkpoint::format::{Checkpoint, Stage};
use crate::protocol::lineage::sibling;
use crate::protocol::pending_checkpoint::Progress;
use crate::state::loader::StateEntries;
use crate::task::buffer::BufferSender;

/// How many deletions of one split are sent to the buffer at a time.
const DELETIONS: usize = 64;

/// Decides which splits' state may be deleted. No I/O.
#[derive(Default)]
pub(crate) struct StateCleanup {
    /// This task's ended splits that have state.
    ended_splits: BTreeSet<SplitId>,
    /// The splits whose deletion has begun. Their checkpoints still show state until it is finished.
    deleting: BTreeSet<SplitId>,
    /// For each split: the names of its logged children, and whether each has inherited.
    children: BTreeMap<SplitId, BTreeMap<Arc<str>, bool>>,
}

impl StateCleanup {
    /// Notes a committed checkpoint of any task.
    pub(crate) fn observe(&mut self, id: &SplitId, checkpoint: &Checkpoint, is_own: bool) {
        if is_own
            && checkpoint.stage == Stage::Ended
            && checkpoint.has_state
            && !self.deleting.contains(id)
        {
            self.ended_splits.insert(id.clone());
        }
        for parent in &checkpoint.parents {
            let children = self.children.entry(sibling(id, parent)).or_default();
            children.insert(Arc::clone(&id.name), checkpoint.inherited);
        }
    }

    /// Returns the splits whose state may now be deleted. Each is returned once.
    pub(crate) fn settled(&mut self, listing: &[Split]) -> BTreeSet<SplitId> {
        if self.ended_splits.is_empty() {
            return BTreeSet::new();
        }
        let mut listed = BTreeMap::<_, Vec<_>>::new();
        for Split { id, parents, .. } in listing {
            parents
                .iter()
                .for_each(|parent| listed.entry(sibling(id, parent)).or_default().push(&id.name));
        }
        let is_settled = |ended: &SplitId| {
            // A listing without any child is stale. The log alone is not enough, since it may lack some
            // children.
            let (Some(listed), Some(logged)) = (listed.get(ended), self.children.get(ended)) else {
                return false;
            };
            listed.iter().all(|name| logged.contains_key(*name))
                && logged.values().all(|has_inherited| *has_inherited)
        };
        let settled: BTreeSet<_> = self.ended_splits.extract_if(.., is_settled).collect();
        self.deleting.extend(settled.iter().cloned());
        settled
    }
}

/// Deletes every state key that `log` shows for `ended_splits`. It does not remember keys, so it may
/// delete some twice.
pub(crate) async fn delete_state(
    ended_splits: BTreeSet<SplitId>,
    log: Box<dyn CheckpointLog>,
    buffer: BufferSender,
) -> Result<()> {
    let mut pending: BTreeMap<_, _> = ended_splits.into_iter().map(|id| (id, Vec::new())).collect();
    let mut log = StateEntries::new(log);
    while let Some((key, entry)) = log.next().await? {
        if let Some(deletions) = pending.get_mut(&key.split).filter(|_| entry.value.is_some()) {
            deletions.push(Entry::new(entry.key, None));
            if deletions.len() == DELETIONS {
                buffer.store(&key.split, deletions.drain(..)).await;
            }
        }
    }
    for (split, deletions) in pending {
        buffer.store(&split, deletions.into_iter()).await;
        buffer.report(&split, Progress { has_state: Some(false), ..Progress::default() }).await;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(name: &str) -> SplitId {
        SplitId::new("stream", name)
    }

    fn child(inherited: bool) -> Checkpoint {
        Checkpoint { inherited, ..Checkpoint::new(0, vec!["parent".into()]) }
    }

    fn listing() -> [Split; 1] {
        let mut listed = Split::new(id("b"), 0);
        listed.parents = vec!["parent".into()];
        [listed]
    }

    fn ended() -> Checkpoint {
        Checkpoint { stage: Stage::Ended, has_state: true, ..Checkpoint::new(0, vec![]) }
    }

    fn cleanup(is_own: bool) -> StateCleanup {
        let mut cleanup = StateCleanup::default();
        cleanup.observe(&id("parent"), &ended(), is_own);
        cleanup
    }

    #[test]
    fn state_stays_until_every_listed_and_every_logged_child_has_inherited() {
        let mut cleanup = cleanup(true);
        assert!(cleanup.settled(&[]).is_empty());

        let listing = listing();
        cleanup.observe(&id("a"), &child(true), false);
        assert!(cleanup.settled(&[]).is_empty() && cleanup.settled(&listing).is_empty());
        cleanup.observe(&id("b"), &child(true), false);
        cleanup.observe(&id("c"), &child(false), false);
        assert!(cleanup.settled(&listing).is_empty());
        cleanup.observe(&id("c"), &child(true), false);
        assert_eq!(cleanup.settled(&listing), [id("parent")].into());
        cleanup.observe(&id("parent"), &ended(), true);
        assert!(cleanup.settled(&listing).is_empty());
    }

    #[test]
    fn only_the_owner_deletes_state() {
        let mut cleanup = cleanup(false);
        cleanup.observe(&id("b"), &child(true), true);
        assert!(cleanup.settled(&listing()).is_empty());
    }
}
