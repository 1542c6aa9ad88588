//! Loads and validates pipeline files and the worker file.

pub(crate) mod api_policy;
mod checkpoint_store;
mod diagnostics;
pub(crate) mod document;
pub(crate) mod expand;
mod identity;
mod kafka;
mod names;
mod outline;
mod pipeline;
mod pipeline_keys;
pub(crate) mod schema;
pub(crate) mod secrets;
mod section;
pub(crate) mod stored_secrets;
mod test_cases;
pub(crate) mod text;
mod transforms;
mod watch;
mod worker_file;
mod yaml;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::Value;
use shardgate_api::Registry;
use shardgate_api::config::ConfigError;

pub(crate) use self::diagnostics::Diagnostic;
use self::document::Document;
pub(crate) use self::identity::{Identity, short_digest};
pub(crate) use self::kafka::{connect, may_route};
pub(crate) use self::names::check_name;
pub(crate) use self::pipeline::{PipelineFile, digest};
pub(crate) use self::pipeline_keys::State;
pub(crate) use self::section::is_kafka;
pub(crate) use self::stored_secrets::without_secrets;
pub(crate) use self::test_cases::{Input, Sample, Test, TestSuite};
pub(crate) use self::transforms::MAX_STEPS;
pub(crate) use self::watch::Watch;
pub(crate) use self::worker_file::{Listen, OnRemoved, TOKEN_VARIABLE, WorkerFile};

pub(crate) struct Loaded {
    pub worker: WorkerFile,
    pub pipelines: Vec<PipelineFile>,
}

/// Loads the worker file and all pipelines. One invalid file fails the whole load.
pub(crate) fn load(
    paths: &[PathBuf],
    config: Option<&Path>,
    registry: &Registry,
) -> Result<Loaded, Vec<Diagnostic>> {
    let config = worker_file(paths, config);
    let config = config.as_deref();
    let mut worker = config.map(WorkerFile::read).transpose()?.unwrap_or_default();
    shardgate_kafka::limit_connections_per_second(worker.kafka_connections_per_second);
    if worker.kafka.is_none() {
        let (mut found, mut first) = (Vec::<Value>::new(), None);
        // Errors in the files are reported by the second pass below.
        let _ = build_each(paths, config, |document| {
            for keys in kafka::named_by(&pipeline::expanded(document)?, document, &worker) {
                first.get_or_insert_with(|| document.clone());
                found.extend(
                    found.iter().all(|known| known["brokers"] != keys["brokers"]).then_some(keys),
                );
            }
            Ok(())
        });
        (worker.kafkas_of_pipelines, worker.kafka_document) = (found, first);
    }
    let mut paths_by_name = BTreeMap::new();
    let pipelines = build_each(paths, config, |document| {
        let new = diagnostics::find_all(document, |document| {
            PipelineFile::build(document, &worker, registry)
        })?;
        match paths_by_name.insert(new.pipeline.name.clone(), new.path.clone()) {
            Some(other) => Err(same_name(document, &other)),
            None => Ok(new),
        }
    })?;
    Ok(Loaded { worker, pipelines })
}

fn same_name(document: &Document, other: &Path) -> Vec<Diagnostic> {
    let message =
        format!("{} has a pipeline of this name too; rename one of them", other.display());
    document.locate_all([ConfigError::new(message).under("name")])
}

/// Returns `given`, or else a `worker.yaml` in one of the folders or next to one of the files.
fn worker_file(paths: &[PathBuf], given: Option<&Path>) -> Option<PathBuf> {
    let found = || {
        paths
            .iter()
            .map(|path| {
                if path.is_dir() {
                    path.join("worker.yaml")
                } else {
                    path.with_file_name("worker.yaml")
                }
            })
            .find(|file| file.is_file())
    };
    given.map(Path::to_owned).or_else(found)
}

/// Loads only the transforms of each pipeline, and their tests.
pub(crate) fn load_tests(
    paths: &[PathBuf],
    config: Option<&Path>,
    registry: &Registry,
) -> Result<Vec<TestSuite>, Vec<Diagnostic>> {
    build_each(paths, worker_file(paths, config).as_deref(), |document| {
        TestSuite::build(document, registry)
    })
}

/// Calls `build` for every document at `paths`. Returns all results, or all errors.
fn build_each<T>(
    paths: &[PathBuf],
    config: Option<&Path>,
    mut build: impl FnMut(&Document) -> Result<T, Vec<Diagnostic>>,
) -> Result<Vec<T>, Vec<Diagnostic>> {
    let (mut files, mut built, mut diagnostics) = (Vec::new(), Vec::new(), Vec::new());
    for path in paths {
        match files_at(path, config) {
            Ok(found) => files.extend(found),
            Err(diagnostic) => diagnostics.push(diagnostic),
        }
    }
    for file in files {
        let documents =
            Document::read_all(&file).map_err(|diagnostic| diagnostics.push(diagnostic));
        for document in documents.unwrap_or_default() {
            match build(&document) {
                Ok(new) => built.push(new),
                Err(found) => diagnostics.extend(found),
            }
        }
    }
    // An error in a named connection is reported once for each pipeline that uses the connection.
    diagnostics.dedup();
    if diagnostics.is_empty() { Ok(built) } else { Err(diagnostics) }
}

/// Returns `path` if it is a file, or else the folder's pipeline files. Hidden files and the worker
/// file are left out.
fn files_at(path: &Path, config: Option<&Path>) -> Result<Vec<PathBuf>, Diagnostic> {
    if !path.is_dir() {
        return Ok((config != Some(path)).then(|| path.to_owned()).into_iter().collect());
    }
    let config = config.and_then(|config| config.canonicalize().ok());
    let is_pipeline = |file: &PathBuf| {
        let name = file.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        [".yaml", ".yml", ".json"].iter().any(|extension| name.ends_with(extension))
            && !name.starts_with('.')
            && (config.is_none() || file.canonicalize().ok() != config)
    };
    let entries =
        path.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut files: Vec<PathBuf> = entries.map_err(|error| Diagnostic::new(path, None, error))?;
    files.retain(is_pipeline);
    files.sort();
    Ok(files)
}
