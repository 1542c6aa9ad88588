//! Classifies the server's errors: reject the row, retry, or fail the task.

use std::error::Error as _;

use shardgate_api::Error;

/// This error would affect every row, so it is not a reason to reject one.
const SEQUENCE_EXHAUSTED: &str = "2200H";

/// The server's message. Its `DETAIL` is left out, because that can quote a whole row.
pub(crate) fn describe(error: &tokio_postgres::Error) -> String {
    match (error.as_db_error(), error.source()) {
        (Some(response), _) => {
            format!("{} (SQLSTATE {})", response.message(), response.code().code())
        }
        (None, Some(cause)) => format!("{error}: {cause}"),
        (None, None) => error.to_string(),
    }
}

/// Returns the reason if the error is the server's refusal of a row. A row can be refused for its
/// data, a constraint, a limit on its size or depth, a view's check option, or by a trigger's
/// `RAISE`.
pub(crate) fn refusal(error: &tokio_postgres::Error) -> Option<String> {
    let response = error.as_db_error()?;
    let is_in =
        |classes: &[&str]| classes.iter().any(|class| response.code().code().starts_with(class));
    // For example: `COPY orders, line 1, column total: "x"`.
    let place = response.where_().unwrap_or_default();
    let column = place
        .lines()
        .find_map(|line| line.strip_prefix("COPY ")?.split_once(", column ")?.1.split(':').next());
    // A type's input function, or a trigger, can raise any error code.
    let is_value_error = column.is_some()
        || place.contains("portal parameter $")
        || response.routine() == Some("exec_stmt_raise");
    let is_server_error =
        is_in(&["08", "25", "40", "42501", "53", "55", "57", "58", "XX001", "XX002"]);
    let column = column.map(|column| format!(" in the column {column}")).unwrap_or_default();
    let is_row_error = is_in(&["22", "23", "44", "54", "P0"]) && !is_in(&[SEQUENCE_EXHAUSTED]);
    (is_row_error || is_value_error && !is_server_error)
        .then(|| format!("PostgreSQL refuses it{column}: {}", describe(error)))
}

/// An error is retried if it may be transient, or if an administrator can fix it while the task
/// waits.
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
