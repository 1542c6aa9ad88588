//! Transforms and predicates, which change or filter records between the source and the sink.

pub mod work;

use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::{Error, Need, Payload, Record, Result};

/// Maps one record to zero, one or many records.
///
/// # Concurrency and state
///
/// All splits share one transform, and call it concurrently. Each split passes its records in
/// order. After a recovery, the records since the last commit are passed again. So keep no state in
/// `self`, and put anything that must be remembered into the [`Scope`].
///
/// Calls must not block. A call that needs data from the network uses [`Scope::wait_for`], and may
/// cache that data in `self`.
///
/// Calls run outside the I/O threads, and cannot be cancelled. If a call's work can far exceed the
/// size of its record, the call must bound that work and report it with [`work::spend`].
///
/// # Errors
///
/// [`Error::reject`] sends the record to the dead-letter queue, and undoes the record's changes to
/// the state of every transform. Any other error, or a panic, stops the task before the record.
pub trait Transform: Send + Sync + 'static {
    /// Changes `record` in place or drops it, and may emit other records first. Called for one
    /// record of a split at a time, in order.
    fn apply(&self, record: &mut Record<Payload>, scope: &mut dyn Scope) -> Result<Verdict>;

    /// Whether the transform uses state. Only a stateful transform may call [`Scope::put`].
    fn is_stateful(&self) -> bool {
        false
    }

    /// Whether the same records, read again later, give the same output. That is not so for a
    /// transform that reads the worker's clock. `shardgate verify` gives no verdict if this is false.
    fn is_repeatable(&self) -> bool {
        !self.is_stateful()
    }

    /// Whether the transform removes data that must not appear in a dead letter. If a later step
    /// rejects the record, the dead letter holds this transform's output, and is replayed from that
    /// point.
    fn redacts(&self) -> bool {
        false
    }

    /// Called when the timer of the entry at `key` is due. The timer has already been cleared. By
    /// default, the entry is removed.
    ///
    /// Never called while the split has a record in the transforms. Any error stops the task.
    fn on_timer(&self, key: &str, scope: &mut dyn Scope) -> Result<()> {
        scope.remove(key);
        Ok(())
    }

    /// Called for each entry that has a timer once the split has no more records, and again after a
    /// recovery.
    ///
    /// Emit and remove whatever is waiting to be sent. The remaining entries are copied, with their
    /// timers, to *each* of the split's children. Any error stops the task.
    fn drain(&self, key: &str, scope: &mut dyn Scope) -> Result<()> {
        let _ = (key, scope);
        Ok(())
    }

    /// For `shardgate check`: returns a test of the service that the transform would call for a
    /// record of `topic`, if there is such a service. The test must change nothing. `topic` is
    /// `None` if it is not known in advance.
    fn check(&self, topic: Option<&str>) -> Option<Fetch> {
        let _ = topic;
        None
    }

    /// Lists the required permissions for `shardgate resources`. Must not connect.
    fn needs(&self) -> Vec<Need> {
        Vec::new()
    }
}

/// What becomes of the record that a [`Transform`] was given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// The record goes to the next step, after any emitted records.
    Keep,
    /// The record is dropped.
    Drop,
}

/// Decides whether a transform sees a record. The rules of [`Transform`] apply.
pub trait Predicate: Send + Sync + 'static {
    /// Tests `record`. The record is mutable only so that its parsed value can be cached.
    fn test(&self, record: &mut Record<Payload>) -> Result<bool>;

    /// See [`Transform::is_repeatable`].
    fn is_repeatable(&self) -> bool {
        true
    }
}

/// One transform's state in one split, and its way to emit records. The runtime implements this
/// trait.
///
/// A state change is committed in the same transaction as the output of the call that made it.
pub trait Scope {
    /// Passes a new record to the next transform. If a later transform rejects the new record, only
    /// that record becomes a dead letter. Rejects the input record once more than 32 MiB have been
    /// produced from it.
    fn emit(&mut self, record: Record<Payload>) -> Result<()>;

    /// A timer that is due `delay` from now on `clock`.
    fn timer(&self, clock: Clock, delay: Duration) -> Timer;

    /// The value of the entry at `key`, and its timer.
    fn get(&self, key: &str) -> Option<(&[u8], Option<Timer>)>;

    /// Sets an entry's value and its timer. Rejects a key over 1 KiB or a value over 512 KiB. Later
    /// versions of the transform must still be able to read the value.
    fn put(&mut self, key: &str, value: &[u8], timer: Option<Timer>) -> Result<()>;

    /// Removes an entry and its timer.
    fn remove(&mut self, key: &str);

    /// Postpones the current call until `fetch` has completed. The transform must return the error
    /// that this method returns.
    ///
    /// The runtime then undoes everything that the record or timer has done, and pauses the split.
    /// After the fetch it repeats the call, up to 1,000 times. If `fetch` fails with
    /// [`Error::retry`], the task restarts. Any other error stops the task.
    #[must_use]
    fn wait_for(&mut self, fetch: Fetch) -> Error;

    /// When the split's latest batch was read. Use this to decide whether a cached response is
    /// fresh enough. A request made after this time sees everything that the record's producer had
    /// registered with the service. An earlier request may not.
    fn read_at(&self) -> Instant;

    /// The name of the stream or topic that the split belongs to, if there is one. In contrast,
    /// [`Record::topic`] is the record's destination.
    fn source_name(&self) -> Option<&Arc<str>> {
        None
    }
}

/// The future that [`Scope::wait_for`] awaits. It must enforce its own deadline, and may be
/// cancelled.
pub type Fetch = Pin<Box<dyn Future<Output = Result<()>> + Send>>;

/// The clock that a [`Timer`] runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Clock {
    /// The worker's clock.
    Wall,
    /// The latest timestamp that the source gave a record of the split. This clock stands still
    /// while the split is idle or the task is down, so a backlog is processed as it would have been
    /// live. For records without a timestamp, it continues from the stored state at the rate of the
    /// worker's clock.
    Source,
}

/// When [`Transform::on_timer`] is called for an entry. It is stored with the entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Timer {
    /// The clock.
    pub clock: Clock,
    /// Milliseconds since the Unix epoch.
    pub at: i64,
}

impl Timer {
    /// A timer from its parts.
    pub fn new(clock: Clock, at: i64) -> Self {
        Self { clock, at }
    }
}
