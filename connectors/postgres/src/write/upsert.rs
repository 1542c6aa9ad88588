//! Upserts and deletes rows in batches. Each statement takes one array for each column.

use std::collections::HashMap;
use std::time::Instant;

use futures_util::FutureExt;
use futures_util::future::{join, maybe_done};

use super::statements::{Shape, Verb};
use super::{Session, Stop};
use crate::rows::cell::Cell;
use crate::rows::mapper::Row;
use crate::table::sql_type::Scalar;
use crate::table::{Column, Table};

/// This many statements are sent without waiting for a response. After a refusal, each remaining
/// statement adds an error to the server's log.
const PIPELINE_DEPTH: usize = 100;

/// Rows are sent in pieces of this many, so that the server writes one piece while the next is built.
const PIECE_ROWS: usize = 1000;

/// The rows of one statement. No two have the same key.
struct Batch<'a> {
    /// An index into the list of shapes.
    shape: usize,
    rows: Vec<&'a Row<'a>>,
}

impl Session<'_> {
    /// Returns whether any deletion has matched a row, if there was one.
    pub(super) async fn upsert(
        &mut self,
        mut rows: impl Iterator<Item = Row<'_>> + Send,
    ) -> Result<Option<bool>, Stop> {
        let (mut piece, mut has_deleted) = (Vec::from_iter(rows.by_ref().take(PIECE_ROWS)), None);
        while !piece.is_empty() {
            let next = async {
                // This lets the connection send its statements first.
                tokio::task::yield_now().await;
                Vec::from_iter(rows.by_ref().take(PIECE_ROWS))
            };
            let (outcome, next) = join(self.upsert_piece(piece), next).await;
            (has_deleted, piece) = (has_deleted.max(outcome?), next);
        }
        Ok(has_deleted)
    }

    async fn upsert_piece(&mut self, mut rows: Vec<Row<'_>>) -> Result<Option<bool>, Stop> {
        let table = self.table;
        // Debezium follows each deletion with a tombstone.
        rows.dedup_by(|next, row| next.is_deletion && row.is_deletion && next.cells == row.cells);
        let (shapes, batches) = divide(&rows, table, self.size.rows());
        let mut statements = Vec::new();
        for shape in &shapes {
            let unnest = (1..)
                .zip(&shape.columns)
                .map(|(number, column)| format!("unnest(${number}::text[]) AS c{column}"));
            let source = format!("(SELECT {}) new", unnest.collect::<Vec<_>>().join(", "));
            let value =
                |column: usize| format!("new.c{column}::{}", table.columns[column].base_type);
            statements.push(self.prepare(shape.sql(table, value, Some(&source))).await?);
        }
        let mut has_deleted = None;
        for window in batches.chunks(PIPELINE_DEPTH) {
            let mut calls = Vec::new();
            for Batch { shape, rows } in window {
                let array =
                    |column: &usize| rows.iter().map(|row| &row.cells[*column]).collect::<Vec<_>>();
                let arrays: Vec<_> = shapes[*shape].columns.iter().map(array).collect();
                let mut call = Box::pin(maybe_done(
                    self.connection.client.execute_raw(&statements[*shape], arrays),
                ));
                // A call is sent when it is first polled, and the order of a key's rows matters.
                (&mut call).now_or_never();
                calls.push(call);
            }
            for (Batch { shape, rows }, mut call) in window.iter().zip(calls) {
                let started = Instant::now();
                let outcome = self.connection.attempt(&self.action, &mut call).await;
                let outcome = outcome.map(|()| call.as_mut().take_output().unwrap_or(Ok(0)));
                self.size.observe(&self.action, rows.len(), started.elapsed(), &outcome);
                let count = outcome?.map_err(|error| self.stop(error))?;
                match shapes[*shape].verb {
                    Verb::Update if count < rows.len() as u64 => return Err(Stop::NeedsRowByRow),
                    Verb::Delete => has_deleted = has_deleted.max(Some(count > 0)),
                    Verb::Update | Verb::Write => {}
                }
            }
        }
        Ok(has_deleted)
    }
}

/// Divides the rows into statements, in which each key keeps its order.
///
/// A row may join an earlier statement than the last one only where no trigger can notice, and where
/// keys that are equal for the server are certain to have the same text.
fn divide<'a>(rows: &'a [Row<'a>], table: &Table, max_rows: usize) -> (Vec<Shape>, Vec<Batch<'a>>) {
    let is_plain = |row: &Row<'_>| {
        table.key.iter().all(|&key| has_one_spelling(&table.columns[key], &row.cells[key]))
    };
    let may_reorder = !table.has_triggers && rows.iter().all(is_plain);
    let (mut shapes, mut batches) = (Vec::<Shape>::new(), Vec::<Batch<'a>>::new());
    // For each shape its number and its batches, and for each key its latest batch.
    let (mut numbers, mut batches_of) = (HashMap::new(), Vec::<Vec<usize>>::new());
    let (mut latest, mut shape) = (HashMap::<_, _, foldhash::fast::RandomState>::default(), 0);
    latest.reserve(rows.len());
    for row in rows {
        if !shapes.get(shape).is_some_and(|last| last.is_of(row, table)) {
            shape = *numbers.entry(Shape::of(row, table)).or_insert_with_key(|new| {
                shapes.push(new.clone());
                batches_of.push(Vec::new());
                shapes.len() - 1
            });
        }
        let latest = latest.entry(Key { row, columns: &table.key }).or_insert(None);
        let after_key = latest.map_or(0, |batch: usize| batch + 1);
        let earliest =
            if may_reorder { after_key } else { after_key.max(batches.len().saturating_sub(1)) };
        let own = &mut batches_of[shape];
        let candidates = &own[own.partition_point(|batch| *batch < earliest)..];
        let batch = candidates
            .iter()
            .copied()
            .find(|batch| batches[*batch].rows.len() < max_rows)
            .unwrap_or_else(|| {
                batches.push(Batch { shape, rows: Vec::new() });
                batches.len() - 1
            });
        own.extend((own.last() < Some(&batch)).then_some(batch));
        batches[batch].rows.push(row);
        *latest = Some(batch);
    }
    (shapes, batches)
}

/// A row's key, as text.
struct Key<'a> {
    row: &'a Row<'a>,
    columns: &'a [usize],
}

impl Key<'_> {
    fn cells(&self) -> impl Iterator<Item = &Cell<'_>> {
        self.columns.iter().map(|column| &self.row.cells[*column])
    }
}

impl PartialEq for Key<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.cells().eq(other.cells())
    }
}

impl Eq for Key<'_> {}

impl std::hash::Hash for Key<'_> {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.cells().for_each(|cell| cell.hash(state));
    }
}

/// Whether every equal value that also passes this test has the same text.
fn has_one_spelling(column: &Column, cell: &Cell<'_>) -> bool {
    let Cell::Text(text) = cell else { return false };
    match column.sql_type.scalar {
        _ if column.sql_type.is_array => false,
        Scalar::Integer(_) => {
            matches!(**text, [b'0'] | [b'1'..=b'9', ..]) && text.iter().all(u8::is_ascii_digit)
        }
        Scalar::Text => column.is_deterministic && !text.ends_with(b" "),
        Scalar::Uuid => {
            let is_legal = |(index, byte): (usize, &u8)| {
                if [8, 13, 18, 23].contains(&index) {
                    *byte == b'-'
                } else {
                    matches!(byte, b'0'..=b'9' | b'a'..=b'f')
                }
            };
            text.iter().enumerate().all(is_legal) && text.len() == 36
        }
        _ => false,
    }
}
