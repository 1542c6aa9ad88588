//! The model Kafka as the partition that `framework/log` reads, and writes snapshots to.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use shardgate_api::{Entry, Result, async_trait};
use shardgate_log::{Appender, Partition, Reader, Run, Selection, Start, Write};
use tokio::time::{Instant, sleep_until};

use crate::log::{Cursor, SNAPSHOT};
use crate::process::Process;
use crate::scenario::one_of;

pub struct ModelPartition(pub Arc<Process>);

#[async_trait]
impl Partition for ModelPartition {
    fn name(&self) -> &str {
        "checkpoints"
    }

    fn reader(&self, _: i64) -> Box<dyn Reader> {
        let cursor = Arc::new(Mutex::new(Cursor { opened: Instant::now(), lowest: 0 }));
        self.0.world.lock().log.readers.push(Arc::downgrade(&cursor));
        Box::new(ModelReader {
            process: Arc::clone(&self.0),
            cursor,
            next: 0,
            selection: Selection::Snapshots,
            is_at_end: false,
            busy_until: None,
        })
    }

    async fn appender(&self) -> Result<Box<dyn Appender>> {
        self.0.call("connect", |_| Ok(())).await?;
        Ok(Box::new(Self(Arc::clone(&self.0))))
    }

    async fn id(&self) -> Option<String> {
        self.0.call("describe the topic", |state| Ok(state.log.incarnation.to_string())).await.ok()
    }

    async fn tombstone_retention(&self) -> Result<Option<Duration>> {
        let scenario = self.0.world.scenario;
        let retention = scenario.tells_retention.then_some(scenario.tombstone_retention);
        self.0.call("read the topic's settings", |_| Ok(retention)).await
    }
}

#[async_trait]
impl Appender for ModelPartition {
    async fn append(&mut self, writes: Vec<Write>) -> Result<i64> {
        let mut offset = 0;
        for batch in writes.chunks(one_of(&[1, 100, 100])) {
            let append = self.0.call("append to a snapshot", |state| {
                for (key, value) in batch.iter().cloned() {
                    if key.len() == SNAPSHOT.len() + 1 {
                        state.report.note("a snapshot is stored", &self.0.name);
                    }
                    offset = state.log.put(Entry::new(key.into_bytes(), value));
                }
                Ok(())
            });
            append.await?;
        }
        Ok(offset as i64)
    }

    fn max_value_bytes(&self) -> usize {
        2000
    }
}

struct ModelReader {
    process: Arc<Process>,
    cursor: Arc<Mutex<Cursor>>,
    next: u64,
    selection: Selection,
    is_at_end: bool,
    /// It falls behind now and then.
    busy_until: Option<Instant>,
}

#[async_trait]
impl Reader for ModelReader {
    fn seek(&mut self, start: Start, selection: Selection) {
        let state = &mut *self.process.world.lock();
        self.next = match start {
            Start::Beginning => 0,
            Start::Offset(offset) => offset.unsigned_abs(),
            Start::BeforeEnd(count) => state.log.stable_end().saturating_sub(count.unsigned_abs()),
        };
        match (selection, start) {
            (Selection::Snapshots, _) => {}
            (_, Start::Offset(_)) => {
                state.report.note("a pass skips the log's beginning", &self.process.name)
            }
            _ => state.report.note("a pass reads the whole log", &self.process.name),
        }
        (self.selection, self.is_at_end) = (selection, false);
    }

    async fn next(&mut self) -> Result<Run> {
        loop {
            if let Some(time) = self.busy_until {
                sleep_until(time).await;
            }
            self.process.awake().await;
            let delay = self.process.suffers(self.process.world.scenario.delays / 4.0);
            self.busy_until =
                delay.then(|| Instant::now() + Duration::from_millis(fastrand::u64(..1500)));
            let news = {
                let state = &mut *self.process.world.lock();
                let (mut run, first, end) = (Run::default(), self.next, state.log.stable_end());
                let visible = state.log.read(first).take_while(|(offset, _)| *offset < end);
                for (offset, Entry { key, value, .. }) in visible.take(one_of(&[1, 8, 64, 1000])) {
                    run.add(offset as i64, key, value.as_deref(), self.selection);
                    self.next = offset + 1;
                }
                if matches!(self.selection, Selection::Entries(_)) {
                    self.cursor.lock().unwrap().lowest = self.next;
                }
                let following = state.log.read(self.next).next().map(|(offset, _)| offset);
                run.is_at_end = following.is_none_or(|offset| offset >= end);
                if self.next > first || !self.is_at_end {
                    self.is_at_end = run.is_at_end;
                    return Ok(run);
                }
                if following.is_some() {
                    state.report.note("the log waits for an open transaction", &self.process.name);
                }
                Arc::clone(&state.log.news).notified_owned()
            };
            news.await;
        }
    }
}
