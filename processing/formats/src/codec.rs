//! A compiled schema of any format.

use std::fmt;

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::json::Json;
use shardgate_api::{Bytes, Payload};

use crate::misfit::Fit;
use crate::shape::Shape;

/// One schema's text may have this size, and so may a registry's answer.
pub(crate) const MAX_SCHEMA_BYTES: usize = 4 << 20;

const COMPILER_STACK: usize = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Format {
    /// Avro's binary encoding.
    Avro,
    /// Protocol Buffers.
    Protobuf,
    /// JSON that a JSON Schema checks.
    JsonSchema,
    /// The `schema` and `payload` envelope of Kafka Connect's JsonConverter.
    ConnectJson,
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["avro", "protobuf", "json_schema", "connect_json"][*self as usize])
    }
}

/// A schema, and all that it refers to.
pub(crate) struct Sources {
    pub format: Format,
    pub text: String,
    /// Names and texts, each after those that it refers to.
    pub references: Vec<(String, String)>,
}

/// What a schema is compiled for.
#[derive(Clone, Default)]
pub(crate) struct Usage {
    /// The Protobuf message, where no record names one.
    pub message: Option<String>,
    pub ignores_unknown: bool,
    pub is_framed: bool,
    /// Whether a record that does not fit a subject's latest version tries those before it.
    pub tries_earlier: bool,
}

pub(crate) trait Codec: Send + Sync {
    /// `body` is what follows the schema's id.
    fn decode(&self, body: &Bytes) -> Fit<Payload>;

    fn encode(&self, json: &Json, out: &mut Vec<u8>) -> Fit;

    fn shape(&self) -> Result<Shape, String>;

    /// Whether its JSON may give a time as the number that is stored.
    fn takes_counts(&self) -> bool {
        false
    }
}

impl Sources {
    pub(crate) fn bytes(&self) -> usize {
        self.text.len() + self.references.iter().map(|(_, text)| text.len()).sum::<usize>()
    }

    /// On a thread of its own, since the parsers recurse, and a panic in one is the schema's fault.
    pub(crate) fn compile(&self, usage: &Usage) -> Result<Box<dyn Codec>, String> {
        std::thread::scope(|scope| {
            let compiler = std::thread::Builder::new().stack_size(COMPILER_STACK);
            let compiler = compiler.spawn_scoped(scope, || self.build(usage));
            compiler.map_err(|error| error.to_string())?.join().map_err(|_| "it is malformed")?
        })
    }

    fn build(&self, usage: &Usage) -> Result<Box<dyn Codec>, String> {
        match self.format {
            #[cfg(feature = "avro")]
            Format::Avro => Ok(Box::new(crate::avro::Avro::new(self, usage)?)),
            #[cfg(feature = "protobuf")]
            Format::Protobuf => Ok(Box::new(crate::protobuf::Protobuf::new(self, usage)?)),
            #[cfg(feature = "json-schema")]
            Format::JsonSchema => Ok(Box::new(crate::json_schema::Checked::new(self)?)),
            other => Err(format!("this worker was built without `{other}`")),
        }
    }
}
