//! Splits: the ordered pieces of a source.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

/// The permanent id of a split. It is the key of the split's checkpoint.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct SplitId {
    /// The stream, topic or folder that the split belongs to. A stream that is deleted and created
    /// again must get a different value here, or it inherits the old stream's positions.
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

/// An ordered piece of a source, such as a shard, a partition or a file.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Split {
    /// The split's id.
    pub id: SplitId,
    /// The names of the splits of the same stream that must end before this one is read.
    pub parents: Vec<Arc<str>>,
    /// Decides which task owns the split. It is a point on a ring that is cut into one equal arc
    /// per task. Every worker must compute the same point for the same split, in every version of
    /// the connector.
    pub placement: u32,
    /// How long the split keeps a record. `None` if that is unknown or unlimited.
    pub retention: Option<Duration>,
    /// The range of 128-bit key hashes that the split covers, if it has one. Used only for display.
    pub range: Option<RangeInclusive<u128>>,
}

impl Split {
    /// A split without parents.
    pub fn new(id: SplitId, placement: u32) -> Self {
        Self { id, parents: Vec::new(), placement, retention: None, range: None }
    }
}
