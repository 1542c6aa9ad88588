//! An in-memory transactional sink with faults that its suite must find.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::ConfigError;
use shardgate_api::*;
use tokio::sync::watch;

use crate::{check_sink, check_store_restore, json};

#[derive(Clone, Default)]
struct Tables {
    epochs: HashMap<Holder, u64>,
    log: Vec<Entry>,
    rows: String,
}

/// A separate server for each fault.
static SERVERS: Mutex<BTreeMap<String, Tables>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Deserialize, JsonSchema)]
struct Database {
    fault: String,
}

impl Database {
    fn tables<T>(&self, work: impl FnOnce(&mut Tables) -> T) -> T {
        work(SERVERS.lock().unwrap().entry(self.fault.clone()).or_default())
    }

    fn raise(&self, holder: Holder) -> u64 {
        let step = fastrand::u64(1..1 << 40);
        self.tables(|tables| {
            *tables.epochs.entry(holder).and_modify(|epoch| *epoch += step).or_default()
        })
    }
}

impl TransactionalSinkConfig for Database {
    const TYPE: &'static str = "database";

    fn build(self, _: &Context) -> Result<impl TransactionalSink, ConfigError> {
        Ok(self)
    }
}

impl TransactionalSink for Database {
    fn default_commit_interval(&self) -> Duration {
        Duration::from_secs(1)
    }
}

#[async_trait]
impl CheckpointStore for Database {
    async fn set_up(&self) -> Result<()> {
        Ok(())
    }

    async fn claim(&self, holder: Holder) -> Result<Claim> {
        let holder = if self.fault == "one epoch for all tasks" { Holder::Task(0) } else { holder };
        let session =
            Session { database: self.clone(), holder, epoch: self.raise(holder), rows: None };
        Ok(Claim::new(
            Box::new(session),
            Box::new(TableLog::new(Arc::new(self.clone()), watch::channel(()).1)),
        ))
    }

    async fn fence(&self, holder: Holder) -> Result<()> {
        if self.fault != "fences only in a claim" {
            self.raise(holder);
        }
        Ok(())
    }
}

#[async_trait]
impl EntryTable for Database {
    async fn rows(&self, after: i64, limit: usize) -> Result<Vec<(i64, Entry)>> {
        let rows = |tables: &mut Tables| {
            (1..)
                .zip(&tables.log)
                .skip(after as usize)
                .take(limit)
                .map(|(number, entry)| (number, entry.clone()))
                .collect()
        };
        Ok(self.tables(rows))
    }
}

struct Session {
    database: Database,
    holder: Holder,
    epoch: u64,
    rows: Option<String>,
}

impl Session {
    fn check(&self) -> Result<()> {
        let is_current = self.database.tables(|tables| tables.epochs[&self.holder] == self.epoch);
        is_current.then_some(()).ok_or_else(|| Error::retry("fenced"))
    }
}

#[async_trait]
impl Transaction for Session {
    async fn write(&mut self, records: Vec<Record>) -> Result<Vec<(usize, Rejected)>> {
        self.check()?;
        let values = records.iter().flat_map(|record| record.value.as_deref());
        self.rows.get_or_insert_default().extend(values.map(String::from_utf8_lossy));
        Ok(Vec::new())
    }

    async fn commit(&mut self, mut checkpoint: Vec<Entry>) -> Result<()> {
        let fault = &*self.database.fault;
        if fault != "checks its epoch too early" {
            self.check()?;
        }
        checkpoint.retain(|entry| entry.value.is_some() || fault != "never deletes");
        self.database.tables(|tables| tables.rows.extend(self.rows.take()));
        if fault == "commits in two steps" {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        self.database.tables(|tables| tables.log.extend(checkpoint));
        if !["raises its epoch only in a claim", "checks its epoch too early"].contains(&fault) {
            self.epoch = self.database.raise(self.holder);
        }
        Ok(())
    }
}

#[test]
fn a_faulty_transactional_sink_is_told_its_fault() {
    let check = |fault: &str| {
        let (registry, database) = (
            Registry::default().transactional_sink::<Database>(),
            Database { fault: fault.into() },
        );
        check_sink(&registry, json!({ "type": "database", "fault": fault }), || {
            database.tables(|tables| tables.rows.clone())
        })
    };
    super::assert_found(
        check,
        &[
            (
                "checks its epoch too early",
                "after a later claim: the earlier holder has still committed",
            ),
            (
                "fences only in a claim",
                "after `CheckpointStore::fence`: the earlier holder has still committed",
            ),
            (
                "one epoch for all tasks",
                "after another task's claim: `Transaction::write` failed: fenced",
            ),
            ("never deletes", "where nothing is committed"),
            (
                "commits in two steps",
                "after `Transaction::commit` was cancelled: a reader sees record",
            ),
        ],
    );
}

#[test]
fn a_store_that_does_not_notice_a_restore_is_told_so() {
    let check = |fault: &str| {
        // The other test already uses the server called `none`.
        let database = Database { fault: fault.replace("none", "none, with restores") };
        check_store_restore(
            |_| Ok(database.clone()),
            |_| database.tables(|tables| tables.clone()),
            |_, backup| database.tables(|tables| *tables = backup),
        )
    };
    let words = "lost a commit: the holder from before the restore has still committed";
    super::assert_found(check, &[("raises its epoch only in a claim", words)]);
}
