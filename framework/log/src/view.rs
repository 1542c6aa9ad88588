//! An in-memory view of the newest entry of each key, which one pass over the log keeps current.
//!
//! A worker's tasks that start together share a view, so the log is read once instead of once per
//! task. Each task reads the view through its own cursor.
//!
//! G1: a cursor reports that it is loaded only after the pass has gone past the task's own claim,
//! and the cursor has then yielded every entry of the view. So the task has seen everything that
//! was committed before its claim, no matter when the view was started.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use shardgate_api::{
    CheckpointLog, Entry, EntryFilter, Error, Holder, LogEvent, Result, Timestamp, async_trait,
};
use tokio::sync::Notify;
use tokio::time::{Instant, interval_at};
use tracing::Instrument;

use crate::pass::{Activity, Pass, SnapshotChoice};
use crate::replay::Replay;
use crate::{Partition, Run, Settings, Snapshotter, lock};

/// A view accepts new cursors for this long after its first load, and never once it is older than
/// `MAX_AGE`. A reader that has fallen far behind can miss deletions, because Kafka drops
/// tombstones after `delete.retention.ms`. So a later recovery reads the log again.
const OPEN_AFTER_LOAD: Duration = Duration::from_secs(60);
const MAX_AGE: Duration = Duration::from_secs(3600);

/// How often a view checks whether it still has a cursor. This is longer than the gap between two
/// claims.
const IDLE_CHECK: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Contents {
    /// The newest entry of each key, by offset. Deletions are kept for cursors that have not seen
    /// them.
    entries: BTreeMap<i64, Entry>,
    offsets: HashMap<Vec<u8>, i64>,
    /// The offset after the last record that was read.
    end: i64,
    /// The anchor offset of the snapshot that the view started from, or 0.
    snapshot_anchor: i64,
    /// Whether entries that all cursors had read were dropped. No new cursor may join after that.
    is_trimmed: bool,
    /// Why the view is no longer kept current.
    failure: Option<Error>,
    /// The offset that each cursor reads next.
    cursors: Vec<Weak<AtomicI64>>,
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
        self.snapshot_anchor = self.snapshot_anchor.max(run.snapshot_anchor);
    }

    fn drop_before(&mut self, offset: i64) {
        self.entries = self.entries.split_off(&offset);
        self.offsets.retain(|_, newest| *newest >= offset);
        self.offsets.shrink_to_fit();
        self.is_trimmed = true;
    }
}

/// Cursors share a view only if their scopes are the same.
#[derive(Clone)]
struct Scope {
    /// A recreated topic has a new id. If the id is unknown, the view is not shared.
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
    contents: Mutex<Contents>,
    changed: Notify,
    activity: Arc<Activity>,
    /// `started` and `first_loaded` use the wall clock, which keeps running while the machine is
    /// suspended.
    started: Timestamp,
    first_loaded: OnceLock<Timestamp>,
    snapshots: Arc<Snapshotter>,
    /// Whether a task has loaded from this view. Commands that only read the log write no snapshot.
    serves_task: AtomicBool,
}

impl View {
    fn now(&self) -> Timestamp {
        (self.snapshots.log.settings.clock)()
    }

    fn is_open(&self, contents: &Contents) -> bool {
        let is_within =
            |since: &Timestamp, limit| self.now().duration_since(*since).unsigned_abs() < limit;
        is_within(&self.started, MAX_AGE)
            && self.first_loaded.get().is_none_or(|at| is_within(at, OPEN_AFTER_LOAD))
            && !self.activity.is_stalled()
            && !contents.is_trimmed
            && contents.failure.is_none()
    }

    fn add_cursor(self: &Arc<Self>, contents: &mut Contents) -> CursorHandle {
        let next_offset = Arc::new(AtomicI64::new(i64::MIN));
        contents.cursors.push(Arc::downgrade(&next_offset));
        CursorHandle { view: Arc::clone(self), next_offset }
    }

    /// Ends the view if it has no cursor. If the view accepts no new cursors, drops the entries
    /// that all cursors have read.
    fn clean_up(&self) {
        let contents = &mut *lock(&self.contents);
        contents.cursors.retain(|cursor| cursor.strong_count() > 0);
        let offsets = contents.cursors.iter().filter_map(Weak::upgrade);
        match offsets.map(|offset| offset.load(Ordering::Relaxed)).min() {
            None => contents.failure = Some(Error::retry("the checkpoint reader has ended")),
            Some(lowest) if !self.is_open(contents) => contents.drop_before(lowest),
            Some(_) => {}
        }
    }

    /// Runs until the pass fails or the view has no cursor.
    async fn keep_current(self: Arc<Self>, mut pass: Pass) {
        let mut checks = interval_at(Instant::now() + IDLE_CHECK, IDLE_CHECK);
        while lock(&self.contents).failure.is_none() {
            tokio::select! {
                biased;
                _ = checks.tick() => self.clean_up(),
                run = pass.next() => match run {
                    Ok(run) => {
                        self.snapshots.observe(&run);
                        lock(&self.contents).apply(run);
                    }
                    Err(error) => lock(&self.contents).failure = Some(error),
                },
            }
            self.changed.notify_waiters();
            self.start_snapshot_if_due();
        }
    }

    fn start_snapshot_if_due(&self) {
        if self.serves_task.load(Ordering::Relaxed) {
            self.snapshots.start_if_due(self.scope.filter);
        }
    }
}

/// Opens the `CheckpointLog`s of one pipeline, and writes the log's snapshots.
#[derive(Clone)]
pub struct Views {
    /// Each view gets a fork of this snapshotter, so a snapshot in progress survives task restarts.
    snapshots: Arc<Snapshotter>,
    newest: Arc<Mutex<Weak<View>>>,
}

impl Views {
    /// Creates the value without connecting.
    pub fn new(partition: Arc<dyn Partition>, settings: Settings) -> Self {
        Self { snapshots: Arc::new(Snapshotter::new(partition, settings)), newest: Arc::default() }
    }

    /// Opens the log for a holder whose claim was committed at the offset `claim`. Also returns the
    /// repeater that the holder must apply to each commit.
    pub async fn open(
        &self,
        holder: Holder,
        claim: i64,
    ) -> (Box<dyn CheckpointLog>, PointerRepeater) {
        let repeater = PointerRepeater::default();
        let cursor = Cursor {
            views: self.clone(),
            scope: Scope { topic_id: self.snapshots.log.partition.id().await, filter: None },
            is_task: matches!(holder, Holder::Task(_)),
            repeater: repeater.clone(),
            joined: None,
            target: claim,
            is_loaded: false,
        };
        (Box::new(cursor), repeater)
    }

    /// Makes later loads start a new view.
    pub fn forget(&self) {
        *lock(&self.newest) = Weak::new();
    }

    fn join(&self, scope: &Scope, length: i64) -> CursorHandle {
        let mut newest = lock(&self.newest);
        if let Some(view) = newest.upgrade().filter(|view| view.scope.is_same_as(scope)) {
            let contents = &mut *lock(&view.contents);
            if view.is_open(contents) {
                return view.add_cursor(contents);
            }
        }
        let log = &self.snapshots.log;
        let pass = Pass::start(Arc::clone(log), length, SnapshotChoice::Search, scope.filter);
        let view = Arc::new(View {
            scope: scope.clone(),
            contents: Mutex::default(),
            changed: Notify::new(),
            activity: Arc::clone(&pass.activity),
            started: (log.settings.clock)(),
            first_loaded: OnceLock::new(),
            snapshots: Arc::new(self.snapshots.fork()),
            serves_task: AtomicBool::new(false),
        });
        if scope.topic_id.is_some() {
            *newest = Arc::downgrade(&view);
        }
        let joined = view.add_cursor(&mut lock(&view.contents));
        tokio::spawn(view.keep_current(pass).in_current_span());
        joined
    }
}

/// Keeps the pointer to the newest snapshot near the log's end, where a load looks for it.
#[derive(Clone, Default)]
pub struct PointerRepeater(Arc<OnceLock<Arc<Snapshotter>>>);

impl PointerRepeater {
    /// Adds the pointer to a commit's entries, if it is due to be repeated.
    pub fn add_to(&self, entries: &mut Vec<Entry>) {
        let pointer = self.0.get().and_then(|snapshots| snapshots.pointer_to_repeat(entries.len()));
        entries.extend(pointer.map(|(key, value)| Entry::new(key.into_bytes(), value)));
    }
}

#[derive(Clone)]
struct CursorHandle {
    view: Arc<View>,
    next_offset: Arc<AtomicI64>,
}

struct Cursor {
    views: Views,
    scope: Scope,
    is_task: bool,
    repeater: PointerRepeater,
    /// Set by the first read.
    joined: Option<CursorHandle>,
    /// The offset of the claim, and later of the newest entry yielded.
    target: i64,
    is_loaded: bool,
}

impl Cursor {
    fn try_next(
        &mut self,
        CursorHandle { view, next_offset }: &CursorHandle,
    ) -> Result<Option<LogEvent>> {
        let contents = lock(&view.contents);
        if let Some(error) = &contents.failure {
            return Err(error.clone());
        }
        // The topic's visible end may be another task's open transaction, with later commits after
        // it. If compaction has removed the claim, a newer claim lies further on.
        let has_passed_claim = self.is_loaded || contents.end > self.target;
        // While the pass is advancing, most entries are about to be replaced, so yield none yet.
        if !has_passed_claim && view.activity.is_advancing() {
            return Ok(None);
        }
        if let Some((&offset, entry)) =
            contents.entries.range(next_offset.load(Ordering::Relaxed)..).next()
        {
            next_offset.store(offset + 1, Ordering::Relaxed);
            self.target = crate::target_after(self.target, offset, entry);
            return Ok(Some(LogEvent::Entry(entry.clone())));
        }
        if !has_passed_claim || self.is_loaded {
            return Ok(None);
        }
        self.is_loaded = true;
        // A replay that cannot use the snapshot must still read past the entries that the snapshot
        // held.
        self.target = self.target.max(contents.snapshot_anchor);
        view.first_loaded.get_or_init(|| view.now());
        self.repeater.0.get_or_init(|| Arc::clone(&view.snapshots));
        view.serves_task.fetch_or(self.is_task, Ordering::Relaxed);
        view.start_snapshot_if_due();
        Ok(Some(LogEvent::Loaded))
    }
}

#[async_trait]
impl CheckpointLog for Cursor {
    async fn next(&mut self) -> Result<LogEvent> {
        let join = || self.views.join(&self.scope, self.target);
        let joined = self.joined.get_or_insert_with(join).clone();
        loop {
            let changed = joined.view.changed.notified();
            if let Some(event) = self.try_next(&joined)? {
                return Ok(event);
            }
            changed.await;
        }
    }

    fn set_filter(&mut self, filter: EntryFilter) {
        self.scope.filter = Some(filter);
    }

    fn is_advancing(&self) -> bool {
        self.joined.as_ref().is_some_and(|CursorHandle { view, next_offset }| {
            let unread = next_offset.load(Ordering::Relaxed)..;
            view.activity.is_advancing()
                || lock(&view.contents).entries.range(unread).next().is_some()
        })
    }

    fn replay(&self) -> Box<dyn CheckpointLog> {
        let snapshot = self.joined.as_ref().and_then(|joined| joined.view.snapshots.newest());
        Box::new(Replay::new(Arc::clone(&self.views.snapshots.log), snapshot, self.target))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Appender, Reader, Selection, Start};

    /// A topic with one entry, whose key is the topic's id. Its readers do not notice when it is
    /// recreated.
    struct Topic(Mutex<&'static str>);

    struct OneRun(Option<Run>);

    #[async_trait]
    impl Partition for Topic {
        fn name(&self) -> &str {
            "topic"
        }

        fn reader(&self, _: i64) -> Box<dyn Reader> {
            Box::new(OneRun(Some(run(&[(0, *lock(&self.0))]))))
        }

        async fn appender(&self) -> Result<Box<dyn Appender>> {
            Err(Error::retry("it is read-only"))
        }

        async fn id(&self) -> Option<String> {
            Some(lock(&self.0).to_string())
        }

        async fn tombstone_retention(&self) -> Result<Option<Duration>> {
            Ok(None)
        }
    }

    #[async_trait]
    impl Reader for OneRun {
        fn seek(&mut self, _: Start, _: Selection) {}

        async fn next(&mut self) -> Result<Run> {
            match self.0.take() {
                Some(run) => Ok(run),
                None => std::future::pending().await,
            }
        }
    }

    #[tokio::test]
    async fn a_topic_that_was_created_again_gets_a_new_view() {
        let topic = Arc::new(Topic(Mutex::new("old")));
        let views = Views::new(Arc::clone(&topic) as _, Settings::default());
        let mut open_logs = Vec::new();
        for id in ["old", "new"] {
            *lock(&topic.0) = id;
            let (mut log, _) = views.open(Holder::Observer, 0).await;
            let Ok(LogEvent::Entry(entry)) = log.next().await else { panic!("no entry") };
            assert_eq!(entry.key, id.as_bytes());
            open_logs.push(log);
        }
    }

    fn run(keys: &[(i64, &str)]) -> Run {
        let entry = |&(offset, key): &(i64, &str)| (offset, Entry::new(key.into(), None));
        let end = keys[keys.len() - 1].0 + 1;
        Run { entries: keys.iter().map(entry).collect(), end, ..Run::default() }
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
