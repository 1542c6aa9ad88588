//! Makes the pipeline that a document describes.

use std::path::{Path, PathBuf};

use serde_json::Value;
use sha2::{Digest, Sha256};
use shardgate_api::config::{self, ConfigError};
use shardgate_api::{Context, Registry};
use shardgate_runtime::Pipeline;

use super::document::Document;
use super::keys::{Keys, State};
use super::section::Section;
use super::{Mistake, WorkerFile, samples, store, transforms};

/// It must fit a message, twice if it came through the API.
const MAX_STORED_BYTES: usize = 256 << 10;

const DEFAULT_STATE_LIMIT: usize = 256 << 20;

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
        context.internal_topics.clone_from(&worker.internal_topics);
        context.names = worker.names();
        context.is_observer = document.is_observer;

        let source = Section::new("source", &keys.source, document, worker).and_then(|section| {
            registry.build_source(&section.keys, &context).map_err(|error| section.locate(error))
        });
        if let Ok(source) = &source {
            context.set_source(source);
        }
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
                }
                .with_deadlines(),
                tree,
            }),
            (source, sink) => {
                let mistakes = document.locate_all(mistakes).into_iter();
                Err(mistakes.chain(source.err()).chain(sink.err()).collect())
            }
        }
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
