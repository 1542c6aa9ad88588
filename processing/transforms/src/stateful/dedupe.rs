//! The `dedupe` transform, which drops a record whose identity was seen recently.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::{ConfigError, Interval};
use shardgate_api::json::Json;
use shardgate_api::{Clock, Context, Error, Result, Scope, Transform, TransformConfig, Verdict};

use super::digest::digest;
use crate::jq::Program;
use crate::parts::Record;

/// Drops duplicates within a split and its descendants.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct DedupeConfig {
    /// A jq expression that yields the record's identity, such as `.event_id`.
    by: String,
    /// How long an identity is remembered after its first record, measured by the source's timestamps.
    ttl: Interval,
}

struct Dedupe {
    by: Program,
    ttl: Duration,
}

impl TransformConfig for DedupeConfig {
    const TYPE: &'static str = "dedupe";

    fn build(self, _: &Context) -> Result<impl Transform, ConfigError> {
        if self.ttl.0 < Duration::from_millis(1) {
            return Err(ConfigError::new("must be at least 1ms").under("ttl"));
        }
        Ok(Dedupe { by: Program::compile("by", &self.by)?, ttl: self.ttl.0 })
    }
}

impl Transform for Dedupe {
    fn apply(&self, record: &mut Record, scope: &mut dyn Scope) -> Result<Verdict> {
        if !self.by.applies_to(record) {
            return Ok(Verdict::Keep);
        }
        let identity = self.by.at_most_one(record)?.unwrap_or_default();
        if has_null(&identity) {
            // If null counted as an identity, all records without one would be dropped except the
            // first.
            return Err(Error::reject(
                "`by` yields a null. To let such records pass, add a `when`",
            ));
        }
        let key = digest(&identity.to_bytes()?);
        if scope.get(&key).is_some() {
            return Ok(Verdict::Drop);
        }
        scope.put(&key, b"", Some(scope.timer(Clock::Source, self.ttl)))?;
        Ok(Verdict::Keep)
    }

    fn is_stateful(&self) -> bool {
        true
    }

    /// Its timers run on the source's clock.
    fn is_repeatable(&self) -> bool {
        !self.by.reads_clock
    }
}

fn has_null(identity: &Json) -> bool {
    match identity {
        Json::Array(items) => items.is_empty() || items.iter().any(has_null),
        Json::Object(fields) => fields.iter().any(|(_, value)| has_null(value)),
        other => *other == Json::Null,
    }
}
