//! The worker file.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;
use shardgate_api::config::{self, ByteSize, ConfigError, Interval};

use super::Mistake;
use super::document::Document;
use super::names::NameKeys;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct WorkerFile {
    pub cluster: String,
    pub memory_limit: ByteSize,
    pub shutdown_timeout: Interval,
    pub api: Endpoint,
    pub metrics: Endpoint,
    pub create_topics: bool,
    pub names: NameKeys,
    /// Each is a map, once the file is checked.
    pub connections: BTreeMap<String, Value>,
    #[serde(skip)]
    pub(super) document: Option<Document>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Endpoint {
    pub listen: Option<Listen>,
}

impl Default for WorkerFile {
    fn default() -> Self {
        Self {
            cluster: "shardgate".into(),
            memory_limit: ByteSize(256 << 20),
            shutdown_timeout: Interval(Duration::from_secs(25)),
            api: Endpoint::default(),
            metrics: Endpoint::default(),
            create_topics: true,
            names: NameKeys::default(),
            connections: BTreeMap::new(),
            document: None,
        }
    }
}

impl WorkerFile {
    pub(super) fn read(path: &Path) -> Result<Self, Vec<Mistake>> {
        let documents = Document::read_all(path).map_err(|mistake| vec![mistake])?;
        let Ok([document]) = <[Document; 1]>::try_from(documents) else {
            return Err(vec![Mistake::new(
                path,
                None,
                "a worker file has one YAML document; remove `---`",
            )]);
        };
        let file = config::parse::<Self>(&document.expanded()?).and_then(Self::check);
        let file = file.map_err(|error| document.locate_all([error]))?;
        Ok(Self { document: Some(document), ..file })
    }

    fn check(self) -> Result<Self, ConfigError> {
        // Without a dot in it, the cluster's name ends at the first dot of every name made from it.
        if !super::pipeline::is_name(&self.cluster) || self.cluster.contains('.') {
            return Err(
                ConfigError::new("expected 1 to 100 letters, digits, `_` or `-`").under("cluster")
            );
        }
        if self.memory_limit.0 < 16 << 20 {
            return Err(ConfigError::new("must be at least 16MiB").under("memory_limit"));
        }
        self.names.resolve(&self.cluster).map_err(|error| error.under("names"))?;
        if let Some((name, _)) = self.connections.iter().find(|(_, keys)| !keys.is_object()) {
            let error = ConfigError::new("expected a map of keys, such as `brokers` and `auth`");
            return Err(error.under(name).under("connections"));
        }
        Ok(self)
    }
}

/// An address to listen on.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Listen(pub SocketAddr);

impl FromStr for Listen {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let address = text.replacen("localhost:", "127.0.0.1:", 1).parse();
        address.map(Self).map_err(|_| "expected an IP address and a port, such as `127.0.0.1:8083`")
    }
}

impl TryFrom<String> for Listen {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}
