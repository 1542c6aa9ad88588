//! A transactional sink on the model Kafka. It claims and follows as `framework/kafka` does.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use shardgate_api::*;
use tokio::time::{Instant, sleep, sleep_until};

use crate::log::Producer;
use crate::oracle::{is_refused, items};
use crate::process::{Counted, Process};
use crate::scenario::chance;
use crate::world::State;

const CLAIM: &[u8] = b"claim ";

pub struct ModelStore(pub Arc<Process>);

impl TransactionalSink for ModelStore {
    fn default_commit_interval(&self) -> Duration {
        self.0.world.scenario.commit_interval
    }
}

#[async_trait]
impl CheckpointStore for ModelStore {
    async fn set_up(&self) -> Result<()> {
        self.0.call("set up", |_| Ok(())).await
    }

    async fn claim(&self, holder: Holder) -> Result<Claim> {
        let producer =
            self.0.call("claim", |state| Ok(state.log.fence(holder.to_string()))).await?;
        let session = Session { process: Arc::clone(&self.0), producer, unflushed: Vec::new() };
        let claim = Entry::new([CLAIM, holder.to_string().as_bytes()].concat(), Some(Vec::new()));
        let target = session.store(vec![claim]).await? - 1;
        Ok(Claim::new(Box::new(session), Follower::start(&self.0, target)))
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
    unflushed: Vec<Record>,
}

fn commit(state: &mut State, producer: &Producer) -> Result<()> {
    let Some(mut open) = state.log.end(producer, true) else {
        state.report.note("a commit is fenced", &producer.0);
        return Err(Error::retry("fenced"));
    };
    open.entries.retain(|(_, entry)| !entry.key.starts_with(CLAIM));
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

    async fn commit(&mut self, checkpoint: Vec<Entry>) -> Result<()> {
        self.flush().await?;
        self.store(checkpoint).await.map(drop)
    }

    async fn close(mut self: Box<Self>) {
        self.unflushed.clear();
        let _ = self.process.call("abort", |state| Ok(state.log.end(&self.producer, false))).await;
    }
}

struct Follower {
    process: Arc<Process>,
    next: Arc<AtomicU64>,
    target: u64,
    is_loaded: bool,
    /// It falls behind now and then.
    busy_until: Option<Instant>,
}

impl Follower {
    fn start(process: &Arc<Process>, target: u64) -> Box<dyn CheckpointLog> {
        let next = Arc::default();
        process.world.lock().log.readers.push(Arc::downgrade(&next));
        Box::new(Self {
            process: Arc::clone(process),
            next,
            target,
            is_loaded: false,
            busy_until: None,
        })
    }
}

#[async_trait]
impl CheckpointLog for Follower {
    async fn next(&mut self) -> Result<LogEvent> {
        loop {
            if let Some(time) = self.busy_until {
                sleep_until(time).await;
            }
            self.process.awake().await;
            let delay = self.process.suffers(self.process.world.scenario.delays / 4.0);
            self.busy_until =
                delay.then(|| Instant::now() + Duration::from_millis(fastrand::u64(..1500)));
            let news = {
                let (next, state) = (self.next.load(SeqCst), &mut *self.process.world.lock());
                let found = state.log.read(next);
                let has_passed = next > self.target
                    || found
                        .is_some_and(|(offset, _, is_stable)| is_stable && offset > self.target);
                if has_passed && !std::mem::replace(&mut self.is_loaded, true) {
                    return Ok(LogEvent::Loaded);
                }
                match found {
                    Some((offset, entry, true)) => {
                        self.next.store(offset + 1, SeqCst);
                        self.target =
                            self.target.max(if entry.value.is_some() { offset } else { 0 });
                        if entry.key.starts_with(CLAIM) {
                            continue;
                        }
                        return Ok(LogEvent::Entry(entry.clone()));
                    }
                    Some(_) => state
                        .report
                        .note("the log waits for an open transaction", &self.process.name),
                    None => {}
                }
                Arc::clone(&state.log.news).notified_owned()
            };
            news.await;
        }
    }

    fn replay(&self) -> Box<dyn CheckpointLog> {
        Self::start(&self.process, self.target)
    }
}
