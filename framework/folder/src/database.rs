//! The SQLite database of one pipeline. All calls here block.
//!
//! G1: a claim raises its holder's epoch. Each commit raises the epoch too, but only if the epoch
//! still has the value that this writer last set. A restored backup has an earlier epoch, so a
//! running writer cannot commit to it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use rusqlite::TransactionBehavior::Immediate;
use rusqlite::{Connection, ErrorCode, params};
use shardgate_api::{Entry, Error, Holder, Result};

use crate::dead_letter_files;

const SCHEMA: &str = include_str!("../schema-1.sql");

const LOCK_TIMEOUT: Duration = Duration::from_secs(10);

/// An epoch rises by a random step up to this size, so that it does not repeat an old value after a
/// restore.
const MAX_EPOCH_STEP: i64 = 1 << 24;

/// A connection, and the device and inode of its file.
pub(crate) struct Database(Connection, Option<(u64, u64)>);

fn epoch_step() -> i64 {
    fastrand::i64(1..=MAX_EPOCH_STEP)
}

fn identity_of(file: &Path) -> Option<(u64, u64)> {
    file.metadata().ok().map(|found| (found.dev(), found.ino()))
}

fn failed(error: rusqlite::Error) -> Error {
    match error.sqlite_error_code() {
        Some(ErrorCode::DatabaseBusy) => {
            Error::retry("another process has the checkpoints locked, and may be frozen")
        }
        Some(ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt) => Error::fail(format!(
            "the checkpoints cannot be read: {error}. Restore the file, or delete it and run `shardgate offsets reset`"
        )),
        _ => Error::retry(format!("cannot use the checkpoints: {error}")),
    }
}

impl Database {
    pub(crate) fn open(file: &Path) -> Result<Self> {
        dead_letter_files::create_folder(file.parent().unwrap_or(file))?;
        let mut connection = Connection::open(file).map_err(failed)?;
        let mut set_up = || {
            connection.busy_timeout(LOCK_TIMEOUT)?;
            // Without a write-ahead log, the database file alone holds every commit, so a copy of
            // that file is complete. SQLite refuses the change while a worker of the previous
            // release has the file open.
            match connection.execute_batch("PRAGMA journal_mode = DELETE") {
                Err(error) if error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy) => {}
                changed => changed?,
            }
            connection.execute_batch("PRAGMA synchronous = EXTRA")?;
            let transaction = connection.transaction_with_behavior(Immediate)?;
            let version: i64 =
                transaction.query_row("PRAGMA user_version", [], |row| row.get(0))?;
            if version == 0 {
                transaction.execute_batch(SCHEMA)?;
            }
            transaction.commit().map(|()| version)
        };
        match set_up().map_err(failed)? {
            0 | 1 => Ok(Self(connection, identity_of(file))),
            other => Err(Error::fail(format!(
                "the checkpoints have format version {other}, not 1. Run the version that stored them"
            ))),
        }
    }

    /// Whether the path `file` still refers to the open file. Commits to a replaced file would be
    /// lost.
    pub(crate) fn is_at(&self, file: &Path) -> bool {
        identity_of(file) == self.1
    }

    /// Fences `holder` by raising its epoch. Returns the new epoch.
    pub(crate) fn fence(&mut self, holder: Holder) -> Result<i64> {
        let raise = "INSERT INTO epochs VALUES (?, ?) ON CONFLICT DO UPDATE SET epoch = epoch + excluded.epoch RETURNING epoch";
        let transaction = self.0.transaction_with_behavior(Immediate).map_err(failed)?;
        let epoch =
            transaction
                .query_row(raise, params![holder.to_string(), epoch_step()], |row| row.get(0));
        epoch.and_then(|epoch| transaction.commit().map(|()| epoch)).map_err(failed)
    }

    /// Commits `entries`, unless `holder` no longer has `epoch`. `letters` is the path and content
    /// of a dead-letter file, which goes into the table `outbox`. Returns the holder's new epoch.
    pub(crate) fn commit(
        &mut self,
        holder: Holder,
        epoch: i64,
        entries: &[Entry],
        letters: Option<(&Path, &[u8])>,
    ) -> Result<i64> {
        let next = epoch.saturating_add(epoch_step());
        let mut commit = || {
            let transaction = self.0.transaction_with_behavior(Immediate)?;
            let advance = "UPDATE epochs SET epoch = ? WHERE holder = ? AND epoch = ?";
            if transaction.execute(advance, params![next, holder.to_string(), epoch])? == 0 {
                return Ok(false);
            }
            let mut put =
                transaction.prepare("REPLACE INTO checkpoints (key, value) VALUES (?, ?)")?;
            let mut delete = transaction.prepare("DELETE FROM checkpoints WHERE key = ?")?;
            for Entry { key, value, .. } in entries {
                match value {
                    Some(value) => put.execute([key, value])?,
                    None => delete.execute([key])?,
                };
            }
            drop((put, delete));
            if let Some((file, lines)) = letters {
                transaction.execute(
                    "INSERT INTO outbox VALUES (?, ?)",
                    [file.as_os_str().as_bytes(), lines],
                )?;
            }
            transaction.commit().map(|()| true)
        };
        let fenced = || {
            Error::retry(
                "cannot commit: fenced by another worker with this pipeline, or the file was replaced",
            )
        };
        commit().map_err(failed)?.then_some(next).ok_or_else(fenced)
    }

    /// Moves committed dead letters from the table `outbox` to their files. The database lock keeps
    /// two workers from doing this at once. If `folder` is set it replaces the stored folder,
    /// because the user may have fixed the setting since the commit.
    pub(crate) fn write_dead_letters(&mut self, folder: Option<&Path>) -> Result<()> {
        let transaction = self.0.transaction_with_behavior(Immediate).map_err(failed)?;
        let files =
            transaction.prepare("DELETE FROM outbox RETURNING file, lines").and_then(|mut take| {
                take.query_map([], |row| Ok((row.get(0)?, row.get(1)?)))?
                    .collect::<Result<Vec<(Vec<u8>, Vec<u8>)>, _>>()
            });
        for (file, lines) in files.map_err(failed)? {
            let file = Path::new(OsStr::from_bytes(&file));
            let moved = folder.zip(file.file_name()).map(|(folder, name)| folder.join(name));
            dead_letter_files::write(moved.as_deref().unwrap_or(file), &lines)?;
        }
        transaction.commit().map_err(failed)
    }

    pub(crate) fn rows(&self, after: i64, limit: usize) -> Result<Vec<(i64, Entry)>> {
        let select =
            "SELECT number, key, value FROM checkpoints WHERE number > ? ORDER BY number LIMIT ?";
        let rows = self.0.prepare(select).and_then(|mut select| {
            let row =
                |row: &rusqlite::Row<'_>| Ok((row.get(0)?, Entry::new(row.get(1)?, row.get(2)?)));
            select.query_map([after, limit as i64], row)?.collect()
        });
        rows.map_err(failed)
    }
}
