//! Converts decimals between JSON numbers and two's complement with a scale, without losing digits.

use num_bigint::{BigInt, Sign};
use shardgate_api::json::Json;

use crate::codec::error::{CodecError, CodecResult};

/// Limits a decimal's length, because conversion takes quadratic time.
pub(crate) const MAX_DIGITS: usize = 1000;
const MAX_BYTES: usize = 416;

fn too_long() -> CodecError {
    CodecError::new(format!("is a decimal of more than {MAX_DIGITS} digits"))
}

/// Formats a decimal with exactly `scale` digits after the point.
pub(crate) fn show(unscaled: &[u8], scale: i64) -> CodecResult<Json> {
    if unscaled.len() > MAX_BYTES || scale.unsigned_abs() > MAX_DIGITS as u64 {
        return Err(too_long());
    }
    let number = BigInt::from_signed_bytes_be(unscaled);
    let (sign, digits) = (if number.sign() == Sign::Minus { "-" } else { "" }, number.magnitude());
    Ok(super::written(&match usize::try_from(scale) {
        Ok(0) => format!("{sign}{digits}"),
        Ok(scale) => {
            let digits = format!("{digits:0width$}", width = scale + 1);
            let (whole, fraction) = digits.split_at(digits.len() - scale);
            format!("{sign}{whole}.{fraction}")
        }
        Err(_) => format!("{sign}{digits}e{}", -scale),
    }))
}

/// Sign-extends a number to exactly `length` bytes.
pub(crate) fn widened(unscaled: &[u8], length: usize) -> CodecResult<Vec<u8>> {
    let more = length.checked_sub(unscaled.len());
    let more = more.ok_or_else(|| CodecError::new(format!("does not fit into {length} bytes")))?;
    let fill = if unscaled.first().is_some_and(|first| *first >= 0x80) { 0xff } else { 0 };
    Ok(std::iter::repeat_n(fill, more).chain(unscaled.iter().copied()).collect())
}

/// A decimal number, parsed without rounding.
pub(crate) struct Digits {
    is_negative: bool,
    /// The digits, without leading zeros.
    digits: String,
    /// How many of the digits follow the decimal point.
    pub scale: i64,
}

impl Digits {
    /// Parses a JSON number or a string. Amounts of money are often sent as strings.
    pub(crate) fn of(json: &Json) -> CodecResult<Self> {
        let parsed = match json {
            Json::Number(number) => Self::parse(&number.to_string()),
            Json::String(text) => Self::parse(text),
            _ => None,
        };
        parsed.ok_or_else(|| CodecError::expected("a number", json))
    }

    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (is_negative, text) = text.strip_prefix('-').map_or((false, text), |rest| (true, rest));
        let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let all = [whole, fraction].concat();
        let scale = fraction.len() as i64 - i64::from(exponent.parse::<i32>().ok()?);
        (!all.is_empty() && all.bytes().all(|digit| digit.is_ascii_digit())).then(|| Self {
            is_negative,
            digits: all.trim_start_matches('0').into(),
            scale,
        })
    }

    /// Returns the sign and the digits, with `scale` digits after an implied decimal point.
    fn rescaled(&self, precision: usize, scale: i64) -> CodecResult<String> {
        let significant = self.digits.trim_end_matches('0');
        if significant.is_empty() {
            return Ok("0".into());
        }
        let zeros = (self.digits.len() - significant.len()) as i64 + scale - self.scale;
        let Ok(zeros) = usize::try_from(zeros) else {
            return Err(CodecError::new(format!("has more than {scale} digits after its point")));
        };
        if significant.len() + zeros > precision.min(MAX_DIGITS) {
            return Err(CodecError::new(format!(
                "has more than {precision} digits, at its scale of {scale}"
            )));
        }
        Ok([if self.is_negative { "-" } else { "" }, significant, &"0".repeat(zeros)].concat())
    }

    pub(crate) fn whole(&self) -> Option<i128> {
        self.rescaled(38, 0).ok()?.parse().ok()
    }

    /// Returns the unscaled value in as few bytes as possible.
    pub(crate) fn unscaled(&self, precision: usize, scale: i64) -> CodecResult<Vec<u8>> {
        if scale.unsigned_abs() > MAX_DIGITS as u64 {
            return Err(too_long());
        }
        let number: BigInt = self.rescaled(precision, scale)?.parse().map_err(|_| too_long())?;
        Ok(number.to_signed_bytes_be())
    }
}
