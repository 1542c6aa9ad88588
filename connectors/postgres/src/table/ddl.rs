//! Creates and alters the user's tables.

use shardgate_api::{Error, Record, Result, without_deadline};
use tracing::info;

use super::Table;
use super::name::{TableName, quote, quote_all};
use super::plan::{Change, Plan};
use super::sql_type::Scalar;
use crate::client::connection::Connection;
use crate::rows::cell::{self, Cell};
use crate::settings::Settings;

/// Records can create tables until their schema has this many.
const MAX_TABLES: i64 = 1000;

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
        let select = "SELECT count(*) FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace \
            WHERE nspname = $1 AND relkind IN ('r', 'p') AND NOT relispartition";
        let row =
            connection.run(&action, connection.client.query_one(select, &[&name.schema])).await?;
        if row.get::<_, i64>(0) >= MAX_TABLES {
            return Ok(Err(format!(
                "its table {name} does not exist, and the sink creates none in a schema that has {MAX_TABLES}"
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
            let with_key = records.iter().find(|record| record.key.is_some());
            key = with_key.map_or(key, |record| plan.primary_key(record));
            let exists = |column: &String| {
                plan.has(column) || settings.columns.iter().any(|(own, _)| own == column)
            };
            if key.is_empty() || !key.iter().all(exists) {
                return Ok(Err(format!(
                    "its table {name} does not exist, and the record has no columns for a primary key. Set `key` to fields that it has, or give it a key that is a JSON object"
                )));
            }
        }
        parts.splice(
            0..0,
            plan.changes.iter().map(|new| format!("{} {}", quote(&new.name), new.sql_type)),
        );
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
            add_column(connection, name, &change, &action).await?;
        } else {
            widen_column(connection, &table, &change, &action).await?;
        }
        let verb = if change.field.is_some() { "adding" } else { "widening" };
        info!(table = %name, column = ?change.name, r#type = %change.sql_type, "{verb} a column");
    }
    Ok(true)
}

/// The existing rows get the field's default, as they did at the origin.
async fn add_column(
    connection: &Connection,
    table: &TableName,
    change: &Change,
    action: &str,
) -> Result<()> {
    let (client, column, sql_type) = (&connection.client, quote(&change.name), change.sql_type);
    let add = format!("ALTER TABLE {table} ADD {column} {sql_type}");
    let default =
        change.field.as_ref().and_then(|field| Some((field.default_value()?.to_string(), field)));
    let default = default
        .as_ref()
        .and_then(|(json, field)| cell::from_json(json, sql_type.into(), field.kind()).ok());
    let Some(default @ Cell::Text(_)) = default else {
        return connection.run(action, client.batch_execute(&add)).await;
    };
    // A DDL statement takes no parameters, so the value travels in a setting.
    let set = "SELECT set_config('shardgate.default', $1, true)";
    connection.run(action, client.execute(set, &[&default])).await?;
    let add = format!(
        "{add} DEFAULT current_setting('shardgate.default')::{sql_type}; ALTER TABLE {table} ALTER {column} DROP DEFAULT"
    );
    connection.run(action, client.batch_execute(&add)).await
}

async fn widen_column(
    connection: &Connection,
    table: &Table,
    change: &Change,
    action: &str,
) -> Result<()> {
    let (column, new) = (quote(&change.name), change.sql_type);
    let old = table.find(&change.name).map(|index| table.columns[index].sql_type.scalar);
    // The direct cast from a float to `numeric` drops digits.
    let is_exact =
        matches!((old, new.scalar), (Some(Scalar::Real | Scalar::Double), Scalar::Numeric(_)));
    let using = if is_exact { format!(" USING {column}::text::{new}") } else { String::new() };
    // The server rewrites the table, which takes as long as the table is large.
    let alter = format!(
        "SET LOCAL statement_timeout = 0; ALTER TABLE {} ALTER {column} TYPE {new}{using}; SET LOCAL statement_timeout TO DEFAULT",
        table.name
    );
    without_deadline(connection.client.batch_execute(&alter))
        .await
        .map_err(|error| connection.failed(action, error))
}
