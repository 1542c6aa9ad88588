//! The suite for transforms: the output must not depend on when the worker crashes.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::time::{Duration, Instant};

use shardgate_api::{
    Clock, Error, ErrorKind, Fetch, Payload, Record, Result, Scope, Timer, Transform, Verdict,
};

use crate::driver::Driver;
use crate::failure::{Checked, during, fail, panicked};
use crate::marks::odd_records;

/// 2026-01-01, in milliseconds.
const START: i64 = 1_767_225_600_000;
const MAX_TIMERS: usize = 10_000;
const MAX_WAITS: usize = 1000;

const STATE_ADVICE: &str = "After a crash, records since the last commit come again, with the state \
    as it was committed and perhaps in a new process. Keep nothing in `self`, in a static or in a \
    file: use `scope.get` and `scope.put`.";

/// A split's committed state, and all of its output so far.
#[derive(Clone)]
struct Split {
    now: i64,
    entries: BTreeMap<String, (Vec<u8>, Option<Timer>)>,
    /// `None` for a record that was rejected.
    output: Vec<Option<Record>>,
    has_put: bool,
    read_at: Instant,
    wanted: Rc<Cell<Option<Fetch>>>,
    driver: Rc<Driver>,
}

pub(crate) fn check(
    build: &dyn Fn() -> Checked<Box<dyn Transform>>,
    samples: &[Record],
) -> Checked {
    let run = |mut split: Split, transform: &dyn Transform, samples: &[Record]| {
        samples.iter().try_for_each(|sample| split.feed(transform, sample))?;
        split.end(transform).map(|()| split.output)
    };
    let fresh = Split {
        now: START,
        entries: BTreeMap::new(),
        output: Vec::new(),
        has_put: false,
        read_at: Instant::now(),
        wanted: Rc::default(),
        driver: Rc::new(Driver::new()),
    };
    let transform = build()?;
    let expected = run(fresh.clone(), &*transform, samples)?;
    if samples.is_empty() || expected.len() == samples.len() && expected.iter().all(Option::is_none)
    {
        return fail(
            "the transform has accepted no sample",
            "The check proves nothing that way. Pass samples that the transform accepts.",
        );
    }
    let compare = |output: Vec<Option<Record>>| {
        let mut indexes = 0..output.len().max(expected.len());
        let Some(index) = indexes.find(|index| output.get(*index) != expected.get(*index)) else {
            return Ok(());
        };
        let show = |output: &[Option<Record>]| match output.get(index) {
            Some(Some(record)) => format!("key {:?}, value {:?}", record.key, record.value),
            Some(None) => "a dead letter".into(),
            None => "missing".into(),
        };
        fail(
            format!("output {index} is {}, and at first was {}", show(&output), show(&expected)),
            STATE_ADVICE,
        )
    };
    for done in (0..=samples.len()).rev() {
        let (mut split, first) = (fresh.clone(), build()?);
        samples[..done].iter().try_for_each(|sample| split.feed(&*first, sample))?;
        let rest = &samples[done..];
        during(format_args!("in a new process after {done} records"), || {
            compare(run(split.clone(), &*build()?, rest)?)
        })?;
        run(split.clone(), &*first, rest)?;
        during(format_args!("when the records from {done} on come again"), || {
            compare(run(split, &*first, rest)?)
        })?;
    }
    during("with tombstones, empty and binary records", || {
        run(fresh.clone(), &*transform, &[samples, &odd_records()].concat()).map(drop)
    })?;
    during("in a split without records", || run(fresh, &*transform, &[]).map(drop))
}

impl Split {
    fn call<T>(
        &mut self,
        name: &str,
        transform: &dyn Transform,
        call: impl Fn(&mut Self) -> Result<T>,
    ) -> Checked<Result<T>> {
        for _ in 0..MAX_WAITS {
            let before = self.clone();
            let done = catch_unwind(AssertUnwindSafe(|| call(self)))
                .or_else(|panic| panicked(name, &*panic))?;
            if self.has_put && !transform.is_stateful() {
                return fail(
                    format!("`{name}` puts state"),
                    "Only a transform whose `is_stateful` returns true may store state.",
                );
            }
            let Some(fetch) = self.wanted.take().filter(|_| done.is_err()) else { return Ok(done) };
            *self = before;
            self.driver.call("Scope::wait_for", fetch)?;
        }
        fail(
            format!("`{name}` waits without end"),
            "Keep what was fetched, so that the next call finds it.",
        )
    }

    fn feed(&mut self, transform: &dyn Transform, sample: &Record) -> Checked {
        self.wait_until(transform, sample.timestamp.unwrap_or(self.now + 1000))?;
        let before = self.clone();
        let apply = |split: &mut Self| {
            let mut record = sample.clone().map(Payload::from);
            record.topic.get_or_insert("testkit".into());
            match transform.apply(&mut record, split)? {
                Verdict::Keep => split.emit(record),
                _ => Ok(()),
            }
        };
        match self.call("Transform::apply", transform, apply)? {
            Err(error) if error.kind() == ErrorKind::Reject => {
                *self = before;
                self.output.push(None);
                Ok(())
            }
            Err(error) => fail(
                format!(
                    "`Transform::apply` stops the task at the value {:?}: {error}",
                    sample.value
                ),
                "One bad record would hold up its split for ever. Return `Error::reject`, which sends it to the dead-letter queue.",
            ),
            Ok(()) => Ok(()),
        }
    }

    fn timers(&self) -> Vec<(i64, String)> {
        let timers =
            self.entries.iter().filter_map(|(key, (_, timer))| Some(((*timer)?.at, key.clone())));
        timers.collect()
    }

    fn wait_until(&mut self, transform: &dyn Transform, time: i64) -> Checked {
        for _ in 0..MAX_TIMERS {
            let Some((at, key)) = self.timers().into_iter().min().filter(|(at, _)| *at <= time)
            else {
                self.now = self.now.max(time);
                return Ok(());
            };
            self.now = self.now.max(at);
            self.entries.entry(key.clone()).and_modify(|(_, timer)| *timer = None);
            self.must("Transform::on_timer", transform, |split| transform.on_timer(&key, split))?;
        }
        fail(
            "the transform's timers fire without end",
            "No record gets through meanwhile. Set a new timer to a later time.",
        )
    }

    fn must(
        &mut self,
        name: &str,
        transform: &dyn Transform,
        call: impl Fn(&mut Self) -> Result<()>,
    ) -> Checked {
        self.call(name, transform, call)?.or_else(|error| {
            fail(
                format!("`{name}` failed: {error}"),
                "That stops the task. Reject a record in `apply`, before it gets into the state.",
            )
        })
    }

    fn drain(&mut self, transform: &dyn Transform) -> Checked {
        self.timers().iter().try_for_each(|(_, key)| {
            self.must("Transform::drain", transform, |split| transform.drain(key, split))
        })
    }

    /// Ends the split. The remaining state is copied to each child, so it must not produce more
    /// output.
    fn end(&mut self, transform: &dyn Transform) -> Checked {
        self.drain(transform)?;
        let mut child = self.clone();
        child.drain(transform)?;
        child.wait_until(transform, child.timers().into_iter().max().map_or(0, |(at, _)| at))?;
        if child.output.len() == self.output.len() {
            return Ok(());
        }
        fail(
            "state that is left after `Transform::drain` yields more records",
            "Both children of a split get a copy of it, and each would emit them. In `drain`, emit \
             the pending output and remove its entry.",
        )
    }
}

impl Scope for Split {
    fn emit(&mut self, mut record: Record<Payload>) -> Result<()> {
        for part in [&mut record.key, &mut record.value].into_iter().flatten() {
            part.bytes()?;
        }
        self.output.push(Some(record.map(|part| part.as_bytes().cloned().unwrap_or_default())));
        Ok(())
    }

    fn timer(&self, clock: Clock, delay: Duration) -> Timer {
        Timer::new(clock, self.now.saturating_add(delay.as_millis().try_into().unwrap_or(i64::MAX)))
    }

    fn get(&self, key: &str) -> Option<(&[u8], Option<Timer>)> {
        self.entries.get(key).map(|(value, timer)| (&value[..], *timer))
    }

    fn put(&mut self, key: &str, value: &[u8], timer: Option<Timer>) -> Result<()> {
        if key.len() > 1 << 10 || value.len() > 512 << 10 {
            return Err(Error::reject(
                "a state entry's key is over 1KiB, or its value over 512KiB",
            ));
        }
        self.has_put = true;
        self.entries.insert(key.into(), (value.into(), timer));
        Ok(())
    }

    fn remove(&mut self, key: &str) {
        self.entries.remove(key);
    }

    fn wait_for(&mut self, fetch: Fetch) -> Error {
        self.wanted.set(Some(fetch));
        Error::retry("the transform is waiting for a fetch")
    }

    fn read_at(&self) -> Instant {
        self.read_at
    }
}
