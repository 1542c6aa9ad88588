//! Lists and checks the privileges that the sink needs.

use shardgate_api::{Checklist, Error, Need, NeedKind, Result};

use crate::client::connection::Connection;
use crate::settings::{OnTombstone, Settings};
use crate::store::checkpoint_tables::CheckpointTables;
use crate::table::Table;
use crate::table::name::TableName;

const ALL: &[&str] = &["SELECT", "INSERT", "UPDATE", "DELETE"];

fn own_privileges(settings: &Settings) -> &'static [&'static str] {
    match settings.on_tombstone {
        _ if !settings.is_upsert => &["INSERT"],
        OnTombstone::Delete => ALL,
        _ => &ALL[..3],
    }
}

/// Each table, the privileges needed on it, and whether it is created if missing. A template
/// names no table.
fn tables(
    settings: &Settings,
    schema: Option<String>,
) -> Vec<(TableName, &'static [&'static str], bool)> {
    let CheckpointTables { checkpoints, epochs, .. } =
        CheckpointTables::new(String::new(), &settings.context);
    let checkpoint_tables = [checkpoints, epochs]
        .map(|table| (TableName { schema: schema.clone(), ..table }, ALL, true));
    let dead_letters =
        settings.dead_letter_table.clone().map(|table| (table, &["INSERT"][..], true));
    let own = settings
        .table
        .fixed()
        .map(|table| (table.clone(), own_privileges(settings), settings.creates_tables));
    own.into_iter().chain(checkpoint_tables).chain(dead_letters).collect()
}

pub(crate) fn needs(settings: &Settings) -> Vec<Need> {
    let need = |what: String, privileges: &[&str]| Need::new(NeedKind::Other, what, privileges);
    let tables = tables(settings, settings.table.schema().cloned()).into_iter();
    let tables = tables
        .map(|(table, privileges, _)| need(format!("the PostgreSQL table {table}"), privileges));
    let creating =
        need("the schemas of those PostgreSQL tables that do not exist yet".into(), &["CREATE"]);
    let reading = settings
        .dead_letter_table
        .as_ref()
        .map(|table| need(format!("`dlq show` and `dlq replay` read {table}"), &["SELECT"]));
    let target = &settings.table;
    let of_template = target
        .fixed()
        .is_none()
        .then(|| need(format!("the PostgreSQL tables {target}"), own_privileges(settings)));
    let altering =
        settings.evolves.then(|| need(format!("`evolve` alters {target}"), &["ownership"]));
    of_template.into_iter().chain(tables).chain(altering).chain([creating]).chain(reading).collect()
}

pub(crate) async fn check(settings: &Settings, list: &mut Checklist) {
    let Some(connection) = list.tried("connect to PostgreSQL", settings.server.connect().await)
    else {
        return;
    };
    let mut schema = settings.table.schema().cloned();
    match settings.table.fixed() {
        Some(table) => schema = table.find(&connection).await.ok().flatten().or(schema),
        None if settings.creates_tables => {
            let any = TableName { schema: schema.clone(), name: String::new() };
            list.tried(
                format!("may create the tables {}", settings.table),
                may_create(&connection, &any).await,
            );
        }
        None => list.warn(
            format_args!("use the tables {}", settings.table),
            "their names depend on the records",
        ),
    }
    for (table, privileges, is_created) in tables(settings, schema) {
        let (verb, result) = match table.find(&connection).await {
            Ok(Some(_)) if Some(&table) == settings.table.fixed() => (
                "use",
                Table::read(&connection, settings, &table)
                    .await
                    .and(has_privileges(&connection, &table, privileges).await)
                    .and(may_alter(&connection, &table, settings).await),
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

async fn may_alter(connection: &Connection, table: &TableName, settings: &Settings) -> Result<()> {
    let select =
        "SELECT FROM pg_class WHERE oid = to_regclass($1) AND pg_has_role(relowner, 'USAGE')";
    let name = table.to_string();
    match connection
        .run("look up the table's owner", connection.client.execute(select, &[&name]))
        .await?
    {
        0 if settings.evolves => {
            Err(Error::retry("`evolve` alters the table, so the user must own it"))
        }
        _ => Ok(()),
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
