//! Config value types that many connectors use: secrets, intervals and sizes.

use std::fmt;
use std::time::Duration;

use jiff::{Span, SpanRelativeTo};
use schemars::JsonSchema;
use serde::Deserialize;

/// Text that is hidden in logs and debug output.
#[derive(Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(transparent)]
#[schemars(extend("format" = "password"))]
pub struct Secret(String);

impl Secret {
    /// Returns the secret text. Pass it only to the client that needs it.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("[hidden]")
    }
}

/// A length of time such as `100ms`, `2h` or `7d`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
pub struct Interval(pub Duration);

impl TryFrom<String> for Interval {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let span = text.trim().to_lowercase().parse::<Span>();
        span.and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()))
            .and_then(Duration::try_from)
            .map(Self)
            .map_err(|_| "expected a length of time with its unit, such as `100ms`, `5s` or `2h`")
    }
}

/// A number of bytes such as `64MiB`, `1.5GB` or `1048576`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
pub struct ByteSize(pub usize);

impl TryFrom<String> for ByteSize {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        const EXPECTED: &str = "expected a size such as `512KiB`, `64MiB` or `1GB`";
        let text = text.trim().to_lowercase();
        let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
        let unit: u32 = match &text[number.len()..] {
            "" | "b" => 1,
            "kb" => 1_000,
            "mb" => 1_000_000,
            "gb" => 1_000_000_000,
            "kib" | "ki" => 1 << 10,
            "mib" | "mi" => 1 << 20,
            "gib" | "gi" => 1 << 30,
            _ => return Err(EXPECTED),
        };
        let bytes = number.trim().parse::<f64>().map_err(|_| EXPECTED)? * f64::from(unit);
        if (0.0..1e15).contains(&bytes) { Ok(Self(bytes as usize)) } else { Err(EXPECTED) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_in_binary_and_decimal_units() {
        let size = |text: &str| ByteSize::try_from(text.to_owned()).ok().map(|size| size.0);
        assert_eq!(size("64MiB"), Some(64 << 20));
        assert_eq!(size("64 mb"), Some(64_000_000));
        assert_eq!(size("1.5Gi"), Some(3 << 29));
        assert_eq!(size("1000"), Some(1000));
        for wrong in ["", "MiB", "-1", "64 parsecs", "inf", "1e99", "1,5GB"] {
            assert_eq!(size(wrong), None, "{wrong}");
        }
    }

    #[test]
    fn intervals_need_a_unit() {
        let millis = |text: &str| Interval::try_from(text.to_owned()).ok().map(|i| i.0.as_millis());
        assert_eq!(millis("100ms"), Some(100));
        assert_eq!(millis("5 S"), Some(5_000));
        assert_eq!(millis("1d 1h"), Some(90_000_000));
        for wrong in ["100", "-1s", "1 month", ""] {
            assert_eq!(millis(wrong), None, "{wrong}");
        }
    }
}
