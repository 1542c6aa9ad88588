//! Runs the records and timers of one split through the transforms. No I/O; time is passed in.
//!
//! G1: output and state change together. Whatever a record or a timer does is either kept whole,
//! or undone whole, and [`Chain::take`] hands over all that was kept since it was last called.
//!
//! G6: a rejected record becomes a dead letter as it entered. A record that a transform emits
//! enters there, so one bad line does not take its neighbours with it. Once a transform has
//! redacted a record, the redacted record is what a dead letter holds.

mod calling;
mod job;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use shardgate_api::{
    Bytes, Clock, Error, ErrorKind, Fetch, Origin, Payload, Record, Rejected, Result, SplitId,
    Transform, Verdict, work,
};

use self::calling::Calling;
pub(crate) use self::job::{Job, TurnEnd};
use crate::output::{self, Original, Output, Rejecter, detach};
use crate::state::{Alarm, Change, State};
use crate::step::Step;
use crate::stored::state::Slot;

/// The most that the transforms may emit for one record, and the most that may come out of it.
const MAX_EXPANSION: usize = 32 << 20;

/// How often one record or timer may be put off.
const MOST_WAITS: usize = 1000;

fn waited_too_often() -> Error {
    Error::fail(format!("the transforms have put it off {MOST_WAITS} times to fetch something"))
}

/// Both clocks, in milliseconds.
#[derive(Clone, Copy)]
struct Now {
    wall: i64,
    /// `None` until a record was seen. No timer on this clock fires before.
    source: Option<i64>,
    /// Stands in for it until then.
    resumed_at: Option<i64>,
    /// How far the source's clock is behind the wall clock for records without a timestamp.
    outage: Option<i64>,
}

impl Now {
    fn on(self, clock: Clock) -> i64 {
        self.source.or(self.resumed_at).filter(|_| clock == Clock::Source).unwrap_or(self.wall)
    }
}

/// An error, and the step that it came from.
struct Fault(usize, Error);

type Flow<T = ()> = Result<T, Fault>;

/// What happens if a record is rejected: `original` is set aside, and all since `mark` is undone.
struct Fallback {
    original: Option<Original>,
    mark: (output::Mark, usize),
}

pub(crate) struct Chain {
    /// The topic of records that name none.
    pub topic: Option<Arc<str>>,
    /// The name of the split's stream.
    pub source_name: Option<Arc<str>>,
    /// Records leave the chain before the step with this index.
    pub end: usize,
    /// When the latest batch was read.
    pub read_at: Instant,
    /// What a step waits for, if that was the cause of the last error.
    wanted: Option<(usize, Fetch)>,
    steps: Arc<[Step]>,
    keeps_letters: bool,
    state: State,
    output: Output,
    now: Now,
    /// The place of the source's record that is being handled. Empty for a timer.
    cause: Origin,
    expansion: Expansion,
}

/// What was made of the record that is being handled.
#[derive(Default)]
struct Expansion {
    emitted: usize,
    /// What was pending before it, in the order of [`Chain::pending`].
    before: [usize; 3],
    /// The steps that the transforms have spent on it.
    steps: u64,
    /// The steps that it may take beyond [`work::MAX_STEPS`], for the records made of it.
    extra_steps: u64,
    is_exceeded: bool,
}

impl Expansion {
    fn check(&mut self, bytes: usize) -> Result<()> {
        self.check_work()?;
        self.is_exceeded |= bytes > MAX_EXPANSION;
        if self.is_exceeded {
            return Err(Error::reject(format!(
                "it expands to more than {}MiB",
                MAX_EXPANSION >> 20
            )));
        }
        Ok(())
    }

    fn check_work(&mut self) -> Result<()> {
        if self.steps > work::MAX_STEPS + self.extra_steps {
            self.is_exceeded = true;
            return Err(Error::reject(format!(
                "the transforms take more than {} million steps for it and the records made of it",
                work::MAX_STEPS / 1_000_000
            )));
        }
        Ok(())
    }
}

impl Chain {
    /// No unread record is older than `resumed_at`.
    pub(crate) fn new(
        steps: Arc<[Step]>,
        keeps_letters: bool,
        state: State,
        resumed_at: Option<i64>,
    ) -> Self {
        let now = Now { wall: 0, source: None, resumed_at, outage: None };
        Self {
            topic: None,
            source_name: None,
            end: steps.len(),
            read_at: Instant::now(),
            wanted: None,
            output: Output::default(),
            cause: Origin::default(),
            expansion: Expansion::default(),
            steps,
            keeps_letters,
            state,
            now,
        }
    }

    pub(crate) fn state(&self) -> &State {
        &self.state
    }

    /// The memory of what [`take`](Self::take) would return.
    pub(crate) fn pending_bytes(&self) -> usize {
        self.output.memory() + self.state.journal_bytes()
    }

    pub(crate) fn take(&mut self, split: &SplitId) -> (Output, Vec<Change>) {
        (std::mem::take(&mut self.output), self.state.take_changes(split, &self.steps))
    }

    /// After an error: what must be fetched before the same call can succeed, if anything.
    pub(crate) fn take_wanted(&mut self) -> Option<Fetch> {
        let (step, fetch) = self.wanted.take()?;
        let step = self.steps[step].to_string();
        Some(Box::pin(async move {
            fetch.await.map_err(|error| match error.kind() {
                ErrorKind::Retry => error.context(step),
                _ => Error::fail(error).context(step),
            })
        }))
    }

    /// Repeats `call` for as long as it wants something fetched.
    pub(crate) async fn insist<T>(
        &mut self,
        mut call: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<T> {
        for _ in 0..MOST_WAITS {
            let done = call(self);
            match self.take_wanted().filter(|_| done.is_err()) {
                Some(fetch) => fetch.await?,
                None => return done,
            }
        }
        Err(waited_too_often())
    }

    pub(crate) fn set_wall_clock(&mut self, now: i64) {
        self.now.wall = now;
    }

    /// Moves the source's clock to the record that comes next.
    pub(crate) fn expect(&mut self, record: &Record) {
        let wall = self.now.wall;
        let time = match record.timestamp {
            // One timestamp from the future must not expire everything from then on.
            Some(time) => time.min(wall),
            // It may have arrived at any time since the state was stored, so that time ages nothing.
            None => {
                let since_stored =
                    || self.state.last_written().map_or(0, |last| wall.saturating_sub(last).max(0));
                wall - *self.now.outage.get_or_insert_with(since_stored)
            }
        };
        self.now.source = self.now.source.max(Some(time));
    }

    /// Takes a batch as it is, where there are no transforms. Nothing may be pending.
    pub(crate) fn pass(&mut self, mut records: Vec<Record>, retained: usize) {
        for record in records.iter_mut().filter(|record| record.topic.is_none()) {
            record.topic.clone_from(&self.topic);
        }
        self.output = Output::untouched(records, retained);
    }

    /// Sets aside a record that the source has rejected. Fails where no letters are kept.
    pub(crate) fn set_aside(&mut self, rejected: Rejected) -> Result<()> {
        if !self.keeps_letters {
            return Err(Error::reject(rejected.reason));
        }
        let mut record = rejected.record.map(Payload::from);
        record.topic = record.topic.or_else(|| self.topic.clone());
        record.origin.offset = Bytes::copy_from_slice(&record.origin.offset);
        let original = Original::of_source(detach(&mut record)?);
        self.output.set_aside(original, Rejecter::Source, rejected.reason);
        Ok(())
    }

    /// Handles a record of the source. After an error it has had no effect.
    pub(crate) fn feed(&mut self, record: Record) -> Result<()> {
        self.feed_after(record, None)
    }

    /// The same for one that the step `made_by` has once emitted.
    pub(crate) fn feed_after(&mut self, record: Record, made_by: Option<usize>) -> Result<()> {
        let Origin { offset, part, .. } = &record.origin;
        self.cause = Origin::new(Bytes::copy_from_slice(offset), *part);
        let mut record = record.map(Payload::from);
        if let Some(value) = record.value.as_mut().filter(|_| !record.times.is_empty()) {
            let mut json = value.json()?.clone();
            record.times.restore(&mut json);
            value.set(json);
        }
        self.atomically(|chain| chain.enter_alone(record, made_by))
    }

    /// Fires one timer that is due. Returns whether there was one.
    pub(crate) fn fire(&mut self) -> Result<bool> {
        let by_source = || self.state.due(Clock::Source, self.now.source?);
        let Some((step, _, key)) = self.state.due(Clock::Wall, self.now.wall).or_else(by_source)
        else {
            return Ok(false);
        };
        self.wake(step, |transform, scope| {
            let cleared = scope.state.get(step, &key).map(|s| Slot { timer: None, ..s.clone() });
            scope.state.change(step, &key, cleared);
            transform.on_timer(&key, scope)
        })?;
        Ok(true)
    }

    /// Drains the entry after `cursor`, and moves that on. Returns whether there was one. Steps are
    /// drained in order, so each has first seen what those before it let go of.
    pub(crate) fn drain(&mut self, cursor: &mut Option<Alarm>) -> Result<bool> {
        let Some(alarm) = self.state.alarm_after(cursor.as_ref()) else { return Ok(false) };
        let (step, _, key) = &alarm;
        self.wake(*step, |transform, scope| transform.drain(key, scope))?;
        *cursor = Some(alarm);
        Ok(true)
    }

    /// Calls a transform without a record.
    fn wake(
        &mut self,
        step: usize,
        call: impl FnOnce(&dyn Transform, &mut Calling<'_>) -> Result<()>,
    ) -> Result<()> {
        (self.cause, self.expansion) = Default::default();
        self.atomically(|chain| {
            let ((), emitted) = chain.call(step, |step, scope| call(&*step.transform, scope))?;
            emitted.into_iter().try_for_each(|record| chain.enter_alone(record, Some(step)))
        })
    }

    fn atomically(&mut self, work: impl FnOnce(&mut Self) -> Flow) -> Result<()> {
        self.wanted = None;
        let (mark, state_before) = (self.mark(), self.state.bytes());
        let done = work(self).map_err(|Fault(step, error)| error.context(&self.steps[step]));
        let has_grown = self.state.bytes() > state_before;
        done.and_then(|()| if has_grown { self.state.usage().check(1) } else { Ok(()) })
            .inspect_err(|_| self.undo(mark))
    }

    /// Lets in a record that answers for its own expansion.
    fn enter_alone(&mut self, record: Record<Payload>, made_by: Option<usize>) -> Flow {
        self.expansion = Expansion { before: self.pending(), ..Expansion::default() };
        self.enter(record, made_by, self.cause.clone(), true)
    }

    /// `place` is the origin that its dead letter gets.
    fn enter(
        &mut self,
        mut record: Record<Payload>,
        made_by: Option<usize>,
        place: Origin,
        is_alone: bool,
    ) -> Flow {
        let is_routed = made_by.is_some() && record.topic.is_some();
        let original = self.original(&mut record, made_by, place, is_routed)?;
        let mut fallback = Fallback { original, mark: self.mark() };
        let done = self.flow(record, made_by.map_or(0, |step| step + 1), &mut fallback);
        match (done, fallback.original) {
            (Err(Fault(step, error)), Some(original))
                if error.kind() == ErrorKind::Reject
                    && (is_alone || !self.expansion.is_exceeded) =>
            {
                self.undo(fallback.mark);
                self.output.set_aside(original, Rejecter::Step(step), error.to_string());
                Ok(())
            }
            (done, _) => done,
        }
    }

    /// Gives the record the origin of its cause, and the default topic if it names none.
    fn complete(&self, record: &mut Record<Payload>) {
        record.origin = self.cause.clone();
        record.topic = record.topic.take().or_else(|| self.topic.clone());
    }

    /// Completes the record. Copies it, if dead letters are kept.
    fn original(
        &self,
        record: &mut Record<Payload>,
        made_by: Option<usize>,
        place: Origin,
        is_routed: bool,
    ) -> Flow<Option<Original>> {
        self.complete(record);
        if !self.keeps_letters {
            return Ok(None);
        }
        let mut record = detach(record).map_err(|error| Fault(made_by.unwrap_or(0), error))?;
        record.origin = place;
        Ok(Some(Original { record, made_by, is_routed }))
    }

    fn flow(&mut self, mut record: Record<Payload>, from: usize, fallback: &mut Fallback) -> Flow {
        let mut has_emitted = false;
        for index in from..self.end {
            let mut has_redacted = false;
            let (verdict, emitted) = self.call(index, |step, scope| match &step.when {
                Some(when) if when.predicate.test(&mut record)? == when.negate => Ok(Verdict::Keep),
                _ => {
                    has_redacted = step.redacts || step.transform.redacts();
                    step.transform.apply(&mut record, scope)
                }
            })?;
            let is_divided = !emitted.is_empty();
            has_emitted |= is_divided;
            for record in emitted {
                let parent = fallback
                    .original
                    .as_ref()
                    .filter(|_| !self.steps[index].transform.is_stateful());
                let place = parent.map(|parent| parent.record.origin.clone()).unwrap_or_default();
                self.enter(record, Some(index), place, false)?;
                self.check_growth(index)?;
            }
            if verdict == Verdict::Drop {
                self.output.passed += usize::from(!is_divided);
                return Ok(());
            }
            if has_redacted && let Some(before) = &fallback.original {
                let is_routed = before.is_routed
                    || record.topic.is_some() && record.topic != before.record.topic;
                fallback.original = self.original(
                    &mut record,
                    Some(index),
                    before.record.origin.clone(),
                    is_routed,
                )?;
                // A replay begins after this step, so it would not make those records again.
                if has_emitted {
                    fallback.mark = self.mark();
                }
            }
        }
        let last = self.steps.len().saturating_sub(1);
        self.complete(&mut record);
        self.output.deliver(
            detach(&mut record).map_err(|error| Fault(last, error))?,
            fallback.original.as_ref(),
        );
        self.output.passed += 1;
        self.check_growth(last)
    }

    /// The journal has an entry twice that is put and then sent.
    fn pending(&self) -> [usize; 3] {
        [self.output.bytes, self.output.original_bytes, self.state.journal_bytes() / 2]
    }

    fn check_growth(&mut self, step: usize) -> Flow {
        let grown =
            self.pending().into_iter().zip(self.expansion.before).map(|(now, before)| now - before);
        self.expansion.check(grown.max().unwrap_or(0)).map_err(|error| Fault(step, error))
    }

    /// Runs a step's own code. Returns what it emitted too.
    fn call<T>(
        &mut self,
        index: usize,
        call: impl FnOnce(&Step, &mut Calling<'_>) -> Result<T>,
    ) -> Flow<(T, Vec<Record<Payload>>)> {
        let step = &self.steps[index];
        let mut scope = Calling {
            step: index,
            is_stateful: step.transform.is_stateful(),
            now: self.now,
            read_at: self.read_at,
            source_name: self.source_name.as_ref(),
            wanted: &mut self.wanted,
            state: &mut self.state,
            expansion: &mut self.expansion,
            emitted: Vec::new(),
        };
        let spent_before = work::spent();
        let done = catch_unwind(AssertUnwindSafe(|| call(step, &mut scope)))
            .unwrap_or_else(|_| Err(Error::fail("a bug caused a panic, which is printed above")));
        scope.expansion.steps += work::spent().wrapping_sub(spent_before);
        let done = match done {
            Err(error) if error.kind() != ErrorKind::Reject => Err(error),
            done => scope.expansion.check_work().and(done),
        };
        done.map(|value| (value, scope.emitted)).map_err(|error| Fault(index, error))
    }

    fn mark(&self) -> (output::Mark, usize) {
        (self.output.mark(), self.state.mark())
    }

    fn undo(&mut self, (output, state): (output::Mark, usize)) {
        self.output.undo(output);
        self.state.undo(state);
    }
}

#[cfg(test)]
mod tests;
