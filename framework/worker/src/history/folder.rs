//! Stores the history in a local folder, with one JSON file for each entry.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use tracing::warn;

use super::Run;
use crate::cluster::entries::{decode, encode};

pub(super) fn read(folder: &Path) -> Vec<Run> {
    let files = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let read = |file: std::path::PathBuf| {
        let run = fs::read(&file).ok().and_then(|bytes| decode(&bytes));
        if run.is_none() {
            warn!(?file, "cannot read this history entry; ignoring it");
        }
        run
    };
    files
        .filter(|file| file.extension().is_some_and(|end| end == "json"))
        .filter_map(read)
        .collect()
}

/// Replaces the entry's file atomically. Higher epochs that another process has stored are kept.
pub(super) fn write(folder: &Path, run: &Run) -> io::Result<()> {
    let file = folder.join(format!("{}.{}.{}.json", run.cluster, run.name, run.store_digest()));
    let unfinished = file.with_extension(format!("{}.part", std::process::id()));
    let mut run = run.clone();
    if let Some(stored) = fs::read(&file).ok().and_then(|bytes| decode::<Run>(&bytes)) {
        run.raise(&stored.epochs);
    }
    fs::create_dir_all(folder)?;
    let mut new = File::create(&unfinished)?;
    new.write_all(&encode(&run).unwrap_or_default())?;
    new.sync_all()?;
    fs::rename(unfinished, file)
}
