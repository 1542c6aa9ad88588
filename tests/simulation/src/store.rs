//! A transactional sink on the model Kafka. It claims as `framework/kafka` does, and loads through the real `framework/log`.

use std::sync::Arc;
use std::time::Duration;

use shardgate_api::*;
use shardgate_log::{PointerRepeater, Settings, Views, claim_record};
use tokio::time::sleep;

use crate::audit::AuditedLog;
use crate::log::Producer;
use crate::oracle::{is_refused, items};
use crate::partition::ModelPartition;
use crate::process::{Counted, Process};
use crate::scenario::chance;
use crate::world::{State, clock};

pub const CLAIM: &[u8] = br#"["claim","#;

pub struct ModelStore(Arc<Process>, Views);

impl ModelStore {
    pub fn new(process: &Arc<Process>) -> Self {
        let settings = Settings {
            snapshot_interval: process.world.scenario.snapshot_interval,
            pointer_interval: 3,
            clock: clock::<0>,
        };
        Self(
            Arc::clone(process),
            Views::new(Arc::new(ModelPartition(Arc::clone(process))), settings),
        )
    }
}

impl TransactionalSink for ModelStore {
    fn default_commit_interval(&self) -> Duration {
        self.0.world.scenario.commit_interval
    }

    fn is_restored_as_a_whole(&self) -> bool {
        false
    }
}

#[async_trait]
impl CheckpointStore for ModelStore {
    async fn set_up(&self) -> Result<()> {
        self.0.call("set up", |_| Ok(())).await
    }

    async fn claim(&self, holder: Holder) -> Result<Claim> {
        let incarnation = self.0.world.lock().log.incarnation;
        let fence = |state: &mut State| match state.log.incarnation == incarnation {
            true => Ok(state.log.fence(holder.to_string())),
            false => Err(Error::retry("the store was down for a restore")),
        };
        let producer = self.0.call("claim", fence).await?;
        let (process, pointer) = (Arc::clone(&self.0), PointerRepeater::default());
        let session = Session { process, producer, pointer, unflushed: Vec::new() };
        let claim = session.store(vec![claim_record(holder)]).await? as i64 - 1;
        let (log, pointer) = self.1.open(holder, claim).await;
        let log = AuditedLog::new(&self.0, log, claim);
        Ok(Claim::new(Box::new(Session { pointer, ..session }), Box::new(log)))
    }

    async fn fence(&self, holder: Holder) -> Result<()> {
        self.0.call("fence", |state| Ok(state.log.fence(holder.to_string()))).await.map(drop)
    }

    fn letter_place(&self) -> Option<LetterPlace> {
        Some(LetterPlace::Topic)
    }
}

struct Session {
    process: Arc<Process>,
    producer: Producer,
    pointer: PointerRepeater,
    unflushed: Vec<Record>,
}

pub fn commit(state: &mut State, producer: &Producer) -> Result<()> {
    let Some(mut open) = state.log.end(producer, true) else {
        state.report.note("a commit is fenced", &producer.0);
        return Err(Error::retry("fenced"));
    };
    open.entries.retain(|(_, entry)| !entry.key.starts_with(CLAIM));
    if state.has_gone_back && !open.entries.is_empty() {
        state.report.judge(Err(format!(
            "G1: {} commits to a store that has gone back in time",
            producer.0
        )));
    }
    for (_, Entry { key, value, .. }) in &open.entries {
        let value = value.as_deref().unwrap_or_default();
        state.report.note(
            "an entry is stored",
            format_args!(
                "{} {}",
                str::from_utf8(key).unwrap_or(""),
                str::from_utf8(value).unwrap_or("")
            ),
        );
    }
    let verdict = state.oracle.committed(open, &state.stream, &state.bucket, &mut state.report);
    state
        .report
        .judge(verdict.map_err(|violation| format!("in a commit of {}: {violation}", producer.0)));
    Ok(())
}

impl Session {
    /// Returns the offset after `entries`.
    async fn store(&self, entries: Vec<Entry>) -> Result<u64> {
        let Self { process, producer, .. } = self;
        let _counted = Counted::new(process, 1, |process| &process.commits);
        let end = process.call("append", |state| state.log.append(producer, entries)).await?;
        if process.suffers(process.world.scenario.errors) {
            let (world, producer) = (Arc::clone(&process.world), producer.clone());
            tokio::spawn(async move {
                sleep(Duration::from_millis(fastrand::u64(..600))).await;
                let mut state = world.lock();
                if commit(&mut state, &producer).is_ok() {
                    state.report.note("a commit lands late", &producer.0);
                }
            });
            return Err(Error::retry("the commit has timed out"));
        }
        process.call("commit", |state| commit(state, producer)).await.map(|()| end)
    }
}

#[async_trait]
impl Transaction for Session {
    async fn write(&mut self, records: Vec<Record>) -> Result<Vec<(usize, Rejected)>> {
        let mut rejected = Vec::new();
        for (index, record) in records.into_iter().enumerate() {
            if is_refused(&record) {
                rejected.push((index, Rejected::new(record, "its fate")));
            } else {
                self.unflushed.push(record);
            }
        }
        if chance(0.3) { self.flush().await.map(|()| rejected) } else { Ok(rejected) }
    }

    async fn set_aside(&mut self, letters: Vec<DeadLetter>) -> Result<()> {
        let ids = letters.iter().flat_map(|letter| items(&letter.record)).map(|item| item.id);
        self.process
            .call("set aside", |state| {
                state.log.transaction(&self.producer).map(|open| open.letters.extend(ids))
            })
            .await
    }

    async fn flush(&mut self) -> Result<()> {
        let records = std::mem::take(&mut self.unflushed);
        if records.is_empty() {
            return Ok(());
        }
        let output = records.iter().flat_map(items);
        self.process
            .call("produce", |state| {
                state.log.transaction(&self.producer).map(|open| open.output.extend(output))
            })
            .await
    }

    async fn commit(&mut self, mut checkpoint: Vec<Entry>) -> Result<()> {
        self.flush().await?;
        self.pointer.add_to(&mut checkpoint);
        self.store(checkpoint).await.map(drop)
    }

    async fn close(mut self: Box<Self>) {
        self.unflushed.clear();
        let _ = self.process.call("abort", |state| Ok(state.log.end(&self.producer, false))).await;
    }
}
