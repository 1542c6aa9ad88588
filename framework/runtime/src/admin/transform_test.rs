//! Runs transforms on sample records for `shardgate test`, with a simulated clock and without a source
//! or a sink.

use std::sync::Arc;

use metrics::Gauge;
use shardgate_api::{Clock, Error, Record, Rejected, Result, SplitId};
use tokio::runtime::{Builder, Runtime};

use crate::state::split_state::{State, Usage};
use crate::transform::chain::Chain;
use crate::transform::output::Rejecter;
use crate::transform::step::Step;

/// Simulates one split of a pipeline that keeps dead letters.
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

    /// Advances the clock, and fires each timer at the time when it is due.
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
        self.retry_after_fetches(|chain| chain.feed(record.clone())).map(|()| self.collect())
    }

    /// Ends the split.
    pub fn end(&mut self) -> Result<()> {
        let mut cursor = None;
        while self.retry_after_fetches(|chain| chain.drain(&mut cursor))? {
            self.collect();
        }
        Ok(())
    }

    fn move_to(&mut self, time: i64) -> Result<()> {
        self.now = self.now.max(time);
        self.chain.set_wall_clock(self.now);
        while self.retry_after_fetches(Chain::fire)? {
            self.collect();
        }
        Ok(())
    }

    /// Runs `call`, and blocks on any fetch that it needs.
    fn retry_after_fetches<T>(&mut self, call: impl FnMut(&mut Chain) -> Result<T>) -> Result<T> {
        self.runtime.block_on(self.chain.retry_after_fetches(call))
    }

    /// Collects the results of one input: its records first, and then its dead letters.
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
