//! Snapshots: copies of the log's live entries, stored in the log itself.
//!
//! A load reads the newest snapshot and the records after it. A new snapshot is due when those
//! records cost more to read than the snapshot. So the cost of a load, and of writing snapshots, is
//! a small multiple of the live data.
//!
//! ```text
//! ... | marker, anchor | commits ... | chunk 0 | chunk 1 | ... | pointer | commits ... | pointer | ...
//! ```
//!
//! A snapshot holds the newest value of each key as of its anchor. It is built from the log alone,
//! and replaces no entry. So any worker may write a snapshot at any time, without a claim. If a
//! snapshot is unfinished, damaged or missing, the load reads the whole log instead.
//!
//! G1: the snapshot and the records after its anchor give the same entries as the whole log, unless
//! compaction has removed a tombstone after the anchor. A deleted entry would then come back. So a
//! snapshot is used only if one of these conditions shows that those tombstones will outlast the
//! load:
//!
//! - The marker is still there. The marker is a value, and the anchor is the tombstone that deletes
//!   it. So compaction has not reached the anchor, and no later tombstone has begun to expire.
//! - The anchor is still there, and is much younger than the tombstone retention.
//!
//! If neither condition holds, compaction has processed the log up to the anchor, so that part is
//! short. The anchor must be at its exact offset, so a copy of the log with other offsets is also
//! read in full.

mod changes;
mod deadline;
mod format;
mod read;
mod schedule;
mod snapshotter;
mod write;

use std::time::Duration;

use self::deadline::WithDeadline;
pub(crate) use self::format::{Pointer, is_snapshot_key};
pub(crate) use self::read::{ReadError, SnapshotReader, find_pointer};
pub use self::snapshotter::Snapshotter;

/// The part of the tombstone retention that is reserved for reading the log and for clock skew.
fn time_to_read(retention: Duration) -> Duration {
    retention / 4
}
