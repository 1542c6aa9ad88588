//! The unit of data.

use std::sync::Arc;

use bytes::Bytes;

use crate::TimeFields;

/// One record. Its parts may be slices of the page that it came in. For a transform, key and value
/// are [`Payload`](crate::Payload)s.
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
    /// The partition to write to, if not the one that the key picks.
    pub partition: Option<i32>,
    /// The topic to write to, if not the sink's own.
    pub topic: Option<Arc<str>>,
    /// Where the record lies in its split.
    pub origin: Origin,
    /// For a sink: the numbers in the value that are known to be times.
    #[doc(hidden)]
    pub times: TimeFields,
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
            times: TimeFields::default(),
        }
    }

    /// The same record, with `convert` applied to its key and its value.
    pub fn map<W>(self, convert: impl Fn(V) -> W) -> Record<W> {
        let Self { key, value, headers, timestamp, partition, topic, origin, times } = self;
        let (key, value) = (key.map(&convert), value.map(&convert));
        Record { key, value, headers, timestamp, partition, topic, origin, times }
    }
}

impl Record {
    /// The bytes of its key, value and headers.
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
    /// The source's own name for the place, as text: a sequence number, an offset, a line.
    pub offset: Bytes,
    /// Which of several records at `offset` this is, from 0.
    pub part: Option<u32>,
}

impl Origin {
    /// An origin from its parts.
    pub fn new(offset: Bytes, part: Option<u32>) -> Self {
        Self { offset, part }
    }
}

/// A record that cannot be delivered. It becomes a dead letter; where there are none, the runtime
/// commits what precedes it and stops the task.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Rejected {
    /// The record.
    pub record: Record,
    /// What is wrong with it and what the operator can do. The runtime adds split and position.
    pub reason: String,
}

impl Rejected {
    /// Rejects `record` for `reason`.
    pub fn new(record: Record, reason: impl Into<String>) -> Self {
        Self { record, reason: reason.into() }
    }
}
