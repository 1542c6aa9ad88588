//! The state that the sink shares with its transactions and checkpoint logs.

use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use shardgate_api::{Error, Result};
use tokio::sync::{Mutex, OnceCell, watch};

use crate::client::connection::Connection;
use crate::client::statement_size::StatementSize;
use crate::rows::keys::RowKeys;
use crate::settings::Settings;
use crate::store::checkpoint_tables::CheckpointTables;

/// After a conflict, tasks take turns for this long before they try to write side by side again.
const TURNS_LAST: Duration = Duration::from_secs(10);

/// The settings, caches and connections that a pipeline's tasks share within one worker.
pub(crate) struct SinkState {
    pub settings: Arc<Settings>,
    pub commits: watch::Sender<()>,
    pub statement_size: Arc<StatementSize>,
    pub dead_letter_size: StatementSize,
    checkpoint_tables: OnceCell<CheckpointTables>,
    last_conflict: std::sync::Mutex<Option<Instant>>,
    /// Used only by a dead-letter replay.
    pub row_keys: Mutex<Option<RowKeys>>,
    /// The connection through which all tasks read the checkpoints.
    pub reader: Mutex<Option<Arc<Connection>>>,
}

impl SinkState {
    pub(crate) fn new(settings: Settings) -> Self {
        Self {
            settings: Arc::new(settings),
            commits: watch::Sender::default(),
            statement_size: Arc::default(),
            dead_letter_size: StatementSize::default(),
            checkpoint_tables: OnceCell::new(),
            last_conflict: None.into(),
            row_keys: Mutex::default(),
            reader: Mutex::default(),
        }
    }

    pub(crate) fn note_conflict(&self) {
        *self.last_conflict.lock().unwrap_or_else(PoisonError::into_inner) = Some(Instant::now());
    }

    pub(crate) fn are_turns_needed(&self) -> bool {
        let last_conflict = self.last_conflict.lock().unwrap_or_else(PoisonError::into_inner);
        last_conflict.is_some_and(|time| time.elapsed() < TURNS_LAST)
    }

    /// The checkpoint tables. The first call looks up the schema of the sink's tables.
    pub(crate) async fn checkpoint_tables(
        &self,
        connection: &Connection,
    ) -> Result<&CheckpointTables> {
        let find = async || {
            Ok(CheckpointTables::new(self.schema(connection).await?, &self.settings.context))
        };
        self.checkpoint_tables.get_or_try_init(find).await
    }

    async fn schema(&self, connection: &Connection) -> Result<String> {
        let Settings { table, creates_tables, .. } = &*self.settings;
        if let Some(name) = table.fixed() {
            match name.find(connection).await? {
                Some(schema) => return Ok(schema),
                None if !creates_tables => return Err(name.missing()),
                None => {}
            }
        }
        let select = "SELECT nspname::text FROM pg_namespace WHERE nspname = coalesce($1::text, current_schema())";
        let found = connection
            .run("look up the schema", connection.client.query_opt(select, &[&table.schema()]))
            .await?;
        found
            .map(|row| row.get(0))
            .ok_or_else(|| Error::retry(format!("the schema of {table} does not exist. Create it")))
    }
}
