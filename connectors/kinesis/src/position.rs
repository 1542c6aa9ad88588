//! The position at which a shard is resumed. Its JSON form is part of the stored format.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Stored", into = "Stored")]
pub(crate) enum Position {
    /// At the first record that arrived at this time or later.
    At(Timestamp),
    /// After the Kinesis record with this sequence number.
    After(String),
    /// Within the aggregate with this sequence number, after the sub-record with this index.
    Within(String, u32),
}

impl Position {
    /// Whether the Kinesis record with this sequence number was completely delivered before this
    /// position.
    pub(crate) fn covers(&self, sequence_number: &[u8]) -> bool {
        match self {
            Self::At(_) => false,
            Self::After(last) => numeric(sequence_number) <= numeric(last.as_bytes()),
            Self::Within(begun, _) => numeric(sequence_number) < numeric(begun.as_bytes()),
        }
    }
}

/// A key that sorts decimal numbers of any length by their value.
fn numeric(digits: &[u8]) -> (usize, &[u8]) {
    let digits = &digits[digits.iter().take_while(|digit| **digit == b'0').count()..];
    (digits.len(), digits)
}

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Stored {
    #[serde(skip_serializing_if = "Option::is_none")]
    timestamp: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    sequence_number: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    sub_sequence_number: Option<u32>,
}

impl From<Position> for Stored {
    fn from(position: Position) -> Self {
        match position {
            Position::At(time) => Self { timestamp: Some(time), ..Self::default() },
            Position::After(number) => Self { sequence_number: Some(number), ..Self::default() },
            Position::Within(number, index) => Self {
                timestamp: None,
                sequence_number: Some(number),
                sub_sequence_number: Some(index),
            },
        }
    }
}

impl TryFrom<Stored> for Position {
    type Error = &'static str;

    fn try_from(stored: Stored) -> Result<Self, Self::Error> {
        let is_number =
            |n: &str| (1..=129).contains(&n.len()) && n.bytes().all(|b| b.is_ascii_digit());
        match (stored.timestamp, stored.sequence_number, stored.sub_sequence_number) {
            (Some(time), None, None) => Ok(Self::At(time)),
            (None, Some(number), None) if is_number(&number) => Ok(Self::After(number)),
            (None, Some(number), Some(index)) if is_number(&number) => {
                Ok(Self::Within(number, index))
            }
            _ => Err("expected either a `timestamp` or a decimal `sequence_number`"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_is_read_and_written_unchanged() {
        for (json, position) in [
            (r#"{"timestamp":"1970-01-01T00:00:00Z"}"#, Position::At(Timestamp::UNIX_EPOCH)),
            (r#"{"sequence_number":"49"}"#, Position::After("49".into())),
            (
                r#"{"sequence_number":"49","sub_sequence_number":3}"#,
                Position::Within("49".into(), 3),
            ),
        ] {
            assert_eq!(serde_json::from_str::<Position>(json).unwrap(), position);
            assert_eq!(serde_json::to_string(&position).unwrap(), json);
        }
    }

    #[test]
    fn a_position_covers_the_records_up_to_it_by_their_value() {
        let covered =
            |position: Position| ["9", "010", "11", "100"].map(|n| position.covers(n.as_bytes()));
        assert_eq!(covered(Position::After("10".into())), [true, true, false, false]);
        assert_eq!(covered(Position::Within("10".into(), 0)), [true, false, false, false]);
        assert_eq!(covered(Position::At(Timestamp::MAX)), [false; 4]);
    }

    #[test]
    fn a_damaged_position_is_not_read_as_another() {
        for json in [
            "{}",
            r#"{"sequence_number":""}"#,
            r#"{"sub_sequence_number":3}"#,
            r#"{"sequence":"1"}"#,
        ] {
            assert!(serde_json::from_str::<Position>(json).is_err(), "{json}");
        }
    }
}
