//! Follows a file, or the files of a folder. Each is a split, which never ends: it may yet grow.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::{ConfigError, Interval};
use shardgate_api::{
    Batch, Budget, Checklist, Context, Error, Need, NeedKind, Origin, Reader, Reservation, Result,
    Resume, Source, SourceConfig, Split, SplitId, Timestamp, async_trait,
};
use tokio::time::{Instant, sleep};
use tracing::warn;

use crate::blocking;
use crate::page::{self, LONGEST_LINE, PAGE_BYTES, Page, Position};

const MOST_FILES: usize = 10_000;

/// The pause after a look that found nothing doubles between these.
const PAUSES: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(1)];

/// Makes a record of each line of a file, or of the files in a folder, and follows them as they grow.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FileSourceConfig {
    /// A file, or a folder. Names that start with `.` or `_` are left out, and so are subfolders.
    #[schemars(extend("examples" = ["in.txt"]))]
    path: String,
    /// A last line without a line break is taken once the file has not changed for this long. Default: 2s.
    last_line_after: Option<Interval>,
    /// What happens when a file was cut short or replaced. Default: `fail`.
    #[serde(default)]
    on_data_loss: OnDataLoss,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum OnDataLoss {
    /// The task stops.
    #[default]
    Fail,
    /// A warning is logged, and the file is read from its beginning.
    Continue,
}

impl SourceConfig for FileSourceConfig {
    const TYPE: &'static str = "file";

    fn build(self, context: &Context) -> Result<impl Source, ConfigError> {
        let path = context.path(&self.path).map_err(|error| error.under("path"))?;
        if self.path.contains('*') {
            return Err(ConfigError::new("takes no `*`; name the folder").under("path"));
        }
        Ok(FileSource {
            // Only the last part, so that the whole can be moved.
            stream: path.file_name().map_or("files".into(), |name| name.to_string_lossy().into()),
            last_line_after: self.last_line_after.map_or(Duration::from_secs(2), |after| after.0),
            on_data_loss: self.on_data_loss,
            context: Arc::new(context.clone()),
            path,
        })
    }
}

#[derive(Clone)]
struct FileSource {
    path: PathBuf,
    stream: Arc<str>,
    context: Arc<Context>,
    last_line_after: Duration,
    on_data_loss: OnDataLoss,
}

fn unreadable(path: &Path, error: &io::Error) -> Error {
    Error::retry(format!("cannot read {}: {error}", path.display()))
}

impl FileSource {
    fn locate(&self, name: &str) -> Result<PathBuf> {
        if !fs::metadata(&self.path).map_err(|error| unreadable(&self.path, &error))?.is_dir() {
            return Ok(self.path.clone());
        }
        // It may be a link that leads out of the allowed folders.
        let path = self.path.join(name);
        if self.context.allowed_folders.is_some() {
            self.context.path(&path.to_string_lossy()).map_err(Error::fail)?;
        }
        Ok(path)
    }

    /// A folder's files are each a stream, so that the runtime leaves those alone that are gone.
    fn list(&self) -> Result<Vec<Split>> {
        let split = |stream: &str, name: &str| {
            Split::new(SplitId::new(stream, name), crc32fast::hash(name.as_bytes()))
        };
        let failed = |error| unreadable(&self.path, &error);
        match fs::metadata(&self.path).map_err(failed)? {
            found if found.is_file() => return Ok(vec![split(&self.stream, &self.stream)]),
            found if found.is_dir() => {}
            _ => {
                return Err(Error::fail(format!(
                    "{} is no regular file, so it has no positions",
                    self.path.display()
                )));
            }
        }
        let mut splits = Vec::new();
        for entry in fs::read_dir(&self.path).map_err(failed)? {
            let (path, name) =
                entry.map(|entry| (entry.path(), entry.file_name())).map_err(failed)?;
            if path.is_file() && !matches!(name.as_encoded_bytes(), [b'.' | b'_', ..]) {
                let unnamed = || {
                    Error::retry(format!("the name of {} is not UTF-8; rename it", path.display()))
                };
                let name = name.to_str().ok_or_else(unnamed)?;
                splits.push(split(&format!("{}/{name}", self.stream), name));
            }
            if splits.len() > MOST_FILES {
                let folder = self.path.display();
                return Err(Error::retry(format!(
                    "{folder} has more than {MOST_FILES} files; remove those that are read"
                )));
            }
        }
        Ok(splits)
    }
}

#[async_trait]
impl Source for FileSource {
    type Position = Position;

    async fn splits(&self) -> Result<Vec<Split>> {
        let this = self.clone();
        blocking(move || this.list()).await
    }

    async fn check(&self, list: &mut Checklist) {
        let this = self.clone();
        let read = blocking(move || {
            this.list()?.iter().try_for_each(|split| {
                let path = this.locate(&split.id.name)?;
                fs::File::open(&path).map(drop).map_err(|error| unreadable(&path, &error))
            })
        });
        list.tried(format!("read {}", self.path.display()), read.await);
    }

    fn needs(&self) -> Vec<Need> {
        vec![Need::new(NeedKind::Other, format!("the path {}", self.path.display()), &["read"])]
    }

    async fn open(
        &self,
        split: &SplitId,
        resume: Resume<Position>,
    ) -> Result<Box<dyn Reader<Position>>> {
        let (this, name) = (self.clone(), Arc::clone(&split.name));
        let path = blocking(move || this.locate(&name));
        Ok(Box::new(Follower {
            path: path.await?.into(),
            source: self.clone(),
            at: resume.position.unwrap_or_default(),
            budget: resume.budget,
            reservation: None,
            seen: None,
            pause: Duration::ZERO,
        }))
    }

    fn position_after(&self, origin: &Origin) -> Result<Position> {
        Position::after(origin)
            .ok_or_else(|| Error::fail("a record's origin is no place in a file"))
    }

    fn describe(&self, origin: &Origin) -> String {
        let end = origin.offset.split(|byte| *byte == b':').next().unwrap_or_default();
        format!("the line that ends at byte {}", end.escape_ascii())
    }

    fn label_names(&self) -> &'static [&'static str] {
        &["path", "file"]
    }

    fn label_values(&self, split: &SplitId) -> Vec<String> {
        let path = split.stream.split('/').next().unwrap_or_default();
        vec![path.into(), split.name.to_string()]
    }
}

struct Follower {
    source: FileSource,
    path: Arc<Path>,
    at: Position,
    budget: Budget,
    reservation: Option<Reservation>,
    seen: Option<Seen>,
    pause: Duration,
}

struct Seen {
    /// The file's length and time.
    state: (u64, Option<SystemTime>),
    since: Instant,
    /// Whether nothing more can be read of it, and if so whether that was with its last line.
    is_read: Option<bool>,
}

impl Follower {
    /// The next lines, if there are any.
    async fn look(&mut self) -> Result<Option<Batch<Position>>> {
        let path = Arc::clone(&self.path);
        let found = blocking(move || match fs::metadata(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            found => found.map(Some).map_err(|error| unreadable(&path, &error)),
        });
        let Some(state) = found.await?.map(|found| (found.len(), found.modified().ok())) else {
            return match self.seen.take() {
                Some(seen) if seen.state.0 > self.at.offset => {
                    self.lost("was removed before its end was read").map(|()| None)
                }
                _ => Ok(None),
            };
        };
        self.seen.take_if(|seen| seen.state != state);
        let seen = self.seen.get_or_insert(Seen { state, since: Instant::now(), is_read: None });
        let age = state.1.and_then(|time| time.elapsed().ok()).unwrap_or_default();
        let is_finished = age.max(seen.since.elapsed()) >= self.source.last_line_after;
        if seen.is_read == Some(is_finished) {
            return Ok(None);
        }
        let mut room = PAGE_BYTES;
        loop {
            self.reservation = None;
            self.reservation = Some(self.budget.reserve(2 * room).await);
            let (path, at) = (Arc::clone(&self.path), self.at);
            let read =
                move || page::read(File::open(&path)?, at, room, is_finished.then_some(state.0));
            match blocking(move || Ok(read()))
                .await?
                .map_err(|error| unreadable(&self.path, &error))?
            {
                Page::Lines(batch) if batch.position.is_some() => return Ok(Some(*batch)),
                Page::Lines(_) => {
                    self.seen.iter_mut().for_each(|seen| seen.is_read = Some(is_finished));
                    return Ok(None);
                }
                Page::NeedsRoom => room = LONGEST_LINE.min(room * 8),
                Page::Replaced => self.lost("was cut short or replaced")?,
                Page::NotText(what) => {
                    return Err(Error::fail(format!("{} is {what}", self.path.display())));
                }
            }
        }
    }

    fn lost(&mut self, what: &str) -> Result<()> {
        let path = self.path.display();
        if self.source.on_data_loss == OnDataLoss::Fail {
            return Err(Error::fail(format!(
                "{path} {what}. To read whatever has that name from its beginning, set `on_data_loss: continue`"
            )));
        }
        warn!(file = ?self.path, "the file {what}; starting over");
        self.at = Position::default();
        Ok(())
    }
}

#[async_trait]
impl Reader<Position> for Follower {
    async fn next(&mut self) -> Result<Batch<Position>> {
        self.reservation = None;
        if !self.pause.is_zero() {
            sleep(self.pause).await;
        }
        let now = Timestamp::now();
        if let Some(mut batch) = self.look().await? {
            (self.at, self.pause) = (batch.position.unwrap_or(self.at), Duration::ZERO);
            if self.seen.as_ref().is_some_and(|seen| seen.state.0 <= self.at.offset) {
                batch.read_through = Some(now);
            }
            return Ok(batch);
        }
        let mut batch = Batch::empty();
        (self.reservation, self.pause) = (None, (self.pause * 2).clamp(PAUSES[0], PAUSES[1]));
        (batch.read_through, batch.idle_for) = (Some(now), PAUSES[1]);
        Ok(batch)
    }
}
