//! A source on the model Kinesis.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use shardgate_api::*;
use tokio::time::{Instant, timeout};

use crate::process::{Counted, Process};
use crate::scenario::{chance, one_of};
use crate::stream::{Fate, KEYS, NAME, Position, Put, fate, late_name};
use crate::world::{clock, millis};

/// What a page counts as, at most. It takes no such memory.
const PAGE_BYTES: usize = 32 << 10;

const IDLE: Duration = Duration::from_secs(20);

pub struct ModelSource(pub Arc<Process>);

fn erased(position: Position) -> Value {
    serde_json::to_value(position).expect("it is plain")
}

pub fn id(shard: usize) -> SplitId {
    SplitId::new(NAME, shard.to_string())
}

#[async_trait]
impl Source for ModelSource {
    type Position = Value;

    async fn starts(&self, _: &[&str]) -> Result<Vec<Start<Value>>> {
        let ask = self
            .0
            .call("ask for the start", |state| Ok((state.stream.now(), state.stream.late_streams)));
        let (now, late_streams) = ask.await?;
        let now = self.0.world.scenario.starts_at_latest.then(|| erased(Position::Time(now)));
        // No two answers for a late stream are the same.
        let late = |index| Start::new(late_name(index), "start", Some(fastrand::u32(..).into()));
        Ok((0..late_streams).map(late).chain([Start::new(NAME, "start", now)]).collect())
    }

    async fn splits(&self) -> Result<Vec<Split>> {
        let age = if self.0.suffers(0.3) { fastrand::i64(0..3000) } else { 0 };
        self.0
            .call("list", |state| {
                let (then, shards) = (millis() - age, state.stream.shards.iter().enumerate());
                let listed = shards.filter(|(_, shard)| {
                    shard.born <= then && shard.expired.is_none_or(|at| at > then)
                });
                Ok(listed
                    .map(|(index, shard)| {
                        let mut split = Split::new(
                            id(index),
                            (shard.keys.start + shard.keys.end) * (u32::MAX / KEYS / 2),
                        );
                        split.parents =
                            shard.parents.iter().map(|parent| id(*parent).name).collect();
                        split
                    })
                    .chain((0..state.stream.late_streams).map(|index| {
                        Split::new(
                            SplitId::new(late_name(index), "0"),
                            (index as u32 + 1).reverse_bits(),
                        )
                    }))
                    .collect())
            })
            .await
    }

    async fn open(&self, split: &SplitId, resume: Resume<Value>) -> Result<Box<dyn Reader<Value>>> {
        if *split.stream != *NAME {
            let open = self.0.call("open a late stream", |state| {
                state
                    .report
                    .judge(state.oracle.may_open_late(&split.stream, resume.position.as_ref()));
                Ok(())
            });
            open.await?;
            return std::future::pending().await;
        }
        let shard: usize = split.name.parse().map_err(Error::fail)?;
        let position =
            resume.position.map(serde_json::from_value).transpose().map_err(Error::fail)?;
        let next = self.0.call("open", |state| {
            state.report.judge(state.oracle.may_open(shard, &state.stream));
            Ok(state.stream.shards[shard].index(position))
        });
        let next = next.await?;
        Ok(Box::new(Pager {
            process: Arc::clone(&self.0),
            shard,
            next,
            budget: resume.budget,
            reservation: None,
        }))
    }

    fn position_after(&self, origin: &Origin) -> Result<Value> {
        let index: usize = String::from_utf8_lossy(&origin.offset).parse().map_err(Error::fail)?;
        Ok(erased(Position::Next(index + 1)))
    }
}

struct Pager {
    process: Arc<Process>,
    shard: usize,
    next: usize,
    budget: Budget,
    reservation: Option<Reservation>,
}

/// Text that keeps its page alive.
struct Slice<P>(String, Arc<P>);

impl<P> AsRef<[u8]> for Slice<P> {
    fn as_ref(&self) -> &[u8] {
        let Self(text, _page) = self;
        text.as_bytes()
    }
}

#[async_trait]
impl Reader<Value> for Pager {
    async fn next(&mut self) -> Result<Batch<Value>> {
        self.reservation = None;
        let (process, world) = (&self.process, &self.process.world);
        let news = {
            let shard = &world.lock().stream.shards[self.shard];
            (!shard.is_closed && shard.records.len() <= self.next)
                .then(|| Arc::clone(&shard.news).notified_owned())
        };
        if let Some(news) = news {
            let _ = timeout(IDLE, news).await;
        }
        let page = process.call("read", |state| {
            let shard = &state.stream.shards[self.shard];
            if shard.expired.is_some() {
                return Ok((Vec::new(), Some(End::Expired)));
            }
            let rest = &shard.records[self.next..];
            let mut length = rest.len().min(one_of(&[0, 1, 3, 20, 20]));
            length = rest[..length]
                .iter()
                .position(|put| fate(put.id) == Fate::SourceRejects)
                .map_or(length, |index| index + 1);
            Ok((
                rest[..length].to_vec(),
                (shard.is_closed && length == rest.len() && chance(0.6)).then_some(End::Drained),
            ))
        });
        let (puts, end) = page.await?;
        let mut batch = Batch::empty();
        (batch.end, batch.read_through) = (end, Some(clock::<0>()));
        if puts.is_empty() {
            return Ok(batch);
        }

        let (asked, bytes) = (Instant::now(), one_of(&[1 << 10, 4 << 10, PAGE_BYTES]));
        self.reservation = Some(self.budget.reserve(bytes).await);
        let page = Arc::new(Counted::new(process, bytes, |process| &process.page_bytes));
        for Put { id, key, time } in puts {
            let value = Bytes::from_owner(Slice(id.to_string(), Arc::clone(&page)));
            let mut record = Record::new(Some(key.to_string().into()), Some(value));
            (record.timestamp, record.origin) =
                (Some(time), Origin::new(self.next.to_string().into(), None));
            match fate(id) {
                Fate::SourceSkips => {}
                Fate::SourceRejects => batch.rejected = Some(Rejected::new(record, "its fate")),
                _ => batch.records.push(record),
            }
            self.next += 1;
        }
        (batch.position, batch.retained) = (Some(erased(Position::Next(self.next))), bytes);

        let report = &mut world.lock().report;
        if !asked.elapsed().is_zero() {
            report.note("a reader waits for memory", &process.name);
        }
        if process.commits.load(SeqCst) > 0 {
            report.note("G4: a page is read during a commit", &process.name);
        }
        // Each half of the limit admits one page, however large.
        let (held, most) =
            (process.page_bytes.load(SeqCst), world.scenario.memory_limit.max(2 * PAGE_BYTES));
        report.judge(if held > most {
            Err(format!("G7: {} has {held} bytes of pages", process.name))
        } else {
            Ok(())
        });
        Ok(batch)
    }
}
