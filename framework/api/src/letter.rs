//! Records that were set aside.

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
    /// Its split.
    pub split: SplitId,
    /// The position just after it. `None` for one that a transform has made from its state.
    pub position: Option<Value>,
    /// What is wrong with it.
    pub reason: String,
    /// All of that and more as text, under the names of Kafka Connect's headers and our own.
    pub details: Vec<Header>,
}

impl DeadLetter {
    /// A letter without a position or details.
    pub fn new(record: Record, split: SplitId, reason: impl Into<String>) -> Self {
        Self { record, split, position: None, reason: reason.into(), details: Vec::new() }
    }
}

/// A dead letter as a store gives it back.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StoredLetter {
    /// Names a run of letters that become visible in the order of their numbers, such as a
    /// partition. A replay's progress is stored under it, so it must stay the same in later versions.
    pub shelf: String,
    /// Its place there. It may start over if the shelf is deleted and created again.
    pub number: i64,
    /// When it was written. It must be the same each time that it is read.
    pub written: Timestamp,
    /// Its key, value and own headers.
    pub record: Record,
    /// Its [`details`](DeadLetter::details).
    pub details: Vec<Header>,
}

impl StoredLetter {
    /// A letter without details.
    pub fn new(shelf: String, number: i64, written: Timestamp, record: Record) -> Self {
        Self { shelf, number, written, record, details: Vec::new() }
    }

    /// The text of one of its details.
    pub fn detail(&self, name: &str) -> Option<&str> {
        let detail = self.details.iter().rfind(|detail| &*detail.name == name)?;
        str::from_utf8(detail.value.as_ref()?).ok()
    }
}

/// Reads dead letters. Calls never overlap, and after an error or a cancelled call it is dropped.
#[async_trait]
pub trait LetterReader: Send {
    /// The next letter, or `None` after the last. Those of one shelf come in order and without a gap.
    async fn next(&mut self) -> Result<Option<StoredLetter>>;
}

/// A kind of place for dead letters.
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
    /// The key of a pipeline file that names it. A store puts a mistake in that name under this key.
    pub fn key(self) -> &'static str {
        match self {
            Self::Topic => "errors.dead_letter_topic",
            Self::Table => "errors.dead_letter_table",
            Self::Path => "errors.dead_letter_path",
        }
    }
}
