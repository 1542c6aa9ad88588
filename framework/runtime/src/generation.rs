//! Changes a pipeline from one generation to the next.
//!
//! A task's claim protects only the splits that stay with that task. So a change is announced
//! first, which keeps every task that claims from then on from running; then every task that
//! claimed before is fenced; and only then is the new generation ready.

use futures_util::future::BoxFuture;
use futures_util::{StreamExt, TryStreamExt, stream};
use shardgate_api::{CheckpointLog, Claim, Entry, Error, Holder, Result, Transaction};
use tracing::info;

use crate::snapshot::{Loader, Snapshot};
use crate::starts;
use crate::stored::{Generation, Phase, Stored};
use crate::{Edit, Pipeline};

const FENCES_AT_ONCE: usize = 16;

/// Fails unless a change is still wanted. It is asked under the claim, and its answer must be
/// newer than the question. A worker that is behind the times then never undoes a newer change.
pub type StillWanted = Box<dyn Fn() -> BoxFuture<'static, Result<()>> + Send + Sync>;

/// Makes sure that the newest generation is ready and is this pipeline's.
pub(crate) async fn settle(pipeline: &Pipeline, authority: &StillWanted) -> Result<()> {
    let past = pipeline.history.recall().await?;
    let mut change = Change::claim(pipeline).await?;
    let former = pipeline.decide_start(&past, &change.snapshot).await?;
    change.finish_unfinished().await?;
    if change.snapshot.newest().is_some_and(|(.., newest)| pipeline.matches(newest)) {
        return Ok(());
    }
    // A name that comes back after several renames first points to the last of them. The next
    // attempt takes the checkpoints over from there, also if this worker crashes.
    if let (Some(former), Some((.., newest))) = (former, change.snapshot.newest())
        && newest.renamed_to.as_ref() != Some(&former.name)
    {
        return pipeline.halt(&Edit::RenameTo(former.name.clone()), authority).await;
    }
    let entries = match former {
        None => starts::missing(pipeline, &change.snapshot).await?,
        Some(former) => {
            let (taken, mut writes) = pipeline.take_over(former, &mut change, authority).await?;
            let new_starts = starts::missing(pipeline, &taken).await?;
            writes.extend(new_starts.into_iter().map(|entry| (entry.key, entry.value)));
            writes.into_iter().map(|(key, value)| Entry::new(key, value)).collect()
        }
    };
    authority().await?;
    let wanted = pipeline.generation(Some(pipeline.definition.clone()));
    let number = change.announce(&wanted, entries).await?;
    change.complete(number, wanted, Vec::new()).await
}

/// The claim under which generations are made.
pub(crate) struct Change<'a> {
    pipeline: &'a Pipeline,
    transaction: Box<dyn Transaction>,
    pub log: Box<dyn CheckpointLog>,
    pub snapshot: Snapshot,
}

impl<'a> Change<'a> {
    /// Finishes a change that someone has left unfinished.
    pub(crate) async fn finish_unfinished(&mut self) -> Result<()> {
        let Some((number, Phase::Changing, unfinished)) = self.snapshot.newest() else {
            return Ok(());
        };
        let unfinished = unfinished.clone();
        fence(self.pipeline, 0..self.snapshot.most_tasks()).await?;
        self.complete(number, unfinished, Vec::new()).await
    }

    /// Claims and reads.
    pub(crate) async fn claim(pipeline: &'a Pipeline) -> Result<Self> {
        let Claim { transaction, mut log, .. } = pipeline.store.claim(Holder::Generations).await?;
        let snapshot = load(pipeline, &mut *log).await?;
        check_scope(pipeline, &snapshot)?;
        Ok(Self { pipeline, transaction, log, snapshot })
    }

    /// Commits "changing" together with `entries`, and fences every task. Returns the generation's number.
    pub(crate) async fn announce(
        &mut self,
        generation: &Generation,
        mut entries: Vec<Entry>,
    ) -> Result<u32> {
        let last = self.snapshot.newest().map_or(0, |(number, ..)| number);
        let number = last.checked_add(1).ok_or(Error::fail("no generation number is left"))?;
        // The migration moves the starts into entries of their own.
        if self.snapshot.is_of_format_1() {
            let starts = self.snapshot.starts.clone().into_iter();
            entries.extend(starts.map(|(stream, pin)| Stored::Start(stream, pin).encode()));
        }
        entries.push(Stored::Generation(number, Phase::Changing, generation.clone()).encode());
        self.transaction.commit(entries).await?;
        self.snapshot.note_migration();
        fence(self.pipeline, 0..self.snapshot.most_tasks()).await.map(|()| number)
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

/// Loads the log. A task that died in a commit holds it up until that task is fenced, and no task
/// runs before this load ends, so a stall is met by fencing the tasks known so far.
async fn load(pipeline: &Pipeline, log: &mut dyn CheckpointLog) -> Result<Snapshot> {
    let mut loader = Loader::new(log);
    let (mut fenced, mut has_stalled) = (0, false);
    while !loader.advance(log).await? {
        // A command that only looks may have been ended in its claim.
        if !std::mem::replace(&mut has_stalled, true) {
            pipeline.store.fence(Holder::Observer).await?;
        }
        let known = loader.partial().most_tasks();
        fence(pipeline, fenced..known).await?;
        fenced = known;
    }
    loader.finish()
}

/// Fences the writers that may block the log, in a pipeline whose generation needs no change.
/// `most_tasks` is the number of task ids that were ever in use.
///
/// The pipeline's own tasks are spared. Each is either healthy, or is fenced by its own next claim.
pub(crate) async fn fence_leftovers(pipeline: &Pipeline, most_tasks: u32) -> Result<()> {
    pipeline.store.fence(Holder::Observer).await?;
    pipeline.store.fence(Holder::Generations).await?;
    fence(pipeline, pipeline.tasks..most_tasks).await
}

/// Under another scope, fencing would miss a writer that is still alive.
pub(crate) fn check_scope(pipeline: &Pipeline, snapshot: &Snapshot) -> Result<()> {
    let ours = pipeline.store.fencing_scope();
    match snapshot.generations.values().find(|generation| generation.fencing_scope != ours) {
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
