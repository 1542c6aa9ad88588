//! Reads a split a second time, without disturbing the task that owns it.

use jiff::Timestamp;
use serde_json::Value;
use shardgate_api::{Batch, Budget, ErrorKind, Origin, Reader, Result, Resume, SplitId};
use tokio::time::sleep;

use crate::Pipeline;
use crate::backoff::Backoff;

const BUDGET_BYTES: usize = 64 << 20;

/// Failures in a row after which the source is given up.
const MAX_FAILURES: usize = 4;

/// A record's place in the order of its split.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Order {
    length: usize,
    digits: Box<[u8]>,
    part: Option<u32>,
}

impl Order {
    /// `None` unless the origin begins with a number, as that of each built-in source does.
    pub(crate) fn of(origin: &Origin) -> Option<Self> {
        let length = origin.offset.iter().take_while(|byte| byte.is_ascii_digit()).count();
        let zeros = origin.offset.iter().take_while(|byte| **byte == b'0').count();
        let digits = origin.offset[zeros..length].into();
        (length > 0).then_some(Self { length: length - zeros, digits, part: origin.part })
    }
}

/// Reads a split up to the end that it had when the scanner was created.
pub(crate) struct SourceScanner<'a> {
    pipeline: &'a Pipeline,
    split: &'a SplitId,
    reader: Option<Box<dyn Reader<Value>>>,
    /// After the last batch.
    pub position: Option<Value>,
    /// If set, the source checks that no record from this time on has expired.
    pub read_through: Option<Timestamp>,
    pub budget: Budget,
    repeats_last: bool,
    opened_at: Timestamp,
    is_caught_up: bool,
    pub has_ended: bool,
}

impl<'a> SourceScanner<'a> {
    /// With `repeats_last`, it begins at the record before `position`.
    pub(crate) fn new(
        pipeline: &'a Pipeline,
        split: &'a SplitId,
        position: Option<Value>,
        repeats_last: bool,
    ) -> Self {
        Self {
            pipeline,
            split,
            position,
            repeats_last,
            read_through: None,
            budget: Budget::new(BUDGET_BYTES),
            reader: None,
            opened_at: Timestamp::now(),
            is_caught_up: false,
            has_ended: false,
        }
    }

    pub(crate) async fn next(&mut self) -> Result<Option<Batch<Value>>> {
        if self.is_caught_up || self.has_ended {
            return Ok(None);
        }
        let (mut backoff, mut failures) = (Backoff::default(), 0);
        let batch = loop {
            match self.read().await {
                Err(error) if error.kind() == ErrorKind::Retry && failures < MAX_FAILURES => {
                    (self.reader, failures) = (None, failures + 1);
                    sleep(backoff.next_delay()).await;
                }
                read => break read?,
            }
        };
        if batch.position.is_some() {
            self.position.clone_from(&batch.position);
            self.repeats_last = false;
        }
        self.is_caught_up = batch.read_through >= Some(self.opened_at) && !batch.idle_for.is_zero();
        self.read_through = self.read_through.map(|known| batch.read_through.unwrap_or(known));
        self.has_ended = batch.end.is_some();
        Ok(Some(batch))
    }

    async fn read(&mut self) -> Result<Batch<Value>> {
        let reader = match &mut self.reader {
            Some(reader) => reader,
            None => {
                let mut resume = Resume::new(self.position.clone(), self.budget.clone());
                resume.repeats_last = self.repeats_last;
                resume.read_through = self.read_through;
                self.reader.insert(self.pipeline.source.open(self.split, resume).await?)
            }
        };
        reader.next().await
    }
}
