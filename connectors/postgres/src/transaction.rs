//! A holder's connection, and its transactions.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use shardgate_api::{
    DeadLetter, Entry, Error, Holder, Record, Rejected, Result, Transaction, async_trait,
};

use crate::config::OnTombstone;
use crate::connection::Connection;
use crate::letters;
use crate::loader::Loader;
use crate::sink::Shared;

pub(crate) struct Session {
    shared: Arc<Shared>,
    connection: Connection,
    holder: Holder,
    /// As of its last commit. The claim's log reads it too.
    pub epoch: Arc<AtomicI64>,
    is_open: bool,
    /// Only who writes records has one.
    loader: Option<Loader>,
}

impl Session {
    pub(crate) async fn claim(shared: Arc<Shared>, holder: Holder) -> Result<Self> {
        let connection = shared.settings.server.connect().await?;
        let ledger = shared.ledger(&connection).await?;
        let epoch = Arc::new(AtomicI64::new(ledger.fence(&connection, holder).await?));
        let loader = match holder {
            Holder::Task(_) | Holder::Replay => {
                let written = [&shared.settings.table, &ledger.checkpoints, &ledger.epochs];
                for table in written.into_iter().chain(&shared.settings.letters) {
                    table.require_logged(&connection).await?;
                }
                let (settings, size) =
                    (Arc::clone(&shared.settings), Arc::clone(&shared.copy_size));
                Some(Loader::new(&connection, settings, size).await?)
            }
            _ => None,
        };
        Ok(Self { shared, connection, holder, epoch, is_open: false, loader })
    }

    async fn begin(&mut self) -> Result<()> {
        if !std::mem::replace(&mut self.is_open, true) {
            let ledger = self.shared.ledger(&self.connection).await?;
            let deletes = self.shared.settings.on_tombstone == OnTombstone::Delete;
            ledger.begin(&self.connection, self.holder, self.epoch.load(Relaxed), deletes).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl Transaction for Session {
    async fn write(&mut self, records: Vec<Record>) -> Result<Vec<(usize, Rejected)>> {
        self.begin().await?;
        let loader =
            self.loader.as_mut().ok_or_else(|| Error::fail("only a task writes records"))?;
        let rejected = loader.load(&self.connection, &records).await?.into_iter();
        Ok(rejected
            .map(|(index, reason)| (index, Rejected::new(records[index].clone(), reason)))
            .collect())
    }

    async fn set_aside(&mut self, letters: Vec<DeadLetter>) -> Result<()> {
        self.begin().await?;
        let settings = &self.shared.settings;
        let table = settings
            .letters
            .as_ref()
            .ok_or_else(|| Error::fail("the pipeline has no dead-letter table"))?;
        let (pipeline, size) = (&settings.context.pipeline, &self.shared.letters_size);
        let mut rest = &letters[..];
        while !rest.is_empty() {
            let (some, later) = rest.split_at(size.rows().min(rest.len()));
            letters::insert(&self.connection, table, pipeline, some, size).await?;
            rest = later;
        }
        Ok(())
    }

    async fn commit(&mut self, checkpoint: Vec<Entry>) -> Result<()> {
        self.begin().await?;
        let ledger = self.shared.ledger(&self.connection).await?;
        let epoch = ledger
            .commit(&self.connection, self.holder, self.epoch.load(Relaxed), checkpoint)
            .await?;
        self.epoch.store(epoch, Relaxed);
        self.is_open = false;
        self.shared.commits.send_replace(());
        Ok(())
    }
}
