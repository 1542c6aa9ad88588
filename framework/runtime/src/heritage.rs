//! Deletes the state of an ended split, once every child holds a copy.
//!
//! A child counts as holding one only when the log says so. Children are known from the log and
//! from the newest listing, which shows a split's children all together or not at all.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use shardgate_api::{CheckpointLog, Entry, Result, Split, SplitId};

use crate::cycle::Progress;
use crate::hold::Inlet;
use crate::lineage::sibling;
use crate::state_loader::StateEntries;
use crate::stored::{Checkpoint, Stage};

/// How many deletions of one split are handed on at a time.
const DELETIONS: usize = 64;

/// Decides whose state may go. No I/O.
#[derive(Default)]
pub(crate) struct Heritage {
    /// This task's ended splits that have state.
    estates: BTreeSet<SplitId>,
    /// Those that were settled. The log shows them with state until the last of it is deleted.
    swept: BTreeSet<SplitId>,
    /// For each split: the names of its logged children, and whether each has inherited.
    children: BTreeMap<SplitId, BTreeMap<Arc<str>, bool>>,
}

impl Heritage {
    /// Notes a committed checkpoint of any task.
    pub(crate) fn observe(&mut self, id: &SplitId, checkpoint: &Checkpoint, is_own: bool) {
        if is_own
            && checkpoint.stage == Stage::Ended
            && checkpoint.has_state
            && !self.swept.contains(id)
        {
            self.estates.insert(id.clone());
        }
        for parent in &checkpoint.parents {
            let children = self.children.entry(sibling(id, parent)).or_default();
            children.insert(Arc::clone(&id.name), checkpoint.inherited);
        }
    }

    /// Returns the splits whose state may now be deleted. Each is returned once.
    pub(crate) fn settled(&mut self, listing: &[Split]) -> BTreeSet<SplitId> {
        if self.estates.is_empty() {
            return BTreeSet::new();
        }
        let mut listed = BTreeMap::<_, Vec<_>>::new();
        for Split { id, parents, .. } in listing {
            parents
                .iter()
                .for_each(|parent| listed.entry(sibling(id, parent)).or_default().push(&id.name));
        }
        let is_settled = |estate: &SplitId| {
            // A listing without any child is stale, and the log need not know them all.
            let (Some(listed), Some(logged)) = (listed.get(estate), self.children.get(estate))
            else {
                return false;
            };
            listed.iter().all(|name| logged.contains_key(*name))
                && logged.values().all(|has_inherited| *has_inherited)
        };
        let settled: BTreeSet<_> = self.estates.extract_if(.., is_settled).collect();
        self.swept.extend(settled.iter().cloned());
        settled
    }
}

/// Deletes every key that `log` shows for the `estates`. It remembers none, so some are deleted twice.
pub(crate) async fn sweep(
    estates: BTreeSet<SplitId>,
    log: Box<dyn CheckpointLog>,
    inlet: Inlet,
) -> Result<()> {
    let mut pending: BTreeMap<_, _> = estates.into_iter().map(|id| (id, Vec::new())).collect();
    let mut log = StateEntries::new(log);
    while let Some((key, entry)) = log.next().await? {
        if let Some(deletions) = pending.get_mut(&key.split).filter(|_| entry.value.is_some()) {
            deletions.push(Entry::new(entry.key, None));
            if deletions.len() == DELETIONS {
                inlet.store(&key.split, deletions.drain(..)).await;
            }
        }
    }
    for (split, deletions) in pending {
        inlet.store(&split, deletions.into_iter()).await;
        inlet.report(&split, Progress { has_state: Some(false), ..Progress::default() }).await;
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

    fn heritage(is_own: bool) -> Heritage {
        let mut heritage = Heritage::default();
        heritage.observe(&id("parent"), &ended(), is_own);
        heritage
    }

    #[test]
    fn state_stays_until_every_listed_and_every_logged_child_has_inherited() {
        let mut heritage = heritage(true);
        assert!(heritage.settled(&[]).is_empty());

        let listing = listing();
        heritage.observe(&id("a"), &child(true), false);
        assert!(heritage.settled(&[]).is_empty() && heritage.settled(&listing).is_empty());
        heritage.observe(&id("b"), &child(true), false);
        heritage.observe(&id("c"), &child(false), false);
        assert!(heritage.settled(&listing).is_empty());
        heritage.observe(&id("c"), &child(true), false);
        assert_eq!(heritage.settled(&listing), [id("parent")].into());
        heritage.observe(&id("parent"), &ended(), true);
        assert!(heritage.settled(&listing).is_empty());
    }

    #[test]
    fn only_the_owner_deletes_state() {
        let mut heritage = heritage(false);
        heritage.observe(&id("b"), &child(true), true);
        assert!(heritage.settled(&listing()).is_empty());
    }
}
