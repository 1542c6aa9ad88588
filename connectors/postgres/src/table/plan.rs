//! Finds the columns that records need. No I/O.

use std::collections::{HashMap, HashSet};

use shardgate_api::schema::{Schema, Type};
use shardgate_api::{Error, Record, Result};

use super::name::{check_identifier, quote};
use super::sql_type::{Fit, Scalar, SqlType};
use super::{Table, as_in_catalog};
use crate::rows::fields::each_field;
use crate::settings::{Part, Settings};

/// Records can add columns until a table has this many. PostgreSQL allows 1,600.
pub(crate) const MAX_COLUMNS: usize = 1000;

/// PostgreSQL's limit.
const MAX_KEY_COLUMNS: usize = 32;

/// Every table has these already.
const SYSTEM_COLUMNS: [&str; 6] = ["tableoid", "xmin", "cmin", "xmax", "cmax", "ctid"];

/// A column to add, or to give a wider type.
#[derive(Clone)]
pub(crate) struct Change {
    pub name: String,
    pub sql_type: SqlType,
    /// The field of a new column. `None` if the column exists.
    pub field: Option<Schema>,
    /// Whether a declared type needs the change, and not only an undeclared value.
    pub is_declared: bool,
}

#[derive(Clone)]
pub(crate) struct Plan<'a> {
    settings: &'a Settings,
    /// `None` if the table does not exist yet.
    table: Option<&'a Table>,
    pub changes: Vec<Change>,
    /// The index of each change, by its column's name in lower case.
    by_name: HashMap<String, usize>,
}

impl<'a> Plan<'a> {
    /// Fails if a field has a declared type that its column cannot take on without a loss.
    pub(crate) fn new<'r>(
        settings: &'a Settings,
        table: Option<&'a Table>,
        records: impl Iterator<Item = &'r Record>,
    ) -> Result<Self> {
        let mut plan = Self { settings, table, changes: Vec::new(), by_name: HashMap::new() };
        if settings.parts.iter().any(|(part, _)| *part == Part::Value) {
            return Ok(plan);
        }
        for record in records {
            let Some(value) = &record.value else { continue };
            let schema = record.annotations.value_schema();
            // A value that is no object is rejected later.
            if let Ok(Err(conflict)) = each_field(value, |name, json| {
                plan.note(name, json, Schema::field_or_unknown(schema, name))
            }) {
                return Err(Error::fail(conflict));
            }
        }
        Ok(plan)
    }

    fn has(&self, name: &str) -> bool {
        self.by_name.contains_key(&as_in_catalog(name).to_lowercase())
    }

    /// Takes account of one field.
    fn note(&mut self, name: &str, json: &str, field: &Schema) -> Result<(), String> {
        let column = self.table.and_then(|table| Some(&table.columns[table.find(name)?]));
        let name = column.map_or_else(
            || as_in_catalog(&self.settings.folded(name)).to_owned(),
            |column| column.name.clone(),
        );
        let planned = self.by_name.get(&name.to_lowercase()).copied();
        let current = planned
            .map(|index| self.changes[index].sql_type)
            .or(column.map(|column| column.sql_type));
        // A placeholder shows only the type that is declared.
        let json = if field.is_unchanged() { "null" } else { json };
        let is_declared = *field.kind() != Type::Unknown;
        let Some(current) = current else {
            let needed = SqlType::of_declared(field.kind()).or_else(|| SqlType::of_json(json));
            if let Some(sql_type) = needed.filter(|_| self.may_add(&name)) {
                self.push(Change { name, sql_type, field: Some(field.clone()), is_declared });
            }
            return Ok(());
        };
        match (current.fit(json, field.kind()), planned) {
            (Fit::Widen(wider), Some(index)) => {
                self.changes[index].sql_type = wider;
                self.changes[index].is_declared |= is_declared;
            }
            (Fit::Widen(sql_type), None) => {
                self.push(Change { name, sql_type, field: None, is_declared })
            }
            (Fit::Conflict, _) if self.settings.evolves => {
                return Err(format!(
                    "the column {} has the type {current}, and its field has become {}. Changing the column could lose data, \
                     so the sink leaves that to you. Alter or rename the column, or convert the field with `cast`",
                    quote(&name),
                    field.kind().description(),
                ));
            }
            _ => {}
        }
        Ok(())
    }

    fn may_add(&self, name: &str) -> bool {
        let existing = self.table.map_or(0, |table| table.columns.len());
        existing + self.changes.iter().filter(|change| change.field.is_some()).count() < MAX_COLUMNS
            && check_identifier(name).is_ok()
            && !SYSTEM_COLUMNS.contains(&name)
            && self.table.is_none_or(|table| !table.is_generated(name))
            && self.settings.parts.iter().all(|(_, column)| !column.eq_ignore_ascii_case(name))
    }

    fn push(&mut self, change: Change) {
        self.by_name.insert(change.name.to_lowercase(), self.changes.len());
        self.changes.push(change);
    }

    /// Returns the primary key of a new table, and adds the columns that only the key of `record` has. If
    /// the record gives no usable key, the plan stays as it is.
    pub(crate) fn primary_key(&mut self, record: &Record) -> Option<Vec<String>> {
        let mut extended = self.clone();
        let key = extended.add_key(record);
        let exists = |column: &String| {
            extended.has(column) || self.settings.columns.iter().any(|(own, _)| own == column)
        };
        let is_usable = (1..=MAX_KEY_COLUMNS).contains(&key.len())
            && key.iter().all(exists)
            && HashSet::<&String>::from_iter(&key).len() == key.len();
        is_usable.then(|| {
            *self = extended;
            key
        })
    }

    fn add_key(&mut self, record: &Record) -> Vec<String> {
        let (mut key, schema) = (self.settings.key.clone(), record.annotations.key_schema());
        let (is_given, bytes) = (!key.is_empty(), record.key.as_deref().unwrap_or_default());
        let _ = each_field(bytes, |name, json| {
            let is_key = !is_given || key.iter().any(|column| column.eq_ignore_ascii_case(name));
            key.extend((!is_given).then(|| name.to_owned()));
            if is_key && !self.has(name) {
                self.note(name, json, Schema::field_or_unknown(schema, name))
            } else {
                Ok(())
            }
        });
        if let [only] = &key[..]
            && !self.has(only)
            && !bytes.is_empty()
            && !bytes.starts_with(b"{")
        {
            let text = Schema::new(Type::String);
            let field = schema.filter(|schema| {
                SqlType::of_declared(schema.kind()).is_some_and(|own| own.scalar != Scalar::Json)
            });
            let _ = self.note(only, "null", field.unwrap_or(&text));
        }
        let as_created = |name: String| match self.by_name.get(&as_in_catalog(&name).to_lowercase())
        {
            Some(index) => self.changes[*index].name.clone(),
            None => name,
        };
        key.into_iter().map(as_created).collect()
    }
}
