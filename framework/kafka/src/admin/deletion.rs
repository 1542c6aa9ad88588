//! Deletes topics. Only the demo does that, with the topics that it has created.

use rdkafka::admin::{AdminClient, AdminOptions};
use rdkafka::client::Client;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use shardgate_api::Result;

use crate::Connection;
use crate::client::callbacks::Callbacks;
use crate::client::errors::{Acl, classify};
use crate::client::{AnyClient, Detached, TIMEOUT};

impl AnyClient for AdminClient<Callbacks> {
    fn base(&self) -> &Client<Callbacks> {
        self.inner()
    }
}

impl Connection {
    /// Deletes those of `topics` that exist.
    #[doc(hidden)]
    pub async fn delete_topics(&self, topics: &[&str]) -> Result<()> {
        let admin: AdminClient<Callbacks> = self.client_builder().await?.create(false)?;
        let (admin, options) =
            (Detached::new(admin), AdminOptions::new().request_timeout(Some(4 * TIMEOUT)));
        let results = admin.delete_topics(topics, &options).await;
        let results = results.map_err(|error| classify("delete topics", &error, &[]))?;
        let mut failures = results.into_iter().filter_map(Result::err);
        match failures.find(|(_, code)| *code != Code::UnknownTopicOrPartition) {
            Some((topic, code)) => {
                let needs = [Acl::Topic("Delete", &topic)];
                Err(classify(format_args!("delete {topic}"), &KafkaError::AdminOp(code), &needs))
            }
            None => Ok(()),
        }
    }
}
