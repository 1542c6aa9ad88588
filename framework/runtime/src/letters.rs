//! Makes dead letters: the record as it came, with headers that say where from and why.

use shardgate_api::{Bytes, Header, Record, SplitId};

use crate::Pipeline;
use crate::output::{Letter, Original, Rejecter};

const MAX_REASON_BYTES: usize = 1000;
const MAX_TOPIC_BYTES: usize = 249;

fn cut(text: &str, bytes: usize) -> String {
    text[..text.floor_char_boundary(bytes)].to_owned()
}

pub(crate) fn seal(letter: Letter, pipeline: &Pipeline, task: u32, split: &SplitId) -> Record {
    let Letter { original: Original { mut record, made_by }, by, reason } = letter;
    let steps = &pipeline.transforms;
    let (stage, class, rejected_by) = match by {
        Rejecter::Source => ("TASK_POLL", "source", "source"),
        Rejecter::Step(step) => ("TRANSFORMATION", steps[step].kind, &*steps[step].id),
        Rejecter::Sink => ("KAFKA_PRODUCE", "sink", "sink"),
    };

    // What was made from state has no one place in the source.
    let is_from_state = made_by.is_some_and(|step| steps[step].transform.is_stateful());
    let origin = Some(&record.origin).filter(|origin| !origin.offset.is_empty() && !is_from_state);
    let position = origin.and_then(|origin| pipeline.source.position_after(origin).ok());
    let offset = origin.map(|origin| String::from_utf8_lossy(&origin.offset).into_owned());
    let headers = [
        // The sink knows the letter's own headers by this first one.
        ("__connect.errors.connector.name", Some(pipeline.name.clone())),
        ("__connect.errors.topic", record.topic.take().map(|topic| cut(&topic, MAX_TOPIC_BYTES))),
        ("__connect.errors.offset", offset),
        ("__connect.errors.task.id", Some(task.to_string())),
        ("__connect.errors.stage", Some(stage.into())),
        ("__connect.errors.class.name", Some(class.into())),
        ("__connect.errors.exception.message", Some(cut(&reason, MAX_REASON_BYTES))),
        ("shardgate.stream", Some(split.stream.to_string())),
        ("shardgate.split", Some(split.name.to_string())),
        ("shardgate.position", position.map(|position| position.to_string())),
        ("shardgate.rejected_by", Some(rejected_by.into())),
        ("shardgate.made_by", made_by.map(|step| steps[step].id.clone())),
        // The letter's own time is now, or retention could delete that of an old record at once.
        ("shardgate.timestamp", record.timestamp.take().map(|time| time.to_string())),
    ];
    let header = |(name, value): (&str, Option<String>)| {
        Some(Header::new(name.into(), Some(Bytes::from(value?))))
    };
    record.headers.extend(headers.into_iter().filter_map(header));
    record.partition = None;
    record
}
