//! The read-only status of each split, for `offsets show` and the status page.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::Serialize;
use serde_json::Value;
use shardgate_api::{Budget, Record, Result, Resume, Split, SplitId, Timestamp};

use crate::Pipeline;
use crate::checkpoint::format::{Checkpoint, Stage, owner};
use crate::checkpoint::loader::Checkpoints;

/// What a running pipeline does with a split.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Activity {
    /// Its parents have ended, and it has not.
    Reading,
    /// A parent has yet to end.
    Waiting,
    /// All of it is delivered.
    Ended,
    /// All of it is delivered up to the pipeline's end.
    Finished,
    /// The pipeline has not listed the split's stream yet, so its start is unknown.
    New,
}

/// A split that is stored or listed.
#[derive(Clone, Debug)]
pub struct SplitStatus {
    /// Its id.
    pub split: SplitId,
    /// The names of its parents.
    pub parents: Vec<Arc<str>>,
    /// Its hash range, if it is listed with one.
    pub range: Option<RangeInclusive<u128>>,
    /// Whether the source still has it.
    pub is_listed: bool,
    /// What the pipeline does with it.
    pub activity: Activity,
    /// The task that has it.
    pub task: u32,
    /// Its own position.
    pub position: Option<Value>,
    /// Its stream's start, which applies while it has no position. `None` is the beginning.
    pub start: Option<Value>,
    /// No unread record is older than this.
    pub read_through: Option<Timestamp>,
    /// Whether transforms have state in it.
    pub has_state: bool,
}

impl SplitStatus {
    /// Where it is read from. `None` is its beginning.
    pub fn resumes_at(&self) -> Option<&Value> {
        self.position.as_ref().or(self.start.as_ref())
    }
}

impl Pipeline {
    /// The committed checkpoints. While tasks commit, compaction can remove a split's checkpoint before a
    /// load has read it, so they are loaded twice unless the pipeline is halted.
    pub(super) async fn observe_splits(&self) -> Result<Checkpoints> {
        let first = self.observe().await?;
        if first.newest().is_none_or(|(.., newest)| newest.definition.is_none()) {
            return Ok(first);
        }
        Ok(self.observe().await?.with_splits_of(first))
    }

    /// The splits that are stored or in `listing`, in the order of their ids.
    pub async fn standings(&self, listing: &[Split]) -> Result<Vec<SplitStatus>> {
        let checkpoints = self.observe_splits().await?;
        let listed: BTreeMap<_, _> = listing.iter().map(|split| (&split.id, split)).collect();
        let mut all = checkpoints.splits.clone();
        for Split { id, placement, parents, .. } in listing {
            all.entry(id.clone()).or_insert_with(|| Checkpoint::new(*placement, parents.clone()));
        }
        let end = checkpoints.end.as_ref().map(|end| end.time);
        let standing = |(id, checkpoint): (&SplitId, &Checkpoint)| {
            let is_unfinished = |name: &Arc<str>| {
                let parent = SplitId::new(Arc::clone(&id.stream), Arc::clone(name));
                all.get(&parent).is_some_and(|parent| parent.stage != Stage::Ended)
            };
            let pin = checkpoints.starts.get(&*id.stream);
            SplitStatus {
                split: id.clone(),
                parents: checkpoint.parents.clone(),
                range: listed.get(id).and_then(|split| split.range.clone()),
                is_listed: listed.contains_key(id),
                activity: match checkpoint.stage {
                    Stage::Ended => Activity::Ended,
                    _ if end.is_some() && checkpoint.finished_at == end => Activity::Finished,
                    _ if pin.is_none() && !checkpoints.splits.contains_key(id) => Activity::New,
                    _ if checkpoint.parents.iter().any(is_unfinished) => Activity::Waiting,
                    _ => Activity::Reading,
                },
                task: owner(checkpoint.placement, self.tasks),
                position: checkpoint.position.clone(),
                start: pin.and_then(|pin| pin.position.clone()),
                read_through: checkpoint.read_through.or(pin.map(|pin| pin.pinned_at)),
                has_state: checkpoint.has_state,
            }
        };
        Ok(all.iter().map(standing).collect())
    }

    /// Reads the split's first unread record. `None` if the split is caught up. List the source's
    /// splits first. This waits if the source never reports that it is caught up.
    pub async fn peek(&self, standing: &SplitStatus, budget: Budget) -> Result<Option<Record>> {
        let mut resume = Resume::new(standing.resumes_at().cloned(), budget);
        (resume.read_through, resume.task) = (standing.read_through, standing.task);
        let mut reader = self.source.open(&standing.split, resume).await?;
        loop {
            let batch = reader.next().await?;
            let first = batch.records.into_iter().chain(batch.rejected.map(|no| no.record)).next();
            let is_caught_up = batch.read_through.is_some() && !batch.idle_for.is_zero();
            if first.is_some() || batch.end.is_some() || is_caught_up {
                return Ok(first);
            }
        }
    }
}
