//! Records, which flow from a source through the transforms to a sink.

mod annotations;
mod identity;
mod payload;

use std::sync::Arc;

use bytes::Bytes;

pub use self::annotations::Annotations;
pub use self::identity::{Identity, RecordId};
pub use self::payload::Payload;

/// One record. Its parts may be slices of the page that the source fetched. In a transform, the key
/// and the value are [`Payload`]s.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Record<V = Bytes> {
    /// The key. `None` differs from an empty key.
    pub key: Option<V>,
    /// The value. `None` is a tombstone.
    pub value: Option<V>,
    /// Headers in order. Names may repeat.
    pub headers: Vec<Header>,
    /// Milliseconds since the Unix epoch.
    pub timestamp: Option<i64>,
    /// The partition to write to. With `None`, the key decides.
    pub partition: Option<i32>,
    /// The topic to write to. With `None`, the sink's own topic is used.
    pub topic: Option<Arc<str>>,
    /// Where the record lies in its split.
    pub origin: Origin,
    /// The schemas of the key and the value. In a transform, each [`Payload`] has its own instead.
    pub annotations: Annotations,
    /// Set on the records that reach a sink that [needs it](crate::Sink::needs_identity).
    pub identity: Option<Box<Identity>>,
}

impl<V> Record<V> {
    /// A record with only a key and a value.
    pub fn new(key: Option<V>, value: Option<V>) -> Self {
        Self {
            key,
            value,
            headers: Vec::new(),
            timestamp: None,
            partition: None,
            topic: None,
            origin: Origin::default(),
            annotations: Annotations::default(),
            identity: None,
        }
    }

    /// The same record, with `convert` applied to its key and its value.
    pub fn map<W>(self, convert: impl Fn(V) -> W) -> Record<W> {
        let Self {
            key,
            value,
            headers,
            timestamp,
            partition,
            topic,
            origin,
            annotations,
            identity,
        } = self;
        let (key, value) = (key.map(&convert), value.map(&convert));
        Record { key, value, headers, timestamp, partition, topic, origin, annotations, identity }
    }
}

impl Record {
    /// The record as a transform sees it.
    pub fn into_payloads(self) -> Record<Payload> {
        let mut record = self.map(Payload::from);
        if !record.annotations.is_empty() {
            let schemas = [record.annotations.key_schema(), record.annotations.value_schema()];
            for (part, schema) in [&mut record.key, &mut record.value].into_iter().zip(schemas) {
                part.iter_mut().for_each(|payload| payload.restore_schema(schema));
            }
        }
        record
    }

    /// The record's [`identity`](Self::identity). The error is for a sink that has not asked for one.
    pub fn require_identity(&self) -> Result<Identity, String> {
        self.identity
            .as_deref()
            .copied()
            .ok_or_else(|| "it has no id, because the sink's `needs_identity` is false".into())
    }

    /// The total size of the key, the value and the headers, in bytes.
    pub fn size(&self) -> usize {
        let len = |part: &Option<Bytes>| part.as_ref().map_or(0, Bytes::len);
        let headers: usize = self.headers.iter().map(|h| h.name.len() + len(&h.value)).sum();
        len(&self.key) + len(&self.value) + headers
    }
}

/// A header of a [`Record`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Header {
    /// The name, shared between records.
    pub name: Arc<str>,
    /// The value.
    pub value: Option<Bytes>,
}

impl Header {
    /// A header from its parts.
    pub fn new(name: Arc<str>, value: Option<Bytes>) -> Self {
        Self { name, value }
    }
}

/// A record's place in its split. Reading the record again must yield the same origin.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Origin {
    /// The source's own identifier for the place, as text, such as an offset or a line number.
    pub offset: Bytes,
    /// The record's index, from 0, if several records share `offset`.
    pub part: Option<u32>,
}

impl Origin {
    /// An origin from its parts.
    pub fn new(offset: Bytes, part: Option<u32>) -> Self {
        Self { offset, part }
    }
}

/// A record that cannot be delivered. It becomes a dead letter. If the pipeline has no dead-letter
/// queue, the runtime commits the records before it and stops the task.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Rejected {
    /// The record.
    pub record: Record,
    /// What is wrong with the record, and what the operator can do. The runtime adds the split and
    /// the position.
    pub reason: String,
}

impl Rejected {
    /// Rejects `record` for `reason`.
    pub fn new(record: Record, reason: impl Into<String>) -> Self {
        Self { record, reason: reason.into() }
    }
}
