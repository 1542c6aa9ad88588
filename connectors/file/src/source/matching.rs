//! Finds the file that each mark of a position now belongs to.
//!
//! Rotation renames, copies, truncates and compresses files. A mark belongs to the file with the
//! same id, if that file still holds the bytes that were read. Otherwise it belongs to another file
//! that holds those bytes.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use super::content::{Content, Fit};
use super::folder::{FileState, SplitFile, state_of};
use super::names::without_compression;
use super::position::{FileId, Mark};

/// Limits how often a changing file is compared in full, to this many bytes per second on average.
const VERIFIED_BYTES_PER_SECOND: u64 = 4 << 20;

/// A file, and how far it has been read.
#[derive(Clone)]
pub(super) struct Marked {
    pub member: SplitFile,
    pub mark: Mark,
    pub is_finished: bool,
}

impl Marked {
    pub(super) fn unread(member: SplitFile) -> Self {
        Self { mark: Mark { file: Some(member.id), ..Mark::default() }, member, is_finished: false }
    }

    /// Counts the whole file as read.
    pub(super) fn skipped(member: SplitFile) -> io::Result<Self> {
        let content = open(&member)?;
        Ok(Self { mark: content.end_mark()?, is_finished: !content.is_plain(), member })
    }

    /// The mark with the file's modification time, as stored in a position's `others`.
    pub(super) fn dated_mark(&self) -> Mark {
        Mark { modified: self.member.modified(), ..self.mark }
    }

    fn new(member: SplitFile, mark: &Mark, fit: Fit) -> Self {
        Self {
            mark: Mark { file: Some(member.id), modified: None, ..*mark },
            member,
            is_finished: fit == Fit::Finished,
        }
    }
}

/// Fails with `Interrupted` if a rotation has moved the file since it was listed.
pub(super) fn open(member: &SplitFile) -> io::Result<Content> {
    match Content::open(&member.path) {
        Ok(content) if FileId::of(&content.metadata()?) == member.id => Ok(content),
        Err(error) if error.kind() != ErrorKind::NotFound => {
            Err(io::Error::new(error.kind(), format!("{}: {error}", member.name)))
        }
        _ => Err(ErrorKind::Interrupted.into()),
    }
}

/// Remembers which files were compared, so that an idle file is not read.
#[derive(Default)]
pub(super) struct Matcher {
    /// The state in which each file was last found to fit its mark.
    verified: HashMap<FileId, (FileState, Fit)>,
    /// The earliest time for the next full comparison.
    next_thorough: Option<Instant>,
}

impl Matcher {
    /// Removes and returns the member with the mark's file id, if that file still holds the bytes
    /// that were read.
    pub(super) fn by_identity(
        &mut self,
        mark: &Mark,
        members: &mut Vec<SplitFile>,
        is_current: bool,
    ) -> io::Result<Option<Marked>> {
        let Some(index) = members.iter().position(|member| Some(member.id) == mark.file) else {
            return Ok(None);
        };
        let member = &members[index];
        let fit = match self.verified.get(&member.id) {
            Some((state, fit)) if *state == member.state => *fit,
            _ => {
                let is_thorough =
                    is_current && self.next_thorough.is_none_or(|due| due <= Instant::now());
                let mut content = open(member)?;
                let fit = content.fit(mark, is_thorough)?;
                if is_thorough && fit != Fit::None {
                    let pause =
                        Duration::from_millis(mark.offset / (VERIFIED_BYTES_PER_SECOND / 1000));
                    self.next_thorough = Some(Instant::now() + pause);
                }
                let is_unchanged = state_of(&content.metadata()?) == member.state;
                if (is_thorough || !is_current) && is_unchanged && fit != Fit::None {
                    self.verified.insert(member.id, (member.state, fit));
                }
                fit
            }
        };
        Ok((fit != Fit::None).then(|| Marked::new(members.remove(index), mark, fit)))
    }

    /// Forgets the last comparison of `file`. Call this when the file's mark has changed.
    pub(super) fn forget(&mut self, file: FileId) {
        self.verified.remove(&file);
    }

    pub(super) fn retain(&mut self, members: &[SplitFile]) {
        self.verified.retain(|id, _| members.iter().any(|member| member.id == *id));
    }
}

/// Removes and returns the first member that is `eligible` and holds the bytes that were read.
pub(super) fn by_content(
    mark: &Mark,
    members: &mut Vec<SplitFile>,
    eligible: impl Fn(&SplitFile) -> bool,
) -> io::Result<Option<Marked>> {
    for index in (0..members.len()).filter(|index| eligible(&members[*index])) {
        match open(&members[index])?.fit(mark, true) {
            Ok(Fit::None) => {}
            Ok(fit) => return Ok(Some(Marked::new(members.remove(index), mark, fit))),
            // A damaged gzip file is reported when it is read.
            Err(error)
                if [ErrorKind::InvalidInput, ErrorKind::InvalidData].contains(&error.kind()) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(None)
}

/// Removes and returns the rotated file that must be the successor of a fully read file that is
/// gone.
///
/// This covers two cases in which content cannot prove the match. A copy lacks the lines that were
/// written between copying and truncating. A file that is compressed with anything but gzip cannot
/// be read.
pub(super) fn by_succession(
    mark: &Mark,
    members: &mut Vec<SplitFile>,
    may_be_shorter: bool,
) -> io::Result<Option<Marked>> {
    for index in (0..members.len()).filter(|index| !members[*index].is_live) {
        let mut content = open(&members[index])?;
        let is_shorter_copy = may_be_shorter
            && content.unreadable_reason().is_none()
            && mark.head.is_some()
            && content.head()? == mark.head
            && content.check_at(mark.offset)?.is_none();
        // Compression preserves the modification time, so a newer file has different lines.
        let is_newer = mark.modified.is_some_and(|time| members[index].modified() > Some(time));
        if is_shorter_copy || content.unreadable_reason().is_some() && !is_newer {
            return Marked::skipped(members.remove(index)).map(Some);
        }
    }
    Ok(None)
}

/// Removes each compressed file whose original still exists, because the compression may be
/// unfinished.
pub(super) fn remove_compressed_duplicates(members: &mut Vec<SplitFile>) {
    let rotated: Vec<_> =
        members.iter().filter(|each| !each.is_live).map(|each| each.name.clone()).collect();
    members.retain(|member| {
        let plain = without_compression(&member.name);
        member.is_live || plain == &*member.name || rotated.iter().all(|name| **name != *plain)
    });
}

/// Whether `member` holds only the beginning of the live file, as between copying and truncating.
pub(super) fn is_copy_of(live: &SplitFile, member: &SplitFile) -> io::Result<bool> {
    let (mut original, mut copy) = (open(live)?, open(member)?);
    if copy.unreadable_reason().is_some()
        || copy.head()?.is_some_and(|head| original.head().is_ok_and(|own| own != Some(head)))
    {
        return Ok(false);
    }
    let (sum, length) = copy.sum_to(u64::MAX)?;
    Ok(original.sum_to(length)? == (sum, length))
}
