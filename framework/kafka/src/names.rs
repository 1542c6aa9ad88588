//! The names of a pipeline's topics and ids.
//!
//! A cluster's name has no dot and each suffix has none, so no two pipelines share a name.

use shardgate_api::config::ConfigError;
use shardgate_api::{Context, Holder};

#[derive(Clone, Debug)]
pub(crate) struct Names {
    prefix: String,
}

impl Names {
    pub(crate) fn new(context: &Context) -> Self {
        Self { prefix: format!("{}.{}", context.cluster, context.pipeline) }
    }

    pub(crate) fn checkpoint_topic(&self) -> String {
        format!("{}.checkpoints", self.prefix)
    }

    pub(crate) fn transactional_id(&self, holder: Holder) -> String {
        format!("{}.{holder}", self.prefix)
    }

    /// librdkafka wants a group even of a consumer that joins none and commits nothing.
    pub(crate) fn group(&self) -> &str {
        &self.prefix
    }
}

/// Refuses a name that Kafka would refuse.
pub fn check_topic_name(name: &str) -> Result<(), ConfigError> {
    let is_legal = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    if (1..=249).contains(&name.len()) && name.chars().all(is_legal) && name != "." && name != ".."
    {
        return Ok(());
    }
    Err(ConfigError::new("a topic's name has 1 to 249 letters, digits, `.`, `_` or `-`"))
}
