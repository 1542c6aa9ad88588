//! Brings state from the store into memory, by reading the log again.
//!
//! A split's entries stand still while this reads them. An own split has no lane yet. A parent has
//! ended, and keeps its entries until every child has stored that it holds them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use shardgate_api::{CheckpointLog, Entry, Error, LogEvent, Result, SplitId};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout};
use tracing::{info, warn};

use crate::cells::FreeCells;
use crate::cycle::Progress;
use crate::hold::Inlet;
use crate::lineage::Released;
use crate::pipeline::Pipeline;
use crate::runner::Shared;
use crate::snapshot::GIVE_UP_AFTER;
use crate::state::{State, Usage};
use crate::step::Step;
use crate::stored::state::{Key, decode_key, decode_value, is_state};

pub(crate) struct Request {
    split: SplitId,
    parents: Vec<SplitId>,
    is_dormant: bool,
    log: Box<dyn CheckpointLog>,
    reply: oneshot::Sender<Recalled>,
}

pub(crate) struct Recalled {
    state: State,
    /// For each step, while the log is read: the key that each cell holds.
    cells: Vec<BTreeMap<u64, Arc<str>>>,
    /// Keys of the store that belong to a transform in `discard_state`.
    discarded: BTreeSet<Vec<u8>>,
    /// Why the newest value of each of these keys cannot be used.
    unusable: BTreeMap<Vec<u8>, Error>,
}

impl Recalled {
    fn new(pipeline: &Pipeline, usage: &Usage) -> Self {
        let state = State::new(pipeline.transforms.len(), usage.clone());
        let cells = vec![BTreeMap::new(); pipeline.transforms.len()];
        Self { state, cells, discarded: BTreeSet::new(), unusable: BTreeMap::new() }
    }

    /// Notes a newer value of a cell.
    fn fill(&mut self, step: usize, cell: u64, entry: Entry) {
        let Self { state, cells, unusable, .. } = self;
        // A commit that moves a key can write its new cell first.
        let is_here = |key: &Arc<str>| state.get(step, key).is_some_and(|slot| slot.cell == cell);
        if let Some(key) = cells[step].remove(&cell).filter(is_here) {
            state.restore(step, key, None);
        }
        match entry.value.as_ref().map(|value| decode_value(&entry.key, cell, value)) {
            Some(Ok((key, slot))) => {
                cells[step].insert(cell, Arc::clone(&key));
                state.restore(step, key, Some(slot));
            }
            Some(Err(error)) => drop(unusable.insert(entry.key, error)),
            None => {}
        }
    }

    /// Fails unless what the log has left can all be used.
    fn finish(&mut self, split: &SplitId, pipeline: &Pipeline) -> Result<()> {
        self.unusable.values().next().cloned().map_or(Ok(()), Err)?;
        for key in &self.discarded {
            let owner = decode_key(key)?.owner;
            if !pipeline.discard_state.contains(&owner) {
                return Err(orphaned(&owner));
            }
        }
        for (step, cells) in std::mem::take(&mut self.cells).into_iter().enumerate() {
            let is_lost = |(cell, key): &(&u64, &Arc<str>)| {
                self.state.get(step, key).is_none_or(|slot| slot.cell != **cell)
            };
            if let Some((cell, _)) = cells.iter().find(is_lost) {
                return Err(Error::retry(format!(
                    "the cell {cell} of the state of {} in {split} has the `key` of another. \
                     Either another worker has taken the task, or that cell must be deleted",
                    pipeline.transforms[step]
                )));
            }
            self.state.set_free(step, FreeCells::except(cells.into_keys()));
        }
        Ok(())
    }
}

/// A split's state, perhaps still on its way.
pub(crate) struct Awaited(oneshot::Receiver<Recalled>);

impl Awaited {
    /// Asks for the state of `at`, unless the log has said that there is none.
    pub(crate) fn new(
        at: &Released,
        log: &dyn CheckpointLog,
        requests: &mpsc::UnboundedSender<Request>,
        pipeline: &Pipeline,
        usage: &Usage,
    ) -> Self {
        let (reply, awaited) = oneshot::channel();
        if at.has_state || !at.inherits.is_empty() {
            let (split, parents) = (at.id.clone(), at.inherits.clone());
            let _ = requests.send(Request {
                split,
                parents,
                is_dormant: at.is_dormant,
                log: log.replay(),
                reply,
            });
        } else {
            let _ = reply.send(Recalled::new(pipeline, usage));
        }
        Self(awaited)
    }

    /// Waits for the state, and hands on what makes the store agree with it.
    pub(crate) async fn settle(self, at: &Released, steps: &[Step], inlet: &Inlet) -> State {
        // Without a reply, the task is stopping for the error that `serve` has returned.
        let Ok(Recalled { state, discarded, .. }) = self.0.await else {
            return std::future::pending().await;
        };
        let inherits = !at.inherits.is_empty();
        if inherits || !discarded.is_empty() {
            if !discarded.is_empty() {
                warn!(
                    split = &*at.id.name,
                    entries = discarded.len(),
                    "deleting state, as `discard_state` says"
                );
            }
            let has_state = |has| Progress { has_state: Some(has), ..Progress::default() };
            // A commit can come between any two entries, and must own up to those that it stores.
            inlet.report(&at.id, has_state(true)).await;
            let deletions = discarded.into_iter().map(|key| Entry::new(key, None));
            let copies = state.stored(&at.id, steps).take_while(|_| inherits);
            inlet.store(&at.id, deletions.chain(copies)).await;
            let done = Progress { inherited: inherits, ..has_state(state.bytes() > 0) };
            inlet.report(&at.id, done).await;
        }
        state
    }
}

/// Answers requests. All that are waiting share one pass over the log.
pub(crate) async fn serve(
    shared: Arc<Shared>,
    usage: Usage,
    mut requests: mpsc::UnboundedReceiver<Request>,
) -> Result<()> {
    let mut waiting = Vec::new();
    while requests.recv_many(&mut waiting, usize::MAX).await > 0 {
        let (started, pipeline) = (Instant::now(), &shared.pipeline);
        let ids = waiting.iter().flat_map(|request| request.parents.iter().chain([&request.split]));
        // What is only passing through must not push the running splits over the limit.
        let mut found =
            ids.map(|id| (id.clone(), Recalled::new(pipeline, &usage.aside()))).collect();
        let newest = waiting.last_mut().expect("one was just received");
        load(pipeline, &mut *newest.log, &mut found).await?;

        let mut replies = Vec::new();
        for Request { split, parents, is_dormant, reply, .. } in waiting.drain(..) {
            let mut own = found.remove(&split).expect("a split is released once");
            parents.iter().for_each(|parent| own.state.inherit(&found[parent].state));
            if !is_dormant {
                own.state.count_against(usage.clone());
                usage.check(1)?;
            }
            replies.push((reply, own));
        }
        info!(splits = replies.len(), took = ?started.elapsed(), "loaded the transforms' state");
        replies.into_iter().for_each(|(reply, own)| drop(reply.send(own)));
    }
    Ok(())
}

async fn load(
    pipeline: &Pipeline,
    log: &mut dyn CheckpointLog,
    found: &mut BTreeMap<SplitId, Recalled>,
) -> Result<()> {
    let stateful =
        pipeline.transforms.iter().enumerate().filter(|(_, s)| s.transform.is_stateful());
    let steps: BTreeMap<_, _> = stateful.map(|(index, step)| (step.state_name(), index)).collect();
    while let Some((Key { split, owner, cell }, entry)) = next_state(log).await? {
        let Some(recalled) = found.get_mut(&split) else { continue };
        recalled.unusable.remove(&entry.key);
        match (steps.get(&owner), &entry.value) {
            (Some(&step), _) => recalled.fill(step, cell, entry),
            (None, Some(_)) => drop(recalled.discarded.insert(entry.key)),
            (None, None) => drop(recalled.discarded.remove(&entry.key)),
        }
        // Entries that are deleted further on count for now.
        recalled.state.usage().check(2)?;
    }
    found.iter_mut().try_for_each(|(split, recalled)| recalled.finish(split, pipeline))
}

fn orphaned(owner: &str) -> Error {
    let owner = owner.escape_debug();
    Error::fail(format!(
        "state is stored for the transform `{owner}`, which this pipeline no longer has. It may \
         hold records that were never delivered. Put the transform back, with the same `type` and \
         `id`, or delete its state with `discard_state: [{owner}]`"
    ))
}

/// The next state entry of a replayed log, or `None` at its end.
pub(crate) async fn next_state(log: &mut dyn CheckpointLog) -> Result<Option<(Key, Entry)>> {
    loop {
        let event = match timeout(GIVE_UP_AFTER, log.next()).await {
            Ok(event) => event?,
            Err(_) if log.is_advancing() => continue,
            Err(_) => {
                return Err(Error::retry(
                    "the transforms' state cannot be read: the store is unreachable",
                ));
            }
        };
        match event {
            LogEvent::Loaded => return Ok(None),
            LogEvent::Entry(entry) if is_state(&entry.key) => {
                return Ok(Some((decode_key(&entry.key)?, entry)));
            }
            _ => {}
        }
    }
}
