//! Writes a batch of records to their tables.
//!
//! A batch is first sent in bulk. If the server refuses a row, or a table must change, the caller undoes the
//! attempt. The next attempt goes row by row, and finds the refused rows.

mod copy;
mod new_keys;
mod row_by_row;
mod statements;
mod upsert;

use std::collections::HashMap;
use std::sync::Arc;

use shardgate_api::{Error, Record, Result};
use tokio_postgres::error::SqlState;
use tracing::{info, warn};

use self::new_keys::CopyBackoff;
use self::statements::Statements;
use crate::client::connection::Connection;
use crate::client::errors::may_be_of_row;
use crate::client::statement_size::StatementSize;
use crate::rows::mapper::{KeyForm, RowMapper};
use crate::settings::{OnTombstone, OnTruncate, Part, Settings};
use crate::table::name::{TableName, quote};
use crate::table::{Table, ddl};

/// Records are processed in chunks of this many cells, which bounds the memory overhead of a wide
/// table.
const CHUNK_CELLS: usize = 200_000;

/// The cache of tables is emptied at this size.
const MAX_CACHED_TABLES: usize = 1000;

/// The index and the reason of each rejected record.
pub(crate) type Rejections = Vec<(usize, String)>;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Method {
    Bulk,
    /// Reads each table's columns again, changes them if necessary, and isolates refused rows.
    RowByRow,
}

/// Why an attempt has ended early. The caller must undo what it has written.
pub(crate) enum Stop {
    /// COPY was refused, so the next bulk attempt upserts.
    NeedsUpsert,
    NeedsRowByRow,
    Failed(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// What the statements for one table need.
struct Session<'a> {
    connection: &'a Connection,
    table: &'a Table,
    statements: &'a mut Statements,
    size: &'a StatementSize,
    /// For error messages.
    action: String,
}

impl Session<'_> {
    /// Classifies the error of a bulk statement.
    fn stop(&self, error: tokio_postgres::Error) -> Stop {
        if may_be_of_row(&error) {
            Stop::NeedsRowByRow
        } else {
            self.connection.failed(&self.action, error).into()
        }
    }
}

/// The result of an attempt.
#[derive(Default)]
pub(crate) struct Written {
    /// In order.
    pub rejections: Rejections,
    /// Whether the transaction now locks a whole table, which also blocks its readers.
    pub locks_table: bool,
    /// The new value of [`RowMapper::mismatched_key`] for each table that was written to.
    mismatched_keys: HashMap<TableName, Option<KeyForm>>,
}

pub(crate) struct RowWriter {
    settings: Arc<Settings>,
    /// The schema of a template's tables.
    schema: String,
    is_replay: bool,
    tables: HashMap<TableName, Arc<Table>>,
    mismatched_keys: HashMap<TableName, Option<KeyForm>>,
    copy_backoffs: HashMap<TableName, CopyBackoff>,
    statements: Statements,
    size: Arc<StatementSize>,
    /// Whether a deletion was seen. If the first ones match no row, their keys may have the wrong form.
    has_seen_deletion: bool,
}

impl RowWriter {
    pub(crate) async fn new(
        connection: &Connection,
        settings: Arc<Settings>,
        schema: String,
        size: Arc<StatementSize>,
        is_replay: bool,
    ) -> Result<Self> {
        let mut writer = Self {
            settings: Arc::clone(&settings),
            schema,
            is_replay,
            tables: HashMap::new(),
            mismatched_keys: HashMap::new(),
            copy_backoffs: HashMap::new(),
            statements: Statements::default(),
            size,
            has_seen_deletion: false,
        };
        if let Some(name) = settings.table.fixed() {
            writer.table(connection, name).await?;
        }
        Ok(writer)
    }

    /// Must be called after an attempt was undone, because that may have undone changes to tables.
    pub(crate) fn forget_tables(&mut self) {
        self.tables.clear();
    }

    /// Returns `None` if the table does not exist and may be created.
    async fn table(
        &mut self,
        connection: &Connection,
        name: &TableName,
    ) -> Result<Option<Arc<Table>>> {
        if let Some(table) = self.tables.get(name) {
            return Ok(Some(Arc::clone(table)));
        }
        let Some(table) = Table::read(connection, &self.settings, name).await? else {
            return if self.settings.creates_tables { Ok(None) } else { Err(name.missing()) };
        };
        name.require_logged(connection).await?;
        if self.tables.len() >= MAX_CACHED_TABLES {
            (self.tables, self.mismatched_keys) = Default::default();
        }
        Ok(Some(Arc::clone(self.tables.entry(name.clone()).or_insert(table.into()))))
    }

    async fn read_again(
        &mut self,
        connection: &Connection,
        name: &TableName,
    ) -> Result<Option<Arc<Table>>> {
        self.tables.remove(name);
        self.table(connection, name).await
    }

    pub(crate) async fn attempt(
        &mut self,
        connection: &Connection,
        records: &[Record],
        method: Method,
    ) -> Result<Written, Stop> {
        let mut written = Written::default();
        for (name, indexes) in self.group(connection, records, &mut written.rejections).await? {
            let mut table = self.table(connection, &name).await?;
            if method == Method::RowByRow || table.is_none() {
                table = self
                    .prepare(connection, &name, records, &indexes, method, &mut written)
                    .await?;
            }
            let Some(table) = table else { continue };
            for run in indexes.split_inclusive(|index| records[*index].annotations.is_truncate()) {
                let truncate =
                    run.last().filter(|index| records[**index].annotations.is_truncate());
                let rows = &run[..run.len() - usize::from(truncate.is_some())];
                for chunk in rows.chunks(CHUNK_CELLS / table.columns.len().max(1)) {
                    self.write_chunk(connection, &table, records, chunk, method, &mut written)
                        .await?;
                }
                if let Some(&index) = truncate {
                    self.truncate(connection, &table, index, &records[index], &mut written).await?;
                }
            }
        }
        self.mismatched_keys.extend(written.mismatched_keys.drain());
        written.rejections.sort();
        Ok(written)
    }

    /// Divides the records among their tables. If any table has a trigger or a foreign key, the records
    /// stay in order across tables.
    async fn group(
        &mut self,
        connection: &Connection,
        records: &[Record],
        rejections: &mut Rejections,
    ) -> Result<Vec<(TableName, Vec<usize>)>> {
        if let Some(name) = self.settings.table.fixed() {
            return Ok(vec![(name.clone(), (0..records.len()).collect())]);
        }
        let (mut runs, mut start) = (Vec::new(), 0);
        for run in records.chunk_by(|one, next| one.topic == next.topic) {
            let indexes = start..start + run.len();
            start = indexes.end;
            match self.settings.table_for(run[0].topic.as_deref().unwrap_or_default(), &self.schema)
            {
                Ok(name) => runs.push((name, indexes.collect())),
                Err(reason) => rejections.extend(indexes.map(|index| (index, reason.clone()))),
            }
        }
        let (mut groups, mut places) = (Vec::<(TableName, Vec<usize>)>::new(), HashMap::new());
        for (name, indexes) in &runs {
            let place = *places.entry(name).or_insert(groups.len());
            if place == groups.len() {
                if self.table(connection, name).await?.is_some_and(|table| table.has_triggers) {
                    return Ok(runs);
                }
                groups.push((name.clone(), Vec::new()));
            }
            groups[place].1.extend(indexes);
        }
        Ok(groups)
    }

    /// Creates or alters the table for the records at `indexes`. Returns `None` if no table can be made
    /// for them, and rejects them then.
    async fn prepare(
        &mut self,
        connection: &Connection,
        name: &TableName,
        records: &[Record],
        indexes: &[usize],
        method: Method,
        written: &mut Written,
    ) -> Result<Option<Arc<Table>>, Stop> {
        if method == Method::Bulk {
            return Err(Stop::NeedsRowByRow);
        }
        let settings = Arc::clone(&self.settings);
        let with_values: Vec<_> = indexes
            .iter()
            .map(|index| &records[*index])
            .filter(|record| record.value.is_some())
            .collect();
        let mut table = self.table(connection, name).await?;
        if table.is_none() {
            let created = if with_values.is_empty() {
                Err(String::new())
            } else {
                ddl::create(connection, &settings, name, &with_values).await?
            };
            if let Err(reason) = created {
                let reason = |record: &Record| match record.value {
                    Some(_) => Some(reason.clone()),
                    // There is no row to delete.
                    None if settings.on_tombstone != OnTombstone::Reject => None,
                    None => Some("the record is a tombstone; see `on_tombstone`".into()),
                };
                written.rejections.extend(
                    indexes.iter().filter_map(|&index| Some((index, reason(&records[index])?))),
                );
                return Ok(None);
            }
            (table, written.locks_table) = (self.table(connection, name).await?, true);
        }
        if let Some(old) = table.as_ref().filter(|_| settings.evolves)
            && ddl::evolve(connection, &settings, old, &with_values).await?
        {
            (table, written.locks_table) = (self.read_again(connection, name).await?, true);
        }
        Ok(Some(table.ok_or_else(|| name.missing())?))
    }

    async fn write_chunk(
        &mut self,
        connection: &Connection,
        table: &Table,
        records: &[Record],
        indexes: &[usize],
        method: Method,
        written: &mut Written,
    ) -> Result<(), Stop> {
        let mismatched_key =
            written.mismatched_keys.get(&table.name).or(self.mismatched_keys.get(&table.name));
        let mut mapper = RowMapper::new(table, &self.settings, mismatched_key.copied().flatten());
        let action = format!("write to {}", table.name);
        let mut session = Session {
            connection,
            table,
            statements: &mut self.statements,
            size: &self.size,
            action,
        };
        let (mut unmapped, mut has_deleted) = (Vec::new(), None);
        if method == Method::RowByRow {
            let rows: Vec<_> = mapper.rows(records, indexes, &mut unmapped).collect();
            written.rejections.extend(session.write_row_by_row(&rows).await?);
        } else if table.key.is_empty() {
            session.copy(&mut mapper.rows(records, indexes, &mut unmapped)).await?;
        } else {
            let backoff = self.copy_backoffs.entry(table.name.clone()).or_default();
            let (mut mapped, mut first) = (mapper.rows(records, indexes, &mut unmapped), None);
            if table.copy_detects_old_keys && backoff.allows(indexes.len()) {
                first = session.copy_new_keys(&mut mapped, backoff).await?;
            }
            has_deleted = session.upsert(first.into_iter().chain(mapped)).await?;
        }
        // Before a field is dropped or a record is rejected, look whether someone has changed the table.
        let may_be_stale = mapper.saw_unknown_field || !unmapped.is_empty();
        if method == Method::Bulk
            && (mapper.needs_change
                || may_be_stale
                    && Table::read(connection, &self.settings, &table.name).await?.as_ref()
                        != Some(table))
        {
            return Err(Stop::NeedsRowByRow);
        }
        written.mismatched_keys.insert(table.name.clone(), mapper.mismatched_key);
        written.rejections.append(&mut unmapped);
        if has_deleted.is_some()
            && !std::mem::replace(&mut self.has_seen_deletion, true)
            && has_deleted == Some(false)
        {
            warn!(
                table = %table.name,
                "a tombstone matches no row. If that is unexpected, check that the records' keys are \
                 their rows' `key` columns. Further misses are not logged"
            );
        }
        Ok(())
    }

    async fn truncate(
        &self,
        connection: &Connection,
        table: &Table,
        index: usize,
        record: &Record,
        written: &mut Written,
    ) -> Result<()> {
        let refusal = match self.settings.on_truncate {
            OnTruncate::Ignore => return Ok(()),
            OnTruncate::Reject => Some("the record truncates its table; see `on_truncate`"),
            OnTruncate::Truncate => self.is_replay.then_some(
                "the record truncates its table, which in a replay would delete newer rows",
            ),
        };
        if let Some(reason) = refusal {
            written.rejections.push((index, reason.into()));
            return Ok(());
        }
        let (client, name, action) =
            (&connection.client, &table.name, format!("truncate {}", table.name));
        match table.parts.iter().find(|(part, _)| *part == Part::Topic) {
            Some((_, column)) => {
                let delete = format!(
                    "DELETE FROM {name} WHERE {}::text = $1",
                    quote(&table.columns[*column].name)
                );
                connection
                    .run(&action, client.execute(&delete, &[&record.topic.as_deref()]))
                    .await?;
            }
            // TRUNCATE refuses a table that a foreign key refers to.
            None => {
                let verb = if table.has_triggers { "DELETE FROM" } else { "TRUNCATE" };
                let statement = format!("{verb} {name}");
                let done = connection.attempt(&action, client.batch_execute(&statement)).await?;
                done.map_err(|error| {
                    let is_referred_to = error.code() == Some(&SqlState::FOREIGN_KEY_VIOLATION);
                    let advice = if is_referred_to {
                        " until you drop the foreign key or give it ON DELETE CASCADE"
                    } else {
                        ""
                    };
                    connection.failed(&format!("{action}{advice}"), error)
                })?;
            }
        }
        info!(table = %name, "truncating a table");
        written.locks_table = true;
        Ok(())
    }
}
