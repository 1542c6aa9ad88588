//! Lists and checks the privileges that the sink needs.

use shardgate_api::{Checklist, Error, Need, NeedKind, Result};

use crate::client::connection::Connection;
use crate::rows::table::Table;
use crate::settings::{OnTombstone, Settings};
use crate::store::checkpoint_tables::CheckpointTables;
use crate::table_name::TableName;

const ALL: &[&str] = &["SELECT", "INSERT", "UPDATE", "DELETE"];

/// Each table, the privileges needed on it, and whether it is created if missing. The sink's own
/// table is first.
fn tables(
    settings: &Settings,
    schema: Option<String>,
) -> Vec<(TableName, &'static [&'static str], bool)> {
    let privileges = match settings.on_tombstone {
        _ if settings.key.is_empty() => &["INSERT"],
        OnTombstone::Delete => ALL,
        _ => &ALL[..3],
    };
    let CheckpointTables { checkpoints, epochs, .. } =
        CheckpointTables::new(String::new(), &settings.context);
    let checkpoint_tables = [checkpoints, epochs]
        .map(|table| (TableName { schema: schema.clone(), ..table }, ALL, true));
    let dead_letters =
        settings.dead_letter_table.clone().map(|table| (table, &["INSERT"][..], true));
    [(settings.table.clone(), privileges, settings.columns.is_some())]
        .into_iter()
        .chain(checkpoint_tables)
        .chain(dead_letters)
        .collect()
}

pub(crate) fn needs(settings: &Settings) -> Vec<Need> {
    let need = |what: String, privileges: &[&str]| Need::new(NeedKind::Other, what, privileges);
    let tables = tables(settings, settings.table.schema.clone()).into_iter();
    let tables = tables
        .map(|(table, privileges, _)| need(format!("the PostgreSQL table {table}"), privileges));
    let creating =
        need("the schemas of those PostgreSQL tables that do not exist yet".into(), &["CREATE"]);
    let reading = settings
        .dead_letter_table
        .as_ref()
        .map(|table| need(format!("`dlq show` and `dlq replay` read {table}"), &["SELECT"]));
    tables.chain([creating]).chain(reading).collect()
}

pub(crate) async fn check(settings: &Settings, list: &mut Checklist) {
    let Some(connection) = list.tried("connect to PostgreSQL", settings.server.connect().await)
    else {
        return;
    };
    let schema =
        settings.table.find(&connection).await.ok().flatten().or(settings.table.schema.clone());
    for (table, privileges, is_created) in tables(settings, schema) {
        let (verb, result) = match table.find(&connection).await {
            Ok(Some(_)) if table == settings.table => (
                "use",
                Table::read(&connection, settings)
                    .await
                    .and(has_privileges(&connection, &table, privileges).await),
            ),
            Ok(Some(_)) => ("use", has_privileges(&connection, &table, privileges).await),
            Ok(None) if is_created => ("may create", may_create(&connection, &table).await),
            found => ("use", found.and(Err(table.missing()))),
        };
        let result = result.and(table.require_logged(&connection).await);
        list.tried(format_args!("{verb} the table {table}"), result);
    }
}

async fn has_privileges(
    connection: &Connection,
    table: &TableName,
    privileges: &[&str],
) -> Result<()> {
    let select = "SELECT string_agg(name, ', '), current_user::text FROM unnest($2::text[]) name WHERE NOT has_table_privilege($1::text, name)";
    let row = connection
        .run(
            "look up the table's privileges",
            connection.client.query_one(select, &[&table.to_string(), &privileges]),
        )
        .await?;
    match row.get::<_, Option<&str>>(0) {
        Some(lacking) => {
            Err(Error::retry(format!("denied. Grant {lacking} on it to {}", row.get::<_, &str>(1))))
        }
        None => Ok(()),
    }
}

async fn may_create(connection: &Connection, table: &TableName) -> Result<()> {
    let select = "SELECT FROM pg_namespace WHERE nspname = coalesce($1::text, current_schema()) AND has_schema_privilege(oid, 'CREATE')";
    match connection
        .run("look up the table's schema", connection.client.execute(select, &[&table.schema]))
        .await?
    {
        0 => Err(Error::retry(
            "the table's schema is missing or denied. Grant CREATE on the schema, or create the table",
        )),
        _ => Ok(()),
    }
}
