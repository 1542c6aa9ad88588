//! Records that were set aside.

use serde_json::Value;

use crate::{Header, Record, SplitId};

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
