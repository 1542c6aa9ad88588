//! Writes and reads the dead-letter table.

use shardgate_api::{
    Bytes, DeadLetter, Error, LetterReader, Record, Result, StoredLetter, Timestamp, Value,
    async_trait,
};
use shardgate_lines::{details_as_json, details_from_json, headers_as_json, headers_from_json};
use tokio_postgres::Row;

use crate::client::connection::Connection;
use crate::client::statement_size::StatementSize;
use crate::table::name::TableName;

pub(crate) async fn create(connection: &Connection, table: &TableName) -> Result<()> {
    let create = format!(
        "CREATE TABLE {table} (
           id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, created_at timestamptz NOT NULL DEFAULT now(),
           pipeline text NOT NULL, stream text NOT NULL, split text NOT NULL, position text, reason text NOT NULL,
           key bytea, value bytea, headers jsonb NOT NULL, details jsonb NOT NULL)"
    );
    table.ensure(connection, &create).await
}

pub(crate) async fn insert(
    connection: &Connection,
    table: &TableName,
    pipeline: &str,
    letters: &[DeadLetter],
    size: &StatementSize,
) -> Result<()> {
    let texts = |text: fn(&DeadLetter) -> Option<String>| -> Vec<_> {
        letters.iter().map(|letter| Some(text(letter)?.replace('\0', "\u{fffd}"))).collect()
    };
    let streams = texts(|letter| Some(letter.split.stream.to_string()));
    let splits = texts(|letter| Some(letter.split.name.to_string()));
    let positions = texts(|letter| letter.position.as_ref().map(ToString::to_string));
    let reasons = texts(|letter| Some(letter.reason.clone()));
    let headers = texts(|letter| Some(headers_as_json(&letter.record.headers).to_string()));
    let details = texts(|letter| Some(details_as_json(letter).to_string()));
    let parts =
        letters.iter().map(|letter| (letter.record.key.as_deref(), letter.record.value.as_deref()));
    let (keys, values): (Vec<_>, Vec<_>) = parts.unzip();
    let insert = format!(
        "INSERT INTO {table} (pipeline, stream, split, position, reason, key, value, headers, details)
         SELECT $1, * FROM unnest($2::text[], $3::text[], $4::text[], $5::text[], $6::bytea[], $7::bytea[],
                                  $8::text[]::jsonb[], $9::text[]::jsonb[])"
    );
    let parameters: [&(dyn tokio_postgres::types::ToSql + Sync); _] =
        [&pipeline, &streams, &splits, &positions, &reasons, &keys, &values, &headers, &details];
    let statement = connection.client.execute(&insert, &parameters);
    size.run(connection, &format!("write to {table}"), letters.len(), statement).await.map(drop)
}

const PAGE_ROWS: usize = 16;

/// Reads dead letters from one snapshot. A task's dead letters commit in the order of their ids, so
/// the snapshot has no gaps.
pub(crate) struct DeadLetterReader {
    connection: Connection,
    table: TableName,
    rows: std::vec::IntoIter<Row>,
    is_at_end: bool,
}

impl DeadLetterReader {
    pub(crate) async fn open(
        connection: Connection,
        table: TableName,
        pipelines: &[String],
    ) -> Result<Self> {
        let is_at_end = table.find(&connection).await?.is_none();
        if !is_at_end {
            let declare = format!(
                "DECLARE letters NO SCROLL CURSOR FOR SELECT id::bigint, (extract(epoch FROM created_at) * 1000)::bigint, \
                 key, value, headers::text, details::text FROM {table} WHERE pipeline = ANY ($1) ORDER BY id"
            );
            let begin = async {
                connection.client.batch_execute("BEGIN READ ONLY").await?;
                connection.client.execute(&declare, &[&pipelines]).await
            };
            connection.run(&format!("read {table}"), begin).await?;
        }
        Ok(Self { connection, table, rows: Vec::new().into_iter(), is_at_end })
    }

    fn letter(&self, row: &Row) -> Option<StoredLetter> {
        let bytes = |column| {
            row.try_get::<_, Option<Vec<u8>>>(column).ok().map(|bytes| bytes.map(Bytes::from))
        };
        let json = |column| serde_json::from_str::<Value>(row.try_get(column).ok()?).ok();
        let (mut record, details) = (Record::new(bytes(2)?, bytes(3)?), json(5)?);
        record.headers = headers_from_json(&json(4)?)?;
        // Use the name without its schema, so the shelf is the same however the config spells the
        // table.
        let shelf = format!(
            "{}/{}",
            self.table.name,
            details["__connect.errors.task.id"].as_str().unwrap_or_default()
        );
        let written = Timestamp::from_millisecond(row.try_get(1).ok()?).ok()?;
        let mut letter = StoredLetter::new(shelf, row.try_get(0).ok()?, written, record);
        letter.details = details_from_json(&details)?;
        Some(letter)
    }
}

#[async_trait]
impl LetterReader for DeadLetterReader {
    async fn next(&mut self) -> Result<Option<StoredLetter>> {
        if self.rows.len() == 0 && !self.is_at_end {
            let (action, fetch) =
                (format!("read {}", self.table), format!("FETCH {PAGE_ROWS} FROM letters"));
            self.rows = self
                .connection
                .run(&action, self.connection.client.query(&fetch, &[]))
                .await?
                .into_iter();
            self.is_at_end = self.rows.len() < PAGE_ROWS;
        }
        let Some(row) = self.rows.next() else { return Ok(None) };
        let id = row.try_get::<_, i64>(0).unwrap_or_default();
        self.letter(&row).map(Some).ok_or_else(|| {
            Error::fail(format!("the row {id} of {} is not a dead letter", self.table))
        })
    }
}
