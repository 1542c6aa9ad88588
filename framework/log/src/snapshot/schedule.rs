//! Tracks the newest snapshot, and decides when the next one is due. This module does no I/O, and
//! the caller passes in the time.

use std::ops::RangeInclusive;
use std::time::Duration;

use tokio::time::Instant;

use super::format::{Pointer, is_anchor, is_chunk};
use crate::{Run, Settings};

/// Reading this many bytes costs about as much as reading one more record.
const BYTES_PER_OFFSET: u64 = 256;

/// How long a worker that has started a snapshot may write nothing, before another worker assumes
/// that it has died. The time grows within this range with the number of offsets to read.
const WRITER_TIMEOUT: RangeInclusive<Duration> = Duration::from_secs(20)..=Duration::from_secs(300);
const MICROS_PER_OFFSET: u64 = 5;

pub(crate) struct Schedule {
    settings: Settings,
    newest: Option<Pointer>,
    /// The offset after the last record.
    end: i64,
    /// The size of the entries since `newest` became known.
    bytes: u64,
    /// Until this time, a snapshot is assumed to be in progress.
    busy_until: Option<Instant>,
    /// The offset of the last anchor.
    last_anchor: i64,
    /// A random factor from 100 to 150 percent, so that one worker starts before the others.
    due_percent: u64,
}

impl Schedule {
    pub(crate) fn new(settings: Settings) -> Self {
        let due_percent = fastrand::u64(100..150);
        Self {
            settings,
            newest: None,
            end: 0,
            bytes: 0,
            busy_until: None,
            last_anchor: 0,
            due_percent,
        }
    }

    /// Updates the schedule with the next run of a pass.
    pub(crate) fn observe(&mut self, run: &Run, may_use: impl Fn(&Pointer) -> bool, now: Instant) {
        self.end = self.end.max(run.end);
        self.bytes += run.bytes;
        self.newest.take_if(|newest| !may_use(newest));
        for (offset, record) in &run.snapshot_records {
            let newest_anchor = self.newest.as_ref().map_or(0, |newest| newest.anchor);
            if let Some(pointer) = Pointer::decode(*offset, record) {
                // The pointer shows that the snapshot is finished, even if it is unusable.
                self.busy_until.take_if(|_| pointer.anchor == self.last_anchor);
                if pointer.anchor > newest_anchor && may_use(&pointer) {
                    *self =
                        Self { newest: Some(pointer), end: self.end, ..Self::new(self.settings) };
                } else if pointer.anchor == newest_anchor && may_use(&pointer) {
                    self.newest = Some(pointer);
                }
            } else if is_anchor(record) && *offset > newest_anchor {
                self.last_anchor = *offset;
                self.mark_in_progress(now);
            } else if is_chunk(record) && self.last_anchor > newest_anchor {
                self.mark_in_progress(now);
            }
        }
    }

    pub(crate) fn newest(&self) -> Option<&Pointer> {
        self.newest.as_ref()
    }

    pub(crate) fn is_due(&self, now: Instant) -> bool {
        let limit = self.snapshot_cost().max(self.settings.snapshot_interval);
        self.tail_cost() >= limit.saturating_mul(self.due_percent) / 100
            && self.busy_until.is_none_or(|until| until <= now)
    }

    /// Records that this worker or another worker is writing a snapshot.
    pub(crate) fn mark_in_progress(&mut self, now: Instant) {
        let work = Duration::from_micros(self.tail_cost().saturating_mul(MICROS_PER_OFFSET));
        let timeout = (*WRITER_TIMEOUT.start() + work).min(*WRITER_TIMEOUT.end());
        self.busy_until = Some(now + timeout * self.due_percent as u32 / 100);
    }

    /// Returns the pointer to add to a commit of `entries` entries, if the last pointer would
    /// otherwise be too far from the end of the log.
    pub(crate) fn pointer_to_repeat(&self, entries: usize) -> Option<&Pointer> {
        let end = self.end + entries as i64;
        self.newest.as_ref().filter(|newest| end - newest.offset >= self.settings.pointer_interval)
    }

    /// The cost of reading the records after the newest snapshot, in offsets.
    fn tail_cost(&self) -> u64 {
        let anchor = self.newest.as_ref().map_or(0, |newest| newest.anchor);
        (self.end - anchor).unsigned_abs() + self.bytes / BYTES_PER_OFFSET
    }

    /// The cost of reading the newest snapshot's entries as separate records, in offsets.
    fn snapshot_cost(&self) -> u64 {
        let cost =
            |newest: &Pointer| newest.entries.saturating_add(newest.bytes / BYTES_PER_OFFSET);
        self.newest.as_ref().map_or(0, cost)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::snapshot::format::{anchor_records, chunk_key};
    use crate::{Selection, Write};

    /// Far into a log that is a month old.
    const ANCHOR: i64 = 800_000_000;

    fn observe(
        schedule: &mut Schedule,
        offset: i64,
        (key, value): Write,
        is_usable: bool,
        now: Instant,
    ) {
        let mut run = Run::default();
        run.add(offset, key.as_bytes(), value.as_deref(), Selection::Snapshots);
        schedule.observe(&run, |_| is_usable, now);
    }

    fn after_an_anchor(now: Instant) -> Schedule {
        let mut schedule = Schedule::new(Settings::default());
        observe(&mut schedule, ANCHOR, anchor_records(1).remove(1), true, now);
        schedule
    }

    #[test]
    fn another_worker_s_snapshot_is_waited_for_only_while_it_gives_signs_of_life() {
        let (start, minutes) = (Instant::now(), |count: u64| Duration::from_secs(60 * count));
        let mut schedule = after_an_anchor(start);
        assert!(!schedule.is_due(start + minutes(4)) && schedule.is_due(start + minutes(8)));
        observe(
            &mut schedule,
            ANCHOR + 1,
            (chunk_key(1, 0), Some(Vec::new())),
            true,
            start + minutes(4),
        );
        assert!(!schedule.is_due(start + minutes(8)) && schedule.is_due(start + minutes(12)));
    }

    #[test]
    fn only_an_unusable_snapshot_is_replaced_at_once() {
        for is_usable in [true, false] {
            let now = Instant::now();
            let mut schedule = after_an_anchor(now);
            observe(&mut schedule, ANCHOR + 1, Pointer::new(1, ANCHOR, 0).encode(), is_usable, now);
            assert_eq!(schedule.is_due(now), !is_usable);
        }
    }
}
