//! Says whose fault an error of the server is.

use std::error::Error as _;

use shardgate_api::Error;

/// Any row would meet it.
const SEQUENCE_EXHAUSTED: &str = "2200H";

/// The server's own words. Its `DETAIL` can quote a whole row, and is left out.
pub(crate) fn describe(error: &tokio_postgres::Error) -> String {
    match (error.as_db_error(), error.source()) {
        (Some(answer), _) => format!("{} (SQLSTATE {})", answer.message(), answer.code().code()),
        (None, Some(cause)) => format!("{error}: {cause}"),
        (None, None) => error.to_string(),
    }
}

/// The reason, if it is a row that the server has refused: for its data, a constraint, a limit on
/// its size or depth, a view's check option, or by a trigger's `RAISE`.
pub(crate) fn refusal(error: &tokio_postgres::Error) -> Option<String> {
    let answer = error.as_db_error()?;
    let is_in =
        |classes: &[&str]| classes.iter().any(|class| answer.code().code().starts_with(class));
    // As in `COPY orders, line 1, column total: "x"`.
    let place = answer.where_().unwrap_or_default();
    let column = place
        .lines()
        .find_map(|line| line.strip_prefix("COPY ")?.split_once(", column ")?.1.split(':').next());
    // A type that reads a value, or a trigger, can raise any code.
    let is_of_a_value = column.is_some()
        || place.contains("portal parameter $")
        || answer.routine() == Some("exec_stmt_raise");
    let is_of_the_server =
        is_in(&["08", "25", "40", "42501", "53", "55", "57", "58", "XX001", "XX002"]);
    let column = column.map(|column| format!(" in the column {column}")).unwrap_or_default();
    let is_of_the_row = is_in(&["22", "23", "44", "54", "P0"]) && !is_in(&[SEQUENCE_EXHAUSTED]);
    (is_of_the_row || is_of_a_value && !is_of_the_server)
        .then(|| format!("PostgreSQL refuses it{column}: {}", describe(error)))
}

/// Anything that could pass, or that an administrator can mend while we wait, is retried.
pub(crate) fn classify(error: &tokio_postgres::Error) -> Error {
    let cause = describe(error);
    match error.code().map(|code| code.code()) {
        Some("42P10") => Error::fail(format!(
            "{cause}. `key` must be the columns of a primary key or a unique index"
        )),
        Some("26000" | "42P05") => Error::retry(format!(
            "{cause}. A connection pooler in transaction mode is losing prepared statements. Use \
             PgBouncer 1.21 or later with `max_prepared_statements`, or its session mode, or connect directly"
        )),
        Some("53100") => Error::retry(format!("the server's disk is full: {cause}")),
        Some("57P01") => Error::retry(format!(
            "{cause}. The server is stopping, or another worker has taken this task"
        )),
        _ => Error::retry(cause),
    }
}
