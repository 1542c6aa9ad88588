//! The suite for sinks whose checkpoints are stored elsewhere. It stands in for that store.

use std::sync::Arc;

use shardgate_api::{Record, Sink, Value, Writer, WriterId, Written};

use crate::driver::{CANCELLED_WAITS, Driver, succeeded};
use crate::failure::{Checked, during, fail};
use crate::marks::Marks;

const LARGEST_TOKEN: usize = 256 << 10;

const FLUSHING: &str = "Its position is stored next, so a crash would lose it. Return from `flush` \
    only when all is safely stored. If it is, check the test's `visible`.";
const PUBLISHING: &str = "A token must be enough for any instance to publish it. Until then its \
    output must outlast `open`, and `discard_before` and `prepare` of other writers: put the task \
    and the epoch in its name, and discard only that task's lower epochs.";

/// A commit's steps. The checkpoint is stored between the last two.
const STEPS: [&str; 4] = ["Writer::write", "Writer::flush", "Writer::prepare", "Sink::publish"];

/// A task in one process. While it is kept and not called, it has crashed: it flushes nothing as
/// it is dropped.
struct Life {
    sink: Arc<dyn Sink>,
    writer: Box<dyn Writer>,
    id: WriterId,
}

struct Suite<'a> {
    driver: &'a Driver,
    build: &'a dyn Fn() -> Checked<Arc<dyn Sink>>,
    marks: Marks<'a>,
    epoch: u64,
    /// Committed, and perhaps not published.
    tokens: Vec<Value>,
}

pub(crate) fn check<'a>(
    driver: &'a Driver,
    build: &'a dyn Fn() -> Checked<Arc<dyn Sink>>,
    marks: Marks<'a>,
) -> Checked {
    // The epochs soon have a second digit, which tells numbers from text.
    let mut suite = Suite { driver, build, marks, epoch: 7, tokens: Vec::new() };
    let mut life = suite.start(0)?;
    during("in a first commit", || suite.deliver(&mut life, 5))?;
    during("in a commit without records", || suite.deliver(&mut life, 0))?;
    during("in a third commit", || suite.deliver(&mut life, 4))?;
    during("with tombstones, empty and binary records", || suite.odd_records(&mut life))?;
    drop(life);
    during("while an earlier writer is still alive", || suite.zombie())?;
    during("with two tasks", || suite.two_tasks())?;
    during("when tokens are published again", || suite.publish_again())?;
    for (step, name) in STEPS.iter().enumerate() {
        during(format_args!("after a crash just after `{name}`"), || suite.crash(step, None))?;
        for waits in 1..=CANCELLED_WAITS {
            during(format_args!("after `{name}` was cancelled"), || {
                suite.crash(step, Some(waits))
            })?;
        }
    }
    Ok(())
}

impl Suite<'_> {
    fn start(&mut self, task: u32) -> Checked<Life> {
        self.epoch += 1;
        self.recover((self.build)()?, WriterId::new(task, self.epoch))
    }

    fn recover(&mut self, sink: Arc<dyn Sink>, id: WriterId) -> Checked<Life> {
        self.publish(&*sink)?;
        let writer = self.driver.insist("Sink::open", || sink.open(id))?;
        self.driver.insist("Sink::discard_before", || sink.discard_before(id))?;
        Ok(Life { sink, writer, id })
    }

    fn publish(&mut self, sink: &dyn Sink) -> Checked {
        let tokens = std::mem::take(&mut self.tokens);
        if tokens.is_empty() {
            Ok(())
        } else {
            self.driver.insist("Sink::publish", || sink.publish(&tokens))
        }
    }

    fn look(&mut self) -> Checked {
        self.marks.check(if self.marks.is_exactly_once() { PUBLISHING } else { FLUSHING })
    }

    fn write(&self, life: &mut Life, records: &[Record]) -> Checked {
        match self.driver.call("Writer::write", life.writer.write(records))? {
            Written::Until(index, reason) => fail(
                format!("it rejects record {index} of a batch: {reason}"),
                "Set the sink up to take values such as {\"id\":1,\"mark\":\"text\"}.",
            ),
            _ => Ok(()),
        }
    }

    fn prepare(&self, life: &mut Life) -> Checked<Vec<Value>> {
        self.driver.call("Writer::flush", life.writer.flush())?;
        let tokens = self.driver.call("Writer::prepare", life.writer.prepare())?;
        if tokens.iter().any(|token| token.to_string().len() > LARGEST_TOKEN) {
            return fail(
                "a token has more than 256 KiB",
                "It is stored in the checkpoint. Let it name the output, not hold it.",
            );
        }
        Ok(tokens)
    }

    /// Stores the checkpoint after `count` more records.
    fn commit(&mut self, tokens: Vec<Value>, count: usize) {
        self.tokens.extend(tokens);
        self.marks.committed += count;
    }

    fn finish(&mut self, life: &mut Life, count: usize) -> Checked {
        let tokens = self.prepare(life)?;
        self.look()?;
        self.commit(tokens, count);
        self.publish(&*life.sink)?;
        self.driver.insist("Sink::discard_before", || life.sink.discard_before(life.id))?;
        self.look()
    }

    fn deliver(&mut self, life: &mut Life, count: usize) -> Checked {
        self.write(life, &self.marks.next(0..count / 2))?;
        self.write(life, &self.marks.next(count / 2..count))?;
        self.finish(life, count)
    }

    fn odd_records(&mut self, life: &mut Life) -> Checked {
        let (records, mut next) = (self.marks.next_among_odd(), 0);
        while next < records.len() {
            match self.driver.attempt("Writer::write", life.writer.write(&records[next..]))? {
                Ok(Written::Until(index, _))
                    if next + index < records.len() && (next + index) % 2 == 1 =>
                {
                    next += index + 1
                }
                Ok(Written::Until(index, reason)) => {
                    let lesson = "The index counts within the records of this call, and must be that of the bad one.";
                    return fail(
                        format!("it rejects record {index} of a batch, which is sound: {reason}"),
                        lesson,
                    );
                }
                Ok(_) => break,
                Err(error) => {
                    let lesson = "An error repeats the batch for ever, or stops the task. For a record \
                                  that can never be written, return `Written::Until`.";
                    return fail(format!("`Writer::write` failed: {error}"), lesson);
                }
            }
        }
        self.finish(life, records.len().div_ceil(2))
    }

    /// Stops at `step`. A cancelled call is followed by a new writer of the same sink.
    fn crash(&mut self, step: usize, waits: Option<usize>) -> Checked {
        let (driver, mut life, records) = (self.driver, self.start(0)?, self.marks.next(0..4));
        for (index, name) in STEPS[..=step].iter().enumerate() {
            if index == 3 {
                self.marks.committed += records.len();
            }
            let (Life { sink, writer, .. }, tokens) = (&mut life, &self.tokens);
            let call = async {
                match index {
                    0 => writer.write(&records).await.map(|_| Vec::new()),
                    1 => writer.flush().await.map(|()| Vec::new()),
                    2 => writer.prepare().await,
                    _ if tokens.is_empty() => Ok(Vec::new()),
                    _ => sink.publish(tokens).await.map(|()| Vec::new()),
                }
            };
            match waits.filter(|_| index == step) {
                Some(waits) => drop(
                    driver
                        .cancel(name, waits, call)?
                        .map(|done| succeeded(name, done))
                        .transpose()?,
                ),
                None => {
                    let tokens = driver.call(name, call)?;
                    self.tokens.extend(tokens.into_iter().filter(|_| step == 3));
                }
            }
        }
        self.epoch += 1;
        let sink = if waits.is_some() { Arc::clone(&life.sink) } else { (self.build)()? };
        let _crashed = waits.is_none().then_some(life);
        let mut life = self.recover(sink, WriterId::new(0, self.epoch))?;
        self.look()?;
        self.deliver(&mut life, 6)
    }

    /// It has more records than its successor, so that a name which both use shows.
    fn zombie(&mut self) -> Checked {
        let (mut old, mut new) = (self.start(0)?, self.start(0)?);
        self.write(&mut new, &self.marks.next(0..3))?;
        let (tokens, records) = (self.prepare(&mut new)?, self.marks.next(0..5));
        let goes_on = async {
            old.writer.write(&records).await?;
            old.writer.flush().await?;
            old.writer.prepare().await
        };
        // It may notice, and fail.
        let _ = self.driver.attempt("Writer::prepare", goes_on)?;
        let _ = self.driver.attempt("Sink::discard_before", old.sink.discard_before(old.id))?;
        let _ =
            self.driver.attempt("Sink::open", old.sink.open(WriterId::new(0, old.id.epoch - 1)))?;
        self.commit(tokens, 3);
        self.publish(&*(self.build)()?)?;
        self.look()?;
        self.deliver(&mut new, 4)
    }

    /// Two tasks can have any epochs, equal ones too.
    fn two_tasks(&mut self) -> Checked {
        let mut first = self.start(0)?;
        let mut second = self.recover(Arc::clone(&first.sink), WriterId::new(1, self.epoch))?;
        self.write(&mut first, &self.marks.next(0..1))?;
        self.write(&mut second, &self.marks.next(1..2))?;
        self.marks.foreign = Some(self.marks.committed + 1);
        let (early, late) = (self.prepare(&mut first)?, self.prepare(&mut second)?);
        self.commit(early, 1);
        self.start(0)?;
        self.commit(late, 1);
        self.publish(&*second.sink)?;
        self.look()
    }

    fn publish_again(&mut self) -> Checked {
        let (mut life, other) = (self.start(0)?, (self.build)()?);
        self.write(&mut life, &self.marks.next(0..3))?;
        let tokens = self.prepare(&mut life)?;
        self.commit(tokens.clone(), 3);
        if !tokens.is_empty() {
            // One of two may lose, and is then called again.
            let both = async { tokio::join!(life.sink.publish(&tokens), other.publish(&tokens)) };
            let _ = self.driver.attempt("Sink::publish", both)?;
        }
        self.publish(&*other)?;
        let mut later = self.start(0)?;
        self.deliver(&mut later, 2)?;
        self.commit(tokens, 0);
        self.publish(&*life.sink)?;
        self.look()
    }
}
