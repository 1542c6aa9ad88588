//! Reads the names and parameters that Kafka Connect's converters add to an Avro schema. The schema
//! parser drops them.

use std::collections::HashMap;

use serde_json::Value;
use shardgate_api::schema::{self, Schema};

use super::{Id, Type};

/// Adds the labels of the type `id` and of its parts. `source` is the type's JSON.
pub(super) fn collect(types: &[Type], id: Id, source: &Value, labels: &mut HashMap<Id, Schema>) {
    let mut inner = |id: &Id, source| collect(types, *id, source, labels);
    match (&types[id], source) {
        (Type::Union(union), Value::Array(branches)) => {
            return union.branches.iter().zip(branches).for_each(|(id, source)| inner(id, source));
        }
        (_, Value::Object(_)) if !source["type"].is_string() => inner(&id, &source["type"]),
        (Type::Array(item), Value::Object(_)) => inner(item, &source["items"]),
        (Type::Map(item), Value::Object(_)) => inner(item, &source["values"]),
        (Type::Record(fields), Value::Object(_)) => {
            let sources = source["fields"].as_array().into_iter().flatten();
            fields
                .iter()
                .zip(sources)
                .for_each(|(field, source)| inner(&field.id, &source["type"]));
        }
        _ => {}
    }
    labels.extend(label(source).map(|label| (id, label)));
}

fn label(source: &Value) -> Option<Schema> {
    let text = |key| source[key].as_str();
    let kind = match (text("type"), text("connect.type"), text("logicalType")) {
        (Some("int"), Some("int8" | "int16"), None) => schema::Type::Int16,
        (Some("string"), _, Some("uuid")) => schema::Type::Uuid,
        _ => schema::Type::Unknown,
    };
    let full_name =
        text("name").filter(|_| text("type") == Some("record")).map(|name| {
            match text("namespace").filter(|space| !space.is_empty() && !name.contains('.')) {
                Some(space) => format!("{space}.{name}"),
                None => name.to_owned(),
            }
        });
    let mut label = match text("connect.name").or(full_name.as_deref()) {
        Some(name) => Schema::new(kind).named(name),
        None if kind == schema::Type::Unknown => return None,
        None => Schema::new(kind),
    };
    for (name, value) in source["connect.parameters"].as_object().into_iter().flatten() {
        label = label.with_parameter(name, value.as_str().unwrap_or_default());
    }
    Some(label)
}
