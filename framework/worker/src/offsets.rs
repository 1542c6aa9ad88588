//! Offsets as people and Kafka Connect write them. The API and the commands share this.

use std::path::Path;

use serde_json::{Value, json};
use shardgate_api::{Error, ErrorKind, Origin, Result, SplitId};
use shardgate_runtime::{Backoff, Offset, Pipeline, Place};

use crate::files::WorkerFile;
use crate::terminal::shell_word;

/// Two who look or edit at once fence each other, so one must go again.
const TRIES: usize = 4;

pub(crate) async fn persist<T, F: Future<Output = Result<T>>>(work: impl Fn() -> F) -> Result<T> {
    let (mut backoff, mut done) = (Backoff::default(), work().await);
    for _ in 1..TRIES {
        if done.as_ref().is_err_and(|error| error.kind() == ErrorKind::Retry) {
            tokio::time::sleep(backoff.next_delay()).await;
            done = work().await;
        }
    }
    done
}

/// What names a pipeline to `offsets` on this machine. One without a `file` is found in the cluster.
pub(crate) fn arguments_for(name: &str, file: Option<&Path>, worker: &WorkerFile) -> String {
    let absolute =
        |path: &Path| shell_word(std::path::absolute(path).unwrap_or(path.into()).display());
    let config = worker.path().map(|path| format!(" --config {}", absolute(path)));
    match file {
        Some(file) => format!("{} --pipeline {name}{}", absolute(file), config.unwrap_or_default()),
        None => format!("{name}{}", config.unwrap_or(" --config WORKER_FILE".into())),
    }
}

/// What `offsets skip --record` takes.
pub(crate) fn record_name(origin: &Origin) -> String {
    let part = origin.part.map(|part| format!("/{part}"));
    format!("{}{}", String::from_utf8_lossy(&origin.offset), part.unwrap_or_default())
}

/// A position without JSON's punctuation.
pub(crate) fn in_words(position: &Value) -> String {
    let Value::Object(fields) = position else { return position.to_string() };
    let field = |(name, value): (&String, &Value)| {
        format!("{name} {}", value.as_str().map_or(value.to_string(), Into::into))
    };
    fields.iter().map(field).collect::<Vec<_>>().join(", ")
}

/// What the two parts of a `partition` are called.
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
