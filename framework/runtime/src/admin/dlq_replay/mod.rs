//! Sends dead letters through the pipeline's current transforms into its sink.
//!
//! G1: a replay works like a task whose source is the dead letters. Its checkpoint is a bookmark for
//! each partition, table section or file of them, and commits with its output. A replay has a claim of
//! its own, so it runs beside the tasks and fences only another replay.

mod filter;
mod load_record;
mod progress;
mod superseding;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use shardgate_api::{
    AnySink, Error, LetterReader, Origin, Rejected, Result, SplitId, StoredLetter,
};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

pub use self::filter::DeadLetterFilter;
use self::load_record::LoadedRecord;
pub use self::load_record::origin_of;
use self::progress::Bookmarks;
pub use self::progress::DeadLetterState;
use self::superseding::{Key, Replacement, Superseding, Verdict};
use crate::Pipeline;
use crate::admin::source_scan::Order;
use crate::checkpoint::format::REPLAY;
use crate::checkpoint::loader::Checkpoints;
use crate::protocol::{self, Committer, Recovered};
use crate::transform::chain::Chain;
use crate::transform::dead_letter::to_dead_letter;
use crate::transform::output::{Output, RejectedRecord, Rejecter};

const FLUSH_BYTES: usize = 8 << 20;

/// Commit intervals. Consumers wait at an open transaction, so the first is short. Each commit of a
/// separate sink may create files, so the second is long.
const TRANSACTION_TIME: Duration = Duration::from_millis(500);
const SEPARATE_TIME: Duration = Duration::from_secs(30);

/// The source is scanned repeatedly until a round takes less than this, because the final round runs
/// while a transaction is open.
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
    /// The next dead letter, and what has become of it.
    pub async fn next(&mut self) -> Result<Option<(StoredLetter, DeadLetterState)>> {
        let Some(letter) = self.reader.next().await? else { return Ok(None) };
        let state = self.bookmarks.state_of(&letter);
        Ok(Some((letter, state)))
    }
}

/// How a replay is run.
#[derive(Clone, Debug, Default)]
pub struct ReplayOptions {
    /// The dead letters to handle. The others keep their state.
    pub filter: DeadLetterFilter,
    /// Mark the dead letters as discarded instead of replaying them.
    pub discards_all: bool,
    /// Also replay the dead letters that were discarded.
    pub includes_discarded: bool,
    /// Run only the transforms, and store nothing.
    pub is_dry_run: bool,
    /// Also write dead letters for which the source can no longer show whether a later record has
    /// superseded them.
    pub writes_unchecked: bool,
    /// Discard the dead letters that cannot be replayed. Otherwise they stay waiting.
    pub discards_unusable: bool,
}

impl ReplayOptions {
    /// Whether a replay handles `letter`, which is in `state`.
    pub fn selects(&self, letter: &StoredLetter, state: DeadLetterState) -> bool {
        let is_included = state == DeadLetterState::Discarded && self.includes_discarded;
        (state == DeadLetterState::Waiting || is_included) && self.filter.selects(letter)
    }
}

/// An event that a replay reports while it runs.
pub enum ReplayEvent<'a> {
    /// The source is about to be read again, which can take long.
    Checking,
    /// One more of the selected dead letters was handled.
    Handled,
    /// The dead letter cannot be replayed, for this reason.
    Unusable(&'a StoredLetter, &'a str),
    /// A later record of its key has overtaken the dead letter.
    Superseded(&'a StoredLetter),
    /// A record was rejected again, for this reason.
    Rejected(&'a SplitId, &'a Origin, &'a str),
}

/// What replays have committed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Replayed {
    /// Dead letters that went into the transforms.
    pub letters: usize,
    /// Records that came of them, and that the sink took.
    pub delivered: usize,
    /// Records that came of them, and are new dead letters.
    pub rejected: usize,
    /// Dead letters of which all or a part was not written, because a later record had overtaken it.
    pub superseded: usize,
    /// Dead letters that were passed over.
    pub unusable: usize,
    /// Dead letters that were discarded without a replay.
    pub discarded: usize,
}

impl Pipeline {
    /// Reads the dead letters. It disturbs no task.
    pub async fn letters(&self) -> Result<Letters> {
        self.letters_as_of(&self.observe().await?).await
    }

    pub(super) async fn letters_as_of(&self, checkpoints: &Checkpoints) -> Result<Letters> {
        Ok(Letters {
            reader: self.store.letters().await?,
            bookmarks: Bookmarks::new(checkpoints.bookmarks.clone()),
            has_hidden_output: checkpoints.prepared.keys().any(|(task, _)| *task == REPLAY),
        })
    }

    /// Replays the waiting dead letters, and adds the counts of each commit to `total`. When `stop` is
    /// cancelled, it commits and returns an error. The source must be an observer, so that it takes no
    /// subscription away from the tasks.
    pub async fn replay(
        &self,
        options: &ReplayOptions,
        stop: &CancellationToken,
        total: &mut Replayed,
        tell: &mut (dyn FnMut(ReplayEvent<'_>) + Send),
    ) -> Result<()> {
        let (checkpoints, committer) = if options.is_dry_run {
            (self.observe().await?, None)
        } else {
            self.claim_replay().await.map(|(checkpoints, claimed)| (checkpoints, Some(claimed)))?
        };
        let superseding =
            stop.run_until_cancelled(self.find_superseded(options, &checkpoints, tell)).await;
        let mut replay = Replay {
            pipeline: self,
            superseding: superseding.unwrap_or_else(|| Err(Error::fail("interrupted")))?,
            letters: self.letters_as_of(&checkpoints).await?,
            chains: BTreeMap::new(),
            uncommitted: Vec::new(),
            counts: *total,
            unflushed: 0,
            options,
            committer,
            tell,
        };
        let done = replay.run(stop, total).await;
        if let Some(committer) = replay.committer {
            committer.close().await;
            self.history.flush().await;
        }
        done
    }

    async fn claim_replay(&self) -> Result<(Checkpoints, Committer)> {
        self.store.set_up().await?;
        let claimed = protocol::claim(self, REPLAY).await?;
        match claimed.recover(self, self.history.record_run()).await? {
            Ok(Recovered { checkpoints, committer, .. }) => Ok((checkpoints, committer)),
            Err(_) => unreachable!("only tasks are bound to a generation"),
        }
    }

    async fn find_superseded(
        &self,
        options: &ReplayOptions,
        checkpoints: &Checkpoints,
        tell: &mut (dyn FnMut(ReplayEvent<'_>) + Send),
    ) -> Result<Superseding<'_>> {
        let mut superseding = Superseding::new(self);
        if options.discards_all || !self.sink.may_replace() {
            return Ok(superseding);
        }
        let mut letters = self.letters_as_of(checkpoints).await?;
        while let Some((letter, state)) = letters.next().await? {
            let add = async {
                match self.load_record(&letter).await? {
                    Ok(opened) => superseding.add(&opened).await,
                    Err(_) => Ok(()),
                }
            };
            if options.selects(&letter, state) {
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
    options: &'a ReplayOptions,
    letters: Letters,
    committer: Option<Committer>,
    /// The replay has transform state of its own, which lasts until the next commit.
    chains: BTreeMap<SplitId, Chain>,
    superseding: Superseding<'a>,
    /// The keys that the open transaction overwrites.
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
            if self.options.selects(&letter, state) {
                state =
                    self.take(&letter).await.map_err(|error| error.context(name_of(&letter)))?;
                (self.tell)(ReplayEvent::Handled);
                // Counted from here, because the first write may have waited for a lock.
                due.get_or_insert(Instant::now() + interval);
            }
            self.letters.bookmarks.pass(&letter, state);
            let is_full = self.committer.as_ref().is_some_and(Committer::wants_commit);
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

    /// Replays a dead letter unless it is unusable or superseded. Returns its new state.
    async fn take(&mut self, letter: &StoredLetter) -> Result<DeadLetterState> {
        if self.options.discards_all {
            self.counts.discarded += 1;
            return Ok(DeadLetterState::Discarded);
        }
        let LoadedRecord { split, record, made_by, .. } =
            match self.pipeline.load_record(letter).await? {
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
        // An output may be superseded by a later output of the same dead letter, which must then be written.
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
        chain.retry_after_fetches(|chain| chain.feed_after(record.clone(), made_by)).await?;
        self.counts.letters += 1;
        let rejected_before = self.counts.rejected;
        self.send_bundle(&split, &superseded).await?;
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

    /// Writes the output of the split's chain, except for records with a `superseded` key.
    async fn send_bundle(&mut self, split: &SplitId, superseded: &BTreeSet<Key>) -> Result<()> {
        let Some(chain) = self.chains.get_mut(split) else { return Ok(()) };
        let (mut output, _) = chain.take(split);
        if !superseded.is_empty() {
            self.leave_out(&mut output, superseded).await?;
        }
        let (bytes, records) = (output.memory(), std::mem::take(&mut output.records));
        self.counts.delivered += records.len();
        if let Some(committer) = self.committer.as_mut().filter(|_| !records.is_empty()) {
            for (index, Rejected { reason, .. }) in committer.write(records, bytes, true).await? {
                let original = output.originals.get(index).cloned();
                let original = original
                    .ok_or(Error::fail("the sink has rejected a record that it was not given"))?;
                output.letters.push(RejectedRecord { original, by: Rejecter::Sink, reason });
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
        let Some(committer) = &mut self.committer else { return Ok(()) };
        if !output.letters.is_empty() {
            let to_dead_letter = |letter| to_dead_letter(letter, self.pipeline, REPLAY, split);
            committer
                .write_dead_letters(output.letters.into_iter().map(to_dead_letter).collect())
                .await?;
        }
        self.unflushed += bytes;
        if self.unflushed >= FLUSH_BYTES {
            self.unflushed = 0;
            committer.flush().await?;
        }
        Ok(())
    }

    /// A replay stores no state, so the transforms must emit what they hold back before the commit.
    async fn commit(&mut self, total: &mut Replayed) -> Result<()> {
        while let Some(split) = self.chains.keys().next().cloned() {
            let mut cursor = None;
            while let Some(chain) = self.chains.get_mut(&split)
                && chain.retry_after_fetches(|chain| chain.drain(&mut cursor)).await?
            {
                self.send_bundle(&split, &BTreeSet::new()).await?;
            }
            self.chains.remove(&split);
        }
        let (bookmarks, written) =
            (self.letters.bookmarks.take_changes()?, std::mem::take(&mut self.uncommitted));
        if let Some(committer) = &mut self.committer {
            let flushed = committer.flush().await?;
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
            flushed.commit(bookmarks).await?;
        }
        (*total, self.unflushed) = (self.counts, 0);
        Ok(())
    }
}
