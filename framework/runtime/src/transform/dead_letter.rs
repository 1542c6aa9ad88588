//! Builds dead letters: the original record, with headers that give its origin and the reason.

use shardgate_api::{AnySink, Bytes, DeadLetter, Header, LetterPlace, Record, SplitId};

use crate::Pipeline;
use crate::transform::identity;
use crate::transform::output::{ENVELOPE_BYTES, Original, RejectedRecord, Rejecter};

const MAX_REASON_BYTES: usize = 1000;
const MAX_TOPIC_BYTES: usize = 249;

fn cut(text: &str, bytes: usize) -> String {
    text[..text.floor_char_boundary(bytes)].to_owned()
}

pub(crate) fn to_dead_letter(
    letter: RejectedRecord,
    pipeline: &Pipeline,
    task: u32,
    split: &SplitId,
) -> DeadLetter {
    let RejectedRecord { original: Original { record, made_by, is_routed }, by, reason } = letter;
    let steps = &pipeline.transforms;
    let (stage, class, rejected_by) = match by {
        Rejecter::Source => ("TASK_POLL", "source", "source"),
        Rejecter::Step(step) => ("TRANSFORMATION", steps[step].kind, &*steps[step].id),
        Rejecter::Sink if writes_to_kafka(pipeline) => ("KAFKA_PRODUCE", "sink", "sink"),
        Rejecter::Sink => ("TASK_PUT", "sink", "sink"),
    };

    let origin = Some(&record.origin).filter(|origin| !origin.offset.is_empty());
    let position = origin.and_then(|origin| pipeline.source.position_after(origin).ok());
    let offset = origin.map(|origin| String::from_utf8_lossy(&origin.offset).into_owned());
    let reason = cut(&reason, MAX_REASON_BYTES);
    let headers = [
        ("__connect.errors.connector.name", Some(pipeline.name.clone())),
        ("__connect.errors.topic", record.topic.as_ref().map(|topic| cut(topic, MAX_TOPIC_BYTES))),
        ("__connect.errors.offset", offset),
        ("__connect.errors.task.id", Some(task.to_string())),
        ("__connect.errors.stage", Some(stage.into())),
        ("__connect.errors.class.name", Some(class.into())),
        ("__connect.errors.exception.message", Some(reason.clone())),
        ("shardgate.stream", Some(split.stream.to_string())),
        ("shardgate.split", Some(split.name.to_string())),
        ("shardgate.position", position.as_ref().map(ToString::to_string)),
        ("shardgate.part", origin.and_then(|origin| origin.part).map(|part| part.to_string())),
        ("shardgate.rejected_by", Some(rejected_by.into())),
        ("shardgate.made_by", made_by.map(|step| steps[step].id.clone())),
        (
            "shardgate.made_by_one_of",
            made_by
                .and_then(|step| pipeline.count_of_same_type(step))
                .map(|count| count.to_string()),
        ),
        ("shardgate.default_topic", (made_by.is_some() && !is_routed).then(|| "true".into())),
        ("shardgate.timestamp", record.timestamp.map(|time| time.to_string())),
        ("shardgate.identity", record.identity.as_deref().map(identity::to_text)),
        (
            "shardgate.types",
            (!record.annotations.is_empty())
                .then(|| serde_json::json!(record.annotations).to_string()),
        ),
    ];
    let header = |(name, value): (&str, Option<String>)| {
        Some(Header::new(name.into(), Some(Bytes::from(value?))))
    };
    let mut letter = DeadLetter::new(record, split.clone(), reason);
    (letter.position, letter.details) =
        (position, headers.into_iter().filter_map(header).collect());
    letter
}

fn writes_to_kafka(pipeline: &Pipeline) -> bool {
    matches!(&pipeline.sink, AnySink::Transactional(sink) if sink.letter_place() == Some(LetterPlace::Topic))
}

/// The approximate memory of a dead letter that shares no buffer.
pub(crate) fn memory(letter: &DeadLetter) -> usize {
    letter.record.size() + letter.record.annotations.memory() + ENVELOPE_BYTES
}

/// Copies the dead letter's bytes. A rejected record may be a slice that would keep a whole page in
/// memory.
pub(crate) fn detach(letter: &mut DeadLetter) {
    let Record { key, value, headers, origin, .. } = &mut letter.record;
    let headers = headers.iter_mut().map(|header| &mut header.value);
    for part in [key, value].into_iter().chain(headers).flatten().chain([&mut origin.offset]) {
        *part = Bytes::copy_from_slice(part);
    }
}
