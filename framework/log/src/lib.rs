//! Loads and follows checkpoints that are stored in one partition of a compacted log.
//!
//! - `partition` has the traits that read and write the log. Kafka and the simulation implement them.
//! - `snapshot` keeps a load short, whatever the log's age and whether or not it has been compacted.
//! - `pass` reads the log once, from its newest snapshot.
//! - `view` keeps the newest entries of one pass, for all tasks of a worker that start together.
//! - `replay` streams a pass of its own, for the entries that are too many to keep.
//!
//! Only `shardgate-kafka` and the simulation use this crate. Its API can change in any release.

mod partition;
mod pass;
mod replay;
mod snapshot;
mod view;

use std::collections::BTreeSet;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use shardgate_api::{Entry, Holder, Timestamp};

pub use self::partition::{Appender, Partition, Reader, Run, Selection, Start, Write};
pub use self::snapshot::Snapshotter;
pub use self::view::{PointerRepeater, Views};

/// Keys with this prefix belong to the log itself. The runtime never sees them.
const INTERNAL_KEY_PREFIX: &str = r#"["claim","#;

/// The record that `holder` commits when it claims. The holder must load up to this record's
/// offset.
pub fn claim_record(holder: Holder) -> Entry {
    let key = format!(r#"{INTERNAL_KEY_PREFIX}"{holder}"]"#);
    Entry::new(key.into_bytes(), Some(br#"{"version":1}"#.to_vec()))
}

/// How often snapshots are written and announced. Only the simulation changes the defaults.
#[derive(Clone, Copy)]
pub struct Settings {
    /// No snapshot is written until the log has grown by about this many offsets since the last.
    pub snapshot_interval: u64,
    /// A commit repeats the pointer to the newest snapshot once the last pointer is this many
    /// offsets from the end of the log.
    pub pointer_interval: i64,
    /// The wall clock.
    pub clock: fn() -> Timestamp,
}

impl Default for Settings {
    fn default() -> Self {
        Self { snapshot_interval: 50_000, pointer_interval: 1000, clock: Timestamp::now }
    }
}

/// The state that a worker's readers and writers of one log share.
struct Log {
    partition: Arc<dyn Partition>,
    settings: Settings,
    /// The ids of the snapshots that have turned out to be unusable.
    unusable: Mutex<BTreeSet<u64>>,
    /// The number of consecutive failed attempts to write a snapshot.
    failed_snapshots: AtomicU32,
}

/// Returns the offset that a replay must reach, after `entry` at `offset` has been yielded.
fn target_after(target: i64, offset: i64, entry: &Entry) -> i64 {
    // Compaction can remove a tombstone and leave no record after it. A replay could then never
    // reach that offset, so a tombstone is not used as a target.
    if entry.value.is_some() { target.max(offset) } else { target }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
