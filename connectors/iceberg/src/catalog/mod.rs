//! A client for Iceberg's REST catalog API.

pub(crate) mod name;
pub(crate) mod table;

use std::time::{Duration, Instant};

use iceberg::{TableRequirement, TableUpdate};
use serde::Deserialize;
use serde_json::{Value, json};
use shardgate_api::config::ConfigError;
use shardgate_api::{Context, Error, Result};
use shardgate_aws::Access;
use shardgate_http::{Client, HeaderValue, Method, Request, Settings, Url, host_of, parse_url};
use tokio::sync::OnceCell;
use tokio::time::sleep;

use self::name::TableName;
use self::table::{Properties, Table};
use crate::config::CatalogKeys;

const TIMEOUT: Duration = Duration::from_secs(25);
const MAX_RESPONSE_BYTES: usize = 32 << 20;
const SHOWN_CHARS: usize = 300;

/// A read that the catalog throttles or fails is repeated after these pauses.
const PAUSES: [Duration; 3] =
    [Duration::from_millis(200), Duration::from_secs(1), Duration::from_secs(3)];

pub(crate) struct Catalog {
    client: Client,
    url: Url,
    pub warehouse: Option<String>,
    config: OnceCell<ServerConfig>,
}

struct ServerConfig {
    namespaces: Url,
    /// Joins the levels of a namespace in a URL.
    separator: String,
    properties: Properties,
}

/// What became of a request to change a table.
pub(crate) enum Outcome {
    Applied(Box<Table>),
    /// A requirement did not hold, because someone else has changed or dropped the table.
    Conflict,
    /// The catalog does not accept the change.
    Refused(Error),
    /// The change may have been applied, or may still be.
    Unknown(Error),
}

struct Reply {
    status: u16,
    body: Vec<u8>,
}

impl Reply {
    fn error(&self) -> Value {
        serde_json::from_slice::<Value>(&self.body).map_or(Value::Null, |mut body| {
            body.get_mut("error").map(Value::take).unwrap_or_default()
        })
    }

    /// A bare 404 may come from a proxy, or mean a wrong URL.
    fn is_missing(&self) -> bool {
        let is_of_catalog = |kind: &str| {
            ["nosuch", "no_such", "notfound", "not_found"]
                .iter()
                .any(|part| kind.to_lowercase().contains(part))
        };
        self.status == 404 && self.error()["type"].as_str().is_some_and(is_of_catalog)
    }
}

impl Catalog {
    pub(crate) fn new(keys: CatalogKeys, context: &Context) -> Result<Self, ConfigError> {
        let CatalogKeys { url, warehouse, auth, tls } = keys;
        let url = parse_url(url.trim().trim_end_matches('/').trim_end_matches("/v1"))?;
        let settings = Settings {
            auth,
            tls,
            timeout: TIMEOUT,
            max_response_bytes: MAX_RESPONSE_BYTES,
            uses_proxy: true,
        };
        let client = Client::new(settings, &[&url], context)?;
        Ok(Self { client, url, warehouse, config: OnceCell::new() })
    }

    pub(crate) fn host(&self) -> String {
        host_of(&self.url)
    }

    pub(crate) fn aws_login(&self) -> Option<(&str, &Access)> {
        self.client.aws_login()
    }

    async fn config(&self) -> Result<&ServerConfig> {
        #[derive(Deserialize)]
        struct Response {
            defaults: Option<Properties>,
            overrides: Option<Properties>,
        }
        let fetch = || async {
            const ACTION: &str = "send its configuration";
            let mut url = joined(&self.url, &["v1", "config"]);
            if let Some(warehouse) = &self.warehouse {
                url.query_pairs_mut().append_pair("warehouse", warehouse);
            }
            let reply = self.get(url).await?;
            let response = serde_json::from_slice(&reply.body).ok().filter(|_| reply.status == 200);
            let Response { defaults, overrides } =
                response.ok_or_else(|| self.refusal(ACTION, &reply))?;
            let properties: Properties = defaults.into_iter().chain(overrides).flatten().collect();
            // The prefix is already escaped, and can have several segments.
            let mut base = joined(&self.url, &["v1"]);
            if let Some(prefix) = properties.get("prefix") {
                base.set_path(&format!("{}/{}", base.path(), prefix.trim_matches('/')));
            }
            let separator = properties.get("namespace-separator").map_or("%1F", String::as_str);
            let separator = if separator.eq_ignore_ascii_case("%2E") { "." } else { "\u{1f}" };
            Ok(ServerConfig {
                namespaces: joined(&base, &["namespaces"]),
                separator: separator.into(),
                properties,
            })
        };
        self.config.get_or_try_init(fetch).await
    }

    /// The URL of `path` below a namespace.
    async fn url_in(&self, namespace: &str, path: &[&str]) -> Result<Url> {
        let ServerConfig { namespaces, separator, .. } = self.config().await?;
        Ok(joined(&joined(namespaces, &[&namespace.replace('.', separator)]), path))
    }

    async fn send(&self, mut request: Request) -> Result<Reply> {
        let delegation = HeaderValue::from_static("vended-credentials");
        request.headers.insert("x-iceberg-access-delegation", delegation);
        let unreachable =
            |cause| Error::retry(format!("cannot reach the catalog at {}: {cause}", self.host()));
        let response = self.client.send(request).await;
        let response = response.map_err(|failure| unreachable(failure.to_string()))?;
        Ok(Reply { status: response.status.as_u16(), body: response.body.map_err(unreachable)? })
    }

    async fn get(&self, url: Url) -> Result<Reply> {
        let (mut pauses, started) = (PAUSES.into_iter(), Instant::now());
        loop {
            let reply = self.send(Request::new(Method::GET, url.clone())).await;
            let is_transient =
                reply.as_ref().map_or(true, |reply| matches!(reply.status, 429 | 500..));
            match pauses.next().filter(|_| is_transient && started.elapsed() < TIMEOUT) {
                Some(pause) => sleep(pause).await,
                None => return reply,
            }
        }
    }

    async fn post(&self, url: Url, body: &Value) -> Result<Reply> {
        self.send(Request::new(Method::POST, url).json(body.to_string())).await
    }

    fn refusal(&self, action: &str, reply: &Reply) -> Error {
        let error = reply.error();
        let cause: String = match (reply.status, error["message"].as_str()) {
            // The catalog's own message could quote the credentials.
            (401 | 403 | 419, _) => "check `catalog.auth` and its permissions".into(),
            (_, Some(message)) => message.chars().filter(|each| !each.is_control()).take(SHOWN_CHARS).collect(),
            (429 | 500.., None) => "it gave no reason".into(),
            (_, None) => "its response is not that of Iceberg's REST API. Check the URL's path, and `catalog.warehouse`".into(),
        };
        Error::retry(format!(
            "the catalog at {} would not {action} (HTTP {}): {cause}",
            self.host(),
            reply.status
        ))
    }

    async fn parse(&self, name: &TableName, reply: &Reply) -> Result<Table> {
        Table::parse(name, &reply.body, &self.config().await?.properties)
    }

    /// Returns `None` if the table does not exist.
    pub(crate) async fn load(&self, name: &TableName) -> Result<Option<Table>> {
        let reply =
            self.get(self.url_in(name.namespace(), &["tables", name.table()]).await?).await?;
        match reply.status {
            200 => self.parse(name, &reply).await.map(Some),
            _ if reply.is_missing() => Ok(None),
            _ => Err(self.refusal(&format!("load the table {name}"), &reply)),
        }
    }

    /// Loads the table that had `uuid`, and fails if that table is gone.
    pub(crate) async fn load_same(&self, name: &TableName, uuid: &str) -> Result<Table> {
        Table::require(self.load(name).await?, name, uuid)
    }

    /// Counts a namespace's tables, up to about `limit`. Returns `None` if it does not exist.
    pub(crate) async fn count_tables(
        &self,
        namespace: &str,
        limit: usize,
    ) -> Result<Option<usize>> {
        let (first, mut count) = (self.url_in(namespace, &["tables"]).await?, 0);
        let mut url = first.clone();
        loop {
            let reply = self.get(url).await?;
            let page: Value = serde_json::from_slice(&reply.body).unwrap_or_default();
            let tables = match page["identifiers"].as_array() {
                Some(tables) if reply.status == 200 => tables.len(),
                _ if reply.is_missing() => return Ok(None),
                _ => return Err(self.refusal(&format!("list the tables of {namespace}"), &reply)),
            };
            count += tables;
            let next = page["next-page-token"].as_str().filter(|token| !token.is_empty());
            let Some(token) = next.filter(|_| tables > 0 && count < limit) else {
                return Ok(Some(count));
            };
            url = first.clone();
            url.query_pairs_mut().append_pair("pageToken", token);
        }
    }

    /// Creates a table, and its namespace if necessary. Succeeds if someone else has created it first.
    pub(crate) async fn create(&self, name: &TableName, request: &Value) -> Result<()> {
        let url = self.url_in(name.namespace(), &["tables"]).await?;
        let mut reply = self.post(url.clone(), request).await?;
        if reply.status == 404 {
            let levels: Vec<_> = name.namespace().split('.').collect();
            for depth in 1..=levels.len() {
                let namespace = json!({ "namespace": levels[..depth], "properties": {} });
                let reply = self.post(self.config().await?.namespaces.clone(), &namespace).await?;
                if depth == levels.len() && !matches!(reply.status, 200 | 409) {
                    return Err(
                        self.refusal(&format!("create the namespace {}", name.namespace()), &reply)
                    );
                }
            }
            reply = self.post(url, request).await?;
        }
        match reply.status {
            200 | 409 => Ok(()),
            // Some catalogs report a lost race as an internal error.
            500.. if self.load(name).await?.is_some() => Ok(()),
            _ => Err(self.refusal(&format!("create the table {name}"), &reply)),
        }
    }

    /// Sends one request, and never repeats it.
    pub(crate) async fn commit(
        &self,
        name: &TableName,
        requirements: &[TableRequirement],
        updates: &[TableUpdate],
    ) -> Result<Outcome> {
        let url = self.url_in(name.namespace(), &["tables", name.table()]).await?;
        let identifier = json!({ "namespace": Vec::from_iter(name.namespace().split('.')), "name": name.table() });
        let request =
            json!({ "identifier": identifier, "requirements": requirements, "updates": updates });
        let reply = match self.post(url, &request).await {
            Ok(reply) => reply,
            Err(error) => return Ok(Outcome::Unknown(error)),
        };
        let refusal = || self.refusal(&format!("commit to the table {name}"), &reply);
        Ok(match reply.status {
            200 => Outcome::Applied(self.parse(name, &reply).await?.into()),
            409 => Outcome::Conflict,
            404 if reply.is_missing() => Outcome::Conflict,
            408 | 429 | 500.. => Outcome::Unknown(refusal()),
            _ => Outcome::Refused(refusal()),
        })
    }
}

/// Appends each item of `path` as one escaped segment.
fn joined(base: &Url, path: &[&str]) -> Url {
    let mut url = base.clone();
    if let Ok(mut segments) = url.path_segments_mut() {
        segments.pop_if_empty().extend(path);
    }
    url
}
