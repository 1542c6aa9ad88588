//! The state that the sink shares with its transactions and checkpoint logs.

use std::sync::Arc;

use shardgate_api::Result;
use tokio::sync::{Mutex, OnceCell, watch};

use crate::client::connection::Connection;
use crate::client::statement_size::StatementSize;
use crate::rows::keys::RowKeys;
use crate::settings::Settings;
use crate::store::checkpoint_tables::CheckpointTables;

/// The settings, caches and connections that a pipeline's tasks share within one worker.
pub(crate) struct SinkState {
    pub settings: Arc<Settings>,
    pub commits: watch::Sender<()>,
    pub copy_size: Arc<StatementSize>,
    pub dead_letter_size: StatementSize,
    checkpoint_tables: OnceCell<CheckpointTables>,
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
            copy_size: Arc::default(),
            dead_letter_size: StatementSize::default(),
            checkpoint_tables: OnceCell::new(),
            row_keys: Mutex::default(),
            reader: Mutex::default(),
        }
    }

    /// The checkpoint tables. The first call looks up the schema of the sink's table.
    pub(crate) async fn checkpoint_tables(
        &self,
        connection: &Connection,
    ) -> Result<&CheckpointTables> {
        let Settings { table, context, .. } = &*self.settings;
        let find = async || {
            Ok(CheckpointTables::new(
                table.find(connection).await?.ok_or_else(|| table.missing())?,
                context,
            ))
        };
        self.checkpoint_tables.get_or_try_init(find).await
    }
}
