//! A pipeline file's keys, and the pipeline that they make.

use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use sha2::{Digest, Sha256};
use shardgate_api::config::{self, ConfigError, Interval};
use shardgate_api::{Context, Registry};
use shardgate_runtime::Pipeline;

use super::document::Document;
use super::section::Section;
use super::{Mistake, WorkerFile};

/// With its margin, this stays within the brokers' default limit on a transaction's time.
const MAX_COMMIT_INTERVAL: Duration = Duration::from_secs(600);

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
    transforms: Vec<IgnoredAny>,
    sink: Value,
    /// Every sink so far meets either requirement.
    #[serde(rename = "delivery")]
    _delivery: Option<Delivery>,
    #[serde(default)]
    commit: Commit,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum State {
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

pub(crate) struct PipelineFile {
    pub path: PathBuf,
    pub should_run: bool,
    pub pipeline: Pipeline,
}

impl PipelineFile {
    pub(super) fn build(
        document: &Document,
        worker: &WorkerFile,
        registry: &Registry,
    ) -> Result<Self, Vec<Mistake>> {
        let keys: Keys =
            config::parse(&document.expanded()?).map_err(|error| document.locate_all([error]))?;
        let mut context = Context::new(&worker.cluster, &keys.name);
        context.commit_interval = keys.commit.interval.map(|interval| interval.0);
        context.create_topics = worker.create_topics;
        context.names = worker.names.resolve(&worker.cluster).unwrap_or(context.names);

        let source = Section::new("source", &keys.source, document, worker).and_then(|section| {
            registry.build_source(&section.keys, &context).map_err(|error| section.locate(error))
        });
        context.label_names = source.as_ref().map_or(&[], |source| source.label_names());
        let sink = Section::new("sink", &keys.sink, document, worker).and_then(|section| {
            registry.build_sink(&section.keys, &context).map_err(|error| section.locate(error))
        });

        match (keys.mistakes(), source, sink) {
            (mistakes, Ok(source), Ok(sink)) if mistakes.is_empty() => Ok(Self {
                path: document.path.clone(),
                should_run: keys.state == State::Running,
                pipeline: Pipeline {
                    name: keys.name,
                    definition: digest(&document.tree),
                    revision: keys.revision,
                    tasks: keys.tasks.unwrap_or(1),
                    commit_interval: context
                        .commit_interval
                        .unwrap_or_else(|| sink.default_commit_interval()),
                    source,
                    sink,
                },
            }),
            (mistakes, source, sink) => {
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
        if !self.transforms.is_empty() {
            mistakes.push(
                ConfigError::new("this worker has no transforms; leave the list empty")
                    .under("transforms"),
            );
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
pub(super) fn is_name(name: &str) -> bool {
    (1..=100).contains(&name.len())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
}

/// Identifies a definition, whatever its layout and key order. `${...}` is not expanded, so workers
/// with their own addresses or credentials agree. Part of the stored format.
fn digest(unexpanded: &Value) -> String {
    let mut definition = unexpanded.clone();
    if let Some(keys) = definition.as_object_mut() {
        keys.remove("state");
    }
    definition.sort_all_objects();
    Sha256::digest(definition.to_string()).iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_digest_ignores_key_order_and_state_but_no_value() {
        let first = digest(&json!({ "name": "a", "sink": { "x": "1", "y": "2" } }));
        assert_eq!(
            first,
            digest(&json!({ "sink": { "y": "2", "x": "1" }, "state": "paused", "name": "a" }))
        );
        assert_ne!(first, digest(&json!({ "name": "a", "sink": { "x": "1", "y": "3" } })));
    }
}
