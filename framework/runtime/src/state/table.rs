//! The transforms' state in one split, in memory.
//!
//! Every change is recorded in a journal. The journal is used to undo the changes of a rejected record,
//! and to find the entries that the next bundle must store.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use metrics::Gauge;
use shardgate_api::{Clock, Entry, Error, Result, SplitId, Timer};

use crate::checkpoint::format::state::{self as stored, Slot};
use crate::state::cell_allocator::FreeCells;
use crate::transform::step::Step;

/// The memory of an entry apart from its key and value: its nodes in two trees, and its allocations.
const ENTRY_BYTES: usize = 200;

/// A change to the checkpoint store.
#[derive(Debug)]
pub(crate) struct Change {
    pub entry: Entry,
    /// Whether the key had no value before.
    pub is_new: bool,
}

impl Change {
    pub(crate) fn memory(&self) -> usize {
        let Entry { key, value, .. } = &self.entry;
        2 * size_of::<Self>() + key.capacity() + value.as_ref().map_or(0, Vec::capacity)
    }
}

/// The memory of all state of one task. Clones share it.
#[derive(Clone)]
pub(crate) struct Usage {
    bytes: Arc<AtomicUsize>,
    limit: usize,
    gauge: Gauge,
}

impl Usage {
    pub(crate) fn new(limit: usize, gauge: Gauge) -> Self {
        Self { bytes: Arc::default(), limit, gauge }
    }

    /// A separate counter with the same limit, for state that belongs to no running split.
    pub(crate) fn with_same_limit(&self) -> Self {
        Self::new(self.limit, Gauge::noop())
    }

    /// Fails if the state takes more than `times` its limit.
    pub(crate) fn check(&self, times: usize) -> Result<()> {
        self.check_bytes(self.bytes.load(Relaxed), times)
    }

    /// Like [`check`](Self::check), for a part of the state that takes `bytes`.
    pub(crate) fn check_bytes(&self, bytes: usize, times: usize) -> Result<()> {
        if bytes <= self.limit.saturating_mul(times) {
            return Ok(());
        }
        Err(Error::fail(format!(
            "the state of this task's transforms is larger than `state_limit` ({} bytes). Nothing \
             was dropped. Raise `state_limit` or `tasks`. A shorter `ttl` helps only once the task runs again",
            self.limit
        )))
    }

    fn replace(&self, before: usize, after: usize) {
        self.bytes.fetch_add(after.wrapping_sub(before), Relaxed);
        self.gauge.increment(after as f64 - before as f64);
    }
}

/// An entry with a timer. Ordered by step, then clock, then time.
pub(crate) type TimerEntry = (usize, Timer, Arc<str>);

pub(crate) struct State {
    /// One for each step.
    tables: Vec<BTreeMap<Arc<str>, Slot>>,
    timers: Vec<BTreeSet<(Timer, Arc<str>)>>,
    free: Vec<FreeCells>,
    /// What each change replaced, oldest first.
    journal: Vec<(usize, Arc<str>, Option<Slot>)>,
    journal_bytes: usize,
    bytes: usize,
    usage: Usage,
}

fn memory(key: &str, slot: Option<&Slot>) -> usize {
    slot.map_or(0, |slot| ENTRY_BYTES + key.len() + slot.value.len())
}

impl State {
    pub(crate) fn new(steps: usize, usage: Usage) -> Self {
        let (tables, timers) = (vec![BTreeMap::new(); steps], vec![BTreeSet::new(); steps]);
        let free = vec![FreeCells::except([].into_iter()); steps];
        Self { tables, timers, free, journal: Vec::new(), journal_bytes: 0, bytes: 0, usage }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn usage(&self) -> &Usage {
        &self.usage
    }

    pub(crate) fn count_against(&mut self, usage: Usage) {
        usage.replace(0, self.bytes);
        std::mem::replace(&mut self.usage, usage).replace(self.bytes, 0);
    }

    pub(crate) fn get(&self, step: usize, key: &str) -> Option<&Slot> {
        self.tables[step].get(key)
    }

    /// Sets or removes an entry, and records that in the journal.
    pub(crate) fn change(&mut self, step: usize, key: &str, slot: Option<Slot>) {
        let key = match self.tables[step].get_key_value(key) {
            Some((key, _)) => Arc::clone(key),
            None if slot.is_none() => return,
            None => key.into(),
        };
        self.journal_bytes += memory(&key, slot.as_ref());
        let before = self.restore(step, Arc::clone(&key), slot);
        self.journal_bytes += memory(&key, before.as_ref());
        self.journal.push((step, key, before));
    }

    /// Sets or removes an entry without the journal, as when loading. Returns the entry that it
    /// replaces.
    pub(crate) fn restore(
        &mut self,
        step: usize,
        key: Arc<str>,
        slot: Option<Slot>,
    ) -> Option<Slot> {
        let (table, timers) = (&mut self.tables[step], &mut self.timers[step]);
        let before = table.remove(&key);
        if let Some(timer) = before.as_ref().and_then(|slot| slot.timer) {
            timers.remove(&(timer, Arc::clone(&key)));
        }
        let (old, new) = (memory(&key, before.as_ref()), memory(&key, slot.as_ref()));
        self.bytes = self.bytes + new - old;
        self.usage.replace(old, new);
        if let Some(slot) = slot {
            timers.extend(slot.timer.map(|timer| (timer, Arc::clone(&key))));
            table.insert(key, slot);
        }
        before
    }

    /// Sets the free cells, after all of a step's entries are restored.
    pub(crate) fn set_free(&mut self, step: usize, free: FreeCells) {
        self.free[step] = free;
    }

    /// Copies a parent's entries. Of two with one key, the later write wins.
    pub(crate) fn inherit(&mut self, parent: &Self) {
        for (step, key, slot) in parent.entries() {
            let cell = match self.get(step, key) {
                Some(own) if own.written < slot.written => own.cell,
                Some(_) => continue,
                None => self.free[step].take(),
            };
            self.restore(step, Arc::clone(key), Some(Slot { cell, ..slot.clone() }));
        }
    }

    /// The source's clock when the newest entry was put.
    pub(crate) fn last_written(&self) -> Option<i64> {
        self.entries().map(|(.., slot)| slot.written).max()
    }

    fn entries(&self) -> impl Iterator<Item = (usize, &Arc<str>, &Slot)> {
        let tables = self.tables.iter().enumerate();
        tables.flat_map(|(step, table)| table.iter().map(move |(key, slot)| (step, key, slot)))
    }

    /// The first step's earliest timer on `clock` that is due at `now`.
    pub(crate) fn due(&self, clock: Clock, now: i64) -> Option<TimerEntry> {
        let mut earliest = self.earliest(clock);
        earliest
            .find(|(_, (timer, _))| timer.at <= now)
            .map(|(step, (timer, key))| (step, *timer, Arc::clone(key)))
    }

    /// When the next timer on `clock` is due.
    pub(crate) fn next_due(&self, clock: Clock) -> Option<i64> {
        self.earliest(clock).map(|(_, (timer, _))| timer.at).min()
    }

    fn earliest(&self, clock: Clock) -> impl Iterator<Item = (usize, &(Timer, Arc<str>))> {
        self.timers.iter().enumerate().filter_map(move |(step, timers)| {
            let first = match timers.first()? {
                first if first.0.clock >= clock => first,
                _ => timers.range((Timer::new(clock, i64::MIN), Arc::default())..).next()?,
            };
            (first.0.clock == clock).then_some((step, first))
        })
    }

    /// The next entry with a timer after `after`, whether it is due or not.
    pub(crate) fn timer_after(&self, after: Option<&TimerEntry>) -> Option<TimerEntry> {
        let first = after.map_or(0, |(step, ..)| *step);
        (first..self.timers.len()).find_map(|step| {
            let from = match after {
                Some((_, timer, key)) if step == first => Excluded((*timer, Arc::clone(key))),
                _ => Included((Timer::new(Clock::Wall, i64::MIN), Arc::default())),
            };
            let (timer, key) = self.timers[step].range((from, Unbounded)).next()?;
            Some((step, *timer, Arc::clone(key)))
        })
    }

    pub(crate) fn mark(&self) -> usize {
        self.journal.len()
    }

    pub(crate) fn undo(&mut self, mark: usize) {
        for (step, key, before) in self.journal.split_off(mark).into_iter().rev() {
            self.restore(step, key, before);
        }
    }

    /// The approximate memory of the journal, and of the changes that will be made from it.
    pub(crate) fn journal_bytes(&self) -> usize {
        self.journal_bytes
    }

    /// Empties the journal. Returns one change for each key that it names, to be made in this order.
    pub(crate) fn take_changes(&mut self, split: &SplitId, steps: &[Step]) -> Vec<Change> {
        let mut journal = std::mem::take(&mut self.journal);
        self.journal_bytes = 0;
        // The sort is stable, so each key keeps its oldest change.
        journal.sort_by(|a, b| (a.0, &a.1).cmp(&(b.0, &b.1)));
        journal.dedup_by(|a, b| (a.0, &a.1) == (b.0, &b.1));
        let mut changes = Vec::with_capacity(journal.len());
        // Deletions come first, so that new entries take their cells.
        for (step, key, before) in &journal {
            if let (Some(Slot { cell, .. }), None) = (before, self.get(*step, key)) {
                self.free[*step].give_back(*cell);
                let key = stored::encode_key(split, &steps[*step].state_name(), *cell);
                changes.push(Change { entry: Entry::new(key, None), is_new: false });
            }
        }
        for (step, key, before) in journal {
            let Some(slot) = self.tables[step].get_mut(&key) else { continue };
            slot.cell = before.as_ref().map_or_else(|| self.free[step].take(), |old| old.cell);
            let entry = stored::encode(split, &steps[step].state_name(), &key, slot);
            changes.push(Change { entry, is_new: before.is_none() });
        }
        for (free, table) in self.free.iter_mut().zip(&self.tables) {
            free.shrink(table.values().map(|slot| slot.cell));
        }
        changes
    }

    /// Every entry, as the store would hold it.
    pub(crate) fn stored(&self, split: &SplitId, steps: &[Step]) -> impl Iterator<Item = Entry> {
        self.entries()
            .map(|(step, key, slot)| stored::encode(split, &steps[step].state_name(), key, slot))
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.usage.replace(self.bytes, 0);
    }
}
