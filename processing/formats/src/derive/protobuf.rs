//! Derives a Protobuf schema. Fields are numbered in their order.

use std::collections::BTreeSet;

use shardgate_api::schema::{Schema, Type};

use super::{check_field_name, struct_name};
use crate::codec::Format;
use crate::codec::frame::Framing;

/// Protobuf cannot nest such a type directly in a list or a map, so there it becomes JSON text.
pub(super) fn is_repeated(schema: &Schema) -> bool {
    matches!(schema.kind(), Type::Array(_) | Type::Map(_))
}

/// A field that has only been null or empty has no type yet. Protobuf would not store it anyway.
pub(super) fn is_omitted(field: &Schema) -> bool {
    match field.kind() {
        Type::Array(item) | Type::Map(item) => *item.kind() == Type::Unknown,
        kind => *kind == Type::Unknown,
    }
}

pub(super) fn text(schema: &Schema, framing: Framing) -> Result<String, String> {
    if !matches!(schema.kind(), Type::Struct(_)) {
        return Err("is no object, which Protobuf needs".into());
    }
    let (full_name, mut writer) =
        (struct_name(schema), Writer { framing, imports: BTreeSet::new() });
    let (package, name) = match full_name.rsplit_once('.') {
        Some((package, name)) => (format!("package {package};\n"), name),
        None => (String::new(), &*full_name),
    };
    let message = writer.message(name, schema)?;
    let imports: String =
        writer.imports.iter().map(|file| format!("import \"{file}.proto\";\n")).collect();
    Ok(format!("syntax = \"proto3\";\n{package}{imports}{message}"))
}

struct Writer {
    framing: Framing,
    imports: BTreeSet<&'static str>,
}

impl Writer {
    fn message(&mut self, name: &str, schema: &Schema) -> Result<String, String> {
        let (mut fields, mut nested) = (String::new(), String::new());
        for (number, (name, field)) in
            (1..).zip(schema.fields().filter(|(_, field)| !is_omitted(field)))
        {
            check_field_name(name, Format::Protobuf)?;
            let mut type_of = |schema| self.type_name(schema, name, &mut nested);
            let declared = match field.kind() {
                Type::Array(item) => format!("repeated {}", type_of(item)?),
                Type::Map(item) => format!("map<string, {}>", type_of(item)?),
                _ if field.is_required() => type_of(field)?,
                _ => format!("optional {}", type_of(field)?),
            };
            fields += &format!("  {declared} {name} = {number};\n");
        }
        Ok(format!("message {name} {{\n{fields}{nested}}}\n"))
    }

    /// Appends the definition of a struct to `nested`.
    fn type_name(
        &mut self,
        schema: &Schema,
        field: &str,
        nested: &mut String,
    ) -> Result<String, String> {
        let mut imported = |file, name| {
            self.imports.insert(file);
            name
        };
        let name = match schema.kind() {
            Type::Boolean => "bool",
            Type::Int16 | Type::Int32 => "int32",
            Type::Int64 => "int64",
            Type::Float32 => "float",
            Type::Float64 => "double",
            Type::Bytes => "bytes",
            Type::Decimal { .. } if self.framing == Framing::Confluent => {
                imported("confluent/type/decimal", ".confluent.type.Decimal")
            }
            Type::Date => imported("google/type/date", ".google.type.Date"),
            Type::Time(_) => imported("google/type/timeofday", ".google.type.TimeOfDay"),
            Type::Timestamp(_) => {
                imported("google/protobuf/timestamp", ".google.protobuf.Timestamp")
            }
            Type::Struct(_) => {
                let name = format!("{field}_Message");
                *nested += &self.message(&name, schema)?;
                return Ok(name);
            }
            _ => "string",
        };
        Ok(name.into())
    }
}
