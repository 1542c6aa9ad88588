//! The suite for sinks with a separate checkpoint store. The suite plays the part of that store.

use std::collections::BTreeMap;
use std::sync::Arc;

use shardgate_api::{Record, Sink, Value, Writer, WriterId, Written};

use crate::Fault;
use crate::driver::{CANCELLED_WAITS, Driver, succeeded};
use crate::failure::{Checked, during, fail};
use crate::marks::Marks;

const MAX_TOKEN_BYTES: usize = 256 << 10;

const FLUSH_ADVICE: &str = "The record's position is stored next, so a crash would lose it. Return from `flush` \
    only when all is safely stored. If it is, check the test's `visible`.";
const PUBLISH_ADVICE: &str = "Any instance must be able to publish the output from its token alone. \
    Until then, the output must survive `open`, `discard_before` and `prepare` of other writers. Put \
    the task and the epoch in the output's name, and discard only that task's lower epochs.";

/// The steps of a commit. The checkpoint is stored between the last two.
const STEPS: [&str; 4] = ["Writer::write", "Writer::flush", "Writer::prepare", "Sink::publish"];

/// A task in one process. The suite simulates a crash by keeping the instance without calling it,
/// so that it cannot flush anything on drop.
struct Instance {
    sink: Arc<dyn Sink>,
    writer: Box<dyn Writer>,
    id: WriterId,
}

struct Suite<'a> {
    driver: &'a Driver,
    build: &'a dyn Fn() -> Checked<Arc<dyn Sink>>,
    marks: Marks<'a>,
    epoch: u64,
    /// Tokens that are committed, and may not be published yet.
    tokens: Vec<Value>,
}

pub(crate) fn check<'a>(
    driver: &'a Driver,
    build: &'a dyn Fn() -> Checked<Arc<dyn Sink>>,
    marks: Marks<'a>,
) -> Checked {
    // Start at 7, so that the epochs soon have two digits. That exposes a sink that compares them
    // as text.
    let mut suite = Suite { driver, build, marks, epoch: 7, tokens: Vec::new() };
    let mut instance = suite.start(0)?;
    during("in a first commit", || suite.deliver(&mut instance, 5))?;
    during("in a commit without records", || suite.deliver(&mut instance, 0))?;
    during("in a third commit", || suite.deliver(&mut instance, 4))?;
    during("with tombstones, empty and binary records", || suite.odd_records(&mut instance))?;
    drop(instance);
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

/// Checks that a writer gets through each fault by itself.
pub(crate) fn check_faults<'a>(
    driver: &'a Driver,
    build: &'a dyn Fn() -> Checked<Arc<dyn Sink>>,
    marks: Marks<'a>,
    inject: &mut dyn FnMut(Fault),
) -> Checked {
    let mut suite = Suite { driver, build, marks, epoch: 0, tokens: Vec::new() };
    let mut instance = suite.start(0)?;
    for (fault, name) in [
        (Fault::Throttling, "while the destination throttles"),
        (Fault::PartialFailure, "when a request fails in part"),
    ] {
        inject(fault);
        during(name, || {
            let records = suite.marks.next(0..30);
            let Instance { writer, .. } = &mut instance;
            let send = async {
                let written = writer.write(&records).await?;
                writer.flush().await.map(|()| written)
            };
            match driver.attempt("Writer::write", send)? {
                Ok(Written::All) => suite.finish(&mut instance, records.len()),
                Ok(_) => fail(
                    "the sink rejects a valid record",
                    "A fault that passes must make no dead letter. Send the record again.",
                ),
                Err(error) => fail(
                    format!("the sink fails: {error}"),
                    "After an error the task returns to its checkpoint, and sends more than before to a busy \
                     destination. Retry in place, for example with `shardgate_api::batching`.",
                ),
            }
        })?;
    }
    Ok(())
}

impl Suite<'_> {
    fn start(&mut self, task: u32) -> Checked<Instance> {
        self.epoch += 1;
        self.recover((self.build)()?, WriterId::new(task, self.epoch))
    }

    fn recover(&mut self, sink: Arc<dyn Sink>, id: WriterId) -> Checked<Instance> {
        self.publish(&*sink)?;
        let mut writer = self.driver.call_with_retries("Sink::open", || sink.open(id))?;
        self.driver.call("Writer::restore", writer.restore(&BTreeMap::new()))?;
        self.driver.call_with_retries("Sink::discard_before", || sink.discard_before(id))?;
        Ok(Instance { sink, writer, id })
    }

    fn publish(&mut self, sink: &dyn Sink) -> Checked {
        let tokens = std::mem::take(&mut self.tokens);
        if tokens.is_empty() {
            Ok(())
        } else {
            self.driver.call_with_retries("Sink::publish", || sink.publish(&tokens))
        }
    }

    fn check_visible(&mut self) -> Checked {
        self.marks.check(if self.marks.is_exactly_once() { PUBLISH_ADVICE } else { FLUSH_ADVICE })
    }

    fn write(&self, instance: &mut Instance, records: &[Record]) -> Checked {
        match self.driver.call("Writer::write", instance.writer.write(records))? {
            Written::Until(index, reason) => fail(
                format!("the sink rejects record {index} of a batch: {reason}"),
                "Set the sink up to take values such as {\"id\":1,\"mark\":\"text\"}.",
            ),
            _ => Ok(()),
        }
    }

    fn prepare(&self, instance: &mut Instance) -> Checked<Vec<Value>> {
        self.driver.call("Writer::flush", instance.writer.flush())?;
        let tokens = self.driver.call("Writer::prepare", instance.writer.prepare())?;
        if tokens.iter().any(|token| token.to_string().len() > MAX_TOKEN_BYTES) {
            return fail(
                "a token has more than 256 KiB",
                "A token is stored in the checkpoint. It should name the output, not contain it.",
            );
        }
        Ok(tokens)
    }

    /// Stores the checkpoint after `count` more records.
    fn commit(&mut self, tokens: Vec<Value>, count: usize) {
        self.tokens.extend(tokens);
        self.marks.committed += count;
    }

    fn finish(&mut self, instance: &mut Instance, count: usize) -> Checked {
        let tokens = self.prepare(instance)?;
        self.check_visible()?;
        self.commit(tokens, count);
        self.publish(&*instance.sink)?;
        self.driver.call_with_retries("Sink::discard_before", || {
            instance.sink.discard_before(instance.id)
        })?;
        self.check_visible()
    }

    fn deliver(&mut self, instance: &mut Instance, count: usize) -> Checked {
        self.write(instance, &self.marks.next(0..count / 2))?;
        self.write(instance, &self.marks.next(count / 2..count))?;
        self.finish(instance, count)
    }

    fn odd_records(&mut self, instance: &mut Instance) -> Checked {
        let (records, mut next) = (self.marks.next_among_odd(), 0);
        while next < records.len() {
            match self.driver.attempt("Writer::write", instance.writer.write(&records[next..]))? {
                Ok(Written::Until(index, _))
                    if next + index < records.len() && (next + index) % 2 == 1 =>
                {
                    next += index + 1
                }
                Ok(Written::Until(index, reason)) => {
                    let advice =
                        "Return the index of the bad record within the records of this call.";
                    return fail(
                        format!(
                            "the sink rejects record {index} of a batch, which is valid: {reason}"
                        ),
                        advice,
                    );
                }
                Ok(_) => break,
                Err(error) => {
                    let advice = "An error repeats the batch for ever, or stops the task. For a record \
                                  that can never be written, return `Written::Until`.";
                    return fail(format!("`Writer::write` failed: {error}"), advice);
                }
            }
        }
        self.finish(instance, records.len().div_ceil(2))
    }

    /// Crashes after `step`, or cancels that step if `waits` is given. A cancelled call is followed
    /// by a new writer of the same sink instance.
    fn crash(&mut self, step: usize, waits: Option<usize>) -> Checked {
        let (driver, mut instance, records) = (self.driver, self.start(0)?, self.marks.next(0..4));
        for (index, name) in STEPS[..=step].iter().enumerate() {
            if index == 3 {
                self.marks.committed += records.len();
            }
            let (Instance { sink, writer, .. }, tokens) = (&mut instance, &self.tokens);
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
                Some(waits) => {
                    if let Some(done) = driver.cancel(name, waits, call)? {
                        succeeded(name, done)?;
                    }
                }
                None => {
                    let tokens = driver.call(name, call)?;
                    self.tokens.extend(tokens.into_iter().filter(|_| step == 3));
                }
            }
        }
        self.epoch += 1;
        let sink = if waits.is_some() { Arc::clone(&instance.sink) } else { (self.build)()? };
        let _crashed = waits.is_none().then_some(instance);
        let mut instance = self.recover(sink, WriterId::new(0, self.epoch))?;
        self.check_visible()?;
        self.deliver(&mut instance, 6)
    }

    /// The old writer writes more records than its successor, which exposes an output name that
    /// both use.
    fn zombie(&mut self) -> Checked {
        let (mut old, mut new) = (self.start(0)?, self.start(0)?);
        self.write(&mut new, &self.marks.next(0..3))?;
        let (tokens, records) = (self.prepare(&mut new)?, self.marks.next(0..5));
        let continues = async {
            old.writer.write(&records).await?;
            old.writer.flush().await?;
            old.writer.prepare().await
        };
        // The old writer may notice that it was replaced, and fail.
        let _ = self.driver.attempt("Writer::prepare", continues)?;
        let _ = self.driver.attempt("Sink::discard_before", old.sink.discard_before(old.id))?;
        let _ =
            self.driver.attempt("Sink::open", old.sink.open(WriterId::new(0, old.id.epoch - 1)))?;
        self.commit(tokens, 3);
        self.publish(&*(self.build)()?)?;
        self.check_visible()?;
        self.deliver(&mut new, 4)
    }

    /// Two tasks can have any epochs, including equal ones.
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
        self.check_visible()
    }

    fn publish_again(&mut self) -> Checked {
        let (mut instance, other) = (self.start(0)?, (self.build)()?);
        self.write(&mut instance, &self.marks.next(0..3))?;
        let tokens = self.prepare(&mut instance)?;
        self.commit(tokens.clone(), 3);
        if !tokens.is_empty() {
            // One of two concurrent calls may fail, and is then repeated.
            let both =
                async { tokio::join!(instance.sink.publish(&tokens), other.publish(&tokens)) };
            let _ = self.driver.attempt("Sink::publish", both)?;
        }
        self.publish(&*other)?;
        let mut later = self.start(0)?;
        self.deliver(&mut later, 2)?;
        self.commit(tokens, 0);
        self.publish(&*instance.sink)?;
        self.check_visible()
    }
}
