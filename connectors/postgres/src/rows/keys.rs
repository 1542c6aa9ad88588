//! Normalizes row keys, so that keys which the server treats as equal have the same bytes. A
//! dead-letter replay compares rows by these keys.

use std::collections::HashMap;

use shardgate_api::{Record, Result};
use tokio_postgres::types::{ToSql, Type};

use crate::client::connection::Connection;
use crate::rows::mapper::RowMapper;
use crate::settings::{OnTruncate, Settings};
use crate::table::name::TableName;
use crate::table::sql_type::Scalar;
use crate::table::{Kind, Table};

/// Returns two values for a key column. The first says whether its values are equal only if their
/// bytes are equal. The second is an expression that normalizes `$1` to a text with that property.
/// The expression uses a hash for `citext` and for collations that ignore case.
const NORMALIZERS: &str = "
    SELECT atttypid IN ('text'::regtype, 'varchar'::regtype) AND collisdeterministic,
           CASE WHEN t.typcategory = 'S' AND c.oid IS NOT NULL
                THEN format('hash_array_extended(ARRAY[$1::%s COLLATE %s], 0)',
                            format_type(atttypid, atttypmod), c.oid::regcollation)
                WHEN atttypid = 'interval'::regtype THEN 'justify_interval($1::interval)'
                ELSE format('$1::%s', format_type(atttypid, atttypmod)) END
    FROM pg_attribute JOIN pg_type t ON t.oid = atttypid LEFT JOIN pg_collation c ON c.oid = attcollation
    WHERE attrelid = to_regclass($1) AND attname = $2";

pub(crate) struct RowKeys {
    connection: Connection,
    /// The schema of a template's tables.
    schema: String,
    tables: HashMap<TableName, KeyedTable>,
}

struct KeyedTable {
    table: Table,
    /// The normalizing query for each key column. `None` if the column's text needs no change.
    queries: Vec<Option<String>>,
}

impl KeyedTable {
    async fn new(connection: &Connection, table: Table) -> Result<Self> {
        let (name, mut queries) = (table.name.to_string(), Vec::new());
        for &column in &table.key {
            let parameters: [&(dyn ToSql + Sync); 2] = [&name, &table.columns[column].name];
            let lookup = connection.client.query_one(NORMALIZERS, &parameters);
            let row = connection.run("look up the key's type", lookup).await?;
            // The setting is local to this statement, so it also works behind a connection pooler.
            let query = format!(
                "SELECT ({})::text FROM set_config('timezone', 'UTC', true)",
                row.get::<_, &str>(1).replace("$1", "(SELECT $1)")
            );
            queries.push((row.get::<_, Option<bool>>(0) != Some(true)).then_some(query));
        }
        Ok(Self { table, queries })
    }
}

impl RowKeys {
    pub(crate) fn new(connection: Connection, schema: String) -> Self {
        Self { connection, schema, tables: HashMap::new() }
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.connection.client.is_closed()
    }

    /// The normalized key of the row that `record` upserts or deletes. `None` if the record has no
    /// valid key.
    pub(crate) async fn of(
        &mut self,
        record: &Record,
        settings: &Settings,
    ) -> Result<Option<Vec<u8>>> {
        let Ok(name) =
            settings.table_for(record.topic.as_deref().unwrap_or_default(), &self.schema)
        else {
            return Ok(None);
        };
        let mut key = format!("{name}\0").into_bytes();
        if record.annotations.is_truncate() {
            return Ok((settings.on_truncate == OnTruncate::Truncate).then_some(key));
        }
        if !self.tables.contains_key(&name) {
            // A table that is yet to be created has no newer row.
            let Some(table) = Table::read(&self.connection, settings, &name).await? else {
                return Ok(None);
            };
            self.tables.insert(name.clone(), KeyedTable::new(&self.connection, table).await?);
        }
        let KeyedTable { table, queries } = &self.tables[&name];
        let Some(texts) = RowMapper::new(table, settings, None).key_texts(record) else {
            return Ok(None);
        };
        for ((text, query), column) in texts.into_iter().zip(queries).zip(&table.key) {
            let column = &table.columns[*column];
            let is_integer = matches!(column.sql_type.scalar, Scalar::Integer(_));
            let mut normalized = match (query, text.parse::<i64>()) {
                (None, _) => text,
                (_, Ok(number)) if is_integer => number.to_string(),
                (Some(query), _) => match self.normalize(query, &text).await? {
                    Some(normalized) => normalized,
                    None => return Ok(None),
                },
            };
            // A `numeric` keeps trailing zeros, and ignores them in comparisons.
            if column.kind == Kind::Number && normalized.contains('.') && !normalized.contains('e')
            {
                normalized = normalized.trim_end_matches('0').trim_end_matches('.').into();
            }
            key.extend(normalized.bytes().chain([0]));
        }
        Ok(Some(key))
    }

    /// Normalizes `text` on the server. `None` if the text is not a valid value of the column's
    /// type.
    async fn normalize(&self, query: &str, text: &str) -> Result<Option<String>> {
        let response = async {
            match self.connection.client.query_typed(query, &[(&text, Type::TEXT)]).await {
                Ok(rows) => Ok(rows.first().map(|row| row.get(0))),
                Err(error) if error.code().is_some_and(|code| is_bad_value(code.code())) => {
                    Ok(None)
                }
                Err(error) => Err(error),
            }
        };
        self.connection.run("read a key", response).await
    }
}

/// Whether the code is a data exception, or a violation of a domain's constraint.
fn is_bad_value(sql_state: &str) -> bool {
    sql_state.starts_with("22") || sql_state.starts_with("23")
}
