//! The `insert_field`, `mask_field` and `replace_field` transforms.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::ConfigError;
use shardgate_api::json::{Json, Number, Object, Text};
use shardgate_api::schema::{Schema, TimeKind, Type};
use shardgate_api::{Context, Error, Result, Scope, Transform, TransformConfig, Verdict};

use super::require_items;
use crate::parts::{Part, Record};

/// Adds fields with the record's metadata, or with fixed text.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct InsertField {
    /// The field for the topic.
    topic_field: Option<String>,
    /// The field for the partition, if the record already has one.
    partition_field: Option<String>,
    /// The field for the source's offset: for Kinesis, the sequence number.
    offset_field: Option<String>,
    /// The field for the timestamp, in milliseconds.
    timestamp_field: Option<String>,
    /// The field for `static_value`.
    static_field: Option<String>,
    /// The text to put in `static_field`.
    static_value: Option<String>,
    /// The part of the record to transform. Default: `value`.
    #[serde(default)]
    apply_to: Part,
    /// Accepted for compatibility with Kafka Connect. It has no effect.
    #[serde(rename = "replace_null_with_default")]
    _defaults: Option<bool>,
}

impl InsertField {
    fn names(&self) -> [&Option<String>; 5] {
        [
            &self.topic_field,
            &self.partition_field,
            &self.offset_field,
            &self.timestamp_field,
            &self.static_field,
        ]
    }
}

impl TransformConfig for InsertField {
    const TYPE: &'static str = "insert_field";

    fn build(self, _: &Context) -> Result<impl Transform, ConfigError> {
        if self.static_field.is_some() != self.static_value.is_some() {
            return Err(ConfigError::new(
                "needs both `static_field` and `static_value`, or neither",
            ));
        }
        if self.names().iter().all(|name| name.is_none()) {
            return Err(ConfigError::new("needs a field to insert, such as `timestamp_field`"));
        }
        Ok(self)
    }
}

impl Transform for InsertField {
    fn apply(&self, record: &mut Record, _: &mut dyn Scope) -> Result<Verdict> {
        let Some(mut object) = self.apply_to.object(record)? else { return Ok(Verdict::Keep) };
        let values: [&dyn Fn() -> Option<Json>; 5] = [
            &|| record.topic.as_deref().map(Json::from),
            &|| record.partition.map(|partition| i64::from(partition).into()),
            &|| {
                let offset =
                    str::from_utf8(&record.origin.offset).ok().filter(|text| !text.is_empty())?;
                Some(offset.parse::<i64>().map_or_else(|_| offset.into(), Json::from))
            },
            &|| record.timestamp.map(Json::from),
            &|| self.static_value.as_deref().map(Json::from),
        ];
        let timestamp = TimeKind::Timestamp.into();
        let kinds = [Type::String, Type::Int32, Type::Unknown, timestamp, Type::String];
        let mut schema = self.apply_to.schema(record);
        for ((name, value), kind) in self.names().into_iter().zip(values).zip(kinds) {
            if let Some(name) = name
                && let Some(value) = value()
            {
                // In Connect, these suffixes mark a schema's field as required or optional.
                let (is_required, name) =
                    (name.ends_with('!'), name.strip_suffix(['!', '?']).unwrap_or(name));
                let field = || Schema::new(kind).required(is_required);
                schema = schema.map(|all| all.with_field(name, field()));
                object.insert(name, value);
            }
        }
        self.apply_to.set_typed(record, object.into(), schema);
        Ok(Verdict::Keep)
    }
}

/// Rejects the record if `field` looks like a path into it. In Connect, a dot is part of the name.
/// A user who meant a path would otherwise leak the field that they wanted to hide.
fn refuse_path(object: &Object, field: &str) -> Result<()> {
    match field.split_once('.').and_then(|(outer, _)| object.get(outer)) {
        Some(Json::Object(_) | Json::Array(_)) if object.get(field).is_none() => {
            Err(Error::reject(format!(
                "`{field}` is a name and not a path; use `jq` for nested fields"
            )))
        }
        _ => Ok(()),
    }
}

/// Replaces fields with the empty value of their type.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct MaskField {
    /// The fields to mask.
    fields: Vec<String>,
    /// The value that replaces a string or a number.
    replacement: Option<String>,
    /// The part of the record to transform. Default: `value`.
    #[serde(default)]
    apply_to: Part,
    /// Accepted for compatibility with Kafka Connect. It has no effect.
    #[serde(rename = "replace_null_with_default")]
    _defaults: Option<bool>,
}

impl TransformConfig for MaskField {
    const TYPE: &'static str = "mask_field";

    fn build(self, _: &Context) -> Result<impl Transform, ConfigError> {
        require_items("fields", &self.fields).map(|()| self)
    }
}

/// The mask of a type for which an empty string is not valid.
fn empty_text_of(kind: &Type) -> Option<Json> {
    Some(match kind {
        Type::Float32 | Type::Float64 => 0.0.into(),
        Type::Uuid => "00000000-0000-0000-0000-000000000000".into(),
        Type::Json => "null".into(),
        Type::ZonedTime => "00:00:00Z".into(),
        Type::Interval => "PT0S".into(),
        other => other.time_text(0)?.into(),
    })
}

impl MaskField {
    fn mask(&self, json: &Json, kind: &Type) -> Option<Json> {
        let is_float = |number: &Number| number.to_string().contains(['.', 'e', 'E']);
        Some(match (json, self.replacement.as_deref()) {
            (Json::Null, _) => Json::Null,
            (Json::String(_), None) if let Some(empty) = empty_text_of(kind) => empty,
            (Json::String(_), replacement) => replacement.unwrap_or_default().into(),
            (Json::Number(number), replacement) if is_float(number) => {
                replacement.unwrap_or("0").parse::<f64>().ok()?.into()
            }
            (Json::Number(_), replacement) => {
                replacement.unwrap_or("0").parse::<i64>().ok()?.into()
            }
            (_, Some(_)) => return None,
            (Json::Bool(_), None) => false.into(),
            (Json::Array(_), None) => Vec::new().into(),
            (Json::Object(_), None) => Object::default().into(),
        })
    }
}

impl Transform for MaskField {
    fn redacts(&self) -> bool {
        true
    }

    fn apply(&self, record: &mut Record, _: &mut dyn Scope) -> Result<Verdict> {
        let mut object = self.apply_to.required_object(record)?;
        let mut schema = self.apply_to.schema(record);
        for field in &self.fields {
            let own = Schema::field_or_unknown(schema.as_ref(), field).clone();
            refuse_path(&object, field)?;
            let old = object.get(field).unwrap_or(&Json::Null);
            let masked = self.mask(old, own.kind()).ok_or_else(|| {
                Error::reject(format!(
                    "`{field}` is {}, and `replacement` cannot be converted to that type",
                    old.kind()
                ))
            })?;
            let is_text = self.replacement.is_some() && old.as_str().is_some();
            let kind = if is_text { Type::String } else { own.kind().clone() };
            // The mask is the same for every value, so it also stands for an unchanged one.
            schema = schema.map(|all| match own.kind() {
                Type::Unknown if !own.is_unchanged() => all,
                _ => all.with_field(field, Schema::new(kind).required(own.is_required())),
            });
            object.insert(field.as_str(), masked);
        }
        self.apply_to.set_typed(record, object.into(), schema);
        Ok(Verdict::Keep)
    }
}

/// Keeps, drops and renames fields.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ReplaceFieldConfig {
    /// If set, only these fields are kept.
    #[serde(default)]
    include: Vec<String>,
    /// These fields are dropped, even if they are in `include`.
    #[serde(default)]
    exclude: Vec<String>,
    /// The fields to rename, as items such as `old:new`.
    #[serde(default)]
    renames: Vec<String>,
    /// The part of the record to transform. Default: `value`.
    #[serde(default)]
    apply_to: Part,
    /// Accepted for compatibility with Kafka Connect. It has no effect.
    #[serde(rename = "replace_null_with_default")]
    _defaults: Option<bool>,
}

struct ReplaceField {
    include: BTreeSet<String>,
    exclude: BTreeSet<String>,
    renames: BTreeMap<String, Text>,
    part: Part,
}

impl TransformConfig for ReplaceFieldConfig {
    const TYPE: &'static str = "replace_field";

    fn build(self, _: &Context) -> Result<impl Transform, ConfigError> {
        let rename = |item: &String| match item.split(':').map(str::trim).collect::<Vec<_>>()[..] {
            [old, new] if !new.is_empty() => Ok((old.to_owned(), new.into())),
            _ => Err(ConfigError::new("expected items such as `old:new`").under("renames")),
        };
        Ok(ReplaceField {
            include: self.include.into_iter().collect(),
            exclude: self.exclude.into_iter().collect(),
            renames: self.renames.iter().map(rename).collect::<Result<_, _>>()?,
            part: self.apply_to,
        })
    }
}

impl Transform for ReplaceField {
    fn apply(&self, record: &mut Record, _: &mut dyn Scope) -> Result<Verdict> {
        let is_kept = |name: &str| {
            !self.exclude.contains(name) && (self.include.is_empty() || self.include.contains(name))
        };
        self.part.edit(record, |object, schema| {
            if let Some(all) = schema.as_mut().filter(|all| matches!(all.kind(), Type::Struct(_))) {
                let kept = all.fields().filter(|(name, _)| is_kept(name)).map(|(name, field)| {
                    let new = self.renames.get(&**name).map(|new| Arc::from(&**new));
                    (new.unwrap_or_else(|| Arc::clone(name)), field.clone())
                });
                *all = all.with_kind(Type::Struct(kept.collect()));
            }
            self.exclude.iter().try_for_each(|field| refuse_path(&object, field))?;
            let kept = object.iter().filter(|(name, _)| is_kept(name));
            let renamed = |name: &Text| self.renames.get(&**name).unwrap_or(name).clone();
            Ok(kept.map(|(name, value)| (renamed(name), value.clone())).collect())
        })?;
        Ok(Verdict::Keep)
    }
}
