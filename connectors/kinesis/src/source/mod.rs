//! The `kinesis` source: lists the shards of its streams, resolves their starts, and opens readers.

mod config;
mod connect;
mod consumer;
mod context;
mod counters;
mod data_loss;
mod end;
mod feed;
mod listing;
mod page;
mod polling;
mod preflight;
mod progress;
mod reader;
mod retention;
mod single_flight;
mod start;
mod subscription;
mod target;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use shardgate_api::config::{ConfigError, EndSetting};
use shardgate_api::connect::ConnectClass;
use shardgate_api::{
    Checklist, Context, EndPoint, Error, Location, Need, OffsetFormat, Origin, Reader, Record,
    Result, Resume, Source, SourceConfig, Split, SplitId, Start, async_trait,
};
use shardgate_aws::Access;
use tokio::sync::OnceCell;
use tokio::time::{Instant, sleep};
use tracing::warn;

use crate::client::arn::Arn;
use crate::client::error::Cause;
use crate::client::service::ServiceClient;
use crate::client::stream::StreamClient;
use crate::kcl::LeaseTable;
use crate::position::Position;
pub use crate::source::config::KinesisSourceConfig;
use crate::source::config::OnStreamRecreated;
use crate::source::consumer::Consumer;
use crate::source::context::StreamContext;
use crate::source::counters::Counters;
use crate::source::data_loss::LossReporter;
use crate::source::listing::{Listing, Stream, arn_of};
use crate::source::page::{RecordOptions, position_after};
use crate::source::reader::ShardReader;
use crate::source::start::StartSetting;
use crate::source::target::Target;

/// Tasks that list shards within this time of each other share one listing.
const MAX_LISTING_AGE: Duration = Duration::from_millis(400);
const MAX_CONCURRENT_LISTINGS: usize = 16;

/// A partition key has up to 256 characters, each of up to four bytes.
const MAX_KEY_BYTES: usize = 256 * 4;

impl SourceConfig for KinesisSourceConfig {
    const TYPE: &'static str = "kinesis";
    const LOCATION: Location = Location::Shared(&["stream", "streams"]);
    const CONNECT_CLASSES: &'static [ConnectClass] = &[connect::CONFLUENT];

    fn build(mut self, context: &Context) -> Result<impl Source, ConfigError> {
        let targets = self.resolve(context)?;
        Ok(KinesisSource::new(self, targets, &context.pipeline))
    }
}

struct KinesisSource {
    config: KinesisSourceConfig,
    targets: Vec<Target>,
    pipeline: String,
    lease_table: LeaseTable,
    /// The time that `start: latest` resolves to. It is taken at construction, so that no records
    /// are skipped while the worker waits for Kafka or Kinesis.
    started: (Timestamp, Instant),
    /// One entry for each of `targets`.
    connected: OnceCell<Vec<ConnectedStream>>,
}

struct ConnectedStream {
    start: StartSetting,
    context: Arc<StreamContext>,
    /// Whether the last listing failed. Prevents repeated warnings.
    is_unlisted: AtomicBool,
}

impl KinesisSource {
    fn new(config: KinesisSourceConfig, targets: Vec<Target>, pipeline: &str) -> Self {
        let (pipeline, started) = (pipeline.to_owned(), (Timestamp::now(), Instant::now()));
        let lease_table = LeaseTable { has_out_of_range_rule: config.out_of_range.is_some() };
        Self { config, targets, pipeline, lease_table, started, connected: OnceCell::new() }
    }

    async fn connect(&self) -> Result<Vec<ConnectedStream>> {
        let (config, counters) = (&self.config, Counters::new(&self.pipeline));
        let options = Arc::new(RecordOptions {
            deaggregate: config.deaggregate,
            out_of_range: config.out_of_range.unwrap_or_default(),
            metadata_headers: config.metadata_headers,
            out_of_range_records: counters.out_of_range_records.clone(),
            has_warned: AtomicBool::new(false),
        });
        let probe_lock = Arc::default();
        let (mut known, mut connected) = (Vec::<(&Access, Arc<ServiceClient>)>::new(), Vec::new());
        for target in &self.targets {
            let service = match known.iter().find(|(access, _)| **access == target.access) {
                Some((_, service)) => Arc::clone(service),
                None => Arc::new(ServiceClient::connect(&target.access).await?),
            };
            known.push((&target.access, Arc::clone(&service)));
            let context = Arc::new(StreamContext {
                stream: Stream::new(StreamClient::new(service, &target.stream)),
                consumer: target.consumer.clone().map(Consumer::new).map(Arc::new),
                poll_interval: config.poll_interval.map(|interval| interval.0),
                options: Arc::clone(&options),
                losses: LossReporter::new(config.on_data_loss, counters.losses.clone()),
                counters: counters.clone(),
                has_warned_of_future_start: AtomicBool::new(false),
                probe_lock: Arc::clone(&probe_lock),
            });
            connected.push(ConnectedStream {
                start: target.start,
                context,
                is_unlisted: false.into(),
            });
        }
        Ok(connected)
    }

    async fn streams(&self) -> Result<&[ConnectedStream]> {
        Ok(self.connected.get_or_try_init(|| Box::pin(self.connect())).await?)
    }

    /// Lists each stream. A stream that is configured twice is returned once.
    ///
    /// If a stream cannot be listed, its previous listing is used, so that it does not delay the
    /// reshards of other streams. That is safe, because a stale listing only lacks child shards.
    async fn listings(&self) -> Result<Vec<(&ConnectedStream, Arc<Listing>)>> {
        let (streams, now) = (self.streams().await?, Instant::now());
        let since = now.checked_sub(MAX_LISTING_AGE).unwrap_or(now);
        let requests: Vec<_> =
            streams.iter().map(|each| each.context.stream.listing_since(since)).collect();
        let found: Vec<_> =
            stream::iter(requests).buffered(MAX_CONCURRENT_LISTINGS).collect().await;
        let any_is_listed = found.iter().any(Result::is_ok);

        let (mut listings, mut seen) = (Vec::new(), BTreeSet::new());
        for (each, found) in streams.iter().zip(found) {
            let was_unlisted = each.is_unlisted.swap(found.is_err(), Ordering::Relaxed);
            let listing = match (found, each.context.stream.latest()) {
                (Ok(listing), _) => listing,
                (Err(error), Some(latest)) if any_is_listed => {
                    if !was_unlisted {
                        warn!(%error, "cannot list a stream's shards; retrying");
                    }
                    latest
                }
                (Err(error), _) => return Err(error),
            };
            if seen.insert(listing.arn.clone()) {
                listings.push((each, listing));
            }
        }
        Ok(listings)
    }

    fn start(
        &self,
        stream: &ConnectedStream,
        listing: &Listing,
        pinned: &[&str],
    ) -> Result<Start<Position>> {
        // Arrival times come from the service's clock, which is known from the listing's response.
        let started =
            stream.context.stream.client.service.http1.clock.at(self.started.0, self.started.1);
        let (mut start, arn) = (stream.start.pin(&listing.identity, started), &listing.arn);
        if pinned.contains(&&*listing.identity) {
            return Ok(start);
        }
        if pinned.iter().any(|identity| arn_of(identity) == arn) {
            if self.config.on_stream_recreated == OnStreamRecreated::Fail {
                return Err(Error::fail(format!(
                    "{arn} was deleted and created again, so its unread records are lost and the stored \
                     positions do not apply. To read the new stream, set `on_stream_recreated: restart`"
                )));
            }
            warn!(
                stream = arn,
                "the stream was deleted and created again; its unread records are lost, and the new \
                 one is read from its beginning"
            );
            stream.context.counters.losses.increment(1);
            (start.position, start.needs_stored) = (None, false);
        }
        let time = match start.position {
            Some(Position::At(time)) => Some(time),
            _ => None,
        };
        if let Some((end, time)) = self.config.end.zip(time) {
            end.check_resolved_start(time, started)?;
        }
        start.oldest = time.max(Some(listing.created.max(listing.horizon())));
        if let Some(time) = time.filter(|time| listing.created.max(*time) < listing.horizon()) {
            warn!(
                stream = arn,
                start = %time,
                "`start` is older than the retention period; beginning with the oldest record"
            );
        }
        Ok(start)
    }
}

#[async_trait]
impl Source for KinesisSource {
    type Position = Position;

    async fn starts(&self, pinned: &[&str]) -> Result<Vec<Start<Position>>> {
        let listings = self.listings().await?;
        listings.iter().map(|(stream, listing)| self.start(stream, listing, pinned)).collect()
    }

    fn end(&self) -> Option<EndSetting> {
        self.config.end
    }

    /// Arrival times come from the service's clock, which is known from a listing's response.
    async fn resolve_end(&self, end: EndSetting) -> Result<EndPoint> {
        let listings = self.listings().await?;
        let now = listings
            .iter()
            .map(|(stream, _)| stream.context.stream.client.service.http1.clock.latest_now())
            .max();
        let time = end.0.resolve(now.unwrap_or_else(Timestamp::now));
        Ok(EndPoint::new(time, serde_json::Value::Null))
    }

    async fn splits(&self) -> Result<Vec<Split>> {
        Ok(self.listings().await?.iter().flat_map(|(_, listing)| listing.splits()).collect())
    }

    async fn open(
        &self,
        split: &SplitId,
        resume: Resume<Position>,
    ) -> Result<Box<dyn Reader<Position>>> {
        let has_split = |each: &&ConnectedStream| {
            each.context.stream.latest().is_some_and(|listing| listing.arn == arn_of(&split.stream))
        };
        let stream = self.streams().await?.iter().find(has_split);
        let stream =
            stream.ok_or_else(|| Error::retry("the shard's stream has not been listed"))?;
        Ok(Box::new(ShardReader::new(Arc::clone(&stream.context), split.clone(), resume)))
    }

    fn position_after(&self, origin: &Origin) -> Result<Position> {
        Ok(position_after(origin))
    }

    fn is_before(&self, _: &SplitId, record: &Record, position: &Position) -> Option<bool> {
        let Origin { offset, part, .. } = &record.origin;
        Some(match position {
            Position::At(time) => record.timestamp? < time.as_millisecond(),
            Position::Within(number, index) if offset == number => part.unwrap_or(0) <= *index,
            _ => position.covers(offset),
        })
    }

    fn describe(&self, origin: &Origin) -> String {
        let part =
            origin.part.map(|part| format!(", sub sequence number {part}")).unwrap_or_default();
        format!("sequence number {}{part}", origin.offset.escape_ascii())
    }

    /// A sequence number encodes its shard and stream, so Kinesis rejects a number from another
    /// shard.
    async fn check_position(&self, split: &SplitId, position: Position) -> Result<()> {
        let (Position::After(number) | Position::Within(number, _)) = position else {
            return Ok(());
        };
        let is_ours = |each: &&ConnectedStream| {
            each.context.stream.latest().is_some_and(|listing| listing.identity == split.stream)
        };
        if !self.streams().await?.iter().any(|each| is_ours(&each)) {
            self.listings().await?;
        }
        let Some(ConnectedStream { context, .. }) = self.streams().await?.iter().find(is_ours)
        else {
            return Ok(());
        };
        let at = Position::Within(number, 0);
        let is_listed =
            context.stream.latest().is_some_and(|listing| listing.shards.contains_key(&split.name));
        loop {
            let Err(error) = context.stream.client.iterator(&split.name, Some(&at)).await else {
                return Ok(());
            };
            match error.cause {
                _ if error.is_throttling() => sleep(context.throttled(&error)).await,
                Cause::NotFound if !is_listed => return Ok(()),
                Cause::NotFound | Cause::InvalidArgument => {
                    return Err(Error::reject(format!(
                        "the sequence number is not from this shard of this stream: {error}"
                    )));
                }
                _ => return Err(error.into()),
            }
        }
    }

    async fn max_record_bytes(&self) -> Result<Option<usize>> {
        let listings = self.listings().await?;
        Ok(listings.iter().map(|(_, listing)| listing.max_record_bytes + MAX_KEY_BYTES).max())
    }

    async fn check(&self, list: &mut Checklist) {
        let Some(streams) = list.tried("set up the AWS client", self.streams().await) else {
            return;
        };
        for (target, ConnectedStream { context, .. }) in self.targets.iter().zip(streams) {
            let (client, listing) =
                (&context.stream.client, context.stream.listing_since(Instant::now()).await);
            let Some(listing) = list.tried(format!("list and describe {}", client.target), listing)
            else {
                continue;
            };
            let shard = listing.shards.keys().next().map_or("", |shard| shard);
            match (preflight::try_polling(client, shard).await, &target.consumer) {
                (Err(error), Some(_)) => list.warn(
                    "fan-out cannot poll, so it may report a loss where there is none",
                    error,
                ),
                (polled, _) => {
                    list.tried(format!("poll {}", client.target), polled);
                }
            }
            if let Some(consumer) = &target.consumer {
                preflight::try_fan_out(client, &listing.arn, consumer, list).await;
            }
        }
    }

    fn needs(&self) -> Vec<Need> {
        self.targets.iter().flat_map(preflight::needs).collect()
    }

    fn offset_format(&self) -> Option<&dyn OffsetFormat> {
        Some(&self.lease_table)
    }

    fn end_offset(&self) -> serde_json::Value {
        serde_json::json!({ "sequence_number": "SHARD_END" })
    }

    fn label_names(&self) -> &'static [&'static str] {
        &["stream", "shard", "account", "region"]
    }

    fn label_values(&self, split: &SplitId) -> Vec<String> {
        let arn = Arn::parse(arn_of(&split.stream)).unwrap_or_default();
        [arn.name, &split.name, arn.account, arn.region].map(str::to_owned).into()
    }
}
