//! Names and writes dead-letter files. A file's content is committed to the database first.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use shardgate_api::{Error, Result, Timestamp};

pub(crate) fn name(pipeline: &str) -> String {
    let time = Timestamp::now().strftime("%Y%m%dT%H%M%S%.3fZ");
    format!("{time}-{pipeline}-{:08x}.jsonl", fastrand::u32(..))
}

/// Returns the time in the file name `name`, if the file belongs to one of `pipelines`.
pub(crate) fn time_of(name: &str, pipelines: &[String]) -> Option<Timestamp> {
    let (time, rest) = name.strip_suffix(".jsonl")?.split_once('-')?;
    let (owner, _) = rest.rsplit_once('-')?;
    time.parse().ok().filter(|_| pipelines.iter().any(|pipeline| pipeline == owner))
}

pub(crate) fn create_folder(folder: &Path) -> Result<()> {
    let failed =
        |error| Error::retry(format!("cannot create the folder {}: {error}", folder.display()));
    fs::create_dir_all(folder).map_err(failed)
}

/// Writes the file atomically. Writing the same file again is harmless.
pub(crate) fn write(file: &Path, lines: &[u8]) -> Result<()> {
    let (folder, name) = (file.parent().unwrap_or(file), file.file_name().unwrap_or_default());
    let unfinished = folder.join(format!("_{}.part", name.display()));
    let write = || -> io::Result<()> {
        fs::create_dir_all(folder)?;
        let mut new = File::create(&unfinished)?;
        new.write_all(lines)?;
        new.sync_all()?;
        fs::rename(&unfinished, file)?;
        File::open(folder)?.sync_all()
    };
    write().map_err(|error| {
        Error::retry(format!("cannot write dead letters to {}: {error}", folder.display()))
    })
}
