//! Builds a librdkafka client from its settings.

use rdkafka::ClientConfig;
use shardgate_api::{Error, Result};

use crate::client::callbacks::Callbacks;
use crate::client::rate_limit::Permit;
use crate::client::security::{ClientLogin, TokenSupply};
use crate::client::{AnyClient, ffi};

/// The settings of one new client, with its tokens and its permit to connect.
pub(crate) struct ClientBuilder {
    pub config: ClientConfig,
    pub brokers: String,
    pub token_supply: Option<TokenSupply>,
    pub login: ClientLogin,
    pub permit: Permit,
}

impl ClientBuilder {
    /// Enables one of librdkafka's debug contexts, in addition to those that the user has enabled.
    pub(crate) fn add_debug_context(&mut self, name: &str) {
        let all = self.config.get("debug").map_or(name.into(), |own| format!("{name},{own}"));
        self.config.set("debug", all);
    }

    /// Creates the client. It logs a warning about unreachable brokers only if `warns` is set.
    pub(crate) fn create<C: AnyClient>(self, warns: bool) -> Result<C> {
        let mut callbacks = Callbacks::new(warns, self.token_supply, Some(self.permit));
        callbacks.login = self.login;
        // The settings were validated when they were read. A failure here means that a file they
        // name has changed since.
        let client: C = (self.config.create_with_context(callbacks))
            .map_err(|error| Error::retry(format!("cannot create a Kafka client: {error}")))?;
        client.renew_token();
        ffi::socket::connect(client.base(), &self.brokers);
        Ok(client)
    }
}
