//! The config keys of the `http` sink, and the sink itself.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::batching::{BatchConfig, Batcher, Limits, TASK_MEMORY};
use shardgate_api::config::{ConfigError, Interval};
use shardgate_api::connect::ConnectClass;
use shardgate_api::metrics::Metrics;
use shardgate_api::{
    Checklist, Context, Error, Location, Need, Result, Sink, SinkConfig, Writer, WriterId,
    async_trait,
};
use shardgate_http::{Auth, Client, Compression, Request, Tls};

use crate::client::HttpClient;
use crate::target::Target;

/// The sink reads no response, so a longer one is cut off.
const MAX_RESPONSE_BYTES: usize = 64 << 10;

/// Sends records to an HTTP endpoint, at least once and in order for each key.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HttpSinkConfig {
    /// The URL. Its path and query may contain `{topic}`, `{key}`, `{field:NAME}`, `{header:NAME}`, and `{date}`, `{year}`, `{month}`, `{day}` and `{hour}` of the record's timestamp.
    #[schemars(extend("examples" = ["https://hooks.example/orders"]))]
    url: String,
    /// The method. Default: `post`.
    #[serde(default)]
    method: Method,
    /// Headers for each request. Their values may have the same placeholders as `url`.
    #[serde(default)]
    headers: BTreeMap<String, String>,
    /// The form of a request's body. Default: `jsonl`.
    #[serde(default)]
    format: Format,
    /// For the JSON formats: a field to add to each value, with the record's id.
    id_field: Option<String>,
    /// How bodies are compressed. Default: `none`.
    #[serde(default)]
    compression: Compression,
    /// How to log in.
    auth: Option<Auth>,
    /// Certificates for an `https` URL.
    tls: Option<Tls>,
    /// The size and the number of a task's requests.
    #[serde(default)]
    batch: BatchConfig,
    /// The most requests a second, for all tasks together. Default: no limit.
    rate_limit: Option<f64>,
    /// The time for a request and its response, up to 45s. Default: 30s.
    timeout: Option<Interval>,
    /// Statuses that have another meaning than usual.
    #[serde(default)]
    statuses: Statuses,
}

#[derive(Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Method {
    #[default]
    Post,
    Put,
    Patch,
    Delete,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Format {
    /// A line for each value, which must be JSON.
    #[default]
    Jsonl,
    /// A JSON array of the values.
    JsonArray,
    /// A request for each record, with its value unchanged.
    Raw,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Statuses {
    /// Statuses that mean that the records are stored, such as 409 for a duplicate.
    pub accept: Vec<u16>,
    /// Statuses after which the request is sent again.
    pub retry: Vec<u16>,
    /// Statuses that reject the record that has caused them.
    pub reject: Vec<u16>,
}

/// What all tasks of the sink share.
pub(crate) struct Settings {
    pub client: Client,
    pub target: Target,
    pub method: shardgate_http::Method,
    pub format: Format,
    pub id_field: Option<String>,
    pub compression: Compression,
    pub limits: Limits,
    pub statuses: Statuses,
    pub has_accepted: AtomicBool,
    /// Counts the records that were refused alone. It outlasts the recoveries of the tasks.
    pub refusals: AtomicUsize,
    metrics: Metrics,
}

impl SinkConfig for HttpSinkConfig {
    const TYPE: &'static str = "http";
    const LOCATION: Location = Location::Local(&["url"]);
    const CONNECT_CLASSES: &'static [ConnectClass] = &[crate::connect::CONFLUENT];

    fn build(self, context: &Context) -> Result<impl Sink, ConfigError> {
        let wrong = |key, message| Err(ConfigError::new(message).under(key));
        let mut limits = self.batch.limits().map_err(|error| error.under("batch"))?;
        if self.format == Format::Raw {
            limits.max_items = 1;
        }
        match self.rate_limit {
            Some(rate) if (0.01..=1e6).contains(&rate) => {
                limits.spacing = Duration::from_secs_f64(f64::from(context.tasks) / rate)
            }
            Some(_) => {
                return wrong("rate_limit", "must be from 0.01 to 1000000 requests a second");
            }
            None => {}
        }
        let timeout = self.timeout.map_or(Duration::from_secs(30), |timeout| timeout.0);
        if !(Duration::from_millis(10)..=Duration::from_secs(45)).contains(&timeout) {
            return wrong("timeout", "must be from 10ms to 45s");
        }
        if self.id_field.is_some() && self.format == Format::Raw {
            return wrong(
                "id_field",
                "has no effect with `format: raw`, whose requests have the header `Idempotency-Key`",
            );
        }
        let Statuses { accept, retry, reject } = &self.statuses;
        let all = [&accept[..], retry, reject].concat();
        if (0..all.len())
            .any(|index| !(200..600).contains(&all[index]) || all[..index].contains(&all[index]))
        {
            return wrong("statuses", "expected statuses from 200 to 599, each in one list");
        }
        if self.auth.is_some()
            && self.headers.keys().any(|name| name.eq_ignore_ascii_case("authorization"))
        {
            return wrong("headers", "`auth` sets the header `Authorization`; remove one");
        }
        let target = Target::new(&self.url, &self.headers, self.format)?;
        let connection = shardgate_http::Settings {
            auth: self.auth,
            tls: self.tls,
            timeout,
            max_response_bytes: MAX_RESPONSE_BYTES,
            uses_proxy: true,
        };
        Ok(HttpSink(Arc::new(Settings {
            client: Client::new(connection, &[&target.example], context)?,
            target,
            method: match self.method {
                Method::Post => shardgate_http::Method::POST,
                Method::Put => shardgate_http::Method::PUT,
                Method::Patch => shardgate_http::Method::PATCH,
                Method::Delete => shardgate_http::Method::DELETE,
            },
            format: self.format,
            id_field: self.id_field,
            compression: self.compression,
            limits,
            statuses: self.statuses,
            has_accepted: AtomicBool::new(false),
            refusals: AtomicUsize::new(0),
            metrics: context.metrics(),
        })))
    }
}

struct HttpSink(Arc<Settings>);

#[async_trait]
impl Sink for HttpSink {
    async fn open(&self, _: WriterId) -> Result<Box<dyn Writer>> {
        Ok(Box::new(Batcher::new(
            HttpClient { settings: Arc::clone(&self.0), last_destination: Arc::default() },
            &self.0.metrics,
        )))
    }

    fn needs_identity(&self) -> bool {
        self.0.limits.max_items == 1 || self.0.id_field.is_some()
    }

    fn delivery_details(&self) -> Option<String> {
        let place = match &self.0.id_field {
            Some(field) => format!("the field `{field}`"),
            None => self.needs_identity().then(|| "the header `Idempotency-Key`".into())?,
        };
        Some(format!("A record that is sent again has the same id in {place}"))
    }

    fn task_memory(&self) -> usize {
        TASK_MEMORY
    }

    async fn check(&self, list: &mut Checklist) {
        let Settings { client, target, .. } = &*self.0;
        let response = client
            .send(Request::new(shardgate_http::Method::OPTIONS, target.example.clone()))
            .await;
        if let Some(response) =
            list.tried(format!("reach {}", target.host), response.map_err(Error::retry))
        {
            let remark = format!(
                "that would deliver a record. To OPTIONS, {}",
                response.describe(&target.host)
            );
            list.warn("sending a record was not tried", remark);
        }
    }

    fn needs(&self) -> Vec<Need> {
        self.0.client.needs(&self.0.target.host, &[self.0.method.as_str()])
    }
}
