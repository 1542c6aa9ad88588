//! Reads the transforms' state from the log. A worker's tasks share each pass.
//!
//! A split's entries stand still while they are read. An own split has no lane yet. A parent has
//! ended, and keeps its entries until every child has stored that it holds them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use futures_util::future::join_all;
use shardgate_api::{CheckpointLog, Entry, Error, LogEvent, Result, SplitId};
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, timeout};
use tracing::{Instrument, info};

use crate::lineage::Released;
use crate::pipeline::Pipeline;
use crate::recall::{LIMITS_WHILE_LOADING, Recalled};
use crate::runner::Shared;
use crate::snapshot::GIVE_UP_AFTER;
use crate::state::Usage;
use crate::stored::state::{Key, KeyDecoder, is_state};

/// A pass waits this long at most for the tasks that are still starting, so that it serves them too.
const GATHER_FOR: Duration = Duration::from_secs(3);

/// What one split needs.
struct Request {
    task: u32,
    split: SplitId,
    parents: Vec<SplitId>,
    /// The task's, which a dormant split's state does not count against.
    usage: Usage,
    is_dormant: bool,
}

struct Waiting {
    request: Request,
    log: Box<dyn CheckpointLog>,
    reply: oneshot::Sender<Result<Recalled>>,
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

/// Says that a task is likely to ask for state soon, until it is dropped.
pub(crate) type Starting = watch::Receiver<()>;

/// A split's state, perhaps still on its way.
pub(crate) struct Awaited(oneshot::Receiver<Result<Recalled>>);

impl Awaited {
    pub(crate) async fn get(self) -> Result<Recalled> {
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

/// Asks for the state of `at`, unless `log` has said that there is none.
pub(crate) fn request(
    shared: &Arc<Shared>,
    task: u32,
    at: &Released,
    log: &dyn CheckpointLog,
    usage: &Usage,
) -> Awaited {
    let (reply, awaited) = oneshot::channel();
    if !at.has_state && at.inherits.is_empty() {
        let _ = reply.send(Ok(Recalled::new(&shared.pipeline, usage)));
        return Awaited(awaited);
    }
    let request = Request {
        task,
        split: at.id.clone(),
        parents: at.inherits.clone(),
        usage: usage.clone(),
        is_dormant: at.is_dormant,
    };
    let mut waitlist = shared.states.waitlist();
    waitlist.requests.push(Waiting { request, log: log.replay(), reply });
    if !std::mem::replace(&mut waitlist.is_served, true) {
        tokio::spawn(serve(Arc::clone(shared)).in_current_span());
    }
    Awaited(awaited)
}

/// Answers all requests that are waiting by the time that the pass before has ended.
async fn serve(shared: Arc<Shared>) {
    let loader = &shared.states;
    let _alone = loader.reading.lock().await;
    let _ = timeout(GATHER_FOR, loader.starting.closed()).await;
    let Waitlist { requests, .. } = std::mem::take(&mut *loader.waitlist());
    // Where a store's replays cannot stand in for each other, each task needs its own.
    let mut passes = BTreeMap::<_, Vec<_>>::new();
    for waiting in requests.into_iter().filter(|waiting| !waiting.reply.is_closed()) {
        let own_pass = waiting.log.replay_reach().is_none().then_some(waiting.request.task);
        passes.entry(own_pass).or_default().push(waiting);
    }
    join_all(passes.into_values().map(|batch| answer(&shared.pipeline, batch))).await;
}

/// Makes passes until every request has its answer. One is enough unless much state is only passing through.
async fn answer(pipeline: &Pipeline, batch: Vec<Waiting>) {
    let (mut requests, mut logs, mut replies) = (Vec::new(), Vec::new(), Vec::new());
    for Waiting { request, log, reply } in batch {
        requests.push(request);
        logs.push(log);
        replies.push(reply);
    }
    // Of equals, this is the last, which is a task's newest.
    let Some(log) = logs.into_iter().max_by_key(|log| log.replay_reach()) else { return };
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
                Ok(recalled) => drop(reply.send(Ok(recalled))),
                Err(NotLoaded::Failed(error)) => drop(reply.send(Err(error))),
                Err(NotLoaded::PutOff) => {
                    requests.push(request);
                    replies.push(reply);
                }
            }
        }
        info!(splits = count - requests.len(), took = ?started.elapsed(), "loaded the transforms' state");
    }
}

#[derive(Clone)]
enum NotLoaded {
    /// It did not fit beside the other splits of its task, and is loaded in the next pass.
    PutOff,
    Failed(Error),
}

/// The state of one split so far.
struct Loading {
    recalled: Result<Recalled, NotLoaded>,
    /// False for what each task's first request needs, so that every pass answers that request.
    may_put_off: bool,
}

/// A split is loaded once as a parent, and once for each request of its own.
#[derive(Default)]
struct Copies {
    as_parent: Option<Loading>,
    own: Vec<Loading>,
}

impl Copies {
    /// Applies `change` to each copy. A copy that fails or does not fit is dropped.
    fn update(&mut self, change: impl Fn(&mut Recalled) -> Result<()>) {
        for copy in self.as_parent.iter_mut().chain(&mut self.own) {
            let Ok(recalled) = &mut copy.recalled else { continue };
            if let Err(error) = change(recalled) {
                copy.recalled = Err(NotLoaded::Failed(error));
            } else if copy.may_put_off
                && recalled.state.usage().check(LIMITS_WHILE_LOADING).is_err()
            {
                copy.recalled = Err(NotLoaded::PutOff);
            }
        }
    }
}

/// Returns an answer for each request. What is wrong with one split's state fails no other split.
async fn load(
    pipeline: &Pipeline,
    mut log: StateEntries,
    requests: &[Request],
) -> Result<Vec<Result<Recalled, NotLoaded>>> {
    let mut found = BTreeMap::<_, Copies>::new();
    let mut usages = BTreeMap::new();
    for Request { task, split, parents, usage, .. } in requests {
        let may_put_off = usages.contains_key(task);
        // What is only passing through must not push the task's running splits over the limit.
        let usage = usages.entry(task).or_insert_with(|| usage.aside());
        let empty = || Loading { recalled: Ok(Recalled::new(pipeline, usage)), may_put_off };
        found.entry(split).or_default().own.push(empty());
        for parent in parents {
            found.entry(parent).or_default().as_parent.get_or_insert_with(empty).may_put_off &=
                may_put_off;
        }
    }

    let stateful =
        pipeline.transforms.iter().enumerate().filter(|(_, step)| step.transform.is_stateful());
    let steps: BTreeMap<_, _> = stateful.map(|(index, step)| (step.state_name(), index)).collect();
    while let Some((Key { split, owner, cell }, entry)) = log.next().await? {
        if let Some(copies) = found.get_mut(&split) {
            copies.update(|recalled| recalled.add(steps.get(&*owner).copied(), cell, &entry));
        }
    }
    for (split, copies) in &mut found {
        copies.update(|recalled| recalled.finish(split, pipeline));
    }

    let answer = |request: &Request| {
        let own = found.get_mut(&request.split).and_then(|copies| copies.own.pop());
        let mut own = own.expect("each request has a copy").recalled?;
        for parent in request.parents.iter().filter_map(|id| found[id].as_parent.as_ref()) {
            own.state.inherit(&parent.recalled.as_ref().map_err(NotLoaded::clone)?.state);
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
