//! Buffers the records of a task's open objects in one unnamed temporary file.
//!
//! A crash leaves no file behind. A thousand open objects need only one file descriptor and no
//! compressor.

use std::fs::File;
use std::io::{self, Cursor, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use shardgate_api::{Error, Result};

/// The records of all objects stay in memory until they reach this total size.
pub const BUFFER_BYTES: usize = 4 << 20;

/// The size of an upload's parts. S3 requires at least 5 MiB in each part but the last. Some
/// S3-compatible servers also require parts of equal size.
pub const PART_BYTES: u64 = 8 << 20;

/// Limits the number of file ranges, because each range takes memory.
const MAX_PIECES: usize = 500_000;

struct OpenObject<T> {
    label: T,
    bytes: u64,
    /// The object's records are in these ranges of the file, followed by the buffer.
    pieces: Vec<Range<u64>>,
    buffer: Vec<u8>,
}

/// The records of a task's open objects. Each object has a label of the type `T`.
pub struct Spool<T> {
    file: Arc<File>,
    folder: Arc<Path>,
    objects: Vec<OpenObject<T>>,
    length: u64,
    buffered: usize,
    pieces: usize,
    largest: u64,
}

async fn on_disk<T: Send + 'static>(
    folder: &Path,
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T> {
    let done = tokio::task::spawn_blocking(work).await.map_err(Error::retry)?;
    done.map_err(|error| {
        Error::retry(format!(
            "cannot use the spool in {}: {error}. See `spool.path` and `spool.limit`",
            folder.display()
        ))
    })
}

impl<T> Spool<T> {
    /// Creates an empty spool in `folder`.
    pub async fn new(folder: &Path) -> Result<Self> {
        let folder = Arc::<Path>::from(folder);
        let place = Arc::clone(&folder);
        let create =
            move || std::fs::create_dir_all(&place).and_then(|()| tempfile::tempfile_in(place));
        let file = Arc::new(on_disk(&folder, create).await?);
        Ok(Self {
            file,
            folder,
            objects: Vec::new(),
            length: 0,
            buffered: 0,
            pieces: 0,
            largest: 0,
        })
    }

    /// Opens an object, and returns its index.
    pub fn add(&mut self, label: T) -> usize {
        self.objects.push(OpenObject { label, bytes: 0, pieces: Vec::new(), buffer: Vec::new() });
        self.objects.len() - 1
    }

    /// The label of the object at `index`.
    pub fn label(&mut self, index: usize) -> &mut T {
        &mut self.objects[index].label
    }

    /// Adds bytes to the object at `index`. Call [`spill`](Self::spill) afterwards.
    pub fn append(&mut self, index: usize, line: &[u8]) {
        let object = &mut self.objects[index];
        let room = object.buffer.capacity();
        object.buffer.extend_from_slice(line);
        object.bytes += line.len() as u64;
        self.buffered += object.buffer.capacity() - room;
        self.largest = self.largest.max(object.bytes);
    }

    /// Whether one object has reached `size` bytes, or all objects together have reached `limit`.
    pub fn is_full(&self, size: u64, limit: u64) -> bool {
        self.largest >= size
            || self.length + self.buffered as u64 >= limit
            || self.pieces >= MAX_PIECES
    }

    /// Moves the buffers to the file, if they have grown large.
    pub async fn spill(&mut self) -> Result<()> {
        if self.buffered < BUFFER_BYTES {
            return Ok(());
        }
        let mut writes = Vec::new();
        for object in self.objects.iter_mut().filter(|object| !object.buffer.is_empty()) {
            let (start, lines) = (self.length, std::mem::take(&mut object.buffer));
            self.length += lines.len() as u64;
            object.pieces.push(start..self.length);
            writes.push((start, lines));
        }
        (self.buffered, self.pieces) = (0, self.pieces + writes.len());
        let file = Arc::clone(&self.file);
        on_disk(&self.folder, move || {
            writes.iter().try_for_each(|(at, lines)| file.write_all_at(lines, *at))
        })
        .await
    }

    /// Removes and returns the open objects. They can be read until [`clear`](Self::clear).
    pub fn take(&mut self) -> Vec<(T, Spooled)> {
        let close = |OpenObject { label, bytes, pieces, buffer }| {
            let contents = SpooledBytes {
                file: Arc::clone(&self.file),
                current: 0..0,
                rest: IntoIterator::into_iter(pieces),
                buffer: Cursor::new(buffer),
            };
            (label, Spooled { bytes, contents, folder: Arc::clone(&self.folder) })
        };
        std::mem::take(&mut self.objects).into_iter().map(close).collect()
    }

    /// Frees the disk space of the objects that were taken.
    pub async fn clear(&mut self) -> Result<()> {
        (self.length, self.buffered, self.pieces, self.largest) = (0, 0, 0, 0);
        let file = Arc::clone(&self.file);
        on_disk(&self.folder, move || file.set_len(0)).await
    }
}

/// An object that was taken from a [`Spool`].
#[non_exhaustive]
pub struct Spooled {
    /// The object's size.
    pub bytes: u64,
    contents: SpooledBytes,
    folder: Arc<Path>,
}

impl Spooled {
    /// Returns the upload parts of the file that `pack` makes of the object's bytes.
    pub async fn into_parts<R: Read + Send + 'static>(
        self,
        pack: impl FnOnce(SpooledBytes) -> io::Result<R> + Send + 'static,
    ) -> Result<Parts<R>> {
        let Self { bytes, contents, folder } = self;
        let packed = on_disk(&folder, move || pack(contents)).await?;
        Ok(Parts { packed, folder, size_hint: bytes.min(PART_BYTES) as usize })
    }
}

/// Reads the bytes of a [`Spooled`] object.
pub struct SpooledBytes {
    file: Arc<File>,
    current: Range<u64>,
    rest: std::vec::IntoIter<Range<u64>>,
    buffer: Cursor<Vec<u8>>,
}

impl Read for SpooledBytes {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current.is_empty() {
            let Some(next) = self.rest.next() else { return self.buffer.read(buffer) };
            self.current = next;
        }
        let length = buffer.len().min((self.current.end - self.current.start) as usize);
        self.file.read_exact_at(&mut buffer[..length], self.current.start)?;
        self.current.start += length as u64;
        Ok(length)
    }
}

/// Cuts a file into upload parts, which it produces on a blocking thread.
pub struct Parts<R> {
    /// The rest of the file.
    pub(crate) packed: R,
    folder: Arc<Path>,
    size_hint: usize,
}

impl<R: Read + Send + 'static> Parts<R> {
    /// Returns the next part. A part shorter than [`PART_BYTES`] is the last, and may be empty.
    pub(crate) async fn next(mut self) -> Result<(Vec<u8>, Self)> {
        on_disk(&Arc::clone(&self.folder), move || {
            let mut part = Vec::with_capacity(self.size_hint);
            (&mut self.packed).take(PART_BYTES).read_to_end(&mut part)?;
            Ok((part, self))
        })
        .await
    }
}
