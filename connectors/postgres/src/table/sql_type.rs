//! The types of columns: which type a value needs, and how a type is widened. No I/O.

use std::fmt;

use shardgate_api::json::Json;
use shardgate_api::schema::{Schema, TimeUnit, Type};

/// PostgreSQL's limits.
const MAX_PRECISION: u32 = 1000;
const TIME_DIGITS: u8 = 6;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct SqlType {
    pub scalar: Scalar,
    pub is_array: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Scalar {
    Boolean,
    /// The most digits of a `smallint`, an `integer` or a `bigint`: 5, 10 or 19.
    Integer(u32),
    Real,
    Double,
    /// The digits before and after the point, if they are limited.
    Numeric(Option<(u32, u32)>),
    Text,
    Bytes,
    Uuid,
    Json,
    Date,
    /// `digits` counts those of a fraction of a second.
    Time {
        has_zone: bool,
        digits: u8,
    },
    Timestamp {
        has_zone: bool,
        digits: u8,
    },
    Interval,
    /// A type that the sink never changes, such as a domain, an enum or `inet`.
    Other,
}

/// How a column's type relates to the type that a value needs.
#[derive(Debug, PartialEq)]
pub(crate) enum Fit {
    Fits,
    /// This type holds the values of both.
    Widen(SqlType),
    Conflict,
}

impl From<Scalar> for SqlType {
    fn from(scalar: Scalar) -> Self {
        Self { scalar, is_array: false }
    }
}

impl SqlType {
    /// Reads the server's spelling, such as `timestamp(3) with time zone[]`.
    pub(crate) fn parse(text: &str) -> Self {
        let (text, is_array) = text.strip_suffix("[]").map_or((text, false), |item| (item, true));
        let (name, rest) = text.split_once('(').unwrap_or((text, ")"));
        let (modifier, suffix) = rest.split_once(')').unwrap_or_default();
        let numbers: Result<Vec<u32>, _> = modifier.split_terminator(',').map(str::parse).collect();
        let digits = modifier.parse().unwrap_or(TIME_DIGITS);
        let scalar = match (&*format!("{name}{suffix}"), numbers.as_deref()) {
            ("boolean", _) => Scalar::Boolean,
            ("smallint", _) => Scalar::Integer(5),
            ("integer", _) => Scalar::Integer(10),
            ("bigint", _) => Scalar::Integer(19),
            ("real", _) => Scalar::Real,
            ("double precision", _) => Scalar::Double,
            ("numeric", Ok([])) => Scalar::Numeric(None),
            ("numeric", Ok(&[all, scale])) if scale <= all => {
                Scalar::Numeric(Some((all - scale, scale)))
            }
            ("text" | "character varying" | "character", _) => Scalar::Text,
            ("bytea", _) => Scalar::Bytes,
            ("uuid", _) => Scalar::Uuid,
            ("json" | "jsonb", _) => Scalar::Json,
            ("date", _) => Scalar::Date,
            ("time without time zone", _) => Scalar::Time { has_zone: false, digits },
            ("time with time zone", _) => Scalar::Time { has_zone: true, digits },
            ("timestamp without time zone", _) => Scalar::Timestamp { has_zone: false, digits },
            ("timestamp with time zone", _) => Scalar::Timestamp { has_zone: true, digits },
            ("interval", _) => Scalar::Interval,
            _ => Scalar::Other,
        };
        Self { scalar, is_array }
    }

    /// The type that holds every value of `kind`. `None` if `kind` says too little.
    pub(crate) fn of_declared(kind: &Type) -> Option<Self> {
        let digits = |unit: &TimeUnit| if *unit == TimeUnit::Millis { 3 } else { TIME_DIGITS };
        let scalar = match kind {
            Type::Unknown => return None,
            Type::Boolean => Scalar::Boolean,
            Type::Int16 => Scalar::Integer(5),
            Type::Int32 => Scalar::Integer(10),
            Type::Int64 => Scalar::Integer(19),
            Type::Float32 => Scalar::Real,
            Type::Float64 => Scalar::Double,
            Type::Decimal { precision: Some(all @ 1..=MAX_PRECISION), scale: Some(scale) }
                if scale <= all =>
            {
                Scalar::Numeric(Some((all - scale, *scale)))
            }
            Type::Decimal { .. } => Scalar::Numeric(None),
            Type::String => Scalar::Text,
            Type::Bytes => Scalar::Bytes,
            Type::Uuid => Scalar::Uuid,
            Type::Date => Scalar::Date,
            Type::Time(unit) => Scalar::Time { has_zone: false, digits: digits(unit) },
            Type::ZonedTime => Scalar::Time { has_zone: true, digits: TIME_DIGITS },
            Type::Timestamp(unit) => Scalar::Timestamp { has_zone: true, digits: digits(unit) },
            Type::LocalTimestamp(unit) => {
                Scalar::Timestamp { has_zone: false, digits: digits(unit) }
            }
            Type::Interval => Scalar::Interval,
            Type::Array(item) => match item.kind() {
                Type::Array(_) | Type::Map(_) | Type::Struct(_) | Type::Variant => Scalar::Json,
                item => return Some(Self { is_array: true, ..Self::of_declared(item)? }),
            },
            _ => Scalar::Json,
        };
        Some(scalar.into())
    }

    /// The type of a new column for a value whose type is not declared. `None` for null.
    pub(crate) fn of_json(json: &str) -> Option<Self> {
        let scalar = match json.as_bytes().first()? {
            b'n' => return None,
            b't' | b'f' => Scalar::Boolean,
            b'"' => Scalar::Text,
            b'[' | b'{' => Scalar::Json,
            _ if json.parse::<i64>().is_ok() => Scalar::Integer(19),
            _ => Scalar::Numeric(None),
        };
        Some(scalar.into())
    }

    /// How this column relates to a field with the value `json` and the type `declared`.
    pub(crate) fn fit(self, json: &str, declared: &Type) -> Fit {
        let Some(needed) = Self::of_declared(declared) else { return self.fit_undeclared(json) };
        let is_number =
            || serde_json::from_str::<serde_json::Number>(json.trim_matches('"')).is_ok();
        let scalar = match (self.scalar, needed.scalar) {
            (Scalar::Text | Scalar::Json | Scalar::Other, _) if !self.is_array => return Fit::Fits,
            _ if self.is_array != needed.is_array && needed.scalar != Scalar::Json => None,
            (_, Scalar::Json) if self.is_array && !needed.is_array => return Fit::Fits,
            // Many sources send numbers as strings, and Kafka Connect sends times as numbers.
            (own, Scalar::Text | Scalar::Date | Scalar::Time { .. } | Scalar::Timestamp { .. })
                if own.is_number() && (json == "null" || is_number()) =>
            {
                return self.fit_undeclared(json.trim_matches('"'));
            }
            (own, needed) => own.widened(needed),
        };
        match scalar {
            Some(scalar) if scalar == self.scalar => Fit::Fits,
            Some(scalar) => Fit::Widen(Self { scalar, ..self }),
            None => Fit::Conflict,
        }
    }

    /// Only a number can widen a column. Any other value that does not fit rejects its record.
    fn fit_undeclared(self, json: &str) -> Fit {
        if self.is_array || !json.starts_with(|first: char| first == '-' || first.is_ascii_digit())
        {
            return Fit::Fits;
        }
        let scalar = match self.scalar {
            Scalar::Integer(5) if json.parse::<i16>().is_ok() => return Fit::Fits,
            Scalar::Integer(10) if json.parse::<i32>().is_ok() => return Fit::Fits,
            Scalar::Integer(19) if json.parse::<i64>().is_ok() => return Fit::Fits,
            Scalar::Integer(_) if json.parse::<i64>().is_ok() => Scalar::Integer(19),
            Scalar::Integer(_) => Scalar::Numeric(None),
            Scalar::Real if !keeps_digits(json, Type::Float32) => Scalar::Numeric(None),
            Scalar::Double if !keeps_digits(json, Type::Float64) => Scalar::Numeric(None),
            Scalar::Numeric(Some((whole, scale))) => match digits(json) {
                (before, after) if before <= whole.into() && after <= scale.into() => {
                    return Fit::Fits;
                }
                _ => Scalar::Numeric(None),
            },
            _ => return Fit::Fits,
        };
        Fit::Widen(scalar.into())
    }
}

/// Whether a float of the type `float` keeps all digits of a JSON number.
fn keeps_digits(number: &str, float: Type) -> bool {
    let safe_length = if float == Type::Float32 { 6 } else { 15 };
    if number.len() <= safe_length && !number.contains(['e', 'E']) {
        return true;
    }
    let schema = Schema::new(float);
    let fitted = Json::parse(&number.to_owned().into()).and_then(|json| schema.fit(&json));
    fitted.is_ok_and(|fitted| fitted == schema)
}

/// How many digits a JSON number needs before and after its point.
pub(crate) fn digits(number: &str) -> (i64, i64) {
    let (mantissa, exponent) = number
        .trim_start_matches('-')
        .split_once(['e', 'E'])
        .unwrap_or((number.trim_start_matches('-'), "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let shift = i64::from(exponent.parse::<i32>().unwrap_or(i32::MAX));
    (
        whole.trim_start_matches('0').len() as i64 + shift,
        fraction.trim_end_matches('0').len() as i64 - shift,
    )
}

impl Scalar {
    /// Whether the server would change the JSON string `json` to fit this type, as in `"007"` or `"no"`.
    pub(crate) fn changes_text(self, json: &str) -> bool {
        let text = json.trim_matches('"');
        match self {
            _ if !json.starts_with('"') => false,
            Self::Boolean => !["true", "false"].contains(&text),
            _ if self.is_number() => {
                !["NaN", "Infinity", "-Infinity"].contains(&text)
                    && serde_json::from_str::<serde_json::Number>(text).is_err()
            }
            _ => false,
        }
    }

    fn is_number(self) -> bool {
        matches!(self, Self::Integer(_) | Self::Real | Self::Double | Self::Numeric(_))
    }

    /// The type that holds the values of both, which is never narrower than this one.
    fn widened(self, needed: Self) -> Option<Self> {
        use Scalar::*;
        let exact = |scalar| match scalar {
            Integer(digits) => Some((digits, 0)),
            Numeric(limits) => limits,
            _ => None,
        };
        Some(match (self, needed) {
            _ if self == needed => self,
            (Text | Json | Other, _) | (Timestamp { .. }, Date) => self,
            // The server checks each value.
            (Uuid | Date | Time { .. } | Timestamp { .. } | Interval, Text) => self,
            (Integer(own), Integer(other)) => Integer(own.max(other)),
            (Integer(own), Numeric(Some((whole, 0)))) if whole < own => self,
            (Real, Integer(5)) => Real,
            (Real | Double | Integer(5 | 10), Real | Double | Integer(5 | 10)) => Double,
            _ if self.is_number() && needed.is_number() => {
                let both = exact(self)
                    .zip(exact(needed))
                    .map(|(own, other)| (own.0.max(other.0), own.1.max(other.1)));
                Numeric(both.filter(|(whole, scale)| whole + scale <= MAX_PRECISION))
            }
            (Date, Timestamp { .. }) => needed,
            (Timestamp { has_zone, digits }, Timestamp { digits: other, .. }) => {
                Timestamp { has_zone, digits: digits.max(other) }
            }
            (Time { has_zone, digits }, Time { has_zone: needs_zone, digits: other }) => {
                Time { has_zone: has_zone || needs_zone, digits: digits.max(other) }
            }
            _ => return None,
        })
    }
}

impl fmt::Display for SqlType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = |name: &str, has_zone: bool, digits: u8| {
            let digits = if digits == TIME_DIGITS { String::new() } else { format!("({digits})") };
            format!("{name}{}{digits}", if has_zone { "tz" } else { "" })
        };
        f.write_str(&match self.scalar {
            Scalar::Boolean => "boolean".into(),
            Scalar::Integer(5) => "smallint".into(),
            Scalar::Integer(10) => "integer".into(),
            Scalar::Integer(_) => "bigint".into(),
            Scalar::Real => "real".into(),
            Scalar::Double => "double precision".into(),
            Scalar::Numeric(None) => "numeric".into(),
            Scalar::Numeric(Some((whole, scale))) => format!("numeric({},{scale})", whole + scale),
            Scalar::Text | Scalar::Other => "text".into(),
            Scalar::Bytes => "bytea".into(),
            Scalar::Uuid => "uuid".into(),
            Scalar::Json => "jsonb".into(),
            Scalar::Date => "date".into(),
            Scalar::Time { has_zone, digits } => time("time", has_zone, digits),
            Scalar::Timestamp { has_zone, digits } => time("timestamp", has_zone, digits),
            Scalar::Interval => "interval".into(),
        })?;
        f.write_str(if self.is_array { "[]" } else { "" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_column_is_widened_and_never_narrowed() {
        let decimal =
            |precision, scale| Type::Decimal { precision: Some(precision), scale: Some(scale) };
        for (column, json, declared, expected) in [
            ("integer", "1", Type::Int64, "bigint"),
            ("bigint", "1", Type::Int16, "fits"),
            ("bigint", "1", Type::Float64, "numeric"),
            ("real", "1", Type::Int32, "double precision"),
            ("numeric(10,2)", "1", decimal(6, 4), "numeric(12,4)"),
            ("integer[]", "[]", Type::Array(Schema::new(Type::Int64)), "bigint[]"),
            ("timestamp(3) with time zone", "1", Type::Timestamp(TimeUnit::Micros), "timestamptz"),
            ("text", "1", Type::Int64, "fits"),
            ("integer", "\"12\"", Type::String, "fits"),
            ("integer", "\"007\"", Type::String, "conflict"),
            ("integer", "true", Type::Boolean, "conflict"),
            ("date", "1", Type::Int32, "conflict"),
            ("integer", "\"x\"", Type::Unknown, "fits"),
            ("integer", "3000000000", Type::Unknown, "bigint"),
            ("numeric(4,2)", "12.500", Type::Unknown, "fits"),
            ("numeric(4,2)", "1e-3", Type::Unknown, "numeric"),
        ] {
            let found = match SqlType::parse(column).fit(json, &declared) {
                Fit::Fits => "fits".into(),
                Fit::Widen(wider) => wider.to_string(),
                Fit::Conflict => "conflict".into(),
            };
            assert_eq!(found, expected, "{column} {json}");
        }
    }
}
