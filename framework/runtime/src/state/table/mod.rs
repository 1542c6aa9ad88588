//! One transform's state entries in one split, ordered by key and by timer.
//!
//! A `dedupe` holds millions of entries with a short key and no value. Standard maps would take over
//! 200 bytes for each. Here an entry is a row of 48 bytes, and its 4-byte number in two indexes.

mod index;
mod rows;

use shardgate_api::Timer;

use self::index::Index;
use self::rows::{INLINE_BYTES, Row, Rows};
use crate::checkpoint::format::state::{Cell, Slot};

/// The memory of a row and its share of the indexes, rounded up.
const ENTRY_BYTES: usize = 60;

/// What the allocator adds to an allocation, at most.
const ALLOCATION_BYTES: usize = 24;

/// The memory that an entry takes in a table.
pub(crate) fn memory(key: &str, value: &[u8]) -> usize {
    match key.len() + value.len() {
        ..=INLINE_BYTES => ENTRY_BYTES,
        length => ENTRY_BYTES + ALLOCATION_BYTES + length,
    }
}

pub(crate) struct Table {
    rows: Rows,
    by_key: Index,
    by_timer: Index,
    /// Only needed while the table is loaded from the store.
    by_cell: Option<Index>,
}

impl Table {
    pub(crate) fn new() -> Self {
        Self {
            rows: Rows::default(),
            by_key: Index::new(|row| Some((None, 0, row.key_bytes()))),
            by_timer: Index::new(|row| Some((Some(row.timer()?), 0, row.key_bytes()))),
            by_cell: None,
        }
    }

    /// An empty table that supports [`key_in`](Self::key_in) until
    /// [`finish_loading`](Self::finish_loading) is called.
    pub(crate) fn for_loading() -> Self {
        let by_cell = Index::new(|row| Some((None, row.cell, row.key_bytes())));
        Self { by_cell: Some(by_cell), ..Self::new() }
    }

    /// Returns the cells in use, in ascending order.
    pub(crate) fn finish_loading(&mut self) -> Vec<Cell> {
        let by_cell = self.by_cell.take();
        by_cell.iter().flat_map(Index::numbers).map(|number| self.rows[number].cell).collect()
    }

    /// The key of the entry that is stored in `cell`.
    pub(crate) fn key_in(&self, cell: Cell) -> Option<&str> {
        let number = self.by_cell.as_ref()?.first_from(&self.rows, (None, cell, b""))?;
        Some(&self.rows[number]).filter(|row| row.cell == cell).map(Row::key)
    }

    fn find(&self, key: &str) -> Option<u32> {
        let number = self.by_key.first_from(&self.rows, (None, 0, key.as_bytes()))?;
        (self.rows[number].key_bytes() == key.as_bytes()).then_some(number)
    }

    pub(crate) fn get(&self, key: &str) -> Option<Slot<&[u8]>> {
        self.find(key).map(|number| self.rows[number].slot())
    }

    /// Assigns a cell to the entry at `key`, and returns that entry. Not for a table that is loading.
    pub(crate) fn assign_cell(
        &mut self,
        key: &str,
        cell: impl FnOnce() -> Cell,
    ) -> Option<Slot<&[u8]>> {
        let number = self.find(key)?;
        self.rows[number].cell = cell();
        Some(self.rows[number].slot())
    }

    /// Sets or removes an entry. Returns the entry that it replaces.
    pub(crate) fn set(&mut self, key: &str, slot: Option<Slot<&[u8]>>) -> Option<Slot> {
        let before = self.find(key).map(|number| self.remove(number));
        if let Some(slot) = slot {
            let number = self.rows.push(Row::new(key, slot));
            self.each_index(|index, rows| index.insert(rows, number));
        }
        before.map(|row| row.slot().to_owned())
    }

    /// Removes a row. The last row takes its number, so that the rows have no gaps.
    fn remove(&mut self, number: u32) -> Row {
        let last = self.rows.len() - 1;
        self.each_index(|index, rows| {
            index.remove(rows, number);
            if last != number {
                index.renumber(rows, last, number);
            }
        });
        self.rows.swap_remove(number)
    }

    fn each_index(&mut self, change: impl Fn(&mut Index, &Rows)) {
        for index in [&mut self.by_key, &mut self.by_timer].into_iter().chain(&mut self.by_cell) {
            change(index, &self.rows);
        }
    }

    /// The entries, in the order of their keys.
    pub(crate) fn entries(&self) -> impl Iterator<Item = (&str, Slot<&[u8]>)> {
        self.by_key.numbers().map(|number| (self.rows[number].key(), self.rows[number].slot()))
    }

    /// The cells of the entries, in no order.
    pub(crate) fn cells(&self) -> impl ExactSizeIterator<Item = Cell> {
        (0..self.rows.len()).map(|number| self.rows[number].cell)
    }

    /// The first timer that is not before `timer` and `key`. Timers are ordered by clock, then by time,
    /// then by key.
    pub(crate) fn timer_from(&self, timer: Timer, key: &str) -> Option<(Timer, &str)> {
        let number = self.by_timer.first_from(&self.rows, (Some(timer), 0, key.as_bytes()))?;
        Some((self.rows[number].timer()?, self.rows[number].key()))
    }
}

#[cfg(test)]
mod tests;
