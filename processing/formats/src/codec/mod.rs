//! The [`Codec`] trait, which converts between one schema's binary form and JSON.
//!
//! Each format has a submodule that implements the trait. The other submodules hold what the
//! formats share.

#[cfg(feature = "avro")]
mod avro;
pub(crate) mod connect_json;
pub(crate) mod error;
pub(crate) mod frame;
#[cfg(feature = "json-schema")]
mod json_schema;
pub(crate) mod limits;
#[cfg(feature = "protobuf")]
pub(crate) mod protobuf;
pub(crate) mod scalar;
pub(crate) mod shape;
pub(crate) mod wire;

use std::fmt;

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::json::Json;
use shardgate_api::schema::Schema;
use shardgate_api::{Bytes, Payload};

use crate::codec::error::CodecResult;
use crate::codec::frame::Framing;
use crate::codec::shape::Shape;

/// The maximum size of one schema's text, and of a response from the registry.
pub(crate) const MAX_SCHEMA_BYTES: usize = 4 << 20;

const COMPILER_STACK: usize = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Format {
    /// Avro's binary encoding.
    Avro,
    /// Protocol Buffers.
    Protobuf,
    /// JSON that is validated against a JSON Schema.
    JsonSchema,
    /// The `schema` and `payload` envelope of Kafka Connect's JsonConverter.
    ConnectJson,
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["avro", "protobuf", "json_schema", "connect_json"][*self as usize])
    }
}

/// The text of a schema, and the texts of all schemas that it references.
pub(crate) struct Sources {
    pub format: Format,
    pub text: String,
    /// The name and text of each referenced schema. A schema comes after its own dependencies.
    pub references: Vec<(String, String)>,
}

/// Settings that affect how a schema is compiled and applied.
#[derive(Clone, Default)]
pub(crate) struct CodecOptions {
    /// The Protobuf message type to use when a record does not name one.
    pub message: Option<String>,
    pub ignores_unknown: bool,
    pub framing: Framing,
    /// Whether earlier versions of a subject are tried when a record does not match the latest.
    pub tries_earlier: bool,
}

/// A compiled schema of any format.
pub(crate) trait Codec: Send + Sync {
    /// Decodes `body`, which is the record without its schema id. The result has its schema.
    fn decode(&self, body: &Bytes) -> CodecResult<Payload>;

    fn encode(&self, json: &Json, out: &mut Vec<u8>) -> CodecResult;

    fn shape(&self) -> Result<Shape, String>;

    /// The types of the values that [`encode`](Self::encode) takes, unless they are too many.
    fn schema(&self) -> Option<&Schema>;

    /// How many of the first bytes of an encoded `body` go into a header together with the schema id.
    fn selector_length(&self, body: &[u8]) -> usize {
        let _ = body;
        0
    }

    /// Whether JSON input may give a time as the stored number, as well as in text form.
    fn accepts_numeric_times(&self) -> bool {
        false
    }
}

impl Sources {
    pub(crate) fn bytes(&self) -> usize {
        self.text.len() + self.references.iter().map(|(_, text)| text.len()).sum::<usize>()
    }

    /// Compiles the schema on a separate thread. The parsers are recursive and need a large stack,
    /// and a panic in a parser is reported as a malformed schema.
    pub(crate) fn compile(&self, usage: &CodecOptions) -> Result<Box<dyn Codec>, String> {
        std::thread::scope(|scope| {
            let compiler = std::thread::Builder::new().stack_size(COMPILER_STACK);
            let compiler = compiler.spawn_scoped(scope, || self.build(usage));
            compiler.map_err(|error| error.to_string())?.join().map_err(|_| "it is malformed")?
        })
    }

    fn build(&self, usage: &CodecOptions) -> Result<Box<dyn Codec>, String> {
        match self.format {
            #[cfg(feature = "avro")]
            Format::Avro => Ok(Box::new(avro::Avro::new(self, usage)?)),
            #[cfg(feature = "protobuf")]
            Format::Protobuf => Ok(Box::new(protobuf::Protobuf::new(self, usage)?)),
            #[cfg(feature = "json-schema")]
            Format::JsonSchema => Ok(Box::new(json_schema::JsonSchemaCodec::new(self)?)),
            other => Err(format!("this worker was built without `{other}`")),
        }
    }
}
