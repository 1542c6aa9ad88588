//! Kafka as a checkpoint store. Its transactions also take dead letters and records.

use std::sync::Arc;

use shardgate_api::config::ConfigError;
use shardgate_api::{CheckpointStore, Claim, Context, Holder, LetterPlace, Result, async_trait};

use crate::checkpoints::CheckpointTopic;
use crate::topics::{DEFAULT_MAX_MESSAGE_BYTES, Topics, check_not_reserved};
use crate::writer::KafkaWriter;
use crate::{Connection, TopicSpec};

/// What a store knows of the records that its transactions take.
pub struct Output {
    /// The topic of all that name no other, if that is known beforehand.
    pub topic: Option<Arc<str>>,
    /// How to create a topic. Its name does not count.
    pub spec: TopicSpec,
    /// The `max.message.bytes` of a topic whose settings we may not read.
    pub assumed_limit: usize,
}

/// One pipeline's checkpoint topic and dead-letter topic.
pub struct KafkaStore {
    checkpoints: CheckpointTopic,
    topics: Arc<Topics>,
    /// The topics that are known before anything is read.
    fixed_topics: Vec<Arc<str>>,
    has_template: bool,
}

impl KafkaStore {
    /// Connects to nothing. Without `output`, the records go elsewhere.
    pub fn new(
        connection: Connection,
        context: &Context,
        output: Option<Output>,
    ) -> Result<Self, ConfigError> {
        if let Some(topic) = &context.dead_letter_topic {
            check_not_reserved(topic, &context.names)
                .map_err(|error| error.under(LetterPlace::Topic.key()))?;
        }
        let has_template = output.as_ref().is_some_and(|output| output.topic.is_none());
        let Output { topic, spec, assumed_limit } = output.unwrap_or_else(|| Output {
            topic: None,
            spec: TopicSpec::default(),
            assumed_limit: DEFAULT_MAX_MESSAGE_BYTES,
        });
        let topics = Arc::new(Topics::new(connection.clone(), context, spec, assumed_limit));
        Ok(Self {
            checkpoints: CheckpointTopic::new(connection, context)?,
            fixed_topics: topic.into_iter().chain(topics.dead_letters.clone()).collect(),
            topics,
            has_template,
        })
    }

    /// Refuses a name that records may not be written to.
    pub fn check_topic(&self, topic: &str) -> Result<(), ConfigError> {
        self.topics.check_name(topic)
    }

    /// Makes sure that `topic` has existed.
    pub async fn prepare_topic(&self, topic: &Arc<str>) -> Result<()> {
        self.topics.prepare(topic).await.map(drop)
    }
}

#[async_trait]
impl CheckpointStore for KafkaStore {
    async fn set_up(&self) -> Result<()> {
        for topic in &self.fixed_topics {
            self.prepare_topic(topic).await?;
        }
        self.checkpoints.prepare(&self.topics.admin().await?).await
    }

    async fn claim(&self, holder: Holder) -> Result<Claim> {
        let (lowest, highest) = self.topics.size_limits().unwrap_or((usize::MAX, usize::MAX));
        let limits = lowest..=if self.has_template { usize::MAX } else { highest };
        let (transaction, log) = self.checkpoints.claim(holder, &self.fixed_topics, limits).await?;
        Ok(Claim::new(Box::new(KafkaWriter { transaction, topics: Arc::clone(&self.topics) }), log))
    }

    async fn fence(&self, holder: Holder) -> Result<()> {
        self.checkpoints.fence(holder).await
    }

    fn letter_place(&self) -> Option<LetterPlace> {
        Some(LetterPlace::Topic)
    }

    fn fencing_scope(&self) -> String {
        self.checkpoints.id_prefix().to_owned()
    }
}
