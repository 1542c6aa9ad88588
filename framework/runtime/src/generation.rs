//! Changes a pipeline from one generation to the next.
//!
//! A task's claim protects only the splits that stay with that task. So a change is announced
//! first, which keeps every task that claims from then on from running; then every task that
//! claimed before is fenced; and only then is the new generation ready.

use std::collections::BTreeMap;

use futures_util::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use shardgate_api::{CheckpointLog, Claim, Error, Holder, Result, Writer};
use tracing::{info, warn};

use crate::Pipeline;
use crate::snapshot::{Loader, Snapshot};
use crate::stored::{Generation, Phase, Pin, Stored};

const FENCES_AT_ONCE: usize = 16;

/// Makes sure that the newest generation is ready and is this pipeline's.
///
/// Only a worker that `is_starting` replaces another definition. One that has been replaced gives
/// way, or two workers would replace each other for ever.
pub(crate) async fn settle(pipeline: &Pipeline, is_starting: bool) -> Result<()> {
    let Claim { mut writer, mut log, .. } = pipeline.sink.claim(Holder::Generations).await?;
    let result = async {
        let snapshot = load(pipeline, &mut *log).await?;
        check_scope(pipeline, &snapshot)?;
        if let Some((number, Phase::Changing, unfinished)) = snapshot.newest() {
            finish(pipeline, &mut *writer, &snapshot, number, unfinished.clone()).await?;
        }
        check_may_run(pipeline, &snapshot, is_starting)?;

        let wanted = Generation {
            definition: pipeline.definition.clone(),
            revision: pipeline.revision,
            tasks: pipeline.tasks,
            fencing_scope: pipeline.sink.fencing_scope(),
            starts: pin_starts(pipeline, &snapshot).await?,
        };
        let number = match snapshot.newest() {
            Some((_, _, newest)) if *newest == wanted => return Ok(()),
            Some((number, ..)) => {
                number.checked_add(1).ok_or(Error::fail("no generation number is left"))?
            }
            None => 1,
        };
        writer
            .commit(vec![Stored::Generation(number, Phase::Changing, wanted.clone()).encode()])
            .await?;
        finish(pipeline, &mut *writer, &snapshot, number, wanted).await
    }
    .await;
    writer.close().await;
    result
}

/// Loads the log. A task that died in a commit holds it up until that task is fenced, and no task
/// runs before this load ends, so a stall is met by fencing the tasks known so far.
async fn load(pipeline: &Pipeline, log: &mut dyn CheckpointLog) -> Result<Snapshot> {
    let mut loader = Loader::new();
    let mut fenced = 0;
    while !loader.advance(log).await? {
        let known = loader.partial().most_tasks();
        fence(pipeline, fenced..known).await?;
        fenced = known;
    }
    loader.finish()
}

/// Under another scope, fencing would miss a writer that is still alive.
fn check_scope(pipeline: &Pipeline, snapshot: &Snapshot) -> Result<()> {
    let ours = pipeline.sink.fencing_scope();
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

fn check_may_run(pipeline: &Pipeline, snapshot: &Snapshot, is_starting: bool) -> Result<()> {
    match snapshot.newest() {
        None if is_starting && snapshot.splits.is_empty() => Ok(()),
        None => Err(Error::fail(
            "the pipeline has run before, but its generations are missing from the checkpoint \
             store. Restore the store; with an empty one, a restarted worker reads everything again",
        )),
        Some((_, _, newest)) if newest.revision > pipeline.revision => Err(Error::fail(format!(
            "revision {} of this pipeline has run, and this is revision {}. Use the newer file, or \
             raise `revision`",
            newest.revision, pipeline.revision
        ))),
        Some((number, _, newest)) if !is_starting && !pipeline.matches(newest) => {
            Err(Error::fail(format!(
                "another worker has replaced this definition with generation {number}. Stop this \
             worker, or restart it with the current file"
            )))
        }
        Some(_) => Ok(()),
    }
}

/// The starts pinned so far, plus one for each stream that has none.
async fn pin_starts(pipeline: &Pipeline, snapshot: &Snapshot) -> Result<BTreeMap<String, Pin>> {
    let mut pins = snapshot.newest().map(|(.., newest)| newest.starts.clone()).unwrap_or_default();
    let pinned: Vec<&str> = pins.keys().map(String::as_str).collect();
    for start in pipeline.source.starts(&pinned).await? {
        if let Some(pin) = pins.get(&start.stream) {
            if pin.setting != start.setting && !start.needs_stored {
                warn!(
                    stream = start.stream,
                    pinned = pin.setting,
                    configured = start.setting,
                    "`start` was edited after the stream's start was pinned, and has no effect. To start \
                     over, give the pipeline a new `name`"
                );
            }
        } else if start.needs_stored
            && !snapshot.splits.keys().any(|id| *id.stream == *start.stream)
        {
            return Err(Error::fail(format!(
                "`start` is `{}`, but no checkpoints are stored for {}. Check the pipeline's \
                 `name` and the worker's `cluster`, or choose another `start`",
                start.setting, start.stream
            )));
        } else {
            let pin = Pin {
                setting: start.setting,
                position: start.position,
                pinned_at: Timestamp::now(),
                oldest: start.oldest,
            };
            pins.insert(start.stream, pin);
        }
    }
    Ok(pins)
}

/// Takes a generation whose "changing" is committed to "ready".
async fn finish(
    pipeline: &Pipeline,
    writer: &mut dyn Writer,
    snapshot: &Snapshot,
    number: u32,
    generation: Generation,
) -> Result<()> {
    fence(pipeline, 0..snapshot.most_tasks()).await?;
    let tasks = generation.tasks;
    writer.commit(vec![Stored::Generation(number, Phase::Ready, generation).encode()]).await?;
    info!(generation = number, tasks, "new generation is ready");
    Ok(())
}

async fn fence(pipeline: &Pipeline, tasks: std::ops::Range<u32>) -> Result<()> {
    let fences = stream::iter(tasks).map(|task| pipeline.sink.fence(Holder::Task(task)));
    fences.buffer_unordered(FENCES_AT_ONCE).try_collect().await
}
