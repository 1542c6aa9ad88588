//! The `encode` transform, which serializes a JSON key or value with a schema.

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::{ConfigError, Template};
use shardgate_api::json::{Json, Text};
use shardgate_api::{
    Bytes, Context, Error, Fetch, Payload, Record, Result, Scope, Transform, TransformConfig,
    Verdict,
};

use crate::codec::Format;
use crate::keys::{Keys, OnUnknownField, ReferenceKeys};
use crate::registry::{RegistryKeys, Version};
use crate::schemas::{Part, Schemas};
use crate::wire::frame;

/// Turns JSON into Avro, Protobuf or JSON with a schema.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct EncodeConfig {
    /// Default: what the registry says, or the ending of `schema_file`.
    format: Option<Format>,
    /// The part to encode. Default: `value`.
    #[serde(default)]
    apply_to: Part,
    /// The schema registry. With one, each record begins with its schema's id.
    registry: Option<RegistryKeys>,
    /// The subject there. Default: `{topic}-value` or `{topic}-key`.
    subject: Option<Template>,
    /// Its version. Default: `latest`.
    version: Option<Version>,
    /// The file of a schema to use instead.
    schema_file: Option<String>,
    /// The same, as text.
    schema: Option<String>,
    /// The schemas that it uses.
    #[serde(default)]
    references: Vec<ReferenceKeys>,
    /// Whether that schema is registered if the subject lacks it. Default: true.
    register: Option<bool>,
    /// The Protobuf message. Default: the schema's first.
    message: Option<String>,
    /// What becomes of a field that an Avro or Protobuf schema lacks. Default: `reject`.
    #[serde(default)]
    on_unknown_field: OnUnknownField,
}

impl TransformConfig for EncodeConfig {
    const TYPE: &'static str = "encode";

    fn build(self, context: &Context) -> Result<impl Transform, ConfigError> {
        let Self {
            format,
            apply_to: part,
            registry,
            subject,
            version,
            schema_file,
            schema,
            references,
            register,
            message,
            on_unknown_field,
        } = self;
        let keys = Keys {
            format,
            registry,
            subject,
            version,
            schema,
            schema_file,
            references,
            register,
            message,
            on_unknown_field,
            part,
            ..Keys::default()
        };
        Ok(Encode { part, schemas: keys.build(context)? })
    }
}

struct Encode {
    part: Part,
    schemas: Schemas,
}

/// Returns the possible interpretations of a key, the more likely one first. Keys are usually
/// unquoted text, so `17` may be a string or a number.
fn readings(key: &mut Payload) -> Result<(Json, Option<Json>)> {
    let text =
        Text::try_from(key.bytes()?.clone()).map_err(|_| Error::reject("the key is not UTF-8"))?;
    Ok(match key.json().cloned() {
        Ok(json @ Json::Object(_)) => (json, Some(text.into())),
        json => (text.into(), json.ok()),
    })
}

impl Transform for Encode {
    fn apply(&self, record: &mut Record<Payload>, scope: &mut dyn Scope) -> Result<Verdict> {
        let topic = record.topic.clone().unwrap_or_default();
        let Some(payload) = self.part.of(record) else { return Ok(Verdict::Keep) };
        let (json, other) = match self.part {
            Part::Key => readings(payload)?,
            Part::Value => (payload.json()?.clone(), None),
        };
        let room = payload.as_bytes().map_or(256, Bytes::len).min(1 << 16);
        let encoded = self.schemas.for_topic(&topic, scope.read_at(), |id, codec| {
            let encode = |json| {
                let mut out = Vec::with_capacity(room);
                id.inspect(|id| frame(*id, &mut out));
                codec.encode(json, &mut out).map(|()| Bytes::from(out))
            };
            encode(&json)
                .or_else(|misfit| other.as_ref().and_then(|other| encode(other).ok()).ok_or(misfit))
        });
        *payload = encoded.map_err(|setback| setback.into_error(self.part, scope))?.into();
        self.part.remove_schema_header(record);
        Ok(Verdict::Keep)
    }

    fn check(&self, topic: Option<&str>) -> Option<Fetch> {
        self.schemas.check(topic)
    }
}
