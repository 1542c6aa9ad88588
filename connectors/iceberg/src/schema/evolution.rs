//! Finds the columns that a table needs for some records. No I/O.
//!
//! Columns are only added, widened or made optional, as Iceberg allows without rewriting a file.

use std::collections::{HashMap, HashSet};

use iceberg::spec::{
    ListType, MapType, NestedField, NestedFieldRef, PrimitiveType as Primitive, StructType, Type,
};
use jiff::fmt::temporal::Pieces;
use shardgate_api::json::Json;
use shardgate_api::schema::{self, Schema};

use super::{MAX_PRECISION, column_type};

/// The limits of what records can add. Nested fields count.
const MAX_FIELDS: usize = 1000;
const MAX_DEPTH: usize = 24;
const MAX_NAME_BYTES: usize = 255;

/// A value, and its declared type.
pub(crate) type Sample<'a> = (&'a Json, &'a Schema);

pub(crate) struct Evolution<'a> {
    last_id: i32,
    field_count: usize,
    /// The columns that identify a row, which must stay required. They are in lower case, with dots.
    key: &'a [String],
    /// The same for the columns that hold a time, although a record may not declare that.
    times: &'a [String],
}

/// The samples of one field of a struct.
struct FieldSamples<'a> {
    name: &'a str,
    samples: Vec<Sample<'a>>,
}

impl<'a> Evolution<'a> {
    /// `last_id` is the highest id that the table has ever used. It now has `field_count` fields.
    pub(crate) fn new(
        last_id: i32,
        field_count: usize,
        key: &'a [String],
        times: &'a [String],
    ) -> Self {
        Self { last_id, field_count, key, times }
    }

    /// `fields`, changed to hold the objects in `samples`. The error is the reason to reject those.
    pub(crate) fn columns(
        mut self,
        fields: &[NestedFieldRef],
        samples: &[Sample<'_>],
    ) -> Result<Vec<NestedFieldRef>, String> {
        self.fields(fields, samples, &[])
    }

    fn fields(
        &mut self,
        old: &[NestedFieldRef],
        samples: &[Sample<'_>],
        path: &[&str],
    ) -> Result<Vec<NestedFieldRef>, String> {
        let (mut found, order) = by_field(samples);
        let mut fields = Vec::new();
        for field in old {
            let own = found
                .remove(&field.name.to_lowercase())
                .map(|found| found.samples)
                .unwrap_or_default();
            let path = [path, &[&field.name]].concat();
            let mut field = self.widened(field, &own, &path)?;
            // Only a record that declares its types shows that a missing value is no mistake.
            let lacks_value = |(json, schema): &Sample<'_>| {
                let Json::Object(object) = json else { return false };
                let mut own =
                    object.iter().filter(|(name, _)| name.eq_ignore_ascii_case(&field.name));
                schema.is_complete() && own.all(|(_, value)| *value == Json::Null)
            };
            field.required =
                field.required && (self.holds_key(&path) || !samples.iter().any(lacks_value));
            fields.push(field.into());
        }
        for FieldSamples { name, samples } in order.iter().filter_map(|name| found.remove(name)) {
            let path = [path, &[name]].concat();
            let Some(field_type) = self.new_type(&samples, &path)? else { continue };
            if !(1..=MAX_NAME_BYTES).contains(&name.len()) || name.contains(char::is_control) {
                return Err(refusal(&path, "has a name that no column can have"));
            }
            fields.push(
                NestedField::new(self.next_id(&path)?, name, field_type, self.holds_key(&path))
                    .into(),
            );
        }
        Ok(fields)
    }

    fn holds_key(&self, path: &[&str]) -> bool {
        let own = path.join(".").to_lowercase();
        self.key.iter().any(|key| {
            key.strip_prefix(&own).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        })
    }

    fn widened(
        &mut self,
        field: &NestedField,
        samples: &[Sample<'_>],
        path: &[&str],
    ) -> Result<NestedField, String> {
        let mut item = |item: &NestedField| {
            let (items, path) = (items(samples), [path, &[&item.name]].concat());
            let required = item.required
                && items.iter().all(|(_, schema)| schema.is_required() || !schema.is_complete());
            Ok::<NestedFieldRef, String>(
                NestedField { required, ..self.widened(item, &items, &path)? }.into(),
            )
        };
        let field_type = match &*field.field_type {
            Type::List(list) => Type::List(ListType::new(item(&list.element_field)?)),
            Type::Map(map) => {
                Type::Map(MapType::new(map.key_field.clone(), item(&map.value_field)?))
            }
            Type::Struct(inner) => {
                Type::Struct(StructType::new(self.fields(inner.fields(), samples, path)?))
            }
            Type::Primitive(primitive) => samples.iter().fold(primitive.clone(), wider).into(),
            other => other.clone(),
        };
        Ok(NestedField { field_type: field_type.into(), ..field.clone() })
    }

    /// Returns `None` if no sample shows the type yet.
    fn new_type(&mut self, samples: &[Sample<'_>], path: &[&str]) -> Result<Option<Type>, String> {
        let declared = samples
            .iter()
            .map(|(_, schema)| schema.kind())
            .find(|kind| **kind != schema::Type::Unknown);
        let first = samples.iter().map(|(json, _)| *json).find(|json| **json != Json::Null);
        if self.times.contains(&path.join(".").to_lowercase())
            && matches!(declared, None | Some(schema::Type::String | schema::Type::Int64))
        {
            return Ok(first.map(|json| time_type(json).into()));
        }
        if let Some(primitive) = declared.and_then(column_type) {
            return Ok(Some(samples.iter().fold(primitive, wider).into()));
        }
        if path.len() > MAX_DEPTH {
            return Err(refusal(path, &format!("is nested more than {MAX_DEPTH} levels deep")));
        }
        Ok(match (declared, first) {
            (Some(schema::Type::Array(_)), _) | (None, Some(Json::Array(_))) => {
                let Some(item) = self.new_type(&items(samples), &[path, &["element"]].concat())?
                else {
                    return Ok(None);
                };
                Some(Type::List(ListType::new(
                    NestedField::list_element(self.next_id(path)?, item, false).into(),
                )))
            }
            (Some(schema::Type::Map(_)), _) => {
                let Some(value) = self.new_type(&items(samples), &[path, &["value"]].concat())?
                else {
                    return Ok(None);
                };
                let (key_id, value_id) = (self.next_id(path)?, self.next_id(path)?);
                Some(Type::Map(MapType::optional(
                    key_id,
                    Primitive::String.into(),
                    value_id,
                    value,
                )))
            }
            (Some(_), _) | (None, Some(Json::Object(_))) => {
                let fields = self.fields(&[], samples, path)?;
                (!fields.is_empty()).then(|| Type::Struct(StructType::new(fields)))
            }
            (None, Some(_)) => inferred(samples).map(Into::into),
            (None, None) => None,
        })
    }

    fn next_id(&mut self, path: &[&str]) -> Result<i32, String> {
        if self.field_count >= MAX_FIELDS {
            let reason = format!(
                "gets no column, because the table would have more than {MAX_FIELDS} fields, counting nested ones"
            );
            return Err(refusal(path, &reason));
        }
        (self.last_id, self.field_count) = (self.last_id + 1, self.field_count + 1);
        Ok(self.last_id)
    }
}

/// Stands for the value of a field or an item that is only declared.
static NO_VALUE: Json = Json::Null;

fn refusal(path: &[&str], reason: &str) -> String {
    let shown: String = path.join(".").chars().take(200).collect();
    format!("the field `{}` {reason}", shown.escape_debug())
}

/// Groups the fields of objects by their lower-case names. Also returns those names in order.
fn by_field<'a>(samples: &[Sample<'a>]) -> (HashMap<String, FieldSamples<'a>>, Vec<String>) {
    let (mut found, mut order, mut schemas) = (HashMap::new(), Vec::new(), HashSet::new());
    let mut add = |name: &'a str, sample| {
        let field = found.entry(name.to_lowercase()).or_insert_with_key(|lower| {
            order.push(lower.clone());
            FieldSamples { name, samples: Vec::new() }
        });
        field.samples.push(sample);
    };
    for &(json, schema) in samples {
        if schemas.insert(schema) {
            schema.fields().for_each(|(name, field)| add(name, (&NO_VALUE, field)));
        }
        if let Json::Object(object) = json {
            for (name, value) in object.iter() {
                let field = Schema::field_or_unknown(Some(schema), name);
                add(name, (if field.is_unchanged() { &NO_VALUE } else { value }, field));
            }
        }
    }
    (found, order)
}

/// The items of arrays, and the values of maps.
fn items<'a>(samples: &[Sample<'a>]) -> Vec<Sample<'a>> {
    let mut items = Vec::new();
    for &(json, schema) in samples {
        let item = match schema.kind() {
            schema::Type::Array(item) | schema::Type::Map(item) => item,
            _ => Schema::unknown(),
        };
        items.push((&NO_VALUE, item));
        match json {
            Json::Array(array) => items.extend(array.iter().map(|json| (json, item))),
            Json::Object(object) => items.extend(object.iter().map(|(_, json)| (json, item))),
            _ => {}
        }
    }
    items
}

/// The type for primitive values without a declared type. The first value decides their kind.
fn inferred(samples: &[Sample<'_>]) -> Option<Primitive> {
    let primitives =
        samples.iter().filter(|(json, _)| !matches!(json, Json::Array(_) | Json::Object(_)));
    let covering = primitives
        .fold(Schema::unknown().clone(), |schema, (json, _)| schema.fit(json).unwrap_or(schema));
    column_type(covering.kind())
}

fn time_type(json: &Json) -> Primitive {
    match json.as_str().and_then(|text| Pieces::parse(text).ok()) {
        Some(pieces) if pieces.time().is_none() => Primitive::Date,
        Some(pieces) if pieces.offset().is_none() => Primitive::Timestamp,
        _ => Primitive::Timestamptz,
    }
}

/// `current`, or the type that Iceberg can promote it to if `sample` needs that.
fn wider(current: Primitive, &(json, schema): &Sample<'_>) -> Primitive {
    let is_long = matches!(json, Json::Number(number) if number.as_i64().is_some_and(|whole| i32::try_from(whole).is_err()));
    match (current, column_type(schema.kind())) {
        (Primitive::Int, declared) if is_long || declared == Some(Primitive::Long) => {
            Primitive::Long
        }
        (Primitive::Float, Some(Primitive::Double)) => Primitive::Double,
        (Primitive::Decimal { precision, scale }, declared) => {
            let whole_digits = match (declared, json) {
                (Some(Primitive::Decimal { precision, scale }), _) => precision - scale,
                (_, Json::Number(number)) => number
                    .to_string()
                    .trim_start_matches(['-', '0'])
                    .bytes()
                    .take_while(u8::is_ascii_digit)
                    .count() as u32,
                _ => 0,
            };
            Primitive::Decimal {
                precision: precision.max(whole_digits + scale).min(MAX_PRECISION),
                scale,
            }
        }
        (current, _) => current,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn evolve(old: &[NestedFieldRef], texts: &[&str]) -> Result<Vec<NestedFieldRef>, String> {
        let values: Vec<_> =
            texts.iter().map(|text| Json::parse(&text.to_string().into()).unwrap()).collect();
        let samples: Vec<_> = values.iter().map(|json| (json, Schema::unknown())).collect();
        Evolution::new(100, 0, &["id".into()], &["at".into()]).columns(old, &samples)
    }

    fn described(fields: &[NestedFieldRef]) -> Vec<String> {
        let schema = iceberg::spec::Schema::builder().with_fields(fields.to_vec()).build().unwrap();
        let leaves =
            schema.field_id_to_fields().values().filter(|field| field.field_type.is_primitive());
        let describe = |field: &NestedFieldRef| {
            let mark = if field.required { "!" } else { "" };
            format!("{} {}{mark}", schema.name_by_field_id(field.id).unwrap(), field.field_type)
        };
        let mut all: Vec<_> = leaves.map(describe).collect();
        all.sort();
        all
    }

    #[test]
    fn all_samples_decide_a_new_column_and_one_without_a_value_waits() {
        let samples = [
            r#"{"id":1,"at":"2026-01-31T08:00:00Z","price":10,"none":null,"empty":[],"exact":0.1234567890123456789}"#,
            r#"{"ID":2,"price":10.5,"items":[{},{"sku":"a"}]}"#,
        ];
        assert_eq!(
            described(&evolve(&[], &samples).unwrap()),
            [
                "at timestamptz",
                "exact string",
                "id long!",
                "items.element.sku string",
                "price double"
            ]
        );
    }

    #[test]
    fn columns_are_widened_and_never_narrowed() {
        let old = [
            NestedField::required(1, "id", Primitive::Int.into()).into(),
            NestedField::required(2, "total", Type::decimal(4, 2).unwrap()).into(),
            NestedField::required(3, "note", Primitive::String.into()).into(),
        ];
        assert_eq!(evolve(&old, &[r#"{"id":1,"total":1.5,"note":7}"#]).unwrap(), old);
        let new = evolve(&old, &[r#"{"id":5000000000,"total":12345.5}"#]).unwrap();
        assert_eq!(described(&new), ["id long!", "note string!", "total decimal(7, 2)!"]);
    }

    #[test]
    fn a_flood_of_fields_meets_the_limit() {
        let fields: Vec<_> = (0..1001).map(|index| format!(r#""f{index}":1"#)).collect();
        let reason = evolve(&[], &[&format!("{{{}}}", fields.join(","))]).unwrap_err();
        assert!(reason.contains("`f1000` gets no column"), "{reason}");
    }
}
