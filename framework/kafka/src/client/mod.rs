//! Creates and configures librdkafka clients. Every other module of this crate builds on this one.

pub(crate) mod admin_client;
pub(crate) mod blocking;
pub(crate) mod builder;
pub(crate) mod callbacks;
pub(crate) mod connection;
pub(crate) mod consumer_ext;
pub(crate) mod consumer_pool;
pub(crate) mod errors;
pub(crate) mod ffi;
pub(crate) mod offset_client;
pub(crate) mod on_demand;
pub(crate) mod pool;
pub(crate) mod properties;
pub(crate) mod rate_limit;
pub(crate) mod security;
pub(crate) mod watchdog;

use std::time::Duration;

use rdkafka::client::Client;
use rdkafka::config::FromClientConfigAndContext;
use rdkafka::consumer::BaseConsumer;
use rdkafka::producer::{BaseProducer, Producer};

use self::callbacks::Callbacks;

/// The timeout of one request. It is short enough to report an unreachable cluster within ten seconds.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(5);

/// Holds a client, and drops it on a thread of its own, because dropping a client blocks.
pub(crate) struct Detached<T: Send + 'static>(Option<T>);

impl<T: Send + 'static> Detached<T> {
    /// Wraps `client`.
    pub(crate) fn new(client: T) -> Self {
        Self(Some(client))
    }

    /// Returns the client. The caller must be on a thread that may block.
    pub(crate) fn into_inner(mut self) -> T {
        self.0.take().expect("the client is taken only once")
    }
}

impl<T: Send + 'static> std::ops::Deref for Detached<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("the client is taken only once")
    }
}

impl<T: Send + 'static> Drop for Detached<T> {
    fn drop(&mut self) {
        let Some(client) = self.0.take() else { return };
        // If no thread can be started, the client is dropped here.
        let _ = std::thread::Builder::new().spawn(move || drop(client));
    }
}

/// The `rdkafka` consumer that [`Connection::consumer`](crate::Connection::consumer) creates.
/// Assign partitions to it directly, without joining a group.
pub type Consumer = BaseConsumer<Callbacks>;

/// The methods that producers and consumers share.
pub(crate) trait AnyClient: FromClientConfigAndContext<Callbacks> {
    fn base(&self) -> &Client<Callbacks>;

    /// Hands the newest token or password to the client. Call this about once a second while the client is in
    /// use.
    fn renew_token(&self) {
        self.base().context().login.apply(self.base());
        if let Some(token_supply) = &self.base().context().token_supply {
            token_supply.apply(self.base());
        }
    }

    /// Returns why a connection has failed since the last call. Only polling the client records a
    /// failure.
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
