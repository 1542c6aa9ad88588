//! The pipeline's and the worker's settings that a connector is built with.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::config::ConfigError;
use crate::metrics::Metrics;
use crate::{AnySource, Destination, Error};

/// The settings outside a connector's own section that affect the connector.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Context {
    /// The cluster's name: letters, digits, `-` and `_`.
    pub cluster: String,
    /// The pipeline's name: letters, digits, `-`, `_` and `.`.
    pub pipeline: String,
    /// The pipeline's former names, from `renamed_from`. Older dead letters carry those names.
    pub former_names: Vec<String>,
    /// The pipeline's number of tasks, in all workers together.
    pub tasks: u32,
    /// The commit interval, if the pipeline sets one.
    pub commit_interval: Option<Duration>,
    /// The names of the cluster's internal topics and ids.
    pub names: Names,
    /// Whether missing topics may be created.
    pub create_topics: bool,
    /// How the cluster's internal topics are created.
    pub internal_topics: InternalTopics,
    /// The dead-letter topic, if dead letters go to a [topic](crate::LetterPlace).
    pub dead_letter_topic: Option<String>,
    /// The dead-letter table, if dead letters go to a table.
    pub dead_letter_table: Option<String>,
    /// The dead-letter folder, if dead letters go to a local folder.
    pub dead_letter_path: Option<String>,
    /// The folder against which relative paths are resolved. See [`path`](Self::path).
    pub folder: PathBuf,
    /// The only folders that the pipeline may use. Set for a pipeline that came from the REST API.
    pub allowed_folders: Option<Vec<PathBuf>>,
    /// Further files and folders that a pipeline from the REST API may read.
    pub allowed_files: Vec<PathBuf>,
    /// Whether the pipeline is only being inspected, as by `tap`. The connector must then create
    /// and register nothing, and must take nothing away from a worker that runs the pipeline.
    pub is_observer: bool,
    /// For a sink: the source's [`label_names`](crate::Source::label_names).
    pub label_names: &'static [&'static str],
    source: SourceHandle,
}

#[derive(Clone)]
struct SourceHandle(Option<AnySource>);

impl fmt::Debug for SourceHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0.is_some() { "Some(..)" } else { "None" })
    }
}

impl Context {
    /// The context of `pipeline` in `cluster`.
    pub fn new(cluster: impl Into<String>, pipeline: impl Into<String>) -> Self {
        let cluster = cluster.into();
        Self {
            names: Names::new(&cluster),
            pipeline: pipeline.into(),
            former_names: Vec::new(),
            tasks: 1,
            commit_interval: None,
            create_topics: true,
            internal_topics: InternalTopics::default(),
            dead_letter_topic: None,
            dead_letter_table: None,
            dead_letter_path: None,
            folder: PathBuf::new(),
            allowed_folders: None,
            allowed_files: Vec::new(),
            is_observer: false,
            label_names: &[],
            source: SourceHandle(None),
            cluster,
        }
    }

    /// Makes the connector's own metrics.
    pub fn metrics(&self) -> Metrics {
        Metrics { pipeline: self.pipeline.clone() }
    }

    /// Tells a sink or a store about the pipeline's source.
    #[doc(hidden)]
    pub fn set_source(&mut self, source: &AnySource) {
        self.label_names = source.label_names();
        self.source = SourceHandle(Some(AnySource::clone(source)));
    }

    /// For a sink: asks the source for its [`max_record_bytes`](crate::Source::max_record_bytes).
    pub async fn max_record_bytes(&self) -> crate::Result<Option<usize>> {
        match &self.source.0 {
            Some(source) => source.max_record_bytes().await,
            None => Ok(None),
        }
    }

    /// For a sink: fails if the pipeline's own source [reads](crate::Source::reads) `destination`.
    pub async fn refuse_loop(&self, destination: Destination<'_>) -> crate::Result<()> {
        let Some(source) = &self.source.0 else { return Ok(()) };
        if !source.reads(destination).await? {
            return Ok(());
        }
        let place = match destination {
            Destination::Topic { name, .. } => format!("the topic {name}"),
            Destination::File(path) => format!("the file {}", path.display()),
        };
        Err(Error::fail(format!(
            "the pipeline writes to {place}, which its source reads, so records would loop forever. \
             Write elsewhere, or narrow the source"
        )))
    }

    /// The pipeline names that this pipeline's dead letters can carry: the former names and the
    /// current name.
    pub fn letter_owners(&self) -> Vec<String> {
        self.former_names.iter().chain([&self.pipeline]).cloned().collect()
    }

    /// Resolves a config value to a local file or folder. Pass every configured path through this
    /// method, because it keeps callers of the REST API away from the worker's other files.
    pub fn path(&self, given: &str) -> Result<PathBuf, ConfigError> {
        self.allowed(given, &[], "api.allowed_folders")
    }

    /// Like [`path`](Self::path), for a file that is only read as part of the settings, such as a
    /// certificate. Also accepts [`allowed_files`](Self::allowed_files).
    pub fn file(&self, given: &str) -> Result<PathBuf, ConfigError> {
        self.allowed(given, &self.allowed_files, "api.allowed_files")
    }

    /// Reads a [`file`](Self::file) of UTF-8 text, without its byte order mark.
    pub fn read_text(&self, given: &str, max_mebibytes: usize) -> Result<String, ConfigError> {
        let (path, max_bytes, mut bytes) = (self.file(given)?, max_mebibytes << 20, Vec::new());
        let unreadable = |error| ConfigError::new(format!("cannot be read: {error}"));
        // Opening a named pipe could block forever.
        if !path.metadata().map_err(unreadable)?.is_file() {
            return Err(ConfigError::new("is not a plain file"));
        }
        File::open(path)
            .and_then(|file| file.take(max_bytes as u64 + 1).read_to_end(&mut bytes))
            .map_err(unreadable)?;
        match str::from_utf8(&bytes) {
            _ if bytes.len() > max_bytes => {
                Err(ConfigError::new(format!("is larger than {max_mebibytes}MiB")))
            }
            Ok(text) => Ok(text.trim_start_matches('\u{feff}').to_owned()),
            Err(_) => Err(ConfigError::new("is not UTF-8; save it in that encoding")),
        }
    }

    fn allowed(&self, given: &str, more: &[PathBuf], key: &str) -> Result<PathBuf, ConfigError> {
        if given.trim().is_empty() || given.contains('\0') {
            return Err(ConfigError::new("expected a path"));
        }
        if given == "~" || given.starts_with("~/") {
            return Err(ConfigError::new("only a shell expands `~`; write `${HOME}`"));
        }
        let path: PathBuf = self.folder.join(given).components().collect();
        let Some(allowed) = &self.allowed_folders else { return Ok(path) };
        let is_plain = !Path::new(given).components().any(|part| part == Component::ParentDir);
        if is_plain && allowed.iter().chain(more).any(|folder| is_within(&path, folder)) {
            return Ok(path);
        }
        Err(ConfigError::new(format!("the path is not under the worker file's `{key}`")))
    }
}

/// Whether `path` is inside `folder` once symbolic links are resolved. If the end of the path does
/// not exist yet, its nearest existing ancestor is checked.
fn is_within(path: &Path, folder: &Path) -> bool {
    let mut inside = path.ancestors().take_while(|each| each.starts_with(folder));
    let real = inside.find(|each| each.symlink_metadata().is_ok()).map(Path::canonicalize);
    path.starts_with(folder)
        && real.is_none_or(|real| {
            real.is_ok_and(|real| {
                folder.canonicalize().is_ok_and(|folder| real.starts_with(folder))
            })
        })
}

/// How the topics of checkpoints, definitions, statuses and tasks are created.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct InternalTopics {
    /// The number of replicas of each topic. Default: 3, or fewer if the cluster is smaller.
    pub replication_factor: Option<i16>,
    /// Kafka topic settings, such as `min.insync.replicas`. `cleanup.policy` cannot be changed.
    pub config: BTreeMap<String, String>,
}

impl InternalTopics {
    /// Rejects settings that Kafka would reject, or that would let checkpoints expire.
    #[doc(hidden)]
    pub fn check(&self) -> Result<(), ConfigError> {
        if self.replication_factor.is_some_and(|replicas| replicas < 1) {
            return Err(ConfigError::new("must be at least 1").under("replication_factor"));
        }
        if self.config.get("cleanup.policy").is_some_and(|policy| policy != "compact") {
            let error =
                ConfigError::new("checkpoints would expire unless it is `compact`; remove it");
            return Err(error.under("cleanup.policy").under("config"));
        }
        Ok(())
    }
}

/// The names that a cluster uses in a store that it shares with others.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Names {
    /// Prefix and suffix of the checkpoint topic's name: `{prefix}{pipeline}{suffix}`.
    pub checkpoint_topic: (String, String),
    /// Prefix and suffix of the tasks topic's name. That topic is empty, and each partition
    /// represents a task.
    pub tasks_topic: (String, String),
    /// The topic of all pipelines' definitions.
    pub pipelines_topic: String,
    /// The topic in which workers report their status.
    pub status_topic: String,
    /// The prefix before the pipeline's name in each transactional id.
    pub transactional_id_prefix: String,
    /// The consumer group.
    pub group: String,
}

impl Names {
    /// The default names for `cluster`.
    pub fn new(cluster: &str) -> Self {
        Self {
            checkpoint_topic: (format!("{cluster}."), ".checkpoints".into()),
            transactional_id_prefix: format!("{cluster}."),
            tasks_topic: (format!("{cluster}."), ".tasks".into()),
            pipelines_topic: format!("{cluster}.pipelines"),
            status_topic: format!("{cluster}.status"),
            group: cluster.into(),
        }
    }

    /// Whether `topic` is an internal topic of the cluster, or matches the internal topic names of
    /// any pipeline.
    pub fn is_internal(&self, topic: &str) -> bool {
        let fits = |(before, after): &(String, String)| {
            topic.strip_prefix(before).and_then(|rest| rest.strip_suffix(after)).is_some()
        };
        topic == self.pipelines_topic
            || topic == self.status_topic
            || fits(&self.checkpoint_topic)
            || fits(&self.tasks_topic)
    }
}
