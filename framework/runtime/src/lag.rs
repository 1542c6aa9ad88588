//! How far a task is behind. It outlives the task's attempts, so it keeps rising while one is down.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use shardgate_api::SplitId;

use crate::cycle::Progress;

/// An idle split is polled now and then, and so is always a moment behind. That counts as zero.
const CAUGHT_UP: Duration = Duration::from_secs(3);

#[derive(Debug)]
pub(crate) struct Lag {
    /// The time through which each of the task's splits is delivered.
    splits: BTreeMap<SplitId, Timestamp>,
    /// The same, as it will be once the open transaction has committed.
    uncommitted: BTreeMap<SplitId, Option<Timestamp>>,
    /// Stands in for `splits` until the task has listed and released its splits.
    since: Option<Timestamp>,
}

impl Lag {
    pub(crate) fn new(now: Timestamp) -> Self {
        Self { splits: BTreeMap::new(), uncommitted: BTreeMap::new(), since: Some(now) }
    }

    /// Notes a split's time. `None` forgets a split that has no more to deliver.
    pub(crate) fn delivered(&mut self, split: SplitId, through: Option<Timestamp>) {
        match through {
            Some(through) => self.splits.insert(split, through),
            None => self.splits.remove(&split),
        };
    }

    pub(crate) fn written(&mut self, split: &SplitId, progress: &Progress) {
        if progress.read_through.is_some() || progress.end.is_some() {
            let through = progress.read_through.filter(|_| progress.end.is_none());
            if progress.position.is_some() || self.uncommitted.contains_key(split) {
                self.uncommitted.insert(split.clone(), through);
            } else {
                self.delivered(split.clone(), through);
            }
        }
    }

    pub(crate) fn committed(&mut self) {
        for (split, through) in std::mem::take(&mut self.uncommitted) {
            self.delivered(split, through);
        }
    }

    /// Begins an attempt, which may find other splits than the last one had.
    pub(crate) fn restart(&mut self) {
        self.since = self.oldest();
        self.splits.clear();
        self.uncommitted.clear();
    }

    /// Every split that can be read has been noted.
    pub(crate) fn complete(&mut self) {
        self.since = None;
    }

    pub(crate) fn at(&self, now: Timestamp) -> Duration {
        let behind = self.oldest().and_then(|oldest| now.duration_since(oldest).try_into().ok());
        behind.filter(|behind| *behind > CAUGHT_UP).unwrap_or_default()
    }

    fn oldest(&self) -> Option<Timestamp> {
        self.splits.values().copied().chain(self.since).min()
    }
}
