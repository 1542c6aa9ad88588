//! Sends dead letters through the pipeline's current transforms into its sink.
//!
//! G1: a replay is a task whose source is the letters. Its bookmarks are its checkpoint, and commit
//! with its output. It has a claim of its own, so it runs beside the tasks, and fences only another replay.

mod bookmarks;
mod opening;
mod rereading;
mod superseding;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use shardgate_api::{
    AnySink, Claim, Error, Holder, LetterReader, Origin, Rejected, Result, SplitId, StoredLetter,
};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use self::bookmarks::Bookmarks;
pub use self::bookmarks::DeadLetterState;
use self::opening::Opened;
pub use self::opening::origin_of;
use self::rereading::Order;
use self::superseding::{Key, Replacement, Superseding, Verdict};
use crate::Pipeline;
use crate::chain::Chain;
use crate::destination::Destination;
use crate::generation::check_scope;
use crate::letters::seal;
use crate::output::{Letter, Output, Rejecter};
use crate::snapshot::{Loader, Snapshot};
use crate::stored::REPLAY;

const FLUSH_BYTES: usize = 8 << 20;

/// Consumers wait at an open transaction, but each commit of a separate sink may make files.
const TRANSACTION_TIME: Duration = Duration::from_millis(500);
const SEPARATE_TIME: Duration = Duration::from_secs(30);

/// The source is read until a round takes less than this, since the next round holds a transaction open.
const SHORT_ROUND: Duration = Duration::from_secs(10);
const MAX_ROUNDS: usize = 10;

/// A pipeline's dead letters, and how far they are replayed.
pub struct Letters {
    reader: Box<dyn LetterReader>,
    bookmarks: Bookmarks,
    /// Whether a replay has committed output that it may not have published.
    pub has_hidden_output: bool,
}

impl Letters {
    /// The next letter, and what has become of it.
    pub async fn next(&mut self) -> Result<Option<(StoredLetter, DeadLetterState)>> {
        let Some(letter) = self.reader.next().await? else { return Ok(None) };
        let state = self.bookmarks.state_of(&letter);
        Ok(Some((letter, state)))
    }
}

/// How a replay is run.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReplayOptions {
    /// It ends after the transforms, and stores nothing.
    pub is_dry_run: bool,
    /// It also writes the letters of which the source can no longer tell whether they are superseded.
    pub writes_unchecked: bool,
    /// It gives up the letters that cannot be replayed, which otherwise stay waiting.
    pub discards_unusable: bool,
}

/// What a replay tells of at once.
pub enum ReplayEvent<'a> {
    /// The source is about to be read again, which can take long.
    Checking,
    /// The letter cannot be replayed, for this reason.
    Unusable(&'a StoredLetter, &'a str),
    /// A later record of its key has overtaken the letter.
    Superseded(&'a StoredLetter),
    /// A record was rejected again, for this reason.
    Rejected(&'a SplitId, &'a Origin, &'a str),
}

/// What replays have committed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Replayed {
    /// Letters that went into the transforms.
    pub letters: usize,
    /// Records that came of them, and that the sink took.
    pub delivered: usize,
    /// Records that came of them, and are new letters.
    pub rejected: usize,
    /// Letters of which all or a part was not written, because a later record had overtaken it.
    pub superseded: usize,
    /// Letters that were passed over.
    pub unusable: usize,
}

impl Pipeline {
    /// Reads the dead letters. It disturbs no task.
    pub async fn letters(&self) -> Result<Letters> {
        self.letters_as_of(&self.observe().await?).await
    }

    async fn letters_as_of(&self, snapshot: &Snapshot) -> Result<Letters> {
        Ok(Letters {
            reader: self.store.letters().await?,
            bookmarks: Bookmarks::new(snapshot.bookmarks.clone()),
            has_hidden_output: snapshot.prepared.keys().any(|(task, _)| *task == REPLAY),
        })
    }

    /// Replays the letters that are waiting, and adds each commit to `total`. At `stop` it commits,
    /// and fails. The source must be one that takes nothing from the tasks.
    pub async fn replay(
        &self,
        options: ReplayOptions,
        stop: &CancellationToken,
        total: &mut Replayed,
        tell: &mut (dyn FnMut(ReplayEvent<'_>) + Send),
    ) -> Result<()> {
        let (snapshot, destination) = if options.is_dry_run {
            (self.observe().await?, None)
        } else {
            self.claim_replay().await.map(|(snapshot, claimed)| (snapshot, Some(claimed)))?
        };
        let superseding = stop.run_until_cancelled(self.find_superseded(&snapshot, tell)).await;
        let mut replay = Replay {
            pipeline: self,
            superseding: superseding.unwrap_or_else(|| Err(Error::fail("interrupted")))?,
            letters: self.letters_as_of(&snapshot).await?,
            chains: BTreeMap::new(),
            uncommitted: Vec::new(),
            counts: *total,
            unflushed: 0,
            options,
            destination,
            tell,
        };
        let done = replay.run(stop, total).await;
        if let Some(destination) = replay.destination {
            destination.close().await;
            self.history.flush().await;
        }
        done
    }

    async fn claim_replay(&self) -> Result<(Snapshot, Destination)> {
        self.store.set_up().await?;
        let past = self.history.recall().await?;
        let Claim { transaction, mut log, .. } = self.store.claim(Holder::Replay).await?;
        let snapshot = Loader::load(&mut *log).await?;
        check_scope(self, &snapshot)?;
        // Bookmarks that are lost or old would replay letters a second time.
        if self.decide_start(&past, &snapshot).await?.is_some() {
            return Err(Error::fail("the renamed pipeline must run once before a replay"));
        }
        let generation = snapshot.newest().map_or(0, |(number, ..)| number);
        if generation > 0 {
            self.history.record_run().await?;
        }
        match Destination::open(self, REPLAY, generation, transaction, &snapshot).await {
            Ok(destination) => Ok((snapshot, destination)),
            Err(error) if snapshot.prepared.keys().any(|(task, _)| *task == REPLAY) => Err(error
                .context(
                    "an interrupted replay must first be finished, by one with the sink that it had",
                )),
            Err(error) => Err(error),
        }
    }

    async fn find_superseded(
        &self,
        snapshot: &Snapshot,
        tell: &mut (dyn FnMut(ReplayEvent<'_>) + Send),
    ) -> Result<Superseding<'_>> {
        let mut superseding = Superseding::new(self);
        if matches!(self.sink, AnySink::Separate(_)) {
            return Ok(superseding);
        }
        let mut letters = self.letters_as_of(snapshot).await?;
        while let Some((letter, state)) = letters.next().await? {
            let add = async {
                match self.open_letter(&letter).await? {
                    Ok(opened) => superseding.add(&opened).await,
                    Err(_) => Ok(()),
                }
            };
            if state == DeadLetterState::Waiting {
                add.await.map_err(|error| error.context(name_of(&letter)))?;
            }
        }
        if superseding.is_needed() {
            tell(ReplayEvent::Checking);
            for _ in 0..MAX_ROUNDS {
                let began = Instant::now();
                superseding.catch_up().await?;
                if began.elapsed() < SHORT_ROUND {
                    break;
                }
            }
        }
        Ok(superseding)
    }
}

fn name_of(letter: &StoredLetter) -> String {
    format!("letter {} of {}", letter.number, letter.shelf)
}

struct Replay<'a> {
    pipeline: &'a Pipeline,
    options: ReplayOptions,
    letters: Letters,
    destination: Option<Destination>,
    /// The transforms' state is not that of the tasks. It lasts until the next commit.
    chains: BTreeMap<SplitId, Chain>,
    superseding: Superseding<'a>,
    /// What the open transaction replaces.
    uncommitted: Vec<(SplitId, Order, Replacement)>,
    counts: Replayed,
    unflushed: usize,
    tell: &'a mut (dyn FnMut(ReplayEvent<'_>) + Send),
}

impl Replay<'_> {
    async fn run(&mut self, stop: &CancellationToken, total: &mut Replayed) -> Result<()> {
        let is_separate = matches!(self.pipeline.sink, AnySink::Separate(_));
        let (interval, mut due) =
            (if is_separate { SEPARATE_TIME } else { TRANSACTION_TIME }, None);
        while let Some((letter, mut state)) = self.letters.next().await? {
            if state == DeadLetterState::Waiting {
                due.get_or_insert(Instant::now() + interval);
                state =
                    self.take(&letter).await.map_err(|error| error.context(name_of(&letter)))?;
            }
            self.letters.bookmarks.pass(&letter, state);
            let is_full = self.destination.as_ref().is_some_and(Destination::wants_commit);
            if due.take_if(|due| is_full || stop.is_cancelled() || *due <= Instant::now()).is_some()
            {
                self.commit(total).await?;
            }
            if due.is_none() && stop.is_cancelled() {
                return Err(Error::fail("interrupted"));
            }
        }
        if due.is_some() { self.commit(total).await } else { Ok(()) }
    }

    /// Replays a letter if it can be and should be, and says what has become of it.
    async fn take(&mut self, letter: &StoredLetter) -> Result<DeadLetterState> {
        let Opened { split, record, made_by, .. } = match self.pipeline.open_letter(letter).await? {
            Ok(opened) => opened,
            Err(reason) => return Ok(self.pass_over(letter, &reason)),
        };
        let order = Order::of(&record.origin);
        let outputs = self.pipeline.replacements_of(&split, &record, made_by).await?;
        let (mut superseded, mut written) = (BTreeSet::new(), Vec::new());
        let has_additions = outputs.iter().any(Option::is_none);
        for output in outputs.into_iter().flatten() {
            match self.superseding.judge(&split, order.as_ref(), &output) {
                Verdict::TooNew => return Ok(DeadLetterState::Waiting),
                Verdict::Unknown(why) if !self.options.writes_unchecked => {
                    let reason = format!(
                        "it could overwrite newer data, and {why}. --unchecked writes it anyway"
                    );
                    return Ok(self.pass_over(letter, &reason));
                }
                Verdict::Superseded => {
                    superseded.insert(output.key);
                }
                Verdict::Newest | Verdict::Unknown(_) => written.push(output),
            }
        }
        // An output may be superseded by a later output of the same letter, which must then be written.
        superseded.retain(|key| written.iter().all(|output| output.key != *key));
        if !superseded.is_empty() {
            self.counts.superseded += 1;
            (self.tell)(ReplayEvent::Superseded(letter));
            if written.is_empty() && !has_additions {
                return Ok(DeadLetterState::Superseded);
            }
        }

        if !self.chains.contains_key(&split) {
            self.chains.insert(split.clone(), self.pipeline.chain_for(&split).await?);
        }
        let chain = self.chains.get_mut(&split).expect("it was just added");
        chain.expect(&record);
        chain.insist(|chain| chain.feed_after(record.clone(), made_by)).await?;
        self.counts.letters += 1;
        let rejected_before = self.counts.rejected;
        self.hand_on(&split, &superseded).await?;
        let is_rejected = self.counts.rejected > rejected_before;
        if let Some(order) = order {
            for output in written {
                if !is_rejected {
                    self.superseding.note_written(&split, &order, &output);
                }
                self.uncommitted.push((split.clone(), order.clone(), output));
            }
        }
        Ok(match (is_rejected, superseded.is_empty()) {
            (true, _) => DeadLetterState::RejectedAgain,
            (false, true) => DeadLetterState::Replayed,
            (false, false) => DeadLetterState::Superseded,
        })
    }

    fn pass_over(&mut self, letter: &StoredLetter, reason: &str) -> DeadLetterState {
        self.counts.unusable += 1;
        (self.tell)(ReplayEvent::Unusable(letter, reason));
        if self.options.discards_unusable {
            DeadLetterState::Discarded
        } else {
            DeadLetterState::Waiting
        }
    }

    async fn leave_out(&self, output: &mut Output, keys: &BTreeSet<Key>) -> Result<()> {
        let replacements = self.pipeline.replacements(&output.records).await?;
        let is_kept =
            |each: &Option<Replacement>| each.as_ref().is_none_or(|each| !keys.contains(&each.key));
        let mut kept = replacements.iter().map(is_kept);
        output.records.retain(|_| kept.next().unwrap_or(true));
        let mut kept = replacements.iter().map(is_kept);
        output.originals.retain(|_| kept.next().unwrap_or(true));
        Ok(())
    }

    /// Writes what the split's chain has made, but for the records with a `superseded` key.
    async fn hand_on(&mut self, split: &SplitId, superseded: &BTreeSet<Key>) -> Result<()> {
        let Some(chain) = self.chains.get_mut(split) else { return Ok(()) };
        let (mut output, _) = chain.take(split);
        if !superseded.is_empty() {
            self.leave_out(&mut output, superseded).await?;
        }
        let (bytes, records) = (output.memory(), std::mem::take(&mut output.records));
        self.counts.delivered += records.len();
        if let Some(destination) = self.destination.as_mut().filter(|_| !records.is_empty()) {
            for (index, Rejected { reason, .. }) in destination.write(records, bytes, true).await? {
                let original = output.originals.get(index).cloned();
                let original = original
                    .ok_or(Error::fail("the sink has rejected a record that it was not given"))?;
                output.letters.push(Letter { original, by: Rejecter::Sink, reason });
                self.counts.delivered -= 1;
            }
        }
        self.counts.rejected += output.letters.len();
        output.letters.iter().for_each(|letter| {
            (self.tell)(ReplayEvent::Rejected(
                split,
                &letter.original.record.origin,
                &letter.reason,
            ))
        });
        let Some(destination) = &mut self.destination else { return Ok(()) };
        if !output.letters.is_empty() {
            let seal = |letter| seal(letter, self.pipeline, REPLAY, split);
            destination.set_aside(output.letters.into_iter().map(seal).collect()).await?;
        }
        self.unflushed += bytes;
        if self.unflushed >= FLUSH_BYTES {
            self.unflushed = 0;
            destination.flush().await?;
        }
        Ok(())
    }

    /// No state is stored, so what the transforms hold back must come out first.
    async fn commit(&mut self, total: &mut Replayed) -> Result<()> {
        while let Some(split) = self.chains.keys().next().cloned() {
            let mut cursor = None;
            while let Some(chain) = self.chains.get_mut(&split)
                && chain.insist(|chain| chain.drain(&mut cursor)).await?
            {
                self.hand_on(&split, &BTreeSet::new()).await?;
            }
            self.chains.remove(&split);
        }
        let (bookmarks, written) =
            (self.letters.bookmarks.take_changes()?, std::mem::take(&mut self.uncommitted));
        if let Some(destination) = &mut self.destination {
            destination.flush().await?;
            if !written.is_empty() {
                self.superseding.catch_up().await?;
            }
            if written
                .iter()
                .any(|(split, order, output)| self.superseding.was_overtaken(split, order, output))
            {
                return Err(Error::retry(
                    "a record has just overtaken a letter that was being written",
                ));
            }
            destination.commit(bookmarks).await?;
        }
        (*total, self.unflushed) = (self.counts, 0);
        Ok(())
    }
}
