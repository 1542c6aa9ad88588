//! The keys that name a Kafka, wherever they stand.

use serde::Deserialize;
use serde_json::Value;
use shardgate_api::config::{self, ConfigError};
use shardgate_kafka::{Auth, Brokers, Connection, Properties, Tls};

use super::document::Document;
use super::section::{Section, is_kafka};
use super::{Mistake, WorkerFile};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct KafkaKeys {
    brokers: Brokers,
    tls: Option<Tls>,
    auth: Option<Auth>,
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
