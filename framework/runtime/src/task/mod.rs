//! One attempt at a task, from its claim until it stops or anything goes wrong.
//!
//! Everything here is dropped at the end of the attempt. The next one knows only the checkpoints.

mod writing;

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, MutexGuard};

use futures_util::FutureExt;
use shardgate_api::{
    CheckpointLog, Claim, Entry, Error, ErrorKind, Holder, LogEvent, Result, Split, SplitId,
    Timestamp,
};
use tokio::sync::{Mutex, Notify, mpsc};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, info, warn};

use self::writing::{Counts, Unflushed};
use crate::conveyor::Refusal;
use crate::cycle::Cycle;
use crate::destination::Destination;
use crate::discovery::discover;
use crate::herald::Herald;
use crate::heritage::{Heritage, sweep};
use crate::hold::{self, Inlet, Outlet};
use crate::lag::Lag;
use crate::lane::Lane;
use crate::lineage::Lineage;
use crate::runner::Shared;
use crate::snapshot::Loader;
use crate::starts;
use crate::state::Usage;
use crate::state_loader::{self, Starting};
use crate::status::{TaskMetrics, TaskState, TaskStatus};
use crate::stored::state::is_state;
use crate::stored::{Checkpoint, FOREIGN_ENTRY, Phase, Skip, Stage, Stored, owner, skip};

/// The lanes of streams that are gone, such as files, run until the attempt ends. So it does at this many.
const MOST_VANISHED: usize = 1000;

/// How an attempt ends without an error.
pub(crate) enum Outcome {
    /// It was told to stop, and has committed what it had read.
    Stopped,
    /// The generation is not one that this task may run in, or the task wants a fresh start.
    Unsettled,
}

/// What a task remembers of its earlier attempts. None of it says what was delivered.
#[derive(Default)]
pub(crate) struct History {
    pub has_failed: bool,
    /// A dead task whose id is no longer in use can hold up the log. The worker with task 0 fences it.
    pub is_impatient: bool,
    refusals: BTreeMap<SplitId, Refusal>,
    /// The last error, until the task runs again.
    last_error: Option<String>,
}

impl History {
    /// Whether `error` is worth logging. A task that keeps failing to start for one reason says so once.
    pub(crate) fn is_new_error(&mut self, error: &Error) -> bool {
        let text = error.to_string();
        self.last_error.replace(text.clone()) != Some(text)
    }
}

/// Runs a task once.
pub(crate) async fn attempt(
    shared: &Arc<Shared>,
    status: &TaskStatus,
    history: &mut History,
    stop: &CancellationToken,
) -> Result<Outcome> {
    let (pipeline, number) = (&shared.pipeline, status.number);
    let starting = shared.states.starting();
    let claimed = stop.run_until_cancelled(async {
        let no_settlement = shared.fencing.read().await;
        let past = pipeline.history.recall().await?;
        let mut claim = pipeline.store.claim(Holder::Task(number)).await?;
        drop(no_settlement);
        let mut loader = Loader::new(&mut *claim.log);
        let claimed_at = Instant::now();
        while !loader.advance(&mut *claim.log).await? {
            if history.is_impatient {
                let partial = loader.partial();
                match partial.newest() {
                    Some((_, Phase::Ready, known)) if pipeline.matches(known) => {
                        shared.unblock(claimed_at, partial.most_tasks()).await?;
                    }
                    // A change is needed, which fences every task.
                    _ => return Ok(None),
                }
            }
        }
        Ok(Some((claim, loader.finish()?, past)))
    });
    let (Claim { transaction, log, .. }, snapshot, past) = match claimed.await.transpose()? {
        Some(Some(loaded)) => loaded,
        Some(None) => return Ok(Outcome::Unsettled),
        None => return Ok(Outcome::Stopped),
    };
    let version = match snapshot.newest() {
        Some((version, Phase::Ready, newest)) if pipeline.matches(newest) => {
            pipeline.check_expansion(newest).inspect_err(|error| {
                let _ = shared.disagreement.set(error.clone());
            })?;
            version
        }
        _ => return Ok(Outcome::Unsettled),
    };
    pipeline.check_epochs(&past, &snapshot)?;
    let opening = async {
        shared.record_run().await?;
        Destination::open(pipeline, number, version, transaction, &snapshot).await
    };
    let Some(destination) = stop.run_until_cancelled(opening).await.transpose()? else {
        return Ok(Outcome::Stopped);
    };

    history.is_impatient = false;
    history.last_error = None;
    shared.has_run.store(true, Ordering::Relaxed);
    let stored = snapshot.splits.iter();
    pipeline.source.resumes_from(
        &mut stored.filter_map(|(id, split)| Some((id.clone(), split.position.clone()?))),
    );
    let metrics = status.metrics.clone();
    let (inlet, outlet) = hold::buffer(&shared.memory, metrics.buffered_bytes.clone());
    let own = snapshot
        .splits
        .iter()
        .filter(|(_, split)| owner(split.placement, pipeline.tasks) == number);
    let own = own.map(|(id, split)| (id.clone(), split.clone()));
    let mut heritage = Heritage::default();
    for (id, split) in &snapshot.splits {
        heritage.observe(id, split, owner(split.placement, pipeline.tasks) == number);
    }
    let usage = Usage::new(pipeline.state_limit, metrics.state_bytes.clone());
    let mut readers = JoinSet::new();
    let herald = Herald::new(Arc::clone(&pipeline.source), shared.repeats.clone());
    herald.note(own.clone().filter_map(|(id, split)| Some((id, split.position?))));
    readers.spawn(Arc::clone(&herald).serve().in_current_span());
    let mut task = Task {
        cycle: Cycle::new(pipeline.commit_interval, own, Instant::now()),
        lineage: Lineage::new(number, pipeline.tasks, snapshot.starts, snapshot.splits),
        sweeping: Arc::default(),
        heritage,
        usage,
        starting: Some(starting),
        add_starts_at: None,
        adding_starts: Arc::default(),
        readers,
        list_again: Arc::new(Notify::new()),
        unflushed: Unflushed::default(),
        uncommitted: Counts::default(),
        status,
        shared,
        refusals: &mut history.refusals,
        destination,
        herald,
        log,
        inlet,
        outlet,
        metrics,
    };
    if history.has_failed {
        task.cycle.start_cautiously(task.destination.first_interval(pipeline.commit_interval));
    }
    status.lag().restart();
    status.set(TaskState::Running, None);
    info!("task is running");
    let outcome = task.run(stop).await;
    task.into_destination().close().await;
    outcome
}

struct Task<'a> {
    shared: &'a Arc<Shared>,
    status: &'a TaskStatus,
    refusals: &'a mut BTreeMap<SplitId, Refusal>,
    destination: Destination,
    herald: Arc<Herald>,
    log: Box<dyn CheckpointLog>,
    cycle: Cycle,
    lineage: Lineage,
    heritage: Heritage,
    usage: Usage,
    /// Dropped once the first listing has released its splits.
    starting: Option<Starting>,
    /// When this task stores the missing starts of new streams, unless another does so first.
    add_starts_at: Option<Instant>,
    /// Held while it stores them.
    adding_starts: Arc<Mutex<()>>,
    /// Held by the one sweep that is reading the log.
    sweeping: Arc<Mutex<()>>,
    /// The lanes, the discovery, the herald, and what deletes state and stores starts.
    readers: JoinSet<Result<()>>,
    /// Asks for a listing at once.
    list_again: Arc<Notify>,
    inlet: Inlet,
    outlet: Outlet,
    unflushed: Unflushed,
    uncommitted: Counts,
    metrics: TaskMetrics,
}

impl Task<'_> {
    async fn run(&mut self, stop: &CancellationToken) -> Result<Outcome> {
        let (sender, mut listings) = mpsc::channel(1);
        let discovery = discover(
            Arc::clone(&self.shared.pipeline.source),
            sender,
            Arc::clone(&self.list_again),
            self.metrics.clone(),
            self.shared.repeats.clone(),
        );
        self.readers.spawn(discovery.in_current_span());

        let outcome = loop {
            tokio::select! {
                biased;
                () = stop.cancelled() => break Ok(Outcome::Stopped),
                () = until(self.cycle.due()) => self.commit().await?,
                () = until(self.unflushed.due) => self.flush().await?,
                Some(finished) = self.readers.join_next() => match finished {
                    Ok(Ok(())) => {}
                    Ok(Err(error)) => break Err(error),
                    Err(panic) => break Err(Error::fail(format!("the source crashed: {panic}"))),
                },
                Some(listed) = listings.recv() => {
                    let Some((listing, asked)) = listed else {
                        self.lag().cannot_list(Timestamp::now());
                        continue;
                    };
                    self.listed(&listing, asked)?;
                    if self.lineage.vanished_streams() > MOST_VANISHED {
                        break Ok(Outcome::Unsettled);
                    }
                }
                event = self.log.next() => if !self.follow_log(event?)? {
                    return Ok(Outcome::Unsettled);
                },
                Some(first) = self.outlet.recv() => self.write(first).await?,
            }
        };
        self.commit_what_was_read().await?;
        outcome
    }

    /// Takes in `event` and all that the log has ready after it. Returns false at a new generation.
    ///
    /// Splits are released only afterwards. A log may leave out an entry that was replaced, and yield
    /// the replacement after entries that were written between the two.
    fn follow_log(&mut self, event: LogEvent) -> Result<bool> {
        let mut next = Some(event);
        while let Some(event) = next {
            if let LogEvent::Entry(Entry { key, value: Some(value), .. }) = event
                && !is_state(&key)
                && !self.skips(&key, &value)
            {
                match Stored::decode(&key, &value)? {
                    Stored::Split(id, checkpoint) => self.logged(id, checkpoint)?,
                    Stored::Start(stream, pin) => {
                        self.lineage.observe_start(stream, pin);
                        self.list_again.notify_one();
                    }
                    Stored::Generation(..) => return Ok(false),
                    Stored::Writer(..) | Stored::Prepared(..) | Stored::Replay(..) => {}
                }
            }
            next = self.log.next().now_or_never().transpose()?;
        }
        self.start_lanes();
        Ok(true)
    }

    fn skips(&self, key: &[u8], value: &[u8]) -> bool {
        let skipped = skip(key, value);
        if skipped == Some(Skip::Foreign)
            && self.shared.repeats.is_news(&Error::retry(FOREIGN_ENTRY))
        {
            warn!("{FOREIGN_ENTRY}");
        }
        skipped.is_some()
    }

    fn listed(&mut self, listing: &[Split], asked: Instant) -> Result<()> {
        if self.lineage.wakes_dormant(listing) {
            return Err(Error::retry("a stream that was not listed is listed again"));
        }
        for (id, checkpoint) in self.lineage.listed(listing, asked, Instant::now()) {
            self.cycle.announce(id, checkpoint, Instant::now());
        }
        self.start_lanes();
        self.starting = None;
        self.status.stored_splits.store(self.lineage.stored_splits(), Ordering::Relaxed);
        self.lag().listed(listing);
        self.add_missing_starts();

        let estates = self.heritage.settled(listing);
        if !estates.is_empty() {
            let sweep = sweep(estates, self.log.replay(), self.inlet.clone());
            let sweeping = Arc::clone(&self.sweeping);
            self.readers.spawn(
                async move {
                    let _alone = sweeping.lock().await;
                    sweep.await
                }
                .in_current_span(),
            );
        }
        Ok(())
    }

    fn add_missing_starts(&mut self) {
        if !self.lineage.lacks_start() {
            self.add_starts_at = None;
            return;
        }
        let due = *self
            .add_starts_at
            .get_or_insert(Instant::now() + starts::patience(self.status.number));
        let alone = Arc::clone(&self.adding_starts).try_lock_owned();
        let Some(alone) = alone.ok().filter(|_| due <= Instant::now()) else { return };
        self.add_starts_at = None;
        let (shared, metrics) = (Arc::clone(self.shared), self.metrics.clone());
        let add = async move {
            let _alone = alone;
            match starts::add_missing(&shared.pipeline).await {
                Err(error) if error.kind() == ErrorKind::Retry => {
                    if shared.repeats.is_news(&error) {
                        warn!(%error, "cannot store where a new stream starts; retrying");
                    }
                    metrics.remember(&error);
                    Ok(())
                }
                outcome => outcome,
            }
        };
        self.readers.spawn(add.in_current_span());
    }

    fn logged(&mut self, id: SplitId, checkpoint: Checkpoint) -> Result<()> {
        let has_ended = checkpoint.stage == Stage::Ended;
        if self.lineage.is_from_rival(&id, &checkpoint)
            || has_ended && self.cycle.is_unfinished(&id)
        {
            return Err(Error::retry("another worker has taken this task"));
        }
        if has_ended && !self.lineage.has_listed_child(&id) {
            self.list_again.notify_one();
        }
        self.heritage.observe(&id, &checkpoint, self.lineage.owns(checkpoint.placement));
        self.lineage.observe(id, checkpoint);
        Ok(())
    }

    fn start_lanes(&mut self) {
        self.start_released_lanes();
        // Only now, so that a scrape finds a new split either as unstored or as released.
        let has_unstored_splits = self.lineage.has_unstored_splits();
        self.lag().has_unstored_splits = has_unstored_splits;
    }

    fn start_released_lanes(&mut self) {
        for at in self.lineage.release() {
            let pipeline = &self.shared.pipeline;
            if !at.is_dormant {
                info!(split = &*at.id.name, stream = &*at.id.stream, "reading");
                self.lag().released(
                    at.id.clone(),
                    pipeline.labels(&at.id).into(),
                    at.behind_since.or(Some(Timestamp::now())),
                );
            }
            let lane = Lane {
                task: self.status.number,
                state: state_loader::request(
                    self.shared,
                    self.status.number,
                    &at,
                    &*self.log,
                    &self.usage,
                ),
                refusal: self.refusals.get(&at.id).cloned(),
                shared: Arc::clone(self.shared),
                inlet: self.inlet.clone(),
                metrics: self.metrics.clone(),
                at,
            };
            self.readers.spawn(lane.run().in_current_span());
        }
    }

    fn lag(&self) -> MutexGuard<'_, Lag> {
        self.status.lag()
    }

    /// Drops the readers and the buffer, so that closing it holds up no other task.
    fn into_destination(self) -> Destination {
        self.destination
    }
}

async fn until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) if deadline <= Instant::now() => {}
        Some(deadline) => sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}
