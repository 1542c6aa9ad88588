//! The stored format, as `docs/stored-format.md` describes it. Every later version must read it.

pub(crate) mod state;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use shardgate_api::{Entry, Error, Interest, Result, SplitId};

use crate::DeadLetterState;

/// An entry carries the version of the format that last changed its kind. So workers of format 1 can
/// run beside newer ones until a start or a generation is stored.
const VERSION_1: u64 = 1;
const VERSION_2: u64 = 2;

/// A later release may add fields and kinds of keys whose names begin with this, without a new
/// version. Workers that do not know them ignore them.
const EXTENSION_PREFIX: char = '_';

/// The first element of each key that this release writes.
const KINDS: [&str; 8] =
    ["split", "state", "start", "end", "generation", "writer", "prepared", "replay"];

/// The most tasks that a pipeline may have.
pub(crate) const MAX_TASKS: u32 = 256;

/// The task number under which a replay of dead letters writes.
pub(crate) const REPLAY: u32 = shardgate_api::WriterId::REPLAY_TASK;

/// How far a split has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Stage {
    Open,
    /// Its last position is in this checkpoint. It is never opened again.
    Drained,
    #[serde(rename = "SHARD_END")]
    Ended,
}

/// One split's checkpoint.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Checkpoint {
    pub stage: Stage,
    /// Written even when null. A damaged value without this field is then refused, instead of
    /// restarting the split.
    #[serde(deserialize_with = "Option::deserialize")]
    pub position: Option<Value>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub read_through: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub expired: bool,
    pub placement: u32,
    pub parents: Vec<Arc<str>>,
    /// The parents that a listing lacked before this checkpoint was written.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unlisted_parents: Vec<Arc<str>>,
    /// Whether the store holds state entries of this split.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_state: bool,
    /// Whether its parents had state, and all of that is copied.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub inherited: bool,
    /// The time of the pipeline's end, once all records before that end are delivered. Only in
    /// format 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub finished_at: Option<Timestamp>,
    /// The [version](shardgate_api::Identity::version) of its last record, if the sink needs those. Only
    /// in format 2.
    #[serde(default, rename = "record_version", skip_serializing_if = "Option::is_none")]
    pub version: Option<u64>,
}

impl Checkpoint {
    /// The checkpoint of a split that was just discovered.
    pub(crate) fn new(placement: u32, parents: Vec<Arc<str>>) -> Self {
        Self {
            stage: Stage::Open,
            position: None,
            read_through: None,
            expired: false,
            placement,
            parents,
            unlisted_parents: Vec::new(),
            has_state: false,
            inherited: false,
            finished_at: None,
            version: None,
        }
    }
}

/// The task that owns the split at `placement`.
pub(crate) fn owner(placement: u32, tasks: u32) -> u32 {
    ((u64::from(placement) * u64::from(tasks)) >> 32) as u32
}

/// Where a stream starts, as resolved when the pipeline first listed it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ResolvedStart {
    pub setting: String,
    #[serde(deserialize_with = "Option::deserialize")]
    pub position: Option<Value>,
    pub pinned_at: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub oldest: Option<Timestamp>,
}

/// Where a backfill stops, as resolved when the pipeline first ran with this setting.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ResolvedEnd {
    pub setting: String,
    pub time: Timestamp,
    pub details: Value,
}

/// One version of a pipeline.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Generation {
    /// A digest, so that no secret in the definition is stored. No task runs in a generation without one.
    #[serde(deserialize_with = "Option::deserialize")]
    pub definition: Option<String>,
    pub tasks: u32,
    /// The prefix of the writers' transactional ids. It is the same in all generations.
    pub fencing_scope: String,
    /// A digest of the names that are read and written, on which all workers must agree.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expansion: Option<String>,
    /// The pipeline that has taken over these checkpoints.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub renamed_to: Option<String>,
    /// Only in format 1. The next change moves them into entries of their own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub starts: Option<BTreeMap<String, ResolvedStart>>,
}

impl Generation {
    fn version(&self) -> u64 {
        if self.starts.is_some() { VERSION_1 } else { VERSION_2 }
    }
}

/// A generation is stored twice, under two keys, so that compaction removes neither.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Phase {
    Changing,
    Ready,
}

/// A number that rises with each writer of a task, and with each of its commits.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct LastWriter {
    pub epoch: u64,
    /// See [`Writer::state`](shardgate_api::Writer::state).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sink: Option<Value>,
}

/// Output that a separate sink has prepared, and may not have published yet.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Prepared {
    pub generation: u32,
    pub token: Value,
}

/// How far the dead letters in one partition, table section or file have been replayed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Bookmark {
    pub number: i64,
    /// When the newest replayed dead letter was written. A newer one was not replayed, whatever its
    /// number.
    pub written: Timestamp,
    /// The dead letters up to `number` that were not delivered: the first and last number of each run, in
    /// order, and what became of it. Only in format 2.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub undelivered: Vec<(i64, i64, DeadLetterState)>,
}

/// An entry of the checkpoint store, other than state.
#[derive(Debug, PartialEq)]
pub(crate) enum Stored {
    Split(SplitId, Checkpoint),
    /// Keyed by its stream.
    Start(String, ResolvedStart),
    End(ResolvedEnd),
    Generation(u32, Phase, Generation),
    Writer(u32, LastWriter),
    /// Keyed by its task and its index.
    Prepared((u32, u32), Prepared),
    Replay(String, Bookmark),
}

#[derive(Serialize)]
struct Versioned<'a, T> {
    version: u64,
    #[serde(flatten)]
    body: &'a T,
}

impl Stored {
    pub(crate) fn deletion(id: &SplitId) -> Entry {
        Entry::new(json!(["split", id.stream, id.name]).to_string().into_bytes(), None)
    }

    pub(crate) fn start_deletion(stream: &str) -> Entry {
        Entry::new(json!(["start", stream]).to_string().into_bytes(), None)
    }

    pub(crate) fn end_deletion() -> Entry {
        Entry::new(json!(["end"]).to_string().into_bytes(), None)
    }

    pub(crate) fn unprepared((task, index): (u32, u32)) -> Entry {
        Entry::new(json!(["prepared", task, index]).to_string().into_bytes(), None)
    }

    pub(crate) fn encode(&self) -> Entry {
        fn entry(key: Value, version: u64, body: &impl Serialize) -> Entry {
            let value = serde_json::to_vec(&Versioned { version, body });
            Entry::new(key.to_string().into_bytes(), Some(value.expect("all keys are strings")))
        }
        match self {
            Self::Split(id, checkpoint) => {
                let is_of_format_1 =
                    checkpoint.finished_at.is_none() && checkpoint.version.is_none();
                let version = if is_of_format_1 { VERSION_1 } else { VERSION_2 };
                entry(json!(["split", id.stream, id.name]), version, checkpoint)
            }
            Self::End(end) => entry(json!(["end"]), VERSION_2, end),
            Self::Start(stream, pin) => entry(json!(["start", stream]), VERSION_2, pin),
            Self::Generation(number, phase, generation) => {
                entry(json!(["generation", number, phase]), generation.version(), generation)
            }
            Self::Replay(shelf, bookmark) => {
                let version = if bookmark.undelivered.is_empty() { VERSION_1 } else { VERSION_2 };
                entry(json!(["replay", shelf]), version, bookmark)
            }
            Self::Writer(task, writer) => {
                let version = if writer.sink.is_none() { VERSION_1 } else { VERSION_2 };
                entry(json!(["writer", task]), version, writer)
            }
            Self::Prepared((task, index), output) => {
                entry(json!(["prepared", task, index]), VERSION_1, output)
            }
        }
    }

    pub(crate) fn decode(key: &[u8], value: &[u8]) -> Result<Self> {
        Self::parse(key, value).map_err(|reason| unreadable(key, reason))
    }

    fn parse(key: &[u8], value: &[u8]) -> Result<Self, Box<dyn std::error::Error>> {
        let parts: Value = serde_json::from_slice(key).unwrap_or_default();
        // The store would treat another spelling as another key, so newer values would not replace it.
        if parts.to_string().as_bytes() != key {
            return Err("the key is not a JSON array without spaces".into());
        }
        match parts.as_array().map(Vec::as_slice) {
            Some([kind, Value::String(stream), Value::String(name)]) if kind == "split" => {
                let (_, checkpoint) = versioned_body(value, VERSION_1..=VERSION_2)?;
                Ok(Self::Split(SplitId::new(stream.as_str(), name.as_str()), checkpoint))
            }
            Some([kind]) if kind == "end" => {
                Ok(Self::End(versioned_body(value, VERSION_2..=VERSION_2)?.1))
            }
            Some([kind, Value::String(stream)]) if kind == "start" => {
                Ok(Self::Start(stream.clone(), versioned_body(value, VERSION_2..=VERSION_2)?.1))
            }
            Some([kind, number, phase]) if kind == "generation" => {
                let (version, generation) =
                    versioned_body::<Generation>(value, VERSION_1..=VERSION_2)?;
                if version != generation.version() {
                    return Err("it must have `starts` in format version 1, and only then".into());
                }
                if !(1..=MAX_TASKS).contains(&generation.tasks) {
                    return Err("its task count is out of range".into());
                }
                Ok(Self::Generation(
                    u32::deserialize(number)?,
                    Phase::deserialize(phase)?,
                    generation,
                ))
            }
            Some([kind, Value::String(shelf)]) if kind == "replay" => {
                Ok(Self::Replay(shelf.clone(), versioned_body(value, VERSION_1..=VERSION_2)?.1))
            }
            Some([kind, task]) if kind == "writer" => Ok(Self::Writer(
                u32::deserialize(task)?,
                versioned_body(value, VERSION_1..=VERSION_2)?.1,
            )),
            Some([kind, task, index]) if kind == "prepared" => Ok(Self::Prepared(
                (u32::deserialize(task)?, u32::deserialize(index)?),
                body(value)?,
            )),
            _ => Err("the key is of an unknown kind".into()),
        }
    }
}

pub(crate) fn is_generation(key: &[u8]) -> bool {
    key.starts_with(br#"["generation","#)
}

/// Why an entry of the store is skipped.
#[derive(Debug, PartialEq)]
pub(crate) enum Skip {
    /// A later release has added this kind of key, and lets older workers ignore it.
    Extension,
    /// No release can have written it.
    Foreign,
}

/// Says whether to skip an entry. A damaged entry of ours, or an entry of a later format, is not
/// skipped: decoding it stops the task.
pub(crate) fn skip(key: &[u8], value: &[u8]) -> Option<Skip> {
    let kind = key.trim_ascii_start().strip_prefix(b"[").and_then(|rest| {
        rest.trim_ascii_start().strip_prefix(b"\"")?.split(|byte| *byte == b'"').next()
    });
    let Some(kind) = kind else { return Some(Skip::Foreign) };
    if KINDS.iter().any(|known| known.as_bytes() == kind) {
        return None;
    }
    if kind.first() == Some(&(EXTENSION_PREFIX as u8)) {
        return Some(Skip::Extension);
    }
    let has_version =
        serde_json::from_slice::<Value>(value).is_ok_and(|body| body["version"].is_u64());
    (!has_version).then_some(Skip::Foreign)
}

/// Says how much of an entry a load or a running task needs. State entries are read later, and only by
/// the tasks that need them.
pub(crate) fn interest(key: &[u8], value: Option<&[u8]>) -> Interest {
    match (skip(key, value.unwrap_or_default()), value) {
        _ if state::is_state(key) => Interest::None,
        (Some(Skip::Extension), _) => Interest::None,
        (Some(Skip::Foreign), Some(_)) => Interest::Presence,
        // A deletion may remove an entry of an unknown kind, which would stop the task.
        (Some(Skip::Foreign), None) if !key.starts_with(b"[") => Interest::None,
        _ => Interest::Whole,
    }
}

/// The warning about a [foreign](Skip::Foreign) entry. Its key and value may be someone's data, so neither is shown.
pub(crate) const FOREIGN_ENTRY: &str =
    "skipping what another program has written to the checkpoint store; check who writes there";

fn unreadable(key: &[u8], reason: impl std::fmt::Display) -> Error {
    let key = String::from_utf8_lossy(&key[..key.len().min(400)]).replace(char::is_control, "?");
    Error::fail(format!(
        "the stored checkpoint with the key {key} cannot be read: {reason}. Nothing was \
         reset: run the version that stored it, or fix the entry as docs/runbook.md describes"
    ))
}

/// Parses a value of a kind that has not changed since format 1.
fn body<T: DeserializeOwned>(value: &[u8]) -> Result<T, Box<dyn std::error::Error>> {
    versioned_body(value, VERSION_1..=VERSION_1).map(|(_, body)| body)
}

fn versioned_body<T: DeserializeOwned>(
    value: &[u8],
    known: RangeInclusive<u64>,
) -> Result<(u64, T), Box<dyn std::error::Error>> {
    let mut fields: serde_json::Map<String, Value> = serde_json::from_slice(value)?;
    fields.retain(|name, _| !name.starts_with(EXTENSION_PREFIX));
    match fields.remove("version").as_ref().and_then(Value::as_u64) {
        Some(version) if known.contains(&version) => {
            Ok((version, T::deserialize(Value::Object(fields))?))
        }
        Some(other) => Err(format!("it has format version {other}, not {}", known.end()).into()),
        None => Err("it has no format version".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIXTURES: [&str; 2] = [
        include_str!("../../../fixtures/format-1.tsv"),
        include_str!("../../../fixtures/format-2.tsv"),
    ];

    #[test]
    fn each_format_is_read_and_written_unchanged() {
        let lines = FIXTURES.into_iter().flat_map(str::lines);
        for (key, value) in lines.map(|line| line.split_once('\t').unwrap()) {
            let entry = Stored::decode(key.as_bytes(), value.as_bytes()).unwrap().encode();
            assert_eq!(String::from_utf8(entry.key).unwrap(), key);
            assert_eq!(String::from_utf8(entry.value.unwrap()).unwrap(), value);
        }
    }

    #[test]
    fn damaged_and_newer_entries_are_refused_with_the_reason() {
        let key = r#"["split","s","a"]"#;
        for (key, value, reason) in [
            (key, "not json", "expected"),
            (key, "{}", "no format version"),
            (key, r#"{"version":3}"#, "format version 3"),
            (key, r#"{"version":1,"stage":"open","placement":0,"parents":[]}"#, "position"),
            (r#"["split", "s", "a"]"#, "{}", "without spaces"),
            (r#"["lease","s"]"#, "{}", "unknown kind"),
            (r#"["start","s"]"#, r#"{"version":3}"#, "format version 3"),
            (
                r#"["generation",1,"ready"]"#,
                r#"{"version":1,"definition":null,"tasks":1,"fencing_scope":""}"#,
                "must have `starts`",
            ),
        ] {
            let error = Stored::decode(key.as_bytes(), value.as_bytes()).unwrap_err().to_string();
            assert!(error.contains(reason) && error.contains(key), "{error}");
        }
    }

    #[test]
    fn a_field_that_a_later_release_marks_as_optional_is_ignored_and_any_other_is_refused() {
        let key = br#"["writer",0]"#;
        let decoded = Stored::decode(key, br#"{"version":1,"epoch":3,"_since":{"a":1}}"#);
        assert_eq!(decoded.unwrap(), Stored::Writer(0, LastWriter { epoch: 3, sink: None }));
        assert!(Stored::decode(key, br#"{"version":1,"epoch":3,"since":1}"#).is_err());
    }

    #[test]
    fn only_entries_that_cannot_be_ours_are_skipped() {
        for (key, value, expected) in [
            ("hello", r#"{"version":1}"#, Some(Skip::Foreign)),
            ("", "text", Some(Skip::Foreign)),
            (r#"{"id":1}"#, "{}", Some(Skip::Foreign)),
            (r#"["jdbc-source",{"table":"t"}]"#, r#"{"offset":7}"#, Some(Skip::Foreign)),
            (r#"["_index",1]"#, r#"{"version":1}"#, Some(Skip::Extension)),
            (r#"["lease","s"]"#, r#"{"version":2}"#, None),
            (r#"["split","s","a"]"#, "junk", None),
            (r#" [ "split", "s", "a"]"#, "{}", None),
            (r#"["split","s"#, "{}", None),
        ] {
            assert_eq!(skip(key.as_bytes(), value.as_bytes()), expected, "{key}");
        }
    }

    #[test]
    fn the_ring_is_cut_into_equal_arcs() {
        let owners = [0, (1 << 30) - 1, 1 << 30, 1 << 31, u32::MAX].map(|point| owner(point, 4));
        assert_eq!(owners, [0, 0, 1, 2, 3]);
    }
}
