//! The `kinesis` sink and its configuration. It writes with PutRecords, at least once.

mod client;
mod distribution;
mod preflight;

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::batching::Batcher;
use shardgate_api::config::{ByteSize, ConfigError};
use shardgate_api::metrics::Metrics;
use shardgate_api::{
    Checklist, Context, Location, Need, Result, Sink, SinkConfig, Writer, WriterId, async_trait,
};
use shardgate_aws::{Access, AssumeRole};
use tokio::sync::OnceCell;

use crate::client::access::resolve_access;
use crate::client::service::ServiceClient;
use crate::client::stream::StreamClient;
use crate::sink::client::PutClient;
use crate::sink::distribution::DistributionCheck;

/// Writes to an Amazon Kinesis data stream, at least once. Credentials come from the default AWS
/// provider chain.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct KinesisSinkConfig {
    /// The stream's name or ARN.
    #[schemars(extend("examples" = ["outgoing"]))]
    stream: String,
    /// The AWS region. Default: the region in the ARN, else the one from the AWS provider chain.
    region: Option<String>,
    /// A URL to call instead of the AWS endpoint.
    endpoint: Option<String>,
    /// An IAM role to assume for writing.
    assume_role: Option<AssumeRole>,
    /// The stream's size limit for a record's key and value together, up to 10MiB. Default: 1MiB.
    max_record_size: Option<ByteSize>,
    /// Packs records with the same key into KPL aggregates, which is much faster for a busy key. The
    /// stream's readers must unpack them, as the KCL does.
    #[serde(default)]
    aggregate: bool,
}

impl SinkConfig for KinesisSinkConfig {
    const TYPE: &'static str = "kinesis";
    const LOCATION: Location = Location::Shared(&["stream"]);

    fn build(self, context: &Context) -> Result<impl Sink, ConfigError> {
        let Self { stream, region, endpoint, assume_role, max_record_size, aggregate } = self;
        let max_record_bytes = max_record_size.map_or(1 << 20, |size| size.0);
        if !(1 << 10..=10 << 20).contains(&max_record_bytes) {
            return Err(ConfigError::new("must be from 1KiB to 10MiB").under("max_record_size"));
        }
        let own = Access { region, endpoint, assume_role };
        let access = resolve_access(&stream, own, &Access::default())?;
        let aggregation = aggregate.then(Arc::default);
        Ok(KinesisSink {
            stream,
            access,
            max_record_bytes,
            aggregation,
            metrics: context.metrics(),
            service: OnceCell::new(),
        })
    }
}

struct KinesisSink {
    stream: String,
    access: Access,
    max_record_bytes: usize,
    /// `None` without `aggregate`.
    aggregation: Option<Arc<DistributionCheck>>,
    metrics: Metrics,
    service: OnceCell<Arc<ServiceClient>>,
}

#[async_trait]
impl Sink for KinesisSink {
    fn task_memory(&self) -> usize {
        shardgate_api::batching::TASK_MEMORY
    }

    async fn open(&self, _: WriterId) -> Result<Box<dyn Writer>> {
        let connect = || async { ServiceClient::connect(&self.access).await.map(Arc::new) };
        let service = Arc::clone(self.service.get_or_try_init(connect).await?);
        let client = StreamClient::new(service, &self.stream);
        let client = PutClient::new(
            client,
            self.stream.clone(),
            self.max_record_bytes,
            self.aggregation.clone(),
        );
        Ok(Box::new(Batcher::new(client, &self.metrics)))
    }

    async fn check(&self, list: &mut Checklist) {
        let put = async {
            let client = StreamClient::new(
                Arc::new(ServiceClient::connect(&self.access).await?),
                &self.stream,
            );
            if self.aggregation.is_some() {
                client.describe().await?;
            }
            preflight::try_putting(&client, &self.stream).await
        };
        list.tried(format!("write to the stream {}", self.stream), put.await);
    }

    fn needs(&self) -> Vec<Need> {
        preflight::needs(&self.stream, &self.access, self.aggregation.is_some())
    }
}
