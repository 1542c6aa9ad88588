//! Creates topics and partitions within what a cluster's policy allows.

use std::sync::atomic::Ordering;
use std::time::Duration;

use rdkafka::error::RDKafkaErrorCode as Code;
use shardgate_api::{Error, Result, without_deadline};
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::{AdminClient, Purpose, TIMEOUT, TopicSpec};
use crate::Connection;
use crate::errors::{Acl, classify};
use crate::native::topics::NewTopic;
use crate::native::{self, Answer, Refusal};

pub(crate) const DEFAULT_REPLICAS: i32 = 3;

/// A throttled request is repeated at this interval, and reported after `THROTTLED_FOR`.
const THROTTLE_PAUSE: Duration = Duration::from_millis(500);
const THROTTLED_FOR: Duration = Duration::from_secs(10);

impl Connection {
    /// Creates a topic, unless someone else was quicker.
    pub(crate) async fn create_topic(&self, spec: &TopicSpec) -> Result<()> {
        let (request, concession) = self.negotiate(spec, false).await?;
        info!(topic = spec.name, replication = request.replicas, "created a topic");
        if let Some(concession) = concession {
            warn!(topic = spec.name, "{concession}");
        }
        Ok(())
    }

    /// Asks whether the topic could be created. Returns what the user should know of it.
    pub(crate) async fn try_creating_topic(&self, spec: &TopicSpec) -> Result<Option<String>> {
        Ok(self.negotiate(spec, true).await?.1)
    }

    /// Returns the request that the cluster accepted, and a warning if the topic is smaller than wanted.
    async fn negotiate(
        &self,
        spec: &TopicSpec,
        is_dry_run: bool,
    ) -> Result<(NewTopic, Option<String>)> {
        let shared = &self.shared.admin;
        let _alone = without_deadline(shared.changing_topics.lock()).await;
        let mut configs = spec.configs(!shared.refuses_tuning.load(Ordering::Relaxed)).into_iter();
        let mut request = NewTopic {
            name: spec.name.clone(),
            partitions: spec.partitions,
            replicas: spec.replication_factor.or(Some(DEFAULT_REPLICAS)),
            config: configs.next().unwrap_or_default(),
            is_dry_run,
        };
        let (mut fewest_replicas, mut refused_config) = (spec.replication_factor, None);
        loop {
            let refusal = match self.send_creation(&request).await? {
                Err(refusal) if refusal.code != Code::TopicAlreadyExists => refusal,
                _ => break,
            };
            match refusal.code {
                Code::InvalidReplicationFactor => {
                    if fewest_replicas.is_none() {
                        fewest_replicas = Some(self.fewest_replicas(&request).await?);
                    }
                    if request.replicas <= fewest_replicas {
                        return Err(refused_topic(spec, refusal));
                    }
                    request.replicas = request.replicas.map(|replicas| replicas - 1);
                }
                Code::PolicyViolation | Code::InvalidConfig | Code::InvalidRequest => {
                    let Some(plainer) = configs.next() else {
                        return Err(refused_topic(spec, refusal));
                    };
                    request.config = plainer;
                    refused_config.get_or_insert(refusal);
                }
                _ => return Err(refused_topic(spec, refusal)),
            }
        }
        if refused_config.is_some() && spec.purpose == Purpose::Compacted {
            shared.refuses_tuning.store(true, Ordering::Relaxed);
        }
        let concession = spec.wanted_limit.zip(refused_config).map(|(limit, refusal)| {
            format!(
                "the source's largest records need max.message.bytes={limit}, but {}. The topic \
                 gets a lower limit, and a record above that is rejected",
                quoted(&refusal)
            )
        });
        Ok((request, concession))
    }

    /// How far below [`DEFAULT_REPLICAS`] a topic may go in a cluster that has no room for as many.
    ///
    /// A cluster with ZooKeeper counts only the brokers that are up, so it refuses 3 replicas while
    /// one of 3 brokers restarts. Its own settings tell that case from a cluster that is small.
    async fn fewest_replicas(&self, request: &NewTopic) -> Result<i32> {
        let ask = |admin: &AdminClient, brokers: &[i32]| {
            native::topics::broker_settings(admin, brokers[0], TIMEOUT)
        };
        let settings = match self.ask(ask).await? {
            Err(refusal) if refusal.code == Code::OperationTimedOut => {
                return Err(classify("read the brokers' settings", &refusal.into(), &[]));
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
        // We may not read the settings, but can ask whether the default replication is possible now.
        let probe = NewTopic { replicas: None, is_dry_run: true, ..request.clone() };
        Ok(match self.send_creation(&probe).await? {
            Err(Refusal {
                code: Code::InvalidReplicationFactor | Code::OperationTimedOut, ..
            }) => DEFAULT_REPLICAS,
            _ => 1,
        })
    }

    /// Raises the number of a topic's partitions to `total`, unless someone else was quicker.
    pub(super) async fn add_partitions(&self, spec: &TopicSpec, total: usize) -> Result<()> {
        let _alone = without_deadline(self.shared.admin.changing_topics.lock()).await;
        let name = spec.name.clone();
        let add = move |admin: &AdminClient, _: &[i32]| {
            native::topics::add_partitions(admin, &name, total, TIMEOUT)
        };
        match self.while_throttled(add).await? {
            Err(refusal) if refusal.code != Code::InvalidPartitions => {
                Err(refused(&format!("add partitions to {}", spec.name), "Alter", spec, refusal))
            }
            _ => Ok(()),
        }
    }

    async fn send_creation(&self, request: &NewTopic) -> Result<Answer<()>> {
        let request = request.clone();
        self.while_throttled(move |admin, _| native::topics::create(admin, &request, TIMEOUT)).await
    }

    async fn while_throttled(
        &self,
        call: impl Fn(&AdminClient, &[i32]) -> Answer<()> + Clone + Send + 'static,
    ) -> Result<Answer<()>> {
        let deadline = Instant::now() + THROTTLED_FOR;
        loop {
            match self.ask(call.clone()).await? {
                Err(Refusal { code: Code::ThrottlingQuotaExceeded, .. })
                    if Instant::now() < deadline => {}
                answer => return Ok(answer),
            }
            sleep(THROTTLE_PAUSE).await;
        }
    }
}

fn refused_topic(spec: &TopicSpec, refusal: Refusal) -> Error {
    refused(&format!("create the missing topic {}", spec.name), "Create", spec, refusal)
}

fn refused(action: &str, operation: &'static str, spec: &TopicSpec, refusal: Refusal) -> Error {
    let message = format!("cannot {action}: {}. {}", quoted(&refusal), spec.advice());
    match refusal.code {
        Code::InvalidConfig | Code::InvalidPartitions | Code::InvalidRequest => {
            Error::fail(message)
        }
        Code::InvalidReplicationFactor if spec.replication_factor.is_some() => Error::fail(message),
        // A broker comes back, and a quota is freed, without a change to the pipeline.
        Code::InvalidReplicationFactor => Error::retry(message),
        Code::PolicyViolation | Code::ThrottlingQuotaExceeded => Error::retry(format!(
            "{message}. If a quota of partitions is used up, {}",
            spec.quota_advice()
        )),
        Code::TopicAuthorizationFailed | Code::InvalidTopic => {
            classify(action, &refusal.into(), &[Acl::Topic(operation, &spec.name)])
        }
        _ if refusal.words.is_some() => Error::retry(message),
        _ => classify(action, &refusal.into(), &[]),
    }
}

fn quoted(Refusal { code, words }: &Refusal) -> String {
    match words {
        Some(words) => format!("the broker says \"{}\" ({code:?})", words.trim()),
        None => format!("the broker answers {code}"),
    }
}
