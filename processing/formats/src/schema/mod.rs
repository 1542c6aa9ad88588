//! Finds the schema for a record, either in the config or in the registry.

mod config_macro;
mod keys;

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::Template;
use shardgate_api::{Error, Fetch, Payload, Record, Scope};

pub(crate) use self::config_macro::schema_config;
pub(crate) use self::keys::{MAX_REFERENCES, OnUnknownField, ReferenceKeys, SchemaKeys, read_file};
use crate::codec::Codec;
use crate::codec::error::CodecResult;
use crate::registry::{Cache, CacheEntry, Lookup};

/// The part of the record that the transform applies to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Part {
    Key,
    #[default]
    Value,
}

impl Part {
    /// Removes the header in which Confluent's serializers can name the part's schema. Their
    /// deserializers prefer the header to the id in the bytes, so a stale header would mislead
    /// them.
    pub(crate) fn remove_schema_header(self, record: &mut Record<Payload>) {
        let name = if self == Self::Key { "__key_schema_id" } else { "__value_schema_id" };
        record.headers.retain(|header| &*header.name != name);
    }

    pub(crate) fn of(self, record: &mut Record<Payload>) -> &mut Option<Payload> {
        if self == Self::Key { &mut record.key } else { &mut record.value }
    }
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Key { "key" } else { "value" })
    }
}

pub(crate) enum Schemas {
    Local(Arc<dyn Codec>),
    /// The registry's cache, and the template that makes a subject from a topic.
    Registry(Arc<Cache>, Template),
}

/// Why a record could not be converted.
pub(crate) enum ConvertError {
    /// The record is rejected. The text is the rest of a sentence that begins with "the value".
    Rejected(String),
    /// The record must be tried again once this fetch has completed.
    Wait(Fetch),
}

impl ConvertError {
    pub(crate) fn into_error(self, part: Part, scope: &mut dyn Scope) -> Error {
        match self {
            Self::Rejected(why) => Error::reject(format!("the {part} {why}")),
            Self::Wait(fetch) => scope.wait_for(fetch),
        }
    }
}

impl Schemas {
    /// Returns a preflight check of the registry, if there is one. The check includes the subject
    /// of `topic`, if the topic is known.
    pub(crate) fn check(&self, topic: Option<&str>) -> Option<Fetch> {
        let Self::Registry(cache, subject) = self else { return None };
        let subject =
            topic.or(subject.as_fixed()).and_then(|topic| subject.render(&[("topic", topic)]).ok());
        let (cache, subject) = (Arc::clone(cache), subject.filter(|subject| is_subject(subject)));
        Some(Box::pin(async move { cache.check(subject).await }))
    }

    /// Calls `work` with the schema for `topic`, and with the schema's id if it comes from a
    /// registry.
    pub(crate) fn for_topic<T>(
        &self,
        topic: &str,
        read_at: Instant,
        mut work: impl FnMut(Option<u32>, &Arc<dyn Codec>) -> CodecResult<T>,
    ) -> Result<T, ConvertError> {
        match self {
            Self::Local(codec) => work(None, codec).map_err(|codec_error| {
                ConvertError::Rejected(format!("does not fit its schema: {codec_error}"))
            }),
            Self::Registry(_, subject) if topic.is_empty() && subject.as_fixed().is_none() => {
                let why =
                    "the record has no topic, so the default subject cannot be used; set `subject`";
                Err(ConvertError::Wait(Box::pin(std::future::ready(Err(Error::fail(why))))))
            }
            Self::Registry(cache, subject) => match subject.render(&[("topic", topic)]) {
                Ok(subject) if is_subject(&subject) => {
                    with_registered(cache, Lookup::Subject(subject.into()), read_at, work)
                }
                _ => Err(ConvertError::Rejected(
                    "has a topic from which no valid subject name can be made".into(),
                )),
            },
        }
    }
}

pub(crate) fn is_subject(name: &str) -> bool {
    !["", ".", ".."].contains(&name) && name.len() <= 512 && !name.contains(char::is_control)
}

/// Calls `work` with the cached schema for `lookup`, or asks the caller to wait for a fetch.
pub(crate) fn with_registered<T>(
    cache: &Arc<Cache>,
    lookup: Lookup,
    read_at: Instant,
    mut work: impl FnMut(Option<u32>, &Arc<dyn Codec>) -> CodecResult<T>,
) -> Result<T, ConvertError> {
    let entry = cache.get(&lookup);
    let wait = |is_needed| {
        let cache = Arc::clone(cache);
        ConvertError::Wait(Box::pin(async move { cache.refresh(lookup, read_at, is_needed).await }))
    };
    let Some(entry): Option<CacheEntry> = entry else { return Err(wait(true)) };
    let why = match &entry.found {
        Ok(_) if entry.is_due(read_at) => return Err(wait(false)),
        Ok((id, codec)) => match work(Some(*id), codec) {
            Ok(done) => return Ok(done),
            Err(codec_error) => {
                let mut earlier = entry.earlier.iter();
                if let Some(done) = earlier.find_map(|(id, codec)| work(Some(*id), codec).ok()) {
                    return Ok(done);
                }
                format!("does not fit the schema with the id {id}: {codec_error}")
            }
        },
        Err(why) => why.to_string(),
    };
    Err(if entry.may_be_stale(read_at) { wait(true) } else { ConvertError::Rejected(why) })
}
