//! Runs transforms on sample records, with no source, no sink and a clock that is told the time.

use std::sync::Arc;

use metrics::Gauge;
use shardgate_api::{Clock, Error, Record, Rejected, Result, SplitId};
use tokio::runtime::{Builder, Runtime};

use crate::chain::Chain;
use crate::output::Rejecter;
use crate::state::{State, Usage};
use crate::step::Step;

/// One split of a pipeline that keeps dead letters.
pub struct TransformTest {
    chain: Chain,
    runtime: Runtime,
    steps: Arc<[Step]>,
    now: i64,
    /// What has come out so far, in order.
    pub outcomes: Vec<Result<Record, Rejected>>,
}

impl TransformTest {
    /// Begins at `now`, in milliseconds. Records that name no topic get `topic`.
    pub fn new(steps: Arc<[Step]>, topic: Option<Arc<str>>, now: i64) -> Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build().map_err(Error::fail)?;
        let state = State::new(steps.len(), Usage::new(usize::MAX, Gauge::noop()));
        let mut chain = Chain::new(Arc::clone(&steps), true, state, None);
        chain.topic = topic;
        chain.set_wall_clock(now);
        Ok(Self { chain, runtime, steps, now, outcomes: Vec::new() })
    }

    /// The time, in milliseconds.
    pub fn now(&self) -> i64 {
        self.now
    }

    /// Lets time pass, and fires each timer at its own.
    pub fn wait_until(&mut self, time: i64) -> Result<()> {
        while let Some(due) = self.chain.state().next_due(Clock::Wall).filter(|due| *due <= time) {
            self.move_to(due)?;
        }
        self.move_to(time)
    }

    /// Gives the transforms a record. Time first moves on to its timestamp.
    pub fn feed(&mut self, record: Record) -> Result<()> {
        self.wait_until(record.timestamp.unwrap_or(self.now))?;
        self.chain.expect(&record);
        self.move_to(self.now)?;
        self.insist(|chain| chain.feed(record.clone())).map(|()| self.collect())
    }

    /// Ends the split.
    pub fn end(&mut self) -> Result<()> {
        let mut cursor = None;
        while self.insist(|chain| chain.drain(&mut cursor))? {
            self.collect();
        }
        Ok(())
    }

    fn move_to(&mut self, time: i64) -> Result<()> {
        self.now = self.now.max(time);
        self.chain.set_wall_clock(self.now);
        while self.insist(Chain::fire)? {
            self.collect();
        }
        Ok(())
    }

    /// Blocks on whatever the call wants fetched.
    fn insist<T>(&mut self, call: impl FnMut(&mut Chain) -> Result<T>) -> Result<T> {
        self.runtime.block_on(self.chain.insist(call))
    }

    /// Of what one input has become, the records come before the dead letters.
    fn collect(&mut self) {
        let (output, _) = self.chain.take(&SplitId::new("", ""));
        self.outcomes.extend(output.records.into_iter().map(Ok));
        for letter in output.letters {
            let reason = match letter.by {
                Rejecter::Step(step) => format!("{}: {}", self.steps[step].id, letter.reason),
                Rejecter::Source | Rejecter::Sink => letter.reason,
            };
            self.outcomes.push(Err(Rejected::new(letter.original.record, reason)));
        }
    }
}
