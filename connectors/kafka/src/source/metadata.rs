//! Looks up topics and offsets, and copies positions to the consumer group.
//!
//! Topic lookups use the worker's admin client. The other requests use an `OffsetClient`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use rdkafka::consumer::{CommitMode, Consumer as _};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::{Offset, TopicPartitionList};
use shardgate_api::{Error, Result};
use shardgate_kafka::{Acl, Consumer, OffsetClient};
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::config::{Selection, Settings};

const TIMEOUT: Duration = Duration::from_secs(5);

/// How long a topic listing is cached, so that tasks and partitions that start together share it.
const LISTING_TTL: Duration = Duration::from_secs(1);

/// A topic and a partition.
pub(super) type TopicPartition = (Arc<str>, i32);

#[derive(Clone, PartialEq)]
pub(super) struct Topic {
    pub partitions: i32,
    pub id: Option<String>,
}

pub(super) type Listing = Arc<BTreeMap<Arc<str>, Topic>>;

pub(super) struct MetadataClient {
    pub settings: Settings,
    client: OffsetClient,
    listing: Mutex<Option<(Instant, Result<Listing>)>>,
    /// Each topic as it was listed when `client` last fetched its metadata.
    refreshed: Mutex<BTreeMap<Arc<str>, Topic>>,
    /// The first position that was committed for each partition since the source was created.
    first_positions: Mutex<BTreeMap<TopicPartition, i64>>,
}

impl MetadataClient {
    pub(super) fn new(settings: Settings) -> Self {
        Self {
            client: OffsetClient::new(settings.connection.clone(), settings.group.clone()),
            settings,
            listing: Mutex::default(),
            refreshed: Mutex::default(),
            first_positions: Mutex::default(),
        }
    }

    /// Returns the selected topics that exist.
    pub(super) async fn listing(&self) -> Result<Listing> {
        let mut last = self.listing.lock().await;
        match &*last {
            Some((at, listing)) if at.elapsed() < LISTING_TTL => listing.clone(),
            _ => {
                let listing = self.fetch_listing().await;
                last.insert((Instant::now(), listing)).1.clone()
            }
        }
    }

    async fn fetch_listing(&self) -> Result<Listing> {
        let Settings { connection, selection, .. } = &self.settings;
        let names = match selection {
            Selection::Named(names) => names.iter().cloned().collect(),
            Selection::Matching(_) => {
                let mut names = connection.topic_names().await?;
                names.retain(|name| self.settings.selects(name));
                names
            }
        };
        let topics = connection.describe_topics(names).await?.into_iter().map(|(name, found)| {
            (Arc::from(name), Topic { partitions: found.partitions as i32, id: found.id })
        });
        Ok(Arc::new(topics.collect()))
    }

    /// Looks up an offset for each partition. `which` is the beginning, the end (including open
    /// transactions), or a time in milliseconds. A time after the last record yields `None`.
    pub(super) async fn offsets(
        &self,
        topic_partitions: &[TopicPartition],
        which: Offset,
    ) -> Result<Vec<Option<i64>>> {
        self.refresh(topic_partitions).await?;
        let (request, topic_partitions) = (
            partition_list(topic_partitions.iter().map(|topic_partition| (topic_partition, which))),
            topic_partitions.to_vec(),
        );
        let look_up = move |client: &Consumer| {
            read(&client.offsets_for_times(request, TIMEOUT)?, &topic_partitions)
        };
        let offsets = self.client.call("look up offsets".into(), &[], look_up).await;
        if offsets.is_err() {
            // A partition may have another leader by now.
            self.refreshed.lock().await.clear();
        }
        offsets
    }

    /// Makes the client fetch the metadata of topics that have changed. Otherwise it would use its
    /// cache for minutes, and miss new partitions.
    async fn refresh(&self, topic_partitions: &[TopicPartition]) -> Result<()> {
        let Some((_, Ok(listing))) = self.listing.lock().await.clone() else { return Ok(()) };
        let mut refreshed = self.refreshed.lock().await;
        for (name, topic) in
            topic_partitions.iter().filter_map(|(name, _)| listing.get_key_value(name))
        {
            if refreshed.get(name) != Some(topic) {
                let request = Arc::clone(name);
                let fetch = move |client: &Consumer| {
                    client.fetch_metadata(Some(&request), TIMEOUT).map(drop)
                };
                self.client.call(format!("look up the topic {name}"), &[], fetch).await?;
                refreshed.insert(Arc::clone(name), topic.clone());
            }
        }
        Ok(())
    }

    /// Returns the group's committed offset for each partition.
    pub(super) async fn group_offsets(
        &self,
        topic_partitions: &[TopicPartition],
    ) -> Result<Vec<Option<i64>>> {
        let request = partition_list(
            topic_partitions.iter().map(|topic_partition| (topic_partition, Offset::Invalid)),
        );
        let (group, topic_partitions) = (&self.settings.group, topic_partitions.to_vec());
        let action = format!("read the offsets of the group {group}");
        self.client
            .call(action, &[Acl::Group(group)], move |client| {
                read(&client.committed_offsets(request, TIMEOUT)?, &topic_partitions)
            })
            .await
    }

    /// Copies committed positions to the group. Partitions whose group offsets come from another
    /// program are skipped, and reported as an error.
    pub(super) async fn copy_to_group(
        &self,
        mut offsets: Vec<(TopicPartition, i64)>,
    ) -> Result<()> {
        let foreign = if self.settings.is_group_named {
            self.foreign(&offsets).await?
        } else {
            BTreeSet::new()
        };
        offsets.retain(|(topic_partition, _)| !foreign.contains(topic_partition));
        if !offsets.is_empty() {
            self.store(&offsets).await?;
        }
        match foreign.first() {
            None => Ok(()),
            Some((topic, _)) => Err(Error::retry(format!(
                "the group {} has offsets for {topic} that this pipeline has not stored, and they are \
                 not overwritten. Choose another `group_id`, or delete those offsets",
                self.settings.group
            ))),
        }
    }

    /// Returns the partitions whose group offsets come from another program. An unmarked offset
    /// still counts as this pipeline's if it equals the first position of this run, as it does
    /// after an upgrade.
    async fn foreign(&self, offsets: &[(TopicPartition, i64)]) -> Result<BTreeSet<TopicPartition>> {
        let mut first_positions = self.first_positions.lock().await;
        for (topic_partition, offset) in offsets {
            first_positions.entry(topic_partition.clone()).or_insert(*offset);
        }
        let request = partition_list(
            offsets.iter().map(|(topic_partition, _)| (topic_partition, Offset::Invalid)),
        );
        let Settings { group, context, .. } = &self.settings;
        let marks: Vec<_> = context.letter_owners().iter().map(|name| self.mark_of(name)).collect();
        let unmarked = move |client: &Consumer| {
            let mut found = Vec::new();
            for each in client.committed_offsets(request, TIMEOUT)?.elements() {
                each.error()?;
                if let Offset::Offset(offset) = each.offset()
                    && marks.iter().all(|mark| mark != each.metadata())
                {
                    found.push(((Arc::from(each.topic()), each.partition()), offset));
                }
            }
            Ok(found)
        };
        let action = format!("read the offsets of the group {group}");
        let unmarked = self.client.call(action, &[Acl::Group(group)], unmarked).await?.into_iter();
        let foreign = unmarked.filter(|(topic_partition, offset)| {
            first_positions.get(topic_partition) != Some(offset)
        });
        Ok(foreign.map(|(topic_partition, _)| topic_partition).collect())
    }

    /// The marker that `pipeline` stores as the metadata of its group offsets.
    fn mark_of(&self, pipeline: &str) -> String {
        format!("shardgate:{}.{pipeline}", self.settings.context.cluster)
    }

    /// Commits offsets to the group, with this pipeline's marker.
    pub(super) async fn store(&self, offsets: &[(TopicPartition, i64)]) -> Result<()> {
        let (mut all, mark) =
            (TopicPartitionList::new(), self.mark_of(&self.settings.context.pipeline));
        for ((topic, partition), offset) in offsets {
            let mut element = all.add_partition(topic, *partition);
            // This fails only for a negative offset, and then leaves the partition's offset unset.
            let _ = element.set_offset(Offset::Offset(*offset));
            element.set_metadata(&mark);
        }
        let topics: BTreeSet<_> = offsets.iter().map(|((topic, _), _)| &**topic).collect();
        let group = &self.settings.group;
        let needs = topics.into_iter().map(|topic| Acl::Topic("Read", topic));
        let needs: Vec<_> = needs.chain([Acl::Group(group)]).collect();
        let stored = self.client.call(
            format!("store offsets in the group {group}"),
            &needs,
            move |client| {
                // Check first that the group has a coordinator. Without one, a commit would block
                // its thread for a whole session timeout.
                client.committed_offsets(all.clone(), TIMEOUT)?;
                match client.commit(&all, CommitMode::Sync) {
                    Err(KafkaError::ConsumerCommit(
                        Code::UnknownMemberId | Code::IllegalGeneration | Code::RebalanceInProgress,
                    )) => Ok(false),
                    other => other.map(|()| true),
                }
            },
        );
        let in_use = || {
            Error::retry(format!(
                "the group {group} has members, so the pipeline cannot commit offsets to it"
            ))
        };
        stored.await?.then_some(()).ok_or_else(in_use)
    }
}

pub(super) fn partition_list<'a>(
    items: impl IntoIterator<Item = (&'a TopicPartition, Offset)>,
) -> TopicPartitionList {
    let mut list = TopicPartitionList::new();
    for ((topic, partition), offset) in items {
        // This fails only for a negative offset, and then leaves the partition's offset unset.
        let _ = list.add_partition(topic, *partition).set_offset(offset);
    }
    list
}

fn read(
    response: &TopicPartitionList,
    topic_partitions: &[TopicPartition],
) -> KafkaResult<Vec<Option<i64>>> {
    let mut found = BTreeMap::new();
    for each in response.elements() {
        each.error()?;
        if let Offset::Offset(offset) = each.offset() {
            found.insert((Arc::from(each.topic()), each.partition()), offset);
        }
    }
    Ok(topic_partitions.iter().map(|topic_partition| found.get(topic_partition).copied()).collect())
}
