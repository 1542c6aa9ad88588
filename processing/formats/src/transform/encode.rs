//! The `encode` transform, which serializes a JSON key or value with a schema.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::ConfigError;
use shardgate_api::json::{Json, Text};
use shardgate_api::schema::{Schema, Type};
use shardgate_api::{
    Bytes, Context, Error, Fetch, Header, Need, Payload, Record, Result, Scope, Transform,
    TransformConfig, Verdict,
};

use crate::codec::error::CodecResult;
use crate::codec::frame::{Framing, SchemaId};
use crate::codec::{Codec, Format, connect_json};
use crate::derive::DEFAULT_NAME;
use crate::schema::{ConvertError, Derivation, IdIn, Part, Schemas, schema_config};

schema_config! {
    /// Turns JSON into Avro, Protobuf or JSON with a schema.
    #[derive(Deserialize, JsonSchema)]
    #[serde(deny_unknown_fields)]
    pub(crate) struct EncodeConfig {
        format,
        /// The part of the record to encode. Default: `value`.
        apply_to,
        /// The schema registry. If this is set, each record begins with its schema's id.
        registry,
        /// The subject in the registry. It may contain `{topic}`, and `{record}` for the full name of the schema. Default: `{topic}-value` or `{topic}-key`, and in Glue `{topic}` for a value.
        subject,
        version,
        /// A file with the schema to use, instead of a version from the registry.
        schema_file,
        schema,
        references,
        register,
        derive,
        id_in,
        message,
        /// What to do with a field that is not in the Avro or Protobuf schema. Default: `reject`.
        on_unknown_field,
    }
}

impl TransformConfig for EncodeConfig {
    const TYPE: &'static str = "encode";

    fn build(self, context: &Context) -> Result<impl Transform, ConfigError> {
        let keys = self.into_schema_keys();
        Ok(Encode {
            part: keys.apply_to,
            id_in: keys.id_in,
            is_envelope: keys.format == Some(Format::ConnectJson),
            schemas: keys.build(context)?,
        })
    }
}

struct Encode {
    part: Part,
    id_in: IdIn,
    is_envelope: bool,
    schemas: Schemas,
}

/// The encoded part, and the value of the header with its schema's id if there is one.
type Encoded = (Bytes, Option<Bytes>);

/// Returns the possible interpretations of a key, the more likely one first. Keys are usually
/// unquoted text, so `17` may be a string or a number.
fn interpretations(key: &mut Payload) -> Result<(Json, Option<Json>)> {
    let text =
        Text::try_from(key.bytes()?.clone()).map_err(|_| Error::reject("the key is not UTF-8"))?;
    let is_typed = key.schema().is_some_and(|schema| schema.fit(&text.clone().into()).is_err());
    Ok(match key.json().cloned() {
        Ok(json) if is_typed => (json, Some(text.into())),
        Ok(json @ Json::Object(_)) => (json, Some(text.into())),
        json => (text.into(), json.ok()),
    })
}

impl Encode {
    fn write(
        &self,
        id: Option<SchemaId>,
        codec: &Arc<dyn Codec>,
        json: &Json,
    ) -> CodecResult<Encoded> {
        let framing = match &self.schemas {
            Schemas::Registry(cache, _) => cache.framing(),
            Schemas::Local(_) => Framing::None,
        };
        let mut out = Vec::with_capacity(256);
        id.inspect(|id| framing.begin(*id, &mut out));
        let start = out.len();
        codec.encode(json, &mut out)?;
        let mut bytes = Bytes::from(framing.finish(start, out));
        let header = (self.id_in == IdIn::Header)
            .then(|| bytes.split_to(start + codec.selector_length(&bytes[start..])));
        Ok((bytes, header))
    }

    /// `other` is tried if `json` does not fit a schema that is not derived.
    fn encode(
        &self,
        (json, other): (Json, Option<Json>),
        own: Option<&Schema>,
        topic: &str,
        scope: &dyn Scope,
    ) -> Result<Encoded, ConvertError> {
        let (declared, read_at) = (own.unwrap_or(Schema::unknown()), scope.read_at());
        if self.is_envelope {
            let envelope = connect_json::envelope(&json, declared);
            let misfit =
                |error| ConvertError::Rejected(format!("does not fit its schema: {error}"));
            return envelope.map(|bytes| (bytes.into(), None)).map_err(misfit);
        }
        if let Schemas::Registry(cache, subject) = &self.schemas
            && let Some(format) = cache.derived_format()
        {
            let unnamed =
                declared.name().is_none().then(|| Schema::new(Type::Unknown).named(DEFAULT_NAME));
            let subject = subject.of(Some(topic), unnamed.as_ref().or(own))?.into();
            let derivation = Derivation { cache, format, subject, read_at };
            return derivation
                .apply(&json, declared, |id, codec, json| self.write(id, codec, json));
        }
        self.schemas.for_topic(topic, own, read_at, |id, codec| {
            self.write(id, codec, &json).or_else(|codec_error| {
                other
                    .as_ref()
                    .and_then(|other| self.write(id, codec, other).ok())
                    .ok_or(codec_error)
            })
        })
    }
}

impl Transform for Encode {
    fn apply(&self, record: &mut Record<Payload>, scope: &mut dyn Scope) -> Result<Verdict> {
        let topic = record.topic.clone().unwrap_or_default();
        let Some(payload) = self.part.of(record) else { return Ok(Verdict::Keep) };
        let candidates = match self.part {
            Part::Key => interpretations(payload)?,
            Part::Value => (payload.json()?.clone(), None),
        };
        let encoded = self.encode(candidates, payload.schema(), &topic, scope);
        let (bytes, header) = encoded.map_err(|error| error.into_error(self.part, scope))?;
        *payload = bytes.into();
        self.part.remove_schema_header(record);
        record
            .headers
            .extend(header.map(|id| Header::new(self.part.schema_header().into(), Some(id))));
        Ok(Verdict::Keep)
    }

    fn check(&self, topic: Option<&str>) -> Option<Fetch> {
        self.schemas.check(topic)
    }

    fn needs(&self) -> Vec<Need> {
        self.schemas.needs()
    }
}
