//! The `encode` transform, which serializes a JSON key or value with a schema.

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::ConfigError;
use shardgate_api::json::{Json, Text};
use shardgate_api::{
    Bytes, Context, Error, Fetch, Payload, Record, Result, Scope, Transform, TransformConfig,
    Verdict,
};

use crate::codec::wire::frame;
use crate::schema::{Part, Schemas, schema_config};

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
        /// The subject in the registry. Default: `{topic}-value` or `{topic}-key`.
        subject,
        version,
        /// A file with the schema to use, instead of a version from the registry.
        schema_file,
        schema,
        references,
        register,
        message,
        /// What to do with a field that is not in the Avro or Protobuf schema. Default: `reject`.
        on_unknown_field,
    }
}

impl TransformConfig for EncodeConfig {
    const TYPE: &'static str = "encode";

    fn build(self, context: &Context) -> Result<impl Transform, ConfigError> {
        let keys = self.into_schema_keys();
        Ok(Encode { part: keys.apply_to, schemas: keys.build(context)? })
    }
}

struct Encode {
    part: Part,
    schemas: Schemas,
}

/// Returns the possible interpretations of a key, the more likely one first. Keys are usually
/// unquoted text, so `17` may be a string or a number.
fn interpretations(key: &mut Payload) -> Result<(Json, Option<Json>)> {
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
            Part::Key => interpretations(payload)?,
            Part::Value => (payload.json()?.clone(), None),
        };
        let capacity = payload.as_bytes().map_or(256, Bytes::len).min(1 << 16);
        let encoded = self.schemas.for_topic(&topic, scope.read_at(), |id, codec| {
            let encode = |json| {
                let mut out = Vec::with_capacity(capacity);
                id.inspect(|id| frame(*id, &mut out));
                codec.encode(json, &mut out).map(|()| Bytes::from(out))
            };
            encode(&json).or_else(|codec_error| {
                other.as_ref().and_then(|other| encode(other).ok()).ok_or(codec_error)
            })
        });
        *payload = encoded.map_err(|error| error.into_error(self.part, scope))?.into();
        self.part.remove_schema_header(record);
        Ok(Verdict::Keep)
    }

    fn check(&self, topic: Option<&str>) -> Option<Fetch> {
        self.schemas.check(topic)
    }
}
