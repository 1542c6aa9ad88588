//! Reads a pipeline's files of dead letters, oldest first.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use shardgate_api::{Error, LetterReader, Result, StoredLetter, Timestamp, async_trait};

use crate::outbox;

/// More than the largest record takes as JSON.
const LONGEST_LINE: u64 = 256 << 20;

/// Its calls block, but only the commands for operators make them.
pub(crate) struct Letters {
    folder: PathBuf,
    /// Names and times, newest first.
    files: Vec<(String, Timestamp)>,
    /// The last of those, and how many lines were read of it.
    open: Option<(BufReader<File>, i64)>,
}

fn unreadable(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::fail(format!("cannot read the dead letters in {}: {cause}", path.display()))
}

impl Letters {
    pub(crate) fn open(folder: &Path, pipelines: &[String]) -> Result<Self> {
        let names = fs::read_dir(folder)
            .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
        let names: Vec<_> = match names {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            names => names.map_err(|error| unreadable(folder, error))?,
        };
        let names = names.into_iter().filter_map(|name| name.into_string().ok());
        let mut files: Vec<_> = names
            .filter_map(|name| outbox::time_of(&name, pipelines).map(|time| (name, time)))
            .collect();
        files.sort_by(|a, b| b.cmp(a));
        Ok(Self { folder: folder.to_owned(), files, open: None })
    }
}

#[async_trait]
impl LetterReader for Letters {
    async fn next(&mut self) -> Result<Option<StoredLetter>> {
        while let Some((name, written)) = self.files.last() {
            let (path, mut line) = (self.folder.join(name), Vec::new());
            let failed = |error| unreadable(&path, error);
            let (file, number) = match &mut self.open {
                Some(open) => open,
                none => none.insert((BufReader::new(File::open(&path).map_err(failed)?), 0)),
            };
            *number += 1;
            if file.take(LONGEST_LINE).read_until(b'\n', &mut line).map_err(failed)? == 0 {
                (self.open, _) = (None, self.files.pop());
            } else if !line.trim_ascii().is_empty() {
                let damaged = || unreadable(&path, format_args!("line {number} is no dead letter"));
                let (record, details) = shardgate_lines::read_letter(&line).ok_or_else(damaged)?;
                let mut letter = StoredLetter::new(name.clone(), *number, *written, record);
                letter.details = details;
                return Ok(Some(letter));
            }
        }
        Ok(None)
    }
}
