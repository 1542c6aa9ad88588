//! The suite for sources. It reads everything once, and then checks that resuming from each
//! position gives the same records.

use std::collections::{BTreeMap, BTreeSet};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use shardgate_api::{AnySource, Batch, Budget, Record, Resume, Split, SplitId, Value};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::driver::{CANCELLED_WAITS, Driver, TIMEOUT, succeeded};
use crate::failure::{Checked, during, fail, panicked};

const BUDGET_BYTES: usize = 64 << 20;

/// How long an idle reader is watched, and how many batches it may return in that time.
const IDLE_WATCH_TIME: Duration = Duration::from_millis(500);
const IDLE_BATCHES: usize = 200;

const RESUME_ADVICE: &str = "After a crash the split is opened at the last committed position, in \
    another process. It must go on with the very next record: starting earlier repeats \
    records, and starting later loses them. So a position must be self-contained, and \
    lie just after the records that it covers.";

/// What a split holds.
#[derive(Default)]
struct Content {
    records: Vec<Record>,
    /// The position of each batch, with the number of records before that position.
    positions: Vec<(Value, usize)>,
    /// The number of empty batches since the last batch with records.
    empty_batches: usize,
}

/// Where each split is opened.
type StartPositions = Vec<(SplitId, Option<Value>)>;

pub(crate) fn check(
    driver: &Driver,
    build: &dyn Fn() -> Checked<AnySource>,
    count: usize,
) -> Checked {
    let source = build()?;
    let starts = driver.call_with_retries("Source::starts", || source.starts(&[]))?;
    let start =
        |id: &SplitId| starts.iter().find(|start| *start.stream == *id.stream)?.position.clone();
    let listed = list(driver, &source)?;
    let places: StartPositions = listed.keys().map(|id| (id.clone(), start(id))).collect();
    let restart = || {
        let source = build()?;
        if list(driver, &source)? == listed {
            return Ok(source);
        }
        fail(
            "a second instance lists different splits, parents, placements or labels",
            "Each worker lists for itself, and all must agree on who reads what. Derive these from \
             the split's name alone; the standard library's hashers differ from process to process.",
        )
    };
    restart()?;

    let mut first = Readers::start(driver, &source, &places, BUDGET_BYTES);
    during("reading it all", || first.read_all(count))?;
    let contents = std::mem::take(&mut first.contents);
    let again = |source: &AnySource, budget| {
        let mut reading = Readers::start(driver, source, &places, budget);
        reading.take(count, TIMEOUT)?;
        contents.iter().try_for_each(|(id, content)| reading.compare(id, &content.records))
    };
    during("while an earlier instance still has its readers", || again(&restart()?, BUDGET_BYTES))?;
    first.stop()?;
    during("with a budget that has room for one reader at a time", || again(&source, 1))?;

    for (id, content) in &contents {
        let mut points = content.positions.clone();
        for (index, record) in content.records.iter().enumerate() {
            let after = async { source.position_after(&record.origin) };
            points.push((driver.call("Source::position_after", after)?, index + 1));
        }
        let mut tried = BTreeSet::new();
        for (position, before) in
            points.iter().filter(|(at, before)| tried.insert((at.to_string(), *before)))
        {
            during(format_args!("resuming {id} at {position}, after {before} records"), || {
                driver
                    .call("Source::check_position", source.check_position(id, position.clone()))?;
                let (rest, place) =
                    (&content.records[*before..], vec![(id.clone(), Some(position.clone()))]);
                let mut reading = Readers::start(driver, &restart()?, &place, BUDGET_BYTES);
                reading.take(1, if rest.is_empty() { IDLE_WATCH_TIME } else { TIMEOUT })?;
                reading.compare_so_far(id, rest)?;
                reading.take(rest.len(), TIMEOUT)?;
                reading.compare(id, rest)
            })?;
        }
    }

    let source = build()?;
    during("after calls were cancelled", || {
        cancel_calls(driver, &source, &places).and_then(|()| again(&source, BUDGET_BYTES))
    })?;
    during("after `Source::committed` was told of later positions", || {
        let last = |(id, content): (&SplitId, &Content)| {
            Some((id.clone(), content.positions.last()?.0.clone()))
        };
        let positions: Vec<_> = contents.iter().filter_map(last).collect();
        driver.call_with_retries("Source::committed", || source.committed(positions.clone()))?;
        again(&source, BUDGET_BYTES)
    })
}

fn list(driver: &Driver, source: &AnySource) -> Checked<BTreeMap<SplitId, (Split, Vec<String>)>> {
    let mut listed = BTreeMap::new();
    for split in driver.call_with_retries("Source::splits", || source.splits())? {
        let (id, labels) = (split.id.clone(), source.label_values(&split.id));
        if labels.len() != source.label_names().len() {
            let advice = "`label_values` must have a value for each of `label_names`.";
            return fail(format!("{id} has {} labels", labels.len()), advice);
        }
        if split.parents.contains(&id.name) || listed.insert(id.clone(), (split, labels)).is_some()
        {
            let advice = "An id is the key of a checkpoint, and a split waits for its parents. Give each split a unique id.";
            return fail(format!("{id} is listed twice, or as its own parent"), advice);
        }
    }
    Ok(listed)
}

fn cancel_calls(driver: &Driver, source: &AnySource, places: &StartPositions) -> Checked {
    let budget = Budget::new(BUDGET_BYTES);
    for waits in 1..=CANCELLED_WAITS {
        driver.cancel("Source::starts", waits, source.starts(&[]))?;
        driver.cancel("Source::splits", waits, source.splits())?;
    }
    driver.call_with_retries("Source::splits", || source.splits())?;
    for (waits, (id, position)) in (1..=CANCELLED_WAITS).zip(places.iter().cycle()) {
        let open = || source.open(id, Resume::new(position.clone(), budget.clone()));
        driver.cancel("Source::open", waits, open())?;
        let mut reader = driver.call_with_retries("Source::open", open)?;
        driver.cancel("Reader::next", waits, reader.next())?;
    }
    is_free(driver, &budget, "readers that were dropped")
}

fn is_free(driver: &Driver, budget: &Budget, who: &str) -> Checked {
    if driver.within(TIMEOUT, budget.reserve(usize::MAX)).is_some() {
        return Ok(());
    }
    fail(
        format!("{who} hold a part of the budget"),
        "A thousand idle splits would starve a busy one. Drop the last reservation first thing in \
         `next`, and reserve again only when there is something to read.",
    )
}

/// Readers that run concurrently, as in a task.
struct Readers<'a> {
    driver: &'a Driver,
    budget: Budget,
    readers: JoinSet<()>,
    batches: mpsc::Receiver<(SplitId, Checked<Batch<Value>>)>,
    contents: BTreeMap<SplitId, Content>,
}

impl<'a> Readers<'a> {
    fn start(
        driver: &'a Driver,
        source: &AnySource,
        places: &StartPositions,
        budget: usize,
    ) -> Self {
        let (budget, mut readers, (sender, batches)) =
            (Budget::new(budget), JoinSet::new(), mpsc::channel(IDLE_BATCHES));
        for (id, position) in places.clone() {
            let (source, sender, resume) =
                (Arc::clone(source), sender.clone(), Resume::new(position, budget.clone()));
            readers.spawn(async move {
                let read = async {
                    let mut reader = succeeded("Source::open", source.open(&id, resume).await)?;
                    loop {
                        let batch = succeeded("Reader::next", reader.next().await)?;
                        let is_last = batch.end.is_some();
                        if sender.send((id.clone(), Ok(batch))).await.is_err() || is_last {
                            return Ok(());
                        }
                    }
                };
                let ended = AssertUnwindSafe(read).catch_unwind().await;
                if let Err(failure) =
                    ended.unwrap_or_else(|panic| panicked("Reader::next", &*panic))
                {
                    let _ = sender.send((id, Err(failure))).await;
                }
            });
        }
        let contents = places.iter().map(|(id, _)| (id.clone(), Content::default())).collect();
        Self { driver, budget, readers, batches, contents }
    }

    fn count(&self) -> usize {
        self.contents.values().map(|content| content.records.len()).sum()
    }

    /// Takes batches until there are `count` records, or all splits have ended, or `limit` has passed.
    fn take(&mut self, count: usize, limit: Duration) -> Checked {
        let deadline = Instant::now() + limit;
        while self.count() < count && Instant::now() < deadline {
            let left = deadline.saturating_duration_since(Instant::now());
            let Some((id, batch)) = self.driver.within(left, self.batches.recv()).flatten() else {
                break;
            };
            let (batch, content) = (batch?, self.contents.entry(id).or_default());
            let before = content.records.len();
            content.records.extend(
                batch.records.into_iter().chain(batch.rejected.map(|rejected| rejected.record)),
            );
            let is_empty = content.records.len() == before;
            content.empty_batches = if is_empty { content.empty_batches + 1 } else { 0 };
            match batch.position {
                // A split that has ended is never opened again.
                Some(position) if batch.end.is_none() => {
                    content.positions.push((position, content.records.len()))
                }
                None if !is_empty => {
                    let advice =
                        "The records would be read again after each restart. Use `Batch::new`.";
                    return fail("a batch has records and no position", advice);
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn read_all(&mut self, count: usize) -> Checked {
        self.take(count, TIMEOUT)?;
        self.take(count + 1, IDLE_WATCH_TIME)?;
        if self.count() != count || count == 0 {
            return fail(
                format!(
                    "the source has yielded {} records, where the test says that it holds {count}",
                    self.count()
                ),
                "Put at least one record in the source before the check. If the test's number is \
                 right, a batch skips records or overlaps the previous batch.",
            );
        }
        for (id, content) in &self.contents {
            let origins =
                content.records.iter().map(|record| (&record.origin.offset, record.origin.part));
            if origins.filter(|(offset, _)| !offset.is_empty()).collect::<BTreeSet<_>>().len()
                < content.records.len()
            {
                return fail(
                    format!("records of {id} have no origin, or the same origin"),
                    "The runtime uses origins to commit part of a batch, and to name a bad record. \
                     Set `record.origin` to its place in the split.",
                );
            }
            if content.empty_batches > IDLE_BATCHES {
                return fail(
                    format!(
                        "the idle reader of {id} has returned {} empty batches",
                        content.empty_batches
                    ),
                    "`next` is called again at once, so this keeps a core busy. With nothing to \
                     read, wait in `next`.",
                );
            }
        }
        is_free(self.driver, &self.budget, "idle readers")
    }

    fn compare_so_far(&self, id: &SplitId, expected: &[Record]) -> Checked {
        let show = |record: Option<&Record>| {
            record.map_or("no record".into(), |r| format!("the record at {:?}", r.origin.offset))
        };
        for (index, got) in self.contents[id].records.iter().enumerate() {
            let wanted = expected.get(index);
            if wanted.is_none_or(|wanted| wanted.origin != got.origin) {
                return fail(
                    format!("{id} yields {} where {} was due", show(Some(got)), show(wanted)),
                    RESUME_ADVICE,
                );
            }
            if wanted.is_some_and(|wanted| {
                (&wanted.key, &wanted.value, &wanted.headers)
                    != (&got.key, &got.value, &got.headers)
            }) {
                return fail(
                    format!("{} of {id} differs from the first read", show(wanted)),
                    RESUME_ADVICE,
                );
            }
        }
        Ok(())
    }

    fn compare(&self, id: &SplitId, expected: &[Record]) -> Checked {
        self.compare_so_far(id, expected)?;
        let Some(missing) = expected.get(self.contents[id].records.len()) else { return Ok(()) };
        fail(
            format!("{id} never yields the record at {:?}", missing.origin.offset),
            "The position alone must decide what is read, whatever other readers have done. And a \
             reader that waits for the budget while it holds a part of it waits for ever.",
        )
    }

    fn stop(mut self) -> Checked {
        self.driver.attempt("Reader::next", self.readers.shutdown())?;
        is_free(self.driver, &self.budget, "readers that were dropped")
    }
}
