//! The JSON Schema codec. It validates a record and leaves the JSON unchanged.

mod budget;
mod costs;
mod counted;
mod depth;
mod pattern;

use std::mem::replace;
use std::sync::Arc;

use jsonschema::{Draft, PatternOptions, Retrieve, Uri, ValidationError, Validator};
use serde::de::IgnoredAny;
use serde_json::Value;
use shardgate_api::json::Json;
use shardgate_api::schema::{Schema, Type};
use shardgate_api::{Bytes, Payload};

use self::costs::SchemaCosts;
use self::counted::{Counted, CountedJson};
use crate::codec::error::{CodecError, CodecResult};
use crate::codec::scalar::Scalar;
use crate::codec::scalar::time::Unit;
use crate::codec::shape::{Expansion, Shape, Slot};
use crate::codec::{Codec, Sources};

const SHOWN_CHARS: usize = 300;

pub(crate) struct JsonSchemaCodec {
    validator: Validator<CountedJson>,
    costs: SchemaCosts,
    root: Value,
    references: References,
    max_levels: usize,
    schema: Option<Schema>,
}

/// The only documents that a `$ref` can reach. Nothing is read from a file or a URL.
#[derive(Clone)]
struct References(Arc<[(String, Value)]>);

impl References {
    fn find(&self, address: &str) -> Option<&Value> {
        let is_meant = |(name, schema): &&(String, Value)| {
            let name = name.trim_start_matches(['.', '/']);
            schema["$id"] == address
                || address
                    .strip_suffix(name)
                    .is_some_and(|rest| rest.is_empty() || rest.ends_with('/'))
        };
        self.0.iter().filter(is_meant).max_by_key(|(name, _)| name.len()).map(|(_, schema)| schema)
    }

    /// Returns the target of a `$ref` in `document`, and the document that contains the target.
    /// Only JSON pointers are followed.
    fn follow<'a>(&'a self, target: &str, document: &'a Value) -> Option<(&'a Value, &'a Value)> {
        let (address, pointer) = target.split_once('#').unwrap_or((target, ""));
        let document = if address.is_empty() { document } else { self.find(address)? };
        Some((document.pointer(pointer)?, document))
    }
}

impl Retrieve for References {
    fn retrieve(
        &self,
        uri: &Uri<String>,
    ) -> Result<Value, Box<dyn std::error::Error + Send + Sync>> {
        Ok(self.find(uri.as_str()).ok_or("it is not among the schema's references")?.clone())
    }
}

impl JsonSchemaCodec {
    pub(crate) fn new(sources: &Sources) -> Result<Self, String> {
        let parse = |text: &str| {
            serde_json::from_str(text).map_err(|error| format!("it is not JSON: {error}"))
        };
        let references =
            sources.references.iter().map(|(name, text)| Ok((name.clone(), parse(text)?)));
        let references = References(references.collect::<Result<_, String>>()?);
        Self::of(parse(&sources.text)?, references)
    }

    fn of(root: Value, references: References) -> Result<Self, String> {
        let max_levels = depth::max_levels(&root, &references)?;
        let options = jsonschema::options_for::<CountedJson>()
            .should_validate_formats(false)
            .with_retriever(references.clone())
            .with_keyword("pattern", pattern::compile)
            .with_pattern_options(
                PatternOptions::fancy_regex().backtrack_limit(pattern::NAME_BACKTRACKS),
            )
            .with_content_media_type("application/json", is_json);
        // Default to the draft that Confluent's registry assumes.
        let options =
            if root.get("$schema").is_none() { options.with_draft(Draft::Draft7) } else { options };
        let validator = options.build(&root).map_err(|error| shortened(&error))?;
        let costs = SchemaCosts::of(references.0.iter().map(|(_, schema)| schema).chain([&root]));
        let codec = Self { validator, costs, root, references, max_levels, schema: None };
        let schema = codec.shape().ok().map(|shape| {
            let schema = Slot::new(shape, false).to_schema();
            codec.root["title"].as_str().map_or_else(|| schema.clone(), |title| schema.named(title))
        });
        Ok(Self { schema, ..codec })
    }

    fn check(&self, json: &Json) -> CodecResult {
        let value = to_value(json, self.max_levels).ok_or_else(|| {
            CodecError::limit(format!(
                "is nested more than the {} levels that its schema can check",
                self.max_levels
            ))
        })?;
        let is_valid =
            budget::limited(self.costs.to_decide(), || self.validator.is_valid(Counted(&value)));
        match is_valid {
            Ok(true) => Ok(()),
            Ok(false) => Err(self.explain(&value)),
            Err(budget::Exceeded) => Err(CodecError::limit(format!(
                "takes more than {} million steps to check against its schema",
                budget::MAX_STEPS / 1_000_000
            ))),
        }
    }

    /// Finds the rule that an invalid record breaks. This can cost far more than deciding that it
    /// is invalid, because the validator builds an error for every branch of a `oneOf` or `anyOf`.
    fn explain(&self, value: &Value) -> CodecError {
        let find = || self.validator.validate(Counted(value)).err().as_ref().map(to_codec_error);
        let found = budget::limited(self.costs.to_explain(value), find).ok().flatten();
        found.unwrap_or_else(|| {
            CodecError::new("breaks a rule of its schema, and finding out which would take too much time or memory")
        })
    }

    /// Returns the shape of `schema`, which is a part of `document`.
    fn shape_of(
        &self,
        schema: &Value,
        document: &Value,
        expansion: &mut Expansion<*const Value>,
    ) -> Result<Shape, String> {
        expansion.enter(schema, |expansion| {
            if let Some(target) = schema["$ref"].as_str() {
                return match self.references.follow(target, document) {
                    Some((schema, document)) => self.shape_of(schema, document, expansion),
                    None => Ok(Shape::Json),
                };
            }
            let mut slot = |schema| {
                let shape = self.shape_of(schema, document, expansion)?;
                // A JSON Schema does not limit a number's digits.
                let is_number = matches!(shape, Shape::Scalar(Scalar::Double));
                let label = is_number.then(|| Schema::new(Type::ANY_DECIMAL));
                Ok::<_, String>(Slot { label, ..Slot::new(shape, true) })
            };
            let choices =
                ["oneOf", "anyOf"].iter().filter_map(|key| schema[key].as_array()).flatten();
            let choices: Vec<_> = choices.filter(|choice| choice["type"] != "null").collect();
            let types =
                schema["type"].as_array().map_or(std::slice::from_ref(&schema["type"]), |all| all);
            let types: Vec<_> =
                types.iter().filter_map(Value::as_str).filter(|name| *name != "null").collect();
            let own = match (&types[..], &choices[..], schema["properties"].as_object()) {
                ([], [only], None) => slot(only)?.shape,
                (["object"] | [], [], Some(fields)) => {
                    let slots =
                        fields.iter().map(|(name, field)| Ok((name.as_str().into(), slot(field)?)));
                    Shape::Struct(slots.collect::<Result<_, String>>()?)
                }
                (["object"], [], None) if schema["additionalProperties"].is_object() => {
                    Shape::Map(slot(&schema["additionalProperties"])?.into())
                }
                (["array"], ..)
                    if schema["items"].is_object() && schema.get("prefixItems").is_none() =>
                {
                    Shape::List(slot(&schema["items"])?.into())
                }
                ([], [], None) if schema["type"] == "null" => Shape::Null,
                (["boolean"], ..) => Shape::Scalar(Scalar::Bool),
                (["integer"], ..) => Shape::Scalar(Scalar::Int64),
                (["number"], ..) => Shape::Scalar(Scalar::Double),
                (["string"], ..) => Shape::Scalar(match schema["format"].as_str() {
                    Some("date") => Scalar::Date,
                    Some("date-time") => Scalar::Timestamp(Unit::Micros),
                    _ => Scalar::String,
                }),
                ([], ..)
                    if schema["enum"]
                        .as_array()
                        .is_some_and(|all| all.iter().all(Value::is_string)) =>
                {
                    Shape::Scalar(Scalar::String)
                }
                _ => Shape::Json,
            };
            let mut parts = schema["allOf"].as_array().into_iter().flatten();
            parts.try_fold(own, |shape, part| Ok(both(shape, slot(part)?.shape)))
        })
    }
}

impl Codec for JsonSchemaCodec {
    fn decode(&self, body: &Bytes) -> CodecResult<Payload> {
        let mut payload = Payload::from(body.clone()).with_schema(self.schema.clone());
        self.check(payload.json()?).map(|()| payload)
    }

    fn encode(&self, json: &Json, out: &mut Vec<u8>) -> CodecResult {
        // Serialize first, because this rejects JSON that is nested too deeply to traverse.
        out.extend_from_slice(&json.to_bytes()?);
        self.check(json)
    }

    fn schema(&self) -> Option<&Schema> {
        self.schema.as_ref()
    }

    fn shape(&self) -> Result<Shape, String> {
        self.shape_of(&self.root, &self.root, &mut Expansion::new())
    }
}

fn to_codec_error(error: &ValidationError) -> CodecError {
    let codec_error =
        CodecError::new(format!("breaks a rule: {}", shortened(&error.masked_with("the value"))));
    let steps = error.instance_path().as_str().rsplit('/').filter(|step| !step.is_empty());
    steps.fold(codec_error, |codec_error, step| match step.parse() {
        Ok(index) => codec_error.in_item(index),
        Err(_) => codec_error.in_field(&step.replace("~1", "/").replace("~0", "~")),
    })
}

/// Unlike the validator's own check for `contentMediaType`, this does not build the value.
fn is_json(text: &str) -> bool {
    serde_json::from_str::<IgnoredAny>(text).is_ok()
}

/// The shape of values that match both schemas.
fn both(first: Shape, second: Shape) -> Shape {
    match (first.without_empty_struct(), second) {
        (Shape::Struct(mut fields), Shape::Struct(more)) => {
            for (name, slot) in more {
                match fields.iter_mut().find(|(known, _)| *known == name) {
                    Some((_, known)) => {
                        known.shape = both(replace(&mut known.shape, Shape::Json), slot.shape);
                    }
                    None => fields.push((name, slot)),
                }
            }
            Shape::Struct(fields)
        }
        (Shape::Json | Shape::Null, shape) | (shape, _) => shape,
    }
}

fn shortened(error: &dyn std::fmt::Display) -> String {
    error.to_string().chars().filter(|each| !each.is_control()).take(SHOWN_CHARS).collect()
}

/// Returns `None` if `json` is nested more than `levels` deep.
fn to_value(json: &Json, levels: usize) -> Option<Value> {
    let inner = |json| to_value(json, levels.checked_sub(1)?);
    Some(match json {
        Json::Null => Value::Null,
        Json::Bool(flag) => (*flag).into(),
        Json::Number(number) => match (number.as_i64(), number.as_written().map(str::parse::<u64>))
        {
            (Some(int), _) => int.into(),
            (_, Some(Ok(int))) => int.into(),
            _ => number.as_f64().clamp(f64::MIN, f64::MAX).into(),
        },
        Json::String(text) => text.as_str().into(),
        Json::Array(items) => items.iter().map(inner).collect::<Option<_>>()?,
        Json::Object(fields) => fields
            .iter()
            .map(|(name, value)| Some((name.to_string(), inner(value)?)))
            .collect::<Option<_>>()?,
    })
}

#[cfg(test)]
mod tests;
