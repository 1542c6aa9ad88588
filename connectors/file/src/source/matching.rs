//! Finds the file that each mark of a position belongs to by now.
//!
//! Rotation renames, copies, truncates and compresses files. So a mark belongs to the file with its
//! identity if that still holds what was read, and otherwise to a file with that content.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use super::content::{Content, Fit};
use super::folder::{FileState, Member, state_of};
use super::names::without_compression;
use super::position::{FileId, Mark};

/// A file that changes is compared in full again, but at no more than this many bytes a second.
const VERIFIED_BYTES_PER_SECOND: u64 = 4 << 20;

/// A file, and how far it is read.
#[derive(Clone)]
pub(super) struct Marked {
    pub member: Member,
    pub mark: Mark,
    pub is_finished: bool,
}

impl Marked {
    pub(super) fn unread(member: Member) -> Self {
        Self { mark: Mark { file: Some(member.id), ..Mark::default() }, member, is_finished: false }
    }

    /// Counts the whole file as read.
    pub(super) fn skipped(member: Member) -> io::Result<Self> {
        let content = open(&member)?;
        Ok(Self { mark: content.end_mark()?, is_finished: !content.is_plain(), member })
    }

    /// Its mark as one of a position's `others`.
    pub(super) fn dated_mark(&self) -> Mark {
        Mark { modified: self.member.modified(), ..self.mark }
    }

    fn new(member: Member, mark: &Mark, fit: Fit) -> Self {
        Self {
            mark: Mark { file: Some(member.id), modified: None, ..*mark },
            member,
            is_finished: fit == Fit::Finished,
        }
    }
}

/// Fails with `Interrupted` if a rotation has moved the file since it was listed.
pub(super) fn open(member: &Member) -> io::Result<Content> {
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
    /// The earliest time for the next comparison in full.
    next_thorough: Option<Instant>,
}

impl Matcher {
    /// Takes the file with the mark's identity out of `members`, if it still holds what was read.
    pub(super) fn by_identity(
        &mut self,
        mark: &Mark,
        members: &mut Vec<Member>,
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

    /// Called when the mark in `file` is no longer the one that was compared.
    pub(super) fn forget(&mut self, file: FileId) {
        self.verified.remove(&file);
    }

    pub(super) fn retain(&mut self, members: &[Member]) {
        self.verified.retain(|id, _| members.iter().any(|member| member.id == *id));
    }
}

/// Takes the first of `members` that is `eligible` and holds what was read.
pub(super) fn by_content(
    mark: &Mark,
    members: &mut Vec<Member>,
    eligible: impl Fn(&Member) -> bool,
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

/// For the mark of a file that was read to its end and is gone: takes a rotated file that must be
/// what became of it, although its content cannot show that.
///
/// A copy lacks the lines that were written between copying and truncating. And only gzip can be unpacked.
pub(super) fn by_succession(
    mark: &Mark,
    members: &mut Vec<Member>,
    may_be_shorter: bool,
) -> io::Result<Option<Marked>> {
    for index in (0..members.len()).filter(|index| !members[*index].is_live) {
        let mut content = open(&members[index])?;
        let is_shorter_copy = may_be_shorter
            && content.obstacle().is_none()
            && mark.head.is_some()
            && content.head()? == mark.head
            && content.check_at(mark.offset)?.is_none();
        // Compression keeps a file's time, so a newer file has other lines.
        let is_newer = mark.modified.is_some_and(|time| members[index].modified() > Some(time));
        if is_shorter_copy || content.obstacle().is_some() && !is_newer {
            return Marked::skipped(members.remove(index)).map(Some);
        }
    }
    Ok(None)
}

/// Removes each compressed file whose original is still there. It may not be complete yet.
pub(super) fn remove_twins(members: &mut Vec<Member>) {
    let rotated: Vec<_> =
        members.iter().filter(|each| !each.is_live).map(|each| each.name.clone()).collect();
    members.retain(|member| {
        let plain = without_compression(&member.name);
        member.is_live || plain == &*member.name || rotated.iter().all(|name| **name != *plain)
    });
}

/// Whether `member` holds only the beginning of the live file, as between copying and truncating.
pub(super) fn is_copy_of(live: &Member, member: &Member) -> io::Result<bool> {
    let (mut original, mut copy) = (open(live)?, open(member)?);
    if copy.obstacle().is_some()
        || copy.head()?.is_some_and(|head| original.head().is_ok_and(|own| own != Some(head)))
    {
        return Ok(false);
    }
    let (sum, length) = copy.sum_to(u64::MAX)?;
    Ok(original.sum_to(length)? == (sum, length))
}
