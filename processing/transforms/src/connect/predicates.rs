//! The `topic_name_matches`, `has_header_key` and `record_is_tombstone` predicates.

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::ConfigError;
use shardgate_api::{Context, Predicate, PredicateConfig, Result};
use shardgate_regex::Regex;

use super::regex::{limited, whole_match};
use crate::parts::Record;

/// True if the pattern matches the whole name of the record's topic.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct TopicNameMatchesConfig {
    /// A regular expression.
    pattern: String,
}

struct TopicNameMatches(Regex);

impl PredicateConfig for TopicNameMatchesConfig {
    const TYPE: &'static str = "topic_name_matches";

    fn build(self, _: &Context) -> Result<impl Predicate, ConfigError> {
        whole_match("pattern", &self.pattern).map(TopicNameMatches)
    }
}

impl Predicate for TopicNameMatches {
    fn test(&self, record: &mut Record) -> Result<bool> {
        let Some(topic) = &record.topic else { return Ok(false) };
        limited(|steps| self.0.is_match(topic, steps))
    }
}

/// True if the record has a header with this name.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct HasHeaderKey {
    /// The header's name.
    name: String,
}

impl PredicateConfig for HasHeaderKey {
    const TYPE: &'static str = "has_header_key";

    fn build(self, _: &Context) -> Result<impl Predicate, ConfigError> {
        Ok(self)
    }
}

impl Predicate for HasHeaderKey {
    fn test(&self, record: &mut Record) -> Result<bool> {
        Ok(record.headers.iter().any(|header| *header.name == *self.name))
    }
}

/// True if the record has no value.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct RecordIsTombstone {}

impl PredicateConfig for RecordIsTombstone {
    const TYPE: &'static str = "record_is_tombstone";

    fn build(self, _: &Context) -> Result<impl Predicate, ConfigError> {
        Ok(self)
    }
}

impl Predicate for RecordIsTombstone {
    fn test(&self, record: &mut Record) -> Result<bool> {
        Ok(record.value.is_none())
    }
}
