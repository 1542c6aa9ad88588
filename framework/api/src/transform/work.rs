//! Counts the work that transforms do for one record.
//!
//! The runtime rejects a source record once the transforms have spent more than [`MAX_STEPS`] on it
//! and on all records derived from it. Work is counted instead of timed, so a slow or frozen worker
//! rejects no extra records, and a retry has the same result.

use std::cell::Cell;

/// The maximum number of steps for one source record. A step is about 50 ns in an optimized build.
pub const MAX_STEPS: u64 = 128_000_000;

/// Each record that a transform emits raises [`MAX_STEPS`] by this much.
pub const STEPS_PER_EMITTED_RECORD: u64 = 2_000;

/// Producing this many bytes counts as one step, which includes parsing them later.
const BYTES_PER_STEP: usize = 8;

thread_local! {
    static SPENT: Cell<u64> = const { Cell::new(0) };
}

/// Reports work of the current call to a transform or predicate, from the thread of that call.
///
/// The runtime checks the total between calls, so each call must also bound its own work.
#[inline]
pub fn spend(steps: usize) {
    SPENT.set(SPENT.get().wrapping_add(steps as u64));
}

/// Like [`spend`], for a call that has produced `bytes`, for example by decompressing.
#[inline]
pub fn spend_on_bytes(bytes: usize) {
    spend(bytes / BYTES_PER_STEP);
}

/// The steps that this thread has spent so far. The count wraps around.
#[doc(hidden)]
#[inline]
pub fn spent() -> u64 {
    SPENT.get()
}
