//! Implements the API's traits: the sink is also the pipeline's checkpoint store.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use shardgate_api::{
    Checklist, CheckpointStore, Claim, Entry, EntryTable, Error, Holder, LetterPlace, LetterReader,
    Need, Record, Result, TableLog, TransactionalSink, async_trait,
};

use crate::privileges;
use crate::rows::keys::RowKeys;
use crate::settings::Settings;
use crate::sink_state::SinkState;
use crate::store::dead_letters;
use crate::table::ddl;
use crate::transaction::PostgresTransaction;

pub(crate) struct PostgresSink(Arc<SinkState>);

impl PostgresSink {
    pub(crate) fn new(settings: Settings) -> Self {
        Self(Arc::new(SinkState::new(settings)))
    }
}

#[async_trait]
impl CheckpointStore for PostgresSink {
    async fn set_up(&self) -> Result<()> {
        let (settings, connection) = (&self.0.settings, self.0.settings.server.connect().await?);
        if let Some(name) = settings.table.fixed().filter(|_| settings.lists_columns) {
            ddl::create_configured(&connection, settings, name).await?;
        }
        self.0.checkpoint_tables(&connection).await?.create(&connection).await?;
        match &settings.dead_letter_table {
            Some(table) => dead_letters::create(&connection, table).await,
            None => Ok(()),
        }
    }

    async fn claim(&self, holder: Holder) -> Result<Claim> {
        let transaction = PostgresTransaction::claim(Arc::clone(&self.0), holder).await?;
        // G1: after a failover, the shared reader may still be connected to the old server, which
        // can be ahead of the new one.
        self.0.reader.lock().await.take();
        let table = ClaimedTable {
            state: Arc::clone(&self.0),
            holder,
            epoch: Arc::clone(&transaction.epoch),
        };
        let log = TableLog::new(Arc::new(table), self.0.commits.subscribe());
        Ok(Claim::new(Box::new(transaction), Box::new(log)))
    }

    async fn fence(&self, holder: Holder) -> Result<()> {
        let connection = self.0.settings.server.connect().await?;
        self.0.checkpoint_tables(&connection).await?.fence(&connection, holder).await.map(drop)
    }

    fn letter_place(&self) -> Option<LetterPlace> {
        Some(LetterPlace::Table)
    }

    fn location(&self) -> String {
        let Settings { server, table, .. } = &*self.0.settings;
        let schema = table.schema().map(|schema| format!("the schema {schema} of "));
        format!("{}{}", schema.unwrap_or_default(), server.database())
    }

    async fn exists(&self) -> Result<bool> {
        let (settings, connection) = (&self.0.settings, self.0.settings.server.connect().await?);
        if let Some(name) = settings.table.fixed().filter(|_| settings.lists_columns)
            && name.find(&connection).await?.is_none()
        {
            return Ok(false);
        }
        Ok(self
            .0
            .checkpoint_tables(&connection)
            .await?
            .checkpoints
            .find(&connection)
            .await?
            .is_some())
    }

    async fn letters(&self) -> Result<Box<dyn LetterReader>> {
        let Settings { dead_letter_table, server, context, .. } = &*self.0.settings;
        let table = dead_letter_table
            .clone()
            .ok_or(Error::fail("the pipeline has no dead-letter table"))?;
        Ok(Box::new(
            dead_letters::DeadLetterReader::open(
                server.connect().await?,
                table,
                &context.letter_owners(),
            )
            .await?,
        ))
    }

    async fn check(&self, list: &mut Checklist) {
        privileges::check(&self.0.settings, list).await;
    }

    fn needs(&self) -> Vec<Need> {
        privileges::needs(&self.0.settings)
    }
}

#[async_trait]
impl TransactionalSink for PostgresSink {
    fn default_commit_interval(&self) -> Duration {
        Duration::from_millis(500)
    }

    async fn replaced_keys(&self, records: &[Record]) -> Result<Vec<Option<Vec<u8>>>> {
        let settings = &self.0.settings;
        if !settings.is_upsert {
            return Ok(vec![None; records.len()]);
        }
        let mut cached = self.0.row_keys.lock().await;
        let row_keys = match cached.take().filter(|row_keys| !row_keys.is_closed()) {
            Some(row_keys) => cached.insert(row_keys),
            None => {
                let connection = settings.server.connect().await?;
                let schema = self.0.checkpoint_tables(&connection).await?.schema();
                cached.insert(RowKeys::new(connection, schema))
            }
        };
        let mut keys = Vec::new();
        for record in records {
            keys.push(row_keys.of(record, settings).await?);
        }
        Ok(keys)
    }
}

/// The checkpoint table as one holder reads it. Each read also checks that holder's epoch.
struct ClaimedTable {
    state: Arc<SinkState>,
    holder: Holder,
    epoch: Arc<AtomicI64>,
}

#[async_trait]
impl EntryTable for ClaimedTable {
    async fn rows(&self, after: i64, limit: usize) -> Result<Vec<(i64, Entry)>> {
        let Self { state, holder, epoch } = self;
        let mut reader = state.reader.lock().await;
        let connection = match reader.as_ref().filter(|reader| !reader.client.is_closed()) {
            Some(connection) => Arc::clone(connection),
            None => Arc::clone(reader.insert(Arc::new(state.settings.server.connect().await?))),
        };
        drop(reader);
        let own = (*holder, epoch.load(Ordering::Relaxed));
        let rows =
            state.checkpoint_tables(&connection).await?.rows(&connection, own, after, limit).await;
        // After a failover, this connection may still go to the old server.
        if rows.is_err() {
            state.reader.lock().await.take_if(|reader| Arc::ptr_eq(reader, &connection));
        }
        rows
    }
}
