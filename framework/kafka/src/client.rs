//! What one librdkafka client is made from.

use rdkafka::ClientConfig;
use rdkafka::admin::AdminClient;
use rdkafka::client::Client;
use rdkafka::config::FromClientConfigAndContext;
use rdkafka::consumer::BaseConsumer;
use rdkafka::producer::{BaseProducer, Producer};
use shardgate_api::{Error, Result};

use crate::context::Callbacks;
use crate::security::Renewal;

pub(crate) struct Blueprint {
    pub config: ClientConfig,
    pub renewal: Option<Renewal>,
}

impl Blueprint {
    pub(crate) fn brokers(&self) -> String {
        self.config.get("bootstrap.servers").unwrap_or_default().to_owned()
    }

    /// Makes the client. Only one that `warns` logs that Kafka is down.
    pub(crate) fn create<C: AnyClient>(self, warns: bool) -> Result<C> {
        // The settings were checked when they were read, so a file that they name has changed since.
        let client: C = (self.config.create_with_context(Callbacks::new(warns, self.renewal)))
            .map_err(|error| Error::retry(format!("cannot make a Kafka client: {error}")))?;
        client.renew_token();
        Ok(client)
    }
}

/// A consumer that joins no group.
pub type Consumer = BaseConsumer<Callbacks>;

/// What all kinds of client have.
pub trait AnyClient: FromClientConfigAndContext<Callbacks> {
    fn base(&self) -> &Client<Callbacks>;

    /// Must be called about once a second while the client is in use.
    fn renew_token(&self) {
        if let Some(renewal) = &self.base().context().renewal {
            renewal.apply(self.base());
        }
    }

    /// Why a connection has failed since this was last called. A poll finds that out.
    fn take_connection_error(&self) -> Option<String> {
        self.base().context().reports().connection_error.take().map(|cause| cause.to_string())
    }
}

impl AnyClient for BaseProducer<Callbacks> {
    fn base(&self) -> &Client<Callbacks> {
        Producer::client(self)
    }
}

impl AnyClient for BaseConsumer<Callbacks> {
    fn base(&self) -> &Client<Callbacks> {
        rdkafka::consumer::Consumer::client(self)
    }
}

impl AnyClient for AdminClient<Callbacks> {
    fn base(&self) -> &Client<Callbacks> {
        self.inner()
    }
}
