//! The `timestamp_converter` transform.

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::ConfigError;
use shardgate_api::json::{Json, Number};
use shardgate_api::schema::{Schema, TimeKind, Type};
use shardgate_api::{Context, Error, Result, Scope, Transform, TransformConfig, Verdict};

use super::date_format::DateFormat;
use super::iso_time::{self, NANOS_PER_MILLI};
use crate::parts::{Part, Record};

const DAY: i64 = 86_400_000;

/// Converts a time between a number and text, in UTC.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct TimestampConverterConfig {
    /// The field to convert. Default: the whole value.
    #[serde(default)]
    field: String,
    /// The type to convert to.
    target_type: Target,
    /// A pattern of Java's `SimpleDateFormat`, for parsing or formatting text. Parsing ISO 8601 needs no pattern.
    format: Option<String>,
    /// The unit of a numeric input, and of `unix` output. Default: `milliseconds`.
    #[serde(default)]
    unix_precision: Precision,
    /// The part of the record to transform. Default: `value`.
    #[serde(default)]
    apply_to: Part,
    /// Accepted for compatibility with Kafka Connect. It has no effect.
    #[serde(rename = "replace_null_with_default")]
    _defaults: Option<bool>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Target {
    /// Text in `format`.
    String,
    /// A number in `unix_precision`.
    Unix,
    /// Days since the epoch.
    Date,
    /// Milliseconds since midnight.
    Time,
    /// Milliseconds since the epoch.
    Timestamp,
}

#[derive(Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Precision {
    Seconds,
    #[default]
    Milliseconds,
    Microseconds,
    Nanoseconds,
}

impl Precision {
    fn per_second(self) -> i128 {
        1000_i128.pow(self as u32)
    }
}

struct TimestampConverter {
    config: TimestampConverterConfig,
    format: Option<DateFormat>,
}

impl TransformConfig for TimestampConverterConfig {
    const TYPE: &'static str = "timestamp_converter";

    fn build(self, _: &Context) -> Result<impl Transform, ConfigError> {
        let format =
            self.format.as_deref().filter(|format| !format.is_empty()).map(DateFormat::new);
        if format.is_none() && self.target_type == Target::String {
            return Err(ConfigError::new("needs a `format` to convert to a string"));
        }
        let format = format.transpose().map_err(|error| error.under("format"))?;
        Ok(TimestampConverter { config: self, format })
    }
}

impl TimestampConverter {
    /// The schema of the converted value.
    fn retype(&self, old: &Schema) -> Schema {
        old.converted_to(match self.config.target_type {
            Target::String => Type::String,
            Target::Unix => Type::Int64,
            Target::Date => TimeKind::Date.into(),
            Target::Time => TimeKind::Time.into(),
            Target::Timestamp => TimeKind::Timestamp.into(),
        })
    }

    fn convert(&self, time: &Json) -> Result<Json> {
        let per_second = self.config.unix_precision.per_second();
        let scale = |time: i64, from: i128, to: i128| {
            i64::try_from(i128::from(time) * to / from)
                .map_err(|_| Error::reject("the time is out of range"))
        };
        let format = || {
            self.format
                .as_ref()
                .ok_or_else(|| Error::reject("a string that is not in ISO 8601 needs a `format`"))
        };
        let millis = match time {
            Json::Null => return Ok(Json::Null),
            Json::String(text) => {
                format().and_then(|format| format.read(text)).or_else(|error| {
                    let (_, nanos) = iso_time::read(text).ok_or(error)?;
                    Ok::<_, Error>(nanos.div_euclid(NANOS_PER_MILLI) as i64)
                })?
            }
            Json::Number(number) if let Some((count, kind)) = number.as_time() => {
                if kind == TimeKind::Date { count.saturating_mul(DAY) } else { count }
            }
            Json::Number(number) if let Some(whole) = number.as_i64() => {
                scale(whole, per_second, 1000)?
            }
            _ => return Err(Error::reject("a time must be a string or a whole number")),
        };
        Ok(match self.config.target_type {
            Target::String => format()?.write(millis)?.into(),
            Target::Unix => scale(millis, 1000, per_second)?.into(),
            Target::Date => Number::time(millis.div_euclid(DAY), TimeKind::Date).into(),
            Target::Time => Number::time(millis.rem_euclid(DAY), TimeKind::Time).into(),
            Target::Timestamp => Number::time(millis, TimeKind::Timestamp).into(),
        })
    }
}

impl Transform for TimestampConverter {
    fn apply(&self, record: &mut Record, _: &mut dyn Scope) -> Result<Verdict> {
        let (part, field) = (self.config.apply_to, self.config.field.as_str());
        if field.is_empty() {
            let time = self.convert(&part.get(record)?)?;
            let schema = self.retype(part.schema(record).as_ref().unwrap_or(Schema::unknown()));
            part.set_typed(record, time, Some(schema));
            return Ok(Verdict::Keep);
        }
        part.edit(record, |mut object, schema| {
            let old = Schema::field_or_unknown(schema.as_ref(), field).clone();
            *schema = Some(
                schema.as_ref().unwrap_or(Schema::unknown()).with_field(field, self.retype(&old)),
            );
            if old.is_unchanged() {
                return Ok(object);
            }
            let time = self.convert(object.get(field).unwrap_or(&Json::Null));
            object.insert(field, time.map_err(|error| error.context(format_args!("`{field}`")))?);
            Ok(object)
        })?;
        Ok(Verdict::Keep)
    }
}
