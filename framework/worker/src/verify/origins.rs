//! Keeps the origins of source records in a temporary file, so that a report can name any of them.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;

use shardgate_api::Origin;

/// An origin's length, and its part plus one.
const HEAD_BYTES: usize = 8;

pub(super) struct Origins {
    file: BufWriter<File>,
    length: u64,
}

impl Origins {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self { file: BufWriter::with_capacity(64 << 10, tempfile::tempfile()?), length: 0 })
    }

    /// Returns a number by which to get the origin. Each number is higher than the last.
    pub(super) fn add(&mut self, origin: &Origin) -> io::Result<u64> {
        let head = [origin.offset.len() as u32, origin.part.map_or(0, |part| part.wrapping_add(1))];
        self.file.write_all(head.map(u32::to_ne_bytes).as_flattened())?;
        self.file.write_all(&origin.offset)?;
        let number = self.length;
        self.length += (HEAD_BYTES + origin.offset.len()) as u64;
        Ok(number)
    }

    pub(super) fn get(&mut self, number: u64) -> io::Result<Origin> {
        self.file.flush()?;
        let mut head = [[0; 4]; 2];
        self.file.get_ref().read_exact_at(head.as_flattened_mut(), number)?;
        let [length, part] = head.map(u32::from_ne_bytes);
        let mut offset = vec![0; length as usize];
        self.file.get_ref().read_exact_at(&mut offset, number + HEAD_BYTES as u64)?;
        Ok(Origin::new(offset.into(), part.checked_sub(1)))
    }
}
