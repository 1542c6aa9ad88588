//! What a run of input has become: records to write, and records to set aside.

use std::sync::Arc;

use shardgate_api::{Bytes, Header, Payload, Record, Result};

/// About what a dead letter's own headers take.
pub(crate) const ENVELOPE_BYTES: usize = 1536;

/// What a dead letter is made from.
#[derive(Clone)]
pub(crate) struct Original {
    /// Its origin is empty if it was made from state, and so has no one place in the source.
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

pub(crate) struct Letter {
    pub original: Original,
    pub by: Rejecter,
    pub reason: String,
}

#[derive(Default)]
pub(crate) struct Output {
    pub records: Vec<Record>,
    /// One for each record, in case the sink rejects it. Empty if each is its own, or none is kept.
    pub originals: Vec<Original>,
    pub letters: Vec<Letter>,
    /// How many records were delivered or dropped on purpose.
    pub passed: usize,
    /// The memory of `records` and `letters`.
    pub bytes: usize,
    /// The memory of `originals`.
    pub original_bytes: usize,
}

/// A state of an [`Output`] to go back to.
#[derive(Clone, Copy)]
pub(crate) struct Mark([usize; 6]);

impl Output {
    /// Records that met no transform, and keep at least `retained` bytes alive.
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

    pub(crate) fn deliver(&mut self, record: Record, original: Option<&Original>) {
        self.bytes += memory(&record);
        self.records.push(record);
        if let Some(original) = original {
            self.original_bytes += memory(&original.record);
            self.originals.push(original.clone());
        }
    }

    pub(crate) fn set_aside(&mut self, original: Original, by: Rejecter, reason: String) {
        self.bytes += memory(&original.record) + ENVELOPE_BYTES;
        self.letters.push(Letter { original, by, reason });
    }

    pub(crate) fn mark(&self) -> Mark {
        let Self { records, originals, letters, passed, bytes, original_bytes } = self;
        Mark([records.len(), originals.len(), letters.len(), *passed, *bytes, *original_bytes])
    }

    pub(crate) fn undo(&mut self, mark: Mark) {
        let Mark([records, originals, letters, passed, bytes, original_bytes]) = mark;
        self.records.truncate(records);
        self.originals.truncate(originals);
        self.letters.truncate(letters);
        (self.passed, self.bytes, self.original_bytes) = (passed, bytes, original_bytes);
    }
}

/// The list that holds a record may be half empty.
fn memory(record: &Record) -> usize {
    let parts: usize = record.key.iter().chain(&record.value).map(Bytes::len).sum();
    parts + trimmings(record) + record.origin.offset.len() + 2 * size_of::<Record>()
}

/// The memory of a record's headers and topic, were nothing shared.
pub(crate) fn trimmings<V>(record: &Record<V>) -> usize {
    let header =
        |h: &Header| size_of::<Header>() + h.name.len() + h.value.as_ref().map_or(0, Bytes::len);
    record.headers.iter().map(header).sum::<usize>() + record.topic.as_deref().map_or(0, str::len)
}

/// A copy that keeps nothing else alive. A part of `record` may be a slice of a page, or of
/// something far larger that a transform has unpacked, and no budget would know.
pub(crate) fn detach(record: &mut Record<Payload>) -> Result<Record> {
    let copy = |bytes: &Bytes| Bytes::copy_from_slice(bytes);
    let part = |part: &mut Option<Payload>| part.as_mut().map(|p| p.bytes().map(copy)).transpose();
    let mut detached = Record::new(part(&mut record.key)?, part(&mut record.value)?);
    let header = |h: &Header| Header::new(Arc::clone(&h.name), h.value.as_ref().map(copy));
    detached.headers = record.headers.iter().map(header).collect();
    (detached.timestamp, detached.partition) = (record.timestamp, record.partition);
    (detached.topic, detached.origin) = (record.topic.clone(), record.origin.clone());
    detached.times = record.value.as_ref().map(Payload::times).unwrap_or_default();
    Ok(detached)
}
