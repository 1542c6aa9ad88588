//! What a record's bytes do not say.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::schema::Schema;

/// The schemas of a record's key and value, and whether it is a truncation. Most records have none of
/// these, so they take one pointer. The serialized form is stored in dead letters.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Annotations(Option<Arc<Contents>>);

#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
struct Contents {
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<Schema>,
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<Schema>,
    #[serde(rename = "truncate", skip_serializing_if = "std::ops::Not::not")]
    is_truncate: bool,
}

impl Annotations {
    /// Annotations with these schemas.
    pub fn new(key: Option<Schema>, value: Option<Schema>) -> Self {
        let has_schema = key.is_some() || value.is_some();
        Self(has_schema.then(|| Arc::new(Contents { key, value, is_truncate: false })))
    }

    /// Marks a record without a key and a value as a [truncation](Self::is_truncate).
    pub fn truncate() -> Self {
        Self(Some(Arc::new(Contents { is_truncate: true, ..Contents::default() })))
    }

    /// The key's schema. A key that is one string has no JSON quotes.
    pub fn key_schema(&self) -> Option<&Schema> {
        self.0.as_ref()?.key.as_ref()
    }

    /// The value's schema.
    pub fn value_schema(&self) -> Option<&Schema> {
        self.0.as_ref()?.value.as_ref()
    }

    /// Whether the record says that all rows of its topic's table were deleted.
    pub fn is_truncate(&self) -> bool {
        self.0.as_ref().is_some_and(|contents| contents.is_truncate)
    }

    /// Whether there is no annotation.
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// The approximate size in memory, in bytes, as if nothing were shared.
    pub fn memory(&self) -> usize {
        self.key_schema().into_iter().chain(self.value_schema()).map(Schema::memory).sum()
    }
}
