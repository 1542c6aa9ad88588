//! The topics that a sink writes to: each is created or checked once, and its size limit kept.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use shardgate_api::{Error, Result};
use shardgate_kafka::{Admin, Connection, TopicSpec};
use tokio::time::Instant;
use tracing::warn;

/// All splits that wait for one topic share a failure for this long.
const FAILURE_LASTS: Duration = Duration::from_secs(2);

pub(crate) struct Topics {
    connection: Connection,
    may_create: bool,
    /// How to create one. Its name does not count.
    spec: TopicSpec,
    /// The `max.message.bytes` of a topic whose settings we may not read.
    assumed_limit: usize,
    limits: Mutex<BTreeMap<Arc<str>, usize>>,
    /// Held while a topic is prepared, which takes two clients and their threads.
    failures: tokio::sync::Mutex<BTreeMap<Arc<str>, (Instant, Error)>>,
}

impl Topics {
    pub(crate) fn new(
        connection: Connection,
        may_create: bool,
        spec: TopicSpec,
        assumed_limit: usize,
    ) -> Self {
        let (limits, failures) = Default::default();
        Self { connection, may_create, spec, assumed_limit, limits, failures }
    }

    pub(crate) async fn admin(&self) -> Result<Admin> {
        Admin::new(&self.connection, self.may_create).await
    }

    /// The lowest limit of the topics prepared so far.
    pub(crate) fn lowest_limit(&self) -> Option<usize> {
        self.limits().values().copied().min()
    }

    /// Makes sure that `topic` has existed, and returns its `max.message.bytes`.
    pub(crate) async fn prepare(&self, topic: &Arc<str>) -> Result<usize> {
        let known = || self.limits().get(topic).copied();
        if let Some(limit) = known() {
            return Ok(limit);
        }
        let mut failures = self.failures.lock().await;
        failures.retain(|_, (at, _)| at.elapsed() < FAILURE_LASTS);
        match (known(), failures.get(topic)) {
            (Some(limit), _) => return Ok(limit),
            (None, Some((_, error))) => return Err(error.clone()),
            (None, None) => {}
        }
        let limit = Box::pin(self.ensure(topic)).await.inspect_err(|error| {
            failures.insert(Arc::clone(topic), (Instant::now(), error.clone()));
        })?;
        self.limits().insert(Arc::clone(topic), limit);
        Ok(limit)
    }

    async fn ensure(&self, topic: &str) -> Result<usize> {
        let spec = TopicSpec { name: topic.to_owned(), ..self.spec.clone() };
        let Some(settings) = self.admin().await?.ensure(&spec).await? else {
            warn!(
                topic,
                max_message_bytes = self.assumed_limit,
                "may not read the topic's settings without the ACL DescribeConfigs on it; taking \
                 its limit from `sink.max_message_bytes`"
            );
            return Ok(self.assumed_limit);
        };
        Ok(settings.max_message_bytes)
    }

    fn limits(&self) -> MutexGuard<'_, BTreeMap<Arc<str>, usize>> {
        self.limits.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
