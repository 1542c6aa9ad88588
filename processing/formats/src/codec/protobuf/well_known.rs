//! Well-known message types, such as `Timestamp`, whose JSON form is a single value.

use jiff::SignedDuration;
use jiff::civil::Date;
use protox::prost_reflect::MessageDescriptor;
use shardgate_api::json::{Json, Object};

use crate::codec::error::{CodecError, CodecResult};
use crate::codec::scalar::decimal::{self, Digits, MAX_DIGITS};
use crate::codec::scalar::time::{self, Unit};
use crate::codec::scalar::{Raw, Scalar, is_past_floats};
use crate::codec::shape::Shape;

const SECOND: i128 = 1_000_000_000;
const TIMESTAMP: Scalar = Scalar::Timestamp(Unit::Micros);
const TIME: Scalar = Scalar::Time(Unit::Micros);
const BYTES: Scalar = Scalar::Bytes(None);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum WellKnown {
    Timestamp,
    Duration,
    Date,
    TimeOfDay,
    Decimal,
    /// A message whose only field has this name.
    Wrapper(&'static str),
    /// Any JSON value.
    Value,
}

impl WellKnown {
    pub(super) fn of(message: &MessageDescriptor) -> Option<Self> {
        Some(match (message.package_name(), message.name()) {
            ("google.protobuf", "Timestamp") => Self::Timestamp,
            ("google.protobuf", "Duration") => Self::Duration,
            ("google.protobuf", "Struct") => Self::Wrapper("fields"),
            ("google.protobuf", "ListValue") => Self::Wrapper("values"),
            ("google.protobuf", "Value") => Self::Value,
            ("google.protobuf", _) if message.parent_file().name().ends_with("/wrappers.proto") => {
                Self::Wrapper("value")
            }
            ("google.type", "Date") => Self::Date,
            ("google.type", "TimeOfDay") => Self::TimeOfDay,
            ("confluent.type", "Decimal") => Self::Decimal,
            _ => return None,
        })
    }

    /// Converts the message's fields to a single value. A message without such a form, like a date
    /// without a year, stays an object.
    pub(super) fn collapse(self, fields: Object) -> Json {
        let int = |name| match fields.get(name) {
            Some(Json::Number(number)) => number.as_i64(),
            _ => None,
        };
        let within = |name, end| int(name).filter(|part| (0..end).contains(part)).map(i128::from);
        let collapsed = || match self {
            Self::Timestamp => {
                let nanos = i128::from(int("seconds")?) * SECOND + within("nanos", 1_000_000_000)?;
                time::show_nanos(TIMESTAMP, nanos).map(Json::from)
            }
            Self::Duration => {
                let nanos = i128::from(int("seconds")?) * SECOND + i128::from(int("nanos")?);
                let (sign, size) = (if nanos < 0 { "-" } else { "" }, nanos.abs());
                let digits = format!("{sign}{}.{:09}", size / SECOND, size % SECOND);
                Some(format!("{}s", digits.trim_end_matches('0').trim_end_matches('.')).into())
            }
            Self::Date => {
                let (year, month, day) =
                    (within("year", 10_000)?, within("month", 13)?, within("day", 32)?);
                let date = Date::new(year as i16, month as i8, day as i8).ok();
                date.filter(|_| year > 0).map(|date| date.to_string().into())
            }
            Self::TimeOfDay => {
                let seconds = within("hours", 24)? * 3600
                    + within("minutes", 60)? * 60
                    + within("seconds", 60)?;
                time::show_nanos(TIME, seconds * SECOND + within("nanos", 1_000_000_000)?)
                    .map(Json::from)
            }
            Self::Decimal => match BYTES.to_raw(fields.get("value")?).ok()? {
                Raw::Bytes(bytes) => decimal::show(&bytes, int("scale")?).ok(),
                _ => None,
            },
            Self::Wrapper(name) => fields.get(name).cloned(),
            Self::Value => {
                let set = fields.at(0).filter(|(name, _)| *name != "null_value");
                Some(set.map_or(Json::Null, |(_, value)| value.clone()))
            }
        };
        collapsed().unwrap_or_else(|| fields.clone().into())
    }

    pub(super) fn expand(self, json: &Json) -> CodecResult<Object> {
        let one = |name: &str, value: &Json| Object::from_iter([(name.into(), value.clone())]);
        let ints = |parts: &[(&str, i128)]| {
            parts.iter().map(|(name, part)| ((*name).into(), Json::from(*part as i64))).collect()
        };
        Ok(match (self, json) {
            (Self::Wrapper(_), Json::Null) => {
                return Err(CodecError::new("is null in a list or map"));
            }
            (Self::Wrapper(name), _) => one(name, json),
            (Self::Value, Json::Null) => one("null_value", &0.into()),
            (Self::Value, Json::Bool(_)) => one("bool_value", json),
            (Self::Value, Json::Number(number)) if is_past_floats(number) => {
                return Err(CodecError::new(
                    "is a whole number that the float of a `Value` would round",
                ));
            }
            (Self::Value, Json::Number(_)) => one("number_value", json),
            (Self::Value, Json::String(_)) => one("string_value", json),
            (Self::Value, Json::Array(_)) => one("list_value", json),
            (Self::Value, Json::Object(_)) => one("struct_value", json),
            (_, Json::Object(fields)) => fields.clone(),
            (Self::Decimal, _) => {
                let digits = Digits::of(json)?;
                let unscaled = digits.unscaled(MAX_DIGITS, digits.scale)?;
                let mut fields = one("value", &BYTES.to_json(Raw::Bytes(unscaled.into()))?);
                fields.insert("scale", digits.scale);
                fields
            }
            (Self::Timestamp, Json::String(text)) => {
                let nanos = time::read_nanos(TIMESTAMP, text)?;
                ints(&[("seconds", nanos.div_euclid(SECOND)), ("nanos", nanos.rem_euclid(SECOND))])
            }
            (Self::Duration, Json::String(text)) => {
                let length = text.parse::<SignedDuration>();
                let nanos = length
                    .map_err(|_| CodecError::new("is not a duration such as 1.5s"))?
                    .as_nanos();
                ints(&[("seconds", nanos / SECOND), ("nanos", nanos % SECOND)])
            }
            (Self::Date, Json::String(text)) => {
                time::read(Scalar::Date, text)?;
                let date: Date = text.parse().map_err(|_| CodecError::new("is not a date"))?;
                ints(&[
                    ("year", date.year().into()),
                    ("month", date.month().into()),
                    ("day", date.day().into()),
                ])
            }
            (Self::TimeOfDay, Json::String(text)) => {
                let nanos = time::read_nanos(TIME, text)?;
                let seconds = nanos / SECOND;
                ints(&[
                    ("hours", seconds / 3600),
                    ("minutes", seconds / 60 % 60),
                    ("seconds", seconds % 60),
                    ("nanos", nanos % SECOND),
                ])
            }
            _ => return Err(CodecError::expected("a string", json)),
        })
    }

    pub(super) fn shape(self, message: &MessageDescriptor) -> Shape {
        match (self, message.get_field_by_name("value")) {
            (Self::Timestamp, _) => Shape::Scalar(TIMESTAMP),
            (Self::Duration, _) => Shape::Scalar(Scalar::String),
            (Self::Decimal, _) => Shape::AnyDecimal,
            (Self::Date, _) => Shape::Scalar(Scalar::Date),
            (Self::TimeOfDay, _) => Shape::Scalar(TIME),
            (Self::Wrapper(_), Some(field)) => Shape::Scalar(super::scalar(&field.kind())),
            _ => Shape::Json,
        }
    }
}
