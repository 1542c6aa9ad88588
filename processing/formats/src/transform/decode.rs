//! The `decode` transform, which converts a serialized key or value to plain JSON.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::ConfigError;
use shardgate_api::json::Json;
use shardgate_api::{
    Bytes, Context, Fetch, Need, Payload, Record, Result, Scope, Transform, TransformConfig,
    Verdict,
};

use crate::codec::Format;
use crate::codec::frame::{Framing, read_header};
use crate::registry::Lookup;
use crate::schema::{self, ConvertError, Part, SchemaKeys, Schemas, schema_config};

schema_config! {
    /// Turns Avro, Protobuf or JSON with a schema into plain JSON.
    #[derive(Deserialize, JsonSchema)]
    #[serde(deny_unknown_fields)]
    pub(crate) struct DecodeConfig {
        format,
        /// The part of the record to decode. Default: `value`.
        apply_to,
        /// The schema registry in which to look up the id at the start of each record.
        registry,
        /// The records' subject, which selects the registry's context. Default: `{topic}-value` or `{topic}-key`, where `{topic}` is the source's topic or stream.
        subject,
        /// Without a registry: the file with the schema of all records. The records must then have no schema id.
        schema_file,
        schema,
        references,
        message,
        /// What to do with a Protobuf field that is not in the schema. Default: `reject`.
        on_unknown_field,
    }
}

impl TransformConfig for DecodeConfig {
    const TYPE: &'static str = "decode";

    fn build(self, context: &Context) -> Result<impl Transform, ConfigError> {
        let keys = SchemaKeys { only_reads: true, ..self.into_schema_keys() };
        Ok(Decode {
            part: keys.apply_to,
            is_envelope: keys.format == Some(Format::ConnectJson),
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
    fn decode(
        &self,
        bytes: &Bytes,
        header: Option<Bytes>,
        scope: &dyn Scope,
    ) -> Result<Payload, ConvertError> {
        let Schemas::Registry(cache, subject) = &self.schemas else {
            let decoded =
                self.schemas.for_topic("", None, scope.read_at(), |_, codec| codec.decode(bytes));
            return decoded.map_err(|error| match error {
                ConvertError::Rejected(why) if bytes.starts_with(&[0, 0]) => {
                    ConvertError::Rejected(format!(
                        "{why}. If it begins with a schema's id, name a `registry` instead"
                    ))
                }
                other => other,
            });
        };
        let framed = match header.filter(|_| cache.framing() == Framing::Confluent) {
            Some(header) => read_header(&header, bytes),
            None => cache.framing().read(bytes),
        };
        let (id, body) = framed.map_err(ConvertError::Rejected)?;
        let subject = subject.of(scope.source_name().map(|name| &**name), None).ok().map(Arc::from);
        schema::with_registered(cache, Lookup::Id(id, subject), scope.read_at(), |_, codec| {
            codec.decode(&body)
        })
    }
}

impl Transform for Decode {
    fn apply(&self, record: &mut Record<Payload>, scope: &mut dyn Scope) -> Result<Verdict> {
        let header =
            record.headers.iter().rfind(|header| &*header.name == self.part.schema_header());
        let header = header.and_then(|header| header.value.clone());
        let Some(payload) = self.part.of(record) else { return Ok(Verdict::Keep) };
        let decoded = self.decode(payload.bytes()?, header, scope);
        *payload = decoded.map_err(|error| error.into_error(self.part, scope))?;
        if self.is_envelope && *payload.json()? == Json::Null {
            *self.part.of(record) = None;
        // A string key is written without JSON quotes.
        } else if self.part == Part::Key
            && let Json::String(text) = payload.json()?
        {
            *payload =
                Payload::from(text.as_bytes().clone()).with_schema(payload.schema().cloned());
        }
        self.part.remove_schema_header(record);
        Ok(Verdict::Keep)
    }

    fn check(&self, _: Option<&str>) -> Option<Fetch> {
        self.schemas.check(None)
    }

    fn needs(&self) -> Vec<Need> {
        self.schemas.needs()
    }
}
