//! Validates the user's librdkafka properties, and refuses those that would break a guarantee.

use std::collections::BTreeMap;

use rdkafka::ClientConfig;
use rdkafka::error::KafkaError;
use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::{ConfigError, Secret};

use crate::client::security::Settings;

/// The restricted properties: each entry has the names, the allowed values, and the reason why
/// other values are refused.
const GUARDED: &[(&[&str], &[&str], &str)] = &[
    (&["bootstrap.servers", "metadata.broker.list"], &[], "set `brokers` instead"),
    (&["message.max.bytes"], &[], "the topic's limit is used; see `max_message_bytes`"),
    (&["transactional.id"], &[], "each task has its own id, which fences its predecessor"),
    (&["enable.idempotence"], &["true"], "retries would repeat and reorder records"),
    (&["acks", "request.required.acks"], &["all", "-1"], "committed records could be lost"),
    (&["queuing.strategy"], &["fifo"], "records would be reordered"),
    (
        &["partitioner"],
        &["murmur2_random", "murmur2", "consistent_random", "consistent", "fnv1a_random", "fnv1a"],
        "records of one key would not stay in one partition",
    ),
    (&["delivery.report.only.error"], &["false"], "the offset of a task's claim would be unknown"),
    (&["isolation.level"], &["read_committed"], "aborted records would be trusted"),
    (
        &["allow.auto.create.topics"],
        &["false"],
        "the checkpoint topic could be created without compaction",
    ),
    (
        &[
            "group.id",
            "group.instance.id",
            "enable.auto.commit",
            "auto.commit.enable",
            "auto.offset.reset",
            "enable.partition.eof",
        ],
        &[],
        "Shardgate keeps its own positions; see a source's `start` and `group_id`",
    ),
    (
        &[
            "session.timeout.ms",
            "heartbeat.interval.ms",
            "partition.assignment.strategy",
            "group.protocol",
        ],
        &[],
        "the workers' group is set up by the worker file's `session_timeout`",
    ),
    (&["sasl.jaas.config"], &[], "only Java clients have this property; set `auth` instead"),
    (
        &["ssl.truststore.location"],
        &[],
        "only Java clients have this property; set `tls.ca_file` instead",
    ),
    (&["test.mock.num.brokers"], &[], "records would not reach the brokers"),
    (&["plugin.library.paths"], &[], "plugins can change what is sent"),
];

/// Properties for every librdkafka client.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Properties(BTreeMap<String, Secret>);

impl Properties {
    /// Refuses properties that are unsafe, that librdkafka would refuse, or that would override
    /// `tls` or `auth`.
    pub(crate) fn check(&self, security: &Settings) -> Result<(), ConfigError> {
        for (name, value) in &self.0 {
            check_one(name, value.expose()).map_err(|error| error.under(name))?;
            let is_taken = |(taken, _): &(&str, _)| {
                taken.trim_end_matches('s') == plain(name).trim_end_matches('s')
            };
            if security.iter().any(is_taken) {
                let error = ConfigError::new("`tls` and `auth` set this already; remove it");
                return Err(error.under(name));
            }
        }
        Ok(())
    }

    pub(crate) fn number(&self, name: &str) -> Option<usize> {
        self.0.get(name)?.expose().trim().parse().ok()
    }

    pub(crate) fn apply(&self, config: &mut ClientConfig) {
        for (name, value) in &self.0 {
            config.set(plain(name), value.expose());
        }
    }
}

/// Removes the prefix `topic.`, which librdkafka also accepts on topic-level properties.
fn plain(name: &str) -> &str {
    name.strip_prefix("topic.")
        .filter(|rest| !rest.starts_with("metadata.") && *rest != "blacklist")
        .unwrap_or(name)
}

fn check_one(name: &str, value: &str) -> Result<(), ConfigError> {
    let bare = name.trim_start_matches("topic.");
    if let Some((_, harmless, reason)) = GUARDED.iter().find(|(names, ..)| names.contains(&bare))
        && !harmless.contains(&value)
    {
        return Err(ConfigError::new(format!("this setting is refused: {reason}. Remove it")));
    }
    match ClientConfig::new().set(plain(name), value).create_native_config() {
        Ok(_) => Ok(()),
        Err(KafkaError::ClientConfig(_, reason, ..)) if reason.starts_with("No such") => {
            Err(ConfigError::new("librdkafka has no such property; see its CONFIGURATION.md"))
        }
        Err(KafkaError::ClientConfig(_, reason, ..)) if reason.contains("build") => {
            Err(ConfigError::new("this build of librdkafka does not support that"))
        }
        // librdkafka's own message is not used, because it quotes the value, which may be secret.
        Err(_) => Err(ConfigError::new("librdkafka refuses this value; see its CONFIGURATION.md")),
    }
}
