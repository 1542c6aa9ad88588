//! Asks for a topic's metadata, which is also the quickest test that a cluster can be reached.

use std::time::Duration;

use rdkafka::ClientConfig;
use rdkafka::metadata::Metadata;
use rdkafka::producer::{BaseProducer, Producer};
use shardgate_api::{Error, Result};

use crate::context::Callbacks;
use crate::errors::classify;

/// Short enough that an unreachable cluster is named within ten seconds.
const TIMEOUT: Duration = Duration::from_secs(5);

/// Makes a producer, and blocks until it has the metadata of `topic`.
pub(crate) fn connect(
    config: &ClientConfig,
    topic: &str,
) -> Result<(BaseProducer<Callbacks>, Metadata)> {
    let producer: BaseProducer<Callbacks> = config
        .create_with_context(Callbacks::default())
        .map_err(|error| classify("make a Kafka client", &error))?;
    match producer.client().fetch_metadata(Some(topic), TIMEOUT) {
        Ok(metadata) => Ok((producer, metadata)),
        Err(error) => {
            producer.poll(Duration::from_millis(20));
            let cause = producer.context().reports().connection_error.take();
            Err(Error::retry(format!(
                "cannot reach Kafka at {}: {}",
                config.get("bootstrap.servers").unwrap_or_default(),
                cause.unwrap_or_else(|| error.to_string())
            )))
        }
    }
}
