//! Converts values of Debezium's logical types to Shardgate's types.

use std::collections::HashMap;
use std::sync::{PoisonError, RwLock};

use shardgate_api::json::Json;
use shardgate_api::schema::TimeUnit::{Micros, Millis, Nanos};
use shardgate_api::schema::{Schema, Type};
use shardgate_api::{Error, Result};

use super::{Typed, geometry, times};
use crate::codec::error::{CodecError, CodecResult};
use crate::codec::limits::Meter;
use crate::codec::scalar::decimal;

/// The cache is emptied once its schemas take this much memory.
const MAX_CACHED_BYTES: usize = 4 << 20;

/// Debezium gives a bit string of varying length this length.
const VARYING: usize = i32::MAX as usize;
const MAX_BITS: usize = 1 << 20;

/// A longer default is left out. A few bytes of a schema can otherwise become `MAX_BITS` for each field.
const MAX_DEFAULT_BITS: usize = 4096;

/// Converts a value that is not null, from its old schema to its new type. `None` if it is malformed.
type Convert = fn(&Json, &Schema, &Type) -> Option<Json>;

const KEEP: Convert = |json, _, _| Some(json.clone());

/// The new type and the conversion for the logical type of `schema`. Other logical types, such as `Enum`,
/// `Xml`, `Year` and the dense vectors, already have a fitting type.
fn logical(schema: &Schema) -> Option<(Type, Convert)> {
    Some(match schema.name()?.strip_prefix("io.debezium.")? {
        "time.Date" => (Type::Date, times::count),
        "time.Time" => (Type::Time(Millis), times::count),
        "time.MicroTime" => (Type::Time(Micros), times::count),
        "time.NanoTime" => (Type::Time(Nanos), times::count),
        "time.Timestamp" => (Type::LocalTimestamp(Millis), times::count),
        "time.MicroTimestamp" => (Type::LocalTimestamp(Micros), times::count),
        "time.NanoTimestamp" => (Type::LocalTimestamp(Nanos), times::count),
        "time.ZonedTime" => (Type::ZonedTime, KEEP),
        "time.ZonedTimestamp" => (Type::Timestamp(Micros), KEEP),
        "time.IsoDate" => (Type::Date, times::without_zone),
        "time.IsoTime" => (Type::Time(Micros), times::without_zone),
        "time.IsoTimestamp" => (Type::LocalTimestamp(Micros), times::without_zone),
        "time.Interval" => (Type::Interval, KEEP),
        "time.MicroDuration" => (Type::Interval, |json, _, _| times::duration(json, Micros)),
        "time.NanoDuration" => (Type::Interval, |json, _, _| times::duration(json, Nanos)),
        "time.StructuredDate" => (Type::Date, times::structured),
        "time.StructuredTime" => (Type::Time(Micros), times::structured),
        "time.StructuredZonedTime" => (Type::ZonedTime, times::structured),
        "time.StructuredTimestamp" => (Type::LocalTimestamp(Micros), times::structured),
        "time.StructuredZonedTimestamp" => (Type::Timestamp(Micros), times::structured),
        "time.StructuredDuration" => (Type::Interval, times::structured),
        "data.Json" => (Type::Json, KEEP),
        "data.Uuid" => (Type::Uuid, KEEP),
        "data.VariableScaleDecimal" => (Type::ANY_DECIMAL, variable_scale_decimal),
        "data.Bits" => (Type::String, bits),
        "data.SparseDoubleVector" => (Type::String, sparse_vector),
        "data.geometry.Point" => (Type::String, |json, _, _| geometry::point(json)),
        "data.geometry.Circle" => (Type::String, |json, _, _| geometry::circle(json)),
        "data.geometry.Line" => (Type::String, |json, _, _| geometry::line(json)),
        "data.geometry.Geometry" | "data.geometry.Geography" => {
            (Type::String, |json, _, _| geometry::extended_wkb(json))
        }
        _ => return None,
    })
}

/// Remembers the converted schemas, so that records share them.
#[derive(Default)]
pub(super) struct LogicalTypes(
    RwLock<(HashMap<Schema, Schema, foldhash::fast::RandomState>, usize)>,
);

impl LogicalTypes {
    pub(super) fn convert(&self, json: &Json, schema: &Schema) -> Result<Typed> {
        let cached = self.0.read().unwrap_or_else(PoisonError::into_inner).0.get(schema).cloned();
        let new = cached.unwrap_or_else(|| {
            let new = convert_schema(schema);
            let mut cache = self.0.write().unwrap_or_else(PoisonError::into_inner);
            if cache.1 > MAX_CACHED_BYTES {
                *cache = Default::default();
            }
            cache.1 += schema.memory() + new.memory();
            cache.0.insert(schema.clone(), new.clone());
            new
        });
        let json =
            convert_value(json, schema, &new, &mut Meter::default()).map_err(Error::reject)?;
        Ok((json, new))
    }
}

fn convert_schema(schema: &Schema) -> Schema {
    let Some((kind, convert)) = logical(schema) else {
        return match schema.kind() {
            Type::Array(item) => schema.with_kind(Type::Array(convert_schema(item))),
            Type::Map(item) => schema.with_kind(Type::Map(convert_schema(item))),
            Type::Struct(fields) => {
                let fields =
                    fields.iter().map(|(name, field)| (name.clone(), convert_schema(field)));
                schema.with_kind(Type::Struct(fields.collect()))
            }
            _ => schema.clone(),
        };
    };
    // Debezium gives a default such as `now()` or `gen_random_uuid()` as a zero.
    let is_zero = |default: &Json| {
        default.as_str().is_some_and(|text| {
            text.starts_with("1970-01-01") || text.chars().all(|each| "0-:.Z".contains(each))
        })
    };
    let default = schema.default_value().and_then(|default| convert(&default, schema, &kind));
    let is_short = |default: &Json| {
        kind != Type::String || default.as_str().is_none_or(|text| text.len() <= MAX_DEFAULT_BITS)
    };
    let default = default.filter(is_short);
    schema
        .converted_to(kind)
        .with_default(&default.filter(|default| !is_zero(default)).unwrap_or_default())
}

fn convert_value(json: &Json, old: &Schema, new: &Schema, meter: &mut Meter) -> CodecResult<Json> {
    if old == new || old.is_unchanged() || *json == Json::Null {
        return Ok(json.clone());
    }
    if let Some((kind, convert)) = logical(old) {
        let name = old.name().map_or("", |name| name);
        let converted = convert(json, old, &kind);
        return meter.take_text(
            converted.ok_or_else(|| CodecError::new(format!("is not a valid {name}")))?,
        );
    }
    match (json, old.kind(), new.kind()) {
        (Json::Array(items), Type::Array(old), Type::Array(new)) => {
            let items = items.iter().enumerate();
            let items = items.map(|(index, item)| {
                convert_value(item, old, new, meter).map_err(|error| error.in_item(index))
            });
            items.collect::<CodecResult<Vec<_>>>().map(Json::from)
        }
        (Json::Object(object), ..) => {
            let fields = object.iter().map(|(name, value)| {
                let value = match old.field(name).zip(new.field(name)) {
                    Some((old, new)) => convert_value(value, old, new, meter)
                        .map_err(|error| error.in_field(name))?,
                    None => value.clone(),
                };
                Ok((name.clone(), value))
            });
            fields.collect::<CodecResult<_>>().map(Json::Object)
        }
        _ => Ok(json.clone()),
    }
}

pub(super) fn whole(json: &Json) -> Option<i64> {
    if let Json::Number(number) = json { number.as_i64() } else { None }
}

pub(super) fn bytes(json: &Json) -> Option<Vec<u8>> {
    base64_simd::STANDARD.decode_to_vec(json.as_str()?).ok()
}

fn variable_scale_decimal(json: &Json, _: &Schema, _: &Type) -> Option<Json> {
    decimal::show(&bytes(json.get("value")?)?, whole(json.get("scale")?)?).ok()
}

/// The bytes are a little-endian number. The text has its digits in base 2.
fn bits(json: &Json, schema: &Schema, _: &Type) -> Option<Json> {
    let digits: String = bytes(json)?.iter().rev().map(|byte| format!("{byte:08b}")).collect();
    let length = schema.parameter("length").and_then(|length| length.parse().ok());
    let length: usize = length.filter(|length| *length != VARYING).unwrap_or(0);
    let digits = digits.trim_start_matches('0');
    (length <= MAX_BITS).then(|| ("0".repeat(length.saturating_sub(digits.len())) + digits).into())
}

/// pgvector's text, such as `{1:1.5,3:2}/5`.
fn sparse_vector(json: &Json, _: &Schema, _: &Type) -> Option<Json> {
    // JsonConverter writes the entries as pairs, and Avro converters as structs.
    let entry = |entry: &Json| match entry {
        Json::Array(pair) => Some(format!("{}:{}", pair.first()?, pair.get(1)?)),
        _ => Some(format!("{}:{}", entry.get("key")?, entry.get("value")?)),
    };
    let Json::Array(entries) = json.get("vector")? else { return None };
    let entries = entries.iter().map(entry).collect::<Option<Vec<_>>>()?;
    Some(format!("{{{}}}/{}", entries.join(","), whole(json.get("dimensions")?)?).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_values_that_become_long_bit_strings_are_limited() {
        let bits = Schema::new(Type::Bytes).named("io.debezium.data.Bits");
        let schema = Schema::new(Type::Array(bits.with_parameter("length", "1048576")));
        let converted = LogicalTypes::default().convert(&vec![Json::from(""); 40].into(), &schema);
        assert!(converted.err().unwrap().to_string().contains("32MiB"));
    }
}
