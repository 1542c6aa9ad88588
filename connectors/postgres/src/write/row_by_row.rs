//! Writes rows one by one in a loop on the server, which reports the rows that it refuses. A refused row
//! therefore costs no round trip, and no error in the server's log.

use shardgate_api::{Error, Result};
use tokio_postgres::types::Type;

use super::statements::{Shape, Verb};
use super::{Rejections, Session};
use crate::client::errors::{SERVER_ERRORS, classify_code, is_row_error};
use crate::rows::cell::Cell;
use crate::rows::mapper::Row;
use crate::table::name::{literal, quote};

const PROGRAM: &str = include_str!("row_by_row.sql");

/// The program has a statement for each shape.
const MAX_SHAPES: usize = 32;

const NO_ROW: &str = "the record leaves out a large value as unchanged, and the table has no row that holds it. \
                      At the origin, set REPLICA IDENTITY FULL and update the row";

/// What the server says about a refused row.
struct Refusal<'a> {
    /// The column whose value is invalid, if that is the reason.
    column: Option<usize>,
    code: &'a str,
    message: &'a str,
    /// The constraint that the row violates, or an empty text.
    constraint: &'a str,
    was_raised: bool,
}

impl Session<'_> {
    /// Writes the rows that the server accepts, and returns the others with their reasons.
    pub(super) async fn write_row_by_row(&self, mut rows: &[Row<'_>]) -> Result<Rejections> {
        let mut rejections = Vec::new();
        while !rows.is_empty() {
            let (mut shapes, mut numbers) = (Vec::<Shape>::new(), Vec::new());
            for row in rows.iter().take(self.size.rows()) {
                let number = shapes
                    .iter()
                    .position(|shape| shape.is_of(row, self.table))
                    .unwrap_or(shapes.len());
                if number == MAX_SHAPES {
                    break;
                }
                shapes.extend((number == shapes.len()).then(|| Shape::of(row, self.table)));
                numbers.push(number as i32);
            }
            let (run, rest) = rows.split_at(numbers.len());
            self.run_program(run, &shapes, &numbers, &mut rejections).await?;
            rows = rest;
        }
        Ok(rejections)
    }

    /// A `DO` statement has no parameters and no result, so both travel in cursors.
    async fn run_program(
        &self,
        rows: &[Row<'_>],
        shapes: &[Shape],
        numbers: &[i32],
        rejections: &mut Rejections,
    ) -> Result<()> {
        let (connection, client) = (self.connection, &self.connection.client);
        let cells: Vec<_> = rows.iter().flat_map(|row| &row.cells).collect();
        let declare = "DECLARE shardgate_rows CURSOR FOR SELECT $1, $2";
        connection
            .run(
                &self.action,
                client.query_typed(
                    declare,
                    &[(&numbers, Type::INT4_ARRAY), (&cells, Type::BYTEA_ARRAY)],
                ),
            )
            .await?;
        let program = format!("DO {}", literal(&self.program(shapes)));
        self.size.run(connection, &self.action, rows.len(), client.batch_execute(&program)).await?;
        let found = connection
            .run(&self.action, client.query_typed("FETCH ALL shardgate_refusals", &[]))
            .await?;
        connection.run(&self.action, client.batch_execute("CLOSE shardgate_refusals")).await?;

        let mut checked_defaults = Vec::new();
        for each in &found {
            let row = &rows[each.get::<_, i32>(0) as usize - 1];
            let refusal = Refusal {
                column: each.get::<_, i32>(1).try_into().ok(),
                code: each.get(2),
                message: each.get(3),
                constraint: each.get(4),
                was_raised: each.get(5),
            };
            if refusal.column.is_none() && refusal.code.starts_with("22") {
                self.check_defaults(row, &mut checked_defaults).await?;
            }
            rejections.push((row.index, self.reason(row, &refusal)?));
        }
        Ok(())
    }

    fn program(&self, shapes: &[Shape]) -> String {
        let columns = &self.table.columns;
        let variables = columns
            .iter()
            .enumerate()
            .map(|(index, column)| format!("v{index} {};", column.limited_type));
        let statement = |(number, shape): (usize, &Shape)| {
            let read = |&index: &usize| {
                format!(
                    "stage := {index}; v{index} := convert_from(cells[base + {}], 'UTF8')::{};",
                    index + 1,
                    columns[index].base_type
                )
            };
            let sql = shape.sql(self.table, |index| format!("shardgate.v{index}"), None);
            let check = if shape.verb == Verb::Update {
                format!("IF NOT FOUND THEN RAISE '{NO_ROW}'; END IF;")
            } else {
                String::new()
            };
            format!(
                "WHEN {number} THEN {} stage := -1; {sql}; {check}\n",
                shape.columns.iter().map(read).collect::<String>()
            )
        };
        let values = [
            ("{variables}", variables.collect()),
            ("{width}", columns.len().to_string()),
            ("{statements}", shapes.iter().enumerate().map(statement).collect()),
            ("{server_errors}", format!("{{{}%}}", SERVER_ERRORS.join("%,"))),
        ];
        // One pass, so that a column's name is never taken for a placeholder.
        let (mut program, mut rest) = (String::new(), PROGRAM);
        for (placeholder, value) in values {
            let (before, after) =
                rest.split_once(placeholder).expect("the program has them in this order");
            program.extend([before, &value]);
            rest = after;
        }
        program + rest
    }

    /// Fails if the error is not the row's fault.
    fn reason(&self, row: &Row<'_>, refusal: &Refusal<'_>) -> Result<String> {
        let Refusal { column, code, message, constraint, was_raised } = *refusal;
        if message == NO_ROW {
            return Ok(NO_ROW.into());
        }
        let cause = format!("{message} (SQLSTATE {code})");
        if column.is_none() && !was_raised && !is_row_error(code) {
            return Err(
                classify_code(Some(code), &cause).context(format_args!("cannot {}", self.action))
            );
        }
        let mut cells = self.table.columns.iter().zip(&row.cells);
        if let Some((column, _)) = cells.find(|(column, cell)| {
            column.serial_index.as_deref() == Some(constraint) && **cell == Cell::Absent
        }) {
            return Err(Error::retry(format!(
                "cannot {}: the sequence of the column {} gives values that the table has already. Advance it with setval",
                self.action,
                quote(&column.name)
            )));
        }
        let column =
            column.map(|index| format!(" in the column {}", self.table.columns[index].name));
        Ok(format!("PostgreSQL refuses it{}: {cause}", column.unwrap_or_default()))
    }

    /// Fails if a default that the row needs cannot be computed, as when a sequence has outgrown its column.
    async fn check_defaults(&self, row: &Row<'_>, checked: &mut Vec<usize>) -> Result<()> {
        for (index, (column, cell)) in self.table.columns.iter().zip(&row.cells).enumerate() {
            if let (Some(expression), Cell::Absent, false) =
                (&column.default_expression, cell, checked.contains(&index))
            {
                let action = format!("compute the default of the column {}", quote(&column.name));
                let probe = format!(
                    "SAVEPOINT probe; SELECT {expression}; ROLLBACK TO probe; RELEASE probe"
                );
                self.connection.run(&action, self.connection.client.batch_execute(&probe)).await?;
                checked.push(index);
            }
        }
        Ok(())
    }
}
