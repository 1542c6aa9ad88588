//! Finds a snapshot, checks that it may be used, and reads it.

use std::collections::VecDeque;
use std::time::Duration;

use shardgate_api::{Entry, Error, Result, Timestamp};
use tracing::{debug, info, warn};

use super::format::{Pointer, anchor_key, chunk_key, decode_entry};
use super::time_to_read;
use crate::{Log, Reader, Selection, Start, lock};

/// How far back to search for the pointer, in pointer intervals. The first window is enough unless
/// workers of format 1, which do not repeat the pointer, wrote the end of the log.
const SEARCH_WINDOWS: [i64; 3] = [4, 64, 1024];

/// The tombstone retention to assume if the client may not read the setting. With a shorter
/// retention, the anchor soon disappears too.
const SHORTEST_LIKELY_RETENTION: Duration = Duration::from_secs(3600);

/// Looks for the newest snapshot's pointer near the end of a log of about `length` offsets.
pub(crate) async fn find_pointer(
    log: &Log,
    reader: &mut dyn Reader,
    length: i64,
) -> Result<Option<Pointer>> {
    let windows = SEARCH_WINDOWS.map(|intervals| intervals * log.settings.pointer_interval);
    // Reading a shorter log in full is as fast as searching it.
    for window in windows.into_iter().filter(|window| 2 * window < length) {
        reader.seek(Start::BeforeEnd(window), Selection::Snapshots);
        let mut pointers = Vec::new();
        loop {
            let run = reader.next().await?;
            let records = run.snapshot_records.iter();
            pointers
                .extend(records.filter_map(|(offset, record)| Pointer::decode(*offset, record)));
            if run.is_at_end || run.end > length {
                break;
            }
        }
        pointers.retain(|pointer| log.may_use(pointer));
        if let Some(newest) = pointers.into_iter().max_by_key(|pointer| pointer.anchor) {
            return Ok(Some(newest));
        }
    }
    Ok(None)
}

impl Log {
    pub(crate) fn may_use(&self, pointer: &Pointer) -> bool {
        !lock(&self.unusable).contains(&pointer.id)
    }
}

/// Why a snapshot was not read.
pub(crate) enum ReadError {
    /// The snapshot cannot be used, and this worker will not try it again.
    Unusable,
    Other(Error),
}

impl ReadError {
    /// Turns [`Self::Unusable`] into `Ok(None)`.
    pub(super) fn unless_unusable<T>(result: Result<T, Self>) -> Result<Option<T>> {
        match result {
            Ok(value) => Ok(Some(value)),
            Err(Self::Unusable) => Ok(None),
            Err(Self::Other(error)) => Err(error),
        }
    }
}

impl From<Error> for ReadError {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl From<ReadError> for Error {
    fn from(error: ReadError) -> Self {
        match error {
            ReadError::Unusable => Self::retry(
                "a snapshot of the checkpoints cannot be used, so they are read again without it",
            ),
            ReadError::Other(error) => error,
        }
    }
}

/// Reads one snapshot's chunks in order.
pub(crate) struct SnapshotReader<'a> {
    log: &'a Log,
    pointer: &'a Pointer,
    /// The running totals and checksum of the chunks that were read so far.
    read: Pointer,
    /// The snapshot records that were fetched but not processed yet.
    records: VecDeque<(i64, Entry)>,
    /// The offset after the last record that was fetched.
    end: i64,
    /// The last chunk, preceded by any incomplete entry from the chunk before it.
    stream: Vec<u8>,
    /// How many bytes of `stream` are complete entries.
    decoded: usize,
    /// The earliest time at which tombstones after the anchor may be removed. It is set only if
    /// compaction has reached the anchor.
    pub expires_at: Option<Timestamp>,
}

impl<'a> SnapshotReader<'a> {
    /// Moves `reader` to the snapshot, and makes sure that no tombstone after it is about to be removed.
    pub(crate) async fn open(
        log: &'a Log,
        reader: &mut dyn Reader,
        pointer: &'a Pointer,
    ) -> Result<Self, ReadError> {
        if !log.may_use(pointer) {
            return Err(ReadError::Unusable);
        }
        let mut this = Self {
            log,
            pointer,
            read: Pointer::new(pointer.id, pointer.anchor, pointer.time),
            records: VecDeque::new(),
            end: 0,
            stream: Vec::new(),
            decoded: 0,
            expires_at: None,
        };
        reader.seek(Start::Offset(pointer.anchor - 1), Selection::Snapshots);
        while this.end <= pointer.anchor {
            this.fetch(reader).await?;
        }
        let key = anchor_key(pointer.id);
        let is_at = |wanted: i64| {
            this.records.iter().any(|(at, record)| *at == wanted && record.key == key.as_bytes())
        };
        let (has_marker, has_anchor) = (is_at(pointer.anchor - 1), is_at(pointer.anchor));
        if has_anchor && (has_marker || this.is_young().await?) {
            debug!(topic = log.partition.name(), anchor = pointer.anchor, "reading a snapshot");
            return Ok(this);
        }
        info!(
            topic = log.partition.name(),
            "the topic was compacted or copied after its last snapshot; reading all of it"
        );
        Err(this.mark_unusable())
    }

    async fn is_young(&mut self) -> Result<bool> {
        let retention =
            self.log.partition.tombstone_retention().await?.unwrap_or(SHORTEST_LIKELY_RETENTION);
        let now = (self.log.settings.clock)().as_millisecond();
        let age = Duration::from_millis(now.abs_diff(self.pointer.time));
        let taken = Timestamp::from_millisecond(self.pointer.time);
        self.expires_at = taken.and_then(|taken| taken.checked_add(retention)).ok();
        Ok(age < retention - time_to_read(retention))
    }

    /// Returns the keys and values that the next chunk completes. `None` means that the snapshot
    /// has ended and its checksum is correct.
    pub(crate) async fn next_chunk(
        &mut self,
        reader: &mut dyn Reader,
    ) -> Result<Option<Vec<(&[u8], &[u8])>>, ReadError> {
        self.stream.drain(..std::mem::take(&mut self.decoded));
        if self.read.chunks == self.pointer.chunks {
            let is_whole = self.stream.is_empty() && self.read.checksum == self.pointer.checksum;
            return if is_whole { Ok(None) } else { Err(self.damaged("its checksum is wrong")) };
        }
        let key = chunk_key(self.pointer.id, self.read.chunks);
        let chunk = loop {
            match self.records.pop_front() {
                Some((_, Entry { key: found, value: Some(chunk), .. }))
                    if found == key.as_bytes() =>
                {
                    break chunk;
                }
                Some(_) => {}
                None if self.end > self.pointer.offset => {
                    return Err(self.damaged("a part of it is missing"));
                }
                None => self.fetch(reader).await?,
            }
        };
        match self.read.decode_chunk(&chunk) {
            Some(part) => self.stream.extend_from_slice(part),
            None => return Err(self.damaged("the checksum of a part is wrong")),
        }
        let mut rest = &self.stream[..];
        let entries = std::iter::from_fn(|| decode_entry(&mut rest)).collect();
        self.decoded = self.stream.len() - rest.len();
        Ok(Some(entries))
    }

    async fn fetch(&mut self, reader: &mut dyn Reader) -> Result<()> {
        let run = reader.next().await?;
        self.records.extend(run.snapshot_records);
        self.end = self.end.max(run.end);
        Ok(())
    }

    fn damaged(&self, reason: &str) -> ReadError {
        warn!(
            reason,
            topic = self.log.partition.name(),
            "a snapshot cannot be used; reading the whole topic"
        );
        self.mark_unusable()
    }

    fn mark_unusable(&self) -> ReadError {
        lock(&self.log.unusable).insert(self.pointer.id);
        ReadError::Unusable
    }
}
