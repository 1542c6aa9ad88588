//! The tables of checkpoints and epochs, and the fencing of writers.
//!
//! G1: a claim raises its holder's epoch. A commit also raises the epoch, but only if the epoch
//! still has the value that this writer last stored. A claim waits for a commit in progress. So the
//! old writer commits before the claim loads the checkpoints, or never.
//!
//! The epoch also proves that the database has not gone back in time. A restored database, or a
//! standby that lacks the last commits, has a lower epoch. Commits and reads both fail there.
//!
//! A frozen writer's uncommitted rows would block its successor. Each transaction therefore holds
//! an advisory lock, which a claim uses to find and terminate that writer's session.

use std::time::Duration;

use shardgate_api::{Context, Entry, Error, Holder, Result};
use tokio_postgres::error::SqlState;

use crate::client::connection::{Connection, DEADLINE};
use crate::client::statement_size::StatementSize;
use crate::table::name::{TableName, quote};

const SCHEMA: &str = include_str!("../../schema-1.sql");

const END_SESSIONS: &str = "
    SELECT pg_terminate_backend(pid) FROM pg_locks
    WHERE locktype = 'advisory' AND classid = $1 AND objid = $2 AND objsubid = 2
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";

/// The pseudo-holder whose epoch row numbers the entries. The lock on that row makes entries commit
/// in the order of their numbers.
const COUNTER: &str = "entries";

/// An epoch rises by a random step of up to this size. After a restore, a new writer's epoch is
/// then unlikely to equal the epoch of a writer from before the restore.
const MAX_EPOCH_STEP: i64 = 1 << 24;

/// The second key of the advisory lock with which writers take turns. The keys of holders are never
/// negative.
const TURN_LOCK: i32 = -1;

fn step() -> i64 {
    fastrand::i64(1..=MAX_EPOCH_STEP)
}

pub(crate) struct CheckpointTables {
    pub checkpoints: TableName,
    pub epochs: TableName,
    /// `CLUSTER.PIPELINE`.
    pipeline: String,
    /// The server ends a transaction that is idle for this long. This is the fallback if a claim
    /// lacks the privilege to terminate a session.
    idle_limit: Duration,
    statement_size: StatementSize,
}

impl CheckpointTables {
    /// `schema` is the schema of the sink's table, so the location does not depend on which user
    /// connects.
    pub(crate) fn new(schema: String, context: &Context) -> Self {
        let table = |name: &str| TableName { schema: Some(schema.clone()), name: name.into() };
        Self {
            checkpoints: table("shardgate_checkpoints"),
            epochs: table("shardgate_epochs"),
            pipeline: format!("{}.{}", context.cluster, context.pipeline),
            idle_limit: context.commit_interval.unwrap_or_default() + DEADLINE,
            statement_size: StatementSize::default(),
        }
    }

    pub(crate) async fn create(&self, connection: &Connection) -> Result<()> {
        let schema = quote(&self.schema());
        self.checkpoints.ensure(connection, &SCHEMA.replace("{schema}", &schema)).await
    }

    fn lock(&self, holder: Holder) -> [u32; 2] {
        [format!("{}{}", self.epochs, self.pipeline), holder.to_string()]
            .map(|text| crc32fast::hash(text.as_bytes()) >> 1)
    }

    /// The statement that adds `$3` to the epoch of the holder `$2`.
    fn raise(&self) -> String {
        format!(
            "INSERT INTO {} AS old VALUES ($1, $2, $3) ON CONFLICT (pipeline, holder) \
             DO UPDATE SET epoch = old.epoch + excluded.epoch RETURNING epoch",
            self.epochs
        )
    }

    /// Returns the holder's new epoch.
    pub(crate) async fn fence(&self, connection: &Connection, holder: Holder) -> Result<i64> {
        let (client, action, [class, object]) =
            (&connection.client, format!("take over as {holder}"), self.lock(holder));
        let end_sessions = async || match client.execute(END_SESSIONS, &[&class, &object]).await {
            Err(error) if error.code() != Some(&SqlState::INSUFFICIENT_PRIVILEGE) => Err(error),
            _ => Ok(()),
        };
        // Terminate sessions twice. A writer that is frozen in its commit locks the epoch's row,
        // and a running writer may begin a new transaction before the epoch is raised.
        connection.run(&action, end_sessions()).await?;
        let raised = connection
            .run(
                &action,
                client.query_one(&self.raise(), &[&self.pipeline, &holder.to_string(), &step()]),
            )
            .await?;
        connection.run(&action, end_sessions()).await.map(|()| raised.get(0))
    }

    /// The schema of the checkpoint tables.
    pub(crate) fn schema(&self) -> String {
        self.epochs.schema.clone().unwrap_or_default()
    }

    /// The statement that a transaction runs before it writes rows. With `is_exclusive`, it waits for
    /// the pipeline's other transactions that have written rows, and keeps new ones waiting.
    pub(crate) fn take_turn(&self, is_exclusive: bool) -> String {
        let ([class, _], mode) =
            (self.lock(Holder::Replay), if is_exclusive { "" } else { "_shared" });
        format!("SELECT pg_advisory_xact_lock{mode}({class}, {TURN_LOCK})")
    }

    /// Begins a transaction, and checks the epoch.
    pub(crate) async fn begin(
        &self,
        connection: &Connection,
        holder: Holder,
        epoch: i64,
    ) -> Result<()> {
        let ([class, object], idle_millis) = (self.lock(holder), self.idle_limit.as_millis());
        // A deferred constraint would fail at the commit, where the error does not identify the
        // row.
        let begin = format!(
            "BEGIN ISOLATION LEVEL READ COMMITTED; SET CONSTRAINTS ALL IMMEDIATE; SET LOCAL timezone = 'UTC'; \
             SET LOCAL idle_in_transaction_session_timeout = {idle_millis}; \
             SELECT pg_advisory_xact_lock_shared({class}, {object})"
        );
        connection.run("begin a transaction", connection.client.batch_execute(&begin)).await?;
        self.advance(connection, holder, epoch, None).await
    }

    /// Fails unless the holder's epoch is `epoch`. If `next` is given, also sets the epoch to
    /// `next`, which locks its row.
    async fn advance(
        &self,
        connection: &Connection,
        holder: Holder,
        epoch: i64,
        next: Option<i64>,
    ) -> Result<()> {
        let statement = match next {
            Some(next) => format!("UPDATE {} SET epoch = {next}", self.epochs),
            None => format!("SELECT FROM {}", self.epochs),
        };
        let statement = format!("{statement} WHERE pipeline = $1 AND holder = $2 AND epoch = $3");
        let holder = holder.to_string();
        let found = async {
            connection.client.execute(&statement, &[&self.pipeline, &holder, &epoch]).await
        };
        if connection.run("check the epoch", found).await? == 0 {
            return Err(Error::retry(
                "cannot commit: fenced by another worker with this pipeline, or the database was restored",
            ));
        }
        Ok(())
    }

    /// Returns the holder's new epoch.
    pub(crate) async fn commit(
        &self,
        connection: &Connection,
        holder: Holder,
        epoch: i64,
        entries: Vec<Entry>,
    ) -> Result<i64> {
        let next = epoch.saturating_add(step());
        self.advance(connection, holder, epoch, Some(next)).await?;
        let store = format!(
            "WITH counter AS ({raise}),
             entries AS (SELECT sha256(key) AS digest, * FROM unnest($4::bytea[], $5::bytea[]) WITH ORDINALITY AS e (key, value, place)),
             deleted AS (DELETE FROM {table} WHERE pipeline = $1 AND digest = ANY (ARRAY(SELECT digest FROM entries WHERE value IS NULL)))
             INSERT INTO {table} SELECT $1, digest, epoch - $3 + place, key, value FROM entries, counter WHERE value IS NOT NULL
             ON CONFLICT (pipeline, digest) DO UPDATE SET number = excluded.number, value = excluded.value",
            raise = self.raise(),
            table = self.checkpoints,
        );
        let (client, size) = (&connection.client, &self.statement_size);
        let mut entries = entries.into_iter().map(|entry| (entry.key, entry.value));
        while entries.len() > 0 {
            let (keys, values): (Vec<_>, Vec<_>) = entries.by_ref().take(size.rows()).unzip();
            let count = keys.len() as i64;
            let statement = async {
                client.execute(&store, &[&self.pipeline, &COUNTER, &count, &keys, &values]).await
            };
            size.run(connection, "store the checkpoint", keys.len(), statement).await?;
        }
        connection.run("commit", client.batch_execute("COMMIT")).await.map(|()| next)
    }

    /// Returns the rows after the number `after`. Fails if the server has not reached that number,
    /// or the holder's `epoch`.
    pub(crate) async fn rows(
        &self,
        connection: &Connection,
        (holder, epoch): (Holder, i64),
        after: i64,
        limit: usize,
    ) -> Result<Vec<(i64, Entry)>> {
        let Self { checkpoints, epochs, pipeline, .. } = self;
        // The join yields no rows on a server that is behind, and one row of nulls if there are no
        // new entries.
        let select = format!(
            "SELECT number, key, value FROM {epochs} own LEFT JOIN
               (SELECT number, key, value FROM {checkpoints} WHERE pipeline = $1 AND number > $2 ORDER BY number LIMIT {limit}) new ON true
             WHERE pipeline = $1 AND holder = $3 AND epoch >= $4
               AND $2 <= coalesce((SELECT epoch FROM {epochs} WHERE pipeline = $1 AND holder = '{COUNTER}'), 0)
             ORDER BY number"
        );
        let holder = holder.to_string();
        let query =
            async { connection.client.query(&select, &[pipeline, &after, &holder, &epoch]).await };
        let mut rows = connection.run("read the checkpoints", query).await?;
        if rows.is_empty() {
            return Err(Error::retry(
                "the database lacks what this task has committed. It was restored, or has failed over. The task resumes from the checkpoints that the database has now",
            ));
        }
        rows.retain(|row| row.try_get::<_, Option<i64>>(0).is_ok_and(|number| number.is_some()));
        let entry = |row: tokio_postgres::Row| {
            Ok((row.try_get(0)?, Entry::new(row.try_get(1)?, row.try_get(2)?)))
        };
        rows.into_iter()
            .map(entry)
            .collect::<Result<_, _>>()
            .map_err(|error| connection.failed("read the checkpoints", error))
    }
}
