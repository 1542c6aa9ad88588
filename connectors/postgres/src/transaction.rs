//! A holder's connection, and the transactions on it.
//!
//! Tasks that write the same rows, or alter the same table, must not deadlock. So a task never waits long
//! for a lock while it holds one. If a write meets another's lock, the task undoes that write and commits
//! what it wrote before. Holding nothing, it then waits for its turn to write alone.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use shardgate_api::{
    DeadLetter, Entry, Error, Holder, Offered, Record, Rejected, Result, Transaction, async_trait,
};

use crate::client::connection::Connection;
use crate::client::errors::is_conflict;
use crate::sink_state::SinkState;
use crate::store::dead_letters;
use crate::write::{Method, RowWriter, Stop};

/// How long a write waits for a lock unless it has the turn. The server looks for deadlocks after 1 s.
const LOCK_PATIENCE: Duration = Duration::from_millis(100);

/// What the open transaction holds.
#[derive(Clone, Copy, PartialEq)]
enum Holding {
    NoRows,
    Rows,
    /// The turn to write alone, or a lock on a whole table. Others wait for the commit.
    Everything,
}

pub(crate) struct PostgresTransaction {
    state: Arc<SinkState>,
    connection: Connection,
    holder: Holder,
    /// The holder's epoch after its last commit. The claim's log also reads it.
    pub epoch: Arc<AtomicI64>,
    is_open: bool,
    holding: Holding,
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
                let written = [&checkpoint_tables.checkpoints, &checkpoint_tables.epochs];
                for table in written.into_iter().chain(&state.settings.dead_letter_table) {
                    table.require_logged(&connection).await?;
                }
                let (settings, size) =
                    (Arc::clone(&state.settings), Arc::clone(&state.statement_size));
                let (schema, is_replay) = (checkpoint_tables.schema(), holder == Holder::Replay);
                Some(RowWriter::new(&connection, settings, schema, size, is_replay).await?)
            }
            _ => None,
        };
        Ok(Self {
            state,
            connection,
            holder,
            epoch,
            is_open: false,
            holding: Holding::NoRows,
            row_writer,
        })
    }

    async fn begin(&mut self) -> Result<()> {
        if !std::mem::replace(&mut self.is_open, true) {
            let checkpoint_tables = self.state.checkpoint_tables(&self.connection).await?;
            checkpoint_tables
                .begin(&self.connection, self.holder, self.epoch.load(Relaxed))
                .await?;
        }
        Ok(())
    }

    /// Returns `None` if the transaction must commit first. Unless it `may_commit`, it waits instead.
    async fn load(
        &mut self,
        records: &[Record],
        may_commit: bool,
    ) -> Result<Option<Vec<(usize, Rejected)>>> {
        self.begin().await?;
        let Self { state, connection, holding, .. } = self;
        let row_writer =
            self.row_writer.as_mut().ok_or_else(|| Error::fail("only a task writes records"))?;
        let tables = state.checkpoint_tables(connection).await?;
        let execute = async |sql: &str| {
            connection.run("write rows", connection.client.batch_execute(sql)).await
        };
        // A task's DELETE would not wait for a row that a replay has inserted and not yet committed.
        let is_replay_alone =
            self.holder == Holder::Replay && (state.settings.is_upsert || state.settings.evolves);
        let mut method = Method::Bulk;
        loop {
            let takes_turn = *holding == Holding::NoRows
                && (is_replay_alone || may_commit && state.are_turns_needed());
            // Undoing the savepoint also releases the turn.
            let mut before = format!("SAVEPOINT batch; {}", tables.take_turn(takes_turn));
            let is_impatient = may_commit && !takes_turn;
            if is_impatient {
                before += &format!("; SET LOCAL lock_timeout = {}", LOCK_PATIENCE.as_millis());
            }
            execute(&before).await?;
            let stop = match row_writer.attempt(connection, records, method).await {
                Ok(written) => {
                    execute("SET LOCAL lock_timeout TO DEFAULT; RELEASE batch").await?;
                    let blocks_others =
                        takes_turn || written.locks_table || *holding == Holding::Everything;
                    *holding = if blocks_others { Holding::Everything } else { Holding::Rows };
                    let reject = |(index, reason): (usize, String)| {
                        (index, Rejected::new(records[index].clone(), reason))
                    };
                    return Ok(Some(written.rejections.into_iter().map(reject).collect()));
                }
                Err(Stop::Failed(error)) if !is_impatient || !is_conflict(&error) => {
                    return Err(error);
                }
                Err(stop) => stop,
            };
            execute("ROLLBACK TO batch; RELEASE batch").await?;
            row_writer.forget_tables();
            match stop {
                Stop::NeedsUpsert => {}
                Stop::NeedsRowByRow => method = Method::RowByRow,
                Stop::Failed(_) => {
                    state.note_conflict();
                    if *holding != Holding::NoRows {
                        return Ok(None);
                    }
                }
            }
        }
    }
}

#[async_trait]
impl Transaction for PostgresTransaction {
    async fn write(&mut self, records: Vec<Record>) -> Result<Vec<(usize, Rejected)>> {
        self.load(&records, false).await.map(Option::unwrap_or_default)
    }

    async fn offer(&mut self, records: Vec<Record>) -> Result<Offered> {
        let rejected = self.load(&records, true).await?;
        Ok(rejected.map_or(Offered::CommitFirst(records), Offered::Written))
    }

    fn wants_commit(&self) -> bool {
        self.holding == Holding::Everything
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
        (self.is_open, self.holding) = (false, Holding::NoRows);
        self.state.commits.send_replace(());
        Ok(())
    }
}
