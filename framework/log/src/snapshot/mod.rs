//! Snapshots: copies of the log's live entries, stored in the log itself.
//!
//! A load reads the newest snapshot and the records after it. A new snapshot is due when those records
//! outweigh it, so a load costs a small multiple of the live data, and so does writing the snapshots.
//!
//! ```text
//! ... | marker, anchor | commits ... | chunk 0 | chunk 1 | ... | pointer | commits ... | pointer | ...
//! ```
//!
//! A snapshot holds the newest value of each key as of its anchor. It is made from the log alone, and
//! replaces no entry. So any worker may write one at any time, without a claim, and a snapshot that is
//! unfinished, damaged or missing only means that the whole log is read.
//!
//! G1: the snapshot and the records after its anchor give the same entries as the whole log, unless
//! compaction has removed a tombstone after the anchor. A deleted entry would then come back. So a
//! snapshot is used only if one of these shows that all those tombstones will outlast the load:
//!
//! - The marker is still there. It is a value that the anchor, a tombstone with the same key, has
//!   deleted. So compaction has not come this far, and no later tombstone has begun to expire.
//! - The anchor is still there, and is much younger than the tombstone retention.
//!
//! If neither holds, compaction has been through the log up to the anchor, which is then short.
//! The anchor must be at its exact offset, so a copy of the log with other offsets is read whole too.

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

/// How much of the tombstone retention is set aside for reading the log, and for the skew of clocks.
fn time_to_read(retention: Duration) -> Duration {
    retention / 4
}
