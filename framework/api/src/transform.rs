//! What happens to records between source and sink.

use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::{Error, Payload, Record, Result};

/// Maps one record to none, one or many.
///
/// All splits share one transform and call it concurrently, each with its records in order. After a
/// recovery, records since the last commit come again. So keep nothing in `self`: what must be
/// remembered goes into the [`Scope`]. Calls must not block: one that lacks something from the
/// network uses [`Scope::wait_for`], and may cache that in `self`. Calls run off the I/O threads
/// and cannot be interrupted. A call whose work can far exceed the size of its record must bound
/// that work, and report it with [`work::spend`](crate::work::spend).
///
/// [`Error::reject`] sets the record aside, and undoes what it did to the
/// state of every transform. Any other error, and a panic, stops the task before the record.
pub trait Transform: Send + Sync + 'static {
    /// Changes `record` in place, or drops it, perhaps after emitting others.
    fn apply(&self, record: &mut Record<Payload>, scope: &mut dyn Scope) -> Result<Verdict>;

    /// Whether it uses state. Only then may it call [`Scope::put`].
    fn is_stateful(&self) -> bool {
        false
    }

    /// Whether it removes what no dead letter may hold. A record that is rejected after it is then stored
    /// as it left this transform, and is replayed from there.
    fn redacts(&self) -> bool {
        false
    }

    /// The timer of the entry at `key` is due, and has been cleared. By default the entry expires.
    /// Never called while the split has a record in the transforms. Any error stops the task.
    fn on_timer(&self, key: &str, scope: &mut dyn Scope) -> Result<()> {
        scope.remove(key);
        Ok(())
    }

    /// The split has no more records. Called for each entry that has a timer, and again after a
    /// recovery. Emit and remove what is waiting to be sent: entries that remain are copied, with
    /// their timers, to *each* of the split's children. Any error stops the task.
    fn drain(&self, key: &str, scope: &mut dyn Scope) -> Result<()> {
        let _ = (key, scope);
        Ok(())
    }

    /// For `shardgate check`: tries the service that it would ask about a record of `topic`, if it
    /// has one, and changes nothing there. `None` is a topic that is not known beforehand.
    fn check(&self, topic: Option<&str>) -> Option<Fetch> {
        let _ = topic;
        None
    }
}

/// What becomes of the record that a [`Transform`] was given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// It goes on, after any that were emitted.
    Keep,
    /// It ends here.
    Drop,
}

/// Decides whether a transform sees a record. The rules of [`Transform`] apply.
pub trait Predicate: Send + Sync + 'static {
    /// Tests `record`. It is mutable only so that its value is parsed once.
    fn test(&self, record: &mut Record<Payload>) -> Result<bool>;
}

/// One transform's state in one split, and its way to emit records. The runtime implements it.
///
/// State is committed in the transaction that holds the output of the same call.
pub trait Scope {
    /// Hands a new record to the next transform. If a later one rejects it, it becomes a dead letter
    /// by itself. Rejects the input once more than 32 MiB were made of it.
    fn emit(&mut self, record: Record<Payload>) -> Result<()>;

    /// A timer that is due `delay` from now on `clock`.
    fn timer(&self, clock: Clock, delay: Duration) -> Timer;

    /// The value of the entry at `key`, and its timer.
    fn get(&self, key: &str) -> Option<(&[u8], Option<Timer>)>;

    /// Sets an entry's value and its timer. Rejects a key over 1 KiB or a value over 512 KiB.
    /// Later versions of the transform must still read the value.
    fn put(&mut self, key: &str, value: &[u8], timer: Option<Timer>) -> Result<()>;

    /// Removes an entry and its timer.
    fn remove(&mut self, key: &str);

    /// Puts the call off until `fetch` is done. Return the error that this gives: all that the
    /// record or timer has done is then undone, and it comes again, up to 1,000 times. The split
    /// waits meanwhile. If `fetch` fails with [`Error::retry`] the task restarts, and with any
    /// other error it stops.
    #[must_use]
    fn wait_for(&mut self, fetch: Fetch) -> Error;

    /// When the split's latest batch was read. A service that was asked after that already knew
    /// whatever the record's writer had told it. One that was asked before may not have.
    fn read_at(&self) -> Instant;

    /// The name of the stream or topic that the split belongs to, if there is one. A record's own
    /// topic says where it goes.
    fn source_name(&self) -> Option<&Arc<str>> {
        None
    }
}

/// What [`Scope::wait_for`] awaits. It must end within a deadline of its own, and may be cancelled.
pub type Fetch = Pin<Box<dyn Future<Output = Result<()>> + Send>>;

/// What a [`Timer`] runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Clock {
    /// The worker's clock.
    Wall,
    /// The latest timestamp that the source gave a record of the split. It stands still while the
    /// split is idle or the task is down, so a backlog is treated as it would have been live. For records
    /// without a timestamp it goes on from the stored state, at the pace of the worker's clock.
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
