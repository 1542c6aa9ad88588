//! Follows one split: first the unread lines of its rotated files, oldest first, and then its live
//! file.
//!
//! The caller alternates between [`Log::look`], which chooses a file, and [`Log::read`], which
//! reads that file. Both calls block.

mod choose;
mod read;

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use shardgate_api::{Batch, Error, Record, Result};
use tracing::warn;

use super::config::{OnDataLoss, Settings};
use super::content::Content;
use super::end::SplitEnd;
use super::folder::{FileState, Folder, hash_of};
use super::matching::Matcher;
use super::position::{FileId, Position, end_of_line};

/// What the caller of a [`Log`] must do next.
pub(super) enum Step {
    LookAgain,
    Read,
    /// Read again, with a larger byte limit.
    NeedsLargerRead,
    Lines {
        batch: Box<Batch<Position>>,
        is_caught_up: bool,
    },
    Idle,
}

/// Why choosing or reading a file failed.
enum LogError {
    Io(io::Error),
    Other(Error),
}

impl From<io::Error> for LogError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl From<Error> for LogError {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

/// A file that had no further complete line when it was last read.
struct Exhausted {
    state: FileState,
    since: Instant,
    /// The offset of the file's end, if the file ends in an unfinished line.
    tail_end: Option<u64>,
    /// Whether a writer was seen to have the file open since `state` last changed.
    was_open: bool,
}

/// The state of one split's reader. A log is a live file together with its rotated files.
pub(super) struct Log {
    folder: Arc<Folder>,
    name: Arc<str>,
    at: Position,
    /// The position that was last returned to the runtime.
    reported: Option<Position>,
    must_rewind: bool,
    /// The file of the current mark. An open file stays readable after it is deleted or moved away.
    open: Option<Content>,
    is_live: bool,
    /// Whether the last look also found unread lines in another file.
    has_next: bool,
    /// Whether the open file has more data, so that the next read needs no look at the other files.
    has_backlog: bool,
    finished_at: Option<u64>,
    matcher: Matcher,
    exhausted: HashMap<FileId, Exhausted>,
    has_grown: bool,
    has_warned: bool,
}

/// Fails unless `on_data_loss` is `continue`. `remedy` tells the operator what continuing would do.
fn report_loss(settings: &Settings, file: &Path, cause: &str, remedy: &str) -> Result<()> {
    if settings.on_data_loss == OnDataLoss::Fail {
        let file = file.display();
        return Err(Error::fail(format!("{file} {cause}. {remedy}, set `on_data_loss: continue`")));
    }
    warn!(?file, "the file {cause}; continuing");
    Ok(())
}

impl Log {
    pub(super) fn new(
        folder: Arc<Folder>,
        name: Arc<str>,
        position: Option<Position>,
        must_rewind: bool,
    ) -> Self {
        Self {
            at: position.clone().unwrap_or_default(),
            must_rewind: must_rewind && position.is_some(),
            reported: position,
            open: None,
            is_live: false,
            has_next: false,
            has_backlog: false,
            finished_at: None,
            matcher: Matcher::default(),
            exhausted: HashMap::new(),
            has_grown: false,
            has_warned: false,
            folder,
            name,
        }
    }

    fn resolve_error(&self, outcome: Result<Step, LogError>) -> Result<Step> {
        let path = self.open.as_ref().map_or(&self.folder.settings.path, |open| &open.path);
        match outcome {
            Ok(step) => Ok(step),
            Err(LogError::Other(error)) => Err(error),
            // A rotation is under way.
            Err(LogError::Io(error)) if error.kind() == ErrorKind::Interrupted => {
                std::thread::sleep(Duration::from_millis(20));
                Ok(Step::LookAgain)
            }
            Err(LogError::Io(error)) => Err(super::unreadable(path, error)),
        }
    }

    /// Cuts the batch that was just read at the end of a backfill.
    pub(super) fn stop_at(&self, end: &SplitEnd, batch: &mut Batch<Position>) -> Result<()> {
        // A batch has this time only if the split had no further line then. The cut may lower it.
        let caught_up_at = batch.read_through;
        let limit =
            end.limit(&self.at, self.is_live, self.open.as_ref().is_none_or(Content::is_plain));
        batch.stop_before(
            |record: &Record| end_of_line(&record.origin) > Some(limit),
            |origin| self.folder.position_after(origin),
        )?;
        // A last line without a line break is delivered after a while, unless it is still being written.
        let awaits_last_line =
            self.exhausted.values().any(|file| file.tail_end.is_some() && !file.was_open);
        batch.reaches_end_point |= caught_up_at >= Some(end.time) && !awaits_last_line;
        if awaits_last_line && self.has_warned && !batch.reaches_end_point {
            return Err(Error::fail(format!(
                "the backfill cannot finish, because the last line of {} has no line break. To take \
                 such a line, set `last_line_after`",
                self.name
            )));
        }
        batch.share_done = end.share_done(&self.at);
        Ok(())
    }

    fn emit(&mut self, mut batch: Batch<Position>) -> Step {
        self.folder.recent_positions.note(hash_of(&self.name), &self.at);
        batch.position = Some(self.at.clone());
        self.reported.clone_from(&batch.position);
        Step::Lines { batch: Box::new(batch), is_caught_up: !self.has_backlog && !self.has_next }
    }
}
