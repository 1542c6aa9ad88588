//! Kafka as a checkpoint store. One transaction holds a checkpoint, its records and its dead
//! letters.

mod checkpoint_topic;
mod dead_letter_reader;
pub(crate) mod log;
mod output_topics;
mod writer;

use std::collections::BTreeMap;
use std::sync::Arc;

use shardgate_api::config::ConfigError;
use shardgate_api::{
    Checklist, CheckpointStore, Claim, Context, Error, Holder, LetterPlace, LetterReader, Need,
    Result, async_trait,
};

use self::checkpoint_topic::CheckpointTopic;
use self::dead_letter_reader::DeadLetterReader;
use self::output_topics::{OutputTopics, check_not_reserved};
use self::writer::KafkaWriter;
use crate::producer::record_size::DEFAULT_MAX_MESSAGE_BYTES;
use crate::{Connection, TopicSpec, Use};

/// The topics to which a sink writes its records through a [`KafkaStore`].
#[derive(Default)]
pub struct SinkTopics {
    /// The topic for records that name no other, if its name is fixed. `None` for a template.
    pub topic: Option<Arc<str>>,
    /// For a template: the prefix that all of its topic names share. It is used to list the ACLs.
    pub prefix: String,
    /// The partition count of a new topic. `None` means the brokers' `num.partitions`.
    pub partitions: Option<i32>,
    /// The replication factor of a new topic. `None` means 3, or fewer in a smaller cluster.
    pub replication_factor: Option<i32>,
    /// The settings of a new topic.
    pub topic_config: BTreeMap<String, String>,
    /// The `max.message.bytes` to assume for a topic whose settings the client may not read.
    /// `None` means Kafka's default.
    pub max_message_bytes: Option<usize>,
}

/// A [`CheckpointStore`] on one pipeline's checkpoint topic and dead-letter topic.
///
/// A Kafka sink forwards its own `CheckpointStore` methods to this store. The transactions that
/// [`claim`](CheckpointStore::claim) returns then write each record to the topic that it names.
pub struct KafkaStore {
    checkpoints: CheckpointTopic,
    topics: Arc<OutputTopics>,
    /// The output topics whose names are known before any record is read.
    fixed_topics: Vec<Arc<str>>,
    /// The common prefix of the other output topics, if the sink's topic is a template.
    template_prefix: Option<String>,
    connection: Connection,
    context: Context,
}

impl KafkaStore {
    /// Creates the store without connecting. Without `output`, the store holds only checkpoints and
    /// dead letters.
    pub fn new(
        connection: Connection,
        context: &Context,
        output: Option<SinkTopics>,
    ) -> Result<Self, ConfigError> {
        if let Some(topic) = &context.dead_letter_topic {
            check_not_reserved(topic, &context.names)
                .map_err(|error| error.under(LetterPlace::Topic.key()))?;
        }
        let has_template = output.as_ref().is_some_and(|output| output.topic.is_none());
        let SinkTopics {
            topic,
            prefix,
            partitions,
            replication_factor,
            topic_config,
            max_message_bytes,
        } = output.unwrap_or_default();
        let spec = TopicSpec::for_records(partitions, replication_factor, topic_config);
        let assumed_limit = max_message_bytes.unwrap_or(DEFAULT_MAX_MESSAGE_BYTES);
        let checkpoints = CheckpointTopic::new(connection.clone(), context)?;
        let checkpoint_topic = Arc::clone(&checkpoints.topic);
        let topics = Arc::new(OutputTopics::new(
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

    /// Returns an error if `topic` is invalid, is the dead-letter topic, or is reserved by Kafka or
    /// Shardgate.
    pub fn check_topic(&self, topic: &str) -> Result<(), ConfigError> {
        self.topics.check_name(topic)
    }

    /// Checks `topic`, and creates it if it is missing and `create_topics` allows that. Success is
    /// cached, so a later deletion is not noticed here. Does nothing in a read-only command.
    pub async fn prepare_topic(&self, topic: &Arc<str>) -> Result<()> {
        if self.context.is_observer { Ok(()) } else { self.topics.prepare(topic).await.map(drop) }
    }

    /// Whether `topic` is compacted, so that a record replaces the previous record with its key. A
    /// missing topic is not compacted, and is not created. Fails if the client may not read the
    /// topic's settings.
    pub async fn is_compacted(&self, topic: &Arc<str>) -> Result<bool> {
        self.topics.is_compacted(topic).await
    }

    /// Lists the Kafka resources that the store uses. `rendered` has the template's topics, if they
    /// are known.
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
        Ok(Box::new(DeadLetterReader::open(&self.connection, topic, group, owners).await?))
    }

    async fn check(&self, list: &mut Checklist) {
        // Ignore an error here, because the source's own check reports an unreachable source.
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
