//! The `batch` transform, which joins records with the same key into one record.
//!
//! The state of an open batch is a head entry with a timer, plus one entry for each value. A commit
//! therefore stores only the values that were added. This layout is part of the stored format.

use std::time::Duration;

use base64_simd::STANDARD as BASE64;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use shardgate_api::config::{ByteSize, ConfigError, Interval};
use shardgate_api::{
    Bytes, Clock, Context, Error, Payload, Result, Scope, Timer, Transform, TransformConfig,
    Verdict,
};

use super::digest::digest;
use crate::parts::Record;

/// The maximum size of one state entry. A larger value is sent as a batch of its own.
const MAX_HELD_BYTES: usize = 512 << 10;
const MAX_SIZE: usize = 8 << 20;
const MAX_COUNT: usize = 10_000;

/// Joins records that have the same key and topic. A batch is sent as soon as it reaches any limit.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct BatchConfig {
    /// The maximum number of records in a batch. Default: 100.
    max_count: Option<usize>,
    /// The maximum size of the joined value. A larger record is sent alone. Default: 512KiB.
    max_size: Option<ByteSize>,
    /// The maximum time that a batch stays open. Default: 1s.
    max_wait: Option<Interval>,
    /// How the values are joined.
    #[serde(default)]
    format: Format,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Format {
    #[default]
    JsonArray,
    Lines,
}

impl Format {
    /// Returns the prefix, the separator between values, and the terminator.
    fn punctuation(self) -> (&'static [u8], u8, u8) {
        match self {
            Self::JsonArray => (b"[", b',', b']'),
            Self::Lines => (b"", b'\n', b'\n'),
        }
    }

    fn item(self, value: &mut Payload) -> Result<Bytes> {
        if self == Self::JsonArray {
            value.json()?;
        }
        let bytes = value.bytes()?;
        let item = match self {
            Self::JsonArray => bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes),
            Self::Lines => bytes.strip_suffix(b"\n").unwrap_or(bytes),
        };
        if self == Self::Lines && item.contains(&b'\n') {
            return Err(Error::reject(
                "the value has several lines, which `format: lines` would split apart",
            ));
        }
        Ok(bytes.slice_ref(item))
    }
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Head {
    /// The records' key, in base64.
    key: Option<String>,
    topic: Option<String>,
    partition: Option<i32>,
    timestamp: Option<i64>,
    format: Format,
    count: usize,
    /// The length of the joined value.
    size: usize,
}

impl Head {
    fn new(record: &mut Record, format: Format) -> Result<Self> {
        let key = record.key.as_mut().map(Payload::bytes).transpose()?;
        Ok(Self {
            key: key.map(|key| BASE64.encode_to_string(key)),
            topic: record.topic.as_deref().map(str::to_owned),
            partition: record.partition,
            timestamp: record.timestamp,
            format,
            count: 0,
            size: format.punctuation().0.len(),
        })
    }

    fn name(&self) -> String {
        digest(&json(&(&self.key, &self.topic, self.partition)))
    }

    fn read(name: &str, scope: &dyn Scope) -> Result<Option<(Self, Option<Timer>)>> {
        let Some((head, timer)) = scope.get(name) else { return Ok(None) };
        Ok(Some((serde_json::from_slice(head).map_err(|_| damaged())?, timer)))
    }

    /// Emits the stored values followed by `last`, and removes the batch's state entries.
    fn send(self, name: &str, last: Option<&[u8]>, scope: &mut dyn Scope) -> Result<()> {
        let (opening, between, closing) = self.format.punctuation();
        let mut value = opening.to_vec();
        for index in 0..self.count {
            let item = format!("{name}/{index}");
            value.extend_from_slice(scope.get(&item).ok_or_else(damaged)?.0);
            value.push(between);
            scope.remove(&item);
        }
        match last {
            Some(last) => value.extend_from_slice(last),
            None => drop(value.pop()),
        }
        value.push(closing);
        scope.remove(name);

        let key =
            self.key.map(|key| BASE64.decode_to_vec(key)).transpose().map_err(|_| damaged())?;
        let mut record =
            shardgate_api::Record::new(key, Some(value)).map(|part| Bytes::from(part).into());
        (record.timestamp, record.partition) = (self.timestamp, self.partition);
        record.topic = self.topic.map(Into::into);
        scope.emit(record)
    }
}

fn json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("all keys are strings")
}

fn damaged() -> Error {
    Error::fail("the stored state of an open batch is damaged")
}

struct Batch {
    max_count: usize,
    max_size: usize,
    max_wait: Duration,
    format: Format,
}

impl TransformConfig for BatchConfig {
    const TYPE: &'static str = "batch";

    fn build(self, _: &Context) -> Result<impl Transform, ConfigError> {
        let batch = Batch {
            max_count: self.max_count.unwrap_or(100),
            max_size: self.max_size.map_or(512 << 10, |size| size.0),
            max_wait: self.max_wait.map_or(Duration::from_secs(1), |wait| wait.0),
            format: self.format,
        };
        if !(1..=MAX_COUNT).contains(&batch.max_count) {
            return Err(
                ConfigError::new(format!("must be from 1 to {MAX_COUNT}")).under("max_count")
            );
        }
        if !(1..=MAX_SIZE).contains(&batch.max_size) {
            return Err(
                ConfigError::new("must be more than zero and at most 8MiB").under("max_size")
            );
        }
        if batch.max_wait < Duration::from_millis(1) {
            return Err(ConfigError::new("must be at least 1ms").under("max_wait"));
        }
        Ok(batch)
    }
}

impl Transform for Batch {
    fn apply(&self, record: &mut Record, scope: &mut dyn Scope) -> Result<Verdict> {
        let fresh = Head::new(record, self.format)?;
        let name = fresh.name();
        let Some(value) = &mut record.value else {
            // A tombstone must not overtake the values that it deletes.
            self.on_timer(&name, scope)?;
            return Ok(Verdict::Keep);
        };
        let item = self.format.item(value)?;

        let mut open = Head::read(&name, scope)?;
        let has_no_room = |(head, _): &mut (Head, _)| {
            head.format != self.format || head.size + item.len() + 1 > self.max_size
        };
        if let Some((head, _)) = open.take_if(has_no_room) {
            head.send(&name, None, scope)?;
        }
        let (mut head, timer) = open.unwrap_or((fresh, None));
        head.size += item.len() + 1;
        if head.count + 1 >= self.max_count
            || head.size >= self.max_size
            || item.len() > MAX_HELD_BYTES
        {
            head.send(&name, Some(&item), scope)?;
        } else {
            scope.put(&format!("{name}/{}", head.count), &item, None)?;
            head.count += 1;
            let timer = timer.unwrap_or_else(|| scope.timer(Clock::Wall, self.max_wait));
            scope.put(&name, &json(&head), Some(timer))?;
        }
        Ok(Verdict::Drop)
    }

    fn is_stateful(&self) -> bool {
        true
    }

    fn on_timer(&self, name: &str, scope: &mut dyn Scope) -> Result<()> {
        Head::read(name, scope)?.map_or(Ok(()), |(head, _)| head.send(name, None, scope))
    }

    fn drain(&self, name: &str, scope: &mut dyn Scope) -> Result<()> {
        self.on_timer(name, scope)
    }
}
