//! The sink's table: its name, its creation, and its columns as the catalog has them.

use std::collections::HashMap;
use std::fmt;

use shardgate_api::config::ConfigError;
use shardgate_api::{Error, Result};
use tracing::info;

use crate::config::{Part, Settings};
use crate::connection::Connection;
use crate::time::TimeType;

const NAME_BYTES: usize = 63;

/// PostgreSQL would cut a longer one short.
pub(crate) fn check_identifier(name: &str) -> Result<(), ConfigError> {
    if (1..=NAME_BYTES).contains(&name.len()) && !name.contains(char::is_control) {
        return Ok(());
    }
    Err(ConfigError::new("expected a name of 1 to 63 bytes"))
}

pub(crate) fn quote(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

pub(crate) fn quote_all<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    names.into_iter().map(|name| quote(name)).collect::<Vec<_>>().join(", ")
}

/// It is shown as SQL has it.
#[derive(Clone, PartialEq)]
pub(crate) struct TableName {
    pub schema: Option<String>,
    pub name: String,
}

impl TableName {
    pub(crate) fn new(text: &str) -> Result<Self, ConfigError> {
        if text.contains(['"', '{']) {
            return Err(ConfigError::new(
                "expected `NAME` or `SCHEMA.NAME`, without quotes or placeholders",
            ));
        }
        let (schema, name) =
            text.split_once('.').map_or((None, text), |(schema, name)| (Some(schema), name));
        schema.into_iter().chain([name]).try_for_each(check_identifier)?;
        if ["shardgate_checkpoints", "shardgate_epochs"].contains(&name) {
            return Err(ConfigError::new("this table holds the checkpoints; choose another"));
        }
        Ok(Self { schema: schema.map(Into::into), name: name.into() })
    }

    /// The schema that it is in, if it exists.
    pub(crate) async fn find(&self, connection: &Connection) -> Result<Option<String>> {
        let select = "SELECT nspname::text FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = to_regclass($1)";
        let (name, action) = (self.to_string(), format!("look up the table {self}"));
        Ok(connection
            .run(&action, connection.client.query_opt(select, &[&name]))
            .await?
            .map(|row| row.get(0)))
    }

    /// Runs `statements` unless it exists. Looking first takes no right to create tables.
    pub(crate) async fn ensure(&self, connection: &Connection, statements: &str) -> Result<()> {
        if self.find(connection).await?.is_some() {
            return Ok(());
        }
        match connection
            .run(&format!("create the table {self}"), connection.client.batch_execute(statements))
            .await
        {
            Ok(()) => info!(table = %self, "created a table"),
            // Another worker was quicker.
            Err(error) => drop(self.find(connection).await?.ok_or(error)?),
        }
        Ok(())
    }

    /// Fails if a crash of the server would empty it or one of its partitions.
    pub(crate) async fn require_logged(&self, connection: &Connection) -> Result<()> {
        let select = "SELECT oid::regclass::text FROM pg_class WHERE relpersistence <> 'p' \
            AND (oid = to_regclass($1) OR oid IN (SELECT relid FROM pg_partition_tree(to_regclass($1)))) LIMIT 1";
        let (name, action) = (self.to_string(), format!("look up the table {self}"));
        let found = connection.run(&action, connection.client.query_opt(select, &[&name])).await?;
        match found.map(|row| row.get::<_, String>(0)) {
            Some(table) => Err(Error::retry(format!(
                "the table {table} is UNLOGGED, so a crash of the server would lose its rows unnoticed. Run: ALTER TABLE {table} SET LOGGED"
            ))),
            None => Ok(()),
        }
    }

    pub(crate) fn missing(&self) -> Error {
        Error::retry(format!(
            "the table {self} does not exist. Check its schema and letter case, or create it, or set `create_table` and restart"
        ))
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.schema.iter().try_for_each(|schema| write!(f, "{}.", quote(schema)))?;
        f.write_str(&quote(&self.name))
    }
}

pub(crate) async fn create(
    connection: &Connection,
    settings: &Settings,
    columns: &[(String, String)],
) -> Result<()> {
    let mut parts = Vec::new();
    for (name, kind) in columns {
        let check = async { connection.client.execute("SELECT $1::text::regtype", &[kind]).await };
        match connection.attempt("check a type", check).await? {
            Err(error) if error.code().is_some_and(|code| code.code().starts_with("42")) => {
                return Err(Error::fail(format!(
                    "`columns.{name}` is no type that the server knows"
                )));
            }
            checked => checked.map_err(|error| connection.failed("check a type", &error))?,
        };
        parts.push(format!("{} {kind}", quote(name)));
    }
    parts.extend(
        (!settings.key.is_empty()).then(|| format!("PRIMARY KEY ({})", quote_all(&settings.key))),
    );
    settings
        .table
        .ensure(connection, &format!("CREATE TABLE {} ({})", settings.table, parts.join(", ")))
        .await
}

/// What a column's text is made from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Json,
    Bytes,
    Number,
    Array,
    BytesArray,
    JsonArray,
    Time(TimeType),
    TimeArray(TimeType),
    Other,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Column {
    pub name: String,
    pub kind: Kind,
    pub has_default: bool,
    /// An identity that no update may set.
    pub is_fixed: bool,
    /// The name of its unique index, if a sequence fills it.
    pub serial_index: Option<String>,
    /// An expression that computes its default and converts that to its type.
    pub default_expression: Option<String>,
    /// Prepared statements hold it, so a change must show.
    pub type_id: u32,
}

#[derive(PartialEq)]
pub(crate) struct Table {
    /// Without the generated ones.
    pub columns: Vec<Column>,
    /// By name, and by that in lower case where that is not ambiguous.
    by_name: HashMap<String, usize>,
    /// The names of the generated columns, in lower case.
    generated: Vec<String>,
    pub key: Vec<usize>,
    pub parts: Vec<(Part, usize)>,
}

/// A domain has the output function and the category of its base type.
const COLUMNS: &str = "
    SELECT attname::text, atthasdef OR attidentity <> '' OR t.typdefaultbin IS NOT NULL, t.oid,
           t.typoutput::text, t.typcategory = 'N', coalesce(item.typoutput::text, ''), attidentity = 'a', attgenerated <> '',
           (SELECT relname::text FROM pg_index JOIN pg_class ON pg_class.oid = indexrelid
            WHERE indrelid = attrelid AND indisunique AND indnkeyatts = 1 AND indkey[0] = attnum
              AND pg_get_serial_sequence($1, attname) IS NOT NULL LIMIT 1),
           (SELECT format('(%s)::%s', pg_get_expr(adbin, adrelid), format_type(atttypid, atttypmod))
            FROM pg_attrdef WHERE adrelid = attrelid AND adnum = attnum)
    FROM pg_attribute JOIN pg_type t ON t.oid = atttypid LEFT JOIN pg_type item ON item.oid = t.typelem
    WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped
    ORDER BY attnum";

impl Table {
    pub(crate) async fn read(connection: &Connection, settings: &Settings) -> Result<Self> {
        let (name, action) =
            (settings.table.to_string(), format!("look up the table {}", settings.table));
        let rows = connection.run(&action, connection.client.query(COLUMNS, &[&name])).await?;
        let (generated, written): (Vec<_>, Vec<_>) = rows.iter().partition(|row| row.get(7));
        let columns = written.iter().map(|row| {
            let kind = match (row.get(3), row.get(4), row.get(5)) {
                ("json_out" | "jsonb_out", ..) => Kind::Json,
                ("byteaout", ..) => Kind::Bytes,
                ("array_out", _, "json_out" | "jsonb_out") => Kind::JsonArray,
                ("array_out", _, "byteaout") => Kind::BytesArray,
                ("array_out", _, item) => {
                    TimeType::of_output(item).map_or(Kind::Array, Kind::TimeArray)
                }
                (_, true, _) => Kind::Number,
                (output, ..) => TimeType::of_output(output).map_or(Kind::Other, Kind::Time),
            };
            Column {
                name: row.get(0),
                has_default: row.get(1),
                is_fixed: row.get(6),
                serial_index: row.get(8),
                default_expression: row.get(9),
                type_id: row.get(2),
                kind,
            }
        });
        if rows.is_empty() {
            return Err(settings.table.missing());
        }
        let table =
            Self::new(columns.collect(), &settings.key, &settings.parts).map_err(|name| {
                Error::retry(format!("the table {} has no column {}", settings.table, quote(name)))
            })?;
        let generated = generated.iter().map(|row| row.get::<_, &str>(0).to_lowercase()).collect();
        Ok(Self { generated, ..table })
    }

    /// Fails with the name that is no column's.
    pub(crate) fn new<'a>(
        columns: Vec<Column>,
        key: &'a [String],
        parts: &'a [(Part, String)],
    ) -> Result<Self, &'a str> {
        let mut by_name = HashMap::new();
        for (index, column) in columns.iter().enumerate() {
            let lower = column.name.to_lowercase();
            if columns.iter().filter(|other| other.name.eq_ignore_ascii_case(&lower)).count() <= 1 {
                by_name.entry(lower).or_insert(index);
            }
            by_name.insert(column.name.clone(), index);
        }
        let mut table =
            Self { columns, by_name, generated: Vec::new(), key: Vec::new(), parts: Vec::new() };
        let find = |name: &'a String| table.find(name).ok_or(name.as_str());
        let key = key.iter().map(find).collect::<Result<_, _>>()?;
        let parts = parts
            .iter()
            .map(|(part, name)| Ok((*part, find(name)?)))
            .collect::<Result<_, &str>>()?;
        (table.key, table.parts) = (key, parts);
        Ok(table)
    }

    /// The column of this name, or else the one that differs only in letter case.
    pub(crate) fn find(&self, name: &str) -> Option<usize> {
        let name = as_in_catalog(name);
        self.by_name.get(name).or_else(|| self.by_name.get(&name.to_lowercase())).copied()
    }

    /// Whether the server computes the column of this name.
    pub(crate) fn is_generated(&self, name: &str) -> bool {
        self.generated.contains(&as_in_catalog(name).to_lowercase())
    }
}

/// A column that was created with a longer name has only its beginning.
fn as_in_catalog(name: &str) -> &str {
    &name[..name.floor_char_boundary(NAME_BYTES)]
}
