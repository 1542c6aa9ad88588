//! Sorts any number of fixed-size rows in bounded memory, through temporary files.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};

/// This many files of one size are merged into one larger file.
const FAN_IN: usize = 64;
const BUFFER_BYTES: usize = 32 << 10;

pub(super) struct Sorter<const N: usize> {
    rows: Vec<[u64; N]>,
    max_rows: usize,
    /// Files of sorted rows. Those of each level are `FAN_IN` times as large as those of the last.
    levels: Vec<Vec<File>>,
}

impl<const N: usize> Sorter<N> {
    /// Keeps up to `memory` bytes of rows in memory.
    pub(super) fn new(memory: usize) -> Self {
        Self { rows: Vec::new(), max_rows: (memory / (8 * N)).max(1), levels: Vec::new() }
    }

    pub(super) fn push(&mut self, row: [u64; N]) -> io::Result<()> {
        self.rows.push(row);
        if self.rows.len() >= self.max_rows { self.spill() } else { Ok(()) }
    }

    fn spill(&mut self) -> io::Result<()> {
        self.rows.sort_unstable();
        let mut rows = self.rows.drain(..);
        let mut file = write_all(|| Ok(rows.next()))?;
        for level in &mut self.levels {
            level.push(file);
            if level.len() < FAN_IN {
                return Ok(());
            }
            let mut merged = Sorted::<N>::new(std::mem::take(level))?;
            file = write_all(|| merged.next_if(|_| true))?;
        }
        self.levels.push(vec![file]);
        Ok(())
    }

    pub(super) fn finish(mut self) -> io::Result<Sorted<N>> {
        self.spill()?;
        Sorted::new(self.levels.into_iter().flatten().collect())
    }
}

/// The file has no name, so it vanishes with the process.
fn write_all<const N: usize>(
    mut next: impl FnMut() -> io::Result<Option<[u64; N]>>,
) -> io::Result<File> {
    let mut writer = BufWriter::with_capacity(BUFFER_BYTES, tempfile::tempfile()?);
    while let Some(row) = next()? {
        writer.write_all(row.map(u64::to_ne_bytes).as_flattened())?;
    }
    writer.rewind()?;
    Ok(writer.into_inner()?)
}

/// The rows of sorted files, in order.
pub(super) struct Sorted<const N: usize> {
    files: Vec<BufReader<File>>,
    /// The next row of each file, with the file's index.
    heads: BinaryHeap<Reverse<([u64; N], usize)>>,
}

impl<const N: usize> Sorted<N> {
    fn new(files: Vec<File>) -> io::Result<Self> {
        let files = files.into_iter().map(|file| BufReader::with_capacity(BUFFER_BYTES, file));
        let mut sorted = Self { files: files.collect(), heads: BinaryHeap::new() };
        (0..sorted.files.len()).try_for_each(|index| sorted.advance(index))?;
        Ok(sorted)
    }

    fn advance(&mut self, index: usize) -> io::Result<()> {
        let (file, mut words) = (&mut self.files[index], [[0; 8]; N]);
        if !file.fill_buf()?.is_empty() {
            file.read_exact(words.as_flattened_mut())?;
            self.heads.push(Reverse((words.map(u64::from_ne_bytes), index)));
        }
        Ok(())
    }

    pub(super) fn peek(&self) -> Option<&[u64; N]> {
        self.heads.peek().map(|Reverse((row, _))| row)
    }

    pub(super) fn next_if(
        &mut self,
        is_wanted: impl FnOnce(&[u64; N]) -> bool,
    ) -> io::Result<Option<[u64; N]>> {
        if !self.peek().is_some_and(is_wanted) {
            return Ok(None);
        }
        let head = self.heads.pop();
        head.map(|Reverse((row, index))| self.advance(index).map(|()| row)).transpose()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_come_back_in_order_through_several_levels_of_files() {
        let mut rows: Vec<_> =
            (0..10_000).map(|_| [fastrand::u64(..50), fastrand::u64(..)]).collect();
        let mut sorter = Sorter::new(32);
        rows.iter().for_each(|row| sorter.push(*row).unwrap());
        assert_eq!(sorter.levels.len(), 3);
        let mut sorted = sorter.finish().unwrap();
        rows.sort_unstable();
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| sorted.next_if(|_| true).unwrap())), rows);
    }
}
