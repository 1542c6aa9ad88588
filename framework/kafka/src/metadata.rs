//! Asks for a topic's metadata, which is also the quickest test that a cluster can be reached.

use std::time::Duration;

use rdkafka::ClientConfig;
use rdkafka::error::KafkaError;
use rdkafka::producer::{BaseProducer, Producer};
use rdkafka::types::RDKafkaRespErr;
use shardgate_api::{Error, Result};

use crate::context::Callbacks;
use crate::errors::classify;

/// Short enough that an unreachable cluster is named within ten seconds.
const TIMEOUT: Duration = Duration::from_secs(5);

/// What the cluster says when asked about a topic.
pub(crate) struct Presence {
    pub exists: bool,
    pub brokers: Vec<i32>,
}

pub(crate) fn producer(config: &ClientConfig) -> Result<BaseProducer<Callbacks>> {
    config
        .create_with_context(Callbacks::default())
        .map_err(|error| classify("make a Kafka client", &error))
}

/// Blocks. It asks through a producer, because an admin client cannot be polled for the cause of a failure.
pub(crate) fn look_up(
    producer: &BaseProducer<Callbacks>,
    config: &ClientConfig,
    topic: &str,
) -> Result<Presence> {
    let metadata = producer.client().fetch_metadata(Some(topic), TIMEOUT).map_err(|error| {
        producer.poll(Duration::from_millis(20));
        let cause = producer.context().reports().connection_error.take();
        let brokers = config.get("bootstrap.servers").unwrap_or_default();
        Error::retry(format!(
            "cannot reach Kafka at {brokers}: {}",
            cause.unwrap_or_else(|| error.to_string())
        ))
    })?;
    let exists = match metadata.topics().first().and_then(|topic| topic.error()) {
        None => true,
        Some(RDKafkaRespErr::RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART) => false,
        Some(other) => {
            let error = KafkaError::MetadataFetch(other.into());
            return Err(classify(format_args!("look up the topic {topic}"), &error));
        }
    };
    Ok(Presence { exists, brokers: metadata.brokers().iter().map(|broker| broker.id()).collect() })
}
