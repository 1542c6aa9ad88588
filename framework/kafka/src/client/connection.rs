//! `Connection`: the validated addresses, credentials and properties of a Kafka cluster.

use std::sync::Arc;

use rdkafka::ClientConfig;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::producer::BaseProducer;
use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::ConfigError;
use shardgate_api::{Result, without_deadline};

use crate::client::Consumer;
use crate::client::builder::ClientBuilder;
use crate::client::callbacks::Callbacks;
use crate::client::pool::{ClientPool, PoolKey};
use crate::client::security::{ClientLogin, Settings, TokenSupply, Tokens};
use crate::{Auth, Properties, Tls};

/// `HOST:PORT` addresses, as a list or separated by commas.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected `HOST:PORT` addresses, as a list or separated by commas")]
pub enum Brokers {
    /// Separated by commas.
    Text(String),
    /// A list.
    List(Vec<String>),
}

/// A cluster's addresses, credentials and client settings.
///
/// Clones share their tokens. All connections with the same settings share one admin client.
#[derive(Clone)]
pub struct Connection {
    brokers: String,
    security: Settings,
    tokens: Option<Arc<Tokens>>,
    /// `Some` with `aws_msk_iam`: the ARN of the role to assume, or an empty string if there is
    /// none.
    pub(crate) iam_role: Option<String>,
    pub(crate) properties: Properties,
    pub(crate) pool: Arc<ClientPool>,
}

impl Connection {
    /// Validates the config keys `brokers`, `tls`, `auth` and `properties`, without connecting. An
    /// error names the invalid key.
    pub fn new(
        brokers: Brokers,
        tls: Option<Tls>,
        auth: Option<Auth>,
        properties: Properties,
    ) -> Result<Self, ConfigError> {
        let text = match brokers {
            Brokers::Text(text) => text,
            Brokers::List(list) => list.join(","),
        };
        let addresses: Vec<_> = text.split(',').map(str::trim).filter(|a| !a.is_empty()).collect();
        if addresses.is_empty() || !addresses.iter().all(|address| is_address(address)) {
            let message =
                "expected `HOST:PORT` addresses without a scheme, such as `127.0.0.1:9092`";
            return Err(ConfigError::new(message).under("brokers"));
        }
        let brokers = addresses.join(",");
        let iam_role = auth.as_ref().and_then(Auth::iam_role);
        let (security, tokens) = security(&brokers, tls, auth.clone())?;
        validate_with_librdkafka(&security, &Properties::default())
            .map_err(|cause| Tls::explain_error(&cause).under("tls"))?;
        properties.check(&security).map_err(|error| error.under("properties"))?;
        validate_with_librdkafka(&security, &properties).map_err(|cause| {
            ConfigError::new(format!("these do not work together: {cause}")).under("properties")
        })?;
        let mut addresses: Vec<_> = addresses.into_iter().map(str::to_lowercase).collect();
        addresses.sort();
        let pool = ClientPool::of(PoolKey {
            brokers: addresses,
            security: security.clone(),
            auth,
            properties: properties.clone(),
        });
        Ok(Self { brokers, security, tokens: tokens.map(Arc::new), iam_role, properties, pool })
    }

    /// The bootstrap addresses, separated by commas, for use in messages.
    pub fn brokers(&self) -> &str {
        &self.brokers
    }

    /// Whether a broker or a token's issuer has recently refused this connection's credentials.
    #[doc(hidden)]
    pub fn has_failed_login(&self) -> bool {
        self.pool.login.has_failed_recently()
            || self.tokens.as_ref().is_some_and(|tokens| tokens.is_failing())
    }

    /// Makes all clients of this connection, also running ones, log in as those of `newer` do.
    #[doc(hidden)]
    pub fn take_login_of(&self, newer: &Self) {
        self.pool.login.replace(&newer.security);
        if let Some((own, newer)) = self.tokens.as_ref().zip(newer.tokens.as_ref()) {
            own.take_issuer_of(newer);
        }
    }

    /// Creates a consumer with `enable.auto.commit=false` and `auto.offset.reset=error`.
    ///
    /// `defaults` and `fixed` are librdkafka properties. The user's properties override `defaults`,
    /// and `fixed` overrides everything. This call waits for the connection rate limit. Dropping
    /// the consumer blocks.
    pub async fn consumer(
        &self,
        defaults: &[(&str, &str)],
        fixed: &[(&str, &str)],
    ) -> Result<Consumer> {
        let mut builder = self.client_builder().await?;
        let config = &mut builder.config;
        config.set("enable.auto.commit", "false").set("auto.offset.reset", "error");
        let unset: Vec<_> =
            defaults.iter().filter(|(name, _)| config.get(name).is_none()).collect();
        for (name, value) in unset.into_iter().chain(fixed) {
            config.set(*name, *value);
        }
        builder.create(false)
    }

    /// Returns a builder with Shardgate's defaults and the user's settings. Waits for the
    /// connection rate limit, and for a token if one is needed.
    pub(crate) async fn client_builder(&self) -> Result<ClientBuilder> {
        let permit = without_deadline(self.pool.rate_limiter.admit()).await;
        let token_supply = self.token_supply().await?;
        let mut config = ClientConfig::new();
        config
            .set("client.id", "shardgate")
            .set("allow.auto.create.topics", "false")
            .set("socket.keepalive.enable", "true")
            .set("reconnect.backoff.max.ms", "1000")
            // The broker tells a transaction that closely follows another to retry, so keep this
            // short.
            .set("retry.backoff.ms", "5")
            .set("partitioner", "murmur2_random")
            .set_log_level(RDKafkaLogLevel::Debug);
        apply(&self.security, &self.properties, &mut config);
        let login = ClientLogin::new(&self.pool.login);
        Ok(ClientBuilder { config, brokers: self.brokers.clone(), token_supply, login, permit })
    }

    /// Returns a token supply for one client, if the SASL mechanism uses tokens.
    pub(crate) async fn token_supply(&self) -> Result<Option<TokenSupply>> {
        match &self.tokens {
            Some(tokens) => tokens.token_supply().await.map(Some),
            None => Ok(None),
        }
    }
}

fn security(
    brokers: &str,
    tls: Option<Tls>,
    auth: Option<Auth>,
) -> Result<(Settings, Option<Tokens>), ConfigError> {
    if tls.is_none()
        && auth.as_ref().is_some_and(Auth::sends_secret)
        && !brokers.split(',').all(is_loopback)
    {
        return Err(ConfigError::new(
            "would send its secret unencrypted. Add `tls: true`, or `tls: false` if the network may see it",
        )
        .under("auth"));
    }
    let needs_tls = auth.as_ref().is_some_and(Auth::needs_tls);
    let tls = tls.or(needs_tls.then_some(Tls::ON)).map(Tls::settings).transpose();
    let tls = tls.map_err(|error| error.under("tls"))?.flatten();
    let protocol = match (tls.is_some(), auth.is_some()) {
        (false, _) if needs_tls => {
            return Err(ConfigError::new("`aws_msk_iam` works only over TLS").under("tls"));
        }
        (false, false) => return Ok((Vec::new(), None)),
        (true, false) => "ssl",
        (false, true) => "sasl_plaintext",
        (true, true) => "sasl_ssl",
    };
    let sasl = auth.map(|auth| auth.build(brokers)).transpose();
    let (mut settings, tokens) = sasl.map_err(|error| error.under("auth"))?.unwrap_or_default();
    settings.push(("security.protocol", protocol.to_owned()));
    settings.extend(tls.unwrap_or_default());
    Ok((settings, tokens))
}

fn apply(security: &Settings, properties: &Properties, config: &mut ClientConfig) {
    for (name, value) in security {
        config.set(*name, value);
    }
    properties.apply(config);
}

/// Creates a producer without brokers, to find settings that librdkafka would refuse later.
fn validate_with_librdkafka(security: &Settings, properties: &Properties) -> Result<(), String> {
    let mut config = ClientConfig::new();
    apply(security, properties, config.set("transactional.id", "check"));
    let made = config.create_with_context::<_, BaseProducer<_>>(Callbacks::new(false, None, None));
    made.map(drop).map_err(|error| error.to_string().replace("Client creation error: ", ""))
}

fn host_and_port(address: &str) -> (&str, &str) {
    match address.rsplit_once(':') {
        Some(parts) if !address.ends_with(']') => parts,
        _ => (address, "9092"),
    }
}

fn is_loopback(address: &str) -> bool {
    let host = host_and_port(address).0.trim_matches(['[', ']']);
    host.eq_ignore_ascii_case("localhost")
        || host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback())
}

fn is_address(address: &str) -> bool {
    let (host, port) = host_and_port(address);
    let is_legal = |c: char| c.is_ascii_alphanumeric() || "._-[]:".contains(c);
    !host.is_empty() && host.chars().all(is_legal) && port.parse::<u16>().is_ok()
}
