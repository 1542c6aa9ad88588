//! Builds the pipeline that a document describes.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;
use sha2::{Digest, Sha256};
use shardgate_api::config::{self, ConfigError};
use shardgate_api::{CheckpointStore, Context, Registry};
use shardgate_runtime::{NoHistory, Pipeline};

use super::document::Document;
use super::pipeline_keys::{Keys, State};
use super::section::Section;
use super::{
    Diagnostic, Identity, WorkerFile, api_policy, checkpoint_store, diagnostics, test_cases,
    transforms,
};
use crate::history;

/// A definition must fit into one Kafka message. A definition from the API is stored in that
/// message twice: as a flat config and as a tree.
const MAX_STORED_BYTES: usize = 256 << 10;

const DEFAULT_STATE_LIMIT: usize = 256 << 20;

pub(crate) struct PipelineFile {
    pub path: PathBuf,
    pub folder: PathBuf,
    /// The definition without its `tests`, and with `${...}` not expanded.
    pub tree: Value,
    pub revision: u64,
    pub state: State,
    pub is_from_api: bool,
    /// The pipeline has no history until [`history::Sources::attach`] adds one.
    pub pipeline: Pipeline,
    pub identity: Identity,
    /// The connection keys of a `kafka` sink, expanded.
    pub sink_kafka: Option<Value>,
    pub dead_letter_topic: Option<String>,
    /// The part of the checkpoint store that holds the history, if the worker has no Kafka.
    pub history_store: Option<Arc<dyn CheckpointStore>>,
}

impl PipelineFile {
    /// Builds a definition that does not come from a file.
    pub(crate) fn from_tree(
        tree: Value,
        folder: &Path,
        is_from_api: bool,
        worker: &WorkerFile,
        registry: &Registry,
    ) -> Result<Self, Vec<Diagnostic>> {
        diagnostics::find_all(&Document::stored(tree, folder, is_from_api), |document| {
            if is_from_api {
                api_policy::check(&document.tree, worker)?;
            }
            Self::build(document, worker, registry)
        })
    }

    pub(crate) fn build(
        document: &Document,
        worker: &WorkerFile,
        registry: &Registry,
    ) -> Result<Self, Vec<Diagnostic>> {
        let mut tree = without(&document.tree, &["tests"]);
        let expanded = expanded(document)?;
        let keys: Keys = config::parse(&expanded).map_err(|error| document.locate_all([error]))?;
        let mut context = Context::new(&worker.cluster, &keys.name);
        context.former_names =
            keys.renamed_from.iter().chain(&document.earlier_names).cloned().collect();
        context.tasks = keys.tasks.unwrap_or(1).max(1);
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
            let source = registry.build_source(&section.keys, &context);
            Ok((source.map_err(|error| section.locate(error))?, section.keys))
        });
        if let Ok((source, _)) = &source {
            context.set_source(source);
        }
        let build_sink = |context: &Context| {
            let section = Section::new("sink", &keys.sink, document, worker)?;
            let sink = registry.build_sink(&section.keys, context);
            Ok::<_, Diagnostic>((sink.map_err(|error| section.locate(error))?, section.keys))
        };
        let sink = build_sink(&context);

        let mut diagnostics = keys.check(sink.as_ref().ok().map(|(sink, _)| sink));
        let sink = sink.and_then(|(sink, section)| {
            Ok((
                checkpoint_store::build(&expanded, &sink, document, worker, &context)?,
                sink,
                section,
            ))
        });
        let transforms = transforms::build(&keys.transforms, registry, &context);
        let transforms =
            transforms.map_err(|errors| diagnostics.extend(errors)).unwrap_or_default();
        if transforms.iter().any(|step| keys.discard_state.contains(&step.state_name())) {
            let error = ConfigError::new(
                "names a transform that the pipeline still has. To start it with empty state, give it a new `id`",
            );
            diagnostics.push(error.under("discard_state"));
        }
        diagnostics.extend(super::kafka::check_no_loop(&expanded, document, worker).err());
        diagnostics.extend(test_cases::read_tests(document).err());
        if tree.to_string().len() > MAX_STORED_BYTES {
            diagnostics.push(ConfigError::new(
                "a pipeline may take up to 256KiB as JSON, without its `tests`",
            ));
        }
        // Store these two keys expanded: workers must agree on them even if their variables differ.
        if let Some(tasks) = keys.tasks {
            tree["tasks"] = tasks.to_string().into();
        }
        tree["name"] = keys.name.as_str().into();

        let ((source, source_keys), (store, sink, sink_keys)) = match (source, sink) {
            (Ok(source), Ok(sink)) if diagnostics.is_empty() => (source, sink),
            (source, sink) => {
                let diagnostics = document.locate_all(diagnostics).into_iter();
                return Err(diagnostics.chain(source.err()).chain(sink.err()).collect());
            }
        };
        let former = keys.renamed_from.as_ref().map(|name| {
            let mut former = document.clone();
            former.tree = without(&tree, &["renamed_from"]);
            former.tree["name"] = name.as_str().into();
            Self::build(&former, worker, registry).map(|former| Box::new(former.pipeline))
        });
        let history_store = worker.cluster_kafka().is_none().then(|| {
            let mut context = context.clone();
            context.pipeline = history::store::PIPELINE_NAME.into();
            (context.dead_letter_table, context.dead_letter_path) = (None, None);
            checkpoint_store::build(&expanded, &build_sink(&context)?.0, document, worker, &context)
        });
        let history_store = history_store.transpose().map_err(|diagnostic| vec![diagnostic])?;
        let identity =
            Identity::new(&tree, &expanded, &source_keys, &sink_keys, &document.folder, registry);
        let pipeline = Pipeline {
            name: keys.name,
            clock: shardgate_api::Timestamp::now,
            definition: digest(&tree),
            expansion: identity.expansion.clone(),
            former: former.transpose()?,
            history: Arc::new(NoHistory),
            tasks: keys.tasks.unwrap_or(1),
            commit_interval: context
                .commit_interval
                .unwrap_or_else(|| sink.default_commit_interval()),
            state_limit: keys.state_limit.map_or(DEFAULT_STATE_LIMIT, |limit| limit.0),
            discard_state: keys.discard_state,
            keeps_dead_letters: keys.errors.has_dead_letter_queue(),
            max_rejected_share: keys.errors.max_rate.map_or(1.0, |share| share.0),
            source,
            transforms,
            sink,
            store,
        };
        Ok(Self {
            path: document.path.clone(),
            folder: document.folder.clone(),
            revision: keys.revision,
            state: keys.state,
            is_from_api: document.is_from_api,
            pipeline: pipeline.with_deadlines(),
            sink_kafka: super::is_kafka(&sink_keys).then(|| super::kafka::kafka_keys(&sink_keys)),
            dead_letter_topic: context.dead_letter_topic,
            identity,
            history_store,
            tree,
        })
    }
}

/// The document without its `tests`, and with `${...}` expanded.
pub(super) fn expanded(document: &Document) -> Result<Value, Vec<Diagnostic>> {
    document.expand(without(&document.tree, &["tests"]))
}

/// Identifies a definition, regardless of its layout and key order. `${...}` is not expanded, so
/// workers with different addresses or credentials get the same digest. Part of the stored format.
pub(crate) fn digest(unexpanded: &Value) -> String {
    let mut definition = without(unexpanded, &["state", "tests"]);
    definition.sort_all_objects();
    sha256_hex(&definition)
}

/// The SHA-256 of compact JSON, in hex.
pub(super) fn sha256_hex(value: &Value) -> String {
    Sha256::digest(value.to_string()).iter().map(|byte| format!("{byte:02x}")).collect()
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
