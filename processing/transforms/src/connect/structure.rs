//! The `extract_field`, `hoist_field`, `flatten` and `value_to_key` transforms.

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::ConfigError;
use shardgate_api::json::{Json, Object};
use shardgate_api::schema::{Schema, Type};
use shardgate_api::{
    Context, Error, Payload, Result, Scope, Transform, TransformConfig, Verdict, work,
};

use super::require_items;
use crate::parts::{Part, Record};

/// Limits the total size of flattened names. Each repeats the names of its parents, so together
/// they can be far larger than the record.
const MAX_NAME_BYTES: usize = 16 << 20;

/// Replaces the value with one of its fields.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ExtractFieldConfig {
    /// The field to extract.
    field: String,
    /// With `v2`, `field` is a path with dots, and backticks quote a name that contains a dot. Default: `v1`.
    #[serde(default)]
    field_syntax_version: Syntax,
    /// The part of the record to transform. Default: `value`.
    #[serde(default)]
    apply_to: Part,
    /// Accepted for compatibility with Kafka Connect. It has no effect.
    #[serde(rename = "replace_null_with_default")]
    _defaults: Option<bool>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Syntax {
    #[default]
    V1,
    V2,
}

struct ExtractField {
    path: Vec<String>,
    part: Part,
}

impl TransformConfig for ExtractFieldConfig {
    const TYPE: &'static str = "extract_field";

    fn build(self, _: &Context) -> Result<impl Transform, ConfigError> {
        let path = match self.field_syntax_version {
            Syntax::V1 => vec![self.field],
            Syntax::V2 => dotted(&self.field)
                .ok_or_else(|| ConfigError::new("a backtick is never closed").under("field"))?,
        };
        Ok(ExtractField { path, part: self.apply_to })
    }
}

/// Splits a `v2` path. A backtick closes a name only before a dot or at the end, and never after a
/// backslash.
fn dotted(mut path: &str) -> Option<Vec<String>> {
    let mut names = Vec::new();
    loop {
        let rest = if let Some(quoted) = path.strip_prefix('`') {
            let (end, _) = quoted.match_indices('`').find(|(at, _)| {
                !quoted[..*at].ends_with('\\')
                    && quoted[at + 1..].chars().next().is_none_or(|c| c == '.')
            })?;
            names.push(quoted[..end].replace("\\`.", "`."));
            &quoted[end + 1..]
        } else {
            let end = path.find('.').unwrap_or(path.len());
            names.push(path[..end].to_owned());
            &path[end..]
        };
        match rest.strip_prefix('.') {
            Some(rest) => path = rest,
            None => return Some(names),
        }
    }
}

impl Transform for ExtractField {
    fn apply(&self, record: &mut Record, _: &mut dyn Scope) -> Result<Verdict> {
        let Some(object) = self.part.object(record)? else { return Ok(Verdict::Keep) };
        let field = self.path.iter().try_fold(Json::from(object), |json, name| match json {
            Json::Null => Ok(Json::Null),
            // Connect returns null here, so a misspelled field would turn every record into a
            // tombstone.
            Json::Object(fields) => fields
                .get(name)
                .cloned()
                .ok_or_else(|| Error::reject(format!("it has no field `{name}`"))),
            _ => Err(Error::reject(format!("{} has no field `{name}`", json.kind()))),
        })?;
        let inner = |schema: Schema, name: &String| schema.field(name).cloned();
        let schema = self.part.schema(record).and_then(|all| self.path.iter().try_fold(all, inner));
        self.part.set_typed(record, field, schema);
        Ok(Verdict::Keep)
    }
}

/// Wraps the value in an object.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct HoistField {
    /// The name of the new object's only field.
    field: String,
    /// The part of the record to transform. Default: `value`.
    #[serde(default)]
    apply_to: Part,
}

impl TransformConfig for HoistField {
    const TYPE: &'static str = "hoist_field";

    fn build(self, _: &Context) -> Result<impl Transform, ConfigError> {
        Ok(self)
    }
}

impl Transform for HoistField {
    fn apply(&self, record: &mut Record, _: &mut dyn Scope) -> Result<Verdict> {
        let mut object = Object::default();
        let schema = self.apply_to.schema(record);
        object.insert(self.field.as_str(), self.apply_to.get(record)?);
        let schema = schema.map(|inner| Schema::of_fields([(self.field.as_str(), inner)]));
        self.apply_to.set_typed(record, object.into(), schema);
        Ok(Verdict::Keep)
    }
}

/// Moves the fields of nested objects to the top level.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Flatten {
    /// The separator between the parts of a flattened name. Default: a dot.
    delimiter: Option<String>,
    /// The part of the record to transform. Default: `value`.
    #[serde(default)]
    apply_to: Part,
}

impl TransformConfig for Flatten {
    const TYPE: &'static str = "flatten";

    fn build(self, _: &Context) -> Result<impl Transform, ConfigError> {
        Ok(self)
    }
}

/// The fields that have been flattened so far.
#[derive(Default)]
struct Flattened {
    values: Object,
    /// Empty if the record has no schema.
    schemas: Vec<(String, Schema)>,
    name_bytes: usize,
}

impl Flatten {
    fn add(
        &self,
        object: &Object,
        schema: Option<&Schema>,
        prefix: &str,
        flat: &mut Flattened,
    ) -> Result<()> {
        let delimiter =
            if prefix.is_empty() { "" } else { self.delimiter.as_deref().unwrap_or(".") };
        for (name, value) in object.iter() {
            let field = schema.map(|all| {
                let field = Schema::field_or_unknown(Some(all), name);
                field.required(field.is_required() && (prefix.is_empty() || all.is_required()))
            });
            let name = [prefix, delimiter, name].concat();
            flat.name_bytes += name.len();
            work::spend_on_bytes(name.len());
            if flat.name_bytes > MAX_NAME_BYTES {
                return Err(Error::reject("the flattened names take more than 16MiB"));
            }
            match (value, &field) {
                (Json::Object(inner), _) if !field.as_ref().is_some_and(Schema::is_unchanged) => {
                    self.add(inner, field.as_ref(), &name, flat)?;
                }
                // A null struct gives the same fields as any other.
                (Json::Null, Some(field)) if matches!(field.kind(), Type::Struct(_)) => {
                    let nulls = field.fields().map(|(name, _)| ((&**name).into(), Json::Null));
                    self.add(&nulls.collect(), Some(field), &name, flat)?;
                }
                _ => {
                    flat.schemas.extend(field.map(|field| (name.clone(), field)));
                    flat.values.insert(name, value.clone());
                }
            }
        }
        Ok(())
    }
}

impl Transform for Flatten {
    fn apply(&self, record: &mut Record, _: &mut dyn Scope) -> Result<Verdict> {
        self.apply_to.edit(record, |object, schema| {
            let mut flat = Flattened::default();
            self.add(&object, schema.as_ref(), "", &mut flat)?;
            let fields = flat.schemas.into_iter().collect();
            *schema = schema.take().map(|all| all.with_kind(Type::Struct(fields)));
            Ok(flat.values)
        })?;
        Ok(Verdict::Keep)
    }
}

/// Sets the key to an object with some of the value's fields.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ValueToKey {
    /// The fields to copy into the key.
    fields: Vec<String>,
    /// Accepted for compatibility with Kafka Connect. It has no effect.
    #[serde(rename = "replace_null_with_default")]
    _defaults: Option<bool>,
}

impl TransformConfig for ValueToKey {
    const TYPE: &'static str = "value_to_key";

    fn build(self, _: &Context) -> Result<impl Transform, ConfigError> {
        require_items("fields", &self.fields).map(|()| self)
    }
}

impl Transform for ValueToKey {
    fn apply(&self, record: &mut Record, _: &mut dyn Scope) -> Result<Verdict> {
        let value = Part::Value.required_object(record)?;
        let field =
            |name: &String| (name.as_str().into(), value.get(name).cloned().unwrap_or_default());
        let schema = Part::Value.schema(record).map(|all| {
            let fields = self.fields.iter();
            Schema::of_fields(
                fields.map(|name| (&**name, Schema::field_or_unknown(Some(&all), name).clone())),
            )
        });
        let key = Json::Object(self.fields.iter().map(field).collect());
        record.key = Some(Payload::from(key).with_schema(schema));
        Ok(Verdict::Keep)
    }
}
