//! Derives a JSON Schema.

use serde_json::{Map, Value, json};
use shardgate_api::schema::{Schema, Type};

use super::struct_name;

pub(super) fn text(schema: &Schema) -> String {
    let mut root = describe(&schema.required(true));
    root["$schema"] = "http://json-schema.org/draft-07/schema#".into();
    root["title"] = struct_name(schema).into();
    root.to_string()
}

fn describe(schema: &Schema) -> Value {
    let mut own = match schema.kind() {
        Type::Unknown => return json!({ "type": "null" }),
        Type::Variant => return json!({}),
        Type::Boolean => json!({ "type": "boolean" }),
        Type::Int16 | Type::Int32 | Type::Int64 => json!({ "type": "integer" }),
        Type::Float32 | Type::Float64 | Type::Decimal { .. } => json!({ "type": "number" }),
        Type::Date => json!({ "type": "string", "format": "date" }),
        Type::Timestamp(_) => json!({ "type": "string", "format": "date-time" }),
        Type::Uuid => json!({ "type": "string", "format": "uuid" }),
        Type::Array(item) => json!({ "type": "array", "items": describe(item) }),
        Type::Map(item) => json!({ "type": "object", "additionalProperties": describe(item) }),
        // A registry lets a later version add a property only if this one forbids others.
        Type::Struct(fields) => {
            let properties: Map<_, _> =
                fields.iter().map(|(name, field)| (name.to_string(), describe(field))).collect();
            json!({ "type": "object", "properties": properties, "additionalProperties": false })
        }
        _ => json!({ "type": "string" }),
    };
    if !schema.is_required() {
        own["type"] = json!(["null", own["type"]]);
    }
    own
}
