//! Splits: the ordered pieces of a source.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

/// Names a split for good. It is the key of the split's checkpoint.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct SplitId {
    /// The stream, topic or folder that the split belongs to. One that was deleted and created
    /// again must get another identity, or it inherits the old one's positions.
    pub stream: Arc<str>,
    /// The split's name within the stream.
    pub name: Arc<str>,
}

impl SplitId {
    /// An id from its parts.
    pub fn new(stream: impl Into<Arc<str>>, name: impl Into<Arc<str>>) -> Self {
        Self { stream: stream.into(), name: name.into() }
    }
}

impl fmt::Display for SplitId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_number = self.name.bytes().all(|byte| byte.is_ascii_digit());
        match self.stream.strip_suffix(&*self.name) {
            Some(rest) if rest.is_empty() || rest.ends_with('/') => f.write_str(&self.stream),
            _ => write!(
                f,
                "{}{} of {}",
                if is_number { "split " } else { "" },
                self.name,
                self.stream
            ),
        }
    }
}

/// A shard, a partition or a file.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Split {
    /// Its id.
    pub id: SplitId,
    /// The names of the splits of the same stream that must end before this one is read.
    pub parents: Vec<Arc<str>>,
    /// A point on a ring that is cut into one equal arc per task. Every worker must compute the
    /// same point for the same split, in every version of the connector.
    pub placement: u32,
    /// How long the split keeps a record, if that is known and not for ever.
    pub retention: Option<Duration>,
    /// The hashes of its keys, for a split that has a part of all 128-bit numbers. It is only shown.
    pub range: Option<RangeInclusive<u128>>,
}

impl Split {
    /// A split without parents.
    pub fn new(id: SplitId, placement: u32) -> Self {
        Self { id, parents: Vec::new(), placement, retention: None, range: None }
    }
}
