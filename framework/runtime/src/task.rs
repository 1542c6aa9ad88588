//! One attempt at a task, from its claim until it stops or anything goes wrong.
//!
//! Everything here is dropped at the end of the attempt. The next one knows only the checkpoints.

use std::collections::BTreeMap;
use std::sync::{Arc, MutexGuard};
use std::time::Duration;

use shardgate_api::{
    CheckpointLog, Claim, Error, Holder, LogEvent, Result, Split, SplitId, Writer,
};
use tokio::sync::{Notify, mpsc};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, info};

use crate::cycle::Cycle;
use crate::discovery::discover;
use crate::hold::{self, Bundle, Held, Inlet, Outlet};
use crate::lag::{Labels, Lag};
use crate::lane::{Lane, Refusal};
use crate::lineage::Lineage;
use crate::pipeline::Shared;
use crate::snapshot::Loader;
use crate::status::{TaskMetrics, TaskState};
use crate::stored::{Checkpoint, Phase, Stage, Stored, owner};

/// Written records count against the hold budget until a flush. These two limits keep a long
/// commit interval from tying the budget up.
const FLUSH_BYTES: usize = 8 << 20;
const FLUSH_AFTER: Duration = Duration::from_millis(250);

/// How an attempt ends without an error.
pub(crate) enum Outcome {
    /// It was told to stop, and has committed what it had read.
    Stopped,
    /// The generation is not one that this task may run in.
    Unsettled,
}

/// What a task remembers of its earlier attempts. None of it says what was delivered.
#[derive(Default)]
pub(crate) struct History {
    pub has_failed: bool,
    refusals: BTreeMap<SplitId, Refusal>,
}

/// Runs task `number` once.
pub(crate) async fn attempt(
    shared: &Shared,
    number: u32,
    history: &mut History,
    stop: &CancellationToken,
) -> Result<Outcome> {
    let pipeline = &shared.pipeline;
    let claimed = stop.run_until_cancelled(async {
        let mut claim = pipeline.sink.claim(Holder::Task(number)).await?;
        let snapshot = Loader::load(&mut *claim.log).await?;
        Ok((claim, snapshot))
    });
    let Some((Claim { writer, log, .. }, snapshot)) = claimed.await.transpose()? else {
        return Ok(Outcome::Stopped);
    };
    let generation = match snapshot.newest() {
        Some((_, Phase::Ready, generation)) if pipeline.matches(generation) => generation.clone(),
        _ => return Ok(Outcome::Unsettled),
    };

    let metrics = shared.status.metrics(number);
    let (inlet, outlet) = hold::buffer(&shared.memory, metrics.buffered_bytes.clone());
    let own = snapshot
        .splits
        .iter()
        .filter(|(_, split)| owner(split.placement, pipeline.tasks) == number);
    let own = own.map(|(id, split)| (id.clone(), split.clone()));
    let mut task = Task {
        cycle: Cycle::new(pipeline.commit_interval, own, Instant::now()),
        lineage: Lineage::new(number, generation, snapshot.splits),
        readers: JoinSet::new(),
        ended: Arc::new(Notify::new()),
        unflushed: Unflushed::default(),
        uncommitted_records: 0,
        number,
        shared,
        refusals: &mut history.refusals,
        writer,
        log,
        inlet,
        outlet,
        metrics,
    };
    if history.has_failed {
        task.cycle.start_cautiously();
    }
    shared.status.lag(number).restart();
    shared.status.set(number, TaskState::Running);
    info!("task is running");
    let outcome = task.run(stop).await;
    task.into_writer().close().await;
    outcome
}

#[derive(Default)]
struct Unflushed {
    held: Vec<Held>,
    bytes: usize,
    due: Option<Instant>,
}

struct Task<'a> {
    shared: &'a Shared,
    number: u32,
    refusals: &'a mut BTreeMap<SplitId, Refusal>,
    writer: Box<dyn Writer>,
    log: Box<dyn CheckpointLog>,
    cycle: Cycle,
    lineage: Lineage,
    /// The lanes and the discovery.
    readers: JoinSet<Result<()>>,
    ended: Arc<Notify>,
    inlet: Inlet,
    outlet: Outlet,
    unflushed: Unflushed,
    uncommitted_records: u64,
    metrics: TaskMetrics,
}

impl Task<'_> {
    async fn run(&mut self, stop: &CancellationToken) -> Result<Outcome> {
        let (sender, mut listings) = mpsc::channel(1);
        let discovery = discover(
            Arc::clone(&self.shared.pipeline.source),
            sender,
            Arc::clone(&self.ended),
            self.metrics.source_errors.clone(),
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
                Some(listing) = listings.recv() => {
                    if self.lineage.lacks_start(&listing) {
                        break Ok(Outcome::Unsettled);
                    }
                    self.listed(&listing);
                }
                event = self.log.next() => {
                    if let LogEvent::Entry(entry) = event? && let Some(value) = entry.value {
                        match Stored::decode(&entry.key, &value)? {
                            Stored::Split(id, checkpoint) => self.logged(id, checkpoint)?,
                            Stored::Generation(..) => return Ok(Outcome::Unsettled),
                        }
                    }
                }
                Some((bundle, held)) = self.outlet.recv() => self.write(bundle, held).await?,
            }
        };
        self.commit_what_was_read().await?;
        outcome
    }

    fn listed(&mut self, listing: &[Split]) {
        for (id, checkpoint) in self.lineage.listed(listing) {
            self.cycle.announce(id, checkpoint, Instant::now());
        }
        self.start_lanes();
        self.lag().listed(listing);
    }

    fn logged(&mut self, id: SplitId, checkpoint: Checkpoint) -> Result<()> {
        if self.lineage.is_from_rival(&id, &checkpoint) {
            return Err(Error::retry("another worker has taken this task"));
        }
        if checkpoint.stage == Stage::Ended {
            self.ended.notify_one();
        }
        // A checkpoint with a position is that of a split being read, and releases nothing.
        let may_release = checkpoint.position.is_none();
        self.lineage.observe(id, checkpoint);
        if may_release {
            self.start_lanes();
        }
        Ok(())
    }

    fn start_lanes(&mut self) {
        for at in self.lineage.release() {
            info!(split = &*at.id.name, stream = &*at.id.stream, "reading");
            let source = &self.shared.pipeline.source;
            let labels: Labels =
                source.label_names().iter().copied().zip(source.label_values(&at.id)).collect();
            self.lag().released(at.id.clone(), Arc::clone(&labels), at.behind_since);
            let lane = Lane {
                refusal: self.refusals.get(&at.id).cloned(),
                source: Arc::clone(source),
                sink: Arc::clone(&self.shared.pipeline.sink),
                repeats: self.shared.repeats.clone(),
                labels,
                budget: self.shared.memory.fetch.clone(),
                inlet: self.inlet.clone(),
                metrics: self.metrics.clone(),
                at,
            };
            self.readers.spawn(lane.run().in_current_span());
        }
    }

    async fn write(&mut self, bundle: Bundle, held: Held) -> Result<()> {
        let Bundle { split, records, progress } = bundle;
        let bytes = held.bytes;
        if !records.is_empty() {
            self.uncommitted_records += records.len() as u64;
            if let Some(rejected) = self.writer.write(records).await?.into_iter().next() {
                let error =
                    format!("{split}: the sink refused a record; committing those before it");
                self.refusals.insert(
                    split,
                    Refusal { origin: rejected.record.origin, reason: rejected.reason },
                );
                return Err(Error::retry(error));
            }
            self.unflushed.held.push(held);
            self.unflushed.bytes += bytes;
            self.unflushed.due.get_or_insert(Instant::now() + FLUSH_AFTER);
        }
        if progress.end.is_some() {
            info!(split = &*split.name, stream = &*split.stream, "read to its end");
        }
        self.lag().written(&split, &progress);
        self.cycle.written(split, progress, bytes, Instant::now());
        if self.unflushed.bytes >= FLUSH_BYTES {
            self.flush().await?;
        }
        Ok(())
    }

    async fn flush(&mut self) -> Result<()> {
        self.writer.flush().await?;
        self.unflushed = Unflushed::default();
        Ok(())
    }

    async fn commit(&mut self) -> Result<()> {
        let started = Instant::now();
        let (commit, checkpoint) = self.cycle.begin(started);
        self.flush().await?;
        self.writer.commit(checkpoint).await?;
        self.cycle.committed(commit, Instant::now());
        self.lag().committed();
        self.metrics.commit_duration.record(started.elapsed());
        self.metrics.records_committed.increment(std::mem::take(&mut self.uncommitted_records));
        Ok(())
    }

    async fn commit_what_was_read(&mut self) -> Result<()> {
        self.readers.shutdown().await;
        while let Ok((bundle, held)) = self.outlet.try_recv() {
            self.write(bundle, held).await?;
        }
        while self.cycle.has_work() {
            self.commit().await?;
        }
        Ok(())
    }

    fn lag(&self) -> MutexGuard<'_, Lag> {
        self.shared.status.lag(self.number)
    }

    /// Drops the readers and the buffer, so that closing the writer holds up no other task.
    fn into_writer(self) -> Box<dyn Writer> {
        self.writer
    }
}

async fn until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) if deadline <= Instant::now() => {}
        Some(deadline) => sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}
