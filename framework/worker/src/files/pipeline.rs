//! A pipeline file's keys, and the pipeline that they make.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};
use shardgate_api::config::{self, ByteSize, ConfigError, Interval};
use shardgate_api::{Context, Registry};
use shardgate_runtime::Pipeline;

use super::document::Document;
use super::section::{Section, is_kafka};
use super::worker::kafka_keys;
use super::{Mistake, WorkerFile, samples, transforms};

/// With its margin, this stays within the brokers' default limit on a transaction's time.
const MAX_COMMIT_INTERVAL: Duration = Duration::from_secs(600);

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
    /// Every sink so far meets either requirement.
    #[serde(rename = "delivery")]
    _delivery: Option<Delivery>,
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

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Delivery {
    ExactlyOnce,
    AtLeastOnce,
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
    max_rate: Option<Share>,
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
    /// The keys of the Kafka that it names, expanded.
    pub kafka: Option<Value>,
    pub pipeline: Pipeline,
}

impl PipelineFile {
    /// Builds a definition that is in no file.
    pub(crate) fn from_tree(
        tree: Value,
        folder: &Path,
        worker: &WorkerFile,
        registry: &Registry,
    ) -> Result<Self, Vec<Mistake>> {
        Self::build(&Document::stored(tree, folder), worker, registry)
    }

    pub(super) fn build(
        document: &Document,
        worker: &WorkerFile,
        registry: &Registry,
    ) -> Result<Self, Vec<Mistake>> {
        let mut tree = without(&document.tree, &["tests"]);
        let keys: Keys = config::parse(&document.expand(tree.clone())?)
            .map_err(|error| document.locate_all([error]))?;
        let mut context = Context::new(&worker.cluster, &keys.name);
        context.commit_interval = keys.commit.interval.map(|interval| interval.0);
        context.dead_letter_topic.clone_from(&keys.errors.dead_letter_topic);
        context.create_topics = worker.create_topics;
        context.names = worker.names();
        let mut kafka = None;

        let source = Section::new("source", &keys.source, document, worker).and_then(|section| {
            registry.build_source(&section.keys, &context).map_err(|error| section.locate(error))
        });
        context.label_names = source.as_ref().map_or(&[], |source| source.label_names());
        let sink = Section::new("sink", &keys.sink, document, worker).and_then(|section| {
            kafka = is_kafka(&section.keys).then(|| kafka_keys(&section.keys));
            registry.build_sink(&section.keys, &context).map_err(|error| section.locate(error))
        });

        let mut mistakes = keys.mistakes();
        let transforms = transforms::build(&keys.transforms, registry, &context);
        let transforms = transforms.map_err(|errors| mistakes.extend(errors)).unwrap_or_default();
        if transforms.iter().any(|step| keys.discard_state.contains(&step.state_name())) {
            let error = ConfigError::new(
                "names a transform that the pipeline has. To start it afresh, give it a new `id`",
            );
            mistakes.push(error.under("discard_state"));
        }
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
            (Ok(source), Ok(sink)) if mistakes.is_empty() => Ok(Self {
                path: document.path.clone(),
                folder: document.folder.clone(),
                revision: keys.revision,
                state: keys.state,
                kafka,
                pipeline: Pipeline {
                    name: keys.name,
                    definition: digest(&tree),
                    tasks: keys.tasks.unwrap_or(1),
                    commit_interval: context
                        .commit_interval
                        .unwrap_or_else(|| sink.default_commit_interval()),
                    state_limit: keys.state_limit.map_or(DEFAULT_STATE_LIMIT, |limit| limit.0),
                    discard_state: keys.discard_state,
                    keeps_dead_letters: keys.errors.dead_letter_topic.is_some(),
                    max_rejected_share: keys.errors.max_rate.map_or(1.0, |share| share.0),
                    source,
                    transforms,
                    sink,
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
    fn mistakes(&self) -> Vec<ConfigError> {
        let mut mistakes = Vec::new();
        if !is_name(&self.name) {
            mistakes.push(
                ConfigError::new("expected 1 to 100 letters, digits, `_`, `.` or `-`")
                    .under("name"),
            );
        }
        if self.tasks.is_some_and(|tasks| !(1..=Pipeline::MAX_TASKS).contains(&tasks)) {
            mistakes.push(
                ConfigError::new(format!("must be from 1 to {}", Pipeline::MAX_TASKS))
                    .under("tasks"),
            );
        }
        if self.errors.max_rate.is_some() && self.errors.dead_letter_topic.is_none() {
            let error = ConfigError::new(
                "needs a `dead_letter_topic`; without one, the first rejected record stops its task",
            );
            mistakes.push(error.under("max_rate").under("errors"));
        }
        if self
            .commit
            .interval
            .is_some_and(|interval| interval.0.is_zero() || interval.0 > MAX_COMMIT_INTERVAL)
        {
            mistakes.push(
                ConfigError::new("must be more than zero and at most 10m")
                    .under("interval")
                    .under("commit"),
            );
        }
        mistakes
    }
}

/// Whether `name` can be part of a topic's name.
pub(crate) fn is_name(name: &str) -> bool {
    (1..=100).contains(&name.len())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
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
