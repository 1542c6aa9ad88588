//! The worker file.

use std::net::SocketAddr;
use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use serde::Deserialize;
use shardgate_api::config::{self, ByteSize, ConfigError, Interval};

use super::Mistake;
use super::document::Document;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct WorkerFile {
    pub cluster: String,
    pub memory_limit: ByteSize,
    pub shutdown_timeout: Interval,
    pub api: Api,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Api {
    pub listen: Option<Listen>,
}

impl Default for WorkerFile {
    fn default() -> Self {
        Self {
            cluster: "shardgate".into(),
            memory_limit: ByteSize(256 << 20),
            shutdown_timeout: Interval(Duration::from_secs(25)),
            api: Api::default(),
        }
    }
}

impl WorkerFile {
    pub(super) fn read(path: &Path) -> Result<Self, Vec<Mistake>> {
        let documents = Document::read_all(path).map_err(|mistake| vec![mistake])?;
        let [document] = &documents[..] else {
            return Err(vec![Mistake::new(
                path,
                None,
                "a worker file has one YAML document; remove `---`",
            )]);
        };
        let file = config::parse::<Self>(&document.expanded()?).and_then(Self::check);
        file.map_err(|error| document.locate_all([error]))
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
