//! Derives an Avro schema.

use std::collections::HashMap;

use serde_json::{Value, json};
use shardgate_api::schema::TimeUnit::{Micros, Millis, Nanos};
use shardgate_api::schema::{Schema, Type};

use super::{check_field_name, connect_name, struct_name};
use crate::codec::Format;

/// The precision that Kafka Connect's converter gives a decimal that has none.
const DEFAULT_PRECISION: u32 = 64;

/// The record types that are defined so far, by name.
type Defined = HashMap<String, Type>;

pub(super) fn text(schema: &Schema) -> Result<String, String> {
    describe(&schema.required(true), &struct_name(schema), &mut Defined::new())
        .map(|all| all.to_string())
}

/// `place` names a struct that has no name of its own.
fn describe(schema: &Schema, place: &str, defined: &mut Defined) -> Result<Value, String> {
    let logical = |stored: &str, name: &str| json!({ "type": stored, "logicalType": name });
    let unit = |unit| match unit {
        Millis => "millis",
        Micros => "micros",
        Nanos => "nanos",
    };
    let own = match schema.kind() {
        // A later version can add the type, once a record shows it.
        Type::Unknown => return Ok(json!(["null"])),
        Type::Boolean => json!("boolean"),
        Type::Int16 => json!({ "type": "int", "connect.type": "int16" }),
        Type::Int32 => json!("int"),
        Type::Int64 => json!("long"),
        Type::Float32 => json!("float"),
        Type::Float64 => json!("double"),
        Type::Decimal { scale: None, .. } => logical("bytes", "big-decimal"),
        Type::Decimal { precision, scale: Some(scale) } => {
            let precision = precision.unwrap_or(DEFAULT_PRECISION).max(*scale);
            json!({ "type": "bytes", "logicalType": "decimal", "precision": precision, "scale": scale })
        }
        Type::Bytes => json!("bytes"),
        Type::Uuid => logical("string", "uuid"),
        Type::Date => logical("int", "date"),
        Type::Time(Millis) => logical("int", "time-millis"),
        Type::Time(Micros) => logical("long", "time-micros"),
        Type::Timestamp(own) => logical("long", &format!("timestamp-{}", unit(*own))),
        Type::LocalTimestamp(own) => logical("long", &format!("local-timestamp-{}", unit(*own))),
        Type::Array(item) => json!({ "type": "array", "items": describe(item, place, defined)? }),
        Type::Map(item) => json!({ "type": "map", "values": describe(item, place, defined)? }),
        Type::Struct(_) => record(schema, place, defined)?,
        _ => json!("string"),
    };
    let own = match (own, connect_name(schema)) {
        (Value::String(stored), Some(name)) if !matches!(schema.kind(), Type::Struct(_)) => {
            json!({ "type": stored, "connect.name": name })
        }
        (own, _) => own,
    };
    Ok(if schema.is_required() { own } else { json!(["null", own]) })
}

fn record(schema: &Schema, place: &str, defined: &mut Defined) -> Result<Value, String> {
    let mut name = if schema.name().is_some() { struct_name(schema) } else { place.to_owned() };
    while let Some(other) = defined.get(&name) {
        // A name without a dot would be looked up in the namespace of the enclosing record.
        if other == schema.kind() && name.contains('.') {
            return Ok(name.into());
        }
        name.push('_');
    }
    defined.insert(name.clone(), schema.kind().clone());
    let mut fields = Vec::new();
    for (field_name, field) in schema.fields() {
        check_field_name(field_name, Format::Avro)?;
        let described = describe(field, &format!("{name}_{field_name}"), defined)?;
        fields.push(if described.is_array() {
            json!({ "name": field_name, "type": described, "default": null })
        } else {
            json!({ "name": field_name, "type": described })
        });
    }
    Ok(json!({ "type": "record", "name": name, "fields": fields }))
}
