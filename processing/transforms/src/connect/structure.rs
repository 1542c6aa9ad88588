//! The `extract_field`, `hoist_field`, `flatten` and `value_to_key` transforms.

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::ConfigError;
use shardgate_api::json::{Json, Object};
use shardgate_api::{Context, Error, Result, Scope, Transform, TransformConfig, Verdict, work};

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
        self.part.set(record, field);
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
        object.insert(self.field.as_str(), self.apply_to.get(record)?);
        self.apply_to.set(record, object.into());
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

impl Flatten {
    fn add(
        &self,
        object: &Object,
        prefix: &str,
        flat: &mut Object,
        bytes: &mut usize,
    ) -> Result<()> {
        let delimiter =
            if prefix.is_empty() { "" } else { self.delimiter.as_deref().unwrap_or(".") };
        for (name, value) in object.iter() {
            let name = [prefix, delimiter, name].concat();
            *bytes += name.len();
            work::spend_on_bytes(name.len());
            if *bytes > MAX_NAME_BYTES {
                return Err(Error::reject("the flattened names take more than 16MiB"));
            }
            match value {
                Json::Object(inner) => self.add(inner, &name, flat, bytes)?,
                _ => flat.insert(name, value.clone()),
            }
        }
        Ok(())
    }
}

impl Transform for Flatten {
    fn apply(&self, record: &mut Record, _: &mut dyn Scope) -> Result<Verdict> {
        self.apply_to.edit(record, |object| {
            let mut flat = Object::default();
            self.add(&object, "", &mut flat, &mut 0).map(|()| flat)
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
        record.key = Some(Json::Object(self.fields.iter().map(field).collect()).into());
        Ok(Verdict::Keep)
    }
}
