//! The sink: its topics and its claims.

use std::sync::Arc;
use std::time::Duration;

use shardgate_api::config::{ConfigError, Template};
use shardgate_api::{Claim, Error, Holder, Result, TransactionalSink, async_trait};
use shardgate_kafka::CheckpointTopic;

use crate::topics::Topics;
use crate::writer::KafkaWriter;

pub(crate) struct KafkaSink {
    pub template: Template,
    pub checkpoints: Arc<CheckpointTopic>,
    pub topics: Arc<Topics>,
}

impl KafkaSink {
    /// The topic of the split with these labels.
    pub(crate) fn render(&self, labels: &[(&str, impl AsRef<str>)]) -> Result<String, ConfigError> {
        let topic = self.template.render(labels)?;
        self.topics.check_name(&topic, &self.checkpoints)?;
        Ok(topic)
    }

    /// The topics that are known before anything is read.
    fn fixed_topics(&self) -> Vec<Arc<str>> {
        let own = self.template.as_fixed().map(Arc::from);
        own.into_iter().chain(self.topics.dead_letters.clone()).collect()
    }
}

#[async_trait]
impl TransactionalSink for KafkaSink {
    fn default_commit_interval(&self) -> Duration {
        Duration::from_millis(100)
    }

    async fn prepare(&self) -> Result<()> {
        for topic in self.fixed_topics() {
            self.topics.prepare(&topic).await?;
        }
        self.checkpoints.prepare(&self.topics.admin().await?).await
    }

    async fn topic_for(&self, labels: &[(&str, String)]) -> Result<Option<Arc<str>>> {
        let unusable = |error| Error::fail(format!("`sink.topic` yields no usable name: {error}"));
        let topic = self.render(labels).map_err(unusable)?.into();
        self.topics.prepare(&topic).await?;
        Ok(Some(topic))
    }

    fn fencing_scope(&self) -> String {
        self.checkpoints.id_prefix().to_owned()
    }

    async fn claim(&self, holder: Holder) -> Result<Claim> {
        let (lowest, highest) = self.topics.size_limits().unwrap_or((usize::MAX, usize::MAX));
        let limits = lowest..=self.template.as_fixed().map_or(usize::MAX, |_| highest);
        let (transaction, log) =
            self.checkpoints.claim(holder, &self.fixed_topics(), limits).await?;
        let (topics, checkpoints) = (Arc::clone(&self.topics), Arc::clone(&self.checkpoints));
        Ok(Claim::new(Box::new(KafkaWriter { transaction, topics, checkpoints }), log))
    }

    async fn fence(&self, holder: Holder) -> Result<()> {
        self.checkpoints.fence(holder).await
    }
}
