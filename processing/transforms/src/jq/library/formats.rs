//! Decodes base64, URIs and code points as jq does, including its handling of invalid input.

use crate::jq::meter;
use crate::jq::value::{Error, Val, ValR, float};
use shardgate_api::json::Json;

/// Like jq, this ignores leftover bits and everything from the first `=` on.
pub(super) fn decode_base64(text: &Val) -> ValR {
    let text = text.text()?;
    meter::scan(text.len() * 4);
    let invalid = || Error::str("a string is not valid base64");
    let digits = text.split('=').next().unwrap_or_default();
    if digits.len() % 4 == 1 {
        return Err(invalid());
    }
    let (mut bytes, mut bits, mut count) = (Vec::with_capacity(digits.len()), 0_u32, 0);
    for digit in digits.bytes() {
        let value = match digit {
            b'A'..=b'Z' => digit - b'A',
            b'a'..=b'z' => digit - b'a' + 26,
            b'0'..=b'9' => digit - b'0' + 52,
            b'+' => 62,
            b'/' => 63,
            _ => return Err(invalid()),
        };
        (bits, count) = (bits << 6 | u32::from(value), count + 6);
        if count >= 8 {
            count -= 8;
            bytes.push((bits >> count) as u8);
        }
    }
    Ok(replace_invalid(&bytes).into())
}

/// Replaces invalid UTF-8. jq replaces the whole sequence that a leading byte announces, whereas
/// Rust replaces each invalid byte.
fn replace_invalid(mut bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    while let Some(chunk) = bytes.utf8_chunks().next() {
        text.push_str(chunk.valid());
        bytes = &bytes[chunk.valid().len()..];
        let announced = match bytes.first() {
            None => break,
            Some(first @ 0xC2..=0xF4) => first.leading_ones() as usize,
            Some(_) => 1,
        };
        let length = match bytes.get(1..announced) {
            Some(rest) => 1 + rest.iter().take_while(|byte| byte.leading_ones() == 1).count(),
            None => bytes.len(),
        };
        text.push(char::REPLACEMENT_CHARACTER);
        bytes = &bytes[length..];
    }
    text
}

pub(super) fn decode_uri(text: &Val) -> ValR {
    let text = text.text()?;
    meter::scan(text.len() * 4);
    let invalid = || Error::str("a string is not a valid URI encoding");
    let (mut input, mut bytes) = (text.bytes(), Vec::with_capacity(text.len()));
    while let Some(mut byte) = input.next() {
        if byte == b'%' {
            let mut digit = || char::from(input.next()?).to_digit(16);
            let (high, low) = digit().zip(digit()).ok_or_else(invalid)?;
            byte = (high << 4 | low) as u8;
        }
        bytes.push(byte);
    }
    String::from_utf8(bytes).map(Val::from).map_err(|_| invalid())
}

pub(super) fn implode(codes: &Val) -> ValR {
    let codes = codes.items()?;
    meter::steps(codes.len());
    let characters = codes.iter().map(|code| match code {
        Json::Number(code) if !float(code).is_nan() => {
            let code = u32::try_from(float(code) as i64).ok();
            Ok(code.and_then(char::from_u32).unwrap_or(char::REPLACEMENT_CHARACTER))
        }
        other => Err(Error::typ(Val(other.clone()), "a code point")),
    });
    characters.collect::<Result<String, _>>().map(Val::from)
}
