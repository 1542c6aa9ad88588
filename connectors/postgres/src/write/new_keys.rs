//! Upserts by COPY while all keys are new, as they are in a snapshot or a stream of events.
//!
//! COPY takes the server less than half the time of an upsert. If a key exists, the table's unique index
//! refuses the COPY, and the rows are upserted instead.

use std::time::{Duration, Instant};

use super::{Session, Stop};
use crate::rows::cell::Cell;
use crate::rows::mapper::Row;

/// Fewer rows than this mean that the task is not behind, so COPY is not worth a refusal.
const MIN_ROWS: usize = 500;

/// Each refusal wastes work and adds an error to the server's log. So the pause after it doubles.
const FIRST_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);

/// Decides when COPY is tried on one table.
#[derive(Default)]
pub(super) struct CopyBackoff {
    /// When the last COPY was refused, and how long the pause after it is.
    pause: Option<(Instant, Duration)>,
}

impl CopyBackoff {
    pub(super) fn allows(&self, rows: usize) -> bool {
        rows >= MIN_ROWS && self.pause.is_none_or(|(since, length)| since.elapsed() >= length)
    }

    fn note_refusal(&mut self) {
        let length = self.pause.map_or(FIRST_PAUSE, |(_, last)| LONGEST_PAUSE.min(last * 2));
        self.pause = Some((Instant::now(), length));
    }
}

impl Session<'_> {
    /// Copies the rows before the first one that needs an existing row, and returns that one.
    pub(super) async fn copy_new_keys<'r>(
        &mut self,
        rows: &mut (impl Iterator<Item = Row<'r>> + Send),
        backoff: &mut CopyBackoff,
    ) -> Result<Option<Row<'r>>, Stop> {
        let mut change = None;
        let mut new_rows = rows.map_while(|row| {
            if row.is_deletion || row.cells.contains(&Cell::Unchanged) {
                change = Some(row);
                return None;
            }
            Some(row)
        });
        match self.copy(&mut new_rows.by_ref().fuse()).await {
            Err(Stop::NeedsRowByRow) => {
                backoff.note_refusal();
                Err(Stop::NeedsUpsert)
            }
            copied => copied.map(|()| change),
        }
    }
}
