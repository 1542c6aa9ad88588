//! Reads one split: the unread lines of its rotated files, oldest first, and then of its live file.
//! All calls block.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use shardgate_api::{Batch, Error, Result};
use tracing::warn;

use super::config::{OnDataLoss, Settings};
use super::content::{Content, Fit};
use super::folder::{FileState, Folder, Member, hash_of, state_of};
use super::matching::{self, Marked, Matcher, by_content, by_succession};
use super::page::{self, Page, Reading};
use super::position::{FileId, Mark, Position};

/// How long a closed file must be unchanged before its last line counts as finished.
const QUIET: Duration = Duration::from_secs(2);

/// The same for a file whose writer may open it again for each part of a line, or cannot be seen.
const LONG_QUIET: Duration = Duration::from_secs(60);

/// The most that a position keeps of a line that rotation has cut in two.
const MAX_CARRY_BYTES: u64 = 64 << 10;

/// What to do next.
pub(super) enum Step {
    LookAgain,
    Read,
    /// Read again, with more room.
    NeedsRoom,
    Lines {
        batch: Box<Batch<Position>>,
        is_caught_up: bool,
    },
    Idle,
}

/// Why a look or a read has stopped.
enum Stop {
    Io(io::Error),
    Other(Error),
}

impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

/// A file in which no line was complete when it was last read.
struct Exhausted {
    state: FileState,
    since: Instant,
    /// The offset of its end, if an unfinished line comes before that.
    tail_end: Option<u64>,
    /// Whether a writer has had it open in this state.
    was_open: bool,
}

pub(super) struct Log {
    folder: Arc<Folder>,
    name: Arc<str>,
    at: Position,
    /// The position that the runtime has.
    reported: Option<Position>,
    must_rewind: bool,
    /// The file of the current mark. It can still be read when it is deleted or moved away.
    open: Option<Content>,
    is_live: bool,
    /// Whether the last look found unread lines in another file too.
    has_next: bool,
    /// Whether the open file is read on without a look at the others.
    has_backlog: bool,
    finished_at: Option<u64>,
    matcher: Matcher,
    exhausted: HashMap<FileId, Exhausted>,
    has_grown: bool,
    has_warned: bool,
}

/// The files that the marks of a position belong to.
struct Survey {
    current: Option<Marked>,
    others: Vec<Marked>,
    /// The marks of `others` that have no file.
    orphans: Vec<Mark>,
    /// The files that have no mark.
    unmarked: Vec<Member>,
}

/// Fails unless losses are accepted. `way_on` says what accepting this one does.
fn report_loss(settings: &Settings, file: &Path, cause: &str, way_on: &str) -> Result<()> {
    if settings.on_data_loss == OnDataLoss::Fail {
        let file = file.display();
        return Err(Error::fail(format!("{file} {cause}. {way_on}, set `on_data_loss: continue`")));
    }
    warn!(?file, "the file {cause}; going on");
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

    /// Chooses the file to read next.
    pub(super) fn look(&mut self) -> Result<Step> {
        if self.has_backlog {
            return Ok(Step::Read);
        }
        let looked = self.try_look();
        self.explain(looked)
    }

    /// Reads up to `room` bytes of that file.
    pub(super) fn read(&mut self, room: usize) -> Result<Step> {
        let read = self.try_read(room);
        self.explain(read)
    }

    fn explain(&self, outcome: Result<Step, Stop>) -> Result<Step> {
        let path = self.open.as_ref().map_or(&self.folder.settings.path, |open| &open.path);
        match outcome {
            Ok(step) => Ok(step),
            Err(Stop::Other(error)) => Err(error),
            // A rotation is under way.
            Err(Stop::Io(error)) if error.kind() == ErrorKind::Interrupted => {
                std::thread::sleep(Duration::from_millis(20));
                Ok(Step::LookAgain)
            }
            Err(Stop::Io(error)) => Err(super::unreadable(path, &error)),
        }
    }

    fn try_look(&mut self) -> Result<Step, Stop> {
        let mut survey = self.survey(self.folder.members(&self.name, false)?)?;
        let is_simple = survey.orphans.is_empty()
            && match &survey.current {
                Some(current) => {
                    survey.unmarked.is_empty()
                        && (current.mark.offset > 0 || current.member.state.0 == 0)
                }
                None => self.at.current.offset == 0 && self.reported.is_none(),
            };
        if !is_simple {
            survey = self.survey(self.settled_members(&survey)?)?;
        }
        let has_content = self.at.current.offset > 0
            || self
                .open
                .as_ref()
                .is_some_and(|open| open.metadata().is_ok_and(|found| found.len() > 0));
        if survey.current.is_none()
            && has_content
            && let Some(step) = self.find_current(&mut survey)?
        {
            return Ok(step);
        }
        let files = self.mark_the_rest(survey)?;
        self.choose(files)
    }

    /// The files as two listings in a row show them, since one can miss a file that is being renamed.
    fn settled_members(&self, last: &Survey) -> Result<Vec<Member>, Stop> {
        let is_empty = last.current.is_none() && last.others.is_empty() && last.unmarked.is_empty();
        // The files of a split that is gone are looked for only in the shared listing.
        if is_empty && self.open.is_none() {
            return Ok(Vec::new());
        }
        let (first, second) =
            (self.folder.members(&self.name, true)?, self.folder.members(&self.name, true)?);
        let names = |members: &[Member]| {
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

    /// Matches the marks by identity alone.
    fn survey(&mut self, mut members: Vec<Member>) -> Result<Survey, Stop> {
        members.iter().try_for_each(|member| self.folder.settings.check_allowed(&member.path))?;
        self.matcher.retain(&members);
        let open = self.at.current.file;
        self.exhausted
            .retain(|id, _| Some(*id) == open || members.iter().any(|member| member.id == *id));
        matching::remove_twins(&mut members);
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
        Ok(Survey { current, others, orphans, unmarked: members })
    }

    /// Looks for the current file, which no longer has its identity. Returns the next step if that
    /// does not depend on the other files.
    fn find_current(&mut self, survey: &mut Survey) -> Result<Option<Step>, Stop> {
        let mark = self.at.current;
        let live = survey.unmarked.iter().find(|member| member.is_live).cloned();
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
                // It was moved out of the folder, and its writer has not switched to the new file yet.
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

        let members = &mut survey.unmarked;
        // Format 1 knew a file by its name.
        let mut found = by_content(&mark, members, |member| member.is_live == mark.file.is_none())?;
        if found.is_none() {
            found = by_content(&mark, members, |member| member.is_live != mark.file.is_none())?;
        }
        if found.is_none() && (is_intact || is_truncated && self.open.is_some()) {
            found = by_succession(&mark, members, true)?;
        }
        self.at.is_copied |= is_truncated && found.is_some();
        if found.is_some() {
            survey.current = found;
            return Ok(None);
        }
        if members.is_empty() && survey.others.is_empty() {
            // It is resumed if it comes back.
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
                "To read whatever has that name from its beginning",
            )?;
        }
        Ok(None)
    }

    /// Whether `live` is a new file, and not an edited version of the open one, whose lines it would repeat.
    fn is_other_file(&self, live: Option<&Member>) -> io::Result<bool> {
        let (Some(live), Some(open), mark) = (live, &self.open, &self.at.current) else {
            return Ok(true);
        };
        let mut new = matching::open(live)?;
        let resembles = new.head()? == mark.head && mark.head.is_some()
            || new.check_at(mark.offset)? == mark.check
            || new.end_mark()?.check == mark.check;
        Ok(open.metadata()?.nlink() > 0 || !resembles)
    }

    /// Gives every file a mark, or leaves it out. The current one comes first, if there is one.
    fn mark_the_rest(&mut self, survey: Survey) -> Result<Vec<Marked>, Stop> {
        let Survey { current, others, mut orphans, mut unmarked } = survey;
        // All files have a new identity after their folder was copied.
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
            // A position of format 1, or a typed one, does not list the files that came before it.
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
        // If the live file was truncated since it was matched, its copy has just passed for a new file.
        if let Some(live) = files.iter().find(|file| file.member.is_live && file.mark.offset > 0)
            && has_unmarked
            && matching::open(&live.member)?.fit(&live.mark, false)? == Fit::None
        {
            return Err(io::Error::from(ErrorKind::Interrupted).into());
        }
        Ok(files)
    }

    fn may_be_copy(&self, live: Option<&Member>, member: &Member) -> io::Result<bool> {
        live.map_or(Ok(false), |live| matching::is_copy_of(live, member))
    }

    /// Makes the oldest file with unread lines the current one, or else the live file.
    fn choose(&mut self, mut files: Vec<Marked>) -> Result<Step, Stop> {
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
            true => self.hand_on(Batch::empty()),
        })
    }

    /// `None` if reading the file would yield nothing. Otherwise where it ends, if its last line is finished.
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
            (Some(false), None) if self.has_grown && !last.was_open => quiet >= LONG_QUIET,
            (Some(false), None) => quiet >= QUIET,
            (None, None) if !member.is_live => quiet >= LONG_QUIET,
            (None, None) => {
                if quiet >= LONG_QUIET && !std::mem::replace(&mut self.has_warned, true) {
                    warn!(file = ?member.path, "the last line has no line break, and only the file's owner \
                        can tell whether it is finished. To take such lines, set `last_line_after`");
                }
                false
            }
        };
        Ok(is_finished.then_some(Some(end)))
    }

    fn try_read(&mut self, room: usize) -> Result<Step, Stop> {
        let Some(content) = &mut self.open else { return Ok(Step::LookAgain) };
        if let Some(what) = content.obstacle() {
            let path = content.path.display();
            return Err(Error::fail(format!("{path} is {what}, or add it to `exclude`")).into());
        }
        let found = content.metadata()?;
        let (id, split) = (FileId::of(&found), hash_of(&self.name));
        let reading = Reading { content, at: &mut self.at, split, finished_at: self.finished_at };
        let page = reading.read(room)?;
        self.has_backlog = false;
        match page {
            Page::NeedsRoom => Ok(Step::NeedsRoom),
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
                Ok(self.hand_on(*batch))
            }
            Page::End(left) => self.reach_end(id, state_of(&found), left),
        }
    }

    /// Deals with the `left` bytes at the end of the open file, which make no whole line.
    fn reach_end(&mut self, id: FileId, state: FileState, left: u64) -> Result<Step, Stop> {
        let Some(content) = &mut self.open else { return Ok(Step::LookAgain) };
        let (offset, is_whole) = (self.at.current.offset, !content.is_cut_off());
        // In a log that is copied, the next file has the rest of the line.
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
            // The live file must be read for the carry's sake, even if it has not changed.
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
        // A last line that was offered as finished and not taken is only a byte order mark.
        let tail_end = Some(offset + left).filter(|end| has_tail && self.finished_at != Some(*end));
        self.note_exhausted(id, state, tail_end);
        Ok(Step::LookAgain)
    }

    fn note_exhausted(&mut self, id: FileId, state: FileState, tail_end: Option<u64>) {
        self.exhausted
            .insert(id, Exhausted { state, since: Instant::now(), tail_end, was_open: false });
    }

    fn hand_on(&mut self, mut batch: Batch<Position>) -> Step {
        self.folder.contexts.note(hash_of(&self.name), &self.at);
        batch.position = Some(self.at.clone());
        self.reported.clone_from(&batch.position);
        Step::Lines { batch: Box::new(batch), is_caught_up: !self.has_backlog && !self.has_next }
    }
}
