//! The config of the `file` source.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use glob::Pattern;
use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::{ConfigError, EndSetting, Interval};
use shardgate_api::{Context, Error, Location, Result, Source, SourceConfig};

use super::FileSource;
use super::folder::Folder;

/// Reads each line of a file, or of the files in a folder, as a record. Follows the files as they
/// grow and are rotated.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FileSourceConfig {
    /// A file or a folder. Subfolders, and names that start with `.` or `_`, are skipped.
    #[schemars(extend("examples" = ["in.txt"]))]
    path: String,
    /// For a folder: patterns such as `*.log`. A file is read if its name matches one of them.
    /// Default: all names.
    #[serde(default)]
    include: Vec<String>,
    /// Patterns of the file names to skip.
    #[serde(default)]
    exclude: Vec<String>,
    /// Where to stop, for a backfill. `now` stops at the files' current sizes. A time such as
    /// `2026-01-31T08:00:00Z` or `2h ago` also leaves out the files that were modified at that time
    /// or later. Default: no end.
    end: Option<EndSetting>,
    /// How long a file must be unchanged before a last line without a line break is read. No
    /// program may have the file open for writing. Default: 2s, or 1m for a file that has grown.
    last_line_after: Option<Interval>,
    /// What happens when a file was truncated or replaced, and no rotated copy is found. Default:
    /// `fail`.
    #[serde(default)]
    on_data_loss: OnDataLoss,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum OnDataLoss {
    /// The task stops.
    #[default]
    Fail,
    /// A warning is logged, and the file is read from its beginning.
    Continue,
}

pub(super) struct Settings {
    pub path: PathBuf,
    /// The last component of `path`. The rest is left out, so that the file or folder can be moved.
    pub stream: Arc<str>,
    pub end: Option<EndSetting>,
    pub last_line_after: Option<Duration>,
    pub on_data_loss: OnDataLoss,
    include: Vec<Pattern>,
    exclude: Vec<Pattern>,
    context: Context,
}

impl SourceConfig for FileSourceConfig {
    const TYPE: &'static str = "file";
    const LOCATION: Location = Location::Local(&["path"]);

    fn build(self, context: &Context) -> Result<impl Source, ConfigError> {
        Ok(FileSource(Arc::new(Folder::new(self.into_settings(context)?))))
    }
}

impl FileSourceConfig {
    pub(super) fn into_settings(self, context: &Context) -> Result<Settings, ConfigError> {
        let path = context.path(&self.path).map_err(|error| error.under("path"))?;
        if self.path.contains('*') {
            let error = ConfigError::new(
                "cannot contain `*`; name the folder, and put the pattern in `include`",
            );
            return Err(error.under("path"));
        }
        Ok(Settings {
            stream: path.file_name().map_or("files".into(), |name| name.to_string_lossy().into()),
            include: patterns(&self.include).map_err(|error| error.under("include"))?,
            exclude: patterns(&self.exclude).map_err(|error| error.under("exclude"))?,
            last_line_after: self.last_line_after.map(|after| after.0),
            end: self.end,
            on_data_loss: self.on_data_loss,
            context: context.clone(),
            path,
        })
    }
}

fn patterns(texts: &[String]) -> Result<Vec<Pattern>, ConfigError> {
    let pattern = |text: &String| {
        if text.contains('/') {
            return Err(ConfigError::new(
                "a pattern matches a file's name, and cannot contain `/`",
            ));
        }
        Pattern::new(text)
            .map_err(|error| ConfigError::new(format!("expected a pattern: {}", error.msg)))
    };
    texts.iter().map(pattern).collect()
}

impl Settings {
    pub(super) fn excludes(&self, name: &str) -> bool {
        name.starts_with(['.', '_']) || self.exclude.iter().any(|pattern| pattern.matches(name))
    }

    /// Whether `include` and `exclude` select a file with this name. Other files are read only as
    /// rotated versions of a selected file.
    pub(super) fn selects(&self, name: &str) -> bool {
        let is_included =
            self.include.is_empty() || self.include.iter().any(|pattern| pattern.matches(name));
        is_included && !self.excludes(name)
    }

    pub(super) fn would_read(&self, file: &Path) -> bool {
        let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        real(file) == real(&self.path)
            || file.parent().map(real) == Some(real(&self.path)) && self.selects(&name)
    }

    /// Fails if `file` is a link that leads out of the folders that a pipeline from the REST API
    /// may use.
    pub(super) fn check_allowed(&self, file: &Path) -> Result<()> {
        if self.context.allowed_folders.is_some() {
            self.context.path(&file.to_string_lossy()).map_err(Error::fail)?;
        }
        Ok(())
    }
}
