//! Kafka as a checkpoint store. Its transactions also take dead letters and records.

use std::sync::Arc;

use shardgate_api::config::ConfigError;
use shardgate_api::{
    Checklist, CheckpointStore, Claim, Context, Error, Holder, LetterPlace, LetterReader, Need,
    Result, async_trait,
};

use crate::checkpoints::CheckpointTopic;
use crate::letters::Letters;
use crate::size::DEFAULT_MAX_MESSAGE_BYTES;
use crate::topics::{Topics, check_not_reserved};
use crate::writer::KafkaWriter;
use crate::{Connection, TopicSpec, Use};

/// What a store knows of the records that its transactions take.
pub struct Output {
    /// The topic of all that name no other, if that is known beforehand.
    pub topic: Option<Arc<str>>,
    /// Otherwise, what the names of those topics begin with.
    pub prefix: String,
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
    /// What the names of the others begin with, if there are any.
    template_prefix: Option<String>,
    connection: Connection,
    context: Context,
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
        let Output { topic, prefix, spec, assumed_limit } = output.unwrap_or_else(|| Output {
            topic: None,
            prefix: String::new(),
            spec: TopicSpec::default(),
            assumed_limit: DEFAULT_MAX_MESSAGE_BYTES,
        });
        let checkpoints = CheckpointTopic::new(connection.clone(), context)?;
        let checkpoint_topic = Arc::clone(&checkpoints.topic);
        let topics = Arc::new(Topics::new(
            connection.clone(),
            context,
            checkpoint_topic,
            spec,
            assumed_limit,
        ));
        Ok(Self {
            checkpoints,
            fixed_topics: topic.into_iter().chain(topics.dead_letters.clone()).collect(),
            topics,
            template_prefix: has_template.then_some(prefix),
            connection,
            context: context.clone(),
        })
    }

    /// Refuses a name that records may not be written to.
    pub fn check_topic(&self, topic: &str) -> Result<(), ConfigError> {
        self.topics.check_name(topic)
    }

    /// Makes sure that `topic` has existed.
    pub async fn prepare_topic(&self, topic: &Arc<str>) -> Result<()> {
        if self.context.is_observer { Ok(()) } else { self.topics.prepare(topic).await.map(drop) }
    }

    /// Whether a record in `topic` replaces the last of its key. Creates nothing.
    pub async fn is_compacted(&self, topic: &Arc<str>) -> Result<bool> {
        self.topics.is_compacted(topic).await
    }

    /// `rendered` are the template's topics, if they are known.
    fn uses(&self, rendered: &[Arc<str>], max_record_bytes: Option<usize>) -> Vec<Use> {
        let templated = match &self.template_prefix {
            Some(prefix) if rendered.is_empty() => vec![format!("{prefix}*").into()],
            Some(_) => rendered.to_vec(),
            None => Vec::new(),
        };
        let written = self.fixed_topics.iter().chain(&templated);
        let written = written.map(|topic| {
            Use::OwnTopic(self.topics.spec(topic, max_record_bytes), &["Write", "DescribeConfigs"])
        });
        let own = [
            Use::OwnTopic(
                self.checkpoints.spec(&self.context),
                &["Write", "Read", "DescribeConfigs"],
            ),
            Use::TransactionalIds(self.checkpoints.id_prefix().to_owned()),
        ];
        written.chain(own).collect()
    }
}

#[async_trait]
impl CheckpointStore for KafkaStore {
    async fn set_up(&self) -> Result<()> {
        self.connection.require_transactions().await?;
        self.checkpoints.prepare(&self.context).await?;
        for topic in &self.fixed_topics {
            self.prepare_topic(topic).await?;
        }
        Ok(())
    }

    async fn claim(&self, holder: Holder) -> Result<Claim> {
        let (lowest, highest) = self.topics.size_limits().unwrap_or((usize::MAX, usize::MAX));
        let limits = lowest..=if self.template_prefix.is_some() { usize::MAX } else { highest };
        let topics = if holder == Holder::Observer { &[][..] } else { &self.fixed_topics };
        let (transaction, log) = self.checkpoints.claim(holder, topics, limits).await?;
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

    fn location(&self) -> String {
        format!("the topic {} at {}", self.checkpoints.topic, self.connection.brokers())
    }

    async fn exists(&self) -> Result<bool> {
        self.connection.has_topic(&self.checkpoints.topic).await
    }

    async fn letters(&self) -> Result<Box<dyn LetterReader>> {
        let topic = self
            .topics
            .dead_letters
            .clone()
            .ok_or(Error::fail("the pipeline has no dead-letter topic"))?;
        let (group, owners) = (&self.context.names.group, self.context.letter_owners());
        Ok(Box::new(Letters::open(&self.connection, topic, group, owners).await?))
    }

    async fn check(&self, list: &mut Checklist) {
        // A source that cannot be reached has failed its own check.
        let max_record_bytes = self.context.max_record_bytes().await.unwrap_or_default();
        let uses = self.uses(&list.topics, max_record_bytes);
        self.connection.check(&uses, self.context.create_topics, list).await;
    }

    fn needs(&self) -> Vec<Need> {
        let mut needs = self.connection.needs(&self.uses(&[], None), self.context.create_topics);
        let letters = self.topics.dead_letters.as_deref();
        let reading =
            letters.map(|topic| format!("`dlq show` and `dlq replay` read the topic {topic}"));
        needs
            .extend(reading.map(|what| Need::new(shardgate_api::NeedKind::Other, what, &["Read"])));
        needs
    }
}
