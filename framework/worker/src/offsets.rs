//! Converts offsets to and from text and Kafka Connect's JSON, for the REST API and the commands.

use std::path::Path;

use serde_json::{Value, json};
use shardgate_api::{Error, ErrorKind, Origin, Result, SplitId};
use shardgate_runtime::{Backoff, Offset, Pipeline, Place};

use crate::config::WorkerFile;
use crate::terminal::shell_word;

/// Two callers that read or edit offsets at the same time fence each other, so one has to retry.
const MAX_ATTEMPTS: usize = 4;

pub(crate) async fn with_retries<T, F: Future<Output = Result<T>>>(
    work: impl Fn() -> F,
) -> Result<T> {
    let (mut backoff, mut done) = (Backoff::default(), work().await);
    for _ in 1..MAX_ATTEMPTS {
        if done.as_ref().is_err_and(|error| error.kind() == ErrorKind::Retry) {
            tokio::time::sleep(backoff.next_delay()).await;
            done = work().await;
        }
    }
    done
}

/// The command-line arguments that select a pipeline for `shardgate offsets` on this machine.
/// Without a `file`, they select the pipeline by its name in the cluster.
pub(crate) fn arguments_for(name: &str, file: Option<&Path>, worker: &WorkerFile) -> String {
    let absolute =
        |path: &Path| shell_word(std::path::absolute(path).unwrap_or(path.into()).display());
    let config = worker.path().map(|path| format!(" --config {}", absolute(path)));
    match file {
        Some(file) => format!("{} --pipeline {name}{}", absolute(file), config.unwrap_or_default()),
        None => format!("{name}{}", config.unwrap_or(" --config WORKER_FILE".into())),
    }
}

/// A record's name, in the form that `offsets skip --record` accepts.
pub(crate) fn record_name(origin: &Origin) -> String {
    let part = origin.part.map(|part| format!("/{part}"));
    format!("{}{}", String::from_utf8_lossy(&origin.offset), part.unwrap_or_default())
}

/// Formats a position for people, without JSON's punctuation.
pub(crate) fn describe_position(position: &Value) -> String {
    let Value::Object(fields) = position else { return position.to_string() };
    let field = |(name, value): (&String, &Value)| {
        format!("{name} {}", value.as_str().map_or(value.to_string(), Into::into))
    };
    fields.iter().map(field).collect::<Vec<_>>().join(", ")
}

/// The names of the two fields of a `partition` object: the stream's and the split's.
fn fields(pipeline: &Pipeline) -> [&'static str; 2] {
    let names = pipeline.source.label_names();
    [names.first().unwrap_or(&"stream"), names.get(1).unwrap_or(&"split")]
}

pub(crate) fn to_json(pipeline: &Pipeline, offset: Offset) -> Value {
    let [stream, split] = fields(pipeline);
    let position = match offset.place {
        Place::At(position) => position,
        Place::End => pipeline.source.end_offset(),
        Place::Start => Value::Null,
    };
    json!({ "partition": { stream: offset.split.stream, split: offset.split.name }, "offset": position })
}

pub(crate) fn from_json(pipeline: &Pipeline, item: &Value) -> Result<Offset> {
    let [stream, name] = fields(pipeline).map(|field| {
        // Kafka Connect's spelling for a sink's offsets.
        let partition = &item["partition"];
        match partition.get(field).or(partition.get(format!("kafka_{field}")))? {
            Value::Number(number) => Some(number.to_string()),
            other => other.as_str().map(str::to_owned),
        }
    });
    let (Some(stream), Some(name), Some(offset)) = (stream, name, item.get("offset")) else {
        let [stream, name] = fields(pipeline);
        return Err(Error::reject(format!(
            r#"Each item must be {{"partition": {{"{stream}": ..., "{name}": ...}}, "offset": ...}}, with a null offset to reset it"#
        )));
    };
    let place = match offset {
        Value::Null => Place::Start,
        end if *end == pipeline.source.end_offset() => Place::End,
        position => Place::At(position.clone()),
    };
    Ok(Offset { split: SplitId::new(stream, name), place })
}
