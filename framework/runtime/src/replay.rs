//! Sends dead letters through the pipeline's current transforms into its sink.
//!
//! G1: a replay is a task whose source is the letters. Its bookmarks are its checkpoint, and commit
//! with its output. It has a claim of its own, so it runs beside the tasks, and fences only another replay.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use metrics::Gauge;
use shardgate_api::{
    AnySink, Bytes, Claim, Error, Holder, LetterReader, Origin, Record, Rejected, Result, SplitId,
    StoredLetter,
};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::Pipeline;
use crate::chain::Chain;
use crate::destination::Destination;
use crate::generation::check_scope;
use crate::letters::seal;
use crate::output::{Letter, Rejecter};
use crate::snapshot::{Loader, Snapshot};
use crate::state::{State, Usage};
use crate::stored::{Bookmark, REPLAY, Stored};

const FLUSH_BYTES: usize = 8 << 20;

/// Consumers wait at an open transaction, but each commit of a separate sink may make files.
const TRANSACTION_TIME: Duration = Duration::from_millis(500);
const SEPARATE_TIME: Duration = Duration::from_secs(30);

/// A pipeline's dead letters, and how far they are replayed.
pub struct Letters {
    reader: Box<dyn LetterReader>,
    bookmarks: BTreeMap<String, Bookmark>,
    /// Whether a replay has committed output that it may not have published.
    pub has_hidden_output: bool,
}

impl Letters {
    /// The next letter, and whether a replay has dealt with it.
    pub async fn next(&mut self) -> Result<Option<(StoredLetter, bool)>> {
        let Some(letter) = self.reader.next().await? else { return Ok(None) };
        let is_done = self.bookmarks.get(&letter.shelf).is_some_and(|bookmark| {
            letter.number <= bookmark.number && letter.written <= bookmark.written
        });
        Ok(Some((letter, is_done)))
    }
}

/// What a replay tells of at once.
pub enum Fate<'a> {
    /// The letter cannot be replayed, for this reason.
    Unusable(&'a StoredLetter, &'static str),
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
    /// Letters that were passed over.
    pub unusable: usize,
}

impl Pipeline {
    /// Reads the dead letters. It disturbs no task.
    pub async fn letters(&self) -> Result<Letters> {
        let Snapshot { bookmarks, prepared, .. } = Snapshot::observe(&*self.store).await?;
        let has_hidden_output = prepared.keys().any(|(task, _)| *task == REPLAY);
        Ok(Letters { reader: self.store.letters().await?, bookmarks, has_hidden_output })
    }

    /// Replays the letters that no replay has dealt with, and adds each commit to `total`. A dry
    /// run ends after the transforms, and stores nothing. At `stop` it commits, and fails.
    pub async fn replay(
        &self,
        is_dry_run: bool,
        stop: &CancellationToken,
        total: &mut Replayed,
        tell: &mut (dyn FnMut(Fate<'_>) + Send),
    ) -> Result<()> {
        let (letters, destination) = if is_dry_run {
            (self.letters().await?, None)
        } else {
            self.store.set_up().await?;
            let Claim { transaction, mut log, .. } = self.store.claim(Holder::Replay).await?;
            let snapshot = Loader::load(&mut *log).await?;
            check_scope(self, &snapshot)?;
            let generation = snapshot.newest().map_or(0, |(number, ..)| number);
            let destination =
                Destination::open(self, REPLAY, generation, transaction, &snapshot).await;
            let destination = destination.map_err(|error| match snapshot.prepared.keys().any(|(task, _)| *task == REPLAY) {
                true => error.context("an interrupted replay must first be finished, by one with the sink that it had"),
                false => error,
            })?;
            let reader = self.store.letters().await?;
            (
                Letters { reader, bookmarks: snapshot.bookmarks, has_hidden_output: false },
                Some(destination),
            )
        };
        let mut replay = Replay {
            pipeline: self,
            usage: Usage::new(self.state_limit, Gauge::noop()),
            chains: BTreeMap::new(),
            moved: BTreeMap::new(),
            counts: *total,
            unflushed: 0,
            letters,
            destination,
            tell,
        };
        let done = replay.run(stop, total).await;
        if let Some(destination) = replay.destination {
            destination.close().await;
        }
        done
    }
}

struct Replay<'a> {
    pipeline: &'a Pipeline,
    letters: Letters,
    destination: Option<Destination>,
    /// The transforms' state is not that of the tasks. It lasts until the next commit.
    chains: BTreeMap<SplitId, Chain>,
    usage: Usage,
    /// The bookmarks that this run has moved, and whether each has since the last commit.
    moved: BTreeMap<String, (Bookmark, bool)>,
    counts: Replayed,
    unflushed: usize,
    tell: &'a mut (dyn FnMut(Fate<'_>) + Send),
}

impl Replay<'_> {
    async fn run(&mut self, stop: &CancellationToken, total: &mut Replayed) -> Result<()> {
        let is_separate = matches!(self.pipeline.sink, AnySink::Separate(_));
        let (interval, mut due) =
            (if is_separate { SEPARATE_TIME } else { TRANSACTION_TIME }, None);
        while let Some((letter, is_done)) = self.letters.next().await? {
            if !is_done {
                due.get_or_insert(Instant::now() + interval);
                let place = format!("letter {} of {}", letter.number, letter.shelf);
                self.take(letter).await.map_err(|error| error.context(place))?;
            }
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

    async fn take(&mut self, letter: StoredLetter) -> Result<()> {
        // On a shelf that was created again, the old bookmark no longer counts.
        let stored = self.letters.bookmarks.remove(&letter.shelf);
        let before = stored.or(self.moved.get(&letter.shelf).map(|(bookmark, _)| *bookmark));
        let written = before.map_or(letter.written, |before| before.written.max(letter.written));
        self.moved
            .insert(letter.shelf.clone(), (Bookmark { number: letter.number, written }, true));

        let (split, record) = match open(&letter) {
            Ok(opened) => opened,
            Err(reason) => {
                self.counts.unusable += 1;
                (self.tell)(Fate::Unusable(&letter, reason));
                return Ok(());
            }
        };
        let steps = &self.pipeline.transforms;
        let made_by = maker(self.pipeline, &letter)?;
        if !self.chains.contains_key(&split) {
            let state = State::new(steps.len(), self.usage.clone());
            let mut chain = Chain::new(Arc::clone(steps), true, state, None);
            chain.topic = Some(self.pipeline.topic_for(&split).await?);
            chain.set_wall_clock((self.pipeline.clock)().as_millisecond());
            self.chains.insert(split.clone(), chain);
        }
        let chain = self.chains.get_mut(&split).expect("it was just added");
        chain.expect(&record);
        chain.insist(|chain| chain.feed_after(record.clone(), made_by)).await?;
        self.counts.letters += 1;
        self.hand_on(&split).await
    }

    async fn hand_on(&mut self, split: &SplitId) -> Result<()> {
        let Some(chain) = self.chains.get_mut(split) else { return Ok(()) };
        let (mut output, _) = chain.take(split);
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
            (self.tell)(Fate::Rejected(split, &letter.original.record.origin, &letter.reason))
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
                self.hand_on(&split).await?;
            }
            self.chains.remove(&split);
        }
        let bookmarks = self.moved.iter_mut().filter_map(|(shelf, (bookmark, is_new))| {
            std::mem::take(is_new).then(|| Stored::Replay(shelf.clone(), *bookmark).encode())
        });
        let bookmarks = bookmarks.collect();
        if let Some(destination) = &mut self.destination {
            destination.flush().await?;
            destination.commit(bookmarks).await?;
        }
        (*total, self.unflushed) = (self.counts, 0);
        Ok(())
    }
}

/// Where the letter's record is in its split. What a transform made from its state has no such place.
pub fn origin_of(letter: &StoredLetter) -> Option<Origin> {
    let offset = Bytes::copy_from_slice(letter.detail("__connect.errors.offset")?.as_bytes());
    Some(Origin::new(offset, letter.detail("shardgate.part").and_then(|text| text.parse().ok())))
}

/// The record that a letter was made from, and its split.
fn open(letter: &StoredLetter) -> Result<(SplitId, Record), &'static str> {
    let split = letter.detail("shardgate.stream").zip(letter.detail("shardgate.split"));
    let (stream, name) = split.ok_or("it does not say where it came from")?;
    if letter.detail("shardgate.omitted").is_some() {
        return Err("it was stored without its value, which only the source has");
    }
    if letter.detail("__connect.errors.stage") == Some("TASK_POLL") {
        return Err("the source could not make a record of it");
    }
    let mut record = letter.record.clone();
    record.timestamp = letter.detail("shardgate.timestamp").and_then(|text| text.parse().ok());
    // One that no transform has routed gets the topic that the sink gives it today.
    let topic = letter.detail("shardgate.made_by").and(letter.detail("__connect.errors.topic"));
    record.topic =
        topic.filter(|_| letter.detail("shardgate.default_topic").is_none()).map(Arc::from);
    record.origin = origin_of(letter).unwrap_or_default();
    Ok((SplitId::new(stream, name), record))
}

/// The step after which a letter goes in. After a wrong one, it would pass by what should mask it.
fn maker(pipeline: &Pipeline, letter: &StoredLetter) -> Result<Option<usize>> {
    let Some(id) = letter.detail("shardgate.made_by") else { return Ok(None) };
    let is_certain = |step: &usize| {
        pipeline.transforms[*step].is_named
            || pipeline.namesakes(*step).is_none()
                && letter.detail("shardgate.made_by_one_of").is_none()
    };
    let step = pipeline.transforms.iter().position(|step| step.id == id).filter(is_certain);
    step.map(Some).ok_or_else(|| {
        Error::fail(format!("it was made by the transform `{id}`, and goes in after that. Say which that is now, by giving it `id: {id}`"))
    })
}
