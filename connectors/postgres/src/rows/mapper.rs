//! Maps a record to the cells of a row, as text. No I/O.

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer as _, MapAccess, Visitor};
use serde_json::value::RawValue;
use shardgate_api::json::Json;
use shardgate_api::{Record, TimeFields, Timestamp};

use crate::rows::table::{Kind, Table};
use crate::settings::{OnTombstone, OnUnknownField, Part, Settings};
use crate::table_name::quote;

/// PostgreSQL's limit.
const MAX_DIMENSIONS: usize = 6;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Cell<'a> {
    /// The record has no value for the column, which gets its default or null.
    Absent,
    Null,
    Text(Cow<'a, [u8]>),
}

impl Cell<'_> {
    fn into_owned(self) -> Cell<'static> {
        match self {
            Self::Absent => Cell::Absent,
            Self::Null => Cell::Null,
            Self::Text(text) => Cell::Text(text.into_owned().into()),
        }
    }
}

#[derive(Clone)]
pub(crate) struct Row<'a> {
    /// The index of the row's record.
    pub index: usize,
    /// One for each column.
    pub cells: Vec<Cell<'a>>,
    pub is_deletion: bool,
}

pub(crate) struct RowMapper<'a> {
    pub table: &'a Table,
    pub on_tombstone: OnTombstone,
    pub on_unknown_field: OnUnknownField,
    /// Set once a field had no column. The column may have been added since the table was read.
    pub saw_unknown_field: bool,
    /// Set if the key of the last record with a key and a value did not match its row's key
    /// columns. A tombstone with a key of that form would delete nothing, or the wrong row.
    pub mismatched_key: Option<KeyForm>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum KeyForm {
    Object,
    Value,
}

impl<'t> RowMapper<'t> {
    pub(crate) fn new(
        table: &'t Table,
        settings: &Settings,
        mismatched_key: Option<KeyForm>,
    ) -> Self {
        let Settings { on_tombstone, on_unknown_field, .. } = *settings;
        Self { table, on_tombstone, on_unknown_field, saw_unknown_field: false, mismatched_key }
    }

    /// The text of each key column of the row that the record upserts or deletes. `None` if the
    /// record has no valid row.
    pub(crate) fn key_texts(mut self, record: &Record) -> Option<Vec<String>> {
        // The column of an unknown field may have existed when the record was written.
        self.on_unknown_field = OnUnknownField::Ignore;
        let row = self.row(0, record).ok()??;
        let text = |column: &usize| match &row.cells[*column] {
            Cell::Text(text) => Some(String::from_utf8_lossy(text).into_owned()),
            _ => None,
        };
        self.table.key.iter().map(text).collect()
    }

    /// Maps the records to rows. A record that is rejected goes to `rejections`, with the reason.
    pub(crate) fn rows<'a>(
        &mut self,
        records: &'a [Record],
        rejections: &mut Vec<(usize, String)>,
    ) -> impl Iterator<Item = Row<'a>> {
        (0..records.len()).filter_map(|index| {
            self.row(index, &records[index])
                .map_err(|reason| rejections.push((index, reason)))
                .ok()?
        })
    }

    fn row<'a>(&mut self, index: usize, record: &'a Record) -> Result<Option<Row<'a>>, String> {
        let (table, is_deletion) = (self.table, record.value.is_none());
        match self.on_tombstone {
            OnTombstone::Ignore if is_deletion => return Ok(None),
            OnTombstone::Reject if is_deletion => {
                return Err("the record is a tombstone; see `on_tombstone`".into());
            }
            _ => {}
        }
        let mut cells = self.cells(record)?;
        if let Some(key) =
            record.key.as_deref().filter(|_| self.on_tombstone == OnTombstone::Delete)
        {
            let form = if key.starts_with(b"{") { KeyForm::Object } else { KeyForm::Value };
            if !is_deletion {
                self.mismatched_key = (!names_row(table, key, &cells)).then_some(form);
            } else if self.mismatched_key == Some(form)
                || key.starts_with(b"Struct{")
                    && table.parts.iter().all(|(part, _)| *part != Part::Key)
            {
                return Err("the record is a tombstone, and the records' keys do not match their rows' `key` columns, so its key cannot identify \
                     which row to delete. Give records a key that is those columns as JSON, or the one column's value".into());
            }
        }
        if table.key.iter().any(|column| cells[*column] == Cell::Absent) {
            fill_key(table, &mut cells, record.key.as_deref().unwrap_or_default())?;
        }
        if let Some(column) =
            table.key.iter().find(|column| !matches!(cells[**column], Cell::Text(_)))
        {
            return Err(format!(
                "neither the record's value nor its key has the key column {}",
                quote(&table.columns[*column].name)
            ));
        }
        if cells.iter().all(|cell| *cell == Cell::Absent) {
            return Err("the record has no field for any column".into());
        }
        Ok(Some(Row { index, cells, is_deletion }))
    }

    /// The cells that the record's parts and fields fill.
    fn cells<'a>(&mut self, record: &'a Record) -> Result<Vec<Cell<'a>>, String> {
        let Some(value) = &record.value else { return self.cells_as_written(record) };
        let as_written = self.cells_as_written(record);
        // Transforms read a lone surrogate as U+FFFD, and use the last value of a repeated key. A
        // row must do the same.
        let is_json = self.table.parts.iter().all(|(part, column)| {
            *part != Part::Value || self.table.columns[*column].kind == Kind::Json
        });
        if is_json
            && (as_written.is_err() || has_surrogate(value))
            && let Ok(rewritten) = Json::parse(value).and_then(|json| json.to_bytes())
        {
            let mut record = record.clone();
            record.value = Some(rewritten);
            return self
                .cells_as_written(&record)
                .map(|cells| cells.into_iter().map(Cell::into_owned).collect());
        }
        as_written
    }

    fn cells_as_written<'a>(&mut self, record: &'a Record) -> Result<Vec<Cell<'a>>, String> {
        let table = self.table;
        let mut cells = vec![Cell::Absent; table.columns.len()];
        for &(part, column) in &table.parts {
            cells[column] = whole(part, record, table.columns[column].kind)?;
        }
        if let Some(value) = &record.value
            && table.parts.iter().all(|(part, _)| *part != Part::Value)
        {
            self.fill(&mut cells, value, &record.times)?;
        }
        Ok(cells)
    }

    fn fill<'a>(
        &mut self,
        cells: &mut [Cell<'a>],
        value: &'a [u8],
        times: &TimeFields,
    ) -> Result<(), String> {
        let (table, mut guess) = (self.table, 0);
        let filled = each_field(value, |name, json| {
            // Fields usually come in the order of their columns.
            let guessed =
                table.columns.get(guess).filter(|column| column.name == name).map(|_| guess);
            let Some(column) = guessed.or_else(|| table.find(name)) else {
                if table.is_generated(name) {
                    return Ok(());
                }
                self.saw_unknown_field = true;
                return match self.on_unknown_field {
                    OnUnknownField::Ignore => Ok(()),
                    OnUnknownField::Reject => Err(format!(
                        "the table has no column that takes the field {name:?}; see `on_unknown_field`"
                    )),
                };
            };
            if cells[column] != Cell::Absent {
                return Err(format!(
                    "the record has two values for the column {}",
                    quote(&table.columns[column].name)
                ));
            }
            let kind = table.columns[column].kind;
            let time = times.get(name).filter(|_| matches!(kind, Kind::Time(_)));
            cells[column] = match time.and_then(|time| time.to_text(json.parse().ok()?)) {
                Some(time) => text(time.into_bytes().into(), kind),
                None => cell(json, kind),
            }
            .map_err(|cause| format!("the field {name:?} {cause}"))?;
            guess = column + 1;
            Ok(())
        });
        filled.unwrap_or_else(|cause| {
            Err(format!(
                "the value is no JSON object: {cause}. Set `value_column` to store it whole"
            ))
        })
    }
}

fn has_surrogate(json: &[u8]) -> bool {
    json.contains(&b'\\')
        && json.windows(3).any(|escape| matches!(escape, [b'\\', b'u', b'd' | b'D']))
}

/// Whether a tombstone with the record's `key` would delete the row with these cells.
fn names_row(table: &Table, key: &[u8], cells: &[Cell<'_>]) -> bool {
    let mut from_key = vec![Cell::Absent; cells.len()];
    // A tombstone would fill these columns with the same values.
    for (_, column) in
        table.parts.iter().filter(|(part, _)| matches!(part, Part::Key | Part::Topic))
    {
        from_key[*column] = cells[*column].clone();
    }
    let agrees = |cells: (&Cell<'_>, &Cell<'_>)| match cells {
        (Cell::Text(own), Cell::Text(named)) => own.eq_ignore_ascii_case(named),
        (own, _) => *own == Cell::Absent,
    };
    fill_key(table, &mut from_key, key).is_ok()
        && table.key.iter().all(|column| agrees((&cells[*column], &from_key[*column])))
}

/// Fills the missing key columns from the record's key. That key is either an object with a field
/// per column, or the value of the only missing column.
fn fill_key<'a>(table: &Table, cells: &mut [Cell<'a>], key: &'a [u8]) -> Result<(), String> {
    let missing: Vec<_> =
        table.key.iter().copied().filter(|column| cells[*column] == Cell::Absent).collect();
    let mut set = |column: usize, json| {
        cells[column] = cell(json, table.columns[column].kind)
            .map_err(|cause| format!("the record's key {cause}"))?;
        Ok(())
    };
    match (serde_json::from_slice::<&RawValue>(key).map(RawValue::get), &missing[..]) {
        (Ok(json), _) if json.starts_with('{') => {
            let fields = each_field(key, |name, json| {
                table
                    .find(name)
                    .filter(|column| missing.contains(column))
                    .map_or(Ok(()), |column| set(column, json))
            });
            fields.unwrap_or_else(Err)
        }
        (Ok(json), &[column]) if json.starts_with('"') => set(column, json),
        (_, &[column]) if !key.is_empty() => {
            cells[column] = bytes(Some(key), table.columns[column].kind)
                .map_err(|cause| format!("the record's key {cause}"))?;
            Ok(())
        }
        _ => Ok(()),
    }
}

fn whole(part: Part, record: &Record, kind: Kind) -> Result<Cell<'_>, String> {
    let owned = |text: String| Cell::Text(text.into_bytes().into());
    let bytes = |name: &str, part| {
        bytes(part, kind).map_err(|cause| format!("the record's {name} {cause}"))
    };
    Ok(match (part, record.timestamp) {
        (Part::Key, _) => bytes("key", record.key.as_deref())?,
        (Part::Value, _) if kind == Kind::Json => {
            bytes("value", record.value.as_deref().map(without_bom))?
        }
        (Part::Value, _) => bytes("value", record.value.as_deref())?,
        (Part::Topic, _) => bytes("topic", record.topic.as_deref().map(str::as_bytes))?,
        (Part::Timestamp, None) => Cell::Null,
        (Part::Timestamp, Some(millis)) if kind == Kind::Number => owned(millis.to_string()),
        (Part::Timestamp, Some(millis)) => owned(
            Timestamp::from_millisecond(millis)
                .map_err(|_| "the record's timestamp is out of range")?
                .to_string(),
        ),
    })
}

fn bytes(bytes: Option<&[u8]>, kind: Kind) -> Result<Cell<'_>, String> {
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

fn without_bom(json: &[u8]) -> &[u8] {
    json.strip_prefix(b"\xef\xbb\xbf").unwrap_or(json)
}

/// Converts valid JSON to a cell. Numbers keep their digits, and objects keep their text.
fn cell(json: &str, kind: Kind) -> Result<Cell<'_>, String> {
    Ok(match (json.as_bytes().first(), kind) {
        (Some(b'n'), _) => Cell::Null,
        (_, Kind::Json) => Cell::Text(json.as_bytes().into()),
        (Some(b'"'), Kind::Bytes) => {
            let decoded = base64_simd::forgiving_decode_to_vec(&string(json)?)
                .map_err(|_| "is not base64, which a bytea column needs")?;
            hex(&decoded)
        }
        (Some(b'"'), _) => text(string(json)?, kind)?,
        (Some(b'['), Kind::Array | Kind::BytesArray | Kind::JsonArray | Kind::TimeArray(_)) => {
            let mut text = Vec::new();
            array(json, kind, 1, &mut text).map(|()| Cell::Text(text.into()))?
        }
        _ => text(json.as_bytes().into(), kind)?,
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

fn array(json: &str, kind: Kind, depth: usize, text: &mut Vec<u8>) -> Result<(), String> {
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
    text.push(b'{');
    for (index, item) in items.into_iter().map(RawValue::get).enumerate() {
        text.extend((index > 0).then_some(b','));
        if kind != Kind::JsonArray && item.starts_with('[') {
            array(item, kind, depth + 1, text)?;
        } else if let Cell::Text(item) = cell(item, of_items)? {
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

#[derive(Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

/// Calls `visit` with each field's name and JSON, until `visit` fails. The outer error means that
/// `json` is not an object.
fn each_field<'a>(
    json: &'a [u8],
    visit: impl FnMut(&str, &'a str) -> Result<(), String>,
) -> Result<Result<(), String>, String> {
    struct Fields<F>(F);

    impl<'a, F: FnMut(&str, &'a str) -> Result<(), String>> Visitor<'a> for Fields<F> {
        type Value = Result<(), String>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<A: MapAccess<'a>>(mut self, mut map: A) -> Result<Self::Value, A::Error> {
            let mut visited = Ok(());
            while let Some((Name(name), json)) = map.next_entry::<Name<'a>, &RawValue>()? {
                visited = visited.and_then(|()| self.0(&name, json.get()));
            }
            Ok(visited)
        }
    }

    let text = str::from_utf8(without_bom(json)).map_err(|_| "it is not UTF-8")?;
    // The parser's own message would quote a string whole.
    if !text.trim_start().starts_with('{') {
        return Err("it does not begin with `{`".into());
    }
    let mut parser = serde_json::Deserializer::from_str(text);
    let visited =
        parser.deserialize_map(Fields(visit)).and_then(|visited| parser.end().map(|()| visited));
    visited.map_err(|error| error.to_string())
}
