//! Inserts rows with COPY.

use std::pin::pin;
use std::time::Instant;

use bytes::Bytes;
use futures_util::SinkExt;
use shardgate_api::Result;

use super::statements::Shape;
use super::{Session, Stop};
use crate::rows::cell::Cell;
use crate::rows::mapper::Row;
use crate::table::name::quote;

/// COPY data is sent in pieces of this size, so that the server processes one piece while the next
/// is built.
const PIECE_BYTES: usize = 32 << 10;

type Rows<'a, 'b> = &'a mut (dyn Iterator<Item = Row<'b>> + Send + 'a);

impl Session<'_> {
    /// Rows are built as they are sent, so that the server works in parallel.
    pub(super) async fn copy(&mut self, rows: Rows<'_, '_>) -> Result<(), Stop> {
        let Some(first) = rows.next() else { return Ok(()) };
        let Some(next) = self.copy_run(first, rows).await? else { return Ok(()) };
        let mut rest: Vec<_> = [next].into_iter().chain(rows).collect();
        self.fill_defaults(&mut rest).await?;
        let mut rest = rest.into_iter();
        let mut next = rest.next();
        while let Some(first) = next {
            next = self.copy_run(first, &mut rest).await?;
        }
        Ok(())
    }

    /// Copies rows until one uses other defaults than `first`, or the statement is full. Returns that row.
    async fn copy_run<'r>(
        &mut self,
        first: Row<'r>,
        rows: Rows<'_, 'r>,
    ) -> Result<Option<Row<'r>>, Stop> {
        let (table, shape) = (self.table, Shape::of(&first, self.table));
        let optional: Vec<_> =
            (0..table.columns.len()).filter(|index| table.columns[*index].has_default).collect();
        let statement = self
            .prepare(format!("COPY {} ({}) FROM STDIN", table.name, shape.names(table)))
            .await?;
        let (max_rows, mut sent_rows, mut next, started) =
            (self.size.rows(), 1, None, Instant::now());
        let copy = async {
            let mut input = pin!(self.connection.client.copy_in::<_, Bytes>(&statement).await?);
            let mut piece = Vec::with_capacity(2 * PIECE_BYTES);
            write_line(&first, &shape.columns, &mut piece);
            for row in rows {
                let differs = |&index: &usize| {
                    (row.cells[index] == Cell::Absent) != (first.cells[index] == Cell::Absent)
                };
                if sent_rows == max_rows || optional.iter().any(differs) {
                    next = Some(row);
                    break;
                }
                write_line(&row, &shape.columns, &mut piece);
                sent_rows += 1;
                if piece.len() >= PIECE_BYTES {
                    let full = std::mem::replace(&mut piece, Vec::with_capacity(2 * PIECE_BYTES));
                    input.send(full.into()).await?;
                }
            }
            input.feed(piece.into()).await?;
            input.finish().await
        };
        let outcome = self.connection.attempt(&self.action, copy).await;
        self.size.observe(&self.action, sent_rows, started.elapsed(), &outcome);
        outcome?.map(|_| next).map_err(|error| self.stop(error))
    }

    /// COPY gives a default to all of its rows or to none. So where only some rows lack a column, the
    /// server computes the default for each of them first.
    async fn fill_defaults(&self, rows: &mut [Row<'_>]) -> Result<()> {
        for (index, column) in self.table.columns.iter().enumerate() {
            let Some(expression) = &column.default_expression else { continue };
            let count = rows.iter().filter(|row| row.cells[index] == Cell::Absent).count();
            if count == 0 || count == rows.len() {
                continue;
            }
            let select =
                format!("SELECT array_agg(({expression})::text) FROM generate_series(1, {count})");
            let action = format!("compute the default of the column {}", quote(&column.name));
            let found = self
                .connection
                .run(&action, self.connection.client.query_typed(&select, &[]))
                .await?;
            let values = found.iter().flat_map(|row| row.get::<_, Vec<Option<String>>>(0));
            let absent = rows
                .iter_mut()
                .map(|row| &mut row.cells[index])
                .filter(|cell| **cell == Cell::Absent);
            for (cell, value) in absent.zip(values) {
                *cell = value.map_or(Cell::Null, |text| Cell::Text(text.into_bytes().into()));
            }
        }
        Ok(())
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
