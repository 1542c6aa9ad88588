//! A type-erased sink, so that the runtime needs no generics.

use std::sync::Arc;
use std::time::Duration;

use crate::{Delivery, Sink, TransactionalSink};

/// A sink of either kind.
#[derive(Clone)]
#[doc(hidden)]
pub enum AnySink {
    /// A sink that also stores the checkpoints.
    Transactional(Arc<dyn TransactionalSink>),
    /// A sink that needs a separate checkpoint store.
    Separate(Arc<dyn Sink>),
}

impl AnySink {
    /// The sink's delivery guarantee.
    pub fn delivery(&self) -> Delivery {
        match self {
            Self::Transactional(_) => Delivery::ExactlyOnce,
            Self::Separate(sink) => sink.delivery(),
        }
    }

    /// The commit interval of a pipeline that sets none.
    pub fn default_commit_interval(&self) -> Duration {
        match self {
            Self::Transactional(sink) => sink.default_commit_interval(),
            Self::Separate(sink) => sink.default_commit_interval(),
        }
    }
}
