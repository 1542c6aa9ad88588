//! The config keys of the `opensearch` sink, and the sink itself.

use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::batching::{BatchConfig, Batcher, Limits, TASK_MEMORY};
use shardgate_api::config::{ConfigError, RecordTemplate, Secret};
use shardgate_api::connect::ConnectClass;
use shardgate_api::metrics::Metrics;
use shardgate_api::{
    Checklist, Context, Error, Location, Need, Record, Result, Sink, SinkConfig, Writer, WriterId,
    async_trait,
};
use shardgate_http::{
    Auth, Client, Compression, HeaderMap, HeaderValue, Method, Request, Tls, Url, host_of,
    parse_url,
};

use crate::action::{Encoder, is_index_name};
use crate::client::BulkClient;

const TIMEOUT: Duration = Duration::from_secs(45);

/// A response has a few hundred bytes for each refused document.
const MAX_RESPONSE_BYTES: usize = 8 << 20;
const MAX_DOCUMENTS: usize = 10_000;

/// Writes documents to OpenSearch or Elasticsearch. A record that is sent again makes no second document.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OpenSearchSinkConfig {
    /// The cluster's URL.
    #[schemars(extend("examples" = ["http://127.0.0.1:9200"]))]
    url: String,
    /// The index, alias or data stream. It may contain `{topic}`, `{key}`, `{field:NAME}`, `{header:NAME}`, and `{date}`, `{year}`, `{month}`, `{day}` and `{hour}` of the record's timestamp.
    #[schemars(extend("examples" = ["orders"]))]
    index: String,
    /// How a record changes the index. Default: `insert`.
    #[serde(default)]
    mode: Mode,
    /// For `upsert`: what a tombstone does. Default: `delete`.
    on_tombstone: Option<OnTombstone>,
    /// Whether `index` is a data stream. A document without `@timestamp` then gets the record's timestamp.
    #[serde(default)]
    data_stream: bool,
    /// How requests are compressed. Default: `none`.
    #[serde(default)]
    compression: Compression,
    /// How to log in.
    auth: Option<Auth>,
    /// An encoded API key of Elasticsearch, instead of `auth`.
    api_key: Option<Secret>,
    /// Certificates for an `https` URL.
    tls: Option<Tls>,
    /// The size and the number of a task's requests.
    #[serde(default)]
    batch: BatchConfig,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Mode {
    /// Each record adds a document, whose id is the record's id.
    #[default]
    Insert,
    /// A record replaces the document whose id is its key.
    Upsert,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum OnTombstone {
    /// It deletes the document whose id is its key.
    Delete,
    /// It is rejected.
    Reject,
}

/// What all tasks of the sink share.
pub(crate) struct Settings {
    pub client: Client,
    url: Url,
    pub host: String,
    headers: HeaderMap,
    pub encoder: Encoder,
    pub compression: Compression,
    pub limits: Limits,
    pub metrics: Metrics,
}

impl Settings {
    /// A request for `endpoint` below the cluster's URL.
    pub(crate) fn request(&self, method: Method, endpoint: &str) -> Request {
        let mut request = Request::new(method, self.url.clone());
        request.url.set_path(&format!("{}/{endpoint}", self.url.path().trim_end_matches('/')));
        request.headers = self.headers.clone();
        request
    }
}

impl SinkConfig for OpenSearchSinkConfig {
    const TYPE: &'static str = "opensearch";
    const LOCATION: Location = Location::Shared(&["index"]);
    const CONNECT_CLASSES: &'static [ConnectClass] = &[crate::connect::CONFLUENT];

    fn build(self, context: &Context) -> Result<impl Sink, ConfigError> {
        let url = parse_url(&self.url).map_err(|error| error.under("url"))?;
        let index = RecordTemplate::new(self.index.trim()).map_err(|error| error.under("index"))?;
        let limits = self.batch.limits().map_err(|error| error.under("batch"))?;
        let is_upsert = self.mode == Mode::Upsert;
        let problems = [
            (
                url.query().is_some() || url.path().trim_end_matches('/').ends_with("/_bulk"),
                "url",
                "expected the cluster's URL, without `/_bulk` or a query",
            ),
            (
                !is_index_name(&index.example("a")),
                "index",
                "expected a name in lower case that begins with a letter or a digit, without spaces or any of \\ / * ? \" < > | , # :",
            ),
            (
                is_upsert && index.uses_time(),
                "index",
                "with `upsert`, a key's records must go to one index, so it cannot depend on their time",
            ),
            (
                is_upsert && self.data_stream,
                "data_stream",
                "a data stream takes only inserts; remove `mode: upsert`",
            ),
            (
                !is_upsert && self.on_tombstone.is_some(),
                "on_tombstone",
                "has no effect without `mode: upsert`",
            ),
            (
                self.api_key.is_some() && self.auth.is_some(),
                "api_key",
                "does not go with `auth`; remove one",
            ),
            (
                limits.max_items > MAX_DOCUMENTS,
                "batch",
                "`max_records` may be up to 10000 for this sink",
            ),
        ];
        if let Some((_, key, message)) = problems.into_iter().find(|(applies, ..)| *applies) {
            return Err(ConfigError::new(message).under(key));
        }
        let mut headers = HeaderMap::new();
        if let Some(key) = &self.api_key {
            let value = HeaderValue::try_from(format!("ApiKey {}", key.expose().trim()));
            headers.insert(
                "authorization",
                value.map_err(|_| ConfigError::new("has a control character").under("api_key"))?,
            );
        }
        let connection = shardgate_http::Settings {
            auth: self.auth,
            tls: self.tls,
            timeout: TIMEOUT,
            max_response_bytes: MAX_RESPONSE_BYTES,
            uses_proxy: true,
        };
        let deletes = is_upsert && self.on_tombstone != Some(OnTombstone::Reject);
        Ok(OpenSearchSink(Arc::new(Settings {
            client: Client::new(connection, &[&url], context)?,
            host: host_of(&url),
            url,
            headers,
            encoder: Encoder { index, is_upsert, deletes, adds_timestamp: self.data_stream },
            compression: self.compression,
            limits,
            metrics: context.metrics(),
        })))
    }
}

struct OpenSearchSink(Arc<Settings>);

#[async_trait]
impl Sink for OpenSearchSink {
    async fn open(&self, _: WriterId) -> Result<Box<dyn Writer>> {
        Ok(Box::new(Batcher::new(BulkClient::new(Arc::clone(&self.0)), &self.0.metrics)))
    }

    fn needs_identity(&self) -> bool {
        true
    }

    /// The server forgets a deletion, so a version alone would not stop a replay from undoing one.
    fn replaces_by_key(&self) -> bool {
        self.0.encoder.is_upsert
    }

    async fn replaced_keys(&self, records: &[Record]) -> Result<Vec<Option<Vec<u8>>>> {
        Ok(records.iter().map(|record| self.0.encoder.replaced_key(record)).collect())
    }

    fn delivery_details(&self) -> Option<String> {
        let Encoder { is_upsert, adds_timestamp, index, .. } = &self.0.encoder;
        let mut details = String::from(match (is_upsert, adds_timestamp) {
            (true, _) => {
                "Each key has one document, and a late or repeated write never replaces a newer one. A deletion \
                 is remembered for the index's `gc_deletes`. Records without a timestamp count as new when they are read again"
            }
            (false, true) => {
                "A record that is sent again makes no second document, unless the data stream has rolled over in between"
            }
            (false, false) => {
                "A record that is sent again makes no second document, unless an alias has moved to another index in between"
            }
        });
        if index.uses_time() {
            details +=
                ". A record without a timestamp goes to the index for the time at which it is sent";
        }
        Some(details)
    }

    fn task_memory(&self) -> usize {
        TASK_MEMORY
    }

    async fn check(&self, list: &mut Checklist) {
        let Settings { client, host, .. } = &*self.0;
        // The server checks the login and the permission for `_bulk` first, and then refuses the empty body.
        let response = client.send(self.0.request(Method::POST, "_bulk").json("\n")).await;
        let outcome = response.map_err(Error::retry).and_then(|response| {
            let is_of_server = response
                .body
                .as_ref()
                .is_ok_and(|body| String::from_utf8_lossy(body).contains("_exception"));
            match response.answer(host)? {
                _ if response.status == 400 && is_of_server => Ok(()),
                _ => Err(Error::retry(format!(
                    "{}, which is not how a cluster answers. Check `url`",
                    response.describe(host)
                ))),
            }
        });
        if list.tried(format!("call `_bulk` at {host}"), outcome).is_some() {
            list.warn("writing a document was not tried", "that would change the index");
        }
    }

    fn needs(&self) -> Vec<Need> {
        let Encoder { index, deletes, .. } = &self.0.encoder;
        let actions = ["create_index", "bulk", "index", "delete"];
        let actions = actions[..3 + usize::from(*deletes)]
            .iter()
            .map(|action| format!("{action} on {}", index.example("*")));
        let actions: Vec<_> = actions.collect();
        self.0.client.needs(&self.0.host, &Vec::from_iter(actions.iter().map(String::as_str)))
    }
}
