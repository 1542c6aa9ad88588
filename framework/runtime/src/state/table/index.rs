//! A sorted list of row numbers. The standard trees cannot sort by data that lies outside of them.

use shardgate_api::Timer;

use super::rows::{Row, Rows};
use crate::checkpoint::format::state::Cell;

/// The list is kept in chunks, so that an insertion moves few numbers. A chunk is split when an
/// insertion leaves it with this many.
const MAX_CHUNK: usize = 1024;

/// A chunk grows and shrinks in steps of this many numbers, so that it has little spare room.
const STEP: usize = 32;

/// What an index sorts by. It ends with the row's key, so no two rows have the same.
pub(super) type SortKey<'a> = (Option<Timer>, Cell, &'a [u8]);

pub(super) struct Index {
    /// Returns `None` for a row that this index leaves out.
    sort_key: fn(&Row) -> Option<SortKey<'_>>,
    /// No chunk is empty.
    chunks: Vec<Vec<u32>>,
}

impl Index {
    pub(super) fn new(sort_key: fn(&Row) -> Option<SortKey<'_>>) -> Self {
        Self { sort_key, chunks: Vec::new() }
    }

    pub(super) fn numbers(&self) -> impl Iterator<Item = u32> {
        self.chunks.iter().flatten().copied()
    }

    /// The first row that does not sort before `from`.
    pub(super) fn first_from(&self, rows: &Rows, from: SortKey<'_>) -> Option<u32> {
        let (chunk, offset) = self.position(rows, from);
        self.chunks.get(chunk)?.get(offset).copied()
    }

    /// The chunk and the offset at which a row with the sort key `wanted` is, or would be inserted.
    fn position(&self, rows: &Rows, wanted: SortKey<'_>) -> (usize, usize) {
        let is_before = |number: &u32| (self.sort_key)(&rows[*number]) < Some(wanted);
        let Some((_, all_but_last)) = self.chunks.split_last() else { return (0, 0) };
        let chunk = all_but_last.partition_point(|chunk| chunk.last().is_some_and(is_before));
        (chunk, self.chunks[chunk].partition_point(is_before))
    }

    fn position_of(&self, rows: &Rows, number: u32) -> Option<(usize, usize)> {
        Some(self.position(rows, (self.sort_key)(&rows[number])?))
    }

    pub(super) fn insert(&mut self, rows: &Rows, number: u32) {
        let Some((at, offset)) = self.position_of(rows, number) else { return };
        let Some(chunk) = self.chunks.get_mut(at) else { return self.chunks.push(vec![number]) };
        if chunk.len() == chunk.capacity() {
            chunk.reserve_exact(STEP);
        }
        chunk.insert(offset, number);
        if chunk.len() >= MAX_CHUNK {
            let second_half = chunk.split_off(chunk.len() / 2);
            chunk.shrink_to_fit();
            self.chunks.insert(at + 1, second_half);
        }
    }

    pub(super) fn remove(&mut self, rows: &Rows, number: u32) {
        let Some((at, offset)) = self.position_of(rows, number) else { return };
        let chunk = &mut self.chunks[at];
        chunk.remove(offset);
        if chunk.capacity() > chunk.len() + 2 * STEP {
            chunk.shrink_to_fit();
        }
        // A small chunk joins the one before it, which an insertion splits again if necessary.
        if chunk.is_empty() || chunk.len() < MAX_CHUNK / 4 && at > 0 {
            let small = self.chunks.remove(at);
            if let Some(before) = at.checked_sub(1).map(|before| &mut self.chunks[before]) {
                before.reserve_exact(small.len());
                before.extend(small);
            }
        }
    }

    /// Gives the row `old` the number `new`. Call this before the row is moved.
    pub(super) fn renumber(&mut self, rows: &Rows, old: u32, new: u32) {
        if let Some((at, offset)) = self.position_of(rows, old) {
            self.chunks[at][offset] = new;
        }
    }

    #[cfg(test)]
    pub(super) fn allocated_bytes(&self) -> usize {
        let chunks = self.chunks.iter().map(|chunk| chunk.capacity() * size_of::<u32>());
        chunks.sum::<usize>() + self.chunks.capacity() * size_of::<Vec<u32>>()
    }
}
