//! The keys that name a Kafka, wherever they stand.

use regex_lite::Regex;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use shardgate_api::config::{self, ConfigError};
use shardgate_kafka::{Auth, Brokers, Connection, Properties, Tls};

use super::document::Document;
use super::section::{Section, is_kafka};
use super::{Mistake, WorkerFile};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct KafkaKeys {
    /// The brokers to connect to first.
    brokers: Brokers,
    /// `true`, or the files for a private CA or mutual TLS. Default: off, except with `aws_msk_iam`.
    tls: Option<Tls>,
    /// How to log in with SASL.
    auth: Option<Auth>,
    /// Passed to librdkafka. Those that would break a guarantee are refused.
    #[serde(default)]
    properties: Properties,
}

const KAFKA_KEYS: [&str; 4] = ["brokers", "tls", "auth", "properties"];

/// Those keys of a section that say how to reach Kafka.
fn kafka_keys(section: &Value) -> Value {
    KAFKA_KEYS.into_iter().filter_map(|key| Some((key, section.get(key)?.clone()))).collect()
}

pub(crate) fn connect(keys: &Value) -> Result<Connection, ConfigError> {
    let KafkaKeys { brokers, tls, auth, properties } = config::parse(keys)?;
    Connection::new(brokers, tls, auth, properties)
}

/// The checked keys of the section `name`, which is nothing but a Kafka's keys or a `connection`.
pub(super) fn resolve(
    name: &'static str,
    own: &Value,
    document: &Document,
    worker: &WorkerFile,
) -> Result<Value, Mistake> {
    let section = Section::new(name, own, document, worker)?;
    let mut keys = kafka_keys(&section.keys);
    // An unknown key is a mistake here, but in a connection it may be meant for a sink.
    for (key, value) in
        own.as_object().into_iter().flatten().filter(|(key, _)| *key != "connection")
    {
        keys.as_object_mut().map(|keys| keys.entry(key).or_insert_with(|| value.clone()));
    }
    connect(&keys).map(|_| keys).map_err(|error| section.locate(error))
}

/// The Kafkas of the sink, the checkpoints and the source of `pipeline`, which is expanded.
pub(super) fn named_by(pipeline: &Value, document: &Document, worker: &WorkerFile) -> Vec<Value> {
    let sections = ["sink", "checkpoints", "source"].into_iter().filter_map(|name| {
        let keys = Section::new(name, &pipeline[name], document, worker).ok()?.keys;
        (keys.get("brokers").is_some() && (name == "checkpoints" || is_kafka(&keys)))
            .then(|| kafka_keys(&keys))
    });
    sections.collect()
}

/// Whether an item of `transforms` looks as if it sets records' topics.
pub(crate) fn may_route(step: &Value) -> bool {
    step.get("topic").is_some()
        || step["type"].as_str().is_some_and(|name| name.to_lowercase().ends_with("router"))
}

/// Refuses a pipeline that would read its own output, as far as that shows in its keys.
pub(super) fn check_no_loop(
    pipeline: &Value,
    document: &Document,
    worker: &WorkerFile,
) -> Result<(), ConfigError> {
    let keys = |name| {
        Section::new(name, &pipeline[name], document, worker)
            .ok()
            .map(|section| section.keys)
            .filter(is_kafka)
    };
    let (Some(source), Some(sink)) = (keys("source"), keys("sink")) else { return Ok(()) };
    if source["brokers"] != sink["brokers"]
        || pipeline["transforms"].as_array().is_some_and(|steps| steps.iter().any(may_route))
    {
        return Ok(());
    }
    let topic = sink["topic"].as_str().unwrap_or_default();
    let is_named = config::parse::<Vec<String>>(&source["topics"])
        .is_ok_and(|names| names.iter().any(|name| name == topic));
    let pattern =
        source["pattern"].as_str().and_then(|pattern| Regex::new(&format!("^(?:{pattern})$")).ok());
    if topic == "{topic}"
        || is_named
        || !topic.contains('{') && pattern.is_some_and(|pattern| pattern.is_match(topic))
    {
        let reason =
            "the source reads this topic too, so records would go round for ever; choose another";
        return Err(ConfigError::new(reason).under("topic").under("sink"));
    }
    Ok(())
}
