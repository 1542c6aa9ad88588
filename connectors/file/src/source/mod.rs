//! The `file` source, which follows a file or the files of a folder.
//!
//! A split is a *log*: a live file together with the files that rotation makes from it. A split
//! never ends, because its file may still grow. A position has a *mark* for each of the split's
//! files, which says how far that file has been read.
//!
//! `folder` assigns files to splits, `matching` finds the file for each mark, and `log` chooses the
//! next file and reads it.

mod config;
mod content;
mod end;
mod folder;
mod log;
mod matching;
mod names;
mod page;
mod position;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use shardgate_api::config::EndSetting;
use shardgate_api::{
    Batch, Budget, Checklist, Destination, EndPoint, Error, Need, NeedKind, Origin, Reader, Record,
    Reservation, Result, Resume, Source, Split, SplitId, Start, Timestamp, async_trait,
};
use tokio::time::sleep;

pub use self::config::FileSourceConfig;
use self::end::SplitEnd;
use self::folder::Folder;
use self::log::{Log, Step};
use self::matching::Marked;
use self::page::{MAX_LINE_BYTES, PAGE_BYTES};
use self::position::{Position, total_of};
use crate::blocking;

/// The shortest and the longest pause of an idle reader. The pause doubles each time nothing is
/// found.
const PAUSES: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(1)];

struct FileSource(Arc<Folder>);

fn unreadable(path: &Path, error: io::Error) -> Error {
    Error::retry(format!("cannot read {}: {error}", path.display())).with_source(error)
}

/// A position that skips the split's rotated files. `None` if the split has no rotated files.
fn after_rotated_files(folder: &Folder, split: &SplitId) -> Result<Option<Position>> {
    let mut marks = Vec::new();
    for member in folder.members(&split.name, true)?.into_iter().filter(|each| !each.is_live) {
        let skipped = Marked::skipped(member);
        marks.push(skipped.map_err(|error| unreadable(&folder.settings.path, error))?.dated_mark());
    }
    Ok((!marks.is_empty()).then(|| Position { others: Some(marks), ..Position::default() }))
}

#[async_trait]
impl Source for FileSource {
    type Position = Position;

    /// A single file starts after the rotated versions that exist now. That start is stored
    /// immediately, so a rotation before the first commit loses no lines.
    async fn starts(&self, pinned: &[&str]) -> Result<Vec<Start<Position>>> {
        let (folder, had_start) =
            (Arc::clone(&self.0), pinned.iter().any(|each| !each.contains('/')));
        blocking(move || {
            let mut starts = Vec::new();
            for Split { id, .. } in folder.splits().unwrap_or_default() {
                if !id.stream.contains('/') {
                    let position = after_rotated_files(&folder, &id)?;
                    starts.push(Start::new(&*id.stream, "", position));
                } else if had_start {
                    starts.push(Start::new(&*id.stream, "", None));
                }
            }
            Ok(starts)
        })
        .await
    }

    fn end(&self) -> Option<EndSetting> {
        self.0.settings.end
    }

    async fn resolve_end(&self, end: EndSetting) -> Result<EndPoint> {
        let folder = Arc::clone(&self.0);
        blocking(move || end::resolve(&folder, end)).await
    }

    fn resumes_from(&self, positions: &mut dyn Iterator<Item = (SplitId, Position)>) {
        positions.for_each(|(split, position)| self.0.note_stored(&split, &position));
    }

    async fn splits(&self) -> Result<Vec<Split>> {
        let folder = Arc::clone(&self.0);
        blocking(move || folder.splits()).await
    }

    async fn check(&self, list: &mut Checklist) {
        let folder = Arc::clone(&self.0);
        let read = blocking(move || {
            for split in folder.splits()? {
                for member in folder.members(&split.id.name, false)? {
                    folder.settings.check_allowed(&member.path)?;
                    File::open(&member.path).map_err(|error| unreadable(&member.path, error))?;
                }
            }
            Ok(())
        });
        list.tried(format!("read {}", self.0.settings.path.display()), read.await);
    }

    fn needs(&self) -> Vec<Need> {
        let path = self.0.settings.path.display();
        vec![Need::new(NeedKind::Other, format!("the path {path}"), &["read"])]
    }

    async fn open(
        &self,
        split: &SplitId,
        resume: Resume<Position>,
    ) -> Result<Box<dyn Reader<Position>>> {
        resume.position.iter().for_each(|position| self.0.note_stored(split, position));
        let end = match resume.end {
            Some(end) => {
                let (folder, id) = (Arc::clone(&self.0), split.clone());
                Some(blocking(move || SplitEnd::new(&folder, &end, &id)).await?)
            }
            None => None,
        };
        let (folder, name) = (Arc::clone(&self.0), Arc::clone(&split.name));
        Ok(Box::new(FileReader {
            log: Some(Box::new(Log::new(folder, name, resume.position, resume.repeats_last))),
            end,
            budget: resume.budget,
            reservation: None,
            pause: Duration::ZERO,
        }))
    }

    fn position_after(&self, origin: &Origin) -> Result<Position> {
        self.0.position_after(origin)
    }

    /// After a rotation, a second read may lack files that the first had, and so count other bytes.
    fn is_before(&self, _: &SplitId, record: &Record, position: &Position) -> Option<bool> {
        let has_one_file = position.total == position.current.offset;
        let read = self.0.recent_positions.position_after(&record.origin).unwrap_or_default();
        let is_same_file = read.current.head.zip(position.current.head).is_none_or(|(a, b)| a == b);
        Some(total_of(&record.origin).filter(|_| has_one_file && is_same_file)? <= position.total)
    }

    fn describe(&self, origin: &Origin) -> String {
        let end = self.0.recent_positions.position_after(origin).unwrap_or_default().current.offset;
        format!("the line that ends at byte {end}")
    }

    async fn reads(&self, destination: Destination<'_>) -> Result<bool> {
        Ok(matches!(destination, Destination::File(file) if self.0.settings.would_read(file)))
    }

    fn label_names(&self) -> &'static [&'static str] {
        &["path", "file"]
    }

    fn label_values(&self, split: &SplitId) -> Vec<String> {
        let path = split.stream.split('/').next().unwrap_or_default();
        vec![path.into(), split.name.to_string()]
    }
}

struct FileReader {
    /// `None` while a blocking thread is using the log.
    log: Option<Box<Log>>,
    end: Option<SplitEnd>,
    budget: Budget,
    reservation: Option<Reservation>,
    pause: Duration,
}

impl FileReader {
    async fn with_log(
        &mut self,
        work: impl FnOnce(&mut Log) -> Result<Step> + Send + 'static,
    ) -> Result<Step> {
        let mut log =
            self.log.take().ok_or_else(|| Error::retry("the file's reader has failed"))?;
        let (step, log) = blocking(move || Ok((work(&mut log)?, log))).await?;
        self.log = Some(log);
        Ok(step)
    }

    /// The batch has a `read_through` only if the split was caught up at that time.
    async fn read(&mut self) -> Result<Batch<Position>> {
        self.reservation = None;
        if !self.pause.is_zero() {
            sleep(self.pause).await;
        }
        let (now, mut max_bytes) = (Timestamp::now(), PAGE_BYTES);
        let mut step = Step::LookAgain;
        loop {
            self.reservation = None;
            step = match step {
                Step::LookAgain => self.with_log(Log::look).await?,
                Step::Read => {
                    self.reservation = Some(self.budget.reserve(2 * max_bytes).await);
                    match self.with_log(move |log| log.read(max_bytes)).await? {
                        Step::Lines { mut batch, is_caught_up } => {
                            if is_caught_up {
                                (batch.read_through, batch.idle_for) = (Some(now), PAUSES[1]);
                            }
                            self.pause = Duration::ZERO;
                            return Ok(*batch);
                        }
                        other => other,
                    }
                }
                Step::NeedsLargerRead => {
                    max_bytes = MAX_LINE_BYTES.min(max_bytes * 8);
                    Step::Read
                }
                Step::Lines { batch, .. } => return Ok(*batch),
                Step::Idle => break,
            };
        }
        let mut batch = Batch::empty();
        self.pause = (self.pause * 2).clamp(PAUSES[0], PAUSES[1]);
        (batch.read_through, batch.idle_for) = (Some(now), PAUSES[1]);
        Ok(batch)
    }
}

#[async_trait]
impl Reader<Position> for FileReader {
    async fn next(&mut self) -> Result<Batch<Position>> {
        let mut batch = self.read().await?;
        if let Some((end, log)) = self.end.as_ref().zip(self.log.as_ref()) {
            log.stop_at(end, &mut batch)?;
        }
        Ok(batch)
    }
}
