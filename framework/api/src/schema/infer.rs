//! Infers the types that a schema does not declare.

use std::cell::Cell;
use std::sync::Arc;

use super::{Fields, Schema, Type};
use crate::json::{Json, Number, Object};
use crate::{Error, Result};

/// The limits of an inferred schema.
const MAX_DEPTH: usize = 24;
const MAX_FIELDS: usize = 2000;

/// Each object is compared with every field of its type. One value may need this many comparisons.
const MAX_COMPARISONS: usize = 8_000_000;

/// A double keeps every decimal number with this many significant digits.
const FLOAT_DIGITS: usize = 15;

/// Why a value does not fit.
struct Misfit {
    /// The names that lead to the value, innermost first.
    path: Vec<String>,
    reason: String,
}

impl Schema {
    /// The narrowest schema that covers both this schema's values and `json`. No digit is lost:
    ///
    /// - A whole number of up to 64 bits is [`Type::Int64`].
    /// - Another number is [`Type::Float64`] if a double keeps all its digits, and else a decimal.
    /// - A string is always [`Type::String`], whatever it looks like.
    /// - An object is a struct, and an array has the type that covers all its items.
    /// - Null leaves the type unknown. No inferred field is required.
    ///
    /// Rejects a value of another kind than its type, such as a string for a number. Also rejects a
    /// value that is nested more than 24 levels deep, has more than 2,000 fields in one object, or whose
    /// objects have more than 8 million fields, counting those that each lacks.
    pub fn fit(&self, json: &Json) -> Result<Self> {
        self.fit_at(json, 0, &Cell::new(0)).map_err(|Misfit { mut path, reason }| {
            path.reverse();
            match path.join(".") {
                path if path.is_empty() => Error::reject(format!("it {reason}")),
                path => Error::reject(format!("the field `{}` {reason}", path.escape_debug())),
            }
        })
    }

    fn fit_at(&self, json: &Json, depth: usize, comparisons: &Cell<usize>) -> Result<Self, Misfit> {
        let misfit = |reason| Err(Misfit { path: Vec::new(), reason });
        let fit_all = |item: &Self, values: &mut dyn Iterator<Item = &Json>| {
            let mut item = item.clone();
            let values: Vec<_> = values.collect();
            // A later item can make the type a float, which an earlier whole number does not fit.
            for _ in 0..2 {
                let before = item.clone();
                for value in &values {
                    item = item.fit_at(value, depth + 1, comparisons)?;
                }
                if item == before {
                    break;
                }
            }
            Ok(item)
        };
        let kind = match (self.kind(), json) {
            (_, Json::Null) => return Ok(self.required(false)),
            (Type::Variant, _) => return Ok(self.clone()),
            (Type::Unknown, Json::Array(_) | Json::Object(_)) if depth >= MAX_DEPTH => {
                return misfit(format!("is nested more than {MAX_DEPTH} levels deep"));
            }
            (Type::Unknown | Type::Boolean, Json::Bool(_)) => Type::Boolean,
            (Type::Unknown, Json::String(_)) => Type::String,
            (kind, Json::String(text)) if kind.accepts_text(text) => return Ok(self.clone()),
            (kind, Json::Number(number)) if let Some(kind) = kind.widened_for(number) => kind,
            (Type::Unknown, Json::Array(items)) => {
                Type::Array(fit_all(Self::unknown(), &mut items.iter())?)
            }
            (Type::Array(item), Json::Array(items)) => {
                Type::Array(fit_all(item, &mut items.iter())?)
            }
            (Type::Map(item), Json::Object(entries)) => {
                Type::Map(fit_all(item, &mut entries.iter().map(|(_, value)| value))?)
            }
            (Type::Unknown, Json::Object(object)) => Type::Struct(
                fit_fields(&Fields::default(), object, depth, comparisons)?.unwrap_or_default(),
            ),
            (Type::Struct(fields), Json::Object(object)) => {
                match fit_fields(fields, object, depth, comparisons)? {
                    Some(fields) => Type::Struct(fields),
                    None => return Ok(self.clone()),
                }
            }
            (kind, _) => {
                return misfit(format!(
                    "is {}, and its type is {}",
                    json.kind(),
                    kind.description()
                ));
            }
        };
        Ok(self.with_kind(kind))
    }
}

/// Returns `None` if the fields need no change.
fn fit_fields(
    fields: &Fields,
    object: &Object,
    depth: usize,
    comparisons: &Cell<usize>,
) -> Result<Option<Fields>, Misfit> {
    crate::work::spend(fields.iter().len());
    comparisons.update(|count| count + fields.iter().len());
    if comparisons.get() > MAX_COMPARISONS {
        let reason = "has too many objects with too many different fields".into();
        return Err(Misfit { path: Vec::new(), reason });
    }
    let fit = |name: &str, field: &Schema| {
        field.fit_at(object.get(name).unwrap_or(&Json::Null), depth + 1, comparisons).map_err(
            |mut misfit| {
                misfit.path.push(name.chars().take(80).collect());
                misfit
            },
        )
    };
    let mut changed = Vec::new();
    for (name, field) in fields.iter() {
        let fitted = fit(name, field)?;
        changed.extend((fitted != *field).then(|| (Arc::clone(name), fitted)));
    }
    let new_names = object.iter().map(|(name, _)| name).filter(|name| fields.get(name).is_none());
    for (count, name) in (fields.iter().len()..).zip(new_names) {
        if count >= MAX_FIELDS {
            let reason = format!("has more than {MAX_FIELDS} fields");
            return Err(Misfit { path: Vec::new(), reason });
        }
        changed.push((Arc::from(&**name), fit(name, Schema::unknown())?));
    }
    let old = fields.iter().map(|(name, field)| (Arc::clone(name), field.clone()));
    Ok((!changed.is_empty()).then(|| old.chain(changed).collect()))
}

impl Type {
    fn accepts_text(&self, text: &str) -> bool {
        match self {
            Self::Float32 | Self::Float64 => ["NaN", "Infinity", "-Infinity"].contains(&text),
            Self::Boolean | Self::Int16 | Self::Int32 | Self::Int64 | Self::Decimal { .. } => false,
            Self::Array(_) | Self::Map(_) | Self::Struct(_) => false,
            _ => true,
        }
    }

    /// This type or a wider one that holds `number`. `None` if this is no type for numbers.
    pub(super) fn widened_for(&self, number: &Number) -> Option<Self> {
        let fits =
            |limit: i64| number.as_i64().is_some_and(|whole| (-limit..limit).contains(&whole));
        Some(match self {
            Self::Unknown if let Some((_, kind)) = number.as_time() => kind.into(),
            Self::Int16 if fits(1 << 15) => Self::Int16,
            Self::Int16 | Self::Int32 if fits(1 << 31) => Self::Int32,
            Self::Unknown | Self::Int16 | Self::Int32 | Self::Int64
                if number.as_i64().is_some() =>
            {
                Self::Int64
            }
            Self::Float32 if keeps_digits(number, number.as_f64() as f32) => Self::Float32,
            Self::Decimal { .. } => self.clone(),
            Self::Unknown
            | Self::Int16
            | Self::Int32
            | Self::Int64
            | Self::Float32
            | Self::Float64 => {
                let float = number.as_f64();
                let is_short = significant(&number.to_string()).len() <= FLOAT_DIGITS;
                if is_short && float.is_normal() || keeps_digits(number, float) {
                    Self::Float64
                } else {
                    Self::ANY_DECIMAL
                }
            }
            Self::Date | Self::Time(_) | Self::Timestamp(_) | Self::LocalTimestamp(_) => {
                number.as_i64().map(|_| self.clone())?
            }
            _ => return None,
        })
    }
}

/// Whether the shortest text of `float` has the same digits as `number`.
fn keeps_digits(number: &Number, float: impl std::fmt::LowerExp) -> bool {
    let text = format!("{float:e}");
    !text.contains("inf") && significant(&text) == significant(&number.to_string())
}

/// The digits of a number, without its exponent and without leading and trailing zeros.
fn significant(number: &str) -> String {
    let mantissa = number.split(['e', 'E']).next().unwrap_or_default();
    mantissa.replace(['-', '.'], "").trim_matches('0').to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_objects_that_lack_many_fields_are_rejected() {
        let wide: Vec<_> = (0..2000).map(|index| format!("\"f{index}\":1")).collect();
        let text = format!("[{{{}}}{}]", wide.join(","), ",{}".repeat(5000));
        let error = Schema::unknown().fit(&Json::parse(&text.into()).unwrap()).unwrap_err();
        assert!(error.to_string().contains("too many objects"), "{error}");
    }
}
