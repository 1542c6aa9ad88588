use std::sync::Arc;

use shardgate_api::batching::{Answer, BatchClient, Batcher, Item};
use shardgate_api::config::ConfigError;
use shardgate_api::{Context, Record, Result, Sink, SinkConfig, Writer, WriterId, async_trait};
use shardgate_http::{Auth, Client, Method, Request, Settings, Url, parse_url};

/// Sends each value to Splunk's HTTP Event Collector.
#[derive(serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Splunk {
    /// The collector's URL, such as `https://splunk.example:8088/services/collector/event`.
    url: String,
    /// Any `username`, with the collector's token as the `password`.
    auth: Option<Auth>,
}

#[derive(Clone)]
struct Collector {
    client: Arc<Client>,
    url: Url,
    context: Context,
}

impl SinkConfig for Splunk {
    const TYPE: &'static str = "splunk";

    fn build(self, context: &Context) -> Result<impl Sink, ConfigError> {
        let url = parse_url(&self.url).map_err(|error| error.under("url"))?;
        let settings = Settings { auth: self.auth, ..Settings::default() };
        let client = Client::new(settings, &[&url], context)?.into();
        Ok(Collector { client, url, context: context.clone() })
    }
}

#[async_trait]
impl Sink for Collector {
    async fn open(&self, _: WriterId) -> Result<Box<dyn Writer>> {
        Ok(Box::new(Batcher::new(self.clone(), &self.context.metrics())))
    }
}

#[async_trait]
impl BatchClient for Collector {
    type Payload = String;

    fn encode(&mut self, record: &Record) -> Result<Item<String>, String> {
        let text = record.value.as_deref().and_then(|value| str::from_utf8(value).ok());
        let event = serde_json::json!({ "event": text.ok_or("it is not text")? }).to_string();
        Ok(Item::new(event.len(), event).ordered_by(record.key.clone()))
    }

    async fn send(&self, events: &[&String]) -> Result<Answer> {
        let body: String = events.iter().map(|event| event.as_str()).collect();
        self.client.send_batch(Request::new(Method::POST, self.url.clone()).json(body)).await
    }
}
