//! The rows of a table, packed and numbered from 0.

use std::ops::{Index, IndexMut};

use shardgate_api::{Clock, Timer};

use crate::checkpoint::format::state::{Cell, Slot};

/// A key and a value up to this size need no allocation. A `dedupe` identity just fits.
pub(super) const INLINE_BYTES: usize = 22;

/// Rows are allocated in pages, so that a growing table is never copied or half empty.
const PAGE_ROWS: usize = 256;

/// The key, followed by the value.
enum Contents {
    Inline { length: u8, bytes: [u8; INLINE_BYTES] },
    Boxed(Box<[u8]>),
}

pub(super) struct Row {
    contents: Contents,
    key_length: u16,
    /// The parts of an `Option<Timer>`, which would take 8 more bytes as one field.
    clock: Option<Clock>,
    due: i64,
    written: i64,
    pub cell: Cell,
}

impl Row {
    /// `key` must be within the format's limit on keys.
    pub(super) fn new(key: &str, slot: Slot<&[u8]>) -> Self {
        let Slot { value, timer, written, cell } = slot;
        let length = key.len() + value.len();
        let contents = if length <= INLINE_BYTES {
            let mut bytes = [0; INLINE_BYTES];
            bytes[..key.len()].copy_from_slice(key.as_bytes());
            bytes[key.len()..length].copy_from_slice(value);
            Contents::Inline { length: length as u8, bytes }
        } else {
            Contents::Boxed([key.as_bytes(), value].concat().into())
        };
        Self {
            contents,
            key_length: key.len().try_into().expect("a key has at most 1 KiB"),
            clock: timer.map(|timer| timer.clock),
            due: timer.map_or(0, |timer| timer.at),
            written,
            cell,
        }
    }

    fn key_and_value(&self) -> (&[u8], &[u8]) {
        let contents = match &self.contents {
            Contents::Inline { length, bytes } => &bytes[..usize::from(*length)],
            Contents::Boxed(bytes) => bytes,
        };
        contents.split_at(self.key_length.into())
    }

    pub(super) fn key_bytes(&self) -> &[u8] {
        self.key_and_value().0
    }

    pub(super) fn key(&self) -> &str {
        str::from_utf8(self.key_bytes()).expect("the key was text")
    }

    pub(super) fn timer(&self) -> Option<Timer> {
        self.clock.map(|clock| Timer::new(clock, self.due))
    }

    pub(super) fn slot(&self) -> Slot<&[u8]> {
        let value = self.key_and_value().1;
        Slot { value, timer: self.timer(), written: self.written, cell: self.cell }
    }
}

/// Every page but the last is full, and no page is empty.
#[derive(Default)]
pub(super) struct Rows(Vec<Vec<Row>>);

impl Rows {
    pub(super) fn len(&self) -> u32 {
        self.0.last().map_or(0, |last| (self.0.len() - 1) * PAGE_ROWS + last.len()) as u32
    }

    /// Returns the new row's number.
    pub(super) fn push(&mut self, row: Row) -> u32 {
        let number = self.len();
        match self.0.last_mut().filter(|page| page.len() < PAGE_ROWS) {
            Some(page) => page.push(row),
            None => self.0.push(vec![row]),
        }
        number
    }

    /// Removes a row, and moves the last row into its place.
    pub(super) fn swap_remove(&mut self, number: u32) -> Row {
        let last = self.0.last_mut().and_then(Vec::pop).expect("the row exists");
        self.0.pop_if(|page| page.is_empty());
        if number == self.len() { last } else { std::mem::replace(&mut self[number], last) }
    }

    #[cfg(test)]
    pub(super) fn allocated_bytes(&self) -> usize {
        let pages = self.0.iter().map(|page| page.capacity() * size_of::<Row>());
        pages.sum::<usize>() + self.0.capacity() * size_of::<Vec<Row>>()
    }
}

impl Index<u32> for Rows {
    type Output = Row;

    fn index(&self, number: u32) -> &Row {
        &self.0[number as usize / PAGE_ROWS][number as usize % PAGE_ROWS]
    }
}

impl IndexMut<u32> for Rows {
    fn index_mut(&mut self, number: u32) -> &mut Row {
        &mut self.0[number as usize / PAGE_ROWS][number as usize % PAGE_ROWS]
    }
}
