//! Converts one value to the text that its column reads. No I/O.

use std::borrow::Cow;

use bytes::BytesMut;
use serde_json::value::RawValue;
use shardgate_api::schema::Type;
use tokio_postgres::types::{self, IsNull, ToSql, to_sql_checked};

use crate::table::Kind;

/// PostgreSQL's limit.
const MAX_DIMENSIONS: usize = 6;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Cell<'a> {
    /// The record has no value for the column, which gets its default or null.
    Absent,
    /// The column keeps the value that its row has.
    Unchanged,
    Null,
    Text(Cow<'a, [u8]>),
}

impl Cell<'_> {
    pub(crate) fn into_owned(self) -> Cell<'static> {
        match self {
            Self::Absent => Cell::Absent,
            Self::Unchanged => Cell::Unchanged,
            Self::Null => Cell::Null,
            Self::Text(text) => Cell::Text(text.into_owned().into()),
        }
    }
}

/// Sends a cell as a `text` or a `bytea`, whose binary forms are both the plain bytes.
impl ToSql for Cell<'_> {
    fn to_sql(
        &self,
        _: &types::Type,
        out: &mut BytesMut,
    ) -> Result<IsNull, Box<dyn std::error::Error + Sync + Send>> {
        let Self::Text(text) = self else { return Ok(IsNull::Yes) };
        out.extend_from_slice(text);
        Ok(IsNull::No)
    }

    fn accepts(_: &types::Type) -> bool {
        true
    }

    to_sql_checked!();
}

/// Converts the bytes of a whole key or value, which are not base64.
pub(crate) fn from_bytes(bytes: Option<&[u8]>, kind: Kind) -> Result<Cell<'_>, String> {
    match (bytes, kind) {
        (None, _) => Ok(Cell::Null),
        (Some(bytes), Kind::Bytes) => Ok(hex(bytes)),
        (Some(bytes), _) => text(bytes.into(), kind),
    }
}

fn text(text: Cow<'_, [u8]>, kind: Kind) -> Result<Cell<'_>, String> {
    match kind {
        Kind::Time(time_type) => {
            match time_type.check(str::from_utf8(&text).map_err(|_| "is not UTF-8")?)? {
                Cow::Owned(converted) => Ok(Cell::Text(converted.into_bytes().into())),
                Cow::Borrowed(_) => Ok(Cell::Text(text)),
            }
        }
        // An array literal in text would bypass the check of its items.
        Kind::TimeArray(_) => {
            Err("is no JSON array, which a column of dates or times needs".into())
        }
        _ => Ok(Cell::Text(text)),
    }
}

fn hex(bytes: &[u8]) -> Cell<'static> {
    let digit = |half: u8| b"0123456789abcdef"[usize::from(half)];
    let digits = bytes.iter().flat_map(|byte| [digit(byte >> 4), digit(byte & 15)]);
    Cell::Text(b"\\x".iter().copied().chain(digits).collect())
}

/// Converts valid JSON to a cell. Numbers keep their digits, and objects keep their text.
pub(crate) fn from_json<'a>(
    json: &'a str,
    kind: Kind,
    declared: &Type,
) -> Result<Cell<'a>, String> {
    Ok(match (json.as_bytes().first(), kind) {
        (Some(b'n'), _) => Cell::Null,
        (Some(b'"'), Kind::Json) if *declared == Type::Json => Cell::Text(string(json)?),
        (_, Kind::Time(_)) if let Some(time) = declared_time(json, declared) => {
            text(time.into_bytes().into(), kind)?
        }
        (_, Kind::Json) => Cell::Text(json.as_bytes().into()),
        (Some(b'"'), Kind::Bytes) => {
            let decoded = base64_simd::forgiving_decode_to_vec(&string(json)?)
                .map_err(|_| "is not base64, which a bytea column needs")?;
            hex(&decoded)
        }
        (Some(b'"'), _) => text(string(json)?, kind)?,
        (Some(b'['), Kind::Array | Kind::BytesArray | Kind::JsonArray | Kind::TimeArray(_)) => {
            let mut text = Vec::new();
            array(json, kind, declared, 1, &mut text).map(|()| Cell::Text(text.into()))?
        }
        _ => text(json.as_bytes().into(), kind)?,
    })
}

/// The text of a declared time that the server cannot read as it is: a count, or a year with a sign.
fn declared_time(json: &str, declared: &Type) -> Option<String> {
    let has_year = matches!(declared, Type::Date | Type::Timestamp(_) | Type::LocalTimestamp(_));
    let text = match json.strip_prefix('"') {
        Some(text) if has_year && (text.starts_with(['+', '-']) || text.starts_with("0000")) => {
            text.trim_end_matches('"').to_owned()
        }
        Some(_) => return None,
        None => declared.time_text(json.parse().ok()?)?,
    };
    if !has_year {
        return Some(text);
    }
    let (year, rest) = text.split_at(text.get(1..)?.find('-')? + 1);
    // ISO 8601's year 0 is 1 BC.
    Some(match year.parse::<i32>().ok()? {
        year @ 1.. => format!("{year:04}{rest}"),
        year => format!("{:04}{rest} BC", 1 - i64::from(year)),
    })
}

fn string(json: &str) -> Result<Cow<'_, [u8]>, String> {
    if !json.contains('\\') {
        return Ok(json.as_bytes()[1..json.len() - 1].into());
    }
    let text =
        serde_json::from_str::<String>(json).map_err(|error| format!("is not valid text: {error}"));
    Ok(text?.into_bytes().into())
}

fn array(
    json: &str,
    kind: Kind,
    declared: &Type,
    depth: usize,
    text: &mut Vec<u8>,
) -> Result<(), String> {
    if depth > MAX_DIMENSIONS {
        return Err(format!("has more than {MAX_DIMENSIONS} dimensions"));
    }
    let items: Vec<&RawValue> = serde_json::from_str(json).map_err(|error| error.to_string())?;
    let of_items = match kind {
        Kind::JsonArray => Kind::Json,
        Kind::BytesArray => Kind::Bytes,
        Kind::TimeArray(time_type) => Kind::Time(time_type),
        _ => Kind::Other,
    };
    let declared = if let Type::Array(item) = declared { item.kind() } else { &Type::Unknown };
    text.push(b'{');
    for (index, item) in items.into_iter().map(RawValue::get).enumerate() {
        text.extend((index > 0).then_some(b','));
        if kind != Kind::JsonArray && item.starts_with('[') {
            array(item, kind, declared, depth + 1, text)?;
        } else if let Cell::Text(item) = from_json(item, of_items, declared)? {
            let escaped = item.iter().flat_map(|byte| {
                matches!(byte, b'"' | b'\\').then_some(b'\\').into_iter().chain([*byte])
            });
            text.extend([b'"'].into_iter().chain(escaped).chain([b'"']));
        } else {
            text.extend(b"NULL");
        }
    }
    text.push(b'}');
    Ok(())
}
