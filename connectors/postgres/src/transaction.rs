//! A holder's connection, and the transactions on it.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use shardgate_api::{
    DeadLetter, Entry, Error, Holder, Record, Rejected, Result, Transaction, async_trait,
};

use crate::client::connection::Connection;
use crate::rows::writer::RowWriter;
use crate::settings::OnTombstone;
use crate::sink_state::SinkState;
use crate::store::dead_letters;

pub(crate) struct PostgresTransaction {
    state: Arc<SinkState>,
    connection: Connection,
    holder: Holder,
    /// The holder's epoch after its last commit. The claim's log also reads it.
    pub epoch: Arc<AtomicI64>,
    is_open: bool,
    /// `None` for a holder that writes no records.
    row_writer: Option<RowWriter>,
}

impl PostgresTransaction {
    pub(crate) async fn claim(state: Arc<SinkState>, holder: Holder) -> Result<Self> {
        let connection = state.settings.server.connect().await?;
        let checkpoint_tables = state.checkpoint_tables(&connection).await?;
        let epoch = Arc::new(AtomicI64::new(checkpoint_tables.fence(&connection, holder).await?));
        let row_writer = match holder {
            Holder::Task(_) | Holder::Replay => {
                let written = [
                    &state.settings.table,
                    &checkpoint_tables.checkpoints,
                    &checkpoint_tables.epochs,
                ];
                for table in written.into_iter().chain(&state.settings.dead_letter_table) {
                    table.require_logged(&connection).await?;
                }
                let (settings, size) = (Arc::clone(&state.settings), Arc::clone(&state.copy_size));
                Some(RowWriter::new(&connection, settings, size).await?)
            }
            _ => None,
        };
        Ok(Self { state, connection, holder, epoch, is_open: false, row_writer })
    }

    async fn begin(&mut self) -> Result<()> {
        if !std::mem::replace(&mut self.is_open, true) {
            let checkpoint_tables = self.state.checkpoint_tables(&self.connection).await?;
            let deletes = self.state.settings.on_tombstone == OnTombstone::Delete;
            checkpoint_tables
                .begin(&self.connection, self.holder, self.epoch.load(Relaxed), deletes)
                .await?;
        }
        Ok(())
    }
}

#[async_trait]
impl Transaction for PostgresTransaction {
    async fn write(&mut self, records: Vec<Record>) -> Result<Vec<(usize, Rejected)>> {
        self.begin().await?;
        let row_writer =
            self.row_writer.as_mut().ok_or_else(|| Error::fail("only a task writes records"))?;
        let rejected = row_writer.load(&self.connection, &records).await?.into_iter();
        Ok(rejected
            .map(|(index, reason)| (index, Rejected::new(records[index].clone(), reason)))
            .collect())
    }

    async fn set_aside(&mut self, letters: Vec<DeadLetter>) -> Result<()> {
        self.begin().await?;
        let settings = &self.state.settings;
        let table = settings
            .dead_letter_table
            .as_ref()
            .ok_or_else(|| Error::fail("the pipeline has no dead-letter table"))?;
        let (pipeline, size) = (&settings.context.pipeline, &self.state.dead_letter_size);
        let mut rest = &letters[..];
        while !rest.is_empty() {
            let (some, later) = rest.split_at(size.rows().min(rest.len()));
            dead_letters::insert(&self.connection, table, pipeline, some, size).await?;
            rest = later;
        }
        Ok(())
    }

    async fn commit(&mut self, checkpoint: Vec<Entry>) -> Result<()> {
        self.begin().await?;
        let checkpoint_tables = self.state.checkpoint_tables(&self.connection).await?;
        let epoch = checkpoint_tables
            .commit(&self.connection, self.holder, self.epoch.load(Relaxed), checkpoint)
            .await?;
        self.epoch.store(epoch, Relaxed);
        self.is_open = false;
        self.state.commits.send_replace(());
        Ok(())
    }
}
