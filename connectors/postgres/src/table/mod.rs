//! The user's tables: their names, their columns as the catalog has them, and changes to them.

pub(crate) mod ddl;
pub(crate) mod name;
pub(crate) mod plan;
pub(crate) mod sql_type;
pub(crate) mod target;

use std::collections::HashMap;

use shardgate_api::{Error, Result};
use tokio_postgres::types::ToSql;

use self::name::{MAX_NAME_BYTES, TableName, quote};
use self::sql_type::{Scalar, SqlType};
use crate::client::connection::Connection;
use crate::rows::time::TimeType;
use crate::settings::{Part, Settings};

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

impl From<SqlType> for Kind {
    fn from(SqlType { scalar, is_array }: SqlType) -> Self {
        let time =
            |time_type| if is_array { Self::TimeArray(time_type) } else { Self::Time(time_type) };
        match scalar {
            Scalar::Date => time(TimeType::Date),
            Scalar::Time { has_zone, .. } => time(TimeType::Time { has_zone }),
            Scalar::Timestamp { has_zone, .. } => time(TimeType::Timestamp { has_zone }),
            Scalar::Interval => time(TimeType::Interval),
            Scalar::Json if is_array => Self::JsonArray,
            Scalar::Bytes if is_array => Self::BytesArray,
            _ if is_array => Self::Array,
            Scalar::Json => Self::Json,
            Scalar::Bytes => Self::Bytes,
            _ => Self::Other,
        }
    }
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
    pub sql_type: SqlType,
    /// The type below any domains, without a length or a precision. A cast to the column's own type would
    /// cut off a value that is too long, where an assignment refuses it.
    pub base_type: String,
    /// The same with its length or precision.
    pub limited_type: String,
    /// Whether the collation treats only identical strings as equal.
    pub is_deterministic: bool,
}

#[derive(PartialEq)]
pub(crate) struct Table {
    pub name: TableName,
    /// Whether a trigger or a foreign key could depend on the order of rows with different keys.
    pub has_triggers: bool,
    /// Whether COPY has the same effect as an upsert if all keys are new, and fails otherwise.
    pub copy_detects_old_keys: bool,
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
    SELECT attname::text, atthasdef OR attidentity <> '' OR t.typdefaultbin IS NOT NULL, t.typtype = 'd',
           t.typoutput::text, t.typcategory = 'N', coalesce(item.typoutput::text, ''), attidentity = 'a', attgenerated <> '',
           (SELECT relname::text FROM pg_index JOIN pg_class ON pg_class.oid = indexrelid
            WHERE indrelid = attrelid AND indisunique AND indnkeyatts = 1 AND indkey[0] = attnum
              AND pg_get_serial_sequence($1, attname) IS NOT NULL LIMIT 1),
           (SELECT format('(%s)::%s', pg_get_expr(adbin, adrelid), format_type(atttypid, atttypmod))
            FROM pg_attrdef WHERE adrelid = attrelid AND adnum = attnum),
           format_type(base.id, -1), format_type(base.id, base.modifier),
           coalesce((SELECT collisdeterministic FROM pg_collation WHERE oid = attcollation), true),
           EXISTS (SELECT FROM pg_constraint WHERE conrelid = attrelid AND contype = 'p' AND attnum = ANY (conkey)),
           EXISTS (SELECT FROM pg_trigger WHERE tgrelid = attrelid OR tgrelid IN (SELECT relid FROM pg_partition_tree(to_regclass($1))))
    FROM pg_attribute JOIN pg_type t ON t.oid = atttypid LEFT JOIN pg_type item ON item.oid = t.typelem,
         LATERAL (WITH RECURSIVE chain (id, modifier, depth) AS (
                    SELECT atttypid, atttypmod, 0 UNION ALL
                    SELECT typbasetype, typtypmod, depth + 1 FROM chain JOIN pg_type d ON d.oid = id AND d.typtype = 'd')
                  SELECT * FROM chain ORDER BY depth DESC LIMIT 1) base
    WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped
      AND (SELECT relkind FROM pg_class WHERE oid = attrelid) IN ('r', 'p', 'v', 'f')
    ORDER BY attnum";

/// Whether a table without rules or row security has a unique index on exactly the columns `$2`.
const HAS_UNIQUE_KEY: &str = "
    SELECT EXISTS (
      SELECT FROM pg_index JOIN pg_class ON pg_class.oid = indrelid
      WHERE indrelid = to_regclass($1) AND NOT relhasrules AND NOT relrowsecurity
        AND indisunique AND indisvalid AND indimmediate AND indpred IS NULL AND indexprs IS NULL
        AND indnkeyatts = cardinality($2::text[])
        AND $2 <@ ARRAY(SELECT attname::text FROM pg_attribute
                        WHERE attrelid = indrelid AND attnum = ANY (indkey[0:indnkeyatts - 1])))";

impl Table {
    /// Returns `None` if the table does not exist.
    pub(crate) async fn read(
        connection: &Connection,
        settings: &Settings,
        name: &TableName,
    ) -> Result<Option<Self>> {
        let (text, action) = (name.to_string(), format!("look up the table {name}"));
        let rows = connection.run(&action, connection.client.query(COLUMNS, &[&text])).await?;
        let Some(first) = rows.first() else { return Ok(None) };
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
                sql_type: if row.get(2) {
                    Scalar::Other.into()
                } else {
                    SqlType::parse(row.get(11))
                },
                base_type: row.get(10),
                limited_type: row.get(11),
                is_deterministic: row.get(12),
                kind,
            }
        });
        let mut key = settings.key.clone();
        if settings.is_upsert && key.is_empty() {
            key = rows.iter().filter(|row| row.get(13)).map(|row| row.get(0)).collect();
            if key.is_empty() {
                return Err(Error::retry(format!(
                    "the table {name} has no primary key, which `upsert` needs. Add one, or set `key`"
                )));
            }
        }
        let table = Self::new(name.clone(), columns.collect(), &key, &settings.parts).map_err(
            |column| Error::retry(format!("the table {name} has no column {}", quote(column))),
        )?;
        let generated = generated.iter().map(|row| row.get::<_, &str>(0).to_lowercase()).collect();
        let has_triggers: bool = first.get(14);
        let key: Vec<_> = table.key.iter().map(|column| &table.columns[*column].name).collect();
        let copy_detects_old_keys = !has_triggers && !key.is_empty() && {
            let parameters: [&(dyn ToSql + Sync); 2] = [&text, &key];
            let query = connection.client.query_one(HAS_UNIQUE_KEY, &parameters);
            connection.run(&action, query).await?.get(0)
        };
        Ok(Some(Self { generated, has_triggers, copy_detects_old_keys, ..table }))
    }

    /// Returns the offending name as the error if `key` or `parts` names a column that does not
    /// exist.
    fn new<'a>(
        name: TableName,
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
        let mut table = Self {
            name,
            has_triggers: true,
            copy_detects_old_keys: false,
            columns,
            by_name,
            generated: Vec::new(),
            key: Vec::new(),
            parts: Vec::new(),
        };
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
        let cut = as_in_catalog(name);
        let found = self.by_name.get(cut).or_else(|| self.by_name.get(&cut.to_lowercase()));
        // A letter can be longer in lower case.
        found.or_else(|| self.by_name.get(as_in_catalog(&name.to_lowercase()))).copied()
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
