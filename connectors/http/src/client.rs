//! Encodes records, sends them, and classifies the answer.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use shardgate_api::batching::{Answer, BatchClient, Item, Limits};
use shardgate_api::json::Json;
use shardgate_api::{Bytes, Error, Record, RecordId, Result, async_trait};
use shardgate_http::{HeaderValue, Request, Response};

use crate::config::{Format, Settings};

/// A server that refuses this many records, and has accepted none, probably refuses the request's form.
const MAX_REFUSALS_AT_START: usize = 10;

pub(crate) struct HttpClient {
    pub settings: Arc<Settings>,
    pub last_destination: Arc<str>,
}

pub(crate) struct Message {
    /// Shared with the previous message if it is the same.
    destination: Arc<str>,
    body: Bytes,
    id: Option<RecordId>,
}

impl HttpClient {
    fn body(&self, record: &Record) -> Result<Bytes, String> {
        let value = record
            .value
            .as_ref()
            .ok_or("it is a tombstone, which has no body. Drop tombstones with a `filter`")?;
        let not_json =
            |cause| format!("its value is not JSON: {cause}. `format: raw` accepts any value");
        match (&self.settings.id_field, self.settings.format) {
            (_, Format::Raw) => Ok(value.clone()),
            (None, _) => shardgate_lines::json_line(value).map_err(not_json),
            (Some(field), _) => match Json::parse(value)
                .map_err(|error| not_json(error.to_string()))?
            {
                Json::Object(fields) if fields.get(field).is_some() => {
                    Err(format!("its value already has the field `{field}` of `id_field`"))
                }
                Json::Object(mut fields) => {
                    fields.insert(&**field, record.require_identity()?.id.to_string());
                    let json =
                        Json::Object(fields).to_bytes().map_err(|error| error.to_string())?;
                    shardgate_lines::json_line(&json).map_err(not_json)
                }
                other => {
                    Err(format!("its value is {}, and `id_field` needs an object", other.kind()))
                }
            },
        }
    }

    fn classify(&self, response: &Response, records: usize) -> Result<Answer> {
        let (Settings { statuses, target, has_accepted, refusals, .. }, status) =
            (&*self.settings, response.status.as_u16());
        let cause = || response.describe(&target.host);
        let answer = match status {
            _ if statuses.accept.contains(&status) => Answer::Accepted,
            _ if statuses.retry.contains(&status) => {
                Answer::Throttled(cause(), response.retry_after())
            }
            _ if statuses.reject.contains(&status) => return Ok(Answer::Refused(cause())),
            404 | 410 if target.depends_on_record() => {
                return Err(Error::retry(format!(
                    "{}. Check `url`. If that is normal for some records, add {status} to `statuses.accept` or `statuses.reject`",
                    cause()
                )));
            }
            _ => response.answer(&target.host)?,
        };
        match answer {
            Answer::Accepted => has_accepted.store(true, Relaxed),
            Answer::Refused(_) | Answer::TooLarge(_)
                if records == 1
                    && !has_accepted.load(Relaxed)
                    && refusals.fetch_add(1, Relaxed) + 1 >= MAX_REFUSALS_AT_START =>
            {
                return Err(Error::retry(format!(
                    "{} to {MAX_REFUSALS_AT_START} records, and accepted none. Check `url`, `headers`, `format` and \
                     any client certificate. If the records are at fault, add {status} to `statuses.reject`",
                    cause()
                )));
            }
            Answer::Refused(cause) if !has_accepted.load(Relaxed) => {
                return Ok(Answer::Refused(format!(
                    "{cause}. It has accepted no record yet, so also check `url`, `headers` and `format`"
                )));
            }
            _ => {}
        }
        Ok(answer)
    }
}

#[async_trait]
impl BatchClient for HttpClient {
    type Payload = Message;

    async fn limits(&mut self) -> Result<Limits> {
        Ok(self.settings.limits)
    }

    fn encode(&mut self, record: &Record) -> Result<Item<Message>, String> {
        let (body, destination) = (self.body(record)?, self.settings.target.destination(record)?);
        let (bytes, id) = (body.len() + 1, record.identity.as_ref().map(|identity| identity.id));
        if *self.last_destination != destination {
            self.last_destination = destination.into();
        }
        let destination = Arc::clone(&self.last_destination);
        let message = Message { destination: Arc::clone(&destination), body, id };
        Ok(Item::new(bytes, message).ordered_by(record.key.clone()).to(destination))
    }

    async fn send(&self, messages: &[&Message]) -> Result<Answer> {
        let Settings { client, target, method, format, compression, .. } = &*self.settings;
        let (url, headers) = target.resolve(&messages[0].destination);
        let mut request = Request::new(method.clone(), url);
        request.headers = headers;
        if let [Message { id: Some(id), .. }] = messages {
            let key = HeaderValue::try_from(id.to_string()).map_err(Error::fail)?;
            request.headers.entry("idempotency-key").or_insert(key);
        }
        let (open, separator, close) = match format {
            Format::Jsonl => ("", "\n", "\n"),
            Format::JsonArray => ("[", ",", "]"),
            Format::Raw => ("", "", ""),
        };
        let mut body = Vec::with_capacity(
            messages.iter().map(|message| message.body.len() + 1).sum::<usize>() + 1,
        );
        for (index, message) in messages.iter().enumerate() {
            body.extend(if index == 0 { open } else { separator }.bytes());
            body.extend_from_slice(&message.body);
        }
        body.extend(close.bytes());
        request.body = body.into();
        match client.send(request.compressed(*compression).await?).await {
            Ok(response) => self.classify(&response, messages.len()),
            Err(failure) => Ok(failure.answer()),
        }
    }
}
