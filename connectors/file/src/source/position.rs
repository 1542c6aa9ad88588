//! The position of a split in its files. This is part of the stored format.

use std::collections::HashMap;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::sync::{Mutex, PoisonError};
use std::time::UNIX_EPOCH;

use serde::{Deserialize, Serialize};
use shardgate_api::Origin;

/// How many bytes before a mark its `check` covers.
pub(super) const CHECKED_BYTES: usize = 256;

/// How many recent positions are kept per split. They are needed for records that are still on
/// their way to the sink.
const POSITIONS_PER_SPLIT: usize = 4;

/// A file's inode and creation time, which a rename does not change. The creation time
/// distinguishes files that reuse an inode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct FileId(pub u64, u64);

impl FileId {
    pub(super) fn of(found: &Metadata) -> Self {
        let created = found.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        Self(found.ino(), created.map_or(0, |since| since.as_micros() as u64))
    }
}

/// How far one file has been read. All checksums are CRC-32.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Mark {
    pub offset: u64,
    /// The checksum of the last [`CHECKED_BYTES`] bytes before `offset`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub check: Option<u32>,
    /// The checksum of all bytes before `offset`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sum: Option<u32>,
    /// The checksum of the start of the first line.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub head: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file: Option<FileId>,
    /// The modification time in Unix seconds. Not set for the current file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub modified: Option<u64>,
}

/// The `check` of a mark that follows `before`.
pub(super) fn check_of(before: &[u8]) -> u32 {
    crc32fast::hash(&before[before.len().saturating_sub(CHECKED_BYTES)..])
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Stored", into = "Stored")]
pub(super) struct Position {
    /// The mark in the file that is being read.
    pub current: Mark,
    /// The number of bytes read from all files. It orders the log's records.
    pub total: u64,
    /// The marks in the log's other files. `None` in format 1, and in a position that an operator
    /// has entered.
    pub others: Option<Vec<Mark>>,
    /// Whether the log is rotated by copying and truncating, which can cut a line in two.
    pub is_copied: bool,
    /// The start of a line that rotation has cut in two. The current file has the rest.
    pub carry: Vec<u8>,
}

/// The stored form of a position. The current mark's fields are at the top level, as in format 1.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Stored {
    offset: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    check: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    sum: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    head: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    file: Option<FileId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    total: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    others: Option<Vec<Mark>>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_copied: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    carry: Vec<u8>,
}

impl From<Stored> for Position {
    fn from(stored: Stored) -> Self {
        let Stored { offset, check, sum, head, file, total, others, is_copied, carry } = stored;
        let current = Mark { offset, check, sum, head, file, modified: None };
        Self { current, total: total.unwrap_or(offset), others, is_copied, carry }
    }
}

impl From<Position> for Stored {
    fn from(Position { current, total, others, is_copied, carry }: Position) -> Self {
        let Mark { offset, check, sum, head, file, .. } = current;
        let total = (total != offset).then_some(total);
        Self { offset, check, sum, head, file, total, others, is_copied, carry }
    }
}

/// A record's origin is `TOTAL:CHECK:SUM:OFFSET:SPLIT`, where `SPLIT` is the hash of the split's
/// name. Format 1 had `OFFSET:CHECK`.
pub(super) fn origin(total: u64, mark: &Mark, split: u32) -> Origin {
    let (offset, check, sum) = (mark.offset, mark.check.unwrap_or(0), mark.sum.unwrap_or(0));
    Origin::new(format!("{total}:{check}:{sum}:{offset}:{split}").into(), None)
}

fn number_of(origin: &Origin, index: usize) -> Option<u64> {
    str::from_utf8(&origin.offset).ok()?.split(':').nth(index)?.parse().ok()
}

/// The number of bytes of all the split's files up to the end of the line.
pub(super) fn total_of(origin: &Origin) -> Option<u64> {
    number_of(origin, 0)
}

/// The offset in its own file at which the line ends.
pub(super) fn end_of_line(origin: &Origin) -> Option<u64> {
    number_of(origin, 3)
}

/// The recent positions of each split, by the hash of its name. They supply the parts of a position
/// that are too long for an origin.
#[derive(Default)]
pub(super) struct RecentPositions(Mutex<HashMap<u32, Vec<Position>>>);

/// The number of bytes that were read before the position's current file.
fn start_of(total: u64, offset: u64) -> u64 {
    total.wrapping_sub(offset)
}

impl RecentPositions {
    pub(super) fn note(&self, split: u32, position: &Position) {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let (recent, start) =
            (all.entry(split).or_default(), start_of(position.total, position.current.offset));
        recent.retain(|each| start_of(each.total, each.current.offset) != start);
        recent.insert(0, position.clone());
        recent.truncate(POSITIONS_PER_SPLIT);
    }

    pub(super) fn retain(&self, is_wanted: impl Fn(u32) -> bool) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).retain(|split, _| is_wanted(*split));
    }

    pub(super) fn position_after(&self, origin: &Origin) -> Option<Position> {
        let parts = str::from_utf8(&origin.offset).ok()?.split(':');
        let numbers: Vec<u64> = parts.map(|part| part.parse().ok()).collect::<Option<_>>()?;
        let (total, check, sum, offset, split) = match numbers[..] {
            [offset, check] => (offset, check, None, offset, None),
            [total, check, sum, offset, split] => {
                (total, check, Some(sum as u32), offset, Some(split as u32))
            }
            _ => return None,
        };
        let all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mut recent = split.and_then(|split| all.get(&split)).into_iter().flatten();
        let context = recent
            .find(|each| start_of(each.total, each.current.offset) == start_of(total, offset));
        let context = context.cloned().unwrap_or_default();
        let current = Mark { offset, check: Some(check as u32), sum, ..context.current };
        Some(Position { current, total, carry: Vec::new(), ..context })
    }
}
