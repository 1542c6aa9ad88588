//! Stores where a backfill ends, and decides when the whole pipeline has reached that end.
//!
//! A split that reaches the end stays open, so its children stay waiting, and a pipeline without the
//! `end` key continues from the same positions.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;
use shardgate_api::{EndPoint, Entry, Result, Split, SplitId};
use tokio::time::Instant;

use crate::Pipeline;
use crate::checkpoint::format::{Checkpoint, ResolvedEnd, Stage, Stored};
use crate::checkpoint::loader::Checkpoints;
use crate::protocol::lineage::{STALE_FOR, sibling};

/// The entry that brings the stored end up to date. It must be committed with a new generation.
pub(crate) async fn end_change(
    pipeline: &Pipeline,
    checkpoints: &Checkpoints,
) -> Result<Option<Entry>> {
    let stored = checkpoints.end.as_ref().map(|end| end.setting.clone());
    if stored == pipeline.source.end().map(|end| end.to_string()) {
        return Ok(None);
    }
    let Some(setting) = pipeline.source.end() else { return Ok(Some(Stored::end_deletion())) };
    let EndPoint { time, details, .. } = pipeline.source.resolve_end(setting).await?;
    Ok(Some(Stored::End(ResolvedEnd { setting: setting.to_string(), time, details }).encode()))
}

#[derive(Clone, Copy, PartialEq)]
enum Standing {
    Unfinished,
    /// Open, with all records before the end delivered.
    Finished,
    /// Ended, as this task has known since that time.
    Ended(Instant),
}

struct KnownSplit {
    standing: Standing,
    parents: Vec<Arc<str>>,
    placement: u32,
    share_done: f32,
}

/// Whether a backfill has finished.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Completion {
    Unfinished,
    /// All known splits are done, but a newer listing could show more.
    NeedsListing,
    Finished,
}

/// Follows the splits of all tasks. No I/O; time is passed in.
pub(crate) struct Backfill {
    pub end: Arc<EndPoint>,
    splits: BTreeMap<SplitId, KnownSplit>,
    /// The splits of the last listing, and when it was requested.
    listing: Option<(BTreeSet<SplitId>, Instant)>,
    /// When a split last finished or ended.
    changed_at: Instant,
    /// Set when the result of [`completion`](Self::completion) may have changed.
    pub needs_review: bool,
}

impl Backfill {
    /// `None` if the pipeline has no end.
    pub(crate) fn new(checkpoints: &Checkpoints, now: Instant) -> Option<Self> {
        let ResolvedEnd { time, details, .. } = checkpoints.end.clone()?;
        let end = Arc::new(EndPoint::new(time, details));
        let mut backfill = Self {
            end,
            splits: BTreeMap::new(),
            listing: None,
            changed_at: now,
            needs_review: false,
        };
        for (id, checkpoint) in &checkpoints.splits {
            backfill.observe(id, checkpoint, now);
        }
        Some(backfill)
    }

    /// Notes a committed checkpoint of any task.
    pub(crate) fn observe(&mut self, id: &SplitId, checkpoint: &Checkpoint, now: Instant) {
        let standing = match checkpoint.stage {
            Stage::Ended => Standing::Ended(now),
            _ if checkpoint.finished_at == Some(self.end.time) => Standing::Finished,
            _ => Standing::Unfinished,
        };
        let split = self.add(id, &checkpoint.parents, checkpoint.placement);
        if split.standing == Standing::Unfinished && standing != Standing::Unfinished {
            split.standing = standing;
            self.changed_at = now;
            self.needs_review = true;
        }
    }

    pub(crate) fn listed(&mut self, listing: &[Split], asked: Instant) {
        for Split { id, parents, placement, .. } in listing {
            self.add(id, parents, *placement);
        }
        self.listing = Some((listing.iter().map(|split| split.id.clone()).collect(), asked));
        self.needs_review = true;
    }

    fn add(&mut self, id: &SplitId, parents: &[Arc<str>], placement: u32) -> &mut KnownSplit {
        self.splits.entry(id.clone()).or_insert_with(|| KnownSplit {
            standing: Standing::Unfinished,
            parents: parents.to_vec(),
            placement,
            share_done: 0.0,
        })
    }

    pub(crate) fn has_finished(&self, id: &SplitId) -> bool {
        self.splits.get(id).is_some_and(|split| split.standing == Standing::Finished)
    }

    pub(crate) fn advance(&mut self, id: &SplitId, share_done: f32) {
        if let Some(split) = self.splits.get_mut(id).filter(|_| share_done.is_finite()) {
            split.share_done = share_done.clamp(0.0, 1.0);
        }
    }

    /// The average progress of the splits whose placement `is_own`. `None` if there are none.
    pub(crate) fn share_done(&self, is_own: impl Fn(u32) -> bool) -> Option<f32> {
        let own = self.splits.values().filter(|split| is_own(split.placement));
        let shares: Vec<_> = own
            .map(
                |split| if split.standing == Standing::Unfinished { split.share_done } else { 1.0 },
            )
            .collect();
        (!shares.is_empty()).then(|| shares.iter().sum::<f32>() / shares.len() as f32)
    }

    pub(crate) fn completion(&self, wall_clock: Timestamp) -> Completion {
        let Some((listed, asked)) = &self.listing else { return Completion::Unfinished };
        let mut children = BTreeMap::<_, Vec<_>>::new();
        for (id, split) in &self.splits {
            for parent in &split.parents {
                children.entry(sibling(id, parent)).or_default().push(id);
            }
        }
        // The descendants of a finished split lie past the end.
        let mut pending: Vec<_> = self.splits.keys().filter(|id| self.has_finished(id)).collect();
        let mut done = BTreeSet::new();
        while let Some(id) = pending.pop() {
            if done.insert(id) {
                pending.extend(children.get(id).into_iter().flatten());
            }
        }
        let streams: BTreeSet<_> = listed.iter().map(|id| &id.stream).collect();
        let is_done = |(id, split): (&SplitId, &KnownSplit)| match split.standing {
            _ if !streams.contains(&id.stream) => true,
            // A stale listing can lack the children of a split that has just ended.
            Standing::Ended(since) => {
                children.contains_key(id) || !listed.contains(id) || *asked - since >= STALE_FOR
            }
            _ => done.contains(id),
        };
        if !self.splits.iter().all(is_done) || listed.is_empty() && wall_clock < self.end.time {
            Completion::Unfinished
        } else if *asked < self.changed_at {
            Completion::NeedsListing
        } else {
            Completion::Finished
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const END: Timestamp = Timestamp::UNIX_EPOCH;

    fn split(name: &str, parents: &[&str]) -> Split {
        let mut split = Split::new(SplitId::new("stream", name), 0);
        split.parents = parents.iter().map(|parent| Arc::from(*parent)).collect();
        split
    }

    fn backfill(now: Instant) -> Backfill {
        let end = ResolvedEnd { setting: "now".into(), time: END, details: Default::default() };
        Backfill::new(&Checkpoints { end: Some(end), ..Checkpoints::default() }, now).unwrap()
    }

    #[test]
    fn the_descendants_of_a_finished_split_are_not_waited_for() {
        let (now, listing) =
            (Instant::now(), [split("a", &[]), split("b", &["a"]), split("c", &["b"])]);
        let (mut backfill, later) = (backfill(now), now + Duration::from_secs(1));
        backfill.listed(&listing, now);
        let finished_at =
            |time| Checkpoint { finished_at: Some(time), ..Checkpoint::new(0, vec![]) };
        backfill.observe(&listing[0].id, &finished_at(Timestamp::MAX), later);
        assert_eq!(backfill.completion(END), Completion::Unfinished, "that was another end");
        backfill.observe(&listing[0].id, &finished_at(END), later);
        assert_eq!(backfill.completion(END), Completion::NeedsListing);
        backfill.listed(&listing, later);
        assert_eq!(backfill.completion(END), Completion::Finished);
    }

    #[test]
    fn a_listing_without_the_children_of_an_ended_split_does_not_finish_the_backfill() {
        let (now, listing) = (Instant::now(), [split("a", &[]), split("b", &["a"])]);
        let mut backfill = backfill(now);
        let ended = Checkpoint { stage: Stage::Ended, ..Checkpoint::new(0, vec![]) };
        backfill.observe(&listing[0].id, &ended, now);
        backfill.listed(&listing[..1], now + Duration::from_secs(1));
        assert_eq!(backfill.completion(END), Completion::Unfinished);
        backfill.listed(&listing, now + STALE_FOR);
        assert_eq!(backfill.completion(END), Completion::Unfinished);
    }
}
