//! Puts a deadline on every call to a pipeline's sink and store, by wrapping their traits.
//!
//! A call that is given up fails with a retriable error, so the task recovers as after any other.
//! The call may still complete later, on a thread or a server. G1 holds then as it does for a frozen
//! worker: the next claim fences the old transaction, and a sink must allow `publish` to be repeated.

// A method that is added to a trait must be forwarded, even if it has a default.
#![deny(clippy::missing_trait_methods)]

mod limits;
mod sink;
mod store;

use std::sync::Arc;

use shardgate_api::{AnySink, Checklist, Result};

use self::limits::Limits;
use crate::Pipeline;

impl Pipeline {
    /// Gives every call to the sink and the store a deadline.
    #[must_use]
    pub fn with_deadlines(mut self) -> Self {
        let limits = Arc::new(Limits::default());
        self.store = Arc::new(Timed::new(self.store, &limits));
        self.sink = match self.sink {
            AnySink::Separate(sink) => AnySink::Separate(Arc::new(Timed::new(sink, &limits))),
            AnySink::Transactional(sink) => {
                AnySink::Transactional(Arc::new(Timed::new(sink, &limits)))
            }
        };
        self
    }
}

/// A sink, a store, or an object that they have returned, with deadlines on its calls.
struct Timed<T> {
    inner: T,
    limits: Arc<Limits>,
}

impl<T> Timed<T> {
    fn new(inner: T, limits: &Arc<Limits>) -> Self {
        Self { inner, limits: Arc::clone(limits) }
    }
}

/// Adds a failure to `list` if a connector's check was given up.
fn note_unfinished_check(list: &mut Checklist, outcome: Result<()>) {
    if outcome.is_err() {
        list.tried("finish the check", outcome);
    }
}
