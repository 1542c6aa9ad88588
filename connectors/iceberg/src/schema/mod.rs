//! Converts between Iceberg's types and the types of records. No I/O.

pub(crate) mod evolution;

use iceberg::spec::{self, NestedField, NestedFieldRef, PrimitiveType as Primitive};
use shardgate_api::schema::TimeUnit::Micros;
use shardgate_api::schema::{Schema, Type};
use shardgate_formats::parquet::{FIELD_ID, FIXED_LENGTH, KEY_ID};

const MAX_PRECISION: u32 = 38;

/// The schema of a file with these fields. It leaves out the fields that no JSON value can fill.
pub(crate) fn file_schema(fields: &[NestedFieldRef]) -> Schema {
    Schema::of_fields(fields.iter().filter_map(|field| Some((&*field.name, column(field)?))))
        .required(true)
}

fn column(field: &NestedField) -> Option<Schema> {
    let schema = match &*field.field_type {
        spec::Type::Primitive(Primitive::Fixed(length)) => {
            Schema::new(Type::Bytes).with_parameter(FIXED_LENGTH, &length.to_string())
        }
        spec::Type::Primitive(primitive) => Schema::new(record_type(primitive)?),
        spec::Type::Struct(inner) => {
            Some(file_schema(inner.fields())).filter(|inner| inner.fields().next().is_some())?
        }
        spec::Type::List(list) => Schema::new(Type::Array(column(&list.element_field)?)),
        spec::Type::Map(map) if *map.key_field.field_type == Primitive::String.into() => {
            Schema::new(Type::Map(column(&map.value_field)?))
                .with_parameter(KEY_ID, &map.key_field.id.to_string())
        }
        _ => return None,
    };
    Some(schema.required(field.required).with_parameter(FIELD_ID, &field.id.to_string()))
}

fn record_type(primitive: &Primitive) -> Option<Type> {
    Some(match primitive {
        Primitive::Boolean => Type::Boolean,
        Primitive::Int => Type::Int32,
        Primitive::Long => Type::Int64,
        Primitive::Float => Type::Float32,
        Primitive::Double => Type::Float64,
        Primitive::Decimal { precision, scale } => {
            Type::Decimal { precision: Some(*precision), scale: Some(*scale) }
        }
        Primitive::Date => Type::Date,
        Primitive::Time => Type::Time(Micros),
        Primitive::Timestamp => Type::LocalTimestamp(Micros),
        Primitive::Timestamptz => Type::Timestamp(Micros),
        Primitive::String => Type::String,
        Primitive::Uuid => Type::Uuid,
        Primitive::Binary | Primitive::Fixed(_) => Type::Bytes,
        Primitive::TimestampNs | Primitive::TimestamptzNs => return None,
    })
}

/// The type of a new column for `kind`. `None` if that is unknown or a container.
fn column_type(kind: &Type) -> Option<Primitive> {
    Some(match kind {
        Type::Unknown | Type::Array(_) | Type::Map(_) | Type::Struct(_) => return None,
        Type::Boolean => Primitive::Boolean,
        Type::Int16 | Type::Int32 => Primitive::Int,
        Type::Int64 => Primitive::Long,
        Type::Float32 => Primitive::Float,
        Type::Float64 => Primitive::Double,
        Type::Decimal { precision, scale: Some(scale) } => {
            match precision.unwrap_or(MAX_PRECISION).max(*scale).max(1) {
                precision @ ..=MAX_PRECISION => Primitive::Decimal { precision, scale: *scale },
                _ => Primitive::String,
            }
        }
        Type::Bytes => Primitive::Binary,
        Type::Uuid => Primitive::Uuid,
        Type::Date => Primitive::Date,
        Type::Time(_) => Primitive::Time,
        Type::Timestamp(_) => Primitive::Timestamptz,
        Type::LocalTimestamp(_) => Primitive::Timestamp,
        _ => Primitive::String,
    })
}

/// The index of a field in each struct that leads to the field `id`, within a [`file_schema`].
pub(crate) fn path_to(schema: &Schema, id: i32) -> Option<Vec<usize>> {
    schema.fields().enumerate().find_map(|(index, (_, field))| {
        let is_it = field.parameter(FIELD_ID) == Some(&id.to_string());
        let rest = if is_it { Vec::new() } else { path_to(field, id)? };
        Some([vec![index], rest].concat())
    })
}

/// The name of a required field that [`file_schema`] leaves out.
pub(crate) fn unsupported_required_field(fields: &[NestedFieldRef]) -> Option<&str> {
    fields.iter().find_map(|field| match &*field.field_type {
        spec::Type::Struct(inner) if column(field).is_some() => {
            unsupported_required_field(inner.fields())
        }
        _ => (field.required && column(field).is_none()).then_some(&*field.name),
    })
}
