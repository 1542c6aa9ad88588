//! One attempt at running a task, from its claim until it stops or meets an error.
//!
//! Everything here is dropped when the attempt ends. The next attempt starts from the checkpoints.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, MutexGuard};
use std::time::Duration;

use futures_util::FutureExt;
use shardgate_api::{
    AnySink, Budget, CheckpointLog, Entry, Error, ErrorKind, LogEvent, Result, Split, SplitId,
    Timestamp,
};
use tokio::sync::{Mutex, Notify, mpsc};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, info, warn};

use crate::checkpoint::format::state::is_state;
use crate::checkpoint::format::{
    Checkpoint, FOREIGN_ENTRY, Phase, Skip, Stage, Stored, owner, skip,
};
use crate::protocol::backfill::{Backfill, Completion};
use crate::protocol::lineage::Lineage;
use crate::protocol::pending_checkpoint::PendingCheckpoint;
use crate::protocol::start_positions;
use crate::protocol::{self, Committer, Recovered, Refused};
use crate::state::cleanup::{StateCleanup, delete_state};
use crate::state::loader::{self, Starting};
use crate::state::split_state::Usage;
use crate::status::lag::Lag;
use crate::status::task::{TaskMetrics, TaskState, TaskStatus};
use crate::task::buffer::{self, BufferReceiver, BufferSender};
use crate::task::bundler::SinkRejection;
use crate::task::commit_notifier::CommitNotifier;
use crate::task::context::PipelineContext;
use crate::task::discovery::discover;
use crate::task::split_reader::SplitReader;
use crate::task::writer::{Counts, Unflushed};

/// Readers of deleted streams, such as files, are freed only when the task restarts. Restart it once
/// this many have piled up.
const MAX_VANISHED_STREAMS: usize = 1000;

/// The first commit interval after a failure.
const FIRST_INTERVAL: Duration = Duration::from_millis(100);

/// How an attempt ends without an error.
pub(super) enum Outcome {
    /// The task was told to stop, and has committed what it had read.
    Stopped,
    /// The task may not run in the newest generation, or it wants to restart.
    NeedsGeneration,
}

/// What a task remembers of its earlier attempts. Nothing here says which records were delivered.
#[derive(Default)]
pub(super) struct PreviousAttempts {
    pub has_failed: bool,
    /// Whether this task fences dead writers whose open transactions block the log. Only the worker
    /// with task 0 does that.
    pub may_fence_blockers: bool,
    rejections_by_sink: BTreeMap<SplitId, SinkRejection>,
    /// The last error, until the task runs again.
    last_error: Option<String>,
}

impl PreviousAttempts {
    /// Whether to log `error`. A task that keeps failing to start for the same reason logs it once.
    pub(super) fn is_new_error(&mut self, error: &Error) -> bool {
        let text = error.to_string();
        self.last_error.replace(text.clone()) != Some(text)
    }
}

/// Runs a task once.
pub(super) async fn attempt(
    context: &Arc<PipelineContext>,
    status: &TaskStatus,
    previous: &mut PreviousAttempts,
    stop: &CancellationToken,
) -> Result<Outcome> {
    let (pipeline, number) = (&context.pipeline, status.number);
    let starting = context.states.starting();
    let recovered = stop.run_until_cancelled(recover(context, number, previous.may_fence_blockers));
    let Recovered { committer, checkpoints, log } = match recovered.await.transpose()? {
        Some(Ok(recovered)) => recovered,
        Some(Err(Refused::WrongGeneration)) => return Ok(Outcome::NeedsGeneration),
        Some(Err(Refused::WrongVariables(error))) => {
            let _ = context.disagreement.set(error.clone());
            return Err(error);
        }
        None => return Ok(Outcome::Stopped),
    };

    previous.may_fence_blockers = false;
    previous.last_error = None;
    context.has_run.store(true, Ordering::Relaxed);
    let stored = checkpoints.splits.iter();
    pipeline.source.resumes_from(
        &mut stored.filter_map(|(id, split)| Some((id.clone(), split.position.clone()?))),
    );
    let metrics = status.metrics.clone();
    let (buffer, buffered) = buffer::channel(&context.memory, metrics.buffered_bytes.clone());
    let own = checkpoints
        .splits
        .iter()
        .filter(|(_, split)| owner(split.placement, pipeline.tasks) == number);
    let own = own.map(|(id, split)| (id.clone(), split.clone()));
    let mut cleanup = StateCleanup::default();
    for (id, split) in &checkpoints.splits {
        cleanup.observe(id, split, owner(split.placement, pipeline.tasks) == number);
    }
    let usage = Usage::new(pipeline.state_limit, metrics.state_bytes.clone());
    let mut readers = JoinSet::new();
    let notifier = CommitNotifier::new(Arc::clone(&pipeline.source), context.log_throttle.clone());
    notifier.note(own.clone().filter_map(|(id, split)| Some((id, split.position?))));
    readers.spawn(Arc::clone(&notifier).serve().in_current_span());
    let backfill = Backfill::new(&checkpoints, Instant::now());
    let mut task = Task {
        backfill,
        pending: PendingCheckpoint::new(pipeline.commit_interval, own, Instant::now()),
        lineage: Lineage::new(number, pipeline.tasks, checkpoints.starts, checkpoints.splits),
        deleting_state: Arc::default(),
        cleanup,
        usage,
        starting: Some(starting),
        add_starts_at: None,
        adding_starts: Arc::default(),
        readers,
        list_again: Arc::new(Notify::new()),
        unflushed: Unflushed::default(),
        uncommitted: Counts::default(),
        status,
        context,
        rejections_by_sink: &mut previous.rejections_by_sink,
        committer,
        notifier,
        log,
        fetch_budget: context.memory.fetch_for_task(),
        buffer,
        buffered,
        metrics,
    };
    if previous.has_failed {
        task.pending.start_cautiously(match pipeline.sink {
            // Each commit of a separate sink may create files, so its first interval is longer.
            AnySink::Separate(_) => FIRST_INTERVAL.max(pipeline.commit_interval / 16),
            AnySink::Transactional(_) => FIRST_INTERVAL,
        });
    }
    status.lag().restart();
    task.show_share_done();
    status.set(TaskState::Running, None);
    info!("task is running");
    let outcome = task.run(stop).await;
    task.into_committer().close().await;
    outcome
}

/// Runs the protocol's recovery. If another writer's open transaction blocks the load, it may fence that writer.
async fn recover(
    context: &PipelineContext,
    task: u32,
    may_fence_blockers: bool,
) -> Result<Result<Recovered, Refused>> {
    let pipeline = &context.pipeline;
    let no_generation_change = context.fencing.read().await;
    let mut claimed = protocol::claim(pipeline, task).await?;
    drop(no_generation_change);
    let claimed_at = Instant::now();
    while may_fence_blockers && !claimed.loader.advance(&mut *claimed.log).await? {
        let partial = claimed.loader.partial();
        match partial.newest() {
            Some((_, Phase::Ready, known)) if pipeline.matches(known) => {
                context.unblock(claimed_at, partial.max_tasks()).await?;
            }
            // A new generation is needed, and creating it fences every task.
            _ => return Ok(Err(Refused::WrongGeneration)),
        }
    }
    claimed.recover(pipeline, context.record_run()).await
}

pub(super) struct Task<'a> {
    pub context: &'a Arc<PipelineContext>,
    pub status: &'a TaskStatus,
    pub rejections_by_sink: &'a mut BTreeMap<SplitId, SinkRejection>,
    pub committer: Committer,
    pub notifier: Arc<CommitNotifier>,
    log: Box<dyn CheckpointLog>,
    pub pending: PendingCheckpoint,
    lineage: Lineage,
    /// Set if the pipeline has an end.
    pub backfill: Option<Backfill>,
    cleanup: StateCleanup,
    usage: Usage,
    /// Dropped once the first listing has released its splits.
    starting: Option<Starting>,
    /// When this task stores the missing starts of new streams, unless another does so first.
    add_starts_at: Option<Instant>,
    /// Held while the task stores those starts.
    adding_starts: Arc<Mutex<()>>,
    /// Lets only one deletion of state read the log at a time.
    deleting_state: Arc<Mutex<()>>,
    /// The background jobs: split readers, discovery, the commit notifier, deleting state and storing
    /// starts.
    pub readers: JoinSet<Result<()>>,
    /// Asks for a listing at once.
    list_again: Arc<Notify>,
    fetch_budget: Budget,
    buffer: BufferSender,
    pub buffered: BufferReceiver,
    pub unflushed: Unflushed,
    pub uncommitted: Counts,
    pub metrics: TaskMetrics,
}

impl Task<'_> {
    async fn run(&mut self, stop: &CancellationToken) -> Result<Outcome> {
        let (sender, mut listings) = mpsc::channel(1);
        let discovery = discover(
            Arc::clone(&self.context.pipeline.source),
            sender,
            Arc::clone(&self.list_again),
            self.metrics.clone(),
            self.context.log_throttle.clone(),
        );
        self.readers.spawn(discovery.in_current_span());

        let outcome = loop {
            tokio::select! {
                biased;
                () = stop.cancelled() => break Ok(Outcome::Stopped),
                () = until(self.pending.due()) => self.commit().await?,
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
                    if self.lineage.vanished_streams() > MAX_VANISHED_STREAMS {
                        break Ok(Outcome::NeedsGeneration);
                    }
                }
                event = self.log.next() => if !self.follow_log(event?)? {
                    return Ok(Outcome::NeedsGeneration);
                },
                Some(first) = self.buffered.recv() => self.write(first).await?,
            }
        };
        self.commit_what_was_read(stop).await?;
        outcome
    }

    /// Processes `event`, and all further events that the log has ready. Returns false at a new
    /// generation.
    ///
    /// Splits are released only after all of those events. A log may skip an entry that was replaced,
    /// and deliver the replacement after entries that were written between the two.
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
                    Stored::End(_)
                    | Stored::Writer(..)
                    | Stored::Prepared(..)
                    | Stored::Replay(..) => {}
                }
            }
            next = self.log.next().now_or_never().transpose()?;
        }
        self.review_backfill();
        self.start_readers();
        Ok(true)
    }

    fn skips(&self, key: &[u8], value: &[u8]) -> bool {
        let skipped = skip(key, value);
        if skipped == Some(Skip::Foreign)
            && self.context.log_throttle.should_log(&Error::retry(FOREIGN_ENTRY))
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
            self.pending.announce(id, checkpoint, Instant::now());
        }
        if let Some(backfill) = &mut self.backfill {
            backfill.listed(listing, asked);
        }
        self.review_backfill();
        self.start_readers();
        self.starting = None;
        self.status.stored_splits.store(self.lineage.stored_splits(), Ordering::Relaxed);
        self.lag().listed(listing);
        self.add_missing_starts();

        let ended_splits = self.cleanup.settled(listing);
        if !ended_splits.is_empty() {
            let delete_state = delete_state(ended_splits, self.log.replay(), self.buffer.clone());
            let deleting_state = Arc::clone(&self.deleting_state);
            self.readers.spawn(
                async move {
                    let _alone = deleting_state.lock().await;
                    delete_state.await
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
            .get_or_insert(Instant::now() + start_positions::patience(self.status.number));
        let alone = Arc::clone(&self.adding_starts).try_lock_owned();
        let Some(alone) = alone.ok().filter(|_| due <= Instant::now()) else { return };
        self.add_starts_at = None;
        let (context, metrics) = (Arc::clone(self.context), self.metrics.clone());
        let add = async move {
            let _alone = alone;
            match start_positions::add_missing(&context.pipeline).await {
                Err(error) if error.kind() == ErrorKind::Retry => {
                    if context.log_throttle.should_log(&error) {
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
            || has_ended && self.pending.is_unfinished(&id)
        {
            return Err(Error::retry("another worker has taken this task"));
        }
        if has_ended && !self.lineage.has_listed_child(&id) {
            self.list_again.notify_one();
        }
        self.cleanup.observe(&id, &checkpoint, self.lineage.owns(checkpoint.placement));
        if let Some(backfill) = &mut self.backfill {
            backfill.observe(&id, &checkpoint, Instant::now());
        }
        self.lineage.observe(id, checkpoint);
        Ok(())
    }

    /// Shows the task as finished while all tasks of the pipeline have reached its end.
    fn review_backfill(&mut self) {
        let Some(backfill) = self.backfill.as_mut().filter(|all| all.needs_review) else { return };
        backfill.needs_review = false;
        let completion = backfill.completion((self.context.pipeline.clock)());
        if completion == Completion::NeedsListing {
            self.list_again.notify_one();
        }
        let is_finished = completion == Completion::Finished;
        match self.status.get().0 {
            TaskState::Running if is_finished => {
                info!(end = %backfill.end.time, "the pipeline has reached its end");
                self.status.set(TaskState::Finished, None);
            }
            TaskState::Finished if completion == Completion::Unfinished => {
                self.status.set(TaskState::Running, None);
            }
            _ => {}
        }
        self.show_share_done();
    }

    pub(super) fn show_share_done(&self) {
        let is_own = |placement| self.lineage.owns(placement);
        self.status.set_share_done(self.backfill.as_ref().and_then(|all| all.share_done(is_own)));
    }

    fn start_readers(&mut self) {
        self.start_released_readers();
        // Set after the release, so that a metrics scrape counts each new split either as unstored or
        // as released.
        let has_unstored_splits = self.lineage.has_unstored_splits();
        self.lag().has_unstored_splits = has_unstored_splits;
    }

    fn start_released_readers(&mut self) {
        for at in self.lineage.release() {
            if self.backfill.as_ref().is_some_and(|backfill| backfill.has_finished(&at.id)) {
                continue;
            }
            let pipeline = &self.context.pipeline;
            if !at.is_dormant {
                info!(split = &*at.id.name, stream = &*at.id.stream, "reading");
                self.lag().released(
                    at.id.clone(),
                    pipeline.labels(&at.id).into(),
                    at.behind_since.or(Some(Timestamp::now())),
                );
            }
            let reader = SplitReader {
                task: self.status.number,
                state: loader::request(
                    &self.context.states,
                    pipeline,
                    self.status.number,
                    &at,
                    &*self.log,
                    &self.usage,
                ),
                rejection: self.rejections_by_sink.get(&at.id).cloned(),
                end_point: self.backfill.as_ref().map(|backfill| Arc::clone(&backfill.end)),
                context: Arc::clone(self.context),
                fetch_budget: self.fetch_budget.clone(),
                buffer: self.buffer.clone(),
                metrics: self.metrics.clone(),
                max_records: self.committer.write_size().max_records.max(1),
                at,
            };
            self.readers.spawn(reader.run().in_current_span());
        }
    }

    pub(super) fn lag(&self) -> MutexGuard<'_, Lag> {
        self.status.lag()
    }

    /// Drops the readers and the buffer first, so that their memory is free while the committer closes.
    fn into_committer(self) -> Committer {
        self.committer
    }
}

async fn until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) if deadline <= Instant::now() => {}
        Some(deadline) => sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}
