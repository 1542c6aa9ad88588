//! What identifies a record to its destination.

use std::fmt;

/// A record's id and its place in time. Both are the same after any recovery, so a destination can
/// recognise a repeated or a late write. See [`Sink::needs_identity`](crate::Sink::needs_identity).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Identity {
    /// Differs from the id of every other record, also of other pipelines and of the records that a
    /// transform has made of the same one.
    ///
    /// What a transform has collected, such as a `batch`, keeps its id only if a recovery collects the
    /// same records again, up to the same place in the source. Different contents never share an id.
    pub id: RecordId,
    /// Higher than the version of every earlier record of the split and of the split's ancestors. Between
    /// other splits, versions follow the source's timestamps. It is below 2⁶³.
    ///
    /// A record without a timestamp takes the worker's clock instead, so a recovery raises its version.
    pub version: u64,
}

impl Identity {
    /// An identity from its parts.
    pub fn new(id: RecordId, version: u64) -> Self {
        Self { id, version }
    }
}

/// See [`Identity::id`]. It is displayed as 32 hexadecimal digits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RecordId(pub u128);

impl fmt::Display for RecordId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}
