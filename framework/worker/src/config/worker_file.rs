//! The keys of the worker file, and their validation.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use shardgate_api::config::{self, ByteSize, ConfigError, Interval, Secret};
use shardgate_api::{InternalTopics, Names};
use shardgate_kafka::DEFAULT_CONNECTIONS_PER_SECOND;

use super::document::Document;
use super::names::NameKeys;
use super::{Diagnostic, check_name, diagnostics, expand, kafka, pipeline};

/// The API token has no flag, because flags are visible in the process list.
pub(crate) const TOKEN_VARIABLE: &str = "SHARDGATE_API_TOKEN";

/// The settings that all pipelines of a worker share.
#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct WorkerFile {
    /// The cluster's name: up to 100 letters, digits, `_` or `-`. It is the prefix of the cluster's
    /// topics, consumer group and transactional ids, so checkpoints are stored under it.
    pub cluster: String,
    /// The Kafka that holds the cluster's own topics. Default: the first that a pipeline names, if any.
    // After validation, this holds the resolved keys of a Kafka connection.
    pub kafka: Option<Value>,
    /// Named sets of keys. A source or a sink merges one in with `connection: NAME`.
    // After validation, each value is a map.
    pub connections: BTreeMap<String, Value>,
    /// The REST API and the status page.
    pub api: Api,
    /// A second port, for metrics and health checks only.
    pub metrics: Endpoint,
    /// The memory limit for records in flight across all pipelines, at least 16MiB.
    /// Default: 256MiB.
    pub memory_limit: ByteSize,
    /// How long an unresponsive worker keeps its tasks, from 1s to 5m. Brokers refuse a value below
    /// their `group.min.session.timeout.ms`, which is 6s by default. Default: 10s.
    pub session_timeout: Interval,
    /// How long a graceful shutdown may take. Default: 25s.
    pub shutdown_timeout: Interval,
    /// Whether to create missing topics. With `false`, the worker logs the name of a missing topic
    /// and waits for it. Topic settings are still checked if the worker may read them.
    pub create_topics: bool,
    /// How the topics of checkpoints, definitions, statuses and tasks are created. Existing topics are not changed.
    pub internal_topics: InternalTopics,
    /// How many connections this worker may open to one Kafka cluster each second, from 1 to 10000. Default: 50.
    pub kafka_connections_per_second: u32,
    /// Custom names for the cluster's own topics and ids. Names that could give two topics the same
    /// name are refused.
    names: NameKeys,
    /// The folder in which the worker records that pipelines have run. Default: `.shardgate` beside each pipeline's file.
    pub history_path: Option<PathBuf>,
    /// What happens to a pipeline whose file was removed.
    pub on_removed: OnRemoved,
    /// If the file has no `kafka`: the distinct Kafka connections that the pipelines named at
    /// startup.
    #[serde(skip)]
    pub kafkas_of_pipelines: Vec<Value>,
    /// The pipeline that names the first of those.
    #[serde(skip)]
    pub(super) kafka_document: Option<Document>,
    #[serde(skip)]
    pub(super) document: Option<Document>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Endpoint {
    /// An address such as `0.0.0.0:9464` that serves only `/metrics`, `/healthz` and `/readyz`.
    /// `--metrics-listen` and `SHARDGATE_METRICS_LISTEN` override it.
    pub listen: Option<Listen>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Api {
    /// The address to listen on. `--listen` and `SHARDGATE_LISTEN` override it.
    /// Default: `127.0.0.1:8083`.
    pub listen: Option<Listen>,
    /// The token that clients must send. It is required unless the API listens on loopback or
    /// `insecure` is set. Default: the variable `SHARDGATE_API_TOKEN`.
    pub token: Option<Secret>,
    /// Allows the API to listen on an address other than loopback without a token.
    pub insecure: bool,
    /// Returns the secrets that were written out in a config from the API, instead of `[hidden]`.
    /// Terraform's provider needs this, because it waits until it reads back what it sent.
    pub show_secrets: bool,
    /// Serves the API and the status page over HTTPS.
    pub tls: Option<ApiTls>,
    /// The environment variables that a config from the API may use. `APP_*` allows all variables
    /// with that prefix.
    pub allowed_variables: Vec<String>,
    /// The secrets that a config from the API may use, such as `secretsmanager:prod/db` or
    /// `ssm:/shardgate/*`.
    pub allowed_secrets: Vec<String>,
    /// The files that a config from the API may read. A folder allows all files in it.
    pub allowed_files: Vec<PathBuf>,
    /// The folders in which a pipeline from the API may read and write: for `file` connectors,
    /// `file://` URLs, spools, checkpoints and dead letters.
    pub allowed_folders: Vec<PathBuf>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ApiTls {
    /// The PEM file with the certificate, followed by any intermediate certificates. A renewed
    /// certificate is picked up while the worker runs.
    pub cert_file: PathBuf,
    /// The PEM file with the certificate's unencrypted key.
    pub key_file: PathBuf,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum OnRemoved {
    #[default]
    Stop,
    Delete,
}

impl Default for WorkerFile {
    fn default() -> Self {
        Self {
            cluster: "shardgate".into(),
            memory_limit: ByteSize(256 << 20),
            shutdown_timeout: Interval(Duration::from_secs(25)),
            session_timeout: Interval(Duration::from_secs(10)),
            on_removed: OnRemoved::default(),
            history_path: None,
            kafka: None,
            kafkas_of_pipelines: Vec::new(),
            api: Api::default(),
            metrics: Endpoint::default(),
            create_topics: true,
            internal_topics: InternalTopics::default(),
            kafka_connections_per_second: DEFAULT_CONNECTIONS_PER_SECOND,
            names: NameKeys::default(),
            connections: BTreeMap::new(),
            kafka_document: None,
            document: None,
        }
    }
}

impl WorkerFile {
    pub(crate) fn read(path: &Path) -> Result<Self, Vec<Diagnostic>> {
        let documents = Document::read_all(path).map_err(|diagnostic| vec![diagnostic])?;
        let Ok([document]) = <[Document; 1]>::try_from(documents) else {
            return Err(vec![Diagnostic::new(
                path,
                None,
                "a worker file has one YAML document; remove `---`",
            )]);
        };
        diagnostics::find_all(&document, Self::build)
    }

    fn build(document: &Document) -> Result<Self, Vec<Diagnostic>> {
        let file = config::parse::<Self>(&document.expanded()?).and_then(Self::check);
        let file = file.map_err(|error| document.locate_all([error]))?;
        let mut file = Self { document: Some(document.clone()), ..file };
        let own = file.kafka.take();
        let resolved = own
            .zip(file.document.as_ref())
            .map(|(own, document)| kafka::resolve("kafka", &own, document, &file));
        file.kafka = resolved.transpose().map_err(|diagnostic| vec![diagnostic])?;
        let folder = file.folder().to_owned();
        file.history_path = file.history_path.take().map(|path| folder.join(path));
        let Api { allowed_files, allowed_folders, .. } = &mut file.api;
        allowed_files.iter_mut().chain(allowed_folders).for_each(|path| *path = folder.join(&path));
        Ok(file)
    }

    /// A digest of the current values of the references that connections and the cluster's Kafka
    /// depend on. `None` if one cannot be resolved. It can block.
    pub(crate) fn digest_of_values(&self) -> Option<String> {
        let own = self.document.iter().map(|document| (document, &["kafka", "connections"][..]));
        let named =
            self.kafka_document.iter().map(|each| (each, &["sink", "checkpoints", "source"][..]));
        let sections = own.chain(named).flat_map(|(document, keys)| {
            keys.iter().map(|key| expand::digest_of_values(&document.tree[key], &document.folder))
        });
        sections.collect()
    }

    /// The same file, with the current values of its references. It can block.
    pub(crate) fn with_current_values(&self) -> Result<Self, Vec<Diagnostic>> {
        let mut fresh = self.document.as_ref().map(Self::build).transpose()?.unwrap_or_default();
        if let Some(document) = &self.kafka_document {
            let named = kafka::named_by(&pipeline::expanded(document)?, document, &fresh);
            let others = self.kafkas_of_pipelines.iter().skip(1).cloned();
            fresh.kafkas_of_pipelines = named.into_iter().take(1).chain(others).collect();
            fresh.kafka = self.kafka.as_ref().and(fresh.kafkas_of_pipelines.first().cloned());
        }
        Ok(fresh)
    }

    /// Returns the connection's name, its keys, and the document that defines it.
    pub(super) fn connection(&self, name: &str) -> Result<(&str, &Value, &Document), ConfigError> {
        let known: Vec<_> = self.connections.keys().map(String::as_str).collect();
        match (self.connections.get_key_value(name), &self.document) {
            (Some((name, keys)), Some(file)) => Ok((name, keys, file)),
            _ if known.is_empty() => Err(ConfigError::new(
                "needs a worker file with `connections`; pass it with --config",
            )),
            _ => Err(ConfigError::unknown("connection", name, &known)),
        }
    }

    /// The keys of the Kafka that holds the cluster's own topics.
    pub(crate) fn cluster_kafka(&self) -> Option<&Value> {
        self.kafka.as_ref().or(self.kafkas_of_pipelines.first())
    }

    /// The base folder for relative paths in the worker file.
    pub(crate) fn folder(&self) -> &Path {
        self.document.as_ref().map_or(Path::new(""), |document| &document.folder)
    }

    pub(crate) fn path(&self) -> Option<&Path> {
        self.document.as_ref().map(|document| &*document.path)
    }

    /// The file's content, with `${...}` not expanded.
    pub(crate) fn tree(&self) -> &Value {
        self.document.as_ref().map_or(&Value::Null, |document| &document.tree)
    }

    pub(crate) fn names(&self) -> Names {
        self.names.resolve(&self.cluster).expect("it was checked")
    }

    fn check(self) -> Result<Self, ConfigError> {
        // Dots are refused so that, in every derived name, the cluster's name ends at the first
        // dot.
        if check_name(&self.cluster).is_err() || self.cluster.contains('.') {
            return Err(
                ConfigError::new("expected 1 to 100 letters, digits, `_` or `-`").under("cluster")
            );
        }
        if self.memory_limit.0 < 16 << 20 {
            return Err(ConfigError::new("must be at least 16MiB").under("memory_limit"));
        }
        if !(1..=300).contains(&self.session_timeout.0.as_secs()) {
            return Err(ConfigError::new("must be from 1s to 5m").under("session_timeout"));
        }
        if self.api.token.as_ref().is_some_and(|token| token.expose().trim().is_empty()) {
            return Err(ConfigError::new("is empty").under("token").under("api"));
        }
        let has_store =
            |name: &String| name.starts_with("secretsmanager:") || name.starts_with("ssm:");
        if !self.api.allowed_secrets.iter().all(has_store) {
            let error = ConfigError::new("each entry must begin with `secretsmanager:` or `ssm:`");
            return Err(error.under("allowed_secrets").under("api"));
        }
        if !(1..=10_000).contains(&self.kafka_connections_per_second) {
            let error = ConfigError::new("must be from 1 to 10000");
            return Err(error.under("kafka_connections_per_second"));
        }
        self.internal_topics.check().map_err(|error| error.under("internal_topics"))?;
        self.names.resolve(&self.cluster).map_err(|error| error.under("names"))?;
        if let Some((name, _)) = self.connections.iter().find(|(_, keys)| !keys.is_object()) {
            let error = ConfigError::new("expected a map of keys, such as `brokers` and `auth`");
            return Err(error.under(name).under("connections"));
        }
        Ok(self)
    }
}

/// An address to listen on.
#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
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
