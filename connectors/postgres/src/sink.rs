//! The sink as a checkpoint store.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use shardgate_api::{
    Checklist, CheckpointStore, Claim, Entry, EntryTable, Error, Holder, LetterPlace, LetterReader,
    Need, Record, Result, TableLog, TransactionalSink, async_trait,
};
use tokio::sync::{Mutex, OnceCell, watch};

use crate::config::Settings;
use crate::connection::Connection;
use crate::ledger::Ledger;
use crate::row_keys::RowKeys;
use crate::statement_size::StatementSize;
use crate::transaction::Session;
use crate::{letters, rights, table};

pub(crate) struct PostgresSink(Arc<Shared>);

pub(crate) struct Shared {
    pub settings: Arc<Settings>,
    pub commits: watch::Sender<()>,
    pub copy_size: Arc<StatementSize>,
    pub letters_size: StatementSize,
    ledger: OnceCell<Ledger>,
    /// Only a replay has these.
    row_keys: Mutex<Option<RowKeys>>,
    /// All tasks read the checkpoints through it.
    reader: Mutex<Option<Arc<Connection>>>,
}

impl PostgresSink {
    pub(crate) fn new(settings: Settings) -> Self {
        Self(Arc::new(Shared {
            settings: Arc::new(settings),
            commits: watch::Sender::default(),
            copy_size: Arc::default(),
            letters_size: StatementSize::default(),
            ledger: OnceCell::new(),
            row_keys: Mutex::default(),
            reader: Mutex::default(),
        }))
    }
}

impl Shared {
    pub(crate) async fn ledger(&self, connection: &Connection) -> Result<&Ledger> {
        let Settings { table, context, .. } = &*self.settings;
        let find = async || {
            Ok(Ledger::new(table.find(connection).await?.ok_or_else(|| table.missing())?, context))
        };
        self.ledger.get_or_try_init(find).await
    }
}

#[async_trait]
impl CheckpointStore for PostgresSink {
    async fn set_up(&self) -> Result<()> {
        let (settings, connection) = (&self.0.settings, self.0.settings.server.connect().await?);
        if let Some(columns) = &settings.columns {
            table::create(&connection, settings, columns).await?;
        }
        self.0.ledger(&connection).await?.create(&connection).await?;
        match &settings.letters {
            Some(table) => letters::create(&connection, table).await,
            None => Ok(()),
        }
    }

    async fn claim(&self, holder: Holder) -> Result<Claim> {
        let session = Session::claim(Arc::clone(&self.0), holder).await?;
        // G1: after a failover, the reader may still lead to the old server, which can be ahead of this one.
        self.0.reader.lock().await.take();
        let table =
            ClaimedTable { shared: Arc::clone(&self.0), holder, epoch: Arc::clone(&session.epoch) };
        let log = TableLog::new(Arc::new(table), self.0.commits.subscribe());
        Ok(Claim::new(Box::new(session), Box::new(log)))
    }

    async fn fence(&self, holder: Holder) -> Result<()> {
        let connection = self.0.settings.server.connect().await?;
        self.0.ledger(&connection).await?.fence(&connection, holder).await.map(drop)
    }

    fn letter_place(&self) -> Option<LetterPlace> {
        Some(LetterPlace::Table)
    }

    fn location(&self) -> String {
        let Settings { server, table, .. } = &*self.0.settings;
        let schema = table.schema.as_ref().map(|schema| format!("the schema {schema} of "));
        format!("{}{}", schema.unwrap_or_default(), server.database())
    }

    async fn exists(&self) -> Result<bool> {
        let (settings, connection) = (&self.0.settings, self.0.settings.server.connect().await?);
        if settings.columns.is_some() && settings.table.find(&connection).await?.is_none() {
            return Ok(false);
        }
        Ok(self.0.ledger(&connection).await?.checkpoints.find(&connection).await?.is_some())
    }

    async fn letters(&self) -> Result<Box<dyn LetterReader>> {
        let Settings { letters, server, context, .. } = &*self.0.settings;
        let table = letters.clone().ok_or(Error::fail("the pipeline has no dead-letter table"))?;
        Ok(Box::new(
            letters::Letters::open(server.connect().await?, table, &context.letter_owners())
                .await?,
        ))
    }

    async fn check(&self, list: &mut Checklist) {
        rights::check(&self.0.settings, list).await;
    }

    fn needs(&self) -> Vec<Need> {
        rights::needs(&self.0.settings)
    }
}

#[async_trait]
impl TransactionalSink for PostgresSink {
    fn default_commit_interval(&self) -> Duration {
        Duration::from_millis(500)
    }

    async fn replaced_keys(&self, records: &[Record]) -> Result<Vec<Option<Vec<u8>>>> {
        let settings = &self.0.settings;
        if settings.key.is_empty() {
            return Ok(vec![None; records.len()]);
        }
        let mut cached = self.0.row_keys.lock().await;
        let row_keys = match cached.take().filter(|row_keys| !row_keys.is_closed()) {
            Some(row_keys) => cached.insert(row_keys),
            None => cached.insert(RowKeys::new(settings).await?),
        };
        let mut keys = Vec::new();
        for record in records {
            keys.push(row_keys.of(record, settings).await?);
        }
        Ok(keys)
    }
}

/// The checkpoints as one holder reads them.
struct ClaimedTable {
    shared: Arc<Shared>,
    holder: Holder,
    epoch: Arc<AtomicI64>,
}

#[async_trait]
impl EntryTable for ClaimedTable {
    async fn rows(&self, after: i64, limit: usize) -> Result<Vec<(i64, Entry)>> {
        let Self { shared, holder, epoch } = self;
        let mut reader = shared.reader.lock().await;
        let connection = match reader.as_ref().filter(|reader| !reader.client.is_closed()) {
            Some(connection) => Arc::clone(connection),
            None => Arc::clone(reader.insert(Arc::new(shared.settings.server.connect().await?))),
        };
        drop(reader);
        let own = (*holder, epoch.load(Ordering::Relaxed));
        let rows = shared.ledger(&connection).await?.rows(&connection, own, after, limit).await;
        // After a failover, this connection may still lead to the old server.
        if rows.is_err() {
            shared.reader.lock().await.take_if(|reader| Arc::ptr_eq(reader, &connection));
        }
        rows
    }
}
