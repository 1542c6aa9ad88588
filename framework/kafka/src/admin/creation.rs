//! Creates topics and partitions, and falls back to settings that the cluster's policy allows.

use std::sync::atomic::Ordering;
use std::time::Duration;

use rdkafka::error::RDKafkaErrorCode as Code;
use shardgate_api::{Error, Result, without_deadline};
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::{AdminClient, Purpose, TIMEOUT, TopicSpec};
use crate::Connection;
use crate::client::errors::{Acl, classify};
use crate::client::ffi::topics::NewTopic;
use crate::client::ffi::{self, AdminError, AdminResult};

pub(crate) const DEFAULT_REPLICAS: i32 = 3;

/// A throttled request is retried at this interval, and fails after `THROTTLED_FOR`.
const THROTTLE_PAUSE: Duration = Duration::from_millis(500);
const THROTTLED_FOR: Duration = Duration::from_secs(10);

impl Connection {
    /// Creates a topic. It is not an error if another client has just created it.
    pub(crate) async fn create_topic(&self, spec: &TopicSpec) -> Result<()> {
        let (request, size_warning) = self.negotiate(spec, false).await?;
        info!(topic = spec.name, replication = request.replicas, "created a topic");
        if let Some(size_warning) = size_warning {
            warn!(topic = spec.name, "{size_warning}");
        }
        Ok(())
    }

    /// Checks with a dry run that the topic can be created. Returns a warning if its size limit
    /// would be too low.
    pub(crate) async fn try_creating_topic(&self, spec: &TopicSpec) -> Result<Option<String>> {
        Ok(self.negotiate(spec, true).await?.1)
    }

    /// Retries with fewer replicas or fewer optional settings until the cluster accepts the topic.
    /// Returns the accepted request, and a warning if the topic's size limit is lower than wanted.
    async fn negotiate(
        &self,
        spec: &TopicSpec,
        is_dry_run: bool,
    ) -> Result<(NewTopic, Option<String>)> {
        let state = &self.pool.admin;
        let _guard = without_deadline(state.changing_topics.lock()).await;
        let mut configs = spec.configs(!state.refuses_tuning.load(Ordering::Relaxed)).into_iter();
        let mut request = NewTopic {
            name: spec.name.clone(),
            partitions: spec.partitions,
            replicas: spec.replication_factor.or(Some(DEFAULT_REPLICAS)),
            config: configs.next().unwrap_or_default(),
            is_dry_run,
        };
        let (mut min_replicas, mut refused_config) = (spec.replication_factor, None);
        loop {
            let error = match self.send_creation(&request).await? {
                Err(error) if error.code != Code::TopicAlreadyExists => error,
                _ => break,
            };
            match error.code {
                Code::InvalidReplicationFactor => {
                    if min_replicas.is_none() {
                        min_replicas = Some(self.min_replicas(&request).await?);
                    }
                    if request.replicas <= min_replicas {
                        return Err(refused_topic(spec, error));
                    }
                    request.replicas = request.replicas.map(|replicas| replicas - 1);
                }
                Code::PolicyViolation | Code::InvalidConfig | Code::InvalidRequest => {
                    let Some(plainer) = configs.next() else {
                        return Err(refused_topic(spec, error));
                    };
                    request.config = plainer;
                    refused_config.get_or_insert(error);
                }
                _ => return Err(refused_topic(spec, error)),
            }
        }
        if refused_config.is_some() && spec.purpose == Purpose::Compacted {
            state.refuses_tuning.store(true, Ordering::Relaxed);
        }
        let size_warning = spec.wanted_limit.zip(refused_config).map(|(limit, error)| {
            format!(
                "the source's largest records need max.message.bytes={limit}, but {}. The topic \
                 gets a lower limit, and a record above that is rejected",
                quoted(&error)
            )
        });
        Ok((request, size_warning))
    }

    /// Returns the lowest replication factor to accept when the cluster refuses
    /// [`DEFAULT_REPLICAS`].
    ///
    /// A ZooKeeper cluster counts only live brokers, so it refuses 3 replicas while one of 3
    /// brokers restarts. The brokers' settings distinguish that case from a small cluster.
    async fn min_replicas(&self, request: &NewTopic) -> Result<i32> {
        let call = |admin: &AdminClient, brokers: &[i32]| {
            ffi::topics::broker_settings(admin, brokers[0], TIMEOUT)
        };
        let settings = match self.call_admin(call).await? {
            Err(error) if error.code == Code::OperationTimedOut => {
                return Err(classify("read the brokers' settings", &error.into(), &[]));
            }
            settings => settings.unwrap_or_default(),
        };
        let configured = ["default.replication.factor", "transaction.state.log.replication.factor"]
            .into_iter()
            .filter_map(|name| settings.get(name)?.value.parse::<i32>().ok())
            .max();
        if let Some(configured) = configured {
            return Ok(configured.max(1));
        }
        // The settings are not readable, so check whether the default replication factor works
        // right now.
        let probe = NewTopic { replicas: None, is_dry_run: true, ..request.clone() };
        Ok(match self.send_creation(&probe).await? {
            Err(AdminError {
                code: Code::InvalidReplicationFactor | Code::OperationTimedOut,
                ..
            }) => DEFAULT_REPLICAS,
            _ => 1,
        })
    }

    /// Raises a topic's partition count to `total`. It is not an error if another client has just
    /// done so.
    pub(super) async fn add_partitions(&self, spec: &TopicSpec, total: usize) -> Result<()> {
        let _guard = without_deadline(self.pool.admin.changing_topics.lock()).await;
        let name = spec.name.clone();
        let add = move |admin: &AdminClient, _: &[i32]| {
            ffi::topics::add_partitions(admin, &name, total, TIMEOUT)
        };
        match self.while_throttled(add).await? {
            Err(error) if error.code != Code::InvalidPartitions => {
                Err(refused(&format!("add partitions to {}", spec.name), "Alter", spec, error))
            }
            _ => Ok(()),
        }
    }

    async fn send_creation(&self, request: &NewTopic) -> Result<AdminResult<()>> {
        let request = request.clone();
        self.while_throttled(move |admin, _| ffi::topics::create(admin, &request, TIMEOUT)).await
    }

    async fn while_throttled(
        &self,
        call: impl Fn(&AdminClient, &[i32]) -> AdminResult<()> + Clone + Send + 'static,
    ) -> Result<AdminResult<()>> {
        let deadline = Instant::now() + THROTTLED_FOR;
        loop {
            match self.call_admin(call.clone()).await? {
                Err(AdminError { code: Code::ThrottlingQuotaExceeded, .. })
                    if Instant::now() < deadline => {}
                response => return Ok(response),
            }
            sleep(THROTTLE_PAUSE).await;
        }
    }
}

fn refused_topic(spec: &TopicSpec, error: AdminError) -> Error {
    refused(&format!("create the missing topic {}", spec.name), "Create", spec, error)
}

fn refused(action: &str, operation: &'static str, spec: &TopicSpec, error: AdminError) -> Error {
    let message = format!("cannot {action}: {}. {}", quoted(&error), spec.advice());
    match error.code {
        Code::InvalidConfig | Code::InvalidPartitions | Code::InvalidRequest => {
            Error::fail(message)
        }
        Code::InvalidReplicationFactor if spec.replication_factor.is_some() => Error::fail(message),
        // Retry, because a broker can return or a quota can be freed without a change to the
        // pipeline.
        Code::InvalidReplicationFactor => Error::retry(message),
        Code::PolicyViolation | Code::ThrottlingQuotaExceeded => Error::retry(format!(
            "{message}. If a quota of partitions is used up, {}",
            spec.quota_advice()
        )),
        Code::TopicAuthorizationFailed | Code::InvalidTopic => {
            classify(action, &error.into(), &[Acl::Topic(operation, &spec.name)])
        }
        _ if error.message.is_some() => Error::retry(message),
        _ => classify(action, &error.into(), &[]),
    }
}

fn quoted(AdminError { code, message }: &AdminError) -> String {
    match message {
        Some(message) => format!("the broker says \"{}\" ({code:?})", message.trim()),
        None => format!("the broker returns the error {code}"),
    }
}
