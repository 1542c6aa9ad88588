//! The `decode` transform, which converts a serialized key or value to plain JSON.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::{ConfigError, Template};
use shardgate_api::json::Json;
use shardgate_api::{
    Bytes, Context, Fetch, Payload, Record, Result, Scope, Transform, TransformConfig, Verdict,
};

use crate::codec::Format;
use crate::keys::{Keys, OnUnknownField, ReferenceKeys};
use crate::registry::{Question, RegistryKeys};
use crate::schemas::{self, Part, Schemas, Setback};
use crate::wire::unframe;

/// Turns Avro, Protobuf or JSON with a schema into plain JSON.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct DecodeConfig {
    /// Default: what the registry says, or the ending of `schema_file`.
    format: Option<Format>,
    /// The part to decode. Default: `value`.
    #[serde(default)]
    apply_to: Part,
    /// The registry that knows the id at the start of each record.
    registry: Option<RegistryKeys>,
    /// The records' subject there, which tells its context. Default: `{topic}-value` or `{topic}-key`, after the source's topic or stream.
    subject: Option<Template>,
    /// Without a registry: the file of the schema that all records have. They then have no id.
    schema_file: Option<String>,
    /// The same, as text.
    schema: Option<String>,
    /// The schemas that it uses.
    #[serde(default)]
    references: Vec<ReferenceKeys>,
    /// Its Protobuf message. Default: the first.
    message: Option<String>,
    /// What becomes of a Protobuf field that the schema lacks. Default: `reject`.
    #[serde(default)]
    on_unknown_field: OnUnknownField,
}

impl TransformConfig for DecodeConfig {
    const TYPE: &'static str = "decode";

    fn build(self, context: &Context) -> Result<impl Transform, ConfigError> {
        let Self {
            format,
            apply_to: part,
            registry,
            subject,
            schema_file,
            schema,
            references,
            message,
            on_unknown_field,
        } = self;
        let keys = Keys {
            format,
            registry,
            subject,
            schema,
            schema_file,
            references,
            message,
            on_unknown_field,
            part,
            only_reads: true,
            ..Keys::default()
        };
        Ok(Decode {
            part,
            is_envelope: format == Some(Format::ConnectJson),
            schemas: keys.build(context)?,
        })
    }
}

struct Decode {
    part: Part,
    is_envelope: bool,
    schemas: Schemas,
}

impl Decode {
    fn decode(&self, bytes: &Bytes, scope: &dyn Scope) -> Result<Payload, Setback> {
        let Schemas::Registry(cache, subject) = &self.schemas else {
            let decoded =
                self.schemas.for_topic("", scope.read_at(), |_, codec| codec.decode(bytes));
            return decoded.map_err(|setback| match setback {
                Setback::Rejected(why) if bytes.starts_with(&[0, 0]) => Setback::Rejected(format!(
                    "{why}. If it begins with a schema's id, name a `registry` instead"
                )),
                other => other,
            });
        };
        let (id, body) = unframe(bytes).map_err(Setback::Rejected)?;
        let topic = scope.source_name().map(|name| &**name).or(subject.as_fixed());
        let subject = topic.and_then(|topic| subject.render(&[("topic", topic)]).ok());
        let subject = subject.filter(|subject| schemas::is_subject(subject)).map(Arc::from);
        schemas::with(cache, Question::Id(id, subject), scope.read_at(), |_, codec| {
            codec.decode(&body)
        })
    }
}

impl Transform for Decode {
    fn apply(&self, record: &mut Record<Payload>, scope: &mut dyn Scope) -> Result<Verdict> {
        let Some(payload) = self.part.of(record) else { return Ok(Verdict::Keep) };
        let decoded = self.decode(payload.bytes()?, scope);
        *payload = decoded.map_err(|setback| setback.into_error(self.part, scope))?;
        if self.is_envelope && *payload.json()? == Json::Null {
            *self.part.of(record) = None;
        // A string key is written without JSON quotes.
        } else if self.part == Part::Key
            && let Json::String(text) = payload.json()?
        {
            *payload = text.as_bytes().clone().into();
        }
        self.part.remove_schema_header(record);
        Ok(Verdict::Keep)
    }

    fn check(&self, _: Option<&str>) -> Option<Fetch> {
        self.schemas.check(None)
    }
}
