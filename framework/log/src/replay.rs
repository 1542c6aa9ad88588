//! A `CheckpointLog` that streams every entry without keeping any in memory.

use std::iter::Peekable;
use std::sync::Arc;

use shardgate_api::{CheckpointLog, Entry, LogEvent, Result, async_trait};

use crate::Log;
use crate::pass::{Pass, SnapshotChoice};
use crate::snapshot::Pointer;

pub(crate) struct Replay {
    log: Arc<Log>,
    snapshot: Option<Pointer>,
    /// The offset of a committed record. Loading must not end before it, because the partition's
    /// visible end may be another task's open transaction with later commits after it.
    target: i64,
    is_loaded: bool,
    /// Started by the first read.
    pass: Option<Pass>,
    entries: Peekable<std::vec::IntoIter<(i64, Entry)>>,
    /// The offset after the run that `entries` belongs to.
    end: i64,
}

impl Replay {
    pub(crate) fn new(log: Arc<Log>, snapshot: Option<Pointer>, target: i64) -> Self {
        let entries = Vec::new().into_iter().peekable();
        Self { log, snapshot, target, is_loaded: false, pass: None, entries, end: 0 }
    }
}

#[async_trait]
impl CheckpointLog for Replay {
    async fn next(&mut self) -> Result<LogEvent> {
        loop {
            // If compaction has removed the target, a newer record with its key lies further on.
            let next_offset = self.entries.peek().map_or(self.end, |(offset, _)| *offset);
            if !self.is_loaded && next_offset > self.target {
                self.is_loaded = true;
                return Ok(LogEvent::Loaded);
            }
            if let Some((offset, entry)) = self.entries.next() {
                self.target = crate::target_after(self.target, offset, &entry);
                return Ok(LogEvent::Entry(entry));
            }
            let pass = self.pass.get_or_insert_with(|| {
                let choice = SnapshotChoice::Known(self.snapshot.clone());
                Pass::start(Arc::clone(&self.log), self.target, choice, None)
            });
            let run = pass.next().await?;
            self.target = self.target.max(run.snapshot_anchor);
            (self.entries, self.end) = (run.entries.into_iter().peekable(), run.end);
        }
    }

    fn is_advancing(&self) -> bool {
        self.pass.as_ref().is_some_and(|pass| pass.activity.is_advancing())
    }

    fn replay(&self) -> Box<dyn CheckpointLog> {
        Box::new(Self::new(Arc::clone(&self.log), self.snapshot.clone(), self.target))
    }

    fn replay_reach(&self) -> Option<i64> {
        Some(self.target)
    }
}
