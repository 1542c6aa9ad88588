//! Turns the text of an Avro schema into a table of types.

use std::collections::HashMap;

use apache_avro::schema::{InnerDecimalSchema, Name, UuidSchema};
use apache_avro::validator::{
    self, EnumSymbolNameValidator, RecordFieldNameValidator, SchemaNameValidator,
    SchemaNamespaceValidator,
};
use apache_avro::{AvroResult, Schema};
use serde_json::{Value, json};
use shardgate_api::json::{Json, Object};

use super::{Field, Id, Labels, Stored, Type, Union, labels};
use crate::codec::Sources;
use crate::codec::scalar::decimal::MAX_DIGITS;
use crate::codec::scalar::time::Unit::{Micros, Millis, Nanos};
use crate::codec::scalar::{Raw, Scalar};

const HIDDEN_DEFAULT: &str = "_shardgate_default";

/// Returns the table of types, the id of the root type, and the labels of the types that have one.
pub(super) fn parse(sources: &Sources) -> Result<(Vec<Type>, Id, Labels), String> {
    // Each validator can be set only once per process, so later calls fail harmlessly.
    let _ = validator::set_schema_name_validator(Box::new(AnyName));
    let _ = validator::set_schema_namespace_validator(Box::new(AnyName));
    let _ = validator::set_record_field_name_validator(Box::new(AnyName));
    let _ = validator::set_enum_symbol_name_validator(Box::new(AnyName));

    // Wrap the schemas as the fields of one record. The parser then reads them in order, and each
    // schema can use the names that earlier ones define.
    let texts = sources.references.iter().map(|(_, text)| text).chain([&sources.text]);
    let fields = texts.enumerate().map(|(index, text)| {
        let mut schema: Value = serde_json::from_str(text)
            .map_err(|error| format!("it is not JSON without comments: {error}"))?;
        simplify(&mut schema);
        Ok(json!({ "name": format!("_{index}"), "type": schema }))
    });
    let fields = fields.collect::<Result<Vec<_>, String>>()?;
    let source = json!({ "type": "record", "name": "_shardgate_all", "fields": fields });
    let all = Schema::parse(source.clone()).map_err(|error| error.to_string())?;

    let mut table = Table::default();
    let all = table.add(&all)?;
    let Table { mut types, defaults, .. } = table;
    for (record, index, value) in defaults {
        let Type::Record(fields) = &types[record] else { continue };
        let default = fields.get(index).and_then(|field| plain(&types, field.id, value));
        if let Type::Record(fields) = &mut types[record]
            && let Some(field) = fields.get_mut(index)
        {
            field.default = default;
        }
    }
    let root = match &types[all] {
        Type::Record(fields) => fields.last().map(|field| field.id),
        _ => None,
    };
    let mut labels = Labels::new();
    labels::collect(&types, all, &source, &mut labels);
    Ok((types, root.ok_or("it defines no type")?, labels))
}

/// Removes everything that does not affect the binary encoding. The parser is stricter than Java's,
/// and registries hold whatever Java accepts, such as defaults of the wrong type.
fn simplify(schema: &mut Value) {
    match schema {
        Value::Object(keys) => {
            let default = keys.shift_remove("default");
            keys.retain(|key, value| {
                !["doc", "aliases", "order"].contains(&&**key) && !value.is_null()
            });
            if keys.contains_key("fields") && keys.get("type").is_some_and(|name| name == "error") {
                keys["type"] = "record".into();
            }
            keys.values_mut().for_each(simplify);
            keys.extend(default.map(|default| (HIDDEN_DEFAULT.into(), default)));
        }
        Value::Array(items) => items.iter_mut().for_each(simplify),
        _ => {}
    }
}

/// Accepts every name, as a registry does. For example, a namespace may be a server's name with
/// hyphens.
struct AnyName;

impl SchemaNameValidator for AnyName {
    fn validate(&self, name: &str) -> AvroResult<usize> {
        Ok(name.rfind('.').map_or(0, |dot| dot + 1))
    }
}

impl SchemaNamespaceValidator for AnyName {
    fn validate(&self, _: &str) -> AvroResult<()> {
        Ok(())
    }
}

impl RecordFieldNameValidator for AnyName {
    fn validate(&self, _: &str) -> AvroResult<()> {
        Ok(())
    }
}

impl EnumSymbolNameValidator for AnyName {
    fn validate(&self, _: &str) -> AvroResult<()> {
        Ok(())
    }
}

#[derive(Default)]
struct Table<'a> {
    types: Vec<Type>,
    named: HashMap<&'a Name, Id>,
    /// Each default value, with the id of its record type and the index of its field.
    defaults: Vec<(Id, usize, &'a Value)>,
}

impl<'a> Table<'a> {
    fn add(&mut self, schema: &'a Schema) -> Result<Id, String> {
        if let Schema::Ref { name } = schema {
            return self
                .named
                .get(name)
                .copied()
                .ok_or_else(|| format!("the type {name} is not defined"));
        }
        let id = self.types.len();
        // Add a placeholder first. A record type can be recursive, and a union inside it must know
        // that the branch is a record.
        self.types.push(Type::Record(Vec::new()));
        self.named.extend(schema.name().map(|name| (name, id)));
        self.types[id] = match schema {
            Schema::Null | Schema::Ref { .. } => Type::Null,
            Schema::Boolean => Type::Scalar(Scalar::Bool, Stored::Bool),
            Schema::Int => Type::Scalar(Scalar::Int32, Stored::Int),
            Schema::Long => Type::Scalar(Scalar::Int64, Stored::Long),
            Schema::Float => Type::Scalar(Scalar::Float, Stored::Float),
            Schema::Double => Type::Scalar(Scalar::Double, Stored::Double),
            Schema::Bytes => Type::Scalar(Scalar::Bytes(None), Stored::Bytes),
            Schema::Fixed(fixed) => {
                Type::Scalar(Scalar::Bytes(Some(fixed.size)), Stored::Fixed(fixed.size))
            }
            Schema::String | Schema::Uuid(UuidSchema::String) => {
                Type::Scalar(Scalar::String, Stored::Bytes)
            }
            Schema::Uuid(UuidSchema::Bytes) => Type::Scalar(Scalar::Uuid, Stored::Bytes),
            Schema::Uuid(UuidSchema::Fixed(_)) => Type::Scalar(Scalar::Uuid, Stored::Fixed(16)),
            Schema::Decimal(decimal) => {
                let (precision, scale) = (decimal.precision.get(), decimal.scale);
                let stored = match &decimal.inner {
                    InnerDecimalSchema::Bytes => Stored::Bytes,
                    InnerDecimalSchema::Fixed(fixed) if fixed.size > MAX_DIGITS => {
                        return Err(format!(
                            "the decimal {} has more than {MAX_DIGITS} bytes",
                            fixed.name
                        ));
                    }
                    InnerDecimalSchema::Fixed(fixed) => Stored::Fixed(fixed.size),
                };
                Type::Scalar(Scalar::Decimal { precision, scale }, stored)
            }
            Schema::BigDecimal => Type::BigDecimal,
            Schema::Date => Type::Scalar(Scalar::Date, Stored::Int),
            Schema::TimeMillis => Type::Scalar(Scalar::Time(Millis), Stored::Int),
            Schema::TimeMicros => Type::Scalar(Scalar::Time(Micros), Stored::Long),
            Schema::TimestampMillis => Type::Scalar(Scalar::Timestamp(Millis), Stored::Long),
            Schema::TimestampMicros => Type::Scalar(Scalar::Timestamp(Micros), Stored::Long),
            Schema::TimestampNanos => Type::Scalar(Scalar::Timestamp(Nanos), Stored::Long),
            Schema::LocalTimestampMillis => {
                Type::Scalar(Scalar::LocalTimestamp(Millis), Stored::Long)
            }
            Schema::LocalTimestampMicros => {
                Type::Scalar(Scalar::LocalTimestamp(Micros), Stored::Long)
            }
            Schema::LocalTimestampNanos => {
                Type::Scalar(Scalar::LocalTimestamp(Nanos), Stored::Long)
            }
            Schema::Duration(_) => Type::Scalar(Scalar::Duration, Stored::Fixed(12)),
            Schema::Enum(symbols) => {
                Type::Enum(symbols.symbols.iter().map(|symbol| symbol.as_str().into()).collect())
            }
            Schema::Array(array) => Type::Array(self.add(&array.items)?),
            Schema::Map(map) => Type::Map(self.add(&map.types)?),
            Schema::Union(union) => {
                let branches = union.variants().iter().map(|branch| self.add(branch));
                let branches = branches.collect::<Result<Vec<_>, _>>()?;
                let mut order: Vec<_> = (0..branches.len()).collect();
                order.sort_by_key(|index| rank(&self.types[branches[*index]]));
                let names = union.variants().iter().zip(&branches);
                let names =
                    names.map(|(schema, id)| branch_name(schema, &self.types[*id])).collect();
                Type::Union(Union { branches, order, names })
            }
            Schema::Record(record) => {
                let mut fields = Vec::new();
                for (index, field) in record.fields.iter().enumerate() {
                    let default = field.custom_attributes.get(HIDDEN_DEFAULT);
                    self.defaults.extend(default.map(|value| (id, index, value)));
                    fields.push(Field {
                        name: field.name.as_str().into(),
                        id: self.add(&field.schema)?,
                        default: None,
                    });
                }
                Type::Record(fields)
            }
        };
        Ok(id)
    }
}

/// The name of a union's branch in Avro's JSON encoding.
fn branch_name(schema: &Schema, branch: &Type) -> String {
    let name = if let Schema::Ref { name } = schema { Some(name) } else { schema.name() };
    let unnamed = match branch {
        Type::Scalar(Scalar::String, _) => "string",
        Type::Scalar(_, Stored::Bool) => "boolean",
        Type::Scalar(_, Stored::Int) => "int",
        Type::Scalar(_, Stored::Long) => "long",
        Type::Scalar(_, Stored::Float) => "float",
        Type::Scalar(_, Stored::Double) => "double",
        Type::Scalar(..) | Type::BigDecimal => "bytes",
        Type::Array(_) => "array",
        Type::Map(_) => "map",
        _ => "null",
    };
    name.map_or(unnamed.into(), ToString::to_string)
}

/// The order in which a union's branches are tried. Branches that preserve a value exactly come
/// first.
fn rank(branch: &Type) -> u8 {
    match branch {
        Type::Null | Type::Enum(_) | Type::Record(_) | Type::Array(_) | Type::Union(_) => 0,
        Type::Scalar(Scalar::Bool | Scalar::Int32 | Scalar::Int64, _) => 0,
        Type::Scalar(Scalar::String, _) | Type::Map(_) => 1,
        Type::Scalar(Scalar::Decimal { .. }, _) | Type::BigDecimal => 2,
        Type::Scalar(Scalar::Double, _) => 3,
        Type::Scalar(Scalar::Float, _) => 4,
        Type::Scalar(Scalar::Bytes(_), _) => 6,
        Type::Scalar(..) => 5,
    }
}

/// Converts a default value to its JSON form. A schema gives defaults in their stored form: bytes
/// as one character each, and a time as a number.
fn plain(types: &[Type], id: Id, value: &Value) -> Option<Json> {
    let fields = |id_of: &dyn Fn(&str) -> Option<Id>| {
        let each = |(name, value): (&String, _)| {
            Some((name.as_str().into(), plain(types, id_of(name)?, value)?))
        };
        value.as_object()?.iter().map(each).collect::<Option<Object>>().map(Json::from)
    };
    match (&types[id], value) {
        (Type::Null, Value::Null) => Some(Json::Null),
        (Type::Union(Union { branches, .. }), _) => {
            branches.iter().find_map(|id| plain(types, *id, value))
        }
        (Type::Enum(_) | Type::Scalar(Scalar::String, _), Value::String(text)) => {
            Some(text.as_str().into())
        }
        (Type::Scalar(scalar, Stored::Bytes | Stored::Fixed(_)), Value::String(text)) => {
            let bytes: Option<Vec<u8>> = text.chars().map(|each| each.try_into().ok()).collect();
            scalar.to_json(Raw::Bytes(bytes?.into())).ok()
        }
        (Type::Scalar(scalar, _), _) => {
            Json::parse(&value.to_string().into()).ok().filter(|json| scalar.to_raw(json).is_ok())
        }
        (Type::Array(id), Value::Array(items)) => items
            .iter()
            .map(|item| plain(types, *id, item))
            .collect::<Option<Vec<_>>>()
            .map(Json::from),
        (Type::Map(id), _) => fields(&|_| Some(*id)),
        (Type::Record(known), _) => {
            fields(&|name| Some(known.iter().find(|field| field.name == name)?.id))
        }
        _ => None,
    }
}
