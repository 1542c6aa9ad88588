//! Reads the transforms' state from the log. A worker's tasks share each pass.
//!
//! A split's entries do not change while they are read. One of the task's own splits has no reader yet.
//! A parent has ended, and keeps its entries until every child has stored its copy.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use futures_util::future::join_all;
use shardgate_api::{CheckpointLog, Entry, Error, LogEvent, Result, SplitId};
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, timeout};
use tracing::{Instrument, info};

use crate::checkpoint::format::state::{Key, KeyDecoder, is_state};
use crate::checkpoint::loader::GIVE_UP_AFTER;
use crate::pipeline::Pipeline;
use crate::protocol::lineage::Released;
use crate::state::restored_state::{LIMITS_WHILE_LOADING, RestoredState};
use crate::state::split_state::Usage;

/// A pass waits this long at most for the tasks that are still starting, so that it serves them too.
const GATHER_FOR: Duration = Duration::from_secs(3);

/// What one split needs.
struct Request {
    task: u32,
    split: SplitId,
    parents: Vec<SplitId>,
    /// The task's state memory. A dormant split's state does not count against it.
    usage: Usage,
    is_dormant: bool,
}

struct Waiting {
    request: Request,
    log: Box<dyn CheckpointLog>,
    reply: oneshot::Sender<Result<RestoredState>>,
}

#[derive(Default)]
pub(crate) struct StateLoader {
    waiting: Mutex<Waitlist>,
    /// Each task that is starting has a receiver.
    starting: watch::Sender<()>,
    /// Held while passes are made.
    reading: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Waitlist {
    requests: Vec<Waiting>,
    /// Whether a spawned task is going to take `requests`.
    is_served: bool,
}

/// While this exists, its task is likely to request state soon.
pub(crate) type Starting = watch::Receiver<()>;

/// A split's state, which may still be loading.
pub(crate) struct PendingState(oneshot::Receiver<Result<RestoredState>>);

impl PendingState {
    pub(crate) async fn get(self) -> Result<RestoredState> {
        self.0
            .await
            .unwrap_or_else(|_| Err(Error::fail("a bug caused a panic, which is printed above")))
    }
}

impl StateLoader {
    pub(crate) fn starting(&self) -> Starting {
        self.starting.subscribe()
    }

    fn waitlist(&self) -> std::sync::MutexGuard<'_, Waitlist> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Requests the state of the split `at`. If its checkpoint shows that it has none, nothing is read.
pub(crate) fn request(
    loader: &Arc<StateLoader>,
    pipeline: &Arc<Pipeline>,
    task: u32,
    at: &Released,
    log: &dyn CheckpointLog,
    usage: &Usage,
) -> PendingState {
    let (reply, awaited) = oneshot::channel();
    if !at.has_state && at.inherits.is_empty() {
        let _ = reply.send(Ok(RestoredState::empty(pipeline, usage)));
        return PendingState(awaited);
    }
    let request = Request {
        task,
        split: at.id.clone(),
        parents: at.inherits.clone(),
        usage: usage.clone(),
        is_dormant: at.is_dormant,
    };
    let mut waitlist = loader.waitlist();
    waitlist.requests.push(Waiting { request, log: log.replay(), reply });
    if !std::mem::replace(&mut waitlist.is_served, true) {
        tokio::spawn(serve(Arc::clone(loader), Arc::clone(pipeline)).in_current_span());
    }
    PendingState(awaited)
}

/// Waits for the previous pass over the log, and then serves all waiting requests.
async fn serve(loader: Arc<StateLoader>, pipeline: Arc<Pipeline>) {
    let _alone = loader.reading.lock().await;
    let _ = timeout(GATHER_FOR, loader.starting.closed()).await;
    let Waitlist { requests, .. } = std::mem::take(&mut *loader.waitlist());
    // If the store cannot say which task's log reaches furthest, each task needs a pass of its own.
    let mut passes = BTreeMap::<_, Vec<_>>::new();
    for waiting in requests.into_iter().filter(|waiting| !waiting.reply.is_closed()) {
        let own_pass = waiting.log.replay_reach().is_none().then_some(waiting.request.task);
        passes.entry(own_pass).or_default().push(waiting);
    }
    join_all(passes.into_values().map(|batch| answer(&pipeline, batch))).await;
}

/// Makes passes until every request is served. One pass is enough, unless the entries exceed the memory
/// limit for loading.
async fn answer(pipeline: &Pipeline, batch: Vec<Waiting>) {
    let (mut requests, mut logs, mut replies) = (Vec::new(), Vec::new(), Vec::new());
    for Waiting { request, log, reply } in batch {
        requests.push(request);
        logs.push(log);
        replies.push(reply);
    }
    let Some(log) = furthest(logs) else { return };
    while !requests.is_empty() {
        let started = Instant::now();
        let entries = StateEntries::new(log.replay());
        let answers = tokio::select! {
            biased;
            _ = join_all(replies.iter_mut().map(oneshot::Sender::closed)) => return,
            answers = load(pipeline, entries, &requests) => answers,
        };
        let answers = match answers {
            Ok(answers) => answers,
            Err(error) => {
                return replies.into_iter().for_each(|reply| drop(reply.send(Err(error.clone()))));
            }
        };
        let asked = std::mem::take(&mut requests).into_iter().zip(std::mem::take(&mut replies));
        let count = answers.len();
        for ((request, reply), answer) in asked.zip(answers) {
            match answer {
                Ok(restored) => drop(reply.send(Ok(restored))),
                Err(NotLoaded::Failed(error)) => drop(reply.send(Err(error))),
                Err(NotLoaded::Deferred) => {
                    requests.push(request);
                    replies.push(reply);
                }
            }
        }
        info!(splits = count - requests.len(), took = ?started.elapsed(), "loaded the transforms' state");
    }
}

/// The log that holds every task's commits. Among logs that reach equally far it is the last, which belongs
/// to the newest attempt.
fn furthest(logs: Vec<Box<dyn CheckpointLog>>) -> Option<Box<dyn CheckpointLog>> {
    logs.into_iter().max_by_key(|log| log.replay_reach())
}

#[derive(Clone)]
enum NotLoaded {
    /// It did not fit beside the other splits of its task, and is loaded in the next pass.
    Deferred,
    Failed(Error),
}

/// The state of one split so far.
struct Loading {
    restored: Result<RestoredState, NotLoaded>,
    /// False for the splits that a task's first request needs, so that every pass makes progress.
    may_defer: bool,
}

/// A split is loaded once as a parent, and once for each request of its own.
#[derive(Default)]
struct Copies {
    as_parent: Option<Loading>,
    own: Vec<Loading>,
}

impl Copies {
    /// Applies `change` to each copy. A copy that fails or does not fit is dropped.
    fn update(&mut self, change: impl Fn(&mut RestoredState) -> Result<()>) {
        for copy in self.as_parent.iter_mut().chain(&mut self.own) {
            let Ok(restored) = &mut copy.restored else { continue };
            if let Err(error) = change(restored) {
                copy.restored = Err(NotLoaded::Failed(error));
            } else if copy.may_defer && restored.state.usage().check(LIMITS_WHILE_LOADING).is_err()
            {
                copy.restored = Err(NotLoaded::Deferred);
            }
        }
    }
}

/// Returns a result for each request. An error in one split's state does not affect the other splits.
async fn load(
    pipeline: &Pipeline,
    mut log: StateEntries,
    requests: &[Request],
) -> Result<Vec<Result<RestoredState, NotLoaded>>> {
    let mut found = BTreeMap::<_, Copies>::new();
    let mut usages = BTreeMap::new();
    for Request { task, split, parents, usage, .. } in requests {
        let may_defer = usages.contains_key(task);
        // Entries that are still loading must not push the task's running splits over the limit.
        let usage = usages.entry(task).or_insert_with(|| usage.with_same_limit());
        let empty = || Loading { restored: Ok(RestoredState::new(pipeline, usage)), may_defer };
        found.entry(split).or_default().own.push(empty());
        for parent in parents {
            found.entry(parent).or_default().as_parent.get_or_insert_with(empty).may_defer &=
                may_defer;
        }
    }

    let stateful =
        pipeline.transforms.iter().enumerate().filter(|(_, step)| step.transform.is_stateful());
    let steps: BTreeMap<_, _> = stateful.map(|(index, step)| (step.state_name(), index)).collect();
    while let Some((key, entry)) = log.next().await? {
        if let Some(copies) = found.get_mut(&key.split) {
            copies.update(|restored| restored.add(steps.get(&*key.owner).copied(), &key, &entry));
        }
    }
    for (split, copies) in &mut found {
        copies.update(|restored| restored.finish(split, pipeline));
    }

    let answer = |request: &Request| {
        let own = found.get_mut(&request.split).and_then(|copies| copies.own.pop());
        let mut own = own.expect("each request has a copy").restored?;
        for parent in request.parents.iter().filter_map(|id| found[id].as_parent.as_ref()) {
            own.state.inherit(&parent.restored.as_ref().map_err(NotLoaded::clone)?.state);
        }
        if !request.is_dormant {
            own.state.count_against(request.usage.clone());
            request.usage.check(1).map_err(NotLoaded::Failed)?;
        }
        Ok(own)
    };
    Ok(requests.iter().map(answer).collect())
}

/// The state entries of a replayed log.
pub(crate) struct StateEntries {
    log: Box<dyn CheckpointLog>,
    keys: KeyDecoder,
}

impl StateEntries {
    pub(crate) fn new(log: Box<dyn CheckpointLog>) -> Self {
        Self { log, keys: KeyDecoder::default() }
    }

    /// `None` at the log's end.
    pub(crate) async fn next(&mut self) -> Result<Option<(Key, Entry)>> {
        loop {
            let event = match timeout(GIVE_UP_AFTER, self.log.next()).await {
                Ok(event) => event?,
                Err(_) if self.log.is_advancing() => continue,
                Err(_) => {
                    return Err(Error::retry(
                        "the transforms' state cannot be read: the store is unreachable",
                    ));
                }
            };
            match event {
                LogEvent::Loaded => return Ok(None),
                LogEvent::Entry(entry) if is_state(&entry.key) => {
                    return Ok(Some((self.keys.decode(&entry.key)?, entry)));
                }
                _ => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use shardgate_api::async_trait;

    use super::*;

    /// Each read fails with the log's name.
    #[derive(Clone, Copy)]
    struct Log {
        name: &'static str,
        reach: i64,
    }

    #[async_trait]
    impl CheckpointLog for Log {
        async fn next(&mut self) -> Result<LogEvent> {
            Err(Error::fail(self.name))
        }

        fn replay(&self) -> Box<dyn CheckpointLog> {
            Box::new(*self)
        }

        fn replay_reach(&self) -> Option<i64> {
            Some(self.reach)
        }
    }

    #[tokio::test]
    async fn a_shared_pass_reads_the_newest_log_that_reaches_furthest() {
        let logs = [("early", 3), ("replaced", 9), ("newest", 9), ("slow", 5)];
        let logs = logs.map(|(name, reach)| Log { name, reach }.replay());
        let error = furthest(logs.into()).unwrap().next().await.err().unwrap();
        assert_eq!(error.to_string(), "newest");
    }
}
