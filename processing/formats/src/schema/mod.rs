//! Finds the schema for a record, either in the config or in the registry.

mod config_macro;
mod derived;
mod keys;
mod subject;

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::schema::Schema;
use shardgate_api::{Error, Fetch, Need, Payload, Record, Scope};

pub(crate) use self::config_macro::schema_config;
pub(crate) use self::derived::Derivation;
pub(crate) use self::keys::{IdIn, MAX_REFERENCES, OnUnknownField, ReferenceKeys, SchemaKeys};
use self::subject::NoSubject;
pub(crate) use self::subject::Subject;
use crate::codec::Codec;
use crate::codec::error::CodecResult;
use crate::codec::frame::SchemaId;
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
    /// The header in which Confluent's serializers can name the part's schema.
    pub(crate) fn schema_header(self) -> &'static str {
        if self == Self::Key { "__key_schema_id" } else { "__value_schema_id" }
    }

    /// Deserializers prefer the header to the id in the bytes, so a stale header would mislead them.
    pub(crate) fn remove_schema_header(self, record: &mut Record<Payload>) {
        record.headers.retain(|header| &*header.name != self.schema_header());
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
    /// The registry's cache, and the name of a record's subject.
    Registry(Arc<Cache>, Subject),
}

/// Why a record could not be converted.
pub(crate) enum ConvertError {
    /// The record is rejected. The text is the rest of a sentence that begins with "the value".
    Rejected(String),
    /// The record must be tried again once this fetch has completed.
    Wait(Fetch),
}

impl ConvertError {
    fn refresh(cache: &Arc<Cache>, lookup: Lookup, read_at: Instant, is_needed: bool) -> Self {
        let cache = Arc::clone(cache);
        Self::Wait(Box::pin(async move { cache.refresh(lookup, read_at, is_needed).await }))
    }

    pub(crate) fn into_error(self, part: Part, scope: &mut dyn Scope) -> Error {
        match self {
            Self::Rejected(why) => Error::reject(format!("the {part} {why}")),
            Self::Wait(fetch) => scope.wait_for(fetch),
        }
    }
}

impl From<NoSubject> for ConvertError {
    fn from(cause: NoSubject) -> Self {
        match cause {
            NoSubject::Lacks("topic") => {
                let why =
                    "the record has no topic, so the default subject cannot be used; set `subject`";
                Self::Wait(Box::pin(std::future::ready(Err(Error::fail(why)))))
            }
            NoSubject::Lacks(name) => Self::Rejected(format!(
                "has no schema with a name, which `{{{name}}}` in `subject` needs"
            )),
            NoSubject::Invalid => {
                Self::Rejected("has a topic from which no valid subject name can be made".into())
            }
        }
    }
}

impl Schemas {
    pub(crate) fn needs(&self) -> Vec<Need> {
        if let Self::Registry(cache, _) = self { cache.needs() } else { Vec::new() }
    }

    /// Returns a preflight check of the registry, if there is one. The check includes the subject
    /// of `topic`, if the topic is known.
    pub(crate) fn check(&self, topic: Option<&str>) -> Option<Fetch> {
        let Self::Registry(cache, subject) = self else { return None };
        let (cache, subject) = (Arc::clone(cache), subject.of(topic, None).ok());
        Some(Box::pin(async move { cache.check(subject).await }))
    }

    /// Calls `work` with the schema for `topic`, and with the schema's id if it comes from a
    /// registry. `own` is the record's own schema.
    pub(crate) fn for_topic<T>(
        &self,
        topic: &str,
        own: Option<&Schema>,
        read_at: Instant,
        mut work: impl FnMut(Option<SchemaId>, &Arc<dyn Codec>) -> CodecResult<T>,
    ) -> Result<T, ConvertError> {
        match self {
            Self::Local(codec) => work(None, codec).map_err(|codec_error| {
                ConvertError::Rejected(format!("does not fit its schema: {codec_error}"))
            }),
            Self::Registry(cache, subject) => with_registered(
                cache,
                Lookup::Subject(subject.of(Some(topic), own)?.into()),
                read_at,
                work,
            ),
        }
    }
}

/// Calls `work` with the cached schema for `lookup`, or asks the caller to wait for a fetch.
pub(crate) fn with_registered<T>(
    cache: &Arc<Cache>,
    lookup: Lookup,
    read_at: Instant,
    mut work: impl FnMut(Option<SchemaId>, &Arc<dyn Codec>) -> CodecResult<T>,
) -> Result<T, ConvertError> {
    let entry = cache.get(&lookup);
    let wait = |is_needed| ConvertError::refresh(cache, lookup, read_at, is_needed);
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
