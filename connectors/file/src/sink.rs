//! The `file` sink, which appends lines to one file at least once.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::ConfigError;
use shardgate_api::{
    Checklist, Context, Destination, Error, Location, Need, NeedKind, Record, Result, Sink,
    SinkConfig, Writer, WriterId, Written, async_trait,
};
use shardgate_lines::Format;

use crate::blocking;

/// Appends a line to a file for each record.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FileSinkConfig {
    /// The file to append to. The file and its folder are created if they are missing.
    #[schemars(extend("examples" = ["out.txt"]))]
    path: String,
    /// The content of each line. Default: `raw`.
    format: Option<Format>,
}

impl SinkConfig for FileSinkConfig {
    const TYPE: &'static str = "file";
    const LOCATION: Location = Location::Local(&["path"]);

    fn build(self, context: &Context) -> Result<impl Sink, ConfigError> {
        let path = context.path(&self.path).map_err(|error| error.under("path"))?;
        Ok(FileSink { path, format: self.format.unwrap_or(Format::Raw), context: context.clone() })
    }
}

struct FileSink {
    context: Context,
    path: PathBuf,
    format: Format,
}

#[async_trait]
impl Sink for FileSink {
    async fn open(&self, _: WriterId) -> Result<Box<dyn Writer>> {
        self.context.refuse_loop(Destination::File(&self.path)).await?;
        let writer =
            Appender { path: self.path.as_path().into(), format: self.format, lines: Vec::new() };
        writer.append(Vec::new()).await.map(|()| Box::new(writer) as _)
    }

    async fn check(&self, list: &mut Checklist) {
        shardgate_lines::try_writing(&self.path, list);
    }

    fn needs(&self) -> Vec<Need> {
        vec![Need::new(
            NeedKind::Other,
            format!("the file {}", self.path.display()),
            &["read", "write"],
        )]
    }
}

struct Appender {
    path: Arc<Path>,
    format: Format,
    lines: Vec<u8>,
}

impl Appender {
    async fn append(&self, lines: Vec<u8>) -> Result<()> {
        let path = Arc::clone(&self.path);
        blocking(move || {
            append(&path, &lines).map_err(|error| {
                Error::retry(format!("cannot write to {}: {error}", path.display()))
                    .with_source(error)
            })
        })
        .await
    }
}

/// Appends `lines` and syncs the file. The file is reopened for each call, so it may be moved away
/// for rotation.
fn append(path: &Path, lines: &[u8]) -> io::Result<()> {
    let (folder, is_new) = (path.parent().unwrap_or(path), !path.exists());
    if is_new {
        fs::create_dir_all(folder)?;
    }
    let mut file = File::options().read(true).append(true).create(true).open(path)?;
    // The lock makes other tasks and workers wait, so that their lines never interleave.
    lock(&file)?;
    let found = file.metadata()?;
    let (length, mut last) = (found.len(), [b'\n']);
    if length > 0 {
        file.read_exact_at(&mut last, length - 1)?;
    }
    let line_break = if last == [b'\n'] || lines.is_empty() { &b""[..] } else { b"\n" };
    if let Err(error) = file.write_all(line_break).and_then(|()| file.write_all(lines)) {
        // Remove any partial line, such as one left by a full disk.
        let _ = file.set_len(length);
        return Err(error);
    }
    file.unlock()?;
    // A device has nothing to sync, and returns an error for the attempt.
    if found.is_file() {
        file.sync_data()?;
    }
    if is_new { File::open(folder)?.sync_all() } else { Ok(()) }
}

fn lock(file: &File) -> io::Result<()> {
    for _ in 0..1000 {
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(10)),
            locked => return Ok(locked?),
        }
    }
    Err(io::Error::other("another process has locked the file, and may be frozen"))
}

#[async_trait]
impl Writer for Appender {
    async fn write(&mut self, records: &[Record]) -> Result<Written> {
        Ok(self.format.write_all(records, &mut self.lines))
    }

    async fn flush(&mut self) -> Result<()> {
        match std::mem::take(&mut self.lines) {
            lines if lines.is_empty() => Ok(()),
            lines => self.append(lines).await,
        }
    }
}
