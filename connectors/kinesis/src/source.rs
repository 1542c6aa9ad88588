//! The source: one stream, its start and its shards.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use jiff::Timestamp;
use metrics::{counter, describe_counter};
use shardgate_api::{
    Error, Origin, Reader, Result, Resume, Source, Split, SplitId, Start, async_trait,
};
use tokio::sync::OnceCell;
use tokio::time::Instant;

use crate::calls::Calls;
use crate::config::KinesisSourceConfig;
use crate::page::{Rules, position_after};
use crate::position::Position;
use crate::reader::{ShardReader, Shared};
use crate::stream::{Listing, Stream};

/// Tasks that ask within this time of each other share a listing.
const LISTING_AGE: Duration = Duration::from_millis(400);

const STRAYS: &str = "shardgate_kinesis_out_of_range_records_total";
const THROTTLED: &str = "shardgate_kinesis_throttled_total";

pub(crate) struct KinesisSource {
    config: KinesisSourceConfig,
    pipeline: String,
    /// What `latest` means. Taken now, so that nothing is skipped while Kafka or Kinesis is awaited.
    started: Timestamp,
    connected: OnceCell<Arc<Shared>>,
}

impl KinesisSource {
    pub(crate) fn new(config: KinesisSourceConfig, pipeline: &str) -> Self {
        Self {
            config,
            pipeline: pipeline.to_owned(),
            started: Timestamp::now(),
            connected: OnceCell::new(),
        }
    }

    async fn connect(&self) -> Result<&Arc<Shared>> {
        let connect = async || {
            describe_counter!(STRAYS, "Records in aggregates whose keys belong to another shard");
            describe_counter!(THROTTLED, "Calls that a shard's rate limit refused");
            let labels = [("pipeline", self.pipeline.clone())];
            let rules = Rules {
                deaggregate: self.config.deaggregate,
                out_of_range: self.config.out_of_range,
                strays: counter!(STRAYS, &labels),
                has_warned: AtomicBool::new(false),
            };
            Ok(Arc::new(Shared {
                stream: Stream::new(Box::pin(Calls::connect(&self.config)).await?),
                rules: Arc::new(rules),
                on_data_loss: self.config.on_data_loss,
                throttled: counter!(THROTTLED, &labels),
            }))
        };
        self.connected.get_or_try_init(connect).await
    }

    async fn recent_listing(&self) -> Result<Arc<Listing>> {
        let now = Instant::now();
        self.connect()
            .await?
            .stream
            .listing_since(now.checked_sub(LISTING_AGE).unwrap_or(now))
            .await
    }
}

#[async_trait]
impl Source for KinesisSource {
    type Position = Position;

    async fn starts(&self, pinned: &[&str]) -> Result<Vec<Start<Position>>> {
        let listing = self.recent_listing().await?;
        let has_arn =
            |identity: &&str| identity.rsplit_once('@').is_some_and(|(arn, _)| arn == listing.arn);
        if !pinned.contains(&&*listing.identity) && pinned.iter().any(has_arn) {
            return Err(Error::fail(format!(
                "{} was deleted and created again, so its unread records are lost and the stored \
                 positions do not apply. To read the new stream, give the pipeline a new `name`",
                listing.arn
            )));
        }
        Ok(vec![self.config.start.pin(&listing.identity, self.started)])
    }

    async fn splits(&self) -> Result<Vec<Split>> {
        Ok(self.recent_listing().await?.splits())
    }

    async fn open(
        &self,
        split: &SplitId,
        resume: Resume<Position>,
    ) -> Result<Box<dyn Reader<Position>>> {
        let shared = Arc::clone(self.connect().await?);
        Ok(Box::new(ShardReader::new(shared, split.clone(), resume)))
    }

    fn position_after(&self, origin: &Origin) -> Option<Position> {
        Some(position_after(origin))
    }
}
