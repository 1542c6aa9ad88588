//! Creates topics and reads their settings, where the cluster allows it.

use std::collections::BTreeMap;
use std::time::Duration;

use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, ResourceSpecifier, TopicReplication};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};

use shardgate_api::{Error, Result};
use tracing::info;

use crate::Connection;
use crate::context::Callbacks;
use crate::errors::classify;
use crate::metadata::{self, Presence};

const TIMEOUT: Duration = Duration::from_secs(5);

/// A topic, and how to create it if it is missing.
#[derive(Clone, Debug)]
pub struct TopicSpec {
    /// Its name.
    pub name: String,
    /// Default: the brokers' `num.partitions`.
    pub partitions: Option<i32>,
    /// Default: 3, or the number of brokers if that is lower.
    pub replication_factor: Option<i32>,
    /// Its settings.
    pub config: BTreeMap<String, String>,
}

/// The settings of an existing topic that matter to us.
#[derive(Clone, Debug)]
pub struct TopicSettings {
    /// Its `max.message.bytes`.
    pub max_message_bytes: usize,
    /// Its `cleanup.policy`.
    pub cleanup_policy: String,
}

/// A short-lived admin client.
pub struct Admin {
    connection: Connection,
    /// `None` only while being dropped.
    client: Option<AdminClient<Callbacks>>,
}

impl Admin {
    /// Makes a client, which connects on first use.
    pub fn new(connection: &Connection) -> Result<Self> {
        let client = connection.client_config().create_with_context(Callbacks::default());
        let client = client.map_err(|error| classify("make a Kafka client", &error))?;
        Ok(Self { connection: connection.clone(), client: Some(client) })
    }

    /// Creates the topic unless it exists. Returns its settings, unless we may not read them.
    pub async fn ensure(&self, topic: &TopicSpec) -> Result<Option<TopicSettings>> {
        let presence = self.presence(&topic.name).await?;
        // Any broker can describe a topic, or say at once that it will not. Left to itself, the
        // client waits for a controller, which not every cluster names.
        let broker = fastrand::choice(&presence.brokers).copied();
        if presence.exists {
            return self.describe(&topic.name, broker).await;
        }
        self.create(topic, presence.brokers.len()).await?;
        // Until a broker has heard of the topic, describing it looks the same as being denied.
        for _ in 0..20 {
            if let Some(settings) = self.describe(&topic.name, broker).await? {
                return Ok(Some(settings));
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Ok(None)
    }

    fn client(&self) -> &AdminClient<Callbacks> {
        self.client.as_ref().expect("the client is taken only on drop")
    }

    async fn presence(&self, topic: &str) -> Result<Presence> {
        let (config, topic) = (self.connection.client_config(), topic.to_owned());
        let ask = move || metadata::look_up(&metadata::producer(&config)?, &config, &topic);
        tokio::task::spawn_blocking(ask).await.map_err(Error::retry)?
    }

    async fn create(&self, topic: &TopicSpec, brokers: usize) -> Result<()> {
        let replication = topic.replication_factor.unwrap_or(brokers.clamp(1, 3) as i32);
        let new = NewTopic::new(
            &topic.name,
            topic.partitions.unwrap_or(-1),
            TopicReplication::Fixed(replication),
        );
        let new = topic.config.iter().fold(new, |new, (name, value)| new.set(name, value));
        let created = self.client().create_topics([&new], &options()).await;
        let error = match created.map(|mut results| results.pop()) {
            Ok(Some(Err((_, Code::TopicAlreadyExists)))) => return Ok(()),
            Ok(Some(Err((_, code)))) => KafkaError::AdminOp(code),
            Err(error) => error,
            Ok(_) => {
                info!(topic = topic.name, replication, "created a topic");
                return Ok(());
            }
        };
        if is_not_allowed(&error) {
            return Err(Error::retry(format!(
                "the topic {} does not exist, and we may not create it: {error}",
                topic.name
            )));
        }
        Err(classify(format_args!("create the topic {}", topic.name), &error))
    }

    async fn describe(&self, topic: &str, broker: Option<i32>) -> Result<Option<TopicSettings>> {
        let resource = ResourceSpecifier::Topic(topic);
        let described =
            match self.client().describe_configs([&resource], &options().broker_id(broker)).await {
                Ok(mut results) => results.pop().and_then(|result| result.ok()),
                Err(error) if is_not_allowed(&error) => None,
                Err(error) => {
                    return Err(classify(format_args!("describe the topic {topic}"), &error));
                }
            };
        // A denied topic comes back without entries.
        Ok(described.and_then(|described| {
            let value = |name| described.get(name)?.value.clone();
            Some(TopicSettings {
                max_message_bytes: value("max.message.bytes")?.parse().ok()?,
                cleanup_policy: value("cleanup.policy")?,
            })
        }))
    }
}

impl Drop for Admin {
    fn drop(&mut self) {
        let client = self.client.take();
        // If no thread can be had, the client is dropped here, which only blocks for a moment.
        let _ = std::thread::Builder::new().spawn(move || drop(client));
    }
}

fn options() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(TIMEOUT)).operation_timeout(Some(TIMEOUT))
}

fn is_not_allowed(error: &KafkaError) -> bool {
    matches!(
        error,
        KafkaError::AdminOp(
            Code::TopicAuthorizationFailed
                | Code::ClusterAuthorizationFailed
                | Code::UnsupportedFeature
        )
    )
}
