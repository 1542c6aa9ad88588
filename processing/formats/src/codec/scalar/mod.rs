//! Scalar types and their JSON form, which is the same for every format.

pub(crate) mod decimal;
pub(crate) mod time;

use std::borrow::Cow;

use shardgate_api::json::{Json, Number};
use shardgate_api::schema::Type;
use uuid::Uuid;

use self::time::Unit;
use crate::codec::error::{CodecError, CodecResult};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Scalar {
    Bool,
    Int32,
    Int64,
    Uint32,
    Uint64,
    Float,
    Double,
    String,
    /// Bytes, with their length if it is fixed.
    Bytes(Option<usize>),
    Decimal {
        precision: usize,
        scale: usize,
    },
    Date,
    Time(Unit),
    Timestamp(Unit),
    LocalTimestamp(Unit),
    Uuid,
    /// Months, days and milliseconds.
    Duration,
}

/// A value as the formats store it.
pub(crate) enum Raw<'a> {
    Bool(bool),
    /// An integer. A `Uint64` is stored here as its bit pattern.
    Int(i64),
    Float(f32),
    Double(f64),
    Bytes(Cow<'a, [u8]>),
}

impl From<Scalar> for Type {
    fn from(scalar: Scalar) -> Self {
        match scalar {
            Scalar::Bool => Self::Boolean,
            Scalar::Int32 => Self::Int32,
            Scalar::Int64 | Scalar::Uint32 => Self::Int64,
            Scalar::Uint64 => Self::Decimal { precision: Some(20), scale: Some(0) },
            Scalar::Float => Self::Float32,
            Scalar::Double => Self::Float64,
            Scalar::String => Self::String,
            Scalar::Bytes(_) => Self::Bytes,
            Scalar::Decimal { precision, scale } => {
                Self::Decimal { precision: precision.try_into().ok(), scale: scale.try_into().ok() }
            }
            Scalar::Date => Self::Date,
            Scalar::Time(unit) => Self::Time(unit),
            Scalar::Timestamp(unit) => Self::Timestamp(unit),
            Scalar::LocalTimestamp(unit) => Self::LocalTimestamp(unit),
            Scalar::Uuid => Self::Uuid,
            Scalar::Duration => Self::Interval,
        }
    }
}

impl Scalar {
    pub(crate) fn to_json(self, raw: Raw<'_>) -> CodecResult<Json> {
        Ok(match (self, raw) {
            (_, Raw::Bool(flag)) => flag.into(),
            // Convert through the shortest decimal text, so that widening adds no spurious digits.
            (_, Raw::Float(float)) => double(float.to_string().parse().unwrap_or(f64::NAN)),
            (_, Raw::Double(float)) => double(float),
            (Self::Uint64, Raw::Int(bits @ ..0)) => written(&bits.cast_unsigned().to_string()),
            (_, Raw::Int(count)) => time::show(self, count).map_or(count.into(), Json::from),
            (Self::String, Raw::Bytes(bytes)) => {
                str::from_utf8(&bytes).map_err(|_| not_utf8())?.into()
            }
            (Self::Decimal { scale, .. }, Raw::Bytes(bytes)) => {
                decimal::show(&bytes, scale as i64)?
            }
            (Self::Uuid, Raw::Bytes(bytes)) => Uuid::from_slice(&bytes)
                .map_err(|_| CodecError::new("is not a UUID"))?
                .to_string()
                .into(),
            (Self::Duration, Raw::Bytes(bytes)) => time::show_duration(&bytes).into(),
            (_, Raw::Bytes(bytes)) => base64_simd::STANDARD.encode_to_string(bytes).into(),
        })
    }

    /// Converts JSON to the stored form. Fails if the value would be rounded or truncated, except
    /// that a float may lose digits.
    pub(crate) fn to_raw(self, json: &Json) -> CodecResult<Raw<'_>> {
        let owned = |bytes: Vec<u8>| Raw::Bytes(bytes.into());
        Ok(match (self, json) {
            (Self::String, Json::String(text)) => Raw::Bytes(text.as_str().as_bytes().into()),
            (Self::Bool, Json::Bool(flag)) => Raw::Bool(*flag),
            // A decoded time may be counted in a different unit than this type uses.
            (_, Json::Number(number))
                if self.is_time()
                    && let Some((count, kind)) = number.as_time() =>
            {
                let text =
                    Type::from(kind).time_text(count).filter(|text| !text.starts_with(['+', '-']));
                let text = text.ok_or_else(|| CodecError::new("is not in the years 1 to 9999"))?;
                let is_local = matches!(self, Self::LocalTimestamp(_));
                Raw::Int(time::read(
                    self,
                    if is_local { text.trim_end_matches('Z') } else { &text },
                )?)
            }
            (Self::Int32 | Self::Date | Self::Time(Unit::Millis), Json::Number(number)) => {
                Raw::Int(whole::<i32>(number, "32 bits")?.into())
            }
            (Self::Uint32, Json::Number(number)) => {
                Raw::Int(whole::<u32>(number, "32 bits without a sign")?.into())
            }
            (Self::Uint64, Json::Number(number)) => {
                Raw::Int(whole::<u64>(number, "64 bits without a sign")?.cast_signed())
            }
            (
                Self::Int64 | Self::Time(_) | Self::Timestamp(_) | Self::LocalTimestamp(_),
                Json::Number(number),
            ) => Raw::Int(whole(number, "64 bits")?),
            (Self::Float | Self::Double, Json::Number(number)) => {
                let wide = number.as_f64();
                let narrow = || number.as_written().and_then(|text| text.parse().ok());
                match (self == Self::Float).then(|| narrow().unwrap_or(wide as f32)) {
                    Some(narrow) if narrow.is_finite() => Raw::Float(narrow),
                    None if wide.is_finite() => Raw::Double(wide),
                    _ => return Err(CodecError::new("is too large for its kind of float")),
                }
            }
            (Self::Float | Self::Double, Json::String(text)) if NOT_FINITE.contains(&&**text) => {
                let float = text.parse().unwrap_or(f64::NAN);
                if self == Self::Float { Raw::Float(float as f32) } else { Raw::Double(float) }
            }
            (Self::Bytes(length), Json::String(text)) => {
                let bytes = base64(text).ok_or_else(|| CodecError::new("is not base64"))?;
                if let Some(length) = length.filter(|length| *length != bytes.len()) {
                    return Err(CodecError::new(format!(
                        "has {} bytes, and must have {length}",
                        bytes.len()
                    )));
                }
                owned(bytes)
            }
            (Self::Decimal { precision, scale }, Json::Number(_) | Json::String(_)) => {
                owned(decimal::Digits::of(json)?.unscaled(precision, scale as i64)?)
            }
            (_, Json::String(text)) if self.is_time() => Raw::Int(time::read(self, text)?),
            (Self::Uuid, Json::String(text)) => owned(
                Uuid::try_parse(text)
                    .map_err(|_| CodecError::new("is not a UUID"))?
                    .into_bytes()
                    .into(),
            ),
            (Self::Duration, Json::String(text)) => owned(time::read_duration(text)?),
            _ => return Err(CodecError::expected(self.form(), json)),
        })
    }

    pub(crate) fn is_time(self) -> bool {
        matches!(self, Self::Date | Self::Time(_) | Self::Timestamp(_) | Self::LocalTimestamp(_))
    }

    pub(crate) fn form(self) -> &'static str {
        match self {
            Self::Bool => "a boolean",
            Self::Int32 | Self::Int64 | Self::Uint32 | Self::Uint64 => "a whole number",
            Self::Float | Self::Double | Self::Decimal { .. } => "a number",
            Self::String => "a string",
            Self::Bytes(_) => "a string of base64",
            Self::Date => "a date such as 2026-01-31",
            Self::Time(_) => "a time such as 08:00:00.5",
            Self::Timestamp(_) => "a time with its offset, such as 2026-01-31T08:00:00Z",
            Self::LocalTimestamp(_) => "a time without an offset, such as 2026-01-31T08:00:00",
            Self::Uuid => "a UUID",
            Self::Duration => "a duration such as P1M2DT3.004S",
        }
    }
}

const NOT_FINITE: [&str; 3] = ["NaN", "Infinity", "-Infinity"];

fn double(float: f64) -> Json {
    match float {
        f64::INFINITY => NOT_FINITE[1].into(),
        f64::NEG_INFINITY => NOT_FINITE[2].into(),
        _ if float.is_nan() => NOT_FINITE[0].into(),
        _ => float.into(),
    }
}

/// Makes a number from `text`, which must be in JSON's number syntax.
fn written(text: &str) -> Json {
    Number::parse(text).map_or(Json::Null, Json::from)
}

/// Whether the number is written as an integer that a double would round.
pub(crate) fn is_past_floats(number: &Number) -> bool {
    let text = number.to_string();
    !text.contains(['.', 'e', 'E']) && format!("{:.0}", number.as_f64()) != text
}

pub(crate) fn not_utf8() -> CodecError {
    CodecError::new("is not UTF-8")
}

/// Decodes either base64 alphabet, with or without padding. Spaces and leftover bits are refused,
/// because most prose would otherwise pass as base64.
fn base64(text: &str) -> Option<Vec<u8>> {
    use base64_simd::{STANDARD, STANDARD_NO_PAD, URL_SAFE, URL_SAFE_NO_PAD};
    [STANDARD, STANDARD_NO_PAD, URL_SAFE, URL_SAFE_NO_PAD]
        .iter()
        .find_map(|alphabet| alphabet.decode_to_vec(text).ok())
}

/// Converts a whole number. `1.0` and `1e3` count as whole numbers.
fn whole<T: TryFrom<i128>>(number: &Number, size: &str) -> CodecResult<T> {
    let wide = match number.as_i64() {
        Some(whole) => Some(whole.into()),
        None => decimal::Digits::parse(&number.to_string()).and_then(|digits| digits.whole()),
    };
    wide.and_then(|wide: i128| wide.try_into().ok())
        .ok_or_else(|| CodecError::new(format!("is not a whole number of {size}")))
}
