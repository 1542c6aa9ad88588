//! Offsets as operators import and export them.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use jiff::Timestamp;
use serde_json::Value;

use super::{Split, SplitId};

/// Where a split is read from.
#[derive(Clone, Debug, PartialEq)]
pub enum Place {
    /// From its stream's start, and without any state.
    Start,
    /// From this position of the source.
    At(Value),
    /// The split has ended, and is not read.
    End,
}

/// A split, and where it is read from.
#[derive(Clone, Debug, PartialEq)]
pub struct Offset {
    /// The split. In an edit of offsets, its stream may also be named by its first label.
    pub split: SplitId,
    /// Where it is read from.
    pub place: Place,
}

/// Another program's format for the offsets of a source, such as the KCL's lease table.
///
/// `shardgate offsets import` and `export` use it. Its methods must do no I/O.
pub trait OffsetFormat: Send + Sync {
    /// The value of `--format` that selects it.
    fn name(&self) -> &'static str;

    /// Converts `file` into offsets for the splits of `listing`. The error tells the operator what
    /// is wrong with the file.
    fn import(
        &self,
        file: &Value,
        listing: &[Split],
        options: &ImportOptions,
    ) -> Result<ImportedOffsets, String>;

    /// Returns the file for `splits`, and warnings for the operator. `epoch` is the flag `--epoch`.
    fn export(&self, splits: &[ExportedSplit], epoch: Option<u64>) -> (Value, Vec<String>);
}

/// The flags of `shardgate offsets import`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ImportOptions {
    /// Whether `--stream` has limited the listing. Offsets of other streams are then no error.
    pub is_narrowed: bool,
    /// `--start-time`: where the other program starts a split that has no position yet.
    pub start_time: Option<Timestamp>,
}

/// The offsets that were read from a file.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct ImportedOffsets {
    /// The splits' offsets.
    pub offsets: Vec<Offset>,
    /// By stream: the position at which its splits with [`Place::Start`] begin.
    pub starts: BTreeMap<String, Value>,
    /// Warnings for the operator.
    pub warnings: Vec<String>,
}

/// A split whose offset is exported.
#[derive(Clone, Debug)]
pub struct ExportedSplit {
    /// The split.
    pub split: SplitId,
    /// The names of its parents.
    pub parents: Vec<Arc<str>>,
    /// Its hash range, if it has one.
    pub range: Option<RangeInclusive<u128>>,
    /// Its own position or its stream's start. [`Place::Start`] is the oldest record.
    pub place: Place,
}
