//! The SQL that writes rows, and a cache of prepared statements.

use std::collections::HashMap;

use shardgate_api::Result;
use tokio_postgres::Statement;

use super::Session;
use crate::rows::cell::Cell;
use crate::rows::mapper::Row;
use crate::table::Table;
use crate::table::name::{quote, quote_all};

const MAX_STATEMENTS: usize = 200;

pub(super) type Statements = HashMap<String, Statement>;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Verb {
    /// Inserts a row, or replaces the row with its key if the table has one.
    Write,
    /// Changes a row that must exist, because some of its columns stay as they are.
    Update,
    Delete,
}

/// What a statement does, and the columns that it names. Rows of one shape can share a statement.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Shape {
    pub verb: Verb,
    pub columns: Vec<usize>,
}

impl Shape {
    /// A column with a default is named only if the row has a value for it.
    pub(super) fn of(row: &Row<'_>, table: &Table) -> Self {
        if row.is_deletion {
            return Self { verb: Verb::Delete, columns: table.key.clone() };
        }
        let verb = if row.cells.contains(&Cell::Unchanged) { Verb::Update } else { Verb::Write };
        Self { verb, columns: named_columns(row, table).collect() }
    }

    pub(super) fn is_of(&self, row: &Row<'_>, table: &Table) -> bool {
        match self.verb {
            Verb::Delete => row.is_deletion,
            verb => {
                !row.is_deletion
                    && row.cells.contains(&Cell::Unchanged) == (verb == Verb::Update)
                    && named_columns(row, table).eq(self.columns.iter().copied())
            }
        }
    }

    pub(super) fn names(&self, table: &Table) -> String {
        quote_all(self.columns.iter().map(|column| &table.columns[*column].name))
    }

    /// `value` gives the expression for a column, and `source` the table that those expressions read.
    pub(super) fn sql(
        &self,
        table: &Table,
        value: impl Fn(usize) -> String,
        source: Option<&str>,
    ) -> String {
        let (name, column_name) = (&table.name, |column: usize| quote(&table.columns[column].name));
        let list = |items: &mut dyn Iterator<Item = String>| items.collect::<Vec<_>>().join(", ");
        let clause =
            |word: &str| source.map(|source| format!("{word} {source}")).unwrap_or_default();
        let matches: Vec<_> = table
            .key
            .iter()
            .map(|key| format!("t.{} = {}", column_name(*key), value(*key)))
            .collect();
        let changed = self
            .columns
            .iter()
            .copied()
            .filter(|column| !table.key.contains(column) && !table.columns[*column].is_fixed);
        match self.verb {
            Verb::Delete => {
                format!("DELETE FROM {name} t {} WHERE {}", clause("USING"), matches.join(" AND "))
            }
            Verb::Update => {
                let mut changes = list(
                    &mut changed
                        .map(|column| format!("{} = {}", column_name(column), value(column))),
                );
                if changes.is_empty() {
                    changes = format!("{0} = t.{0}", column_name(table.key[0]));
                }
                format!(
                    "UPDATE {name} t SET {changes} {} WHERE {}",
                    clause("FROM"),
                    matches.join(" AND ")
                )
            }
            Verb::Write => {
                let values = list(&mut self.columns.iter().map(|column| value(*column)));
                let rows = source.map_or_else(
                    || format!("VALUES ({values})"),
                    |source| format!("SELECT {values} FROM {source}"),
                );
                let insert = format!(
                    "INSERT INTO {name} AS t ({}) OVERRIDING SYSTEM VALUE {rows}",
                    self.names(table)
                );
                let key = list(&mut table.key.iter().map(|column| column_name(*column)));
                match &*list(
                    &mut changed.map(|column| format!("{0} = excluded.{0}", column_name(column))),
                ) {
                    _ if key.is_empty() => insert,
                    "" => format!("{insert} ON CONFLICT ({key}) DO NOTHING"),
                    changes => format!("{insert} ON CONFLICT ({key}) DO UPDATE SET {changes}"),
                }
            }
        }
    }
}

fn named_columns(row: &Row<'_>, table: &Table) -> impl Iterator<Item = usize> {
    (0..row.cells.len()).filter(|&index| match row.cells[index] {
        Cell::Absent => !table.columns[index].has_default,
        Cell::Unchanged => false,
        Cell::Null | Cell::Text(_) => true,
    })
}

impl Session<'_> {
    pub(super) async fn prepare(&mut self, sql: String) -> Result<Statement> {
        if let Some(statement) = self.statements.get(&sql) {
            return Ok(statement.clone());
        }
        let statement =
            self.connection.run(&self.action, self.connection.client.prepare(&sql)).await?;
        if self.statements.len() >= MAX_STATEMENTS {
            self.statements.clear();
        }
        self.statements.insert(sql, statement.clone());
        Ok(statement)
    }
}
