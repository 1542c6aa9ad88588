//! Resolves the `end` setting to the sizes of the files, and finds the limit for a file that is read.
//!
//! Rotation can give lines a new file id. When in doubt, a limit errs towards reading more.

use serde::Deserialize;
use serde_json::{Value, json};
use shardgate_api::config::{EndSetting, Moment};
use shardgate_api::{EndPoint, Error, Result, SplitId, Timestamp};

use super::folder::{Folder, SplitFile};
use super::position::{FileId, Position};

/// The details map each split's name to the ids and sizes of its files, with the live file last. An
/// end in the future has no details.
pub(super) fn resolve(folder: &Folder, end: EndSetting) -> Result<EndPoint> {
    let now = Timestamp::now();
    let time = end.0.resolve(now);
    if time > now {
        return Ok(EndPoint::new(time, Value::Null));
    }
    let mut details = json!({});
    for split in folder.splits()? {
        let modified_before = (end.0 != Moment::NOW).then_some(time);
        details[&*split.id.name] = json!(sizes(folder, &split.id, modified_before)?);
    }
    Ok(EndPoint::new(time, details))
}

/// A file that was modified at that time or later counts as empty.
fn sizes(
    folder: &Folder,
    split: &SplitId,
    modified_before: Option<Timestamp>,
) -> Result<Vec<(FileId, u64)>> {
    let size = |file: &SplitFile| {
        let modified = file.state.1.and_then(|time| Timestamp::try_from(time).ok());
        if modified_before.is_none() || modified < modified_before { file.state.0 } else { 0 }
    };
    Ok(folder.members(&split.name, false)?.iter().map(|file| (file.id, size(file))).collect())
}

/// Where one split stops.
pub(super) struct SplitEnd {
    pub time: Timestamp,
    /// Without sizes, the split stops when it is first caught up after `time`.
    sizes: Option<Vec<(FileId, u64)>>,
}

impl SplitEnd {
    /// Blocks.
    pub(super) fn new(folder: &Folder, end: &EndPoint, split: &SplitId) -> Result<Self> {
        let stored = Option::<Vec<_>>::deserialize(&end.details[&*split.name])
            .map_err(|error| Error::fail(format!("the stored end cannot be read: {error}")))?;
        let sizes = match stored {
            // The file is new, or was added to the pipeline later.
            None if !end.details.is_null() => Some(sizes(folder, split, Some(end.time))?),
            stored => stored,
        };
        Ok(Self { time: end.time, sizes })
    }

    /// Lines of the current file of `at` that end after this offset are past the end.
    pub(super) fn limit(&self, at: &Position, is_live: bool, is_plain: bool) -> u64 {
        let Some(sizes) = &self.sizes else { return u64::MAX };
        let Some((newest, newest_size)) = sizes.last() else { return 0 };
        let has_read_newest = at.others.iter().flatten().any(|mark| mark.file == Some(*newest));
        let size = match sizes.iter().find(|(id, _)| Some(*id) == at.current.file) {
            Some((_, size)) => *size,
            None if has_read_newest => 0,
            // Copying the folder gives every file a new id.
            None if is_live => *newest_size,
            // Rotation has copied or compressed an older file.
            None => u64::MAX,
        };
        // The size of a compressed file says nothing about the offsets of its lines.
        if is_plain || size == 0 { size } else { u64::MAX }
    }

    pub(super) fn share_done(&self, at: &Position) -> Option<f32> {
        let total = self.sizes.as_ref()?.iter().map(|(_, size)| *size as f32).sum::<f32>();
        Some(at.total as f32 / total)
    }
}
