//! Decides when a split may be read: only after its parents have ended. No I/O.
//!
//! G2: a split is released only by what the checkpoint log says, never by what this task or a
//! listing believes. The log must hold the split's own checkpoint, and for each parent either
//!
//! - its end, or
//! - nothing at all, although the split's checkpoint says that a listing lacked that parent.
//!
//! The second case is a parent that expired before anyone met it. It is safe because every split
//! is stored before it is read: had a task read the parent, the parent would have been stored
//! before that listing, and so would precede this split's checkpoint in the log.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::Value;
use shardgate_api::{Split, SplitId};
use tokio::time::Instant;

use crate::checkpoint::format::{Checkpoint, ResolvedStart, Stage, owner};

/// A listing is assumed to be out of date by no more than this.
pub(super) const STALE_FOR: Duration = Duration::from_secs(60);

/// A split that may be read, and from where.
#[derive(Debug, PartialEq)]
pub(crate) struct Released {
    pub id: SplitId,
    pub position: Option<Value>,
    pub read_through: Option<Timestamp>,
    /// The time from which its lag counts. It includes any backlog from before the pipeline first ran.
    pub behind_since: Option<Timestamp>,
    pub has_state: bool,
    /// The parents whose state it must copy first.
    pub inherits: Vec<SplitId>,
    /// Whether its stream was removed from the pipeline. Such a split is released only to emit the
    /// records in its state.
    pub is_dormant: bool,
    /// The highest version of a record of this split or of its parents.
    pub version: Option<u64>,
}

/// What the log says of a split of any task.
enum Logged {
    Unfinished,
    Ended { read_through: Option<Timestamp>, has_state: bool, version: Option<u64> },
}

pub(crate) struct Lineage {
    task: u32,
    tasks: u32,
    /// By stream. It is empty if the source names no starts.
    starts: BTreeMap<String, ResolvedStart>,
    logged: BTreeMap<SplitId, Logged>,
    /// This task's splits that it has announced and the log has yet to show.
    announced: BTreeSet<SplitId>,
    /// This task's logged splits that it has not released.
    waiting: BTreeMap<SplitId, Checkpoint>,
    /// The waiting splits that may have become ready since the last release. No other is looked at.
    candidates: BTreeSet<SplitId>,
    /// For each parent that has not ended, the waiting splits that name it.
    children: BTreeMap<SplitId, BTreeSet<SplitId>>,
    /// The waiting splits that listings have lacked, and since when.
    absent: BTreeMap<SplitId, Instant>,
    /// The streams of the last listing. Splits of others are left alone, and keep their positions.
    streams: Option<BTreeSet<Arc<str>>>,
    /// The splits of which the last listing had a child.
    listed_parents: BTreeSet<SplitId>,
    /// The streams of which splits were released as dormant.
    dormant: BTreeSet<Arc<str>>,
    /// The streams of which splits were released to be read.
    opened: BTreeSet<Arc<str>>,
}

impl Lineage {
    pub(crate) fn new(
        task: u32,
        tasks: u32,
        starts: BTreeMap<String, ResolvedStart>,
        stored: BTreeMap<SplitId, Checkpoint>,
    ) -> Self {
        let mut lineage = Self {
            task,
            tasks,
            starts,
            logged: BTreeMap::new(),
            announced: BTreeSet::new(),
            waiting: BTreeMap::new(),
            candidates: BTreeSet::new(),
            children: BTreeMap::new(),
            absent: BTreeMap::new(),
            streams: None,
            listed_parents: BTreeSet::new(),
            dormant: BTreeSet::new(),
            opened: BTreeSet::new(),
        };
        for (id, checkpoint) in stored {
            if lineage.owns(checkpoint.placement) && checkpoint.stage == Stage::Open {
                lineage.announced.insert(id.clone());
            }
            lineage.observe(id, checkpoint);
        }
        lineage
    }

    pub(crate) fn owns(&self, placement: u32) -> bool {
        owner(placement, self.tasks) == self.task
    }

    /// Whether a committed checkpoint shows that another worker has taken over this task. A task with
    /// nothing to commit would not notice that otherwise.
    pub(crate) fn is_from_rival(&self, id: &SplitId, checkpoint: &Checkpoint) -> bool {
        self.owns(checkpoint.placement)
            && !self.logged.contains_key(id)
            && !self.announced.contains(id)
    }

    /// Notes a committed checkpoint of any task.
    pub(crate) fn observe(&mut self, id: SplitId, checkpoint: Checkpoint) {
        let logged = match checkpoint.stage {
            Stage::Ended => Logged::Ended {
                read_through: checkpoint.read_through,
                has_state: checkpoint.has_state,
                version: checkpoint.version,
            },
            Stage::Open | Stage::Drained => Logged::Unfinished,
        };
        if checkpoint.stage == Stage::Ended {
            self.candidates.extend(self.children.remove(&id).unwrap_or_default());
        }
        if self.announced.remove(&id) || self.waiting.contains_key(&id) {
            for parent in checkpoint.parents.iter().map(|parent| sibling(&id, parent)) {
                if !matches!(self.logged.get(&parent), Some(Logged::Ended { .. })) {
                    self.children.entry(parent).or_default().insert(id.clone());
                }
            }
            self.candidates.insert(id.clone());
            self.waiting.insert(id.clone(), checkpoint);
        }
        self.logged.insert(id, logged);
    }

    /// Notes the committed start of a new stream.
    pub(crate) fn observe_start(&mut self, stream: String, pin: ResolvedStart) {
        let waiting = self.waiting.keys().filter(|id| *id.stream == *stream);
        self.candidates.extend(waiting.cloned());
        self.starts.insert(stream, pin);
    }

    /// Whether the last listing had a stream that waits for its start.
    pub(crate) fn lacks_start(&self) -> bool {
        self.streams.iter().flatten().any(|stream| self.waits_for_start(stream))
    }

    /// Whether a listed split cannot be released until its first checkpoint or its start is stored.
    pub(crate) fn has_unstored_splits(&self) -> bool {
        !self.announced.is_empty() || self.lacks_start()
    }

    /// G5: no split is stored or read before its stream's start is stored.
    fn waits_for_start(&self, stream: &str) -> bool {
        !self.starts.is_empty() && !self.starts.contains_key(stream)
    }

    /// Whether the last listing had a child of the split. If not, a new listing is needed once it has ended.
    pub(crate) fn has_listed_child(&self, id: &SplitId) -> bool {
        self.listed_parents.contains(id)
    }

    /// Whether the listing has a stream whose splits were released as dormant. The task must restart to
    /// read them.
    pub(crate) fn wakes_dormant(&self, listing: &[Split]) -> bool {
        listing.iter().any(|split| self.dormant.contains(&split.id.stream))
    }

    pub(crate) fn stored_splits(&self) -> usize {
        self.logged.len()
    }

    /// The number of opened streams that are missing from the last listing.
    pub(crate) fn vanished_streams(&self) -> usize {
        self.streams.as_ref().map_or(0, |listed| self.opened.difference(listed).count())
    }

    /// Processes a listing that was requested at `asked`. Returns the checkpoints to store: those of
    /// this task's new splits, and those of waiting splits whose parent has disappeared.
    pub(crate) fn listed(
        &mut self,
        listing: &[Split],
        asked: Instant,
        now: Instant,
    ) -> Vec<(SplitId, Checkpoint)> {
        let streams = Some(listing.iter().map(|split| Arc::clone(&split.id.stream)).collect());
        if self.streams != streams {
            self.streams = streams;
            self.candidates.extend(self.waiting.keys().cloned());
        }
        let parents = listing
            .iter()
            .flat_map(|Split { id, parents, .. }| parents.iter().map(|name| sibling(id, name)));
        self.listed_parents = parents.collect();
        let present: BTreeSet<&SplitId> = listing.iter().map(|split| &split.id).collect();
        let is_absent = |id: &&SplitId| !present.contains(*id);
        let since = |id: &SplitId| (id.clone(), self.absent.get(id).copied().unwrap_or(now));
        self.absent = self.waiting.keys().filter(is_absent).map(since).collect();
        let unlisted = |id: &SplitId, parents: &[Arc<str>]| -> Vec<Arc<str>> {
            let ids = parents.iter().map(|parent| sibling(id, parent));
            let gone = ids.filter(|id| !present.contains(id) && !self.logged.contains_key(id));
            gone.map(|parent| parent.name).collect()
        };

        let mut store = Vec::new();
        for (id, checkpoint) in self.waiting.iter().filter(|(id, _)| self.is_read(id) == Some(true))
        {
            // A stale listing that lacks this split can also lack its parents, although they still
            // exist.
            if self.absent.get(id).is_some_and(|since| asked - *since < STALE_FOR) {
                continue;
            }
            let unlisted_parents = unlisted(id, &checkpoint.parents);
            if unlisted_parents.iter().any(|parent| !checkpoint.unlisted_parents.contains(parent)) {
                store.push((id.clone(), Checkpoint { unlisted_parents, ..checkpoint.clone() }));
            }
        }
        for Split { id, parents, placement, .. } in listing {
            if self.owns(*placement)
                && !self.logged.contains_key(id)
                && !self.waits_for_start(&id.stream)
                && self.announced.insert(id.clone())
            {
                let mut checkpoint = Checkpoint::new(*placement, parents.clone());
                checkpoint.unlisted_parents = unlisted(id, parents);
                store.push((id.clone(), checkpoint));
            }
        }
        store
    }

    /// Returns the splits that may now be read. Each is returned once.
    pub(crate) fn release(&mut self) -> Vec<Released> {
        let candidates = std::mem::take(&mut self.candidates);
        let waiting = candidates.iter().filter_map(|id| self.waiting.get_key_value(id));
        let ready = waiting.filter(|(id, checkpoint)| self.is_ready(id, checkpoint));
        let released: Vec<_> = ready.map(|(id, checkpoint)| self.resume(id, checkpoint)).collect();
        for split in &released {
            self.waiting.remove(&split.id);
            let streams = if split.is_dormant { &mut self.dormant } else { &mut self.opened };
            streams.insert(Arc::clone(&split.id.stream));
        }
        released
    }

    /// Whether the last listing, if there was one, had the split's stream.
    fn is_read(&self, id: &SplitId) -> Option<bool> {
        self.streams.as_ref().map(|streams| streams.contains(&id.stream))
    }

    fn is_ready(&self, id: &SplitId, checkpoint: &Checkpoint) -> bool {
        let may_run = |is_read| {
            if is_read { !self.waits_for_start(&id.stream) } else { checkpoint.has_state }
        };
        self.is_read(id).is_some_and(may_run)
            && checkpoint.parents.iter().all(|parent| match self.logged.get(&sibling(id, parent)) {
                Some(Logged::Ended { .. }) => true,
                Some(Logged::Unfinished) => false,
                None => checkpoint.unlisted_parents.contains(parent),
            })
    }

    fn resume(&self, id: &SplitId, checkpoint: &Checkpoint) -> Released {
        let (mut position, mut read_through) =
            (checkpoint.position.clone(), checkpoint.read_through);
        // An edited position has the Unix epoch as its time, which says nothing about its lag.
        let mut behind_since = read_through.filter(|time| *time != Timestamp::UNIX_EPOCH);
        if position.is_none() {
            // G5: a split without a position of its own begins at its stream's stored start.
            let pin = self.starts.get(&*id.stream);
            position = pin.and_then(|pin| pin.position.clone());
            // A split's records are newer than its parents' records. Records that expired before the
            // start was resolved are no loss.
            let parents = checkpoint.parents.iter().map(|parent| {
                match self.logged.get(&sibling(id, parent)) {
                    Some(Logged::Ended { read_through, .. }) => *read_through,
                    _ => None,
                }
            });
            let known = read_through.or(parents.min().flatten());
            read_through = known.max(pin.map(|pin| pin.pinned_at));
            behind_since = known.max(pin.map(|pin| pin.oldest.unwrap_or(pin.pinned_at)));
        }
        let parents = checkpoint.parents.iter().map(|parent| sibling(id, parent));
        let inherits = parents.filter(|parent| {
            !checkpoint.inherited
                && matches!(self.logged.get(parent), Some(Logged::Ended { has_state: true, .. }))
        });
        let of_parent = |parent| match self.logged.get(&sibling(id, parent)) {
            Some(Logged::Ended { version, .. }) => *version,
            _ => None,
        };
        Released {
            version: checkpoint
                .parents
                .iter()
                .filter_map(of_parent)
                .chain(checkpoint.version)
                .max(),
            id: id.clone(),
            position,
            read_through,
            behind_since,
            has_state: checkpoint.has_state,
            inherits: inherits.collect(),
            is_dormant: self.is_read(id) == Some(false),
        }
    }
}

/// The split with this name in the stream of `id`.
pub(crate) fn sibling(id: &SplitId, name: &Arc<str>) -> SplitId {
    SplitId::new(Arc::clone(&id.stream), Arc::clone(name))
}

#[cfg(test)]
mod tests;
