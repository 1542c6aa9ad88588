//! Writes records as rows, and isolates the rows that the server refuses.
//!
//! An error undoes everything since the last savepoint. Rows that fail together are therefore
//! retried in smaller runs, in order, until each refused row is alone in its run.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Instant;

use bytes::{Bytes, BytesMut};
use futures_util::future::maybe_done;
use futures_util::{FutureExt, SinkExt};
use shardgate_api::{Error, Record, Result};
use tokio_postgres::Statement;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{Format, IsNull, ToSql, Type, to_sql_checked};
use tracing::warn;

use crate::client::connection::Connection;
use crate::client::errors::refusal;
use crate::client::statement_size::StatementSize;
use crate::rows::mapper::{Cell, KeyForm, Row, RowMapper};
use crate::rows::table::Table;
use crate::settings::Settings;
use crate::table_name::{quote, quote_all};

/// Records are processed in chunks of this many cells, which bounds the memory overhead of a wide
/// table.
const CHUNK_CELLS: usize = 200_000;

/// COPY data is sent in pieces of this size, so that the server processes one piece while the next
/// is built.
const PIECE_BYTES: usize = 32 << 10;

/// This many upserts are sent without waiting for a response. After a refusal, each remaining
/// upsert adds an error to the server's log.
const PIPELINE_DEPTH: usize = 100;

const MAX_STATEMENTS: usize = 200;

/// The columns that a statement names, and whether it deletes.
type Shape = (Vec<usize>, bool);

struct Refused {
    reason: String,
    /// The row's index in its run, if known.
    place: Option<usize>,
    /// The unique index that the row violates, if that is the reason.
    index: Option<String>,
    /// Whether this is a data error that names none of the row's own values, so a column default
    /// may have caused it.
    may_be_of_default: bool,
}

type Rows<'a, 'b> = &'a mut (dyn Iterator<Item = Row<'b>> + Send + 'a);

type Outcome = Result<(), (tokio_postgres::Error, Option<usize>)>;

pub(crate) struct RowWriter {
    settings: Arc<Settings>,
    table: Arc<Table>,
    statements: HashMap<Shape, Statement>,
    action: String,
    copy_size: Arc<StatementSize>,
    /// The value of [`RowMapper::mismatched_key`] after the records so far.
    mismatched_key: Option<KeyForm>,
    has_missed_deletion: bool,
}

impl RowWriter {
    pub(crate) async fn new(
        connection: &Connection,
        settings: Arc<Settings>,
        copy_size: Arc<StatementSize>,
    ) -> Result<Self> {
        let (table, action) =
            (Table::read(connection, &settings).await?, format!("write to {}", settings.table));
        Ok(Self {
            settings,
            table: table.into(),
            statements: HashMap::new(),
            action,
            copy_size,
            mismatched_key: None,
            has_missed_deletion: false,
        })
    }

    /// Returns the index and the reason of each record that is rejected, in order.
    pub(crate) async fn load(
        &mut self,
        connection: &Connection,
        records: &[Record],
    ) -> Result<Vec<(usize, String)>> {
        let (mut rejected, size) = (Vec::new(), CHUNK_CELLS / self.table.columns.len());
        for (number, chunk) in records.chunks(size).enumerate() {
            let rejections = self.load_chunk(connection, chunk).await?;
            rejected.extend(
                rejections.into_iter().map(|(index, reason)| (number * size + index, reason)),
            );
        }
        rejected.sort();
        Ok(rejected)
    }

    /// Writes a chunk, and returns its rejected records. Before rejecting a record, checks whether
    /// the table has changed, and if so tries again with the new columns.
    async fn load_chunk(
        &mut self,
        connection: &Connection,
        records: &[Record],
    ) -> Result<Vec<(usize, String)>> {
        loop {
            let (table, mut rejections) = (Arc::clone(&self.table), Vec::new());
            let mismatched_key = self.mismatched_key;
            let mut mapper = RowMapper::new(&table, &self.settings, mismatched_key);
            // Rows are built as they are sent, so that the server works in parallel.
            if self
                .begin_run(connection, &mut mapper.rows(records, &mut rejections))
                .await?
                .is_none()
            {
                let is_stale = (mapper.saw_unknown_field || !rejections.is_empty())
                    && self.has_changed(connection).await?;
                self.end_run(connection, !is_stale).await?;
                if !is_stale {
                    self.mismatched_key = mapper.mismatched_key;
                    return Ok(rejections);
                }
            } else if !self.has_changed(connection).await? {
                rejections.clear();
                mapper.mismatched_key = mismatched_key;
                let rows: Vec<_> = mapper.rows(records, &mut rejections).collect();
                self.mismatched_key = mapper.mismatched_key;
                rejections.extend(self.isolate_refused(connection, &rows).await?);
                return Ok(rejections);
            }
        }
    }

    /// Writes the rows that the server accepts, and returns the others with their reasons.
    async fn isolate_refused(
        &mut self,
        connection: &Connection,
        rows: &[Row<'_>],
    ) -> Result<Vec<(usize, String)>> {
        let (mut runs, mut rejections, mut in_a_row) = (vec![rows], Vec::new(), 0);
        while let Some(mut run) = runs.pop() {
            // After consecutive refusals, try one row at a time. If all rows are bad, bisecting
            // doubles the work.
            if in_a_row > 1 && run.len() > 1 {
                runs.push(&run[1..]);
                run = &run[..1];
            }
            match (run, self.begin_run(connection, &mut run.iter().cloned()).await?) {
                (_, None) => {
                    self.end_run(connection, true).await?;
                    in_a_row = 0;
                }
                ([only], Some(Refused { reason, index, may_be_of_default, .. })) => {
                    if may_be_of_default {
                        self.check_defaults(connection, only).await?;
                    }
                    self.check_sequences(only, index)?;
                    rejections.push((only.index, reason));
                    in_a_row += 1;
                }
                (_, Some(Refused { place: Some(place), .. })) => {
                    let parts = [&run[place + 1..], &run[place..=place], &run[..place]];
                    runs.extend(parts.into_iter().filter(|part| !part.is_empty()));
                }
                _ => runs.extend([&run[run.len() / 2..], &run[..run.len() / 2]]),
            }
        }
        Ok(rejections)
    }

    /// Fails if the duplicate value in `index` came from a sequence, and not from the row.
    fn check_sequences(&self, row: &Row<'_>, index: Option<String>) -> Result<()> {
        let mut columns = self.table.columns.iter().zip(&row.cells);
        match columns.find(|(column, cell)| {
            index.is_some() && column.serial_index == index && **cell == Cell::Absent
        }) {
            Some((column, _)) => Err(Error::retry(format!(
                "cannot {}: the sequence of the column {} gives values that the table has already. Advance it with setval",
                self.action,
                quote(&column.name)
            ))),
            None => Ok(()),
        }
    }

    /// Fails if a default that the row needs cannot be computed, as when a sequence has outgrown its column.
    async fn check_defaults(&self, connection: &Connection, row: &Row<'_>) -> Result<()> {
        for (column, cell) in self.table.columns.iter().zip(&row.cells) {
            if let (Some(expression), Cell::Absent) = (&column.default_expression, cell) {
                let action = format!("compute the default of the column {}", quote(&column.name));
                let probe = format!(
                    "SAVEPOINT probe; SELECT {expression}; ROLLBACK TO probe; RELEASE probe"
                );
                connection.run(&action, connection.client.batch_execute(&probe)).await?;
            }
        }
        Ok(())
    }

    async fn has_changed(&mut self, connection: &Connection) -> Result<bool> {
        let before = std::mem::replace(
            &mut self.table,
            Table::read(connection, &self.settings).await?.into(),
        );
        if before != self.table {
            self.statements.clear();
        }
        Ok(before != self.table)
    }

    /// Writes all of `rows` or none. Unless a row is refused, the caller must then call
    /// [`end_run`](Self::end_run).
    async fn begin_run(
        &mut self,
        connection: &Connection,
        rows: Rows<'_, '_>,
    ) -> Result<Option<Refused>> {
        connection.run(&self.action, connection.client.batch_execute("SAVEPOINT run")).await?;
        let written = if self.table.key.is_empty() {
            self.insert(connection, rows).await?
        } else {
            self.upsert(connection, rows).await?
        };
        let Err((error, place)) = written else { return Ok(None) };
        let Some(reason) = refusal(&error) else {
            return Err(connection.failed(&self.action, error));
        };
        let repeat =
            error.as_db_error().filter(|error| *error.code() == SqlState::UNIQUE_VIOLATION);
        let index = repeat.and_then(|error| error.constraint()).map(str::to_owned);
        let may_be_of_default = error.as_db_error().is_some_and(|error| {
            let place = error.where_().unwrap_or_default();
            error.code().code().starts_with("22")
                && !place.contains(", column ")
                && !place.contains("parameter $")
        });
        self.end_run(connection, false).await?;
        Ok(Some(Refused { reason, place, index, may_be_of_default }))
    }

    async fn end_run(&self, connection: &Connection, is_kept: bool) -> Result<()> {
        let end = if is_kept { "RELEASE run" } else { "ROLLBACK TO run; RELEASE run" };
        connection.run(&self.action, connection.client.batch_execute(end)).await
    }

    /// Inserts with COPY. A new COPY starts when a row uses a different set of column defaults, or
    /// when the statement size is reached.
    async fn insert(&mut self, connection: &Connection, rows: Rows<'_, '_>) -> Result<Outcome> {
        let columns = self.table.columns.iter().enumerate();
        let optional: Vec<_> =
            columns.filter(|(_, column)| column.has_default).map(|(index, _)| index).collect();
        let mut next = rows.next();
        while let Some(first) = next.take() {
            let (statement, columns) = self.statement(connection, &first).await?;
            let (max_rows, mut sent_rows, started) = (self.copy_size.rows(), 1, Instant::now());
            let copy = async {
                let mut input = pin!(connection.client.copy_in::<_, Bytes>(&statement).await?);
                let mut piece = Vec::with_capacity(2 * PIECE_BYTES);
                write_line(&first, &columns, &mut piece);
                for row in &mut *rows {
                    let differs = |&index: &usize| {
                        (row.cells[index] == Cell::Absent) != (first.cells[index] == Cell::Absent)
                    };
                    if sent_rows == max_rows || optional.iter().any(differs) {
                        next = Some(row);
                        break;
                    }
                    write_line(&row, &columns, &mut piece);
                    sent_rows += 1;
                    if piece.len() >= PIECE_BYTES {
                        let full =
                            std::mem::replace(&mut piece, Vec::with_capacity(2 * PIECE_BYTES));
                        input.send(full.into()).await?;
                    }
                }
                input.feed(piece.into()).await?;
                input.finish().await
            };
            let outcome = connection.attempt(&self.action, copy).await;
            self.copy_size.observe(&self.action, sent_rows, started.elapsed(), &outcome);
            if let Err(error) = outcome? {
                return Ok(Err((error, None)));
            }
        }
        Ok(Ok(()))
    }

    async fn upsert(&mut self, connection: &Connection, rows: Rows<'_, '_>) -> Result<Outcome> {
        let rows: Vec<_> = rows.collect();
        for (number, window) in rows.chunks(PIPELINE_DEPTH).enumerate() {
            let mut statements = Vec::new();
            for row in window {
                statements.push(self.statement(connection, row).await?);
            }
            let mut calls = Vec::new();
            for (row, (statement, columns)) in window.iter().zip(&statements) {
                let cells: Vec<_> = columns.iter().map(|column| &row.cells[*column]).collect();
                let mut call =
                    Box::pin(maybe_done(connection.client.execute_raw(statement, cells)));
                // A call is sent when it is first polled, and the order of a key's rows matters.
                (&mut call).now_or_never();
                calls.push(call);
            }
            for (place, mut call) in calls.into_iter().enumerate() {
                connection.attempt(&self.action, &mut call).await?;
                match call.as_mut().take_output() {
                    Some(Err(error)) => {
                        return Ok(Err((error, Some(number * PIPELINE_DEPTH + place))));
                    }
                    Some(Ok(0)) if window[place].is_deletion => self.note_missed_deletion(),
                    _ => {}
                }
            }
        }
        Ok(Ok(()))
    }

    fn note_missed_deletion(&mut self) {
        if !std::mem::replace(&mut self.has_missed_deletion, true) {
            warn!(
                table = %self.settings.table,
                "a tombstone matches no row. If that is unexpected, check that the records' keys are \
                 their rows' `key` columns. Further misses are not logged"
            );
        }
    }

    /// Returns the statement for rows of this shape, and its columns. A column with a default is
    /// named only if the row has a value for it.
    async fn statement(
        &mut self,
        connection: &Connection,
        row: &Row<'_>,
    ) -> Result<(Statement, Vec<usize>)> {
        let is_named = |index: &usize| {
            !self.table.columns[*index].has_default || row.cells[*index] != Cell::Absent
        };
        let columns = if row.is_deletion {
            self.table.key.clone()
        } else {
            (0..row.cells.len()).filter(is_named).collect()
        };
        let shape = (columns, row.is_deletion);
        if let Some(statement) = self.statements.get(&shape) {
            return Ok((statement.clone(), shape.0));
        }
        let statement =
            connection.run(&self.action, connection.client.prepare(&self.sql(&shape))).await?;
        if self.statements.len() >= MAX_STATEMENTS {
            self.statements.clear();
        }
        self.statements.insert(shape.clone(), statement.clone());
        Ok((statement, shape.0))
    }

    fn sql(&self, (columns, is_deletion): &Shape) -> String {
        let (table, name) =
            (&self.settings.table, |index: &usize| &self.table.columns[*index].name);
        let names = quote_all(columns.iter().map(name));
        let places =
            (1..=columns.len()).map(|number| format!("${number}")).collect::<Vec<_>>().join(", ");
        if self.table.key.is_empty() {
            return format!("COPY {table} ({names}) FROM STDIN");
        }
        if *is_deletion {
            return format!("DELETE FROM {table} WHERE ({names}) = ({places})");
        }
        let others = columns.iter().filter(|column| {
            !self.table.key.contains(column) && !self.table.columns[**column].is_fixed
        });
        let changes: Vec<_> =
            others.map(|column| format!("{0} = excluded.{0}", quote(name(column)))).collect();
        let change = if changes.is_empty() {
            "NOTHING".into()
        } else {
            format!("UPDATE SET {}", changes.join(", "))
        };
        let key = quote_all(self.table.key.iter().map(name));
        format!(
            "INSERT INTO {table} ({names}) OVERRIDING SYSTEM VALUE VALUES ({places}) ON CONFLICT ({key}) DO {change}"
        )
    }
}

/// Appends the row in COPY's text format.
fn write_line(row: &Row<'_>, columns: &[usize], line: &mut Vec<u8>) {
    for (place, column) in columns.iter().enumerate() {
        line.extend((place > 0).then_some(b'\t'));
        let Cell::Text(text) = &row.cells[*column] else {
            line.extend_from_slice(b"\\N");
            continue;
        };
        // A fold has no early exit, so the compiler can vectorize it.
        if !text.iter().fold(false, |found, byte| found | (*byte < b' ') | (*byte == b'\\')) {
            line.extend_from_slice(text);
            continue;
        }
        for byte in text.iter() {
            match byte {
                b'\\' => line.extend_from_slice(b"\\\\"),
                b'\t' => line.extend_from_slice(b"\\t"),
                b'\n' => line.extend_from_slice(b"\\n"),
                b'\r' => line.extend_from_slice(b"\\r"),
                other => line.push(*other),
            }
        }
    }
    line.push(b'\n');
}

/// Sends a cell in text format, so the server parses it in the same way as COPY data.
impl ToSql for Cell<'_> {
    fn to_sql(
        &self,
        _: &Type,
        out: &mut BytesMut,
    ) -> Result<IsNull, Box<dyn std::error::Error + Sync + Send>> {
        let Self::Text(text) = self else { return Ok(IsNull::Yes) };
        out.extend_from_slice(text);
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    fn encode_format(&self, _: &Type) -> Format {
        Format::Text
    }

    to_sql_checked!();
}
