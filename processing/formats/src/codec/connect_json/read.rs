//! Reads the schema and the payload of an envelope.

use shardgate_api::json::{Json, Object};
use shardgate_api::schema::{Schema, Type};

use super::{LOGICAL_PREFIX, PRECISION};
use crate::codec::error::{CodecError, CodecResult};
use crate::codec::limits::Meter;
use crate::codec::scalar::time::Unit;
use crate::codec::scalar::{Raw, Scalar, decimal};

/// More deeply nested values have the type [`Type::Variant`].
const MAX_DEPTH: usize = 24;

/// The types of what [`plain`] gives for Connect's schema `described`.
pub(super) fn schema(described: &Json, depth: usize) -> Schema {
    let text = |key| described.get(key).and_then(Json::as_str);
    let part = |key| described.get(key).unwrap_or(&Json::Null);
    let inner = |described| schema(described, depth + 1);
    let number = |name| part("parameters").get(name)?.as_str()?.parse().ok();
    let logical = text("name").and_then(|name| name.strip_prefix(LOGICAL_PREFIX));
    let kind = match (logical, text("type").unwrap_or_default()) {
        _ if depth == MAX_DEPTH => Type::Variant,
        (Some("Date"), _) => Type::Date,
        (Some("Time"), _) => Type::Time(Unit::Millis),
        (Some("Timestamp"), _) => Type::Timestamp(Unit::Millis),
        (Some("Decimal"), _) => {
            Type::Decimal { precision: number(PRECISION), scale: number("scale") }
        }
        (_, "boolean") => Type::Boolean,
        (_, "int8" | "int16") => Type::Int16,
        (_, "int32") => Type::Int32,
        (_, "int64") => Type::Int64,
        (_, "float") => Type::Float32,
        (_, "double") => Type::Float64,
        (_, "string") => Type::String,
        (_, "bytes") => Type::Bytes,
        (_, "array") => Type::Array(inner(part("items"))),
        (_, "map") if *inner(part("keys")).kind() == Type::String => {
            Type::Map(inner(part("values")))
        }
        (_, "struct") => {
            let declared = if let Json::Array(all) = part("fields") { &all[..] } else { &[] };
            let fields = declared
                .iter()
                .filter_map(|each| Some((each.get("field")?.as_str()?, inner(each))));
            Type::Struct(fields.collect())
        }
        _ => Type::Variant,
    };
    let mut schema = Schema::new(kind).required(*part("optional") != Json::Bool(true));
    if let Some(name) = text("name").filter(|_| logical.is_none()) {
        schema = schema.named(name);
        if let Json::Object(parameters) = part("parameters") {
            // The limit keeps this loop from taking quadratic time.
            for (name, value) in parameters.iter().take(16) {
                schema = schema.with_parameter(name, value.as_str().unwrap_or_default());
            }
        }
    }
    schema
        .with_default(&plain(described, part("default"), &mut Meter::default()).unwrap_or_default())
}

/// Converts values of Connect's logical types to their JSON form.
pub(super) fn plain(schema: &Json, value: &Json, meter: &mut Meter) -> CodecResult<Json> {
    let text = |key| schema.get(key).and_then(Json::as_str).unwrap_or_default();
    let part = |key| schema.get(key).unwrap_or(&Json::Null);
    let timed = |scalar: Scalar| scalar.to_json(scalar.to_raw(value)?);
    match (text("name").strip_prefix(LOGICAL_PREFIX).unwrap_or_default(), value) {
        ("Date", Json::Number(_)) => timed(Scalar::Date),
        ("Time", Json::Number(_)) => timed(Scalar::Time(Unit::Millis)),
        ("Timestamp", Json::Number(_)) => timed(Scalar::Timestamp(Unit::Millis)),
        ("Decimal", Json::String(_)) if text("type") == "bytes" => {
            let scale = part("parameters").get("scale").and_then(Json::as_str);
            let scale = scale.filter(|scale| scale.len() < 12).and_then(|scale| scale.parse().ok());
            match (Scalar::Bytes(None).to_raw(value)?, scale) {
                (Raw::Bytes(bytes), Some(scale)) => meter.take_text(decimal::show(&bytes, scale)?),
                _ => Err(CodecError::new("is a decimal without a scale")),
            }
        }
        (_, Json::Array(items)) => {
            let each = items.iter().enumerate().map(|(index, item)| {
                let item = match (text("type"), item) {
                    // Connect writes a map with non-string keys as a list of pairs.
                    ("map", Json::Array(pair)) if pair.len() == 2 => {
                        plain(part("keys"), &pair[0], meter).and_then(|key| {
                            Ok(vec![key, plain(part("values"), &pair[1], meter)?].into())
                        })
                    }
                    _ => plain(part("items"), item, meter),
                };
                item.map_err(|codec_error| codec_error.in_item(index))
            });
            each.collect::<CodecResult<Vec<_>>>().map(Json::from)
        }
        (_, Json::Object(fields)) => {
            let declared = if let Json::Array(all) = part("fields") { &all[..] } else { &[] };
            // Charge each object for the size of its schema. Otherwise a record with many objects
            // and a long list of fields could stall the task.
            let named = |each: &Json| match each.get("field") {
                Some(Json::String(name)) => Some((name.clone(), each.clone())),
                _ => None,
            };
            meter.take(
                declared.iter().map(|each| 1 + named(each).map_or(0, |(name, _)| name.len())).sum(),
            )?;
            let declared: Object = declared.iter().filter_map(named).collect();
            let each = fields.iter().map(|(name, value)| {
                let value = plain(declared.get(name).unwrap_or(part("values")), value, meter);
                Ok((name.clone(), value.map_err(|codec_error| codec_error.in_field(name))?))
            });
            each.collect::<CodecResult<Object>>().map(Json::from)
        }
        _ => Ok(value.clone()),
    }
}
