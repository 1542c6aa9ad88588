//! Changes a pipeline from one generation to the next.
//!
//! A claim protects only the splits that stay with their task. So a change has three steps. First it is
//! announced, and no task that claims after that runs. Then every task that claimed earlier is fenced.
//! Only then is the new generation marked as ready.

use futures_util::future::BoxFuture;
use futures_util::{StreamExt, TryStreamExt, stream};
use shardgate_api::{CheckpointLog, Claim, Entry, Error, Holder, Result, Transaction};
use tracing::info;

use crate::checkpoint::format::{Generation, Phase, Stored};
use crate::checkpoint::loader::{Checkpoints, Loader};
use crate::protocol::{backfill, start_positions};
use crate::{Edit, Pipeline};

const FENCES_AT_ONCE: usize = 16;

/// Fails unless a change is still wanted. It is called under the claim of generations, and must use
/// information that is newer than the call. A worker with an outdated definition then never undoes a
/// newer change.
pub type StillWanted = Box<dyn Fn() -> BoxFuture<'static, Result<()>> + Send + Sync>;

/// Makes sure that the newest generation is ready and is this pipeline's.
pub(crate) async fn ensure_current(pipeline: &Pipeline, still_wanted: &StillWanted) -> Result<()> {
    let past = pipeline.history.recall().await?;
    let mut change = Change::claim(pipeline).await?;
    let former = pipeline.decide_start(&past, &change.checkpoints).await?;
    change.finish_unfinished().await?;
    if change.checkpoints.newest().is_some_and(|(.., newest)| pipeline.matches(newest)) {
        return Ok(());
    }
    // A name that comes back after several renames first points to the last of them. The next
    // attempt takes the checkpoints over from there, also if this worker crashes.
    if let (Some(former), Some((.., newest))) = (former, change.checkpoints.newest())
        && newest.renamed_to.as_ref() != Some(&former.name)
    {
        return pipeline.halt(&Edit::RenameTo(former.name.clone()), still_wanted).await;
    }
    let entries = match former {
        None => {
            let mut entries = start_positions::missing(pipeline, &change.checkpoints).await?;
            entries.extend(backfill::end_change(pipeline, &change.checkpoints).await?);
            entries
        }
        Some(former) => {
            let (taken, mut writes) = pipeline.take_over(former, &mut change, still_wanted).await?;
            let new_starts = start_positions::missing(pipeline, &taken).await?;
            let end = backfill::end_change(pipeline, &taken).await?;
            writes.extend(new_starts.into_iter().chain(end).map(|entry| (entry.key, entry.value)));
            writes.into_iter().map(|(key, value)| Entry::new(key, value)).collect()
        }
    };
    still_wanted().await?;
    let wanted = pipeline.generation(Some(pipeline.definition.clone()));
    let number = change.announce(&wanted, entries).await?;
    change.complete(number, wanted, Vec::new()).await
}

/// The claim under which generations are made.
pub(crate) struct Change<'a> {
    pipeline: &'a Pipeline,
    transaction: Box<dyn Transaction>,
    pub log: Box<dyn CheckpointLog>,
    pub checkpoints: Checkpoints,
}

impl<'a> Change<'a> {
    /// Finishes a change that someone has left unfinished.
    pub(crate) async fn finish_unfinished(&mut self) -> Result<()> {
        let Some((number, Phase::Changing, unfinished)) = self.checkpoints.newest() else {
            return Ok(());
        };
        let unfinished = unfinished.clone();
        fence(self.pipeline, 0..self.checkpoints.max_tasks()).await?;
        self.complete(number, unfinished, Vec::new()).await
    }

    /// Claims and reads.
    pub(crate) async fn claim(pipeline: &'a Pipeline) -> Result<Self> {
        let Claim { transaction, mut log, .. } = pipeline.store.claim(Holder::Generations).await?;
        let checkpoints = load(pipeline, &mut *log).await?;
        check_scope(pipeline, &checkpoints)?;
        Ok(Self { pipeline, transaction, log, checkpoints })
    }

    /// Commits "changing" together with `entries`, and fences every task. Returns the generation's number.
    pub(crate) async fn announce(
        &mut self,
        generation: &Generation,
        mut entries: Vec<Entry>,
    ) -> Result<u32> {
        let last = self.checkpoints.newest().map_or(0, |(number, ..)| number);
        let number = last.checked_add(1).ok_or(Error::fail("no generation number is left"))?;
        // The migration moves the starts into entries of their own.
        if self.checkpoints.is_of_format_1() {
            let starts = self.checkpoints.starts.clone().into_iter();
            entries.extend(starts.map(|(stream, pin)| Stored::Start(stream, pin).encode()));
        }
        entries.push(Stored::Generation(number, Phase::Changing, generation.clone()).encode());
        self.transaction.commit(entries).await?;
        self.checkpoints.note_migration();
        fence(self.pipeline, 0..self.checkpoints.max_tasks()).await.map(|()| number)
    }

    /// Commits "ready", together with `edits`.
    pub(crate) async fn complete(
        &mut self,
        number: u32,
        generation: Generation,
        mut edits: Vec<Entry>,
    ) -> Result<()> {
        let tasks = generation.tasks;
        edits.push(Stored::Generation(number, Phase::Ready, generation).encode());
        self.transaction.commit(edits).await?;
        info!(generation = number, tasks, "new generation is ready");
        Ok(())
    }
}

/// Loads the log. A task that died during a commit blocks the log until that task is fenced. No task
/// runs before this load ends, so when the load stalls, it fences all tasks that it knows of so far.
async fn load(pipeline: &Pipeline, log: &mut dyn CheckpointLog) -> Result<Checkpoints> {
    let mut loader = Loader::new(log);
    let (mut fenced, mut has_stalled) = (0, false);
    while !loader.advance(log).await? {
        // A read-only command may have been killed while it wrote its claim.
        if !std::mem::replace(&mut has_stalled, true) {
            pipeline.store.fence(Holder::Observer).await?;
        }
        let known = loader.partial().max_tasks();
        fence(pipeline, fenced..known).await?;
        fenced = known;
    }
    loader.finish()
}

/// Fences the writers that may block the log, in a pipeline whose generation needs no change.
/// `max_tasks` is the number of task ids that were ever in use.
///
/// The pipeline's own tasks are spared. Each is either healthy, or is fenced by its own next claim.
pub(crate) async fn fence_leftovers(pipeline: &Pipeline, max_tasks: u32) -> Result<()> {
    pipeline.store.fence(Holder::Observer).await?;
    pipeline.store.fence(Holder::Generations).await?;
    fence(pipeline, pipeline.tasks..max_tasks).await
}

/// Fails if the checkpoints were written under other transactional ids. Fencing would miss those
/// writers.
pub(crate) fn check_scope(pipeline: &Pipeline, checkpoints: &Checkpoints) -> Result<()> {
    let ours = pipeline.store.fencing_scope();
    match checkpoints.generations.values().find(|generation| generation.fencing_scope != ours) {
        Some(other) => Err(Error::fail(format!(
            "these checkpoints belong to writers whose ids start with `{}`, which a worker whose \
             ids start with `{ours}` cannot fence. Restore `names.transactional_id_prefix` and \
             `cluster`, or use another checkpoint topic",
            other.fencing_scope
        ))),
        None => Ok(()),
    }
}

async fn fence(pipeline: &Pipeline, tasks: std::ops::Range<u32>) -> Result<()> {
    let fences = stream::iter(tasks).map(|task| pipeline.store.fence(Holder::Task(task)));
    fences.buffer_unordered(FENCES_AT_ONCE).try_collect().await
}
