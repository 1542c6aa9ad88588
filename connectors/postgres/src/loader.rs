//! Writes records as rows, and finds those that the server refuses.
//!
//! An error undoes all since the last savepoint. So rows that fail together are tried again in
//! smaller runs, in order, until each refused one stands alone.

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

use crate::config::Settings;
use crate::connection::Connection;
use crate::errors::refusal;
use crate::row::{Cell, KeyForm, Row, Rules};
use crate::statement_size::StatementSize;
use crate::table::{Table, quote, quote_all};

/// Records are taken in chunks of this many cells, which bounds what a wide table adds to them.
const CHUNK_CELLS: usize = 200_000;

/// COPY's data is sent in pieces of this size, so that the server works on one while we make the next.
const PIECE_BYTES: usize = 32 << 10;

/// Upserts are sent this many at a time. Each one after a refusal is an error in the server's log.
const PIPELINE: usize = 100;

const MOST_STATEMENTS: usize = 200;

/// The columns that a statement names, and whether it deletes.
type Shape = (Vec<usize>, bool);

struct Refused {
    reason: String,
    /// The row's place in its run, if that is known.
    place: Option<usize>,
    /// The unique index that has the row's value already, if that is the reason.
    index: Option<String>,
    /// Whether it is a data error that names none of the row's own values.
    may_be_of_default: bool,
}

type Rows<'a, 'b> = &'a mut (dyn Iterator<Item = Row<'b>> + Send + 'a);

type Outcome = Result<(), (tokio_postgres::Error, Option<usize>)>;

pub(crate) struct Loader {
    settings: Arc<Settings>,
    table: Arc<Table>,
    statements: HashMap<Shape, Statement>,
    action: String,
    copy_size: Arc<StatementSize>,
    /// As in [`Rules`], after the records so far.
    mismatched_key: Option<KeyForm>,
    has_missed_deletion: bool,
}

impl Loader {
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
            let faults = self.load_chunk(connection, chunk).await?;
            rejected
                .extend(faults.into_iter().map(|(index, reason)| (number * size + index, reason)));
        }
        rejected.sort();
        Ok(rejected)
    }

    /// No record is blamed for what a change of the table has mended.
    async fn load_chunk(
        &mut self,
        connection: &Connection,
        records: &[Record],
    ) -> Result<Vec<(usize, String)>> {
        loop {
            let (table, mut faults) = (Arc::clone(&self.table), Vec::new());
            let mismatched_key = self.mismatched_key;
            let mut rules = Rules::new(&table, &self.settings, mismatched_key);
            // Rows are made as they are sent, so that the server works meanwhile.
            if self.begin_run(connection, &mut rules.rows(records, &mut faults)).await?.is_none() {
                let is_stale = (rules.has_met_unknown || !faults.is_empty())
                    && self.has_changed(connection).await?;
                self.end_run(connection, !is_stale).await?;
                if !is_stale {
                    self.mismatched_key = rules.mismatched_key;
                    return Ok(faults);
                }
            } else if !self.has_changed(connection).await? {
                faults.clear();
                rules.mismatched_key = mismatched_key;
                let rows: Vec<_> = rules.rows(records, &mut faults).collect();
                self.mismatched_key = rules.mismatched_key;
                faults.extend(self.sift(connection, &rows).await?);
                return Ok(faults);
            }
        }
    }

    /// Writes those of `rows` that the server takes, and returns the others.
    async fn sift(
        &mut self,
        connection: &Connection,
        rows: &[Row<'_>],
    ) -> Result<Vec<(usize, String)>> {
        let (mut runs, mut faults, mut in_a_row) = (vec![rows], Vec::new(), 0);
        while let Some(mut run) = runs.pop() {
            // Where all are bad, halving would double the work.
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
                    faults.push((only.index, reason));
                    in_a_row += 1;
                }
                (_, Some(Refused { place: Some(place), .. })) => {
                    let parts = [&run[place + 1..], &run[place..=place], &run[..place]];
                    runs.extend(parts.into_iter().filter(|part| !part.is_empty()));
                }
                _ => runs.extend([&run[run.len() / 2..], &run[..run.len() / 2]]),
            }
        }
        Ok(faults)
    }

    /// Fails if the value that `index` has refused came from a sequence, and not from the row.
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

    /// Writes all of `rows` or none. Unless one is refused, [`end_run`](Self::end_run) must follow.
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
        let reason = refusal(&error).ok_or_else(|| connection.failed(&self.action, &error))?;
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

    /// Each COPY takes rows that leave the same defaults out, up to the size that fits the timeout.
    async fn insert(&mut self, connection: &Connection, rows: Rows<'_, '_>) -> Result<Outcome> {
        let columns = self.table.columns.iter().enumerate();
        let optional: Vec<_> =
            columns.filter(|(_, column)| column.has_default).map(|(index, _)| index).collect();
        let mut next = rows.next();
        while let Some(first) = next.take() {
            let (statement, columns) = self.statement(connection, &first).await?;
            let (most_rows, mut sent_rows, started) = (self.copy_size.rows(), 1, Instant::now());
            let copy = async {
                let mut input = pin!(connection.client.copy_in::<_, Bytes>(&statement).await?);
                let mut piece = Vec::with_capacity(2 * PIECE_BYTES);
                write_line(&first, &columns, &mut piece);
                for row in &mut *rows {
                    let differs = |&index: &usize| {
                        (row.cells[index] == Cell::Absent) != (first.cells[index] == Cell::Absent)
                    };
                    if sent_rows == most_rows || optional.iter().any(differs) {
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
        for (number, window) in rows.chunks(PIPELINE).enumerate() {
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
                    Some(Err(error)) => return Ok(Err((error, Some(number * PIPELINE + place)))),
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
                 their rows' `key` columns. Further ones are not logged"
            );
        }
    }

    /// The statement for rows like this one, and its columns. One with a default is named only if the row has it.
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
        if self.statements.len() >= MOST_STATEMENTS {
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

/// In COPY's text format.
fn write_line(row: &Row<'_>, columns: &[usize], line: &mut Vec<u8>) {
    for (place, column) in columns.iter().enumerate() {
        line.extend((place > 0).then_some(b'\t'));
        let Cell::Text(text) = &row.cells[*column] else {
            line.extend_from_slice(b"\\N");
            continue;
        };
        // Without an early exit, this is done many bytes at a time.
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

/// As text, which the server reads as COPY's is read.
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
