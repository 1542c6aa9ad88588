//! Reads a pipeline's dead-letter files, oldest first.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use shardgate_api::{Error, LetterReader, Result, StoredLetter, Timestamp, async_trait};

use crate::dead_letter_files;

/// Larger than the JSON of the largest record.
const MAX_LINE_BYTES: u64 = 256 << 20;

/// The calls of this reader block. That is acceptable, because only operator commands use it.
pub(crate) struct DeadLetterReader {
    folder: PathBuf,
    /// The name and write time of each unfinished file, newest first.
    files: Vec<(String, Timestamp)>,
    /// The last file in `files`, and the number of lines read from it.
    open: Option<(BufReader<File>, i64)>,
}

fn unreadable(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::fail(format!("cannot read the dead letters in {}: {cause}", path.display()))
}

impl DeadLetterReader {
    pub(crate) fn open(folder: &Path, pipelines: &[String]) -> Result<Self> {
        let names = fs::read_dir(folder)
            .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
        let names: Vec<_> = match names {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            names => names.map_err(|error| unreadable(folder, error))?,
        };
        let names = names.into_iter().filter_map(|name| name.into_string().ok());
        let mut files: Vec<_> = names
            .filter_map(|name| {
                dead_letter_files::time_of(&name, pipelines).map(|time| (name, time))
            })
            .collect();
        files.sort_by(|a, b| b.cmp(a));
        Ok(Self { folder: folder.to_owned(), files, open: None })
    }
}

#[async_trait]
impl LetterReader for DeadLetterReader {
    async fn next(&mut self) -> Result<Option<StoredLetter>> {
        while let Some((name, written)) = self.files.last() {
            let (path, mut line) = (self.folder.join(name), Vec::new());
            let failed = |error| unreadable(&path, error);
            let (file, number) = match &mut self.open {
                Some(open) => open,
                none => none.insert((BufReader::new(File::open(&path).map_err(failed)?), 0)),
            };
            *number += 1;
            if file.take(MAX_LINE_BYTES).read_until(b'\n', &mut line).map_err(failed)? == 0 {
                (self.open, _) = (None, self.files.pop());
            } else if !line.trim_ascii().is_empty() {
                let damaged =
                    || unreadable(&path, format_args!("line {number} is not a dead letter"));
                let (record, details) = shardgate_lines::read_letter(&line).ok_or_else(damaged)?;
                let mut letter = StoredLetter::new(name.clone(), *number, *written, record);
                letter.details = details;
                return Ok(Some(letter));
            }
        }
        Ok(None)
    }
}
