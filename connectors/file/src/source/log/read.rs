//! Reads the chosen file, and handles an unfinished line at its end.

use std::time::Instant;

use shardgate_api::{Error, Result};

use super::{Exhausted, Log, LogError, Step, report_loss};
use crate::source::folder::{FileState, hash_of, state_of};
use crate::source::page::{Page, PageReader};
use crate::source::position::FileId;

/// The maximum size of a partial line that a position holds after rotation has cut the line in two.
const MAX_CARRY_BYTES: u64 = 64 << 10;

impl Log {
    /// Reads up to `max_bytes` bytes of the file that [`look`](Self::look) chose.
    pub(in crate::source) fn read(&mut self, max_bytes: usize) -> Result<Step> {
        let read = self.try_read(max_bytes);
        self.resolve_error(read)
    }

    fn try_read(&mut self, max_bytes: usize) -> Result<Step, LogError> {
        let Some(content) = &mut self.open else { return Ok(Step::LookAgain) };
        if let Some(what) = content.unreadable_reason() {
            let path = content.path.display();
            return Err(Error::fail(format!("{path} is {what}, or add it to `exclude`")).into());
        }
        let found = content.metadata()?;
        let (id, split) = (FileId::of(&found), hash_of(&self.name));
        let reading =
            PageReader { content, at: &mut self.at, split, finished_at: self.finished_at };
        let page = reading.read(max_bytes)?;
        self.has_backlog = false;
        match page {
            Page::NeedsLargerRead => Ok(Step::NeedsLargerRead),
            Page::Replaced => {
                self.matcher.forget(id);
                Ok(Step::LookAgain)
            }
            Page::Lines(batch) => {
                if self.at.current.head.is_none() {
                    self.at.current.head = content.head()?;
                }
                self.has_backlog = !content.is_plain() || self.at.current.offset < found.len();
                self.exhausted.remove(&id);
                if !self.has_backlog {
                    self.note_exhausted(id, state_of(&found), None);
                }
                Ok(self.emit(*batch))
            }
            Page::End(left) => self.reach_end(id, state_of(&found), left),
        }
    }

    /// Handles the `left` bytes at the end of the open file, which are not a complete line.
    fn reach_end(&mut self, id: FileId, state: FileState, left: u64) -> Result<Step, LogError> {
        let Some(content) = &mut self.open else { return Ok(Step::LookAgain) };
        let (offset, is_whole) = (self.at.current.offset, !content.is_cut_off());
        // If rotation copies and truncates the log, the next file has the rest of the line.
        let is_continued = self.at.is_copied && !self.is_live && is_whole;
        if is_continued && left > 0 {
            if self.at.carry.len() as u64 + left > MAX_CARRY_BYTES {
                let cause = format!(
                    "ends inside a line of more than {}KiB, which rotation has cut in two",
                    MAX_CARRY_BYTES >> 10
                );
                report_loss(
                    &self.folder.settings,
                    &content.path,
                    &cause,
                    "To go on with the rest of that line",
                )?;
                self.at.carry.clear();
            } else {
                self.at.carry.extend(content.read(offset, left as usize)?);
            }
            self.at.current = content.end_mark()?;
            // The live file must be read to complete the carried line, even if that file has not
            // changed.
            self.exhausted.clear();
        } else if !content.is_plain() && is_whole && left == 0 {
            self.at.current = content.end_mark()?;
        } else if !content.is_plain() && is_whole && self.finished_at.is_none() {
            self.finished_at = Some(offset + left);
            return Ok(Step::Read);
        }
        self.matcher.forget(id);
        let has_tail =
            !is_continued && is_whole && (left > 0 || !self.at.carry.is_empty() && self.is_live);
        // If a last line counted as finished and still was not read, it is only a byte order mark.
        let tail_end = Some(offset + left).filter(|end| has_tail && self.finished_at != Some(*end));
        self.note_exhausted(id, state, tail_end);
        Ok(Step::LookAgain)
    }

    fn note_exhausted(&mut self, id: FileId, state: FileState, tail_end: Option<u64>) {
        self.exhausted
            .insert(id, Exhausted { state, since: Instant::now(), tail_end, was_open: false });
    }
}
