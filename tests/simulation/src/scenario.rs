//! What stays the same throughout one run. Runs differ widely, so that rare faults meet.

use std::time::Duration;

const DAY: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum SinkKind {
    #[default]
    Transactional,
    /// Exactly once, by prepare and publish.
    Publishing,
    AtLeastOnce,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Transforms {
    pub dedupes: bool,
    /// Drops, rejects and doubles records.
    pub sorts: bool,
    /// Numbers each key's records, in its state.
    pub counts: bool,
    pub batches: bool,
}

impl Transforms {
    pub fn have_state(self) -> bool {
        self.dedupes || self.counts || self.batches
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Scenario {
    pub sink: SinkKind,
    pub transforms: Transforms,
    pub workers: usize,
    pub shards: usize,
    pub starts_at_latest: bool,
    pub commit_interval: Duration,
    pub transaction_timeout: Duration,
    pub memory_limit: usize,
    /// Whether the log begins with a generation of format 1.
    pub begins_in_format_1: bool,
    /// In offsets.
    pub snapshot_interval: u64,
    pub tombstone_retention: Duration,
    /// Whether workers may read that setting.
    pub tells_retention: bool,
    /// Whether the log lets a worker's tasks share a pass for their state.
    pub shares_state_passes: bool,
    pub edits_offsets: bool,
    pub expires_shards: bool,
    /// Whether the store is set back to a backup for a while.
    pub goes_back: bool,
    /// Chances at each step of a call.
    pub crashes: f64,
    pub freezes: f64,
    pub errors: f64,
    pub delays: f64,
    /// How many things the director does, and the longest pause between two, in milliseconds.
    pub acts: usize,
    pub pause: u64,
}

pub fn one_of<T: Copy>(choices: &[T]) -> T {
    choices[fastrand::usize(..choices.len())]
}

pub fn chance(share: f64) -> bool {
    fastrand::f64() < share
}

impl Scenario {
    pub fn new(seed: u64) -> Self {
        let dice = &mut fastrand::Rng::with_seed(seed);
        fastrand::seed(dice.u64(..));
        let has_state = chance(0.5);
        let mut with_state = || has_state && dice.bool();
        let transforms = Transforms {
            dedupes: with_state(),
            counts: with_state(),
            batches: with_state(),
            sorts: chance(0.5),
        };
        let tombstone_retention =
            one_of(&[Duration::from_millis(400), Duration::from_secs(4), DAY]);
        let edits_offsets = chance(0.3);
        let rate = || one_of(&[0.0, 0.0, 0.001, 0.004, 0.02]);
        Self {
            sink: one_of(&[
                SinkKind::Transactional,
                SinkKind::Transactional,
                SinkKind::Publishing,
                SinkKind::AtLeastOnce,
            ]),
            workers: fastrand::usize(1..=3),
            shards: fastrand::usize(1..=4),
            starts_at_latest: chance(0.3),
            commit_interval: Duration::from_millis(one_of(&[1, 100, 100, 2000])),
            transaction_timeout: Duration::from_secs(one_of(&[3, 60])),
            memory_limit: one_of(&[16 << 10, 128 << 10, 16 << 20]),
            begins_in_format_1: chance(0.3),
            snapshot_interval: one_of(&[5, 5, 30, 100_000]),
            tombstone_retention,
            // Where they may not, it is taken to be no shorter than Kafka's default.
            tells_retention: tombstone_retention < DAY || chance(0.5),
            shares_state_passes: chance(0.8),
            edits_offsets,
            // An edit would be the way to accept the backup.
            goes_back: !edits_offsets && chance(0.2),
            // What expires takes the state that it was to hand on with it.
            expires_shards: !transforms.have_state() && chance(0.4),
            crashes: rate(),
            freezes: rate(),
            errors: rate(),
            delays: rate() * 4.0,
            acts: fastrand::usize(10..60),
            pause: one_of(&[20, 300, 1500]),
            transforms,
        }
    }

    /// Whether each key's records are committed once and in the order in which they were put.
    pub fn is_orderly(&self) -> bool {
        !self.edits_offsets && !self.expires_shards
    }
}
