//! Asks for a topic's metadata, which is also the quickest test that a cluster can be reached.

use std::time::Duration;

use rdkafka::error::KafkaError;
use rdkafka::producer::{BaseProducer, Producer};
use rdkafka::types::RDKafkaRespErr;
use shardgate_api::{Error, Result};

use crate::client::AnyClient;
use crate::context::Callbacks;
use crate::errors::{Acl, WRONG_PORT, classify};

/// Short enough that an unreachable cluster is named within ten seconds.
const TIMEOUT: Duration = Duration::from_secs(5);

/// What the cluster says when asked about a topic.
pub(crate) struct Presence {
    pub exists: bool,
    pub partitions: usize,
    /// Of its first partition.
    pub replicas: Option<usize>,
    pub brokers: Vec<i32>,
}

/// Blocks. It asks through a producer, because an admin client cannot be polled for the cause of a failure.
pub(crate) fn look_up(
    producer: &BaseProducer<Callbacks>,
    brokers: &str,
    topic: &str,
    needs: &'static str,
) -> Result<Presence> {
    producer.renew_token();
    let metadata = producer.client().fetch_metadata(Some(topic), TIMEOUT).map_err(|error| {
        producer.poll(Duration::from_millis(20));
        let cause = producer.context().reports().connection_error.take();
        // librdkafka takes a broker that hangs up for an idle timeout, and reports nothing.
        let cause = cause.map_or_else(
            || format!("it hangs up or does not answer ({error}). {WRONG_PORT}"),
            |cause| cause.to_string(),
        );
        Error::retry(format!("cannot reach Kafka at {brokers}: {cause}"))
    })?;
    let exists = match metadata.topics().first().and_then(|topic| topic.error()) {
        None => true,
        Some(RDKafkaRespErr::RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART) => false,
        Some(other) => {
            let error = KafkaError::MetadataFetch(other.into());
            // That takes only Describe, which comes with whatever else we need.
            let needs = [Acl::Topic(needs, topic)];
            return Err(classify(format_args!("look up the topic {topic}"), &error, &needs));
        }
    };
    let partitions = metadata.topics().first().map_or(&[][..], |topic| topic.partitions());
    Ok(Presence {
        exists,
        partitions: partitions.len(),
        replicas: partitions.first().map(|first| first.replicas().len()),
        brokers: metadata.brokers().iter().map(|broker| broker.id()).collect(),
    })
}
