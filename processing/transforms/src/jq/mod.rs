//! The `jq` transform and the `jq` predicate.
//!
//! jaq interprets the language. `value` lets jaq work on the API's own JSON type, and `library`
//! supplies the functions. `syntax` parses an expression, and rewrites the parts that jaq would
//! evaluate differently from jq. `program` compiles and runs the result, within the limits of
//! `meter`.
//!
//! An expression gives either the same result as jq or an error. An unsupported construct ends the
//! run with `meter::stop`, because a `try` could turn an ordinary error into a different result.

mod library;
mod meter;
mod program;
mod syntax;
mod value;

use std::collections::BTreeMap;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};
use shardgate_api::config::{ConfigError, Shorthand};
use shardgate_api::json::{Json, Object};
use shardgate_api::{
    Context, Error, Predicate, PredicateConfig, Result, Scope, Timestamp, Transform,
    TransformConfig, Verdict,
};

pub(crate) use self::program::Program;
use crate::parts::{Part, Record, header, sibling, unquoted};

/// Sets parts of a record with jq expressions. Every expression sees the original record.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct JqConfig {
    /// The new value. No output drops the record, several outputs make one record each, and null makes a tombstone.
    #[serde(default, deserialize_with = "non_null_expression")]
    value: Option<String>,
    /// Writes a string from `value` without quotes.
    #[serde(default)]
    raw_output: bool,
    /// The new key.
    #[serde(default, deserialize_with = "non_null_expression")]
    key: Option<String>,
    /// The headers to set: an expression for each name, or one expression that yields an object. Null removes a header.
    headers: Option<Shorthand<String, BTreeMap<String, Option<String>>>>,
    /// Runs every expression on tombstones too, with `.` as null.
    #[serde(default)]
    run_on_tombstones: bool,
    /// The new topic.
    #[serde(default, deserialize_with = "non_null_expression")]
    topic: Option<String>,
    /// The new timestamp: milliseconds since the Unix epoch, or RFC 3339 text.
    #[serde(default, deserialize_with = "non_null_expression")]
    timestamp: Option<String>,
}

/// Refuses a YAML null. YAML reads `key: null` as a key without a value, not as the jq expression
/// `null`.
fn non_null_expression<'de, D: Deserializer<'de>>(code: D) -> Result<Option<String>, D::Error> {
    let missing = || {
        serde::de::Error::custom(r#"needs an expression; for jq's null, write "null" in quotes"#)
    };
    Option::deserialize(code)?.ok_or_else(missing).map(Some)
}

struct Jq {
    run_on_tombstones: bool,
    value: Option<Program>,
    raw_output: bool,
    key: Option<Program>,
    /// The header names and their expressions. An expression without a name yields an object of
    /// headers.
    headers: Vec<(Option<String>, Program)>,
    topic: Option<Program>,
    timestamp: Option<Program>,
}

impl TransformConfig for JqConfig {
    const TYPE: &'static str = "jq";

    fn build(self, _: &Context) -> Result<impl Transform, ConfigError> {
        let compile =
            |key, code: Option<String>| code.map(|code| Program::compile(key, &code)).transpose();
        let named = |(name, code): (String, Option<String>)| {
            let program = Program::compile(&name, code.as_deref().unwrap_or("null"))
                .map_err(|error| error.under("headers"))?;
            Ok((Some(name), program))
        };
        let jq = Jq {
            value: compile("value", self.value)?,
            raw_output: self.raw_output,
            run_on_tombstones: self.run_on_tombstones,
            key: compile("key", self.key)?,
            headers: match self.headers {
                None => Vec::new(),
                Some(Shorthand::Short(code)) => vec![(None, Program::compile("headers", &code)?)],
                Some(Shorthand::Long(map)) => {
                    map.into_iter().map(named).collect::<Result<_, ConfigError>>()?
                }
            },
            topic: compile("topic", self.topic)?,
            timestamp: compile("timestamp", self.timestamp)?,
        };
        if [&jq.value, &jq.key, &jq.topic, &jq.timestamp].iter().all(|part| part.is_none())
            && jq.headers.is_empty()
        {
            return Err(ConfigError::new(
                "needs `value`, `key`, `headers`, `topic` or `timestamp`",
            ));
        }
        Ok(jq)
    }
}

impl Transform for Jq {
    fn apply(&self, record: &mut Record, scope: &mut dyn Scope) -> Result<Verdict> {
        // Tombstones are skipped by default. Nearly any expression would give a tombstone a value
        // or drop it, and so undo a deletion.
        let value =
            self.value.as_ref().filter(|_| record.value.is_some() || self.run_on_tombstones);
        let mut values = value.map(|value| value.all(record)).transpose()?;
        if values.as_ref().is_some_and(Vec::is_empty) {
            return Ok(Verdict::Drop);
        }
        self.set_all_but_the_value(record)?;
        if let Some(only) = values.take_if(|values| values.len() == 1).and_then(|mut one| one.pop())
        {
            self.set_value(record, only)?;
        }
        let Some(values) = values else { return Ok(Verdict::Keep) };
        for value in values {
            // The old value passes its types on.
            let typed = record.value.as_ref().filter(|value| value.schema().is_some());
            let mut piece = sibling(record, typed.cloned());
            self.set_value(&mut piece, value)?;
            scope.emit(piece)?;
        }
        Ok(Verdict::Drop)
    }

    fn is_repeatable(&self) -> bool {
        let parts = [&self.value, &self.key, &self.topic, &self.timestamp].into_iter().flatten();
        !parts.chain(self.headers.iter().map(|(_, header)| header)).any(|each| each.reads_clock)
    }
}

impl Jq {
    fn set_value(&self, record: &mut Record, value: Json) -> Result<()> {
        if self.raw_output && value.as_str().is_some() {
            record.value = unquoted(&value)?.map(Into::into);
        } else {
            Part::Value.set(record, value);
        }
        Ok(())
    }

    fn set_all_but_the_value(&self, record: &mut Record) -> Result<()> {
        let mut headers = Object::default();
        let mut run = |program: Option<&Program>| match program {
            Some(program) if self.run_on_tombstones || program.applies_to(record) => {
                program.at_most_one(record)
            }
            _ => Ok(None),
        };
        for (name, program) in &self.headers {
            match (name, run(Some(program))?) {
                (_, None) => {}
                (Some(name), Some(value)) => headers.insert(name.as_str(), value),
                (None, Some(Json::Object(all))) => headers = all,
                (None, Some(other)) => return Err(wrong_type("headers", &other, "an object")),
            }
        }
        let (key, topic, timestamp) =
            (run(self.key.as_ref())?, run(self.topic.as_ref())?, run(self.timestamp.as_ref())?);

        if let Some(key) = key {
            Part::Key.set(record, key);
        }
        if let Some(topic) = topic {
            record.topic =
                Some(topic.as_str().ok_or_else(|| wrong_type("topic", &topic, "a string"))?.into());
        }
        if let Some(timestamp) = timestamp {
            let expected = "milliseconds (not seconds), or a time such as 2026-01-31T08:00:00Z";
            record.timestamp = Some(
                millis(&timestamp).ok_or_else(|| wrong_type("timestamp", &timestamp, expected))?,
            );
        }
        record.headers.retain(|header| headers.get(&header.name).is_none());
        for (name, value) in headers.iter().filter(|(_, value)| **value != Json::Null) {
            if name.contains('\0') {
                return Err(Error::reject("the name of a header holds a zero byte"));
            }
            record.headers.push(header(&Arc::from(&**name), value)?);
        }
        Ok(())
    }
}

fn millis(time: &Json) -> Option<i64> {
    match time {
        // Refuse a time before 1973. It is probably in seconds, and retention would soon delete the
        // record.
        Json::Number(number) => Some(number.as_f64())
            .filter(|n| n.abs() < 1e18 && !(0.0..1e11).contains(n))
            .map(|n| n as i64),
        Json::String(text) => text.parse().ok().map(Timestamp::as_millisecond),
        _ => None,
    }
}

fn wrong_type(key: &str, found: &Json, expected: &str) -> Error {
    Error::reject(format!("`{key}` yields {}, and must yield {expected}", found.kind()))
}

/// True if the expression yields anything but `false` and null. An expression that reads the value is never true for a tombstone.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ConditionConfig {
    /// A jq expression.
    expression: String,
}

impl PredicateConfig for ConditionConfig {
    const TYPE: &'static str = "jq";

    fn build(self, _: &Context) -> Result<impl Predicate, ConfigError> {
        Program::compile("expression", &self.expression)?
            .into_condition()
            .map_err(|error| error.under("expression"))
    }
}

impl Predicate for Program {
    fn test(&self, record: &mut Record) -> Result<bool> {
        Ok(self.applies_to(record) && self.all(record)?.iter().any(value::is_true))
    }

    fn is_repeatable(&self) -> bool {
        !self.reads_clock
    }
}

#[cfg(test)]
mod differential;
#[cfg(test)]
mod tests;
