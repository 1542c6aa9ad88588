//! Tracks a task's lag. It outlives the task's attempts, so the lag keeps rising while the task is
//! down.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use shardgate_api::{Split, SplitId};

use crate::protocol::pending_checkpoint::Progress;

/// Even a split that is caught up lags by one call and one commit. A lag up to this counts as zero.
const CAUGHT_UP: Duration = Duration::from_secs(3);

/// A time that nobody has measured, such as a task's start, is only a lower bound of the lag. It is
/// shown once it is this old, so that alerts fire for a task that cannot begin. Until then the lag is unknown.
const UNKNOWN_FOR: Duration = Duration::from_secs(20);

/// The labels that name a split in metrics.
pub(crate) type Labels = Arc<[(&'static str, String)]>;

/// The time through which a split is delivered.
#[derive(Clone, Copy, Debug)]
struct Mark {
    through: Timestamp,
    idle_for: Duration,
    /// Whether the source has reported it.
    is_measured: bool,
}

impl Mark {
    fn unmeasured(through: Timestamp) -> Self {
        Self { through, idle_for: Duration::ZERO, is_measured: false }
    }

    /// `None` while it is unknown.
    fn lag(self, now: Timestamp) -> Option<Duration> {
        let behind: Duration = now.duration_since(self.through).try_into().unwrap_or_default();
        if !self.is_measured {
            return Some(behind).filter(|behind| *behind >= UNKNOWN_FOR);
        }
        let is_caught_up = behind <= CAUGHT_UP.saturating_add(self.idle_for);
        Some(if is_caught_up { Duration::ZERO } else { behind })
    }
}

#[derive(Debug)]
struct Tracked {
    labels: Labels,
    mark: Option<Mark>,
}

pub(crate) struct SplitLag {
    pub labels: Labels,
    /// `None` while it is unknown.
    pub lag: Option<Duration>,
    /// The time left until its oldest unread record expires.
    pub headroom: Option<Duration>,
}

#[derive(Debug)]
pub(crate) struct Lag {
    splits: BTreeMap<SplitId, Tracked>,
    /// The marks that hold once the open transaction has committed. `None` is a split's end, or a
    /// backfill's.
    uncommitted: BTreeMap<SplitId, Option<Mark>>,
    /// Splits of an earlier attempt, which this one may not have.
    inherited: BTreeSet<SplitId>,
    retentions: BTreeMap<Arc<str>, Duration>,
    /// The lag of splits that the task does not know counts from this time. It is set before the first
    /// listing, and while listings fail.
    unlisted_since: Option<Timestamp>,
    /// Whether the task has listed splits that it cannot release yet. Their lag is unknown.
    pub has_unstored_splits: bool,
}

impl Lag {
    pub(crate) fn new(now: Timestamp) -> Self {
        Self {
            splits: BTreeMap::new(),
            uncommitted: BTreeMap::new(),
            inherited: BTreeSet::new(),
            retentions: BTreeMap::new(),
            unlisted_since: Some(now),
            has_unstored_splits: false,
        }
    }

    /// Begins an attempt.
    pub(crate) fn restart(&mut self) {
        self.inherited = self.splits.keys().cloned().collect();
        self.uncommitted.clear();
    }

    pub(crate) fn released(&mut self, split: SplitId, labels: Labels, through: Option<Timestamp>) {
        self.inherited.remove(&split);
        let mark = through.map(Mark::unmeasured);
        self.splits.insert(split, Tracked { labels, mark });
    }

    pub(crate) fn cannot_list(&mut self, now: Timestamp) {
        self.unlisted_since.get_or_insert(now);
    }

    /// Notes a listing, after all of its readable splits have been released.
    pub(crate) fn listed(&mut self, listing: &[Split]) {
        self.unlisted_since = None;
        for split in std::mem::take(&mut self.inherited) {
            self.splits.remove(&split);
        }
        let retention = |split: &Split| Some((Arc::clone(&split.id.stream), split.retention?));
        self.retentions = listing.iter().filter_map(retention).collect();
    }

    pub(crate) fn written(&mut self, split: &SplitId, progress: &Progress) {
        let mark = match (progress.end, progress.read_through) {
            (Some(_), _) => None,
            _ if progress.finished_at.is_some() => None,
            (None, Some(through)) => {
                Some(Mark { through, idle_for: progress.idle_for, is_measured: true })
            }
            (None, None) => return,
        };
        if progress.position.is_some() || self.uncommitted.contains_key(split) {
            self.uncommitted.insert(split.clone(), mark);
        } else {
            self.delivered(split, mark);
        }
    }

    pub(crate) fn committed(&mut self) {
        for (split, mark) in std::mem::take(&mut self.uncommitted) {
            self.delivered(&split, mark);
        }
    }

    fn delivered(&mut self, split: &SplitId, mark: Option<Mark>) {
        match self.splits.get_mut(split) {
            Some(tracked) if mark.is_some() => tracked.mark = mark,
            _ => drop(self.splits.remove(split)),
        }
    }

    pub(crate) fn open_splits(&self) -> usize {
        self.splits.len()
    }

    /// The lag of each split, and of those that the task may not know. `None` is one that is unknown.
    pub(crate) fn all(&self, now: Timestamp) -> impl Iterator<Item = Option<Duration>> {
        let marks = self.splits.values().filter_map(|tracked| tracked.mark);
        let marks = marks.chain(self.unlisted_since.map(Mark::unmeasured));
        marks.map(move |mark| mark.lag(now)).chain(self.has_unstored_splits.then_some(None))
    }

    pub(crate) fn splits(&self, now: Timestamp) -> impl Iterator<Item = SplitLag> {
        self.splits.iter().filter_map(move |(id, tracked)| {
            let lag = tracked.mark?.lag(now);
            let headroom = self
                .retentions
                .get(&id.stream)
                .zip(lag)
                .map(|(kept, lag)| kept.saturating_sub(lag));
            Some(SplitLag { labels: Arc::clone(&tracked.labels), lag, headroom })
        })
    }
}

/// The highest of `lags`. It is unknown if there are none, or if all known lags are zero and one is
/// unknown.
pub(crate) fn highest(lags: &[Option<Duration>]) -> Option<Duration> {
    let known = lags.iter().copied().max()??;
    Some(known).filter(|known| !known.is_zero() || !lags.contains(&None))
}
