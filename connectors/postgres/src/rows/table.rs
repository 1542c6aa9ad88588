//! Creates the sink's table, and reads its columns from the catalog.

use std::collections::HashMap;

use shardgate_api::{Error, Result};

use crate::client::connection::Connection;
use crate::rows::time::TimeType;
use crate::settings::{Part, Settings};
use crate::table_name::{MAX_NAME_BYTES, quote, quote_all};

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
                    "`columns.{name}` is not a type that the server knows"
                )));
            }
            checked => checked.map_err(|error| connection.failed("check a type", error))?,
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

/// The category of a column's type, which decides how a value is converted to text.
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
    /// Whether this is a `GENERATED ALWAYS` identity column, which an update may not set.
    pub is_fixed: bool,
    /// The name of the column's unique index, if a sequence fills the column.
    pub serial_index: Option<String>,
    /// An expression that computes the column's default and casts it to the column's type.
    pub default_expression: Option<String>,
    /// Prepared statements depend on the type, so a changed type must count as a changed table.
    pub type_id: u32,
}

#[derive(PartialEq)]
pub(crate) struct Table {
    /// All columns except the generated ones.
    pub columns: Vec<Column>,
    /// Column indexes by name, and by lower-case name where that is unambiguous.
    by_name: HashMap<String, usize>,
    /// The names of the generated columns, in lower case.
    generated: Vec<String>,
    pub key: Vec<usize>,
    pub parts: Vec<(Part, usize)>,
}

/// Reads a table's columns. A domain has the output function and the category of its base type.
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

    /// Returns the offending name as the error if `key` or `parts` names a column that does not
    /// exist.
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

    /// The column with this name, or else the column whose name differs only in letter case.
    pub(crate) fn find(&self, name: &str) -> Option<usize> {
        let name = as_in_catalog(name);
        self.by_name.get(name).or_else(|| self.by_name.get(&name.to_lowercase())).copied()
    }

    /// Whether the server computes the column of this name.
    pub(crate) fn is_generated(&self, name: &str) -> bool {
        self.generated.contains(&as_in_catalog(name).to_lowercase())
    }
}

/// Truncates a name as PostgreSQL does when it creates a column.
fn as_in_catalog(name: &str) -> &str {
    &name[..name.floor_char_boundary(MAX_NAME_BYTES)]
}
