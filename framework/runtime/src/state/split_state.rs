//! The transforms' state in one split, in memory.
//!
//! Every change is recorded in a journal. The journal is used to undo the changes of a rejected record,
//! and to find the entries that the next bundle must store.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use metrics::Gauge;
use shardgate_api::{Clock, Entry, Error, Result, SplitId, Timer};

use crate::checkpoint::format::state::{self as stored, Cell, Slot};
use crate::state::cell_allocator::FreeCells;
use crate::state::table::{self, Table};
use crate::transform::step::Step;

/// The memory of a journal entry and of its change, apart from the key and the value.
const JOURNAL_ENTRY_BYTES: usize = 200;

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
    tables: Vec<Table>,
    free: Vec<FreeCells>,
    /// What each change replaced, oldest first.
    journal: Vec<(usize, Arc<str>, Option<Slot>)>,
    journal_bytes: usize,
    bytes: usize,
    usage: Usage,
}

impl State {
    /// An empty state, into which entries can be restored until
    /// [`finish_loading`](Self::finish_loading) is called.
    pub(crate) fn for_loading(steps: usize, usage: Usage) -> Self {
        let mut state = Self::new(steps, usage);
        state.tables.fill_with(Table::for_loading);
        state
    }

    pub(crate) fn new(steps: usize, usage: Usage) -> Self {
        let tables = std::iter::repeat_with(Table::new).take(steps).collect();
        let free = vec![FreeCells::except([].into_iter()); steps];
        Self { tables, free, journal: Vec::new(), journal_bytes: 0, bytes: 0, usage }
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

    pub(crate) fn get(&self, step: usize, key: &str) -> Option<Slot<&[u8]>> {
        self.tables[step].get(key)
    }

    /// Sets or removes an entry, and records that in the journal.
    pub(crate) fn change(&mut self, step: usize, key: &str, slot: Option<Slot<&[u8]>>) {
        let before = self.restore(step, key, slot);
        if slot.is_none() && before.is_none() {
            return;
        }
        for slot in slot.into_iter().chain(before.as_ref().map(Slot::borrowed)) {
            self.journal_bytes += JOURNAL_ENTRY_BYTES + key.len() + slot.value.len();
        }
        self.journal.push((step, key.into(), before));
    }

    /// Sets or removes an entry without the journal, as when loading. Returns the entry that it
    /// replaces.
    pub(crate) fn restore(
        &mut self,
        step: usize,
        key: &str,
        slot: Option<Slot<&[u8]>>,
    ) -> Option<Slot> {
        let before = self.tables[step].set(key, slot);
        let old = before.as_ref().map_or(0, |slot| table::memory(key, &slot.value));
        let new = slot.map_or(0, |slot| table::memory(key, slot.value));
        self.bytes = self.bytes + new - old;
        self.usage.replace(old, new);
        before
    }

    /// While the state is loaded: removes the entry that is stored in `cell`, if there is one.
    pub(crate) fn clear_cell(&mut self, step: usize, cell: Cell) {
        if let Some(key) = self.tables[step].key_in(cell).map(str::to_owned) {
            self.restore(step, &key, None);
        }
    }

    /// Finds the free cells, after all entries are restored.
    pub(crate) fn finish_loading(&mut self) {
        for (free, table) in self.free.iter_mut().zip(&mut self.tables) {
            *free = FreeCells::except(table.finish_loading().into_iter());
        }
    }

    /// Copies a parent's entries. Of two with one key, the later write wins.
    pub(crate) fn inherit(&mut self, parent: &Self) {
        for (step, key, slot) in parent.entries() {
            let cell = match self.get(step, key) {
                Some(own) if own.written < slot.written => own.cell,
                Some(_) => continue,
                None => self.free[step].take(),
            };
            self.restore(step, key, Some(Slot { cell, ..slot }));
        }
    }

    /// The source's clock when the newest entry was put.
    pub(crate) fn last_written(&self) -> Option<i64> {
        self.entries().map(|(.., slot)| slot.written).max()
    }

    fn entries(&self) -> impl Iterator<Item = (usize, &str, Slot<&[u8]>)> {
        let tables = self.tables.iter().enumerate();
        tables.flat_map(|(step, table)| table.entries().map(move |(key, slot)| (step, key, slot)))
    }

    /// The first step's earliest timer on `clock` that is due at `now`.
    pub(crate) fn due(&self, clock: Clock, now: i64) -> Option<TimerEntry> {
        let (step, timer, key) = self.earliest(clock).find(|(_, timer, _)| timer.at <= now)?;
        Some((step, timer, key.into()))
    }

    /// When the next timer on `clock` is due.
    pub(crate) fn next_due(&self, clock: Clock) -> Option<i64> {
        self.earliest(clock).map(|(_, timer, _)| timer.at).min()
    }

    fn earliest(&self, clock: Clock) -> impl Iterator<Item = (usize, Timer, &str)> {
        self.tables.iter().enumerate().filter_map(move |(step, table)| {
            let (timer, key) = table.timer_from(Timer::new(clock, i64::MIN), "")?;
            (timer.clock == clock).then_some((step, timer, key))
        })
    }

    /// The next entry with a timer after `after`, whether it is due or not.
    pub(crate) fn timer_after(&self, after: Option<&TimerEntry>) -> Option<TimerEntry> {
        let first = after.map_or(0, |(step, ..)| *step);
        (first..self.tables.len()).find_map(|step| {
            let table = &self.tables[step];
            let (timer, key) = match after {
                // No key lies between a key and that key with a zero byte appended.
                Some((_, timer, key)) if step == first => {
                    table.timer_from(*timer, &format!("{key}\0"))
                }
                _ => table.timer_from(Timer::new(Clock::Wall, i64::MIN), ""),
            }?;
            Some((step, timer, key.into()))
        })
    }

    pub(crate) fn mark(&self) -> usize {
        self.journal.len()
    }

    pub(crate) fn undo(&mut self, mark: usize) {
        for (step, key, before) in self.journal.split_off(mark).into_iter().rev() {
            self.restore(step, &key, before.as_ref().map(Slot::borrowed));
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
            let cell = || before.as_ref().map_or_else(|| self.free[step].take(), |old| old.cell);
            let Some(slot) = self.tables[step].assign_cell(&key, cell) else { continue };
            let entry = stored::encode(split, &steps[step].state_name(), &key, slot);
            changes.push(Change { entry, is_new: before.is_none() });
        }
        for (free, table) in self.free.iter_mut().zip(&self.tables) {
            free.shrink(table.cells());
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
