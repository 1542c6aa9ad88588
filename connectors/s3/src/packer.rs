//! Reads an object's records from the spool, packs them, and splits the result into upload parts.

use std::fs::File;
use std::io::{self, Cursor, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use crate::encoding::Compression;
use crate::spool::OpenObject;

/// S3 requires at least 5 MiB in each part but the last. Some S3-compatible servers also require
/// parts of equal size.
pub(crate) const PART_BYTES: u64 = 8 << 20;

struct Pieces {
    file: Arc<File>,
    current: Range<u64>,
    rest: std::vec::IntoIter<Range<u64>>,
}

impl Read for Pieces {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current.is_empty() {
            self.current = self.rest.next().unwrap_or_default();
        }
        let length = buffer.len().min((self.current.end - self.current.start) as usize);
        self.file.read_exact_at(&mut buffer[..length], self.current.start)?;
        self.current.start += length as u64;
        Ok(length)
    }
}

/// Produces the parts of one object. All of its methods block.
pub(crate) struct Packer {
    packed: Box<dyn Read + Send>,
    size_hint: usize,
}

impl Packer {
    pub(crate) fn new(
        file: Arc<File>,
        object: OpenObject,
        compression: Compression,
    ) -> io::Result<Self> {
        let pieces = Pieces { file, current: 0..0, rest: object.pieces.into_iter() };
        let spooled = pieces.chain(Cursor::new(object.buffer));
        let packed = object.content.pack(spooled, object.bytes, compression)?;
        Ok(Self { packed, size_hint: object.bytes.min(PART_BYTES) as usize })
    }

    /// Returns the next part. A part shorter than [`PART_BYTES`] is the last, and may be empty.
    pub(crate) fn next_part(&mut self) -> io::Result<Vec<u8>> {
        let mut part = Vec::with_capacity(self.size_hint);
        (&mut self.packed).take(PART_BYTES).read_to_end(&mut part).map(|_| part)
    }
}
