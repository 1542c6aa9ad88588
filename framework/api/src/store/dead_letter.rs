//! Dead letters: records that cannot be delivered, and how a store reads them back.

use async_trait::async_trait;
use jiff::Timestamp;
use serde_json::Value;

use crate::{Header, Record, Result, SplitId};

/// A record that cannot be delivered, with where it came from and why.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeadLetter {
    /// The record as it was before the transforms.
    pub record: Record,
    /// The split that the record came from.
    pub split: SplitId,
    /// The position just after the record. `None` if a transform created the record from its state.
    pub position: Option<Value>,
    /// Why the record cannot be delivered.
    pub reason: String,
    /// The fields above and further context as text, under Kafka Connect's header names and
    /// Shardgate's own.
    pub details: Vec<Header>,
}

impl DeadLetter {
    /// A dead letter without a position or details.
    pub fn new(record: Record, split: SplitId, reason: impl Into<String>) -> Self {
        Self { record, split, position: None, reason: reason.into(), details: Vec::new() }
    }
}

/// A dead letter as it is read back from a store.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StoredLetter {
    /// Names a sequence of dead letters that become visible in the order of their numbers, such as
    /// a partition. A replay's progress is stored under this name, so it must not change in later
    /// versions.
    pub shelf: String,
    /// The dead letter's number within its shelf. Numbers may restart if the shelf is deleted and
    /// created again.
    pub number: i64,
    /// When the dead letter was written. Every read must return the same time.
    pub written: Timestamp,
    /// The record's key, value and original headers.
    pub record: Record,
    /// See [`DeadLetter::details`].
    pub details: Vec<Header>,
}

impl StoredLetter {
    /// A stored dead letter without details.
    pub fn new(shelf: String, number: i64, written: Timestamp, record: Record) -> Self {
        Self { shelf, number, written, record, details: Vec::new() }
    }

    /// The text of the detail called `name`.
    pub fn detail(&self, name: &str) -> Option<&str> {
        let detail = self.details.iter().rfind(|detail| &*detail.name == name)?;
        str::from_utf8(detail.value.as_ref()?).ok()
    }
}

/// Reads the stored dead letters of a pipeline.
#[async_trait]
pub trait LetterReader: Send {
    /// Returns the next dead letter, or `None` after the last. The dead letters of one shelf must
    /// come in order and without gaps.
    ///
    /// Calls never overlap. Need not be cancel safe: the reader is dropped after an error or a
    /// cancelled call.
    async fn next(&mut self) -> Result<Option<StoredLetter>>;
}

/// The kind of dead-letter queue that a store has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LetterPlace {
    /// A topic.
    Topic,
    /// A table.
    Table,
    /// A local folder.
    Path,
}

impl LetterPlace {
    /// The pipeline key that configures this kind of queue. A store reports an invalid name under
    /// this key.
    pub fn key(self) -> &'static str {
        match self {
            Self::Topic => "errors.dead_letter_topic",
            Self::Table => "errors.dead_letter_table",
            Self::Path => "errors.dead_letter_path",
        }
    }
}
