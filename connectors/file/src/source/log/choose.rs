//! Chooses which of a split's files to read next, after any rotation since the last look.

use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use shardgate_api::{Batch, Error, Result};
use tracing::warn;

use super::{Exhausted, Log, LogError, Step, report_loss};
use crate::source::config::Settings;
use crate::source::content::Fit;
use crate::source::folder::{SplitFile, state_of};
use crate::source::matching::{self, Marked, by_content, by_succession};
use crate::source::page;
use crate::source::position::{FileId, Mark};

/// How long a closed file must be unchanged before its last line counts as finished.
const QUIET_PERIOD: Duration = Duration::from_secs(2);

/// Replaces [`QUIET_PERIOD`] if the writer may reopen the file for each part of a line, or cannot be
/// detected.
const LONG_QUIET_PERIOD: Duration = Duration::from_secs(60);

/// The result of matching a position's marks to the split's files.
struct MatchedFiles {
    current: Option<Marked>,
    others: Vec<Marked>,
    /// The marks of `others` that have no file.
    orphans: Vec<Mark>,
    /// The files that have no mark.
    unmarked: Vec<SplitFile>,
}

impl Log {
    /// Chooses the file to read next.
    pub(in crate::source) fn look(&mut self) -> Result<Step> {
        if self.has_backlog {
            return Ok(Step::Read);
        }
        let looked = self.try_look();
        self.resolve_error(looked)
    }

    fn try_look(&mut self) -> Result<Step, LogError> {
        let mut matched = self.match_by_id(self.folder.members(&self.name, false)?)?;
        let is_simple = matched.orphans.is_empty()
            && match &matched.current {
                Some(current) => {
                    matched.unmarked.is_empty()
                        && (current.mark.offset > 0 || current.member.state.0 == 0)
                }
                None => self.at.current.offset == 0 && self.reported.is_none(),
            };
        if !is_simple {
            matched = self.match_by_id(self.settled_members(&matched)?)?;
        }
        let has_content = self.at.current.offset > 0
            || self
                .open
                .as_ref()
                .is_some_and(|open| open.metadata().is_ok_and(|found| found.len() > 0));
        if matched.current.is_none()
            && has_content
            && let Some(step) = self.find_current(&mut matched)?
        {
            return Ok(step);
        }
        let files = self.mark_the_rest(matched)?;
        self.choose(files)
    }

    /// Lists the split's files twice, and requires the same result, because a listing can miss a
    /// file that is being renamed.
    fn settled_members(&self, last: &MatchedFiles) -> Result<Vec<SplitFile>, LogError> {
        let is_empty = last.current.is_none() && last.others.is_empty() && last.unmarked.is_empty();
        // A split whose files are gone uses only the shared listing.
        if is_empty && self.open.is_none() {
            return Ok(Vec::new());
        }
        let (first, second) =
            (self.folder.members(&self.name, true)?, self.folder.members(&self.name, true)?);
        let names = |members: &[SplitFile]| {
            let mut names: Vec<_> =
                members.iter().map(|each| (each.name.clone(), each.id.0)).collect();
            names.sort();
            names
        };
        if names(&first) == names(&second) {
            Ok(second)
        } else {
            Err(io::Error::from(ErrorKind::Interrupted).into())
        }
    }

    /// Matches the position's marks to files by file id only.
    fn match_by_id(&mut self, mut members: Vec<SplitFile>) -> Result<MatchedFiles, LogError> {
        members.iter().try_for_each(|member| self.folder.settings.check_allowed(&member.path))?;
        self.matcher.retain(&members);
        let open = self.at.current.file;
        self.exhausted
            .retain(|id, _| Some(*id) == open || members.iter().any(|member| member.id == *id));
        matching::remove_compressed_duplicates(&mut members);
        let current = match members.iter().position(|member| Some(member.id) == open) {
            Some(index) if self.at.current.offset == 0 => {
                Some(Marked::unread(members.remove(index)))
            }
            _ => self.matcher.by_identity(&self.at.current, &mut members, true)?,
        };
        let (mut others, mut orphans) = (Vec::new(), Vec::new());
        for mark in self.at.others.iter().flatten() {
            match self.matcher.by_identity(mark, &mut members, false)? {
                Some(marked) => others.push(marked),
                None => orphans.push(*mark),
            }
        }
        Ok(MatchedFiles { current, others, orphans, unmarked: members })
    }

    /// Searches for the current file after matching by file id has failed. Returns the next step if
    /// that step does not depend on the other files.
    fn find_current(&mut self, matched: &mut MatchedFiles) -> Result<Option<Step>, LogError> {
        let mark = self.at.current;
        let live = matched.unmarked.iter().find(|member| member.is_live).cloned();
        let is_truncated = live.as_ref().is_some_and(|live| Some(live.id) == mark.file);
        let is_intact = match &mut self.open {
            Some(open) if !is_truncated => open.fit(&mark, false)? != Fit::None,
            _ => false,
        };
        if is_intact && let Some(open) = &self.open {
            let (found, has_writer) = (open.metadata()?, open.has_writer() == Some(true));
            match self
                .exhausted
                .get(&FileId::of(&found))
                .filter(|last| last.state == state_of(&found))
            {
                // The file was moved out of the folder, and its writer has not switched to the new
                // file yet.
                Some(_) if has_writer && found.nlink() > 0 => return Ok(Some(Step::Idle)),
                Some(Exhausted { tail_end: None, .. }) => {}
                Some(_) if has_writer => return Ok(Some(Step::Idle)),
                last => {
                    self.finished_at = last.and_then(|last| last.tail_end);
                    (self.is_live, self.has_next) = (false, true);
                    return Ok(Some(Step::Read));
                }
            }
        }

        let members = &mut matched.unmarked;
        // Format 1 identified a file by its name.
        let mut found = by_content(&mark, members, |member| member.is_live == mark.file.is_none())?;
        if found.is_none() {
            found = by_content(&mark, members, |member| member.is_live != mark.file.is_none())?;
        }
        if found.is_none() && (is_intact || is_truncated && self.open.is_some()) {
            found = by_succession(&mark, members, true)?;
        }
        self.at.is_copied |= is_truncated && found.is_some();
        if found.is_some() {
            matched.current = found;
            return Ok(None);
        }
        if members.is_empty() && matched.others.is_empty() {
            // Reading resumes if the file comes back.
            self.open.take_if(|open| open.metadata().is_ok_and(|found| found.nlink() == 0));
            return Ok(Some(Step::Idle));
        }
        if !(is_intact && self.is_other_file(live.as_ref())?) {
            let Settings { path, .. } = &self.folder.settings;
            let file = if path.is_dir() { path.join(&*self.name) } else { path.clone() };
            let cause = "was cut short or replaced, and no rotated copy of it was found";
            report_loss(
                &self.folder.settings,
                &file,
                cause,
                "To read the file that now has that name from its beginning",
            )?;
        }
        Ok(None)
    }

    /// Whether `live` is a new file. An edited version of the open file is not new, and reading it
    /// would repeat lines.
    fn is_other_file(&self, live: Option<&SplitFile>) -> io::Result<bool> {
        let (Some(live), Some(open), mark) = (live, &self.open, &self.at.current) else {
            return Ok(true);
        };
        let mut new = matching::open(live)?;
        let resembles = new.head()? == mark.head && mark.head.is_some()
            || new.check_at(mark.offset)? == mark.check
            || new.end_mark()?.check == mark.check;
        Ok(open.metadata()?.nlink() > 0 || !resembles)
    }

    /// Gives each remaining file a mark, or leaves the file out. The current file, if any, comes
    /// first in the result.
    fn mark_the_rest(&mut self, matched: MatchedFiles) -> Result<Vec<Marked>, LogError> {
        let MatchedFiles { current, others, mut orphans, mut unmarked } = matched;
        // Copying the folder gives every file a new id.
        let has_moved =
            current.as_ref().is_some_and(|current| current.mark.file != self.at.current.file)
                && others.is_empty();
        let mut files: Vec<_> = current.into_iter().chain(others).collect();
        if self.at.others.is_none() && !unmarked.is_empty() {
            orphans.extend(self.folder.old_marks_of_versions(&self.name));
        }
        for mark in orphans.iter().filter(|mark| mark.offset > 0) {
            let found =
                match by_content(mark, &mut unmarked, |member| has_moved || !member.is_live)? {
                    None if mark.file.is_some() => by_succession(mark, &mut unmarked, false)?,
                    found => found,
                };
            files.extend(found);
        }
        let live = files
            .iter()
            .map(|file| &file.member)
            .chain(&unmarked)
            .find(|member| member.is_live)
            .cloned();
        let resumed =
            files.first().map(|file| file.member.clone()).filter(|_| self.at.current.offset > 0);
        let has_unmarked = !unmarked.is_empty();
        for member in unmarked {
            let is_older =
                resumed.as_ref().is_none_or(|file| file.is_live || member.state.1 <= file.state.1);
            // A position of format 1, or one that an operator entered, does not list the files that
            // came before it.
            let is_history = self.at.others.is_none()
                && self.reported.is_some()
                && is_older
                && (!member.is_selected || self.must_rewind);
            if member.is_live {
                files.push(Marked::unread(member));
            } else if is_history
                || self.folder.settings.excludes(&member.name)
                    && !self.may_be_copy(live.as_ref(), &member)?
            {
                files.push(Marked::skipped(member)?);
            } else if !self.may_be_copy(live.as_ref(), &member)? {
                files.push(Marked::unread(member));
            }
        }
        // If the live file was truncated after it was matched, its copy has just been mistaken for
        // a new file.
        if let Some(live) = files.iter().find(|file| file.member.is_live && file.mark.offset > 0)
            && has_unmarked
            && matching::open(&live.member)?.fit(&live.mark, false)? == Fit::None
        {
            return Err(io::Error::from(ErrorKind::Interrupted).into());
        }
        Ok(files)
    }

    fn may_be_copy(&self, live: Option<&SplitFile>, member: &SplitFile) -> io::Result<bool> {
        live.map_or(Ok(false), |live| matching::is_copy_of(live, member))
    }

    /// Makes the oldest file with unread lines the current file. If there is none, chooses the live
    /// file.
    fn choose(&mut self, mut files: Vec<Marked>) -> Result<Step, LogError> {
        if std::mem::take(&mut self.must_rewind)
            && let Some(file) = files.first_mut()
        {
            self.at.current = file.mark;
            if file.is_finished || !page::rewind(&mut matching::open(&file.member)?, &mut self.at)?
            {
                return Err(Error::fail("the line is too long").into());
            }
            file.mark = self.at.current;
        }
        files.sort_by_key(|file| file.member.age_order());
        let mut unread = Vec::new();
        for (index, file) in files.iter().enumerate() {
            if let Some(finished_at) = self.has_unread(file)? {
                unread.push((index, finished_at));
            }
        }
        let Some(index) = unread.first().map(|(index, _)| *index).or(files.len().checked_sub(1))
        else {
            return Ok(Step::Idle);
        };
        let Marked { member, mut mark, is_finished } = files.remove(index);
        let is_open = self.open.is_some() && self.at.current.file == mark.file && mark.offset > 0;
        if unread.is_empty() && !self.folder.keeps_files_open() {
            self.open = None;
        } else if !is_open {
            self.open = Some(matching::open(&member)?);
        }
        if let Some(open) = self.open.as_mut().filter(|_| !is_finished && mark.offset > 0) {
            if mark.sum.is_none() {
                mark.sum = Some(open.sum_to(mark.offset)?.0);
            }
            if mark.head.is_none() {
                mark.head = open.head()?;
            }
        }
        self.folder.claim(&self.name, member.id);
        self.at.current = mark;
        self.at.others =
            Some(files.iter().map(Marked::dated_mark).filter(|mark| mark.offset > 0).collect());
        (self.is_live, self.has_next) = (member.is_live, unread.len() > 1);
        self.finished_at = unread.first().and_then(|(_, finished_at)| *finished_at);
        Ok(match unread.is_empty() {
            false => Step::Read,
            true if self.reported.as_ref() == Some(&self.at) => Step::Idle,
            true => self.emit(Batch::empty()),
        })
    }

    /// Returns `None` if reading the file would yield nothing. Otherwise, the inner value is the
    /// file's end offset if a last line without a line break now counts as finished.
    fn has_unread(&mut self, file: &Marked) -> io::Result<Option<Option<u64>>> {
        let Marked { member, is_finished, .. } = file;
        let Some(last) =
            self.exhausted.get_mut(&member.id).filter(|last| last.state == member.state)
        else {
            self.has_grown |= member.is_live && self.exhausted.contains_key(&member.id);
            return Ok((!is_finished).then_some(None));
        };
        let Some(end) = last.tail_end else { return Ok(None) };
        let age = member.state.1.and_then(|time| time.elapsed().ok()).unwrap_or_default();
        let quiet = age.max(last.since.elapsed());
        let has_writer = matching::open(member)?.has_writer();
        last.was_open |= has_writer == Some(true);
        let is_finished = match (has_writer, self.folder.settings.last_line_after) {
            (Some(true), _) => false,
            (Some(false), _) if !member.is_live => true,
            (_, Some(after)) => quiet >= after,
            (Some(false), None) if self.has_grown && !last.was_open => quiet >= LONG_QUIET_PERIOD,
            (Some(false), None) => quiet >= QUIET_PERIOD,
            (None, None) if !member.is_live => quiet >= LONG_QUIET_PERIOD,
            (None, None) => {
                if quiet >= LONG_QUIET_PERIOD && !std::mem::replace(&mut self.has_warned, true) {
                    warn!(file = ?member.path, "the last line has no line break, and only the file's owner \
                        can tell whether it is finished. To take such lines, set `last_line_after`");
                }
                false
            }
        };
        Ok(is_finished.then_some(Some(end)))
    }
}
