//! Runs the records and timers of one split through the transforms. No I/O; time is passed in.
//!
//! G1: output and state change together. Whatever a record or a timer does is either kept whole,
//! or undone whole, and [`Chain::take`] hands over all that was kept since it was last called.
//!
//! G6: the dead letter of a rejected record holds the record as it entered the chain. A record that a
//! transform emits counts as entering at that transform, so one bad line of a `split` does not affect
//! the other lines. After a transform has redacted a record, the dead letter holds the redacted record.

mod scope;
mod turn;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use shardgate_api::{
    Clock, Error, ErrorKind, Fetch, Identity, Origin, Payload, Record, Rejected, Result, SplitId,
    Transform, Verdict, work,
};

use self::scope::CallScope;
pub(crate) use self::turn::{BUNDLE_BYTES, Job, TurnEnd};
use crate::checkpoint::format::state::Slot;
use crate::state::split_state::{Change, State, TimerEntry};
use crate::transform::arena::Arena;
use crate::transform::identity::{Branch, Identifier};
use crate::transform::output::{self, Original, Output, Rejecter, detach, detach_into};
use crate::transform::step::Step;

/// The limit on the bytes that the transforms emit for one record, and on the output for that record.
const MAX_EXPANSION: usize = 32 << 20;

/// How often one record or timer may wait for a fetch.
const MAX_WAITS: usize = 1000;

fn waited_too_often() -> Error {
    Error::fail(format!("the transforms have put it off {MAX_WAITS} times to fetch something"))
}

/// Both clocks, in milliseconds.
#[derive(Clone, Copy)]
struct Now {
    wall: i64,
    /// The source's clock. It is `None` until a record was seen, and no timer on it fires before that.
    source: Option<i64>,
    /// Used in place of the source's clock until a record was seen.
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
struct StepError(usize, Error);

type Flow<T = ()> = Result<T, StepError>;

/// What to do if a record is rejected: `original` becomes a dead letter, and all changes since `mark`
/// are undone.
struct Fallback {
    original: Option<Original>,
    mark: (output::Mark, usize),
}

pub(crate) struct Chain {
    /// The topic for records that have none.
    pub topic: Option<Arc<str>>,
    /// The name of the split's stream.
    pub source_name: Option<Arc<str>>,
    /// Records leave the chain before the step with this index.
    pub end: usize,
    /// When the latest batch was read.
    pub read_at: Instant,
    /// Set if the sink needs each record's identity.
    pub identifier: Option<Identifier>,
    /// What a step waits for, if that was the cause of the last error.
    wanted: Option<(usize, Fetch)>,
    steps: Arc<[Step]>,
    keeps_letters: bool,
    state: State,
    output: Output,
    arena: Arena,
    now: Now,
    /// The origin of the source record that is being processed. Empty for a timer.
    cause: Origin,
    expansion: Expansion,
}

/// Measures the output and the work for the record that is being processed.
#[derive(Default)]
struct Expansion {
    emitted: usize,
    /// The pending bytes before this record, in the order of [`Chain::pending`].
    before: [usize; 3],
    /// The steps that the transforms have spent on it.
    steps: u64,
    /// The steps that it may take beyond [`work::MAX_STEPS`], because it has produced further records.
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
            identifier: None,
            wanted: None,
            output: Output::default(),
            arena: Arena::default(),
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
        // Neither may keep a buffer allocated while the split is idle.
        (self.arena, self.cause) = Default::default();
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

    /// Runs `call`. Whenever it fails for lack of something such as a schema, fetches that and runs it
    /// again.
    pub(crate) async fn retry_after_fetches<T>(
        &mut self,
        mut call: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<T> {
        for _ in 0..MAX_WAITS {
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
            // A record without a timestamp may have arrived at any time since the state was stored. So
            // the time during which the task was down must not expire any state.
            None => {
                let since_stored =
                    || self.state.last_written().map_or(0, |last| wall.saturating_sub(last).max(0));
                wall - *self.now.outage.get_or_insert_with(since_stored)
            }
        };
        self.now.source = self.now.source.max(Some(time));
    }

    /// Passes a batch through unchanged, in a pipeline without transforms. No output may be pending.
    pub(crate) fn pass(&mut self, mut records: Vec<Record>, retained: usize) {
        for record in records.iter_mut().filter(|record| record.topic.is_none()) {
            record.topic.clone_from(&self.topic);
        }
        let mut identity_bytes = 0;
        if let Some(identifier) = &mut self.identifier {
            for record in &mut records {
                identifier.begin_record(record, self.now.wall);
                record.identity = Some(identifier.identify(record));
            }
            identity_bytes = records.len() * size_of::<Identity>();
        }
        self.output = Output::untouched(records, retained);
        self.output.bytes += identity_bytes;
    }

    /// Makes a dead letter of a record that the source has rejected. Fails if the pipeline keeps no
    /// dead letters.
    pub(crate) fn add_dead_letter(&mut self, rejected: Rejected) -> Result<()> {
        if !self.keeps_letters {
            return Err(Error::reject(rejected.reason));
        }
        self.begin_record(&rejected.record);
        let mut record = rejected.record.map(Payload::from);
        record.topic = record.topic.or_else(|| self.topic.clone());
        let original = Original::of_source(detach(&mut record)?);
        self.reject(original, Rejecter::Source, rejected.reason);
        Ok(())
    }

    fn reject(&mut self, mut original: Original, by: Rejecter, reason: String) {
        original.record.identity = self.identify(&original.record);
        self.output.add_dead_letter(original, by, reason);
    }

    fn begin_record(&mut self, record: &Record) {
        if let Some(identifier) = &mut self.identifier {
            identifier.begin_record(record, self.now.wall);
        }
    }

    fn identify(&mut self, record: &Record) -> Option<Box<Identity>> {
        self.identifier.as_mut().map(|identifier| identifier.identify(record))
    }

    /// Runs `work` for one of the records that a transform has emitted.
    fn on_branch(&mut self, branch: Branch, work: impl FnOnce(&mut Self) -> Flow) -> Flow {
        self.identifier.iter_mut().for_each(|identifier| identifier.enter(branch));
        let done = work(self);
        self.identifier.iter_mut().for_each(Identifier::leave);
        done
    }

    /// Handles a record of the source. After an error it has had no effect.
    pub(crate) fn feed(&mut self, record: Record) -> Result<()> {
        self.feed_after(record, None)
    }

    /// Like [`feed`](Self::feed), but the record enters after the step `made_by`, which once emitted
    /// it.
    pub(crate) fn feed_after(&mut self, record: Record, made_by: Option<usize>) -> Result<()> {
        self.cause.clone_from(&record.origin);
        self.begin_record(&record);
        self.atomically(|chain| chain.enter_alone(record.into_payloads(), made_by))
    }

    /// Fires one timer that is due. Returns whether there was one.
    pub(crate) fn fire(&mut self) -> Result<bool> {
        let by_source = || self.state.due(Clock::Source, self.now.source?);
        let Some(timer) = self.state.due(Clock::Wall, self.now.wall).or_else(by_source) else {
            return Ok(false);
        };
        let (step, key) = (timer.0, timer.2.clone());
        self.wake(&timer, |transform, scope| {
            let cleared = scope.state.get(step, &key).map(|s| Slot { timer: None, ..s }.to_owned());
            scope.state.change(step, &key, cleared.as_ref().map(Slot::borrowed));
            transform.on_timer(&key, scope)
        })?;
        Ok(true)
    }

    /// Drains the state entry after `cursor`, and advances the cursor. Returns false if no entry is
    /// left. Steps are drained in order, so each step first receives what the earlier steps have
    /// released.
    pub(crate) fn drain(&mut self, cursor: &mut Option<TimerEntry>) -> Result<bool> {
        let Some(entry_with_timer) = self.state.timer_after(cursor.as_ref()) else {
            return Ok(false);
        };
        self.wake(&entry_with_timer, |transform, scope| {
            transform.drain(&entry_with_timer.2, scope)
        })?;
        *cursor = Some(entry_with_timer);
        Ok(true)
    }

    /// Calls a transform without a record.
    fn wake(
        &mut self,
        &(step, _, ref key): &TimerEntry,
        call: impl FnOnce(&dyn Transform, &mut CallScope<'_>) -> Result<()>,
    ) -> Result<()> {
        (self.cause, self.expansion) = Default::default();
        self.identifier.iter_mut().for_each(|identifier| identifier.begin_timer(key.as_bytes()));
        self.atomically(|chain| {
            let ((), emitted) = chain.call(step, |step, scope| call(&*step.transform, scope))?;
            (0..).zip(emitted).try_for_each(|(number, record)| {
                let branch = Branch { is_from_state: true, number };
                chain.on_branch(branch, |chain| chain.enter_alone(record, Some(step)))
            })
        })
    }

    fn atomically(&mut self, work: impl FnOnce(&mut Self) -> Flow) -> Result<()> {
        self.wanted = None;
        let (mark, state_before) = (self.mark(), self.state.bytes());
        let done = work(self).map_err(|StepError(step, error)| error.context(&self.steps[step]));
        let has_grown = self.state.bytes() > state_before;
        done.and_then(|()| if has_grown { self.state.usage().check(1) } else { Ok(()) })
            .inspect_err(|_| {
                self.undo(mark);
                self.identifier.iter_mut().for_each(Identifier::undo_cause);
            })
    }

    /// Runs a record through the chain, with limits on output and work that apply to it alone.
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
            (Err(StepError(step, error)), Some(original))
                if error.kind() == ErrorKind::Reject
                    && (is_alone || !self.expansion.is_exceeded) =>
            {
                self.undo(fallback.mark);
                self.reject(original, Rejecter::Step(step), error.to_string());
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

    /// Completes the record, and returns a copy for its dead letter if the pipeline keeps those.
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
        let cause = std::mem::replace(&mut record.origin, place);
        let copy = detach(record);
        record.origin = cause;
        let record = copy.map_err(|error| StepError(made_by.unwrap_or(0), error))?;
        Ok(Some(Original { record, made_by, is_routed }))
    }

    fn flow(&mut self, mut record: Record<Payload>, from: usize, fallback: &mut Fallback) -> Flow {
        // How many records the steps without state, and those with state, have emitted for this one.
        let mut emitted_counts = [0, 0];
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
            let is_from_state = is_divided && self.steps[index].transform.is_stateful();
            for record in emitted {
                let parent = fallback.original.as_ref().filter(|_| !is_from_state);
                let place = parent.map(|parent| parent.record.origin.clone()).unwrap_or_default();
                let count = &mut emitted_counts[usize::from(is_from_state)];
                let branch = Branch { is_from_state, number: std::mem::replace(count, *count + 1) };
                self.on_branch(branch, |chain| chain.enter(record, Some(index), place, false))?;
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
                if emitted_counts != [0, 0] {
                    fallback.mark = self.mark();
                }
            }
        }
        let last = self.steps.len().saturating_sub(1);
        self.complete(&mut record);
        let mut detached =
            detach_into(&mut record, &mut self.arena).map_err(|error| StepError(last, error))?;
        detached.identity = self.identify(&detached);
        self.output.deliver(detached, fallback.original.as_ref());
        self.output.passed += 1;
        self.check_growth(last)
    }

    /// An entry that is written and then emitted is in the journal twice.
    fn pending(&self) -> [usize; 3] {
        [self.output.bytes, self.output.original_bytes, self.state.journal_bytes() / 2]
    }

    fn check_growth(&mut self, step: usize) -> Flow {
        let grown =
            self.pending().into_iter().zip(self.expansion.before).map(|(now, before)| now - before);
        self.expansion.check(grown.max().unwrap_or(0)).map_err(|error| StepError(step, error))
    }

    /// Calls a step's transform. Returns its result and the records that it emitted.
    fn call<T>(
        &mut self,
        index: usize,
        call: impl FnOnce(&Step, &mut CallScope<'_>) -> Result<T>,
    ) -> Flow<(T, Vec<Record<Payload>>)> {
        let step = &self.steps[index];
        let mut scope = CallScope {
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
        done.map(|value| (value, scope.emitted)).map_err(|error| StepError(index, error))
    }

    fn mark(&self) -> (output::Mark, usize) {
        (self.output.mark(), self.state.mark())
    }

    fn undo(&mut self, (output, state): (output::Mark, usize)) {
        self.output.undo(output);
        // Later records must not keep the buffers of the undone records allocated.
        self.arena = Arena::default();
        self.state.undo(state);
    }
}

#[cfg(test)]
mod tests;
