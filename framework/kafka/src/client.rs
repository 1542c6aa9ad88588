//! What one librdkafka client is made from.

use rdkafka::ClientConfig;
use rdkafka::client::Client;
use rdkafka::config::FromClientConfigAndContext;
use rdkafka::consumer::BaseConsumer;
use rdkafka::producer::{BaseProducer, Producer};
use shardgate_api::{Error, Result};

use crate::context::Callbacks;
use crate::pacing::{self, Permit};
use crate::security::Renewal;

pub(crate) struct Blueprint {
    pub config: ClientConfig,
    pub brokers: String,
    pub renewal: Option<Renewal>,
    pub permit: Permit,
}

impl Blueprint {
    /// Turns on one of librdkafka's debug contexts, beside those that the user has turned on.
    pub(crate) fn add_debug_context(&mut self, name: &str) {
        let all = self.config.get("debug").map_or(name.into(), |own| format!("{name},{own}"));
        self.config.set("debug", all);
    }

    /// Makes the client. Only one that `warns` logs that Kafka is down.
    pub(crate) fn create<C: AnyClient>(self, warns: bool) -> Result<C> {
        let callbacks = Callbacks::new(warns, self.renewal, Some(self.permit));
        // The settings were checked when they were read, so a file that they name has changed since.
        let client: C = (self.config.create_with_context(callbacks))
            .map_err(|error| Error::retry(format!("cannot make a Kafka client: {error}")))?;
        client.renew_token();
        pacing::connect(client.base(), &self.brokers);
        Ok(client)
    }
}

/// Holds a client, and drops it on a thread of its own, because dropping a client blocks.
pub struct Detached<T: Send + 'static>(Option<T>);

impl<T: Send + 'static> Detached<T> {
    /// Takes `client` over.
    pub fn new(client: T) -> Self {
        Self(Some(client))
    }
}

impl<T: Send + 'static> std::ops::Deref for Detached<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("the client is taken only on drop")
    }
}

impl<T: Send + 'static> Drop for Detached<T> {
    fn drop(&mut self) {
        let client = self.0.take();
        // If no thread can be started, the client is dropped here.
        let _ = std::thread::Builder::new().spawn(move || drop(client));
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
