//! Classifies the server's errors: reject the row, retry, or fail the task.

use std::error::Error as _;

use shardgate_api::Error;
use tokio_postgres::error::SqlState;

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

/// The beginnings of the codes that say nothing about a row.
pub(crate) const SERVER_ERRORS: [&str; 10] =
    ["08", "25", "40", "42501", "53", "55", "57", "58", "XX001", "XX002"];

/// Whether a row may have caused the error. A type's input function, or a trigger, can raise any code.
pub(crate) fn may_be_of_row(error: &tokio_postgres::Error) -> bool {
    error
        .code()
        .is_some_and(|code| !SERVER_ERRORS.iter().any(|class| code.code().starts_with(class)))
}

/// Whether the code refuses a row: for its data, a constraint, a limit on its size or depth, a view's check
/// option, or by a trigger's `RAISE`.
pub(crate) fn is_row_error(code: &str) -> bool {
    ["22", "23", "44", "54", "P0"].iter().any(|class| code.starts_with(class))
        && code != SEQUENCE_EXHAUSTED
}

/// Whether the statement met a lock or a new table of another transaction.
pub(crate) fn is_conflict(error: &Error) -> bool {
    let source = error.source().and_then(|source| source.downcast_ref::<tokio_postgres::Error>());
    source.and_then(|source| source.as_db_error()).is_some_and(|response| {
        [
            SqlState::LOCK_NOT_AVAILABLE,
            SqlState::T_R_DEADLOCK_DETECTED,
            SqlState::DUPLICATE_TABLE,
            SqlState::DUPLICATE_OBJECT,
        ]
        .contains(response.code())
            || *response.code() == SqlState::UNIQUE_VIOLATION
                && response.schema() == Some("pg_catalog")
    })
}

/// An error is retried if it may be transient, or if an administrator can fix it while the task
/// waits.
pub(crate) fn classify(error: &tokio_postgres::Error) -> Error {
    classify_code(error.code().map(|code| code.code()), &describe(error))
}

pub(crate) fn classify_code(code: Option<&str>, cause: &str) -> Error {
    match code {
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
