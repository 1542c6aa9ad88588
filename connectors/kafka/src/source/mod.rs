//! The `kafka` source. A split is a partition. It joins no group: the runtime says which task reads what.

mod config;
mod fairness;
mod fetch_size;
mod fetcher;
mod partition;
mod position;
mod starts;
mod survey;
mod throttle;

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use metrics::counter;
use rdkafka::Offset;
use shardgate_api::{
    Checklist, Destination, Error, Need, Origin, Reader, Result, Resume, Source, Split, SplitId,
    Start, async_trait,
};
use shardgate_kafka::{RECORD_OVERHEAD, Use};
use tokio::sync::Mutex;
use tracing::warn;

pub use self::config::KafkaSourceConfig;
use self::config::{OnDataLoss, Selection, Settings};
use self::fetcher::Fetcher;
use self::position::{Position, placement};
use self::survey::{Listing, Place, Survey};

/// A consumer's queue, and one expanded response from each of three brokers.
const CONSUMER_BYTES: usize = 16 << 20;

const DATA_LOSS: &str = "shardgate_kafka_data_loss_total";

struct KafkaSource {
    survey: Arc<Survey>,
    /// By task.
    fetchers: Mutex<BTreeMap<u32, Weak<Fetcher>>>,
}

fn missing(topic: &str) -> Error {
    Error::retry(format!("the topic {topic} does not exist, or the ACL Read on it is missing"))
}

/// What all names that an anchored pattern matches begin with.
fn prefix_of(pattern: &str) -> String {
    let pattern = pattern.trim_start_matches("^(?:").replace(r"\.", "\0");
    let plain =
        pattern.find(|c: char| !c.is_ascii_alphanumeric() && !"_-\0".contains(c)).unwrap_or(0);
    let is_optional = pattern[plain..].starts_with(['*', '?', '{']);
    let length = if pattern.contains('|') { 0 } else { plain.saturating_sub(is_optional.into()) };
    pattern[..length].replace('\0', ".")
}

fn place(split: &SplitId) -> Result<Place> {
    let partition = split.name.parse().map_err(|_| Error::fail("this is no partition's name"))?;
    Ok((Arc::clone(&split.stream), partition))
}

impl KafkaSource {
    fn new(settings: Settings) -> Self {
        Self { survey: Arc::new(Survey::new(settings)), fetchers: Mutex::default() }
    }

    /// `matching` are the topics that a pattern is known to match.
    fn uses(&self, matching: Vec<String>) -> Vec<Use> {
        let topics = match &self.survey.settings.selection {
            Selection::Named(names) => names.iter().cloned().collect(),
            Selection::Matching(_) if !matching.is_empty() => matching,
            Selection::Matching(pattern) => vec![format!("{}*", prefix_of(pattern.as_str()))],
        };
        topics
            .into_iter()
            .map(Use::SourceTopic)
            .chain([Use::Group(self.survey.settings.group.clone())])
            .collect()
    }

    async fn listing(&self) -> Result<Listing> {
        let listing = self.survey.listing().await?;
        if let Selection::Named(names) = &self.survey.settings.selection
            && let Some(name) = names.iter().find(|name| !listing.contains_key(name.as_str()))
        {
            return Err(missing(name));
        }
        Ok(listing)
    }

    /// The offset to read from, after checking that nothing before it is lost.
    async fn first_offset(
        &self,
        place: &Place,
        wanted: Option<i64>,
        is_same_topic: bool,
    ) -> Result<i64> {
        let edge = async |which| {
            let offsets = self.survey.offsets(std::slice::from_ref(place), which).await?;
            offsets[0].ok_or_else(|| Error::retry("the partition has no offsets yet"))
        };
        let (oldest, end) = tokio::try_join!(edge(Offset::Beginning), edge(Offset::End))?;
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
                    "the position {wanted} lies beyond the end, {end}, so the partition was cut short"
                )
            }
            Some(wanted) => return Ok(wanted),
        };
        let settings = &self.survey.settings;
        if settings.on_data_loss == OnDataLoss::Fail {
            return Err(Error::fail(format!(
                "{loss}. To go on with the oldest record that is left, set `on_data_loss: continue`"
            )));
        }
        warn!(topic = &*place.0, partition = place.1, loss, "going on with the oldest record");
        counter!(DATA_LOSS, "pipeline" => settings.context.pipeline.clone()).increment(1);
        Ok(oldest)
    }
}

#[async_trait]
impl Source for KafkaSource {
    type Position = Position;

    async fn starts(&self, pinned: &[&str]) -> Result<Vec<Start<Position>>> {
        starts::pin(&self.survey, &self.listing().await?, pinned).await
    }

    async fn splits(&self) -> Result<Vec<Split>> {
        counter!(DATA_LOSS, "pipeline" => self.survey.settings.context.pipeline.clone())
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
        let (place, listing) = (place(split)?, self.survey.listing().await?);
        let topic = listing.get(&place.0).ok_or_else(|| missing(&place.0))?;
        if place.1 >= topic.partitions {
            // The topic was created again with fewer, and the others report that.
            return Ok(Box::new(partition::Absent(Arc::clone(&self.survey), place)));
        }
        let (wanted, read_id) = resume.position.map(|at| at.of(place.1)).unwrap_or_default();
        let wanted = wanted.map(|next| (next - i64::from(resume.repeats_last)).max(0));
        let is_same_topic = read_id.is_none() || topic.id.is_none() || read_id == topic.id;
        let offset = self.first_offset(&place, wanted, is_same_topic).await?;

        let mut fetchers = self.fetchers.lock().await;
        let fetcher = fetchers.get(&resume.task).and_then(Weak::upgrade);
        let fetcher = match fetcher.filter(|fetcher| fetcher.can_take(&place)) {
            Some(fetcher) => fetcher,
            None => Fetcher::start(Arc::clone(&self.survey), resume.budget).await?,
        };
        fetchers.insert(resume.task, Arc::downgrade(&fetcher));
        Ok(fetcher.read(place, topic.id.clone(), offset, !self.survey.settings.context.is_observer))
    }

    fn position_after(&self, origin: &Origin) -> Result<Position> {
        partition::position_after(origin)
    }

    fn describe(&self, origin: &Origin) -> String {
        let offset = origin.offset.split(|byte| *byte == b'@').next().unwrap_or_default();
        format!("offset {}", offset.escape_ascii())
    }

    async fn committed(&self, positions: Vec<(SplitId, Position)>) -> Result<()> {
        let listing = self.survey.listing().await?;
        let offsets = positions.into_iter().filter_map(|(split, position)| {
            let place = place(&split).ok()?;
            let offset = position.of(place.1).0?;
            (place.1 < listing.get(&place.0)?.partitions).then_some((place, offset))
        });
        match offsets.collect::<Vec<_>>() {
            offsets if offsets.is_empty() => Ok(()),
            offsets => self.survey.mirror(offsets).await,
        }
    }

    async fn reads(&self, destination: Destination<'_>) -> Result<bool> {
        let settings = &self.survey.settings;
        match destination {
            Destination::Topic { cluster_id, name } if settings.selects(name) => {
                // This fails while the source's brokers are away, so no id below is missing for that reason.
                self.survey.listing().await?;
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
        let topics = self.survey.listing().await?.keys().map(|name| name.to_string()).collect();
        let limit = self.survey.settings.connection.highest_size_limit(topics).await?;
        Ok(limit.map(|limit| limit.saturating_sub(RECORD_OVERHEAD)))
    }

    fn task_memory(&self) -> usize {
        CONSUMER_BYTES
    }

    async fn check(&self, list: &mut Checklist) {
        let listed = self.survey.listing().await.unwrap_or_default();
        let matching = listed.keys().map(|topic| topic.to_string()).collect();
        self.survey.settings.connection.check(&self.uses(matching), false, list).await;
    }

    fn needs(&self) -> Vec<Need> {
        self.survey.settings.connection.needs(&self.uses(Vec::new()), false)
    }

    fn label_names(&self) -> &'static [&'static str] {
        &["topic", "partition"]
    }
}
