//! The table of dead letters.

use shardgate_api::{DeadLetter, Result};
use shardgate_lines::{details_as_json, headers_as_json};

use crate::connection::Connection;
use crate::table::TableName;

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
    connection
        .run(&format!("write to {table}"), connection.client.execute(&insert, &parameters))
        .await
        .map(drop)
}
