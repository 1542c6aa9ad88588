//! The output of the transforms: records for the sink, and rejected records for the dead-letter queue.

use std::sync::Arc;

use shardgate_api::{Annotations, Bytes, Header, Origin, Payload, Record, Result};

use crate::transform::arena::Arena;

/// The approximate size of the headers that a dead letter adds.
pub(crate) const ENVELOPE_BYTES: usize = 1536;

/// How many different annotations the records of one output can share.
const SHARED_ANNOTATIONS: usize = 16;

/// What a dead letter is made from.
#[derive(Clone)]
pub(crate) struct Original {
    /// Its origin is empty if it was made from state, because it then has no single place in the
    /// source.
    pub record: Record,
    /// The step that emitted or redacted it. `None` for a record as the source gave it.
    pub made_by: Option<usize>,
    /// Whether a transform chose its topic. Otherwise a replay asks the sink again.
    pub is_routed: bool,
}

impl Original {
    pub(crate) fn of_source(record: Record) -> Self {
        Self { record, made_by: None, is_routed: false }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Rejecter {
    Source,
    Step(usize),
    Sink,
}

pub(crate) struct RejectedRecord {
    pub original: Original,
    pub by: Rejecter,
    pub reason: String,
}

#[derive(Default)]
pub(crate) struct Output {
    pub records: Vec<Record>,
    /// The original of each record, in case the sink rejects it. Empty if the records are unchanged, or
    /// if the pipeline keeps no dead letters.
    pub originals: Vec<Original>,
    pub letters: Vec<RejectedRecord>,
    /// How many records were delivered or dropped on purpose.
    pub passed: usize,
    /// The memory of `records` and `letters`.
    pub bytes: usize,
    /// The memory of `originals`.
    pub original_bytes: usize,
    /// The latest different annotations, whose memory is counted already.
    annotations: Vec<Annotations>,
}

/// A point to which an [`Output`] can be rolled back.
#[derive(Clone, Copy)]
pub(crate) struct Mark([usize; 6]);

impl Output {
    /// Output of a pipeline without transforms. The records keep at least `retained` bytes in memory.
    pub(crate) fn untouched(records: Vec<Record>, retained: usize) -> Self {
        let payload = records.iter().map(Record::size).sum::<usize>().max(retained);
        let headers: usize = records.iter().map(|record| record.headers.capacity()).sum();
        let slots = headers * size_of::<Header>() + records.capacity() * size_of::<Record>();
        Self { passed: records.len(), bytes: payload + slots, records, ..Self::default() }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.records.is_empty() && self.letters.is_empty()
    }

    pub(crate) fn memory(&self) -> usize {
        self.bytes + self.original_bytes
    }

    /// Makes equal schemas share their memory, and counts that memory once.
    fn share(&mut self, annotations: &mut Annotations) {
        if annotations.is_empty() {
            return;
        }
        if let Some(known) = self.annotations.iter().rev().find(|known| *known == annotations) {
            return annotations.clone_from(known);
        }
        if self.annotations.len() == SHARED_ANNOTATIONS {
            self.annotations.remove(0);
        }
        self.bytes += annotations.memory();
        self.annotations.push(annotations.clone());
    }

    pub(crate) fn deliver(&mut self, mut record: Record, original: Option<&Original>) {
        self.share(&mut record.annotations);
        self.bytes += memory(&record);
        if let Some(original) = original {
            self.original_bytes += memory(&original.record);
            let mut original = original.clone();
            self.share(&mut original.record.annotations);
            original.record.identity.clone_from(&record.identity);
            self.originals.push(original);
        }
        self.records.push(record);
    }

    pub(crate) fn add_dead_letter(&mut self, original: Original, by: Rejecter, reason: String) {
        self.bytes +=
            memory(&original.record) + original.record.annotations.memory() + ENVELOPE_BYTES;
        self.letters.push(RejectedRecord { original, by, reason });
    }

    pub(crate) fn mark(&self) -> Mark {
        let Self { records, originals, letters, passed, bytes, original_bytes, .. } = self;
        Mark([records.len(), originals.len(), letters.len(), *passed, *bytes, *original_bytes])
    }

    pub(crate) fn undo(&mut self, mark: Mark) {
        let Mark([records, originals, letters, passed, bytes, original_bytes]) = mark;
        self.annotations.clear();
        self.records.truncate(records);
        self.originals.truncate(originals);
        self.letters.truncate(letters);
        (self.passed, self.bytes, self.original_bytes) = (passed, bytes, original_bytes);
    }
}

/// The memory of a record, allowing for a vector that is half empty.
fn memory(record: &Record) -> usize {
    let parts: usize = record.key.iter().chain(&record.value).map(Bytes::len).sum();
    let identity = record.identity.as_deref().map_or(0, size_of_val);
    parts
        + identity
        + metadata_memory(record)
        + record.origin.offset.len()
        + 2 * size_of::<Record>()
}

/// The memory of a record's headers and topic, counted as if they were not shared.
pub(crate) fn metadata_memory<V>(record: &Record<V>) -> usize {
    let header =
        |h: &Header| size_of::<Header>() + h.name.len() + h.value.as_ref().map_or(0, Bytes::len);
    record.headers.iter().map(header).sum::<usize>() + record.topic.as_deref().map_or(0, str::len)
}

/// Copies a record into buffers of its own. Its parts may be slices of a page, or of something much
/// larger that a transform has unpacked, which would stay in memory without counting against any
/// budget.
pub(crate) fn detach(record: &mut Record<Payload>) -> Result<Record> {
    // Serialize in place, so that the result is kept for a later step.
    for part in record.key.iter_mut().chain(&mut record.value) {
        part.bytes()?;
    }
    detach_into(record, &mut Arena::default())
}

/// Like [`detach`], for a record that shares the buffers of `arena` with the rest of its bundle.
pub(super) fn detach_into(record: &mut Record<Payload>, arena: &mut Arena) -> Result<Record> {
    let mut part =
        |part: &mut Option<Payload>| part.as_mut().map(|part| arena.copy_payload(part)).transpose();
    let mut detached = Record::new(part(&mut record.key)?, part(&mut record.value)?);
    let header =
        |h: &Header| Header::new(Arc::clone(&h.name), h.value.as_ref().map(|v| arena.copy(v)));
    detached.headers = record.headers.iter().map(header).collect();
    (detached.timestamp, detached.partition) = (record.timestamp, record.partition);
    detached.topic = record.topic.clone();
    detached.origin = Origin::new(arena.copy(&record.origin.offset), record.origin.part);
    let schema = |part: &Option<Payload>| part.as_ref()?.schema().cloned();
    detached.annotations = if record.annotations.is_truncate() {
        record.annotations.clone()
    } else {
        Annotations::new(schema(&record.key), schema(&record.value))
    };
    Ok(detached)
}
