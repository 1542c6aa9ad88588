//! Derives an Avro, Protobuf or JSON schema from a record's types, for `encode`.

mod avro;
mod json_schema;
mod protobuf;

use shardgate_api::json::Json;
use shardgate_api::schema::{Schema, Type};

use crate::codec::Format;
use crate::codec::frame::Framing;

/// The name of a struct that has none.
pub(crate) const DEFAULT_NAME: &str = "Record";

/// The text of the schema for values that have passed through [`prepare`]. An error follows "the value".
pub(crate) fn text(schema: &Schema, format: Format, framing: Framing) -> Result<String, String> {
    match format {
        Format::Protobuf => protobuf::text(schema, framing),
        Format::JsonSchema => Ok(json_schema::text(schema)),
        _ => avro::text(schema),
    }
}

/// Converts the parts of `json` that the derived schema stores in another form.
pub(crate) fn prepare(json: &Json, schema: &Schema, format: Format, framing: Framing) -> Json {
    let inner = |json: &Json, schema: &Schema| prepare(json, schema, format, framing);
    let item = |json: &Json, schema: &Schema| match json {
        Json::Array(_) | Json::Object(_)
            if format == Format::Protobuf && protobuf::is_repeated(schema) =>
        {
            json.to_string().into()
        }
        _ => inner(json, schema),
    };
    match (schema.kind(), json) {
        (_, Json::Null) => Json::Null,
        (Type::Variant, _) if format != Format::JsonSchema => json.to_string().into(),
        (Type::Decimal { .. }, _)
            if format == Format::Protobuf && framing != Framing::Confluent =>
        {
            json.to_string().into()
        }
        (Type::Array(schema), Json::Array(items)) => {
            items.iter().map(|each| item(each, schema)).collect::<Vec<_>>().into()
        }
        (Type::Map(schema), Json::Object(entries)) => Json::Object(
            entries.iter().map(|(key, value)| (key.clone(), item(value, schema))).collect(),
        ),
        (Type::Struct(fields), Json::Object(object)) => {
            let converted = object.iter().filter_map(|(name, value)| {
                let field = fields.get(name).unwrap_or(Schema::unknown());
                let is_omitted = format == Format::Protobuf && protobuf::is_omitted(field);
                (!is_omitted).then(|| (name.clone(), inner(value, field)))
            });
            Json::Object(converted.collect())
        }
        (kind, _) => time_as_text(kind, json),
    }
}

/// A registered Protobuf schema says `string` where [`prepare`] stores a nested array or a decimal as
/// text. This converts such parts of `json`, so that they fit `schema`, which was read from a registry.
pub(crate) fn as_in_protobuf(json: &Json, schema: &Schema, framing: Framing) -> Json {
    let item = |json: &Json, schema: &Schema| match json {
        Json::Array(_) if *schema.kind() == Type::String => json.to_string().into(),
        _ => as_in_protobuf(json, schema, framing),
    };
    match (schema.kind(), json) {
        (Type::String, Json::Number(_)) if framing != Framing::Confluent => json.to_string().into(),
        (Type::Array(schema), Json::Array(items)) => {
            items.iter().map(|each| item(each, schema)).collect::<Vec<_>>().into()
        }
        (Type::Struct(fields), Json::Object(object)) => {
            let converted = object.iter().map(|(name, value)| {
                let field = fields.get(name).unwrap_or(Schema::unknown());
                (name.clone(), as_in_protobuf(value, field, framing))
            });
            Json::Object(converted.collect())
        }
        _ => json.clone(),
    }
}

/// A time that is a number becomes text. Any other value stays as it is.
pub(crate) fn time_as_text(kind: &Type, json: &Json) -> Json {
    let count = if let Json::Number(number) = json { number.as_i64() } else { None };
    count.and_then(|count| kind.time_text(count)).map_or_else(|| json.clone(), Json::from)
}

/// The schema's name in Kafka Connect. Debezium's names stand for the strings that Connect has no name for.
pub(crate) fn connect_name(schema: &Schema) -> Option<&str> {
    match schema.kind() {
        Type::Json | Type::Variant => Some("io.debezium.data.Json"),
        Type::Uuid => Some("io.debezium.data.Uuid"),
        Type::Interval => Some("io.debezium.time.Interval"),
        Type::ZonedTime => Some("io.debezium.time.ZonedTime"),
        Type::Time(_) => Some("io.debezium.time.IsoTime"),
        Type::Timestamp(_) => Some("io.debezium.time.ZonedTimestamp"),
        Type::LocalTimestamp(_) => Some("io.debezium.time.IsoTimestamp"),
        _ => schema.name().map(|name| &**name),
    }
}

fn is_identifier(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
        && name.chars().all(|each| each.is_ascii_alphanumeric() || each == '_')
}

fn check_field_name(name: &str, format: Format) -> Result<(), String> {
    if is_identifier(name) {
        return Ok(());
    }
    let name: String = name.chars().take(80).collect();
    Err(format!(
        "has the field {name:?}, whose name `{format}` does not allow. Rename it with `replace_field`"
    ))
}

/// The struct's full name, with `_` for each character that a type's name cannot have.
pub(crate) fn struct_name(schema: &Schema) -> String {
    let part = |part: &str| {
        let part = part.replace(|each: char| !each.is_ascii_alphanumeric(), "_");
        if is_identifier(&part) { part } else { format!("_{part}") }
    };
    let name = schema.name().map_or(DEFAULT_NAME, |name| name);
    name.split('.').map(part).collect::<Vec<_>>().join(".")
}

#[cfg(all(test, feature = "avro", feature = "json-schema", feature = "protobuf"))]
mod tests {
    use shardgate_api::schema::TimeUnit::{Micros, Millis};

    use super::*;
    use crate::codec::{CodecOptions, Sources};

    #[test]
    fn a_value_of_every_type_comes_back_from_its_derived_schema() {
        let point = Schema::of_fields([("x", Schema::new(Type::Int16))]).named("geo.Point");
        let kinds = [
            ("total", Type::Decimal { precision: Some(5), scale: Some(2) }),
            ("day", Type::Date),
            ("clock", Type::Time(Millis)),
            ("at", Type::Timestamp(Micros)),
            ("local", Type::LocalTimestamp(Micros)),
            ("token", Type::Bytes),
            ("period", Type::Interval),
            ("sizes", Type::Map(Schema::new(Type::Float64))),
        ];
        let fields = kinds.map(|(name, kind)| (name, Schema::new(kind)));
        let declared =
            Schema::of_fields(fields.into_iter().chain([("from", point.clone()), ("to", point)]));
        let text = r#"{"total":1.50,"day":"2026-01-31","clock":"08:00:00.5","at":"2026-01-31T08:00:00.000001Z","local":"2026-01-31T08:00:00","token":"AP8=","period":"P1M-2D","sizes":{"a":2.5},"from":{"x":1},"to":{"x":2},"huge":123456789012345678901.5,"lines":[{"sku":"a"}]}"#;
        let json = Json::parse(&text.into()).unwrap();
        let schema = declared.fit(&json).unwrap();
        for format in [Format::Avro, Format::Protobuf, Format::JsonSchema] {
            let framing = Framing::Confluent;
            let sources = Sources {
                format,
                text: super::text(&schema, format, framing).unwrap(),
                references: Vec::new(),
            };
            let codec =
                sources.compile(&CodecOptions { framing, ..CodecOptions::default() }).unwrap();
            let mut out = Vec::new();
            codec.encode(&prepare(&json, &schema, format, framing), &mut out).unwrap();
            assert_eq!(codec.decode(&out.into()).unwrap().bytes().unwrap(), text, "{format}");
        }
    }
}
