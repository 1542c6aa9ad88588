//! The `generate` source: numbered records, for trying a pipeline out.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::{ByteSize, ConfigError};
use shardgate_api::{
    Batch, Budget, Context, Error, Origin, Reader, Record, Reservation, Result, Resume, Source,
    SourceConfig, Split, SplitId, Timestamp, async_trait,
};
use tokio::time::{Instant, sleep, sleep_until};

const STREAM: &str = "generated";
const BATCH_BYTES: usize = 256 << 10;

/// Each batch holds the records that are due in this interval.
const TICK: Duration = Duration::from_millis(50);
const IDLE: Duration = Duration::from_secs(5);

/// Generates records such as `{"id":7,"split":0}`, with 100 keys in each split.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct GenerateConfig {
    /// The number of records in each split. Default: no end.
    count: Option<u64>,
    /// Records per second in each split.
    rate: f64,
    /// The number of splits, from 1 to 1000.
    splits: u32,
    /// Pads each value to this size with a field called `padding`. At most 1MiB.
    size: Option<ByteSize>,
}

impl Default for GenerateConfig {
    fn default() -> Self {
        Self { count: None, rate: 10.0, splits: 1, size: None }
    }
}

impl SourceConfig for GenerateConfig {
    const TYPE: &'static str = "generate";

    fn build(self, _: &Context) -> Result<impl Source, ConfigError> {
        let wrong = |key, message| Err(ConfigError::new(message).under(key));
        if !(0.001..=1e9).contains(&self.rate) {
            return wrong("rate", "must be from 0.001 to 1000000000");
        }
        if !(1..=1000).contains(&self.splits) {
            return wrong("splits", "must be from 1 to 1000");
        }
        if self.size.is_some_and(|size| size.0 > 1 << 20) {
            return wrong("size", "may be at most 1MiB");
        }
        Ok(Generator(self))
    }
}

struct Generator(GenerateConfig);

#[async_trait]
impl Source for Generator {
    /// The next record's id.
    type Position = u64;

    async fn splits(&self) -> Result<Vec<Split>> {
        let split = |number: u32| {
            Split::new(SplitId::new(STREAM, number.to_string()), number.reverse_bits())
        };
        Ok((0..self.0.splits).map(split).collect())
    }

    async fn open(&self, split: &SplitId, resume: Resume<u64>) -> Result<Box<dyn Reader<u64>>> {
        let split =
            split.name.parse().map_err(|_| Error::fail("the split's name is not a number"))?;
        Ok(Box::new(Counter {
            // A stored split is still opened after `splits` is lowered. It then yields nothing.
            end: if split < self.0.splits { self.0.count.unwrap_or(u64::MAX) } else { 0 },
            size: self.0.size.map_or(0, |size| size.0),
            rate: self.0.rate,
            next: resume.position.unwrap_or(0).saturating_sub(resume.repeats_last.into()),
            due: Instant::now(),
            budget: resume.budget,
            reservation: None,
            split,
        }))
    }

    fn position_after(&self, origin: &Origin) -> Result<u64> {
        let id = String::from_utf8_lossy(&origin.offset).parse::<u64>();
        id.map(|id| id + 1).map_err(Error::fail)
    }

    fn is_before(&self, _: &SplitId, record: &Record, position: &u64) -> Option<bool> {
        Some(self.position_after(&record.origin).ok()? <= *position)
    }
}

struct Counter {
    split: u32,
    next: u64,
    end: u64,
    size: usize,
    rate: f64,
    due: Instant,
    budget: Budget,
    reservation: Option<Reservation>,
}

impl Counter {
    fn record(&self, id: u64, now: Timestamp) -> Record {
        let mut value = format!(r#"{{"id":{id},"split":{}"#, self.split);
        if let Some(room) = self.size.checked_sub(value.len() + r#","padding":""}"#.len()) {
            value += &format!(r#","padding":"{}""#, "x".repeat(room));
        }
        // Each key belongs to one split, so the key's records stay in order.
        let key = format!("key-{}", u64::from(self.split) * 100 + id % 100);
        let mut record = Record::new(Some(key.into()), Some((value + "}").into()));
        record.timestamp = Some(now.as_millisecond());
        record.origin = Origin::new(id.to_string().into(), None);
        record
    }
}

#[async_trait]
impl Reader<u64> for Counter {
    async fn next(&mut self) -> Result<Batch<u64>> {
        self.reservation = None;
        let mut batch = Batch::empty();
        if self.next >= self.end {
            sleep(IDLE).await;
        } else {
            sleep_until(self.due).await;
            let weight = self.size + 2 * size_of::<Record>();
            let count =
                (self.rate * TICK.as_secs_f64()).min((BATCH_BYTES / weight) as f64).max(1.0);
            let ids = self.next..self.end.min(self.next.saturating_add(count as u64));
            self.reservation = Some(self.budget.reserve(count as usize * weight).await);
            let now = Timestamp::now();
            self.due = self.due.max(Instant::now() - TICK)
                + Duration::from_secs_f64(count.floor() / self.rate);
            self.next = ids.end;
            batch = Batch::new(ids.map(|id| self.record(id, now)).collect(), self.next);
        }
        batch.read_through = Some(Timestamp::now());
        batch.idle_for = IDLE.max(self.due.saturating_duration_since(Instant::now()));
        Ok(batch)
    }
}
