//! Maps a record to the cells of a row, as text. No I/O.

use serde_json::value::RawValue;
use shardgate_api::json::Json;
use shardgate_api::schema::{Schema, Type};
use shardgate_api::{Record, Timestamp};

use crate::rows::cell::{self, Cell};
use crate::rows::fields::{each_field, without_bom};
use crate::settings::{OnTombstone, OnUnknownField, Part, Settings};
use crate::table::name::quote;
use crate::table::plan::MAX_COLUMNS;
use crate::table::sql_type::{Fit, Scalar, SqlType, digits};
use crate::table::{Column, Kind, Table};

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
    evolves: bool,
    infers_columns: bool,
    /// Whether records' keys have chosen the primary key.
    infers_key: bool,
    /// Set once a field needed a new or a wider column, if the table evolves.
    pub needs_change: bool,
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
        let Settings { on_tombstone, on_unknown_field, evolves, .. } = *settings;
        let infers_columns = evolves || settings.creates_tables && !settings.lists_columns;
        Self {
            evolves,
            infers_columns,
            infers_key: settings.creates_tables
                && !settings.lists_columns
                && settings.is_upsert
                && settings.key.is_empty(),
            needs_change: false,
            table,
            on_tombstone,
            on_unknown_field,
            saw_unknown_field: false,
            mismatched_key,
        }
    }

    /// The text of each key column of the row that the record upserts or deletes. `None` if the
    /// record has no valid row.
    pub(crate) fn key_texts(mut self, record: &Record) -> Option<Vec<String>> {
        // The column of an unknown field may have existed when the record was written.
        (self.on_unknown_field, self.evolves) = (OnUnknownField::Ignore, false);
        let row = self.row(0, record).ok()??;
        let text = |column: &usize| match &row.cells[*column] {
            Cell::Text(text) => Some(String::from_utf8_lossy(text).into_owned()),
            _ => None,
        };
        self.table.key.iter().map(text).collect()
    }

    /// Maps the records at `indexes` to rows. A record that is rejected goes to `rejections`, with the
    /// reason.
    pub(crate) fn rows<'a>(
        &mut self,
        records: &'a [Record],
        indexes: &[usize],
        rejections: &mut Vec<(usize, String)>,
    ) -> impl Iterator<Item = Row<'a>> {
        indexes.iter().filter_map(|&index| {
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
        if self.infers_key && record.key.as_deref().is_some_and(|key| is_wider(key, table)) {
            return Err("the record's key has more fields than the table's primary key, so it could replace another key's row. \
                        Change the primary key, or set `key`".into());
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
            self.fill(&mut cells, value, record.annotations.value_schema())?;
        }
        Ok(cells)
    }

    fn cell<'a>(
        &mut self,
        column: &Column,
        json: &'a str,
        field: &Schema,
    ) -> Result<Cell<'a>, String> {
        if field.is_unchanged() {
            return Ok(if self.table.key.is_empty() { Cell::Absent } else { Cell::Unchanged });
        }
        if self.evolves && column.sql_type.fit(json, field.kind()) != Fit::Fits {
            self.needs_change = true;
            return Err(format!(
                "does not fit its {} column, which the server refuses to widen",
                column.sql_type
            ));
        }
        if self.infers_columns
            && column.sql_type.scalar.changes_text(json)
            && !column.sql_type.is_array
        {
            return Err(format!(
                "is a string that its {} column would not keep as it is. Alter the column to `text`",
                column.sql_type
            ));
        }
        if column.kind == Kind::Json && field.may_be_json_text() {
            return cell::from_json(json, column.kind, &Type::Json);
        }
        if let (Type::Decimal { .. }, Scalar::Numeric(Some((_, scale)))) =
            (field.kind(), column.sql_type.scalar)
            && !column.sql_type.is_array
            && json != "null"
            && digits(json).1 > scale.into()
        {
            return Err(format!(
                "has more than the {scale} digits after the point that its column keeps"
            ));
        }
        cell::from_json(json, column.kind, field.kind())
    }

    /// Handles a field that has no column.
    fn skip_unknown(&mut self, name: &str, json: &str, field: &Schema) -> Result<(), String> {
        self.saw_unknown_field = true;
        let has_value = json != "null" && !field.is_unchanged();
        self.needs_change |=
            self.evolves && (has_value || SqlType::of_declared(field.kind()).is_some());
        // A column is created once a value shows its type.
        if self.on_unknown_field == OnUnknownField::Ignore || self.infers_columns && !has_value {
            return Ok(());
        }
        Err(if self.evolves && self.table.columns.len() >= MAX_COLUMNS {
            format!(
                "the sink adds no column for the field {name:?}, because the table has {MAX_COLUMNS} columns"
            )
        } else if self.evolves {
            format!("the field {name:?} has a name that no new column can have")
        } else {
            format!(
                "the table has no column that takes the field {name:?}; see `on_unknown_field` and `evolve`"
            )
        })
    }

    fn fill<'a>(
        &mut self,
        cells: &mut [Cell<'a>],
        value: &'a [u8],
        schema: Option<&Schema>,
    ) -> Result<(), String> {
        let (table, mut guess) = (self.table, 0);
        let filled = each_field(value, |name, json| {
            // Fields usually come in the order of their columns.
            let guessed =
                table.columns.get(guess).filter(|column| column.name == name).map(|_| guess);
            let field = Schema::field_or_unknown(schema, name);
            let Some(column) = guessed.or_else(|| table.find(name)) else {
                if table.is_generated(name) {
                    return Ok(());
                }
                return self.skip_unknown(name, json, field);
            };
            if cells[column] != Cell::Absent {
                return Err(format!(
                    "the record has two values for the column {}",
                    quote(&table.columns[column].name)
                ));
            }
            cells[column] = self
                .cell(&table.columns[column], json, field)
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

/// Whether `key` is an object with more fields than the table has key columns.
fn is_wider(key: &[u8], table: &Table) -> bool {
    let (mut fields, commas) = (0, key.iter().filter(|byte| **byte == b',').count());
    let count = |_: &str, _| {
        fields += 1;
        Ok(())
    };
    commas >= table.key.len() && each_field(key, count).is_ok() && fields > table.key.len()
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
        cells[column] = cell::from_json(json, table.columns[column].kind, &Type::Unknown)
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
            cells[column] = cell::from_bytes(Some(key), table.columns[column].kind)
                .map_err(|cause| format!("the record's key {cause}"))?;
            Ok(())
        }
        _ => Ok(()),
    }
}

fn whole(part: Part, record: &Record, kind: Kind) -> Result<Cell<'_>, String> {
    let owned = |text: String| Cell::Text(text.into_bytes().into());
    let bytes = |name: &str, part| {
        cell::from_bytes(part, kind).map_err(|cause| format!("the record's {name} {cause}"))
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
