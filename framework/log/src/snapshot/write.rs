//! Writes a new snapshot from the previous snapshot and the records after it.

use std::collections::BTreeSet;
use std::time::Duration;

use shardgate_api::{Entry, EntryFilter, Error, Result};
use tracing::debug;

use super::changes::Changes;
use super::format::{Pointer, anchor_records, chunk_key, encode_entry, is_pointer_key};
use super::read::{ReadError, SnapshotReader};
use super::{WithDeadline, time_to_read};
use crate::{Appender, Log, Reader, Selection, Start};

const CHUNK_BYTES: usize = 256 << 10;

/// Kafka's default, which is assumed if the client may not read the topic's setting.
const DEFAULT_TOMBSTONE_RETENTION: Duration = Duration::from_secs(24 * 3600);

/// Writes a snapshot of the log as it is now. `filter` is the filter that loads use.
pub(crate) async fn write_snapshot(
    log: &Log,
    base: Option<Pointer>,
    filter: Option<EntryFilter>,
) -> Result<()> {
    let retention = log.partition.tombstone_retention().await?;
    let mut appender = log.partition.appender().await?;
    // Many JSON parsers keep only 53 bits of a number.
    let (id, began) = (fastrand::u64(..1 << 53), (log.settings.clock)());
    let anchor = appender.append(anchor_records(id)).await?;
    let reader = &mut WithDeadline(log.partition.reader(anchor));

    let base = usable(log, reader, base).await?;
    let (changes, old_records) = read_changes(reader, base.as_ref(), anchor, filter).await?;
    // G1: a pass that took too long, for example in a frozen process, may have missed tombstones.
    let took = (log.settings.clock)().duration_since(began).unsigned_abs();
    if took > time_to_read(retention.unwrap_or(DEFAULT_TOMBSTONE_RETENTION)) {
        return Err(Error::retry(
            "reading the topic took over a quarter of its `delete.retention.ms`",
        ));
    }

    let mut output = ChunkWriter {
        pointer: Pointer::new(id, anchor, began.as_millisecond()),
        chunk_bytes: CHUNK_BYTES.min(appender.max_value_bytes() / 2).max(1),
        stream: Vec::new(),
        appender,
    };
    if let Err(error) = copy_entries(log, reader, base.as_ref(), &changes, &mut output).await {
        output.abandon().await;
        return Err(error);
    }
    let Pointer { entries, bytes, .. } = output.finish(old_records).await?;
    debug!(topic = log.partition.name(), anchor, entries, bytes, "stored a snapshot");
    Ok(())
}

/// Writes all chunks: the unchanged entries of `base`, and then the `changes`.
async fn copy_entries(
    log: &Log,
    reader: &mut dyn Reader,
    base: Option<&Pointer>,
    changes: &Changes,
    output: &mut ChunkWriter,
) -> Result<()> {
    let mut has_foreign = changes.has_foreign;
    if let Some(base) = base {
        let mut snapshot = SnapshotReader::open(log, reader, base).await?;
        while let Some(entries) = snapshot.next_chunk(reader).await? {
            for (key, value) in entries.into_iter().filter(|(key, _)| !changes.has(key)) {
                if changes.is_foreign(key, Some(value)) {
                    has_foreign = true;
                } else {
                    output.add(key, value).await?;
                }
            }
        }
    }
    for (key, value) in changes.values() {
        output.add(key, value).await?;
    }
    copy_slots(reader, changes, output.pointer.anchor, output).await?;
    // Other programs' records are left out. But a log that holds only such records must not look
    // like a new log, so an empty entry represents them.
    if has_foreign && output.pointer.entries == 0 {
        output.add(b"", b"").await?;
    }
    if output.stream.is_empty() { Ok(()) } else { output.write_chunk().await }
}

async fn usable(
    log: &Log,
    reader: &mut dyn Reader,
    base: Option<Pointer>,
) -> Result<Option<Pointer>> {
    let Some(base) = base else { return Ok(None) };
    let opened = SnapshotReader::open(log, reader, &base).await.map(drop);
    ReadError::unless_unusable(opened.map(|()| base))
}

/// Reads the changes from `base` up to `anchor`. Also returns the keys of earlier snapshots'
/// records in that range, so that they can be deleted.
async fn read_changes(
    reader: &mut dyn Reader,
    base: Option<&Pointer>,
    anchor: i64,
    filter: Option<EntryFilter>,
) -> Result<(Changes, BTreeSet<String>)> {
    let start = base.map_or(Start::Beginning, |base| Start::Offset(base.anchor));
    reader.seek(start, Selection::Entries(None));
    let (mut changes, mut old_records, mut end) = (Changes::new(filter), BTreeSet::new(), 0);
    while end <= anchor {
        let run = reader.next().await?;
        end = end.max(run.end);
        for (offset, entry) in run.entries.into_iter().take_while(|(offset, _)| *offset < anchor) {
            changes.add(offset, entry);
        }
        let records = run.snapshot_records.into_iter().take_while(|(offset, _)| *offset <= anchor);
        for (_, Entry { key, value, .. }) in
            records.filter(|(_, record)| !is_pointer_key(&record.key))
        {
            let key = String::from_utf8_lossy(&key).into_owned();
            if value.is_some() {
                old_records.insert(key);
            } else {
                old_records.remove(&key);
            }
        }
    }
    Ok((changes, old_records))
}

/// Reads the log a second time, for the values that `changes` did not keep. If compaction has
/// removed such a value meanwhile, a record after the anchor replaced it, and a load reads that
/// record.
async fn copy_slots(
    reader: &mut dyn Reader,
    changes: &Changes,
    anchor: i64,
    output: &mut ChunkWriter,
) -> Result<()> {
    let Some(mut end) = changes.first_slot_offset() else { return Ok(()) };
    reader.seek(Start::Offset(end), Selection::Entries(None));
    while end <= anchor {
        let run = reader.next().await?;
        end = end.max(run.end);
        for (offset, Entry { key, value, .. }) in run.entries {
            if let Some(value) = value
                && offset < anchor
                && changes.is_newest_of_slot(offset, &key)
            {
                output.add(&key, &value).await?;
            }
        }
    }
    Ok(())
}

/// Splits a stream of entries into chunks, and writes the chunks.
struct ChunkWriter {
    appender: Box<dyn Appender>,
    pointer: Pointer,
    chunk_bytes: usize,
    /// The bytes that are not in a chunk yet.
    stream: Vec<u8>,
}

impl ChunkWriter {
    async fn add(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        encode_entry(key, value, &mut self.stream);
        self.pointer.entries += 1;
        while self.stream.len() >= self.chunk_bytes {
            self.write_chunk().await?;
        }
        Ok(())
    }

    async fn write_chunk(&mut self) -> Result<()> {
        let rest = self.stream.split_off(self.chunk_bytes.min(self.stream.len()));
        let part = std::mem::replace(&mut self.stream, rest);
        let key = chunk_key(self.pointer.id, self.pointer.chunks);
        let chunk = self.pointer.encode_chunk(&part);
        let write = vec![(key, Some(chunk))];
        // Retry once, so that a leader change does not waste minutes of work. Readers skip a
        // duplicate chunk.
        match self.appender.append(write.clone()).await {
            Ok(_) => Ok(()),
            Err(_) => self.appender.append(write).await.map(drop),
        }
    }

    /// Deletes the chunks that were written so far. If that fails too, the next complete snapshot
    /// deletes them.
    async fn abandon(mut self) {
        let Pointer { id, chunks, .. } = self.pointer;
        let deletions = (0..chunks).map(|index| (chunk_key(id, index), None));
        let _ = self.appender.append(deletions.collect()).await;
    }

    /// Writes the pointer, and then deletes the records of earlier snapshots.
    async fn finish(mut self, old_records: BTreeSet<String>) -> Result<Pointer> {
        let deletions = old_records.into_iter().map(|key| (key, None));
        self.appender
            .append([self.pointer.encode()].into_iter().chain(deletions).collect())
            .await?;
        Ok(self.pointer)
    }
}
