//! Chooses and builds a pipeline's checkpoint store, which also holds its dead letters.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use shardgate_api::config::{self, ConfigError};
use shardgate_api::{AnySink, CheckpointStore, Context, LetterPlace};
use shardgate_folder::FolderStore;
use shardgate_kafka::KafkaStore;

use super::document::Document;
use super::kafka::{connect, named_by, resolve};
use super::{Diagnostic, WorkerFile};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct FolderKeys {
    /// A local folder to use instead of Kafka.
    path: String,
}

/// Whether a `checkpoints` section is present and not empty.
fn is_given(checkpoints: &Value) -> bool {
    !checkpoints.is_null() && checkpoints.as_object().is_none_or(|keys| !keys.is_empty())
}

/// `pipeline` is the expanded tree of `document`.
pub(super) fn build(
    pipeline: &Value,
    sink: &AnySink,
    document: &Document,
    worker: &WorkerFile,
    context: &Context,
) -> Result<Arc<dyn CheckpointStore>, Diagnostic> {
    let own = &pipeline["checkpoints"];
    let locate = |error: ConfigError| document.locate_below("checkpoints", error);
    // A separate store's transactions are short, however long the sink's commit interval is.
    let mut context = context.clone();
    context.commit_interval = None;
    let store: Arc<dyn CheckpointStore> = match sink {
        AnySink::Transactional(_) if is_given(own) => {
            let reason = "this sink commits the checkpoints with the records; remove the key";
            return Err(locate(ConfigError::new(reason)));
        }
        AnySink::Transactional(sink) => Arc::clone(sink) as _,
        AnySink::Separate(_) if is_given(own) && !own.is_object() => {
            return Err(locate(ConfigError::new(
                "expected a map, such as `{ path: checkpoints }`",
            )));
        }
        AnySink::Separate(_) if own.get("path").is_some() => {
            let FolderKeys { path } = config::parse(own).map_err(locate)?;
            Arc::new(FolderStore::new(&path, &context).map_err(locate)?)
        }
        AnySink::Separate(_) => {
            let keys = if is_given(own) {
                resolve("checkpoints", own, document, worker)?
            } else {
                default_kafka(pipeline, document, worker).map_err(locate)?
            };
            let store = connect(&keys).and_then(|kafka| KafkaStore::new(kafka, &context, None));
            Arc::new(store.map_err(locate)?)
        }
    };
    check_dead_letter_key(&*store, &context).map_err(locate).map(|()| store)
}

/// The Kafka for checkpoints when the pipeline has no `checkpoints` section.
///
/// A Kafka that only other pipeline files name is never used, because editing those files would
/// move the checkpoints. A pipeline from the API is the exception: its definition is in the
/// cluster's Kafka too, so both would move together.
fn default_kafka(
    pipeline: &Value,
    document: &Document,
    worker: &WorkerFile,
) -> Result<Value, ConfigError> {
    let of_worker_file = worker.kafka.clone().filter(|_| worker.kafkas_of_pipelines.is_empty());
    let of_source = || named_by(pipeline, document, worker).into_iter().next();
    let of_cluster = || match &worker.kafkas_of_pipelines[..] {
        [only] if document.is_from_api => Some(only.clone()),
        _ => None,
    };
    of_worker_file.or_else(of_source).or_else(of_cluster).ok_or_else(|| {
        ConfigError::new(
            "this sink cannot hold the checkpoints, and no Kafka is named for them. Add \
             `checkpoints: { path: FOLDER }` or `checkpoints: { brokers: ... }`, or `kafka` to the \
             worker file",
        )
    })
}

fn check_dead_letter_key(
    store: &dyn CheckpointStore,
    context: &Context,
) -> Result<(), ConfigError> {
    let named = [
        (LetterPlace::Topic, &context.dead_letter_topic),
        (LetterPlace::Table, &context.dead_letter_table),
        (LetterPlace::Path, &context.dead_letter_path),
    ];
    let place = store.letter_place();
    let Some((wrong, _)) = named.iter().find(|(kind, name)| name.is_some() && Some(*kind) != place)
    else {
        return Ok(());
    };
    let advice = place.map_or("this store does not support dead letters".into(), |place| {
        format!("use `{}`", place.key())
    });
    Err(ConfigError::new(format!(
        "dead letters are committed to the same store as the checkpoints; {advice}"
    ))
    .under(wrong.key()))
}
