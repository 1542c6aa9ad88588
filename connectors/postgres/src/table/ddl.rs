//! Creates and alters the user's tables.

use shardgate_api::{Error, Record, Result, without_deadline};
use tokio_postgres::types::ToSql;
use tracing::{info, warn};

use super::Table;
use super::name::{TableName, literal, quote, quote_all};
use super::plan::{Change, Plan};
use super::sql_type::Scalar;
use crate::client::connection::Connection;
use crate::client::errors::{describe, may_be_of_row};
use crate::rows::cell::{self, Cell};
use crate::settings::Settings;

/// Records can create tables until their schema has this many.
const MAX_TABLES: i64 = 1000;

/// Counts the tables in the schema `$1`, and says whether something other than a table has the name `$2`.
const SCHEMA: &str = "
    SELECT (SELECT count(*) FROM pg_class WHERE relnamespace = n.oid AND relkind IN ('r', 'p') AND NOT relispartition),
           EXISTS (SELECT FROM pg_class WHERE relnamespace = n.oid AND relname = $2 AND relkind NOT IN ('r', 'p', 'v', 'f'))
           OR EXISTS (SELECT FROM pg_type WHERE typnamespace = n.oid AND typname = $2 AND typrelid = 0 AND typelem = 0)
    FROM (SELECT (SELECT oid FROM pg_namespace WHERE nspname = $1)) n (oid)";

/// The definitions of the columns that the settings list.
async fn configured_columns(connection: &Connection, settings: &Settings) -> Result<Vec<String>> {
    let columns = &settings.columns;
    let mut parts = Vec::new();
    for (name, kind) in columns {
        let check = async { connection.client.execute("SELECT $1::text::regtype", &[kind]).await };
        match connection.attempt("check a type", check).await? {
            Err(error) if error.code().is_some_and(|code| code.code().starts_with("42")) => {
                return Err(Error::fail(format!(
                    "`columns.{name}` is not a type that the server knows"
                )));
            }
            checked => checked.map_err(|error| connection.failed("check a type", error))?,
        };
        parts.push(format!("{} {kind}", quote(name)));
    }
    Ok(parts)
}

fn create_statement(name: &TableName, mut parts: Vec<String>, key: &[String]) -> String {
    parts.extend((!key.is_empty()).then(|| format!("PRIMARY KEY ({})", quote_all(key))));
    format!("CREATE TABLE {name} ({})", parts.join(", "))
}

/// Creates a table whose columns the settings list, unless it exists.
pub(crate) async fn create_configured(
    connection: &Connection,
    settings: &Settings,
    name: &TableName,
) -> Result<()> {
    let parts = configured_columns(connection, settings).await?;
    name.ensure(connection, &create_statement(name, parts, &settings.key)).await
}

/// Creates a table for `records`, in the open transaction. The inner error is the reason to reject them.
pub(crate) async fn create(
    connection: &Connection,
    settings: &Settings,
    name: &TableName,
    records: &[&Record],
) -> Result<Result<(), String>> {
    let action = format!("create the table {name}");
    if settings.table.fixed().is_none() {
        let parameters: [&(dyn ToSql + Sync); 2] = [&name.schema, &name.name];
        let row = connection.run(&action, connection.client.query_one(SCHEMA, &parameters)).await?;
        if row.get::<_, i64>(0) >= MAX_TABLES {
            return Ok(Err(format!(
                "its table {name} does not exist, and the sink creates none in a schema that has {MAX_TABLES}"
            )));
        }
        if row.get(1) {
            return Ok(Err(format!(
                "its table {name} cannot be created, because an index, a sequence or a type has that name"
            )));
        }
    }
    let (mut parts, mut key) =
        (configured_columns(connection, settings).await?, settings.key.clone());
    if !settings.lists_columns {
        let plan = Plan::new(settings, None, records.iter().copied());
        let mut plan = plan.map_err(|error| error.context(format_args!("the table {name}")))?;
        if plan.changes.is_empty() {
            return Ok(Err(format!(
                "its table {name} does not exist, and its value is no JSON object with a field to make a column of"
            )));
        }
        if settings.is_upsert {
            let Some(found) = records.iter().find_map(|record| plan.primary_key(record)) else {
                return Ok(Err(format!(
                    "its table {name} does not exist, and the record has no columns for a primary key. Set `key` to fields that it has, or give it a key that is a JSON object"
                )));
            };
            key = found;
        }
        let mut inferred = Vec::new();
        for change in &plan.changes {
            let is_key = key.contains(&change.name);
            let default =
                if is_key { String::new() } else { default(connection, change, &action).await? };
            inferred.push(format!("{} {}{default}", quote(&change.name), change.sql_type));
        }
        parts.splice(0..0, inferred);
    }
    connection
        .run(&action, connection.client.batch_execute(&create_statement(name, parts, &key)))
        .await?;
    info!(table = %name, "creating a table");
    Ok(Ok(()))
}

/// Adds and widens columns for `records`, in the open transaction. Returns whether the table may have changed.
pub(crate) async fn evolve(
    connection: &Connection,
    settings: &Settings,
    table: &Table,
    records: &[&Record],
) -> Result<bool> {
    let (name, client) = (&table.name, &connection.client);
    let changes_for = |table| {
        let plan = Plan::new(settings, Some(table), records.iter().copied());
        plan.map(|plan| plan.changes)
            .map_err(|error| error.context(format_args!("the table {name}")))
    };
    if changes_for(table)?.is_empty() {
        return Ok(false);
    }
    // Another task may have changed the table. A plan for the old columns could narrow them again.
    let action = format!("alter the table {name}");
    connection.run(&action, client.batch_execute(&format!("LOCK TABLE {name}"))).await?;
    let table = Table::read(connection, settings, name).await?.ok_or_else(|| name.missing())?;
    for change in changes_for(&table)? {
        if change.field.is_some() {
            let (column, default) =
                (quote(&change.name), default(connection, &change, &action).await?);
            let add = format!("ALTER TABLE {name} ADD {column} {}{default}", change.sql_type);
            connection.run(&action, client.batch_execute(&add)).await?;
        } else if !widen_column(connection, &table, &change, &action).await? {
            continue;
        }
        let verb = if change.field.is_some() { "adding" } else { "widening" };
        info!(table = %name, column = ?change.name, r#type = %change.sql_type, "{verb} a column");
    }
    Ok(true)
}

/// The `DEFAULT` clause of a new column. It is empty if the field has no default that the server can read.
///
/// At the origin, every older row got this value. The column keeps it as its default, because records
/// from before the field existed can still arrive from other partitions.
async fn default(connection: &Connection, change: &Change, action: &str) -> Result<String> {
    let default =
        change.field.as_ref().and_then(|field| Some((field.default_value()?.to_string(), field)));
    let cell = default
        .as_ref()
        .and_then(|(json, field)| cell::from_json(json, change.sql_type.into(), field.kind()).ok());
    let Some(Cell::Text(text)) =
        cell.filter(|cell| !matches!(cell, Cell::Text(text) if text.contains(&0)))
    else {
        return Ok(String::new());
    };
    let value = format!("{}::{}", literal(&String::from_utf8_lossy(&text)), change.sql_type);
    let probe = format!("SAVEPOINT change; SELECT {value}; RELEASE change");
    match connection.attempt(action, connection.client.batch_execute(&probe)).await? {
        Ok(()) => Ok(format!(" DEFAULT {value}")),
        Err(error) => undo(connection, action, error).await.map(|()| String::new()),
    }
}

/// Returns to the savepoint `change`, or fails if `error` is not about that change.
async fn undo(connection: &Connection, action: &str, error: tokio_postgres::Error) -> Result<()> {
    if !may_be_of_row(&error) {
        return Err(connection.failed(action, error));
    }
    let undo = connection.client.batch_execute("ROLLBACK TO change; RELEASE change");
    connection.run(action, undo).await
}

/// Returns false if the server refuses a change that only undeclared values need, as it does for a column
/// that a view uses. Their records are then rejected.
async fn widen_column(
    connection: &Connection,
    table: &Table,
    change: &Change,
    action: &str,
) -> Result<bool> {
    let (column, new) = (quote(&change.name), change.sql_type);
    let old = table.find(&change.name).map(|index| table.columns[index].sql_type.scalar);
    // The direct cast from a float to `numeric` drops digits.
    let is_exact =
        matches!((old, new.scalar), (Some(Scalar::Real | Scalar::Double), Scalar::Numeric(_)));
    let using = if is_exact { format!(" USING {column}::text::{new}") } else { String::new() };
    // The server rewrites the table, which takes as long as the table is large.
    let alter = format!(
        "SAVEPOINT change; SET LOCAL statement_timeout = 0; ALTER TABLE {} ALTER {column} TYPE {new}{using}; \
         SET LOCAL statement_timeout TO DEFAULT; RELEASE change",
        table.name
    );
    match without_deadline(connection.client.batch_execute(&alter)).await {
        Ok(()) => Ok(true),
        Err(error) if change.is_declared => {
            Err(connection.failed(&format!("widen the column {column} of {}", table.name), error))
        }
        Err(error) => {
            let cause = describe(&error);
            undo(connection, action, error).await?;
            warn!(table = %table.name, column = ?change.name, r#type = %new, "cannot widen a column: {cause}");
            Ok(false)
        }
    }
}
