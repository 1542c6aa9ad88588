//! The newest entry of each key of a checkpoint topic, kept current by one reader.
//!
//! The tasks of a worker that start together share a view, so the topic is read once and not once
//! for each task. Each task walks through the view with a cursor of its own.
//!
//! G1: a cursor is loaded only when the reader has passed the task's own claim, and the cursor has
//! then yielded every entry of the view. So it has seen all that was committed before the claim,
//! whenever the view was started.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};
use std::time::{Duration, SystemTime};

use shardgate_api::{CheckpointLog, Entry, EntryFilter, Error, LogEvent, Result, async_trait};
use tokio::sync::watch;
use tokio::time::{Instant, interval_at, timeout};
use tracing::Instrument;

use super::Topic;
use super::reader::{Activity, Reader, Run};
use super::replay::Replay;

/// A view takes new cursors until this long after its first load, and never once it is older than
/// `MAX_AGE`. A reader that has fallen far behind can miss deletions, because Kafka drops tombstones
/// after `delete.retention.ms`. So a later recovery reads the topic anew.
const OPEN_AFTER_LOAD: Duration = Duration::from_secs(60);
const MAX_AGE: Duration = Duration::from_secs(3600);

/// How often a view looks whether it still has a cursor. It outlasts the gap between two claims.
const IDLE_CHECK: Duration = Duration::from_secs(10);

/// Sharing a view is not worth a longer wait for the topic's id.
const ID_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Contents {
    /// The newest entry of each key, by offset. Deletions stay, for cursors that have yet to see them.
    entries: BTreeMap<i64, Entry>,
    offsets: HashMap<Vec<u8>, i64>,
    /// The offset after the last record that was read.
    end: i64,
    /// Whether entries that all cursors have passed were dropped, so that no new cursor may join.
    is_trimmed: bool,
    /// Why the view is no longer kept current.
    failure: Option<Error>,
}

impl Contents {
    fn apply(&mut self, run: Run) {
        for (offset, entry) in run.entries {
            match self.offsets.get_mut(&entry.key) {
                Some(newest) => {
                    self.entries.remove(&std::mem::replace(newest, offset));
                }
                None => {
                    self.offsets.insert(entry.key.clone(), offset);
                }
            }
            self.entries.insert(offset, entry);
        }
        self.end = run.end;
    }

    fn drop_before(&mut self, offset: i64) {
        self.entries = self.entries.split_off(&offset);
        self.offsets.retain(|_, newest| *newest >= offset);
        self.offsets.shrink_to_fit();
        self.is_trimmed = true;
    }
}

/// What a cursor needs of a view.
#[derive(Clone)]
struct Scope {
    /// A topic that was deleted and created again has another id. Without an id, no view is shared.
    topic_id: Option<String>,
    filter: Option<EntryFilter>,
}

impl Scope {
    fn is_same_as(&self, other: &Self) -> bool {
        let address = |scope: &Self| scope.filter.map(|filter| filter as usize);
        self.topic_id == other.topic_id && address(self) == address(other)
    }
}

struct View {
    scope: Scope,
    contents: watch::Sender<Contents>,
    activity: Arc<Activity>,
    /// These are wall-clock times, which also count the time for which the machine was suspended.
    started: SystemTime,
    first_loaded: OnceLock<SystemTime>,
    /// The offset that each cursor reads next.
    cursors: Mutex<Vec<Weak<AtomicI64>>>,
}

impl View {
    fn is_open(&self, contents: &Contents) -> bool {
        let is_within = |since: &SystemTime, limit| since.elapsed().is_ok_and(|age| age < limit);
        is_within(&self.started, MAX_AGE)
            && self.first_loaded.get().is_none_or(|at| is_within(at, OPEN_AFTER_LOAD))
            && !self.activity.is_silent()
            && !contents.is_trimmed
            && contents.failure.is_none()
    }

    /// A new cursor is added before it looks whether the view is open, so that no `tidy` misses it.
    fn add_cursor(self: Arc<Self>) -> Joined {
        let next_offset = Arc::default();
        let mut cursors = self.cursors.lock().unwrap_or_else(PoisonError::into_inner);
        cursors.push(Arc::downgrade(&next_offset));
        drop(cursors);
        Joined { contents: self.contents.subscribe(), view: self, next_offset }
    }

    /// Ends a view that has no cursor. A view that takes no new ones drops what all have passed.
    fn tidy(&self, contents: &mut Contents) {
        let mut cursors = self.cursors.lock().unwrap_or_else(PoisonError::into_inner);
        cursors.retain(|cursor| cursor.strong_count() > 0);
        let offsets = cursors.iter().filter_map(Weak::upgrade);
        match offsets.map(|offset| offset.load(Ordering::Relaxed)).min() {
            None => contents.failure = Some(Error::retry("the checkpoint reader has ended")),
            Some(lowest) if !self.is_open(contents) => contents.drop_before(lowest),
            Some(_) => {}
        }
    }

    /// Runs until the reader fails or the view has no cursor.
    async fn keep_current(self: Arc<Self>, mut reader: Reader) {
        let mut checks = interval_at(Instant::now() + IDLE_CHECK, IDLE_CHECK);
        while self.contents.borrow().failure.is_none() {
            tokio::select! {
                run = reader.next() => self.contents.send_modify(|contents| match run {
                    Ok(run) => contents.apply(run),
                    Err(error) => contents.failure = Some(error),
                }),
                _ = checks.tick() => self.contents.send_modify(|contents| self.tidy(contents)),
            }
        }
    }
}

/// Hands out the logs of one pipeline's checkpoint topic.
#[derive(Clone)]
pub(crate) struct Views {
    topic: Topic,
    newest: Arc<Mutex<Weak<View>>>,
}

impl Views {
    pub(crate) fn new(topic: Topic) -> Self {
        Self { topic, newest: Arc::default() }
    }

    /// The log of a holder whose claim is committed at the offset `claim`.
    pub(crate) async fn log(&self, claim: i64) -> Box<dyn CheckpointLog> {
        let Topic { connection, name, .. } = &self.topic;
        let presence = timeout(ID_TIMEOUT, connection.presence(name, "Read")).await;
        let topic_id = presence.ok().and_then(|presence| presence.ok()?.id);
        Box::new(Cursor {
            views: self.clone(),
            scope: Scope { topic_id, filter: None },
            joined: None,
            target: claim,
            is_loaded: false,
        })
    }

    fn join(&self, scope: &Scope, length: i64) -> Joined {
        let mut newest = self.newest.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(view) = newest.upgrade().filter(|view| view.scope.is_same_as(scope)) {
            let joined = view.add_cursor();
            if joined.view.is_open(&joined.contents.borrow()) {
                return joined;
            }
        }
        let reader = Reader::start(self.topic.clone(), length, scope.filter);
        let view = Arc::new(View {
            scope: scope.clone(),
            contents: watch::Sender::default(),
            activity: Arc::clone(&reader.activity),
            started: SystemTime::now(),
            first_loaded: OnceLock::new(),
            cursors: Mutex::default(),
        });
        if scope.topic_id.is_some() {
            *newest = Arc::downgrade(&view);
        }
        let joined = Arc::clone(&view).add_cursor();
        tokio::spawn(view.keep_current(reader).in_current_span());
        joined
    }
}

struct Joined {
    view: Arc<View>,
    contents: watch::Receiver<Contents>,
    next_offset: Arc<AtomicI64>,
}

struct Cursor {
    views: Views,
    scope: Scope,
    /// Set by the first read.
    joined: Option<Joined>,
    /// The offset of the claim, and later of the newest entry yielded.
    target: i64,
    is_loaded: bool,
}

#[async_trait]
impl CheckpointLog for Cursor {
    async fn next(&mut self) -> Result<LogEvent> {
        let join = || self.views.join(&self.scope, self.target);
        let Joined { view, contents, next_offset } = self.joined.get_or_insert_with(join);
        loop {
            {
                let now = contents.borrow_and_update();
                if let Some(error) = &now.failure {
                    return Err(error.clone());
                }
                // The topic's apparent end may be another task's open transaction, with commits
                // behind it. If compaction has removed the claim, a newer one lies further on.
                let has_passed_claim = self.is_loaded || now.end > self.target;
                // While the reader moves, most entries are about to be replaced, so none is yielded.
                let may_yield = has_passed_claim || !view.activity.is_advancing();
                match now
                    .entries
                    .range(next_offset.load(Ordering::Relaxed)..)
                    .next()
                    .filter(|_| may_yield)
                {
                    Some((&offset, entry)) => {
                        next_offset.store(offset + 1, Ordering::Relaxed);
                        self.target = super::target_after(self.target, offset, entry);
                        return Ok(LogEvent::Entry(entry.clone()));
                    }
                    None if has_passed_claim && !self.is_loaded => {
                        self.is_loaded = true;
                        view.first_loaded.get_or_init(SystemTime::now);
                        return Ok(LogEvent::Loaded);
                    }
                    None => {}
                }
            }
            // `view` holds the sender, so this cannot fail.
            let _ = contents.changed().await;
        }
    }

    fn set_filter(&mut self, filter: EntryFilter) {
        self.scope.filter = Some(filter);
    }

    fn is_advancing(&self) -> bool {
        self.joined.as_ref().is_some_and(|Joined { view, contents, next_offset }| {
            let unread = next_offset.load(Ordering::Relaxed)..;
            view.activity.is_advancing() || contents.borrow().entries.range(unread).next().is_some()
        })
    }

    fn replay(&self) -> Box<dyn CheckpointLog> {
        Box::new(Replay::new(self.views.topic.clone(), self.target))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(keys: &[(i64, &str)]) -> Run {
        let entry = |&(offset, key): &(i64, &str)| (offset, Entry::new(key.into(), None));
        Run { entries: keys.iter().map(entry).collect(), end: keys[keys.len() - 1].0 + 1 }
    }

    #[test]
    fn only_the_newest_entry_of_each_key_is_kept_also_after_a_trim() {
        let mut contents = Contents::default();
        let offsets = |contents: &Contents| Vec::from_iter(contents.entries.keys().copied());
        contents.apply(run(&[(0, "a"), (1, "b"), (2, "c"), (3, "a")]));
        assert_eq!(offsets(&contents), [1, 2, 3]);
        contents.drop_before(2);
        assert_eq!((offsets(&contents), contents.offsets.len()), (vec![2, 3], 2));
        contents.apply(run(&[(5, "b"), (6, "c")]));
        assert_eq!((offsets(&contents), contents.end), (vec![3, 5, 6], 7));
    }
}
