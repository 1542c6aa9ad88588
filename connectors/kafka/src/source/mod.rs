//! The `kafka` source. Each partition is a split.
//!
//! The source joins no consumer group, because the runtime assigns splits to tasks.

mod config;
mod end;
mod fairness;
mod fetch_size;
mod fetch_tuner;
mod fetcher;
mod metadata;
mod partition;
mod position;
mod starts;

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use metrics::counter;
use rdkafka::Offset;
use shardgate_api::config::EndSetting;
use shardgate_api::{
    Checklist, Destination, EndPoint, Error, Need, Origin, Reader, Record, Result, Resume, Source,
    Split, SplitId, Start, async_trait,
};
use shardgate_kafka::Use;
use tokio::sync::Mutex;
use tracing::warn;

pub use self::config::KafkaSourceConfig;
use self::config::{OnDataLoss, Selection, Settings};
use self::end::EndingReader;
use self::fetcher::Fetcher;
use self::metadata::{Listing, MetadataClient, TopicPartition};
use self::position::{Position, placement};

/// A consumer's memory: its queue, and one decompressed response from each of three brokers.
const CONSUMER_BYTES: usize = 16 << 20;

const DATA_LOSS: &str = "shardgate_kafka_data_loss_total";

struct KafkaSource {
    metadata: Arc<MetadataClient>,
    /// The current fetcher of each task, by task number.
    fetchers: Mutex<BTreeMap<u32, Weak<Fetcher>>>,
}

fn missing(topic: &str) -> Error {
    Error::retry(format!("the topic {topic} does not exist, or the ACL Read on it is missing"))
}

/// Returns a prefix of every name that the anchored `pattern` matches.
fn prefix_of(pattern: &str) -> String {
    let pattern = pattern.trim_start_matches("^(?:").replace(r"\.", "\0");
    let plain =
        pattern.find(|c: char| !c.is_ascii_alphanumeric() && !"_-\0".contains(c)).unwrap_or(0);
    let is_optional = pattern[plain..].starts_with(['*', '?', '{']);
    let length = if pattern.contains('|') { 0 } else { plain.saturating_sub(is_optional.into()) };
    pattern[..length].replace('\0', ".")
}

fn topic_partition(split: &SplitId) -> Result<TopicPartition> {
    let partition = split
        .name
        .parse()
        .map_err(|_| Error::fail("the split's name is not a partition number"))?;
    Ok((Arc::clone(&split.stream), partition))
}

impl KafkaSource {
    fn new(settings: Settings) -> Self {
        Self { metadata: Arc::new(MetadataClient::new(settings)), fetchers: Mutex::default() }
    }

    /// Lists the Kafka resources that the source uses. `matching` has the topics that `pattern` is
    /// known to match.
    fn uses(&self, matching: Vec<String>) -> Vec<Use> {
        let topics = match &self.metadata.settings.selection {
            Selection::Named(names) => names.iter().cloned().collect(),
            Selection::Matching(_) if !matching.is_empty() => matching,
            Selection::Matching(pattern) => vec![format!("{}*", prefix_of(pattern.as_str()))],
        };
        topics
            .into_iter()
            .map(Use::SourceTopic)
            .chain([Use::Group(self.metadata.settings.group.clone())])
            .collect()
    }

    async fn listing(&self) -> Result<Listing> {
        let listing = self.metadata.listing().await?;
        if let Selection::Named(names) = &self.metadata.settings.selection
            && let Some(name) = names.iter().find(|name| !listing.contains_key(name.as_str()))
        {
            return Err(missing(name));
        }
        Ok(listing)
    }

    async fn open_partition(
        &self,
        split: &SplitId,
        resume: Resume<Position>,
    ) -> Result<Box<dyn Reader<Position>>> {
        let (topic_partition, listing) = (topic_partition(split)?, self.metadata.listing().await?);
        let topic = listing.get(&topic_partition.0).ok_or_else(|| missing(&topic_partition.0))?;
        if topic_partition.1 >= topic.partitions {
            // The topic was recreated with fewer partitions. The remaining partitions report the
            // data loss.
            return Ok(Box::new(partition::MissingPartitionReader(
                Arc::clone(&self.metadata),
                topic_partition,
            )));
        }
        let (wanted, read_id) =
            resume.position.map(|at| at.of(topic_partition.1)).unwrap_or_default();
        let wanted = wanted.map(|next| (next - i64::from(resume.repeats_last)).max(0));
        let is_same_topic = read_id.is_none() || topic.id.is_none() || read_id == topic.id;
        let offset = self.first_offset(&topic_partition, wanted, is_same_topic).await?;

        let mut fetchers = self.fetchers.lock().await;
        let fetcher = fetchers.get(&resume.task).and_then(Weak::upgrade);
        let fetcher = match fetcher.filter(|fetcher| fetcher.can_take(&topic_partition)) {
            Some(fetcher) => fetcher,
            None => Fetcher::start(Arc::clone(&self.metadata), resume.budget).await?,
        };
        fetchers.insert(resume.task, Arc::downgrade(&fetcher));
        Ok(fetcher.read(
            topic_partition,
            topic.id.clone(),
            offset,
            !self.metadata.settings.context.is_observer,
            self.metadata.settings.metadata_headers,
        ))
    }

    /// Returns the offset to read from, and applies `on_data_loss` if unread records were lost.
    async fn first_offset(
        &self,
        topic_partition: &TopicPartition,
        wanted: Option<i64>,
        is_same_topic: bool,
    ) -> Result<i64> {
        let look_up = async |which| {
            let offsets =
                self.metadata.offsets(std::slice::from_ref(topic_partition), which).await?;
            offsets[0].ok_or_else(|| Error::retry("the partition has no offsets yet"))
        };
        let (oldest, end) = tokio::try_join!(look_up(Offset::Beginning), look_up(Offset::End))?;
        let loss = match wanted {
            _ if !is_same_topic => {
                "the topic was deleted and created again, or is another cluster's".to_owned()
            }
            None => return Ok(oldest),
            Some(wanted) if wanted < oldest => {
                format!("the offsets from {wanted} to {} were deleted unread", oldest - 1)
            }
            Some(wanted) if wanted > end => {
                format!(
                    "the position {wanted} is beyond the end offset {end}, so the partition was cut short"
                )
            }
            Some(wanted) => return Ok(wanted),
        };
        let settings = &self.metadata.settings;
        if settings.on_data_loss == OnDataLoss::Fail {
            return Err(Error::fail(format!(
                "{loss}. To continue at the oldest remaining record, set `on_data_loss: continue`"
            )));
        }
        warn!(
            topic = &*topic_partition.0,
            partition = topic_partition.1,
            loss,
            "continuing at the oldest remaining record"
        );
        counter!(DATA_LOSS, "pipeline" => settings.context.pipeline.clone()).increment(1);
        Ok(oldest)
    }
}

#[async_trait]
impl Source for KafkaSource {
    type Position = Position;

    async fn starts(&self, resolved: &[&str]) -> Result<Vec<Start<Position>>> {
        starts::resolve(&self.metadata, &self.listing().await?, resolved).await
    }

    async fn splits(&self) -> Result<Vec<Split>> {
        counter!(DATA_LOSS, "pipeline" => self.metadata.settings.context.pipeline.clone())
            .increment(0);
        let listing = self.listing().await?;
        let splits = listing.iter().flat_map(|(name, topic)| {
            (0..topic.partitions).map(|partition| {
                let id = SplitId::new(Arc::clone(name), partition.to_string());
                Split::new(id, placement(name, partition))
            })
        });
        Ok(splits.collect())
    }

    async fn open(
        &self,
        split: &SplitId,
        resume: Resume<Position>,
    ) -> Result<Box<dyn Reader<Position>>> {
        let end = resume.end.clone();
        let reader = self.open_partition(split, resume).await?;
        Ok(match end {
            Some(end) => Box::new(EndingReader::new(reader, &topic_partition(split)?, &end)),
            None => reader,
        })
    }

    fn end(&self) -> Option<EndSetting> {
        self.metadata.settings.end
    }

    async fn resolve_end(&self, end: EndSetting) -> Result<EndPoint> {
        end::resolve(&self.metadata, &self.listing().await?, end).await
    }

    fn is_before(&self, split: &SplitId, record: &Record, position: &Position) -> Option<bool> {
        let (next, _) = position.clone().of(split.name.parse().ok()?);
        Some(partition::offset_of(&record.origin)? < next.unwrap_or(0))
    }

    async fn may_have_expired(&self, split: &SplitId) -> Result<bool> {
        let is_compacted = self.metadata.settings.connection.is_compacted(&split.stream).await?;
        if is_compacted == Some(true) {
            return Err(Error::fail(format!(
                "the topic {} is compacted, so it may no longer hold the records that were copied",
                split.stream
            )));
        }
        let oldest = self.metadata.offsets(&[topic_partition(split)?], Offset::Beginning).await?;
        Ok(oldest != [Some(0)])
    }

    fn position_after(&self, origin: &Origin) -> Result<Position> {
        partition::position_after(origin)
    }

    fn describe(&self, origin: &Origin) -> String {
        let offset = origin.offset.split(|byte| *byte == b'@').next().unwrap_or_default();
        format!("offset {}", offset.escape_ascii())
    }

    async fn committed(&self, positions: Vec<(SplitId, Position)>) -> Result<()> {
        let listing = self.metadata.listing().await?;
        let offsets = positions.into_iter().filter_map(|(split, position)| {
            let topic_partition = topic_partition(&split).ok()?;
            let offset = position.of(topic_partition.1).0?;
            (topic_partition.1 < listing.get(&topic_partition.0)?.partitions)
                .then_some((topic_partition, offset))
        });
        match offsets.collect::<Vec<_>>() {
            offsets if offsets.is_empty() => Ok(()),
            offsets => self.metadata.copy_to_group(offsets).await,
        }
    }

    async fn reads(&self, destination: Destination<'_>) -> Result<bool> {
        let settings = &self.metadata.settings;
        match destination {
            Destination::Topic { cluster_id, name } if settings.selects(name) => {
                // This fails while the source's brokers are unreachable, so an outage is not
                // mistaken below for a cluster without an id.
                self.metadata.listing().await?;
                Ok(settings.connection.cluster_id().await.is_some_and(|own| own == cluster_id))
            }
            _ => Ok(false),
        }
    }

    async fn check_position(&self, _: &SplitId, position: Position) -> Result<()> {
        match position {
            Position::At { offset: 0.., .. } => Ok(()),
            _ => Err(Error::reject(r#"expected {"offset": NUMBER}, which is not negative"#)),
        }
    }

    async fn max_record_bytes(&self) -> Result<Option<usize>> {
        let topics = self.metadata.listing().await?.keys().map(|name| name.to_string()).collect();
        self.metadata.settings.connection.max_record_bytes(topics).await
    }

    fn task_memory(&self) -> usize {
        CONSUMER_BYTES
    }

    async fn check(&self, list: &mut Checklist) {
        let listed = self.metadata.listing().await.unwrap_or_default();
        let matching = listed.keys().map(|topic| topic.to_string()).collect();
        self.metadata.settings.connection.check(&self.uses(matching), false, list).await;
    }

    fn needs(&self) -> Vec<Need> {
        self.metadata.settings.connection.needs(&self.uses(Vec::new()), false)
    }

    fn label_names(&self) -> &'static [&'static str] {
        &["topic", "partition"]
    }
}
