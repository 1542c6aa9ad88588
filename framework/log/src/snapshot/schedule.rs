//! Knows the newest snapshot, and decides when the next is due. No I/O; time is passed in.

use std::ops::RangeInclusive;
use std::time::Duration;

use tokio::time::Instant;

use super::format::{Pointer, is_anchor, is_chunk};
use crate::{Run, Settings};

/// Reading this many bytes costs about as much as reading one more record.
const BYTES_PER_OFFSET: u64 = 256;

/// A worker that has begun a snapshot may be silent for this long, and longer for each offset that it
/// must read. After that another worker takes it for dead.
const SILENCE: RangeInclusive<Duration> = Duration::from_secs(20)..=Duration::from_secs(300);
const MICROS_PER_OFFSET: u64 = 5;

pub(crate) struct Schedule {
    settings: Settings,
    newest: Option<Pointer>,
    /// The offset after the last record.
    end: i64,
    /// The size of the entries since `newest` became known.
    bytes: u64,
    /// Until then, a snapshot is under way.
    busy_until: Option<Instant>,
    /// The offset of the last anchor.
    last_anchor: i64,
    /// From 100 to 150. It differs between workers, so that one begins before the others.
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

    /// Takes in the next run of a pass.
    pub(crate) fn note(&mut self, run: &Run, may_use: impl Fn(&Pointer) -> bool, now: Instant) {
        self.end = self.end.max(run.end);
        self.bytes += run.bytes;
        self.newest.take_if(|newest| !may_use(newest));
        for (offset, record) in &run.snapshot_records {
            let newest_anchor = self.newest.as_ref().map_or(0, |newest| newest.anchor);
            if let Some(pointer) = Pointer::decode(*offset, record) {
                // Also an unusable snapshot is no longer under way.
                self.busy_until.take_if(|_| pointer.anchor == self.last_anchor);
                if pointer.anchor > newest_anchor && may_use(&pointer) {
                    *self =
                        Self { newest: Some(pointer), end: self.end, ..Self::new(self.settings) };
                } else if pointer.anchor == newest_anchor && may_use(&pointer) {
                    self.newest = Some(pointer);
                }
            } else if is_anchor(record) && *offset > newest_anchor {
                self.last_anchor = *offset;
                self.note_under_way(now);
            } else if is_chunk(record) && self.last_anchor > newest_anchor {
                self.note_under_way(now);
            }
        }
    }

    pub(crate) fn newest(&self) -> Option<&Pointer> {
        self.newest.as_ref()
    }

    pub(crate) fn is_due(&self, now: Instant) -> bool {
        let limit = self.snapshot_weight().max(self.settings.snapshot_interval);
        self.tail_weight() >= limit.saturating_mul(self.due_percent) / 100
            && self.busy_until.is_none_or(|until| until <= now)
    }

    /// Notes that this worker or another is writing a snapshot.
    pub(crate) fn note_under_way(&mut self, now: Instant) {
        let work = Duration::from_micros(self.tail_weight().saturating_mul(MICROS_PER_OFFSET));
        let silence = (*SILENCE.start() + work).min(*SILENCE.end());
        self.busy_until = Some(now + silence * self.due_percent as u32 / 100);
    }

    /// The pointer to add to a commit of `entries` entries, if it would else be far from the log's end.
    pub(crate) fn pointer_to_repeat(&self, entries: usize) -> Option<&Pointer> {
        let end = self.end + entries as i64;
        self.newest.as_ref().filter(|newest| end - newest.offset >= self.settings.pointer_interval)
    }

    /// What it costs to read the records after the newest snapshot, in offsets.
    fn tail_weight(&self) -> u64 {
        let anchor = self.newest.as_ref().map_or(0, |newest| newest.anchor);
        (self.end - anchor).unsigned_abs() + self.bytes / BYTES_PER_OFFSET
    }

    /// What the newest snapshot's entries would cost as records.
    fn snapshot_weight(&self) -> u64 {
        let weight =
            |newest: &Pointer| newest.entries.saturating_add(newest.bytes / BYTES_PER_OFFSET);
        self.newest.as_ref().map_or(0, weight)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::snapshot::format::{anchor_records, chunk_key};
    use crate::{Selection, Write};

    /// Far into a log that is a month old.
    const ANCHOR: i64 = 800_000_000;

    fn note(
        schedule: &mut Schedule,
        offset: i64,
        (key, value): Write,
        is_usable: bool,
        now: Instant,
    ) {
        let mut run = Run::default();
        run.add(offset, key.as_bytes(), value.as_deref(), Selection::Snapshots);
        schedule.note(&run, |_| is_usable, now);
    }

    fn after_an_anchor(now: Instant) -> Schedule {
        let mut schedule = Schedule::new(Settings::default());
        note(&mut schedule, ANCHOR, anchor_records(1).remove(1), true, now);
        schedule
    }

    #[test]
    fn another_worker_s_snapshot_is_waited_for_only_while_it_gives_signs_of_life() {
        let (start, minutes) = (Instant::now(), |count: u64| Duration::from_secs(60 * count));
        let mut schedule = after_an_anchor(start);
        assert!(!schedule.is_due(start + minutes(4)) && schedule.is_due(start + minutes(8)));
        note(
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
            note(&mut schedule, ANCHOR + 1, Pointer::new(1, ANCHOR, 0).encode(), is_usable, now);
            assert_eq!(schedule.is_due(now), !is_usable);
        }
    }
}
