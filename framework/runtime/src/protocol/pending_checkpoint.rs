//! Decides what the next commit stores, and when that commit is due. No I/O; time is passed in.
//!
//! G1, G5: a commit stores the position and the state changes of every bundle written since the
//! last one, with or without records.
//!
//! G3: a split that ends with uncommitted output is first stored as drained. Only [`Commit::succeeded`]
//! turns that into an end, which the next commit stores. A split is marked as having finished a
//! backfill in the same way, so the mark also proves that its output is published.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;
use shardgate_api::{End, Entry, SplitId};
use tokio::time::Instant;

use crate::checkpoint::format::{Checkpoint, Stage, Stored};
use crate::state::split_state::Change;

/// State changes wait in memory until the commit. With this many bytes of them, the commit does not
/// wait for the interval.
const STATE_LIMIT: usize = 4 << 20;

/// How often the "read through" time of idle splits is stored.
const IDLE_INTERVAL: Duration = Duration::from_secs(60);

/// A "read through" time that advances this far is stored at once. Until it is stored, a restart could
/// report that the split's records may have expired.
const LEAP: SignedDuration = SignedDuration::from_mins(30);

/// A split can be read only after the commits that store it and end its parents. Such a commit is
/// delayed by no more than this, whatever the interval.
const LINEAGE_DELAY: Duration = Duration::from_secs(5);

/// The changes that one bundle makes to its split's checkpoint.
#[derive(Debug, Default)]
pub(crate) struct Progress {
    pub position: Option<Value>,
    pub read_through: Option<Timestamp>,
    pub idle_for: Duration,
    pub end: Option<End>,
    /// The time of the pipeline's end, if this is the split's last bundle before it.
    pub finished_at: Option<Timestamp>,
    /// See [`Batch::share_done`](shardgate_api::Batch::share_done).
    pub share_done: Option<f32>,
    /// Whether the bundle has records or dead letters. Output from a timer has no position.
    pub has_output: bool,
    pub changes: Vec<Change>,
    /// Whether the split has any state after the bundle. `None` if that has not changed.
    pub has_state: Option<bool>,
    /// Whether the bundle completes the copy of the parents' state.
    pub inherited: bool,
    /// See [`Checkpoint::version`].
    pub version: Option<u64>,
}

/// A commit in progress. It borrows the pending checkpoint, so no bundle can be added before it ends.
/// If the commit fails, the task drops both.
#[must_use]
pub(crate) struct Commit<'a> {
    pending: &'a mut PendingCheckpoint,
    drained: Vec<SplitId>,
    /// The positions that it stores.
    pub positions: Vec<(SplitId, Value)>,
}

impl Commit<'_> {
    /// Notes that the commit has succeeded, so the splits that it stored as drained may now end.
    pub(crate) fn succeeded(self, now: Instant) {
        let Self { pending, drained, .. } = self;
        pending.interval = pending.configured_interval.min(pending.interval * 2);
        for id in drained {
            pending.end(id, now);
        }
        for (id, time) in std::mem::take(&mut pending.finishing) {
            pending.finish(id, time, now);
        }
    }
}

/// The changes to a task's checkpoints since its last commit.
pub(crate) struct PendingCheckpoint {
    interval: Duration,
    configured_interval: Duration,
    /// The checkpoints of the task's splits, as the next commit would store them. A split is removed
    /// once its end is stored and its state is deleted.
    splits: BTreeMap<SplitId, Checkpoint>,
    /// Splits with a position, output or state that is not committed.
    moved: BTreeSet<SplitId>,
    /// Splits with any other change that the next commit must store.
    changed: BTreeSet<SplitId>,
    /// Splits of which only the "read through" time changed.
    idle: BTreeSet<SplitId>,
    /// Splits that have reached the pipeline's end with uncommitted output, and the time of that end.
    finishing: Vec<(SplitId, Timestamp)>,
    /// The state entries that changed: each key's newest value, and whether the store lacks the key.
    state: BTreeMap<Vec<u8>, (Option<Vec<u8>>, bool)>,
    state_bytes: usize,
    due: Option<Instant>,
    idle_due: Instant,
}

impl PendingCheckpoint {
    /// Starts from the task's stored splits. A drained split is ended without being opened again.
    pub(crate) fn new(
        interval: Duration,
        stored: impl IntoIterator<Item = (SplitId, Checkpoint)>,
        now: Instant,
    ) -> Self {
        let mut pending = Self {
            interval,
            configured_interval: interval,
            splits: BTreeMap::new(),
            moved: BTreeSet::new(),
            changed: BTreeSet::new(),
            idle: BTreeSet::new(),
            finishing: Vec::new(),
            state: BTreeMap::new(),
            state_bytes: 0,
            due: None,
            idle_due: now + IDLE_INTERVAL,
        };
        for (id, checkpoint) in stored {
            let stage = checkpoint.stage;
            if stage != Stage::Ended || checkpoint.has_state {
                pending.splits.insert(id.clone(), checkpoint);
            }
            if stage == Stage::Drained {
                pending.end(id, now);
            }
        }
        pending
    }

    /// Starts with a short interval, and doubles it after each commit. A task that is fenced
    /// repeatedly, for example by a second worker, then makes progress in each attempt.
    pub(crate) fn start_cautiously(&mut self, first_interval: Duration) {
        self.interval = self.interval.min(first_interval);
    }

    /// Stores a split that has not been opened yet.
    pub(crate) fn announce(&mut self, id: SplitId, checkpoint: Checkpoint, now: Instant) {
        self.splits.insert(id.clone(), checkpoint);
        self.change(id, now);
    }

    /// Notes a bundle whose records were written to the transaction.
    pub(crate) fn written(&mut self, id: SplitId, progress: Progress, now: Instant) {
        let is_output = progress.position.is_some() || progress.has_output;
        let split =
            self.splits.get_mut(&id).filter(|split| split.stage == Stage::Open || !is_output);
        let split =
            split.expect("a reader starts on an open split and sends nothing after its end");
        split.version = progress.version.or(split.version);
        if let Some(through) = progress.read_through {
            if split
                .read_through
                .replace(through)
                .is_some_and(|before| through.duration_since(before) > LEAP)
            {
                self.idle_due = now;
            }
            self.idle.insert(id.clone());
        }
        if is_output || !progress.changes.is_empty() || progress.has_state.is_some() {
            split.position = progress.position.or(split.position.take());
            split.has_state = progress.has_state.unwrap_or(split.has_state);
            split.inherited |= progress.inherited;
            for change in progress.changes {
                self.state_bytes += change.memory();
                let stored = self.state.entry(change.entry.key).or_insert((None, change.is_new));
                stored.0 = change.entry.value;
            }
            self.moved.insert(id.clone());
            let due = if self.state_bytes >= STATE_LIMIT { now } else { now + self.interval };
            self.due = Some(self.due.map_or(due, |earlier| earlier.min(due)));
        }
        if let Some(end) = progress.end {
            split.expired = end == End::Expired;
            split.stage = Stage::Drained;
            if self.moved.contains(&id) {
                self.commit_soon(now);
            } else {
                self.end(id, now);
            }
        } else if let Some(time) = progress.finished_at {
            if self.moved.contains(&id) {
                self.finishing.push((id, time));
                self.commit_soon(now);
            } else {
                self.finish(id, time, now);
            }
        }
    }

    /// Whether the split is this task's, and has yet to be ended by it.
    pub(crate) fn is_unfinished(&self, id: &SplitId) -> bool {
        self.splits.get(id).is_some_and(|split| split.stage != Stage::Ended)
    }

    /// Whether anything is uncommitted, apart from the "read through" times of idle splits.
    pub(crate) fn has_work(&self) -> bool {
        self.due.is_some()
    }

    /// When to commit next, if there is anything to store.
    pub(crate) fn due(&self) -> Option<Instant> {
        self.due.or((!self.idle.is_empty()).then_some(self.idle_due))
    }

    /// Begins a commit, and returns the entries that it must store.
    pub(crate) fn begin(&mut self, now: Instant) -> (Commit<'_>, Vec<Entry>) {
        let mut ids = std::mem::take(&mut self.moved);
        ids.append(&mut self.changed);
        if now >= self.idle_due {
            ids.append(&mut self.idle);
            self.idle_due = now + IDLE_INTERVAL;
        }
        (self.state_bytes, self.due) = (0, None);

        let (mut drained, mut positions) = (Vec::new(), Vec::new());
        // An entry that was created and deleted since the last commit need not be stored.
        let state = std::mem::take(&mut self.state).into_iter();
        let state = state.filter(|(_, (value, is_new))| value.is_some() || !is_new);
        let mut entries: Vec<_> = state.map(|(key, (value, _))| Entry::new(key, value)).collect();
        for id in ids {
            self.idle.remove(&id);
            let checkpoint = self.splits[&id].clone();
            positions.extend(checkpoint.position.clone().map(|at| (id.clone(), at)));
            match checkpoint.stage {
                Stage::Open => {}
                Stage::Drained => drained.push(id.clone()),
                Stage::Ended if checkpoint.has_state => {}
                Stage::Ended => {
                    self.splits.remove(&id);
                }
            }
            entries.push(Stored::Split(id, checkpoint).encode());
        }
        (Commit { pending: self, drained, positions }, entries)
    }

    fn end(&mut self, id: SplitId, now: Instant) {
        if let Some(split) = self.splits.get_mut(&id) {
            (split.stage, split.position) = (Stage::Ended, None);
            self.change(id, now);
        }
    }

    fn finish(&mut self, id: SplitId, time: Timestamp, now: Instant) {
        if let Some(split) = self.splits.get_mut(&id) {
            split.finished_at = Some(time);
            self.change(id, now);
        }
    }

    /// Stores the change with the open transaction. If none is open, a commit is due at once.
    fn change(&mut self, id: SplitId, now: Instant) {
        self.changed.insert(id);
        self.commit_soon(now);
    }

    fn commit_soon(&mut self, now: Instant) {
        self.due = Some(self.due.map_or(now, |due| due.min(now + LINEAGE_DELAY)));
    }
}

#[cfg(test)]
mod tests;
