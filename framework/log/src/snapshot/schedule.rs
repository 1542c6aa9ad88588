//! Knows the newest snapshot, and decides when the next is due. No I/O; time is passed in.

use std::time::Duration;

use tokio::time::Instant;

use super::format::{Pointer, is_anchor};
use crate::{Log, Run, Settings};

/// Reading this many bytes costs about as much as reading one more record.
const BYTES_PER_OFFSET: u64 = 256;

/// Whoever has begun a snapshot gets this long to finish it, and more for each offset that it must read.
const TIME_TO_WRITE: Duration = Duration::from_secs(20);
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
    /// From 100 to 150. It differs between workers, so that one begins before the others.
    due_percent: u64,
}

impl Schedule {
    pub(crate) fn new(settings: Settings) -> Self {
        let due_percent = fastrand::u64(100..150);
        Self { settings, newest: None, end: 0, bytes: 0, busy_until: None, due_percent }
    }

    /// Takes in the next run of a pass.
    pub(crate) fn note(&mut self, run: &Run, log: &Log, now: Instant) {
        self.end = self.end.max(run.end);
        self.bytes += run.bytes;
        self.newest.take_if(|newest| !log.may_use(newest));
        for (offset, record) in &run.snapshot_records {
            let newest_anchor = self.newest.as_ref().map_or(0, |newest| newest.anchor);
            match Pointer::decode(*offset, record).filter(|pointer| log.may_use(pointer)) {
                Some(pointer) if pointer.anchor > newest_anchor => {
                    *self =
                        Self { newest: Some(pointer), end: self.end, ..Self::new(self.settings) };
                }
                Some(repeated) if repeated.anchor == newest_anchor => self.newest = Some(repeated),
                None if is_anchor(record) && *offset > newest_anchor => self.begin(now),
                _ => {}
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

    /// Notes that this worker or another has begun a snapshot.
    pub(crate) fn begin(&mut self, now: Instant) {
        let work = Duration::from_micros(self.tail_weight().saturating_mul(MICROS_PER_OFFSET));
        self.busy_until = Some(now + TIME_TO_WRITE + work);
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
