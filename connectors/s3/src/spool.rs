//! Buffers the records of a task's open objects in one unnamed temporary file.
//!
//! A crash leaves no file behind. A thousand open objects need only one file descriptor and no
//! compressor.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use shardgate_api::{Error, Result};

use crate::encoding::Content;

/// The records of all objects stay in memory until they reach this total size.
pub(crate) const BUFFER_BYTES: usize = 4 << 20;

/// Limits the number of file ranges, because each range takes memory.
const MAX_PIECES: usize = 500_000;

pub(crate) struct OpenObject {
    pub folder: String,
    pub content: Content,
    pub bytes: u64,
    /// The object's records are in these ranges of the file, followed by the buffer.
    pub pieces: Vec<Range<u64>>,
    pub buffer: Vec<u8>,
}

pub(crate) struct Spool {
    pub file: Arc<File>,
    folder: Arc<Path>,
    objects: Vec<OpenObject>,
    length: u64,
    buffered: usize,
    pieces: usize,
    largest: u64,
}

pub(crate) async fn on_disk<T: Send + 'static>(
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

impl Spool {
    pub(crate) async fn new(folder: &Path) -> Result<Self> {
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

    /// Returns the new object's index.
    pub(crate) fn add(&mut self, folder: String, content: Content) -> usize {
        self.objects.push(OpenObject {
            folder,
            content,
            bytes: 0,
            pieces: Vec::new(),
            buffer: Vec::new(),
        });
        self.objects.len() - 1
    }

    pub(crate) fn append(&mut self, index: usize, line: &[u8]) {
        let object = &mut self.objects[index];
        let room = object.buffer.capacity();
        object.buffer.extend_from_slice(line);
        object.bytes += line.len() as u64;
        self.buffered += object.buffer.capacity() - room;
        self.largest = self.largest.max(object.bytes);
    }

    /// Whether one object has reached `size` bytes, or all objects together have reached `limit`.
    pub(crate) fn is_full(&self, size: u64, limit: u64) -> bool {
        self.largest >= size
            || self.length + self.buffered as u64 >= limit
            || self.pieces >= MAX_PIECES
    }

    /// Moves the buffers to the file, if they have grown large.
    pub(crate) async fn spill(&mut self) -> Result<()> {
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

    /// Removes and returns the open objects. Their file ranges stay valid until
    /// [`clear`](Self::clear).
    pub(crate) fn take(&mut self) -> Vec<OpenObject> {
        std::mem::take(&mut self.objects)
    }

    pub(crate) async fn clear(&mut self) -> Result<()> {
        (self.length, self.buffered, self.pieces, self.largest) = (0, 0, 0, 0);
        let file = Arc::clone(&self.file);
        on_disk(&self.folder, move || file.set_len(0)).await
    }
}
