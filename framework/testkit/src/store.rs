//! The suite for checkpoint stores, including transactional sinks.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use shardgate_api::{
    CheckpointLog, CheckpointStore, Claim, Entry, Holder, LogEvent, Record, Result, Transaction,
};

use crate::driver::{CANCELLED_WAITS, Driver, TIMEOUT, succeeded};
use crate::failure::{Checked, during, fail};
use crate::marks::Marks;

const TASK: Holder = Holder::Task(0);

/// The key whose value counts the commits of [`TASK`].
const POSITION: &[u8] = b"position";

const STEPS: [&str; 3] = ["Transaction::write", "Transaction::flush", "Transaction::commit"];

const ATOMICITY_ADVICE: &str = "The record's position is stored, so the record is lost. Records and checkpoint must commit \
    in one transaction. If they do, check the test's `visible`.";
const LOAD_ADVICE: &str = "A task resumes from what its log yields before `Loaded`. That must be each \
    key's newest committed value, and nothing of a transaction that was not committed.";

type Entries = BTreeMap<Vec<u8>, Vec<u8>>;

struct Suite<'a> {
    driver: &'a Driver,
    build: &'a dyn Fn() -> Checked<Arc<dyn CheckpointStore>>,
    /// `None` if the store takes no records.
    marks: Option<Marks<'a>>,
    /// The committed entries.
    entries: Entries,
    commits: usize,
}

pub(crate) fn check<'a>(
    driver: &'a Driver,
    build: &'a dyn Fn() -> Checked<Arc<dyn CheckpointStore>>,
    marks: Option<Marks<'a>>,
) -> Checked {
    let mut suite = Suite { driver, build, marks, entries: Entries::new(), commits: 0 };
    let mut claim = suite.start(TASK)?;
    during("in a first commit", || suite.deliver(&mut claim, 5))?;
    during("in a commit without records", || suite.deliver(&mut claim, 0))?;
    during("with tombstones, empty and binary records", || suite.odd_records(&mut claim))?;
    during("following another task's commits", || suite.follow(claim))?;
    during("after a later claim", || suite.zombie(|suite| suite.start(TASK).map(drop)))?;
    during("after `CheckpointStore::fence`", || {
        suite.zombie(|suite| {
            let store = suite.set_up()?;
            driver.call_with_retries("CheckpointStore::fence", || store.fence(TASK))
        })
    })?;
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

pub(crate) fn check_restore<B>(
    driver: &Driver,
    build: &dyn Fn() -> Checked<Arc<dyn CheckpointStore>>,
    back_up: impl Fn() -> B,
    restore: impl Fn(B),
) -> Checked {
    let mut suite = Suite { driver, build, marks: None, entries: Entries::new(), commits: 0 };
    during("after a restore that has lost a commit", || suite.go_back(&back_up, &restore, false))?;
    during("after a restore that has lost a claim", || suite.go_back(&back_up, &restore, true))
}

fn apply(entries: &mut Entries, Entry { key, value, .. }: Entry) {
    match value {
        Some(value) => entries.insert(key, value),
        None => entries.remove(&key),
    };
}

async fn write(
    transaction: &mut dyn Transaction,
    records: Option<Vec<Record>>,
) -> Result<Vec<usize>> {
    let Some(records) = records else { return Ok(Vec::new()) };
    Ok(transaction.write(records).await?.into_iter().map(|(index, _)| index).collect())
}

impl Suite<'_> {
    fn set_up(&self) -> Checked<Arc<dyn CheckpointStore>> {
        let store = (self.build)()?;
        self.driver.call_with_retries("CheckpointStore::set_up", || store.set_up()).map(|()| store)
    }

    /// Claims with a new store instance, as a new process would, and loads the log.
    fn claim(&self, holder: Holder) -> Checked<(Claim, Entries)> {
        let store = self.set_up()?;
        let mut claim =
            self.driver.call_with_retries("CheckpointStore::claim", || store.claim(holder))?;
        let entries = self.load(&mut *claim.log)?;
        Ok((claim, entries))
    }

    fn start(&mut self, holder: Holder) -> Checked<Claim> {
        let (claim, entries) = self.claim(holder)?;
        self.compare(&entries).and_then(|()| self.check_visible()).map(|()| claim)
    }

    /// Returns the log's next event. Cancels most calls, as a busy task does.
    fn next(&self, log: &mut dyn CheckpointLog) -> Checked<LogEvent> {
        let started = Instant::now();
        while started.elapsed() < TIMEOUT {
            if let Some(event) = self.driver.cancel("CheckpointLog::next", 1, log.next())? {
                return succeeded("CheckpointLog::next", event);
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        fail(
            "the log does not yield the event that is due",
            "It must yield `Loaded`, then the commits of all holders as they come, also when `next` \
             is cancelled again and again. `TableLog` does this for a table.",
        )
    }

    fn load(&self, log: &mut dyn CheckpointLog) -> Checked<Entries> {
        let mut entries = Entries::new();
        while let LogEvent::Entry(entry) = self.next(log)? {
            apply(&mut entries, entry);
        }
        Ok(entries)
    }

    fn compare(&self, loaded: &Entries) -> Checked {
        let mut keys = self.entries.keys().chain(loaded.keys());
        let Some(key) = keys.find(|key| loaded.get(*key) != self.entries.get(*key)) else {
            return Ok(());
        };
        let show = |entries: &Entries| {
            entries.get(key).map_or("nothing".into(), |value| {
                format!("`{:.40}`", String::from_utf8_lossy(value))
            })
        };
        let key = String::from_utf8_lossy(key);
        fail(
            format!(
                "the log has {} under `{key:.40}`, where {} is committed",
                show(loaded),
                show(&self.entries)
            ),
            LOAD_ADVICE,
        )
    }

    fn check_visible(&mut self) -> Checked {
        self.marks.as_mut().map_or(Ok(()), |marks| marks.check(ATOMICITY_ADVICE))
    }

    fn records(&self, count: usize) -> Option<Vec<Record>> {
        self.marks.as_ref().map(|marks| marks.next(0..count))
    }

    fn checkpoint(&self) -> Entry {
        Entry::new(POSITION.into(), Some((self.commits + 1).to_string().into()))
    }

    fn note_commit(&mut self, count: usize) {
        let checkpoint = self.checkpoint();
        apply(&mut self.entries, checkpoint);
        self.commits += 1;
        self.marks.iter_mut().for_each(|marks| marks.committed += count);
    }

    fn finish(&mut self, claim: &mut Claim, count: usize) -> Checked {
        self.driver.call("Transaction::flush", claim.transaction.flush())?;
        self.check_visible()?;
        self.driver
            .call("Transaction::commit", claim.transaction.commit(vec![self.checkpoint()]))?;
        self.note_commit(count);
        self.check_visible()
    }

    fn deliver(&mut self, claim: &mut Claim, count: usize) -> Checked {
        if !self
            .driver
            .call("Transaction::write", write(&mut *claim.transaction, self.records(count)))?
            .is_empty()
        {
            return fail(
                "the sink rejects a record",
                "Set the sink up to take values such as {\"id\":1,\"mark\":\"text\"}.",
            );
        }
        self.finish(claim, count)
    }

    fn odd_records(&mut self, claim: &mut Claim) -> Checked {
        let records = self.marks.as_ref().map(Marks::next_among_odd);
        let count = records.as_ref().map_or(0, Vec::len);
        let rejected =
            self.driver.attempt("Transaction::write", write(&mut *claim.transaction, records))?;
        match rejected {
            Ok(rejected)
                if rejected.is_sorted()
                    && rejected.iter().all(|index| index % 2 == 1 && *index < count) =>
            {
                self.finish(claim, count.div_ceil(2))
            }
            other => fail(
                format!("`Transaction::write` returns {other:?}, where only odd indexes are bad"),
                "A record that can never be written is not an error. Return its index, and write the other records.",
            ),
        }
    }

    fn follow(&mut self, mut claim: Claim) -> Checked {
        let mut other = self.start(Holder::Task(1))?;
        let entry =
            |key: &[u8], value: Option<&[u8]>| Entry::new(key.into(), value.map(Into::into));
        let many = (0..600_u32).map(|number| entry(&number.to_be_bytes(), Some(b"\xff\0")));
        let long_key: Vec<_> =
            std::iter::repeat_with(|| fastrand::alphanumeric() as u8).take(8 << 10).collect();
        let last = entry(b"last", Some(b"1"));
        for checkpoint in [
            many.chain([entry(&long_key, Some(&vec![b'x'; 700 << 10]))]).collect(),
            Vec::new(),
            vec![entry(&long_key, None), entry(b"never set", None), last.clone()],
        ] {
            checkpoint.iter().for_each(|entry| apply(&mut self.entries, entry.clone()));
            self.driver.call("Transaction::commit", other.transaction.commit(checkpoint))?;
        }
        while !matches!(self.next(&mut *claim.log)?, LogEvent::Entry(entry) if entry == last) {}
        during("in a replay", || self.compare(&self.load(&mut *claim.log.replay())?))?;
        during("after another task's claim", || self.deliver(&mut claim, 2))
    }

    fn zombie(&mut self, fence: impl Fn(&mut Self) -> Checked) -> Checked {
        for has_begun in [true, false] {
            let mut old = self.start(TASK)?;
            let (transaction, mut records) = (&mut *old.transaction, self.records(3));
            if has_begun {
                self.driver.call("Transaction::write", write(transaction, records.take()))?;
                self.driver.call("Transaction::flush", transaction.flush())?;
            }
            fence(self)?;
            let continues = async {
                write(transaction, records).await?;
                transaction.flush().await?;
                transaction.commit(vec![self.checkpoint()]).await
            };
            if self.driver.attempt("Transaction::commit", continues)?.is_ok() {
                return fail(
                    "the earlier holder has still committed",
                    "A frozen worker can wake after its task has moved, and would repeat records. Let \
                     each claim raise an epoch, and each commit check that epoch within its transaction.",
                );
            }
            let mut new = self.start(TASK)?;
            self.deliver(&mut new, 4)?;
        }
        Ok(())
    }

    fn go_back<B>(
        &mut self,
        back_up: impl Fn() -> B,
        restore: impl Fn(B),
        loses_claim: bool,
    ) -> Checked {
        let store = self.set_up()?;
        let driver = self.driver;
        let claim = || driver.call_with_retries("CheckpointStore::claim", || store.claim(TASK));
        let mut old = claim()?;
        self.deliver(&mut old, 0)?;
        let (backup, entries, commits) = (back_up(), self.entries.clone(), self.commits);
        if loses_claim {
            old = claim()?;
        }
        (0..5).try_for_each(|_| self.deliver(&mut old, 0))?;
        restore(backup);
        if loses_claim {
            // An epoch that only counted claims would now have the value that the old holder
            // expects.
            claim()?;
        }
        let continues = old.transaction.commit(vec![self.checkpoint()]);
        if self.driver.attempt("Transaction::commit", continues)?.is_ok() {
            return fail(
                "the holder from before the restore has still committed",
                "Its checkpoint then covers records that the store has lost. Let each claim and each \
                 commit raise the epoch by a random step, and each commit check the value that it last stored.",
            );
        }
        (self.entries, self.commits) = (entries, commits);
        let mut new = claim()?;
        self.compare(&self.load(&mut *new.log)?)?;
        self.deliver(&mut new, 0)?;
        self.start(TASK).map(drop)
    }

    fn crash(&mut self, step: usize, waits: Option<usize>) -> Checked {
        let (driver, mut old) = (self.driver, self.start(TASK)?);
        let mut has_ended = true;
        for (index, name) in STEPS[..=step].iter().enumerate() {
            let call = async {
                match index {
                    0 => write(&mut *old.transaction, self.records(4)).await.map(drop),
                    1 => old.transaction.flush().await,
                    _ => old.transaction.commit(vec![self.checkpoint()]).await,
                }
            };
            match waits.filter(|_| index == step) {
                Some(waits) => {
                    has_ended = driver
                        .cancel(name, waits, call)?
                        .map(|done| succeeded(name, done))
                        .transpose()?
                        .is_some()
                }
                None => driver.call(name, call)?,
            }
        }
        if waits.is_some() {
            driver.attempt("Transaction::close", old.transaction.close())?;
        }
        // A cancelled commit may have succeeded. Only the log can tell.
        let (mut new, loaded) = self.claim(TASK)?;
        if step == 2 && (has_ended || loaded.get(POSITION) == self.checkpoint().value.as_ref()) {
            self.note_commit(4);
        }
        self.compare(&loaded).and_then(|()| self.check_visible())?;
        self.deliver(&mut new, 5)
    }
}
