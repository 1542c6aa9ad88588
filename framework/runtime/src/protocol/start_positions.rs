//! Resolves where each stream starts, such as the time that `latest` means, and stores that once.
//!
//! G5: a start is written only under the claim of generations, and only if the load under that
//! claim lacked it. So all tasks agree on it, and a new stream needs no task to be fenced.

use std::time::Duration;

use shardgate_api::{Claim, Entry, Error, Holder, Result};
use tracing::{info, warn};

use crate::Pipeline;
use crate::checkpoint::format::{Phase, ResolvedStart, Stored};
use crate::checkpoint::loader::{Checkpoints, Loader};

/// Task 0 stores the start of a new stream. In case it is not running, each further task tries this
/// much later than the task before it. Concurrent attempts would fence each other.
const DELAY_PER_TASK: Duration = Duration::from_secs(20);

/// How long `task` waits for another task to store a start.
pub(crate) fn patience(task: u32) -> Duration {
    DELAY_PER_TASK * task
}

/// Stores the starts of streams that have appeared while the pipeline runs.
pub(crate) async fn add_missing(pipeline: &Pipeline) -> Result<()> {
    let past = pipeline.history.recall().await?;
    let Claim { mut transaction, mut log, .. } = pipeline.store.claim(Holder::Generations).await?;
    let checkpoints = Loader::load(&mut *log).await?;
    // In any other generation, this worker's tasks are about to stop.
    if !matches!(checkpoints.newest(), Some((_, Phase::Ready, newest)) if pipeline.matches(newest))
    {
        return Ok(());
    }
    pipeline.check_epochs(&past, &checkpoints).await?;
    let entries = missing(pipeline, &checkpoints).await?;
    if !entries.is_empty() {
        let streams = entries.len();
        transaction.commit(entries).await?;
        info!(streams, "stored where new streams start");
        checkpoints.note_migration();
    }
    Ok(())
}

/// An entry for each of the source's streams that has no start in `checkpoints`.
pub(crate) async fn missing(pipeline: &Pipeline, checkpoints: &Checkpoints) -> Result<Vec<Entry>> {
    let pinned: Vec<&str> = checkpoints.starts.keys().map(String::as_str).collect();
    let mut starts = pipeline.source.starts(&pinned).await?;
    starts.sort_by(|a, b| a.stream.cmp(&b.stream));
    starts.dedup_by(|a, b| a.stream == b.stream);
    let (mut entries, mut has_warned) = (Vec::new(), false);
    for start in starts {
        if let Some(pin) = checkpoints.starts.get(&start.stream) {
            if pin.setting != start.setting
                && !start.needs_stored
                && !std::mem::replace(&mut has_warned, true)
            {
                warn!(
                    stream = start.stream,
                    pinned = pin.setting,
                    configured = start.setting,
                    "`start` was edited after the stream's start was pinned, and has no effect. To start \
                     over, stop the pipeline and delete its offsets"
                );
            }
        } else if start.needs_stored
            && !checkpoints.splits.keys().any(|id| *id.stream == *start.stream)
        {
            return Err(Error::fail(format!(
                "`start` is `{}`, but no checkpoints are stored for {}. Check the pipeline's \
                 `name` and the worker's `cluster`. For a cutover, stop it, run `shardgate offsets \
                 import`, and resume it",
                start.setting, start.stream
            )));
        } else {
            let pin = ResolvedStart {
                setting: start.setting,
                position: start.position,
                pinned_at: pipeline.pin_time(),
                oldest: start.oldest,
            };
            entries.push(Stored::Start(start.stream, pin).encode());
        }
    }
    Ok(entries)
}
