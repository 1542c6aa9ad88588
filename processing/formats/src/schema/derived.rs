//! Chooses the schema for a record when `encode` derives it.

use std::sync::Arc;
use std::time::Instant;

use shardgate_api::json::Json;
use shardgate_api::schema::{Schema, Type};

use super::{ConvertError, with_registered};
use crate::codec::error::CodecResult;
use crate::codec::frame::SchemaId;
use crate::codec::{Codec, Format};
use crate::derive::{as_in_protobuf, prepare};
use crate::registry::{Cache, Lookup};

pub(crate) struct Derivation<'a> {
    pub cache: &'a Arc<Cache>,
    pub format: Format,
    pub subject: Arc<str>,
    pub read_at: Instant,
}

impl Derivation<'_> {
    /// Calls `work` with the schema for `json`, and with `json` in the form that the schema takes.
    ///
    /// A record that declares all its types gets exactly those. Otherwise the subject's latest version
    /// supplies the other types, and is widened if necessary. So records with different fields lead to one
    /// growing schema, whichever worker sees them.
    pub(crate) fn apply<T>(
        self,
        json: &Json,
        declared: &Schema,
        work: impl Fn(Option<SchemaId>, &Arc<dyn Codec>, &Json) -> CodecResult<T>,
    ) -> Result<T, ConvertError> {
        let Self { cache, format, subject, read_at } = self;
        let fit = |schema: &Schema, json| {
            schema
                .fit(json)
                .map_err(|error| ConvertError::Rejected(format!("does not fit its types: {error}")))
        };
        let with = |lookup, schema: &Schema, json| {
            let json = prepare(json, schema, format, cache.framing());
            with_registered(cache, lookup, read_at, |id, codec| work(id, codec, &json))
        };
        if declared.is_complete() && fit(declared, json)? == *declared {
            return with(
                Lookup::Derived { subject, schema: declared.clone(), is_inferred: false },
                declared,
                json,
            );
        }
        let lookup = Lookup::Subject(Arc::clone(&subject));
        let Some(entry) = cache.get(&lookup).filter(|entry| !entry.is_due(read_at)) else {
            return Err(ConvertError::refresh(cache, lookup, read_at, false));
        };
        let latest = entry.found.as_ref().ok().and_then(|(_, codec)| codec.schema());
        let known = latest.map_or_else(|| declared.clone(), |latest| overlay(latest, declared));
        let converted =
            (format == Format::Protobuf).then(|| as_in_protobuf(json, &known, cache.framing()));
        let json = converted.as_ref().unwrap_or(json);
        let schema = fit(&known, json)?;
        if latest == Some(&schema) {
            return with(lookup, &schema, json);
        }
        let derived = Lookup::Derived { subject, schema: schema.clone(), is_inferred: true };
        // Another worker may have widened the schema in the meantime.
        if cache.get(&derived).is_none() && entry.may_be_stale(read_at) {
            return Err(ConvertError::refresh(cache, lookup, read_at, true));
        }
        with(derived, &schema, json)
    }
}

/// `latest`, with the fields for which `declared` has a complete type replaced or added.
fn overlay(latest: &Schema, declared: &Schema) -> Schema {
    let Type::Struct(fields) = latest.kind() else { return latest.clone() };
    let own =
        declared.fields().filter(|(name, field)| field.is_complete() || fields.get(name).is_none());
    let own = own.map(|(name, field)| {
        let was_required = fields.get(name).is_some_and(Schema::is_required);
        (Arc::clone(name), field.required(field.is_required() && was_required))
    });
    let all = fields.iter().map(|(name, field)| (Arc::clone(name), field.clone())).chain(own);
    latest.with_kind(Type::Struct(all.collect()))
}
