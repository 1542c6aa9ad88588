//! All that is outside the workers.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use shardgate_api::Timestamp;
use shardgate_runtime::Past;
use tokio::time::Instant;

use crate::bucket::Bucket;
use crate::log::Log;
use crate::oracle::Oracle;
use crate::scenario::Scenario;
use crate::stream::Stream;
use crate::worker::Plan;

thread_local! {
    static BEGAN: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Since the run began.
pub fn millis() -> i64 {
    BEGAN.get().map_or(0, |began| began.elapsed().as_millis() as i64)
}

/// The wall clock of a machine that is `SKEW` milliseconds ahead.
pub fn clock<const SKEW: i64>() -> Timestamp {
    Timestamp::from_millisecond(1_767_225_600_000 + millis() + SKEW).expect("runs are short")
}

#[derive(Default)]
pub struct Report {
    pub violation: Option<String>,
    pub events: BTreeMap<&'static str, u64>,
    /// Of every event and its time.
    pub digest: u64,
    is_traced: bool,
}

impl Report {
    pub fn note(&mut self, event: &'static str, detail: impl Display) {
        *self.events.entry(event).or_default() += 1;
        let mut hasher = DefaultHasher::new();
        (self.digest, event, millis()).hash(&mut hasher);
        self.digest = hasher.finish();
        if self.is_traced && self.violation.is_none() {
            println!("{:>7} ms  {event}  {detail}", millis());
        }
    }

    pub fn judge(&mut self, verdict: Result<(), String>) {
        self.violation = self.violation.take().or(verdict.err());
    }
}

pub struct State {
    pub stream: Stream,
    pub log: Log,
    pub bucket: Bucket,
    pub oracle: Oracle,
    pub plan: Plan,
    pub report: Report,
    /// Set once the faults are over.
    pub is_calm: bool,
    pub past: Past,
    /// Set while the store holds a backup in place of its newest commits.
    pub has_gone_back: bool,
}

pub struct World {
    pub scenario: Scenario,
    state: Mutex<State>,
}

impl World {
    pub fn new(scenario: Scenario, is_traced: bool) -> Arc<Self> {
        BEGAN.set(Some(Instant::now()));
        let mut report = Report { is_traced, ..Report::default() };
        report.note("run", format_args!("{scenario:?}"));
        let state = State {
            stream: Stream::new(scenario.shards),
            log: Log::default(),
            bucket: Bucket::default(),
            oracle: Oracle::new(scenario),
            plan: Plan::new(scenario.workers),
            is_calm: false,
            past: Past::default(),
            has_gone_back: false,
            report,
        };
        Arc::new(Self { scenario, state: Mutex::new(state) })
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
