//! The `split` transform, which emits a record for each line, array item or concatenated JSON
//! value.

use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::IgnoredAny;
use shardgate_api::config::ConfigError;
use shardgate_api::json::Json;
use shardgate_api::schema::{Schema, Type};
use shardgate_api::{Context, Error, Payload, Result, Scope, Transform, TransformConfig, Verdict};

use crate::parts::{Record, sibling};

/// Splits the value into several records. Each keeps the original key, headers and timestamp.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Split {
    /// How the value is divided. Default: `lines`.
    #[serde(default)]
    format: Format,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Format {
    #[default]
    Lines,
    JsonArray,
    JsonValues,
}

impl TransformConfig for Split {
    const TYPE: &'static str = "split";

    fn build(self, _: &Context) -> Result<impl Transform, ConfigError> {
        Ok(self)
    }
}

impl Transform for Split {
    fn apply(&self, record: &mut Record, scope: &mut dyn Scope) -> Result<Verdict> {
        let Some(mut value) = record.value.take() else { return Ok(Verdict::Keep) };
        match self.format {
            Format::Lines => {
                let bytes = value.bytes()?;
                let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
                let lines = text.split(|byte| *byte == b'\n');
                for line in lines.filter(|line| !line.trim_ascii().is_empty()) {
                    let line = bytes.slice_ref(line.strip_suffix(b"\r").unwrap_or(line));
                    scope.emit(sibling(record, Some(line.into())))?;
                }
            }
            Format::JsonValues => {
                let bytes = value.bytes()?;
                let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
                let (mut values, mut start) =
                    (serde_json::Deserializer::from_slice(text).into_iter::<IgnoredAny>(), 0);
                while let Some(parsed) = values.next() {
                    parsed.map_err(|error| Error::reject(format!("invalid JSON: {error}")))?;
                    let piece = text[start..values.byte_offset()].trim_ascii_start();
                    scope.emit(sibling(record, Some(bytes.slice_ref(piece).into())))?;
                    start = values.byte_offset();
                }
            }
            Format::JsonArray => {
                let schema = match value.schema().map(Schema::kind) {
                    Some(Type::Array(item)) => Some(item.clone()),
                    _ => None,
                };
                let json = value.json()?;
                let Json::Array(items) = json else {
                    let kind = json.kind();
                    return Err(Error::reject(format!(
                        "the value is {kind}, and must be an array"
                    )));
                };
                for item in items.iter() {
                    let item = Payload::from(item.clone()).with_schema(schema.clone());
                    scope.emit(sibling(record, Some(item)))?;
                }
            }
        }
        Ok(Verdict::Drop)
    }
}
