//! A JSON number that keeps its original digits until it is used in a calculation.

use std::fmt;

use super::{Json, Text};
use crate::schema::TimeKind;

/// A JSON number of any size and precision.
#[derive(Clone, Debug, PartialEq)]
pub struct Number(Form);

#[derive(Clone, Debug, PartialEq)]
enum Form {
    Whole(i64),
    /// A time, which is serialized as an integer.
    Time(i64, TimeKind),
    Float(f64),
    /// The original text of a number that would not round-trip through an `i64`.
    Written(Text),
}

impl Number {
    /// Reads a number in JSON's syntax.
    pub fn parse(text: &str) -> Option<Self> {
        match Json::parse(Text::from(text).as_bytes()) {
            Ok(Json::Number(number)) => Some(number),
            _ => None,
        }
    }

    /// `text` must be a valid number and a slice of `document`.
    pub(super) fn lexed(text: &str, document: &Text) -> Self {
        match text.parse() {
            Ok(whole) if text != "-0" => Self(Form::Whole(whole)),
            _ => Self(Form::Written(document.slice_ref(text))),
        }
    }

    /// The value, if it is written without a fraction or an exponent and fits in an `i64`.
    pub fn as_i64(&self) -> Option<i64> {
        match self.0 {
            Form::Whole(whole) | Form::Time(whole, _) => Some(whole),
            _ => None,
        }
    }

    /// A whole number that is known to be a time. Any calculation with it gives a plain number.
    pub fn time(count: i64, kind: TimeKind) -> Self {
        Self(Form::Time(count, kind))
    }

    /// The count and its unit, if the number is known to be a time.
    pub fn as_time(&self) -> Option<(i64, TimeKind)> {
        match self.0 {
            Form::Time(count, kind) => Some((count, kind)),
            _ => None,
        }
    }

    /// The nearest float.
    pub fn as_f64(&self) -> f64 {
        match &self.0 {
            Form::Whole(whole) | Form::Time(whole, _) => *whole as f64,
            Form::Float(float) => *float,
            Form::Written(text) => text.parse().unwrap_or(f64::NAN),
        }
    }

    /// The original text, if the number was parsed and is not an `i64`.
    pub fn as_written(&self) -> Option<&str> {
        match &self.0 {
            Form::Written(text) => Some(text),
            _ => None,
        }
    }
}

impl From<i64> for Number {
    fn from(whole: i64) -> Self {
        Self(Form::Whole(whole))
    }
}

/// NaN is written as `null`, and infinity as the largest float, as jq does.
impl From<f64> for Number {
    fn from(float: f64) -> Self {
        Self(Form::Float(float))
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Form::Whole(whole) | Form::Time(whole, _) => whole.fmt(f),
            Form::Float(float) if float.is_nan() => f.write_str("null"),
            Form::Float(float) => write!(f, "{:?}", float.clamp(f64::MIN, f64::MAX)),
            Form::Written(text) => f.write_str(text),
        }
    }
}
