//! Normalizes row keys, so that keys which the server treats as equal have the same bytes. A
//! dead-letter replay compares rows by these keys.

use shardgate_api::{Record, Result};
use tokio_postgres::types::{ToSql, Type};

use crate::client::connection::Connection;
use crate::rows::mapper::RowMapper;
use crate::rows::table::{Kind, Table};
use crate::settings::Settings;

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
    table: Table,
    /// The normalizing query for each key column. `None` if the column's text needs no change.
    queries: Vec<Option<String>>,
}

impl RowKeys {
    pub(crate) async fn new(settings: &Settings) -> Result<Self> {
        let connection = settings.server.connect().await?;
        let table = Table::read(&connection, settings).await?;
        let (name, mut queries) = (settings.table.to_string(), Vec::new());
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
        Ok(Self { connection, table, queries })
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.connection.client.is_closed()
    }

    /// The normalized key of the row that `record` upserts or deletes. `None` if the record has no
    /// valid key.
    pub(crate) async fn of(&self, record: &Record, settings: &Settings) -> Result<Option<Vec<u8>>> {
        let Some(texts) = RowMapper::new(&self.table, settings, None).key_texts(record) else {
            return Ok(None);
        };
        let mut key = Vec::new();
        for ((text, query), column) in texts.into_iter().zip(&self.queries).zip(&self.table.key) {
            let column = &self.table.columns[*column];
            let is_integer = [Type::INT2, Type::INT4, Type::INT8]
                .iter()
                .any(|each| each.oid() == column.type_id);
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
