//! `split`: a record for each line, or each item of a JSON array.

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::ConfigError;
use shardgate_api::json::Json;
use shardgate_api::{Context, Error, Result, Scope, Transform, TransformConfig, Verdict};

use crate::parts::{Record, sibling};

/// Splits the value. Each piece has the record's key, headers and timestamp.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Split {
    /// What the value consists of. Default: `lines`.
    #[serde(default)]
    format: Format,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Format {
    #[default]
    Lines,
    JsonArray,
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
            Format::JsonArray => {
                let json = value.json()?;
                let Json::Array(items) = json else {
                    let kind = json.kind();
                    return Err(Error::reject(format!(
                        "the value is {kind}, and must be an array"
                    )));
                };
                for item in items.iter() {
                    scope.emit(sibling(record, Some(item.clone().into())))?;
                }
            }
        }
        Ok(Verdict::Drop)
    }
}
