//! How to reach a Kafka cluster.

use std::fmt;

use rdkafka::ClientConfig;
use rdkafka::config::RDKafkaLogLevel;
use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::ConfigError;

use crate::Properties;

/// `HOST:PORT` addresses, as a list or separated by commas.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected `HOST:PORT` addresses, as a list or separated by commas")]
pub enum Brokers {
    /// Separated by commas.
    Text(String),
    /// A list.
    List(Vec<String>),
}

/// A cluster's addresses and client settings. It prints as the addresses.
#[derive(Clone, Debug)]
pub struct Connection {
    brokers: String,
    pub(crate) properties: Properties,
}

impl Connection {
    /// Checks the keys `brokers` and `properties`. Connects to nothing.
    pub fn new(brokers: Brokers, properties: Properties) -> Result<Self, ConfigError> {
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
        properties.check().map_err(|error| error.under("properties"))?;
        Ok(Self { brokers: addresses.join(","), properties })
    }

    /// The settings of every client: our defaults, then the user's.
    pub(crate) fn client_config(&self) -> ClientConfig {
        let mut config = ClientConfig::new();
        config
            .set("bootstrap.servers", &self.brokers)
            .set("client.id", "shardgate")
            .set("allow.auto.create.topics", "false")
            .set("socket.keepalive.enable", "true")
            .set("reconnect.backoff.max.ms", "1000")
            // A transaction that closely follows another is told to retry.
            .set("retry.backoff.ms", "5")
            .set("partitioner", "murmur2_random")
            .set_log_level(RDKafkaLogLevel::Debug);
        self.properties.apply(&mut config);
        config
    }
}

fn is_address(address: &str) -> bool {
    let (host, port) = match address.rsplit_once(':') {
        Some(parts) if !address.ends_with(']') => parts,
        _ => (address, "9092"),
    };
    let is_legal = |c: char| c.is_ascii_alphanumeric() || "._-[]:".contains(c);
    !host.is_empty() && host.chars().all(is_legal) && port.parse::<u16>().is_ok()
}

impl fmt::Display for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.brokers)
    }
}
