//! The keys of a Kafka connection, which several sections of the files accept.

use regex_lite::Regex;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use shardgate_api::config::{self, ConfigError};
use shardgate_kafka::{Auth, Brokers, Connection, Properties, Tls};

use super::document::Document;
use super::section::{Section, is_kafka};
use super::{Diagnostic, WorkerFile};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct KafkaKeys {
    /// The bootstrap brokers.
    brokers: Brokers,
    /// Enables TLS: `true`, or a map with the files for a private CA or mutual TLS. Default: off,
    /// except with `aws_msk_iam`.
    tls: Option<Tls>,
    /// SASL authentication.
    auth: Option<Auth>,
    /// Extra librdkafka properties.
    #[serde(default)]
    properties: Properties,
}

const KAFKA_KEYS: [&str; 4] = ["brokers", "tls", "auth", "properties"];

/// Selects the Kafka connection keys of a section.
pub(super) fn kafka_keys(section: &Value) -> Value {
    KAFKA_KEYS.into_iter().filter_map(|key| Some((key, section.get(key)?.clone()))).collect()
}

pub(crate) fn connect(keys: &Value) -> Result<Connection, ConfigError> {
    let KafkaKeys { brokers, tls, auth, properties } = config::parse(keys)?;
    Connection::new(brokers, tls, auth, properties)
}

/// Validates and returns the keys of the section `name`, which may hold only Kafka connection keys
/// and `connection`.
pub(super) fn resolve(
    name: &'static str,
    own: &Value,
    document: &Document,
    worker: &WorkerFile,
) -> Result<Value, Diagnostic> {
    let section = Section::new(name, own, document, worker)?;
    let mut keys = kafka_keys(&section.keys);
    // An unknown key in the section is an error. One in a named connection may be meant for a sink.
    for (key, value) in
        own.as_object().into_iter().flatten().filter(|(key, _)| *key != "connection")
    {
        keys.as_object_mut().map(|keys| keys.entry(key).or_insert_with(|| value.clone()));
    }
    connect(&keys).map(|_| keys).map_err(|error| section.locate(error))
}

/// The Kafka connections of the sink, the checkpoints and the source of the expanded `pipeline`.
pub(super) fn named_by(pipeline: &Value, document: &Document, worker: &WorkerFile) -> Vec<Value> {
    let sections = ["sink", "checkpoints", "source"].into_iter().filter_map(|name| {
        let keys = Section::new(name, &pipeline[name], document, worker).ok()?.keys;
        (keys.get("brokers").is_some() && (name == "checkpoints" || is_kafka(&keys)))
            .then(|| kafka_keys(&keys))
    });
    sections.collect()
}

/// Whether an item of `transforms` appears to set the topic of records.
pub(crate) fn may_route(step: &Value) -> bool {
    step.get("topic").is_some()
        || step["type"].as_str().is_some_and(|name| name.to_lowercase().ends_with("router"))
}

/// Refuses a pipeline that would read its own output, as far as its keys reveal that.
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
            "the source reads this topic too, so records would loop forever; choose another";
        return Err(ConfigError::new(reason).under("topic").under("sink"));
    }
    Ok(())
}
