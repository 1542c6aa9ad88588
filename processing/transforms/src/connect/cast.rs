//! The `cast` transform. It gives the same result as Kafka Connect, but rejects a value that
//! Connect would silently corrupt.

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::{self, ConfigError};
use shardgate_api::json::{Json, Number};
use shardgate_api::schema::{self, Schema};
use shardgate_api::{Context, Error, Result, Scope, Transform, TransformConfig, Verdict};

use super::{iso_time, require_items};
use crate::parts::{Part, Record};

/// Casts fields, or the whole value, to another type.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct CastConfig {
    /// Items such as `price:float64`, or one type for the whole value.
    spec: Vec<String>,
    /// The part of the record to transform. Default: `value`.
    #[serde(default)]
    apply_to: Part,
    /// Accepted for compatibility with Kafka Connect. It has no effect.
    #[serde(rename = "replace_null_with_default")]
    _defaults: Option<bool>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Type {
    Int8,
    Int16,
    Int32,
    Int64,
    Float32,
    Float64,
    Boolean,
    String,
}

struct Cast {
    part: Part,
    /// The fields and their types. An item without a field casts the whole value, and must be the
    /// only item.
    casts: Vec<(Option<String>, Type)>,
}

impl TransformConfig for CastConfig {
    const TYPE: &'static str = "cast";

    fn build(self, _: &Context) -> Result<impl Transform, ConfigError> {
        require_items("spec", &self.spec)?;
        let parse = |item: &String| match item.split_once(':') {
            Some((field, to)) => Ok((Some(field.trim().to_owned()), config::parse(&to.into())?)),
            None if self.spec.len() == 1 => Ok((None, config::parse(&item.as_str().into())?)),
            None => Err(ConfigError::new("expected `FIELD:TYPE` items, or one type alone")),
        };
        let casts = self.spec.iter().map(parse).collect::<Result<_, _>>();
        Ok(Cast { part: self.apply_to, casts: casts.map_err(|error| error.under("spec"))? })
    }
}

impl Transform for Cast {
    fn apply(&self, record: &mut Record, _: &mut dyn Scope) -> Result<Verdict> {
        if let [(None, to)] = self.casts[..] {
            let whole = to.cast(&self.part.get(record)?)?;
            let schema = self.part.schema(record).map(|old| old.converted_to(to.into()));
            self.part.set_typed(record, whole, schema);
            return Ok(Verdict::Keep);
        }
        self.part.edit(record, |mut object, schema| {
            for (field, to) in &self.casts {
                let field = field.as_deref().unwrap_or_default();
                let old = Schema::field_or_unknown(schema.as_ref(), field).clone();
                let retyped = |all: Schema| all.with_field(field, old.converted_to((*to).into()));
                *schema = schema.take().map(retyped);
                if old.is_unchanged() {
                    continue;
                }
                let cast = to.cast(object.get(field).unwrap_or(&Json::Null));
                object
                    .insert(field, cast.map_err(|error| error.context(format_args!("`{field}`")))?);
            }
            Ok(object)
        })?;
        Ok(Verdict::Keep)
    }
}

impl From<Type> for schema::Type {
    fn from(target: Type) -> Self {
        match target {
            Type::Int8 | Type::Int16 => Self::Int16,
            Type::Int32 => Self::Int32,
            Type::Int64 => Self::Int64,
            Type::Float32 => Self::Float32,
            Type::Float64 => Self::Float64,
            Type::Boolean => Self::Boolean,
            Type::String => Self::String,
        }
    }
}

impl Type {
    fn cast(self, json: &Json) -> Result<Json> {
        let cast = match (json, self) {
            (Json::Null, _) | (Json::Bool(_), Self::Boolean) | (Json::String(_), Self::String) => {
                Some(json.clone())
            }
            (Json::Bool(_) | Json::Number(_), Self::String) => Some(json.to_string().into()),
            (Json::Bool(flag), _) => self.of_number(&i64::from(*flag).into()),
            (Json::Number(number), _) => self.of_number(number),
            (Json::String(text), _) => self.of_text(text),
            (Json::Array(_) | Json::Object(_), _) => None,
        };
        cast.ok_or_else(|| {
            let to = format!("{self:?}").to_lowercase();
            Error::reject(match json {
                Json::Number(_) => format!("the number does not fit {to}"),
                _ => format!("{} cannot be cast to {to}", json.kind()),
            })
        })
    }

    /// A cast to an integer drops the fraction.
    fn of_number(self, number: &Number) -> Option<Json> {
        let float = number.as_f64();
        // Larger floats cannot represent every integer, so the intended integer is unknown.
        let is_exact = float.abs() < 2_f64.powi(f64::MANTISSA_DIGITS as i32);
        let whole = number.as_i64().or(is_exact.then_some(float as i64));
        match self {
            Self::Int8 => whole.filter(|whole| i8::try_from(*whole).is_ok()).map(Json::from),
            Self::Int16 => whole.filter(|whole| i16::try_from(*whole).is_ok()).map(Json::from),
            Self::Int32 => whole.filter(|whole| i32::try_from(*whole).is_ok()).map(Json::from),
            Self::Int64 => whole.map(Json::from),
            Self::Boolean => (float == 0.0 || float.abs() >= 1.0).then(|| (float != 0.0).into()),
            // Convert through the shortest decimal text, so that 0.1 stays 0.1.
            Self::Float32 => finite((float as f32).to_string().parse().ok()?),
            Self::Float64 | Self::String => finite(float),
        }
    }

    fn of_text(self, text: &str) -> Option<Json> {
        match self {
            Self::Boolean => text.to_ascii_lowercase().parse::<bool>().ok().map(Json::from),
            Self::Float32 | Self::Float64 => {
                self.of_number(&text.trim().parse::<f64>().ok()?.into())
            }
            _ => self.of_number(&text.parse().ok().or_else(|| iso_time::as_count(text))?.into()),
        }
    }
}

fn finite(float: f64) -> Option<Json> {
    float.is_finite().then(|| float.into())
}
