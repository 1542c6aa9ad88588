//! A type-erased sink, so that the runtime needs no generics.

use std::sync::Arc;
use std::time::Duration;

use crate::{Delivery, Record, Result, Sink, TransactionalSink};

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

    /// See [`Sink::delivery_details`].
    pub fn delivery_details(&self) -> Option<String> {
        if let Self::Separate(sink) = self { sink.delivery_details() } else { None }
    }

    /// See [`Sink::needs_identity`].
    pub fn needs_identity(&self) -> bool {
        matches!(self, Self::Separate(sink) if sink.needs_identity())
    }

    /// Whether [`replaced_keys`](Self::replaced_keys) can return a key.
    pub fn may_replace(&self) -> bool {
        !matches!(self, Self::Separate(sink) if !sink.replaces_by_key())
    }

    /// Whether rows replace others only when they are published, some time after their commit.
    pub fn replaces_when_published(&self) -> bool {
        matches!(self, Self::Separate(sink) if sink.replaces_by_key() && sink.delivery() == Delivery::ExactlyOnce)
    }

    /// For each record, the key of the row that it would replace.
    pub async fn replaced_keys(&self, records: &[Record]) -> Result<Vec<Option<Vec<u8>>>> {
        match self {
            Self::Transactional(sink) => sink.replaced_keys(records).await,
            Self::Separate(sink) => sink.replaced_keys(records).await,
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
