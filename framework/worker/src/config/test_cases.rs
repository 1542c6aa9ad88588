//! A pipeline file's `tests`: input records, and the output expected from the transforms.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};
use shardgate_api::config::{self, ConfigError, Interval};
use shardgate_api::json::{Json, Number};
use shardgate_api::{Bytes, Context, Header, Record, Registry, Timestamp};
use shardgate_runtime::Step;

use super::document::Document;
use super::outline::Outline;
use super::{Diagnostic, transforms};

/// A file's transforms and their tests.
pub(crate) struct TestSuite {
    pub path: PathBuf,
    pub steps: Arc<[Step]>,
    /// The sink's topic, if that is known without a source.
    pub topic: Option<Arc<str>>,
    pub tests: Vec<Test>,
}

pub(crate) struct Test {
    pub name: String,
    pub line: usize,
    pub input: Vec<Input>,
    pub output: Vec<Sample>,
}

pub(crate) enum Input {
    Record(Record),
    Wait(Duration),
}

/// The parts of a record that a test specifies. An outer `None` is unspecified, and an inner `None`
/// is a null.
pub(crate) struct Sample {
    pub key: Option<Option<Bytes>>,
    pub value: Option<Option<Bytes>>,
    pub headers: BTreeMap<String, Option<String>>,
    pub topic: Option<String>,
    pub timestamp: Option<i64>,
    /// A substring of the reason for which the record is rejected.
    pub rejected: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TestKeys {
    name: String,
    input: Vec<RecordKeys>,
    output: Vec<RecordKeys>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RecordKeys {
    #[serde(default, deserialize_with = "is_present")]
    key: bool,
    #[serde(default, deserialize_with = "is_present")]
    value: bool,
    value_base64: Option<String>,
    #[serde(default)]
    headers: BTreeMap<String, Option<String>>,
    topic: Option<String>,
    timestamp: Option<String>,
    wait: Option<Interval>,
    rejected: Option<String>,
}

fn is_present<'de, D: Deserializer<'de>>(value: D) -> Result<bool, D::Error> {
    IgnoredAny::deserialize(value).map(|_| true)
}

impl TestSuite {
    /// Does not build the source and the sink, so their variables and files need not exist.
    pub(super) fn build(document: &Document, registry: &Registry) -> Result<Self, Vec<Diagnostic>> {
        let tree = &document.tree;
        let part = |key| tree.get(key).cloned().unwrap_or_default();
        let expanded = document.expand(json!({ "transforms": part("transforms") }))?;
        let items: Vec<Value> = config::parse(&expanded["transforms"])
            .map_err(|error| document.locate_all([error.under("transforms")]))?;
        let mut context = Context::new("shardgate", part("name").as_str().unwrap_or_default());
        context.folder.clone_from(&document.folder);
        let steps = transforms::build(&items, registry, &context)
            .map_err(|errors| document.locate_all(errors))?;
        let topic = document
            .expand(tree.pointer("/sink/topic").cloned().unwrap_or_default())
            .unwrap_or_default();
        Ok(Self {
            path: document.path.clone(),
            topic: topic.as_str().filter(|topic| !topic.contains('{')).map(Arc::from),
            tests: read_tests(document).map_err(|error| document.locate_all([error]))?,
            steps,
        })
    }
}

/// Test records are data, so `${...}` in them is not expanded.
pub(super) fn read_tests(document: &Document) -> Result<Vec<Test>, ConfigError> {
    let tests = Node { value: &document.tree, outline: Some(&document.outline) }.child("tests");
    let keys: Vec<TestKeys> = config::parse(tests.value).map_err(|error| error.under("tests"))?;
    let test = |keys: TestKeys, node: Node<'_>| {
        Ok(Test {
            name: keys.name,
            line: node.outline.map_or(1, |outline| outline.line),
            input: node.each("input", keys.input, RecordKeys::into_input)?,
            output: node.each("output", keys.output, RecordKeys::into_output)?,
        })
    };
    Node { value: &document.tree, outline: Some(&document.outline) }.each("tests", keys, test)
}

impl RecordKeys {
    fn into_input(self, node: Node<'_>) -> Result<Input, ConfigError> {
        if self.rejected.is_some() {
            return Err(ConfigError::new("belongs in `output`").under("rejected"));
        }
        if let Some(wait) = self.wait {
            return match node.value.as_object().map(|keys| keys.len()) {
                Some(1) => Ok(Input::Wait(wait.0)),
                _ => Err(ConfigError::new("must be an item by itself").under("wait")),
            };
        }
        let sample = self.into_output(node)?;
        let mut record = Record::new(sample.key.flatten(), sample.value.flatten());
        let header = |(name, value): (String, Option<String>)| {
            Header::new(name.into(), value.map(Bytes::from))
        };
        record.headers = sample.headers.into_iter().map(header).collect();
        (record.topic, record.timestamp) = (sample.topic.map(Arc::from), sample.timestamp);
        Ok(Input::Record(record))
    }

    fn into_output(self, node: Node<'_>) -> Result<Sample, ConfigError> {
        if self.wait.is_some() {
            return Err(ConfigError::new("belongs in `input`").under("wait"));
        }
        let value = match (self.value, self.value_base64) {
            (true, Some(_)) => {
                return Err(ConfigError::new("takes `value` or `value_base64`, not both"));
            }
            (false, Some(text)) => match base64_simd::forgiving_decode_to_vec(text.as_bytes()) {
                Ok(bytes) => Some(Some(bytes.into())),
                Err(_) => return Err(ConfigError::new("invalid base64").under("value_base64")),
            },
            (is_present, None) => is_present.then(|| node.child("value").bytes()),
        };
        let millis = |text: String| {
            let time = text.parse().or_else(|_| text.parse().map(Timestamp::as_millisecond));
            time.map_err(|_| {
                ConfigError::new("expected milliseconds, or a time such as 2026-01-31T08:00:00Z")
                    .under("timestamp")
            })
        };
        Ok(Sample {
            key: self.key.then(|| node.child("key").bytes()),
            value,
            headers: self.headers,
            topic: self.topic,
            timestamp: self.timestamp.map(millis).transpose()?,
            rejected: self.rejected,
        })
    }
}

/// A value of the tree with its outline. Only the outline can tell `1` from `"1"`.
#[derive(Clone, Copy)]
struct Node<'a> {
    value: &'a Value,
    outline: Option<&'a Outline>,
}

impl Node<'_> {
    fn child(self, key: &str) -> Self {
        let item = || self.value.get(key.parse::<usize>().ok()?);
        Self {
            value: self.value.get(key).or_else(item).unwrap_or(&Value::Null),
            outline: self.outline.and_then(|outline| outline.child(key)),
        }
    }

    /// Converts the `items` that were parsed from the list at `key`.
    fn each<K, T>(
        self,
        key: &str,
        items: Vec<K>,
        convert: impl Fn(K, Self) -> Result<T, ConfigError>,
    ) -> Result<Vec<T>, ConfigError> {
        let items = items.into_iter().enumerate().map(|(index, item)| {
            let index = index.to_string();
            convert(item, self.child(key).child(&index))
                .map_err(|error| error.under(index).under(key))
        });
        items.collect()
    }

    /// A string gives its own bytes. A map or a list gives its JSON.
    fn bytes(self) -> Option<Bytes> {
        match self.value {
            Value::Null => None,
            Value::String(text) => Some(text.clone().into()),
            _ => Some(self.json().to_string().into()),
        }
    }

    fn json(self) -> Json {
        match self.value {
            Value::String(text) if self.outline.is_some_and(|outline| outline.is_plain) => {
                let flag = || text.parse::<bool>().ok().map(Json::from);
                Number::parse(text)
                    .map(Json::from)
                    .or_else(flag)
                    .unwrap_or_else(|| text.as_str().into())
            }
            Value::String(text) => text.as_str().into(),
            Value::Array(items) => (0..items.len())
                .map(|index| self.child(&index.to_string()).json())
                .collect::<Vec<_>>()
                .into(),
            Value::Object(keys) => Json::Object(
                keys.keys().map(|key| (key.as_str().into(), self.child(key).json())).collect(),
            ),
            _ => Json::Null,
        }
    }
}
