//! The commit cycle: what each commit stores, and when it is due. No I/O; time is passed in.
//!
//! G1, G5: a commit stores the position and the state changes of every bundle written since the
//! last one, with or without records.
//!
//! G3: a split with anything uncommitted is first stored as drained. Only
//! [`Cycle::committed`], which needs that commit, turns it into an end.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;
use shardgate_api::{End, Entry, SplitId};
use tokio::time::Instant;

use crate::state::Change;
use crate::stored::{Checkpoint, Stage, Stored};

/// A transaction with this many bytes of state changes, which wait in memory until then, commits
/// without waiting for the interval.
const STATE_LIMIT: usize = 4 << 20;

/// How often the "read through" time of idle splits is stored.
const IDLE_INTERVAL: Duration = Duration::from_secs(60);

/// A "read through" time that leaps this far is stored at once. It is what puts an end to the
/// report that a split's records may have expired.
const LEAP: SignedDuration = SignedDuration::from_mins(30);

/// Splits wait for the commits that announce them and end their parents, but no longer than this.
const LINEAGE_DELAY: Duration = Duration::from_secs(5);

/// What one bundle does to its split.
#[derive(Debug, Default)]
pub(crate) struct Progress {
    pub position: Option<Value>,
    pub read_through: Option<Timestamp>,
    pub idle_for: Duration,
    pub end: Option<End>,
    /// Whether it has records or dead letters. A timer's come without a position.
    pub has_output: bool,
    pub changes: Vec<Change>,
    /// Whether the split has any state after it, if that may have changed.
    pub has_state: Option<bool>,
    /// Whether it completes the copy of the parents' state.
    pub inherited: bool,
}

/// A commit under way. If it fails, the whole cycle is dropped with it.
#[must_use]
pub(crate) struct Commit {
    drained: Vec<SplitId>,
    /// The positions that it stores.
    pub positions: Vec<(SplitId, Value)>,
}

pub(crate) struct Cycle {
    interval: Duration,
    configured_interval: Duration,
    /// The task's splits until their end is stored and their state gone, as the next commit would store them.
    splits: BTreeMap<SplitId, Checkpoint>,
    /// Splits with a position, output or state that is not committed.
    moved: BTreeSet<SplitId>,
    /// Splits with any other change that the next commit must store.
    changed: BTreeSet<SplitId>,
    /// Splits of which only the "read through" time changed.
    idle: BTreeSet<SplitId>,
    /// The state entries that changed: each key's newest value, and whether the store lacks the key.
    state: BTreeMap<Vec<u8>, (Option<Vec<u8>>, bool)>,
    state_bytes: usize,
    due: Option<Instant>,
    idle_due: Instant,
}

impl Cycle {
    /// Starts from the task's stored splits. One that is drained ends without being opened.
    pub(crate) fn new(
        interval: Duration,
        stored: impl IntoIterator<Item = (SplitId, Checkpoint)>,
        now: Instant,
    ) -> Self {
        let mut cycle = Self {
            interval,
            configured_interval: interval,
            splits: BTreeMap::new(),
            moved: BTreeSet::new(),
            changed: BTreeSet::new(),
            idle: BTreeSet::new(),
            state: BTreeMap::new(),
            state_bytes: 0,
            due: None,
            idle_due: now + IDLE_INTERVAL,
        };
        for (id, checkpoint) in stored {
            let stage = checkpoint.stage;
            if stage != Stage::Ended || checkpoint.has_state {
                cycle.splits.insert(id.clone(), checkpoint);
            }
            if stage == Stage::Drained {
                cycle.end(id, now);
            }
        }
        cycle
    }

    /// Commits early at first, doubling the interval each time. A task that is knocked over again
    /// and again, as by a second worker, then gets something done in each attempt.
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
        let split = split.expect("a lane starts on an open split and sends nothing after its end");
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
                self.hasten(now);
            } else {
                self.end(id, now);
            }
        }
    }

    /// Whether the split is this task's, and has yet to be ended by it.
    pub(crate) fn is_unfinished(&self, id: &SplitId) -> bool {
        self.splits.get(id).is_some_and(|split| split.stage != Stage::Ended)
    }

    /// Whether anything but idle time is uncommitted.
    pub(crate) fn has_work(&self) -> bool {
        self.due.is_some()
    }

    /// When to commit next, if there is anything to store.
    pub(crate) fn due(&self) -> Option<Instant> {
        self.due.or((!self.idle.is_empty()).then_some(self.idle_due))
    }

    /// Begins a commit and returns its checkpoint. No bundle may be written until it has succeeded.
    pub(crate) fn begin(&mut self, now: Instant) -> (Commit, Vec<Entry>) {
        let mut ids = std::mem::take(&mut self.moved);
        ids.append(&mut self.changed);
        if now >= self.idle_due {
            ids.append(&mut self.idle);
            self.idle_due = now + IDLE_INTERVAL;
        }
        (self.state_bytes, self.due) = (0, None);

        let mut commit = Commit { drained: Vec::new(), positions: Vec::new() };
        // An entry that came and went since the last commit need not be stored.
        let state = std::mem::take(&mut self.state).into_iter();
        let state = state.filter(|(_, (value, is_new))| value.is_some() || !is_new);
        let mut entries: Vec<_> = state.map(|(key, (value, _))| Entry::new(key, value)).collect();
        for id in ids {
            self.idle.remove(&id);
            let checkpoint = self.splits[&id].clone();
            commit.positions.extend(checkpoint.position.clone().map(|at| (id.clone(), at)));
            match checkpoint.stage {
                Stage::Open => {}
                Stage::Drained => commit.drained.push(id.clone()),
                Stage::Ended if checkpoint.has_state => {}
                Stage::Ended => drop(self.splits.remove(&id)),
            }
            entries.push(Stored::Split(id, checkpoint).encode());
        }
        (commit, entries)
    }

    /// The commit has succeeded: the splits that it drained may end.
    pub(crate) fn committed(&mut self, commit: Commit, now: Instant) {
        self.interval = self.configured_interval.min(self.interval * 2);
        for id in commit.drained {
            self.end(id, now);
        }
    }

    fn end(&mut self, id: SplitId, now: Instant) {
        if let Some(split) = self.splits.get_mut(&id) {
            (split.stage, split.position) = (Stage::Ended, None);
            self.change(id, now);
        }
    }

    /// A change joins the open transaction, or else opens one by itself at once.
    fn change(&mut self, id: SplitId, now: Instant) {
        self.changed.insert(id);
        self.hasten(now);
    }

    fn hasten(&mut self, now: Instant) {
        self.due = Some(self.due.map_or(now, |due| due.min(now + LINEAGE_DELAY)));
    }
}

#[cfg(test)]
mod tests;
