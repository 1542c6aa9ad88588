//! jq's arithmetic operators. Integers are exact up to 64 bits. Larger numbers and fractions use
//! floats.

use std::ops::{Add, Div, Mul, Neg, Rem, Sub};

use jaq_core::ops::Math;
use shardgate_api::json::{Json, Number, Object};

use crate::jq::meter::{self, FIELD_BYTES, ITEM_BYTES};
use crate::jq::value::{Error, Val, ValR, compare, float, own_array, own_object};

fn calculate(
    left: &Number,
    right: &Number,
    exactly: fn(i64, i64) -> Option<i64>,
    nearly: fn(f64, f64) -> f64,
) -> ValR {
    meter::step();
    let exact = left.as_i64().zip(right.as_i64()).and_then(|(left, right)| exactly(left, right));
    Ok(exact.map_or_else(|| nearly(float(left), float(right)).into(), |whole| Val(whole.into())))
}

fn mismatch(left: Json, operator: Math, right: Json) -> ValR {
    Err(Error::math(Val(left), operator, Val(right)))
}

fn by_zero() -> ValR {
    Err(Error::str("cannot divide by zero"))
}

impl Add for Val {
    type Output = ValR;

    fn add(self, right: Self) -> ValR {
        match (self.0, right.0) {
            (Json::Null, other) | (other, Json::Null) => Ok(Self(other)),
            (Json::Number(left), Json::Number(right)) => {
                calculate(&left, &right, i64::checked_add, f64::add)
            }
            (Json::String(left), Json::String(right)) => Ok([&*left, &*right].concat().into()),
            (Json::Array(mut left), Json::Array(right)) => {
                meter::allocate(right.len().saturating_mul(ITEM_BYTES));
                own_array(&mut left).extend_from_slice(&right);
                Ok(Self(left.into()))
            }
            (Json::Object(mut left), Json::Object(right)) => {
                for (name, value) in right.iter() {
                    meter::allocate(FIELD_BYTES);
                    own_object(&mut left).insert(name.clone(), value.clone());
                }
                Ok(Self(left.into()))
            }
            (left, right) => mismatch(left, Math::Add, right),
        }
    }
}

impl Sub for Val {
    type Output = ValR;

    fn sub(self, right: Self) -> ValR {
        match (self.0, right.0) {
            (Json::Number(left), Json::Number(right)) => {
                calculate(&left, &right, i64::checked_sub, f64::sub)
            }
            (Json::Array(left), Json::Array(right)) => {
                let stays = |item: &&Json| right.iter().all(|other| compare(item, other).is_ne());
                Ok(left.iter().filter(stays).cloned().map(Self).collect())
            }
            (left, right) => mismatch(left, Math::Sub, right),
        }
    }
}

impl Mul for Val {
    type Output = ValR;

    fn mul(self, right: Self) -> ValR {
        match (self.0, right.0) {
            (Json::Number(left), Json::Number(right)) => {
                calculate(&left, &right, i64::checked_mul, f64::mul)
            }
            (Json::String(text), Json::Number(times))
            | (Json::Number(times), Json::String(text)) => {
                let times = float(&times);
                meter::borrow(text.len().saturating_mul(times as usize));
                Ok(if times >= 0.0 { text.repeat(times as usize).into() } else { Self::default() })
            }
            (Json::Object(left), Json::Object(right)) => Ok(Self(merge(left, &right).into())),
            (left, right) => mismatch(left, Math::Mul, right),
        }
    }
}

fn merge(mut left: Object, right: &Object) -> Object {
    for (name, value) in right.iter() {
        meter::step();
        meter::allocate(FIELD_BYTES);
        let merged = match (own_object(&mut left).get_mut(name).map(std::mem::take), value) {
            (Some(Json::Object(inner)), Json::Object(other)) => merge(inner, other).into(),
            _ => value.clone(),
        };
        left.insert(name.clone(), merged);
    }
    left
}

impl Div for Val {
    type Output = ValR;

    fn div(self, right: Self) -> ValR {
        match (self.0, right.0) {
            (Json::Number(_), Json::Number(right)) if float(&right) == 0.0 => by_zero(),
            (Json::Number(left), Json::Number(right)) => {
                let evenly =
                    |left: i64, right| (left.checked_rem(right)? == 0).then(|| left / right);
                calculate(&left, &right, evenly, f64::div)
            }
            (Json::String(text), Json::String(separator)) => {
                meter::scan(text.len());
                let pieces = text.split(&*separator);
                let pieces = pieces.filter(|piece| {
                    !piece.is_empty() || !(separator.is_empty() || text.is_empty())
                });
                Ok(pieces.map(|piece| Self::from(piece.to_owned())).collect())
            }
            (left, right) => mismatch(left, Math::Div, right),
        }
    }
}

impl Rem for Val {
    type Output = ValR;

    fn rem(self, right: Self) -> ValR {
        match (self.0, right.0) {
            (Json::Number(_), Json::Number(right)) if float(&right).trunc() == 0.0 => by_zero(),
            (Json::Number(left), Json::Number(right)) => {
                calculate(&left, &right, i64::checked_rem, |left, right| {
                    if left.is_nan() || right.is_nan() {
                        return f64::NAN;
                    }
                    (left as i64).checked_rem(right as i64).unwrap_or(0) as f64
                })
            }
            (left, right) => mismatch(left, Math::Rem, right),
        }
    }
}

impl Neg for Val {
    type Output = ValR;

    /// A negative literal is parsed as a negation, so negation must preserve the digits.
    fn neg(self) -> ValR {
        let Json::Number(number) = &self.0 else { return Err(Error::typ(self, "a number")) };
        let flipped = number.as_written().and_then(|text| {
            meter::allocate(text.len());
            Number::parse(&text.strip_prefix('-').map_or_else(|| format!("-{text}"), str::to_owned))
        });
        match flipped {
            Some(number) => Ok(Self(number.into())),
            None => calculate(&0.into(), number, i64::checked_sub, f64::sub),
        }
    }
}
