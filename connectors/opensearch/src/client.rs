//! Sends `_bulk` requests, and classifies the answer for each document.

use std::sync::Arc;

use serde_json::Value;
use shardgate_api::batching::{Answer, BatchClient, Item, Limits};
use shardgate_api::metrics::Counter;
use shardgate_api::{Error, Record, Result, async_trait};
use shardgate_http::{HeaderValue, Method};

use crate::action::Action;
use crate::config::Settings;

const RESPONSE_FIELDS: &str = "filter_path=items.*.status,items.*.error.type,items.*.error.reason,items.*.error.caused_by.reason";

/// The errors that a document causes. Any other error with the status 400 is one of the index or the cluster.
const DOCUMENT_ERRORS: [&str; 8] = [
    "mapper_parsing_exception",
    "document_parsing_exception",
    "strict_dynamic_mapping_exception",
    "mapper_exception",
    "illegal_argument_exception",
    "invalid_index_name_exception",
    "routing_missing_exception",
    "parse_exception",
];

/// The server also calls these problems an illegal argument. Each has the start of its reason, and the advice.
const SETUP_PROBLEMS: [(&str, &str); 7] = [
    ("documents must contain a single-valued timestamp", NEEDS_TIMESTAMP),
    ("data stream timestamp field [@timestamp] is missing", NEEDS_TIMESTAMP),
    (
        "only write ops with an op_type of create",
        "the index is a data stream, which takes only `mode: insert`",
    ),
    ("no write index", "the alias has no write index"),
    ("pipeline with id", "the index's ingest pipeline does not exist"),
    ("Validation Failed: 1: this action would add", "the cluster has reached its limit on shards"),
    (
        "Document ID is not supported",
        "this collection takes no document ids; use one of the type `search`",
    ),
];

const NEEDS_TIMESTAMP: &str =
    "the index is a data stream, which needs `@timestamp`. Set `data_stream: true`";

pub(crate) struct BulkClient {
    settings: Arc<Settings>,
    conflicts: Counter,
}

impl BulkClient {
    pub(crate) fn new(settings: Arc<Settings>) -> Self {
        let help =
            "Writes that the server has ignored, because it has the same document or a newer one";
        Self {
            conflicts: settings.metrics.counter("opensearch_conflicts_total", help, &[]),
            settings,
        }
    }

    /// The server's reason can quote the document, so only the error's type and the field are kept.
    fn classify(&self, item: &Value) -> Result<Answer> {
        let (verb, result) = item.as_object().and_then(|item| item.iter().next()).unzip();
        let (result, host) = (result.unwrap_or(&Value::Null), &self.settings.host);
        let is_name = |kind: &&str| {
            kind.len() <= 64 && kind.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_')
        };
        let kind = result["error"]["type"].as_str().filter(is_name).unwrap_or("no reason");
        let (status, reason) = (
            result["status"].as_u64().unwrap_or(0),
            result["error"]["reason"].as_str().unwrap_or_default(),
        );
        let cause = || format!("{host} has answered {status} for a document ({kind})");
        let inner = result["error"]["caused_by"]["reason"].as_str().unwrap_or_default();
        // With `data_stream`, only a document's own `@timestamp` can be at fault.
        let applies = |(start, problem): &&(&str, &str)| match *problem {
            NEEDS_TIMESTAMP => inner.starts_with(start) && !self.settings.encoder.adds_timestamp,
            _ => reason.starts_with(start),
        };
        if let Some((_, problem)) = SETUP_PROBLEMS.iter().find(applies).filter(|_| status == 400) {
            return Err(Error::retry(format!("{}: {problem}", cause())));
        }
        Ok(match status {
            200..300 => Answer::Accepted,
            404 if verb.is_some_and(|verb| verb == "delete") => Answer::Accepted,
            409 if kind == "version_conflict_engine_exception" => {
                self.conflicts.increment(1);
                Answer::Accepted
            }
            429 if kind == "cluster_block_exception" => Answer::Throttled(
                format!("{}: the index is read-only, probably because a disk is full", cause()),
                None,
            ),
            429 => Answer::Throttled(cause(), None),
            408 | 500.. => Answer::Failed(cause()),
            400 if DOCUMENT_ERRORS.contains(&kind) => {
                Answer::Refused(format!("{}{}", cause(), detail(reason)))
            }
            _ => {
                return Err(Error::retry(format!(
                    "{}. Check that the index is open and writable, and the user's permissions on it",
                    cause()
                )));
            }
        })
    }
}

/// Names the field or the limit in a reason such as "failed to parse field [total] of type [long]".
fn detail(reason: &str) -> String {
    let reason = reason.split("Preview").next().unwrap_or_default();
    let after = |word: &str| {
        let text = reason.split_once(word)?.1.split_once(']')?.0;
        Some(text.chars().take(100).collect::<String>().escape_debug().to_string())
    };
    let field = ["field [", "introduction of [", "mapping for [", "mapper [", "Field ["]
        .into_iter()
        .find_map(after);
    match (field, after("of type [")) {
        _ if reason.contains("Limit of total fields") => {
            ": the index has reached its limit on fields".into()
        }
        (Some(field), Some(kind)) => {
            format!(": the field `{field}` does not fit its type `{kind}`")
        }
        (Some(field), None) => format!(": the field `{field}` does not fit the index's mapping"),
        (None, _) => String::new(),
    }
}

#[async_trait]
impl BatchClient for BulkClient {
    type Payload = Action;

    async fn limits(&mut self) -> Result<Limits> {
        Ok(self.settings.limits)
    }

    fn encode(&mut self, record: &Record) -> Result<Item<Action>, String> {
        let action = self.settings.encoder.encode(record)?;
        let bytes = action.command.len()
            + action.document.as_ref().map_or(0, |document| document.len())
            + 2;
        let key = record.key.clone().filter(|_| self.settings.encoder.is_upsert);
        Ok(Item::new(bytes, action).ordered_by(key))
    }

    async fn send(&self, actions: &[&Action]) -> Result<Answer> {
        let Settings { client, host, compression, .. } = &*self.settings;
        let mut body = Vec::new();
        for line in actions
            .iter()
            .flat_map(|action| [Some(action.command.as_bytes()), action.document.as_deref()])
            .flatten()
        {
            body.extend_from_slice(line);
            body.push(b'\n');
        }
        let mut request = self.settings.request(Method::POST, "_bulk");
        request.url.set_query(Some(RESPONSE_FIELDS));
        request.headers.insert("content-type", HeaderValue::from_static("application/x-ndjson"));
        request.body = body.into();
        let response = match client.send(request.compressed(*compression).await?).await {
            Ok(response) => response,
            Err(failure) => return Ok(failure.answer()),
        };
        let body = match (response.answer(host)?, &response.body) {
            (Answer::Accepted, Ok(body)) => {
                serde_json::from_slice::<Value>(body).unwrap_or_default()
            }
            (Answer::Accepted, Err(cause)) => {
                return Ok(Answer::Failed(format!("cannot read the answer of {host}: {cause}")));
            }
            // A cluster refuses a bad document on its own, so this is about the request as a whole.
            (Answer::Refused(cause), _) => {
                return Err(Error::retry(format!("{cause}. Check `url` and `tls`")));
            }
            (other, _) => return Ok(other),
        };
        match body["items"].as_array().filter(|items| items.len() == actions.len()) {
            Some(items) => items
                .iter()
                .map(|item| self.classify(item))
                .collect::<Result<_>>()
                .map(Answer::Items),
            None => Err(Error::retry(format!(
                "the answer of {host} is not that of `_bulk`. Check `url`"
            ))),
        }
    }
}
