//! Writes an envelope from a value and its types.

use shardgate_api::json::{Json, Object};
use shardgate_api::schema::{Schema, Type};

use super::{LOGICAL_PREFIX, PRECISION};
use crate::codec::error::{CodecError, CodecResult};
use crate::codec::scalar::decimal::{Digits, MAX_DIGITS};
use crate::codec::scalar::time::Unit;
use crate::codec::scalar::{Raw, Scalar};

/// The types that `declared` lacks are inferred from `json`.
pub(crate) fn envelope(json: &Json, declared: &Schema) -> CodecResult<Vec<u8>> {
    // Serialize first, because this rejects JSON that is nested too deeply to traverse.
    json.to_bytes()?;
    let (described, mut values) =
        convert(&declared.fit(json).map_err(CodecError::sentence)?, &[json])?;
    let parts = [("schema", described.into()), ("payload", values.pop().unwrap_or_default())];
    let envelope: Object = parts.into_iter().map(|(name, part)| (name.into(), part)).collect();
    Ok(Json::from(envelope).to_bytes()?.into())
}

/// Returns Connect's schema, and Connect's form of all `values` that have this schema.
fn convert(schema: &Schema, values: &[&Json]) -> CodecResult<(Object, Vec<Json>)> {
    let mut described = Object::default();
    let each = |change: &dyn Fn(&Json) -> CodecResult<Json>| {
        let change =
            |value: &&Json| if **value == Json::Null { Ok(Json::Null) } else { change(value) };
        values.iter().map(change).collect::<CodecResult<Vec<_>>>()
    };
    let stored = |scalar: Scalar| {
        each(&|value| match scalar.to_raw(value)? {
            Raw::Int(count) => Ok(count.into()),
            raw => Scalar::Bytes(None).to_json(raw),
        })
    };
    let (name, logical, converted) = match schema.kind() {
        Type::Date => ("int32", Some("Date"), stored(Scalar::Date)?),
        Type::Time(Unit::Millis) => ("int32", Some("Time"), stored(Scalar::Time(Unit::Millis))?),
        Type::Timestamp(Unit::Millis) => {
            ("int64", Some("Timestamp"), stored(Scalar::Timestamp(Unit::Millis))?)
        }
        Type::Decimal { precision, scale } => {
            let scales = values.iter().filter_map(|value| Some(Digits::of(value).ok()?.scale));
            let scale = scale.map_or_else(|| scales.fold(0, i64::max), i64::from);
            let mut parameters = Object::default();
            parameters.insert("scale", scale.to_string());
            precision.inspect(|precision| parameters.insert(PRECISION, precision.to_string()));
            described.insert("parameters", parameters);
            let scalar = Scalar::Decimal { precision: MAX_DIGITS, scale: scale as usize };
            ("bytes", Some("Decimal"), stored(scalar)?)
        }
        Type::Variant => ("string", None, each(&|value| Ok(value.to_string().into()))?),
        Type::Array(item) => ("array", None, convert_items(item, values, &mut described)?),
        Type::Map(item) => ("map", None, convert_entries(item, values, &mut described)?),
        Type::Struct(_) => ("struct", None, convert_fields(schema, values, &mut described)?),
        kind => {
            let name = match kind {
                Type::Boolean => "boolean",
                Type::Int16 => "int16",
                Type::Int32 => "int32",
                Type::Int64 => "int64",
                Type::Float32 => "float",
                Type::Float64 => "double",
                Type::Bytes => "bytes",
                _ => "string",
            };
            (name, None, each(&|value| Ok(crate::derive::time_as_text(kind, value)))?)
        }
    };
    let mut whole = Object::default();
    whole.insert("type", name);
    described.iter().for_each(|(key, part)| whole.insert(key.clone(), part.clone()));
    whole.insert("optional", !schema.is_required());
    if let Some(logical) = logical {
        whole.insert("name", format!("{LOGICAL_PREFIX}{logical}"));
        whole.insert("version", 1);
    } else if let Some(name) = crate::derive::connect_name(schema) {
        whole.insert("name", name);
    }
    Ok((whole, converted))
}

fn convert_items(
    item: &Schema,
    arrays: &[&Json],
    described: &mut Object,
) -> CodecResult<Vec<Json>> {
    let items = arrays
        .iter()
        .flat_map(|array| if let Json::Array(items) = array { &items[..] } else { &[] });
    let (item, converted) = convert(item, &items.collect::<Vec<_>>())?;
    described.insert("items", item);
    let mut converted = converted.into_iter();
    let rebuild = |array: &&Json| match array {
        Json::Array(items) => converted.by_ref().take(items.len()).collect::<Vec<_>>().into(),
        _ => Json::Null,
    };
    Ok(arrays.iter().map(rebuild).collect())
}

fn convert_entries(
    item: &Schema,
    maps: &[&Json],
    described: &mut Object,
) -> CodecResult<Vec<Json>> {
    let objects =
        maps.iter().filter_map(|map| if let Json::Object(map) = map { Some(map) } else { None });
    let values: Vec<_> = objects.flat_map(|map| map.iter().map(|(_, value)| value)).collect();
    let (item, converted) = convert(item, &values)?;
    described.insert("keys", convert(&Schema::new(Type::String).required(true), &[])?.0);
    described.insert("values", item);
    let mut converted = converted.into_iter();
    let rebuild = |map: &&Json| match map {
        Json::Object(map) => {
            Json::Object(map.iter().map(|(key, _)| key.clone()).zip(converted.by_ref()).collect())
        }
        _ => Json::Null,
    };
    Ok(maps.iter().map(rebuild).collect())
}

fn convert_fields(
    schema: &Schema,
    structs: &[&Json],
    described: &mut Object,
) -> CodecResult<Vec<Json>> {
    let (mut fields, mut converted) =
        (Vec::new(), structs.iter().copied().cloned().collect::<Vec<_>>());
    let mut objects: Vec<_> = converted
        .iter_mut()
        .filter_map(|each| if let Json::Object(object) = each { Some(object) } else { None })
        .collect();
    for (name, field) in schema.fields() {
        shardgate_api::work::spend(objects.len());
        let values: Vec<_> = objects.iter().filter_map(|object| object.get(name)).collect();
        let (mut field, values) =
            convert(field, &values).map_err(|error: CodecError| error.in_field(name))?;
        field.insert("field", &**name);
        fields.push(field.into());
        let slots = objects.iter_mut().filter_map(|object| object.get_mut(name));
        slots.zip(values).for_each(|(slot, value)| *slot = value);
    }
    described.insert("fields", fields);
    Ok(converted)
}
