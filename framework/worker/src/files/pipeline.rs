//! A pipeline file's keys, and the pipeline that they make.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};
use shardgate_api::config::{self, ByteSize, ConfigError, Interval};
use shardgate_api::{AnySink, Context, Delivery, Registry};
use shardgate_runtime::Pipeline;

use super::document::Document;
use super::section::Section;
use super::{Mistake, WorkerFile, check_name, samples, store, transforms};

/// With its margin, this stays within the brokers' default limit on a transaction's time.
const MAX_TRANSACTION: Duration = Duration::from_secs(600);

/// A separate sink keeps no transaction open.
const MAX_COMMIT_INTERVAL: Duration = Duration::from_hours(24);

/// It must fit a message, twice if it came through the API.
const MAX_STORED_BYTES: usize = 256 << 10;

const DEFAULT_STATE_LIMIT: usize = 256 << 20;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Keys {
    name: String,
    #[serde(default)]
    revision: u64,
    #[serde(default)]
    state: State,
    tasks: Option<u32>,
    source: Value,
    #[serde(default)]
    transforms: Vec<Value>,
    state_limit: Option<ByteSize>,
    #[serde(default)]
    discard_state: Vec<String>,
    sink: Value,
    delivery: Option<Delivery>,
    /// Read from the tree itself.
    #[serde(rename = "checkpoints")]
    _checkpoints: Option<IgnoredAny>,
    #[serde(default)]
    commit: Commit,
    #[serde(default)]
    errors: Errors,
    /// Read from the document itself.
    #[serde(rename = "tests")]
    _tests: Option<IgnoredAny>,
}

/// What a pipeline should be doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum State {
    #[default]
    Running,
    Paused,
    Stopped,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Commit {
    interval: Option<Interval>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Errors {
    dead_letter_topic: Option<String>,
    dead_letter_table: Option<String>,
    dead_letter_path: Option<String>,
    max_rate: Option<Share>,
}

impl Errors {
    fn keeps_letters(&self) -> bool {
        [&self.dead_letter_topic, &self.dead_letter_table, &self.dead_letter_path]
            .iter()
            .any(|place| place.is_some())
    }
}

/// From 0 to 1.
#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Share(f64);

impl TryFrom<String> for Share {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let percent = text.trim().strip_suffix('%').and_then(|number| number.trim().parse().ok());
        let percent = percent.filter(|percent: &f64| (0.0..=100.0).contains(percent));
        percent.map(|percent| Self(percent / 100.0)).ok_or("expected a share from `0%` to `100%`")
    }
}

pub(crate) struct PipelineFile {
    pub path: PathBuf,
    pub folder: PathBuf,
    /// Without its `tests`, and with `${...}` as it was written.
    pub tree: Value,
    pub revision: u64,
    pub state: State,
    pub pipeline: Pipeline,
}

impl PipelineFile {
    /// Builds a definition that is in no file.
    pub(crate) fn from_tree(
        tree: Value,
        folder: &Path,
        is_from_api: bool,
        worker: &WorkerFile,
        registry: &Registry,
    ) -> Result<Self, Vec<Mistake>> {
        Self::build(&Document::stored(tree, folder, is_from_api), worker, registry)
    }

    pub(crate) fn build(
        document: &Document,
        worker: &WorkerFile,
        registry: &Registry,
    ) -> Result<Self, Vec<Mistake>> {
        let mut tree = without(&document.tree, &["tests"]);
        let expanded = expanded(document)?;
        let keys: Keys = config::parse(&expanded).map_err(|error| document.locate_all([error]))?;
        let mut context = Context::new(&worker.cluster, &keys.name);
        context.commit_interval = keys.commit.interval.map(|interval| interval.0);
        context.dead_letter_topic.clone_from(&keys.errors.dead_letter_topic);
        context.dead_letter_table.clone_from(&keys.errors.dead_letter_table);
        context.dead_letter_path.clone_from(&keys.errors.dead_letter_path);
        context.folder.clone_from(&document.folder);
        context.allowed_folders = document.is_from_api.then(|| worker.api.allowed_folders.clone());
        context.allowed_files.clone_from(&worker.api.allowed_files);
        context.create_topics = worker.create_topics;
        context.names = worker.names();

        let source = Section::new("source", &keys.source, document, worker).and_then(|section| {
            registry.build_source(&section.keys, &context).map_err(|error| section.locate(error))
        });
        context.label_names = source.as_ref().map_or(&[], |source| source.label_names());
        let sink = Section::new("sink", &keys.sink, document, worker).and_then(|section| {
            registry.build_sink(&section.keys, &context).map_err(|error| section.locate(error))
        });

        let mut mistakes = keys.mistakes(sink.as_ref().ok());
        let sink = sink.and_then(|sink| {
            Ok((store::build(&expanded, &sink, document, worker, &context)?, sink))
        });
        let transforms = transforms::build(&keys.transforms, registry, &context);
        let transforms = transforms.map_err(|errors| mistakes.extend(errors)).unwrap_or_default();
        if transforms.iter().any(|step| keys.discard_state.contains(&step.state_name())) {
            let error = ConfigError::new(
                "names a transform that the pipeline has. To start it afresh, give it a new `id`",
            );
            mistakes.push(error.under("discard_state"));
        }
        mistakes.extend(super::kafka::check_no_loop(&expanded, document, worker).err());
        mistakes.extend(samples::read_tests(document).err());
        if tree.to_string().len() > MAX_STORED_BYTES {
            mistakes.push(ConfigError::new(
                "a pipeline may take up to 256KiB as JSON, without its `tests`",
            ));
        }
        // Workers must agree on these two, whatever their own variables say.
        if let Some(tasks) = keys.tasks {
            tree["tasks"] = tasks.to_string().into();
        }
        tree["name"] = keys.name.as_str().into();

        match (source, sink) {
            (Ok(source), Ok((store, sink))) if mistakes.is_empty() => Ok(Self {
                path: document.path.clone(),
                folder: document.folder.clone(),
                revision: keys.revision,
                state: keys.state,
                pipeline: Pipeline {
                    name: keys.name,
                    clock: shardgate_api::Timestamp::now,
                    definition: digest(&tree),
                    tasks: keys.tasks.unwrap_or(1),
                    commit_interval: context
                        .commit_interval
                        .unwrap_or_else(|| sink.default_commit_interval()),
                    state_limit: keys.state_limit.map_or(DEFAULT_STATE_LIMIT, |limit| limit.0),
                    discard_state: keys.discard_state,
                    keeps_dead_letters: keys.errors.keeps_letters(),
                    max_rejected_share: keys.errors.max_rate.map_or(1.0, |share| share.0),
                    source,
                    transforms,
                    sink,
                    store,
                },
                tree,
            }),
            (source, sink) => {
                let mistakes = document.locate_all(mistakes).into_iter();
                Err(mistakes.chain(source.err()).chain(sink.err()).collect())
            }
        }
    }
}

impl Keys {
    fn mistakes(&self, sink: Option<&AnySink>) -> Vec<ConfigError> {
        let mut mistakes = Vec::new();
        mistakes.extend(check_name(&self.name).err().map(|error| error.under("name")));
        if let Some(offered) =
            sink.map(AnySink::delivery).filter(|offered| Some(*offered) < self.delivery)
        {
            let message = format!(
                "this sink delivers {offered}. Remove the key to accept that, or choose another sink"
            );
            mistakes.push(ConfigError::new(message).under("delivery"));
        }
        if self.tasks.is_some_and(|tasks| !(1..=Pipeline::MAX_TASKS).contains(&tasks)) {
            mistakes.push(
                ConfigError::new(format!("must be from 1 to {}", Pipeline::MAX_TASKS))
                    .under("tasks"),
            );
        }
        if self.errors.max_rate.is_some() && !self.errors.keeps_letters() {
            let error = ConfigError::new(
                "needs a `dead_letter_topic`, `dead_letter_table` or `dead_letter_path`; without one, the first rejected record stops its task",
            );
            mistakes.push(error.under("max_rate").under("errors"));
        }
        let (longest, shown) = match sink {
            Some(AnySink::Separate(_)) => (MAX_COMMIT_INTERVAL, "24h"),
            _ => (MAX_TRANSACTION, "10m"),
        };
        if self.commit.interval.is_some_and(|interval| interval.0.is_zero() || interval.0 > longest)
        {
            let error = ConfigError::new(format!("must be more than zero and at most {shown}"));
            mistakes.push(error.under("interval").under("commit"));
        }
        mistakes
    }
}

/// The document without its `tests`, and with `${...}` expanded.
pub(super) fn expanded(document: &Document) -> Result<Value, Vec<Mistake>> {
    document.expand(without(&document.tree, &["tests"]))
}

/// Identifies a definition, whatever its layout and key order. `${...}` is not expanded, so workers
/// with their own addresses or credentials agree. Part of the stored format.
pub(crate) fn digest(unexpanded: &Value) -> String {
    let mut definition = without(unexpanded, &["state", "tests"]);
    definition.sort_all_objects();
    Sha256::digest(definition.to_string()).iter().map(|byte| format!("{byte:02x}")).collect()
}

fn without(tree: &Value, keys: &[&str]) -> Value {
    let mut tree = tree.clone();
    if let Some(all) = tree.as_object_mut() {
        all.retain(|key, _| !keys.contains(&key.as_str()));
    }
    tree
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_digest_ignores_key_order_state_and_tests_but_no_value() {
        let first = digest(&json!({ "name": "a", "sink": { "x": "1", "y": "2" } }));
        assert_eq!(
            first,
            digest(
                &json!({ "sink": { "y": "2", "x": "1" }, "state": "paused", "tests": [], "name": "a" })
            )
        );
        assert_ne!(first, digest(&json!({ "name": "a", "sink": { "x": "1", "y": "3" } })));
    }
}
