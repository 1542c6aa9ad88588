//! Asks the brokers about topics, offsets and the group. Topics are looked up through the worker's
//! admin client. The rest takes a consumer of the group, which reads no records.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use rdkafka::consumer::{CommitMode, Consumer as _};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::{Offset, TopicPartitionList};
use shardgate_api::{Error, Result};
use shardgate_kafka::{Acl, AnyClient, Consumer, Detached, call_blocking, classify};
use tokio::sync::{Mutex, Semaphore};
use tokio::time::Instant;

use super::config::{Selection, Settings};

const TIMEOUT: Duration = Duration::from_secs(5);

/// Tasks that start together, and their partitions, share a listing of this age.
const FRESH_FOR: Duration = Duration::from_secs(1);

/// A topic and a partition.
pub(super) type Place = (Arc<str>, i32);

#[derive(Clone, PartialEq)]
pub(super) struct Topic {
    pub partitions: i32,
    pub id: Option<String>,
}

pub(super) type Listing = Arc<BTreeMap<Arc<str>, Topic>>;

pub(super) struct Survey {
    pub settings: Settings,
    /// Created on first use, and again after it has hung.
    client: Mutex<Option<Arc<Detached<Consumer>>>>,
    /// Each call takes a thread.
    calls: Arc<Semaphore>,
    listing: Mutex<Option<(Instant, Result<Listing>)>>,
    /// Each topic as it was listed when `client` last fetched its metadata.
    refreshed: Mutex<BTreeMap<Arc<str>, Topic>>,
    /// The first committed position of each partition that this run has heard of.
    first_positions: Mutex<BTreeMap<Place, i64>>,
}

impl Survey {
    pub(super) fn new(settings: Settings) -> Self {
        Self {
            settings,
            client: Mutex::default(),
            calls: Arc::new(Semaphore::new(8)),
            listing: Mutex::default(),
            refreshed: Mutex::default(),
            first_positions: Mutex::default(),
        }
    }

    /// The topics that are selected and exist.
    pub(super) async fn listing(&self) -> Result<Listing> {
        let mut last = self.listing.lock().await;
        match &*last {
            Some((at, listing)) if at.elapsed() < FRESH_FOR => listing.clone(),
            _ => {
                let listing = self.list().await;
                last.insert((Instant::now(), listing)).1.clone()
            }
        }
    }

    async fn list(&self) -> Result<Listing> {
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

    /// For each place, the offset that `which` stands for: the beginning, the end with open
    /// transactions, or that of a time in milliseconds. A time after the last record has none.
    pub(super) async fn offsets(
        &self,
        places: &[Place],
        which: Offset,
    ) -> Result<Vec<Option<i64>>> {
        self.refresh(places).await?;
        let (asked, places) = (list(places.iter().map(|place| (place, which))), places.to_vec());
        let look_up =
            move |client: &Consumer| read(&client.offsets_for_times(asked, TIMEOUT)?, &places);
        let offsets = self.call("look up offsets".into(), &[], look_up).await;
        if offsets.is_err() {
            // A partition may have another leader by now.
            self.refreshed.lock().await.clear();
        }
        offsets
    }

    /// Makes the client fetch the metadata of topics that have changed. It would go by its cache
    /// for minutes, and not know of a new partition.
    async fn refresh(&self, places: &[Place]) -> Result<()> {
        let Some((_, Ok(listing))) = self.listing.lock().await.clone() else { return Ok(()) };
        let mut refreshed = self.refreshed.lock().await;
        for (name, topic) in places.iter().filter_map(|(name, _)| listing.get_key_value(name)) {
            if refreshed.get(name) != Some(topic) {
                let asked = Arc::clone(name);
                let fetch =
                    move |client: &Consumer| client.fetch_metadata(Some(&asked), TIMEOUT).map(drop);
                self.call(format!("look up the topic {name}"), &[], fetch).await?;
                refreshed.insert(Arc::clone(name), topic.clone());
            }
        }
        Ok(())
    }

    /// What the group has committed for each place.
    pub(super) async fn group_offsets(&self, places: &[Place]) -> Result<Vec<Option<i64>>> {
        let asked = list(places.iter().map(|place| (place, Offset::Invalid)));
        let (group, places) = (&self.settings.group, places.to_vec());
        let action = format!("read the offsets of the group {group}");
        self.call(action, &[Acl::Group(group)], move |client| {
            read(&client.committed_offsets(asked, TIMEOUT)?, &places)
        })
        .await
    }

    /// Copies committed positions to the group, but for the partitions whose offsets there are not ours.
    pub(super) async fn mirror(&self, mut offsets: Vec<(Place, i64)>) -> Result<()> {
        let foreign = if self.settings.is_group_named {
            self.foreign(&offsets).await?
        } else {
            BTreeSet::new()
        };
        offsets.retain(|(place, _)| !foreign.contains(place));
        if !offsets.is_empty() {
            self.store(&offsets).await?;
        }
        match foreign.first() {
            None => Ok(()),
            Some((topic, _)) => Err(Error::retry(format!(
                "the group {} has offsets for {topic} that this pipeline has not stored, and they are \
                 not overwritten. Name another `group_id`, or delete those offsets",
                self.settings.group
            ))),
        }
    }

    /// An offset without our mark is still ours if it is where this run began, as after an upgrade.
    async fn foreign(&self, offsets: &[(Place, i64)]) -> Result<BTreeSet<Place>> {
        let mut first_positions = self.first_positions.lock().await;
        for (place, offset) in offsets {
            first_positions.entry(place.clone()).or_insert(*offset);
        }
        let asked = list(offsets.iter().map(|(place, _)| (place, Offset::Invalid)));
        let Settings { group, context, .. } = &self.settings;
        let marks: Vec<_> = context.letter_owners().iter().map(|name| self.mark_of(name)).collect();
        let unmarked = move |client: &Consumer| {
            let mut found = Vec::new();
            for each in client.committed_offsets(asked, TIMEOUT)?.elements() {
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
        let unmarked = self.call(action, &[Acl::Group(group)], unmarked).await?.into_iter();
        let foreign = unmarked.filter(|(place, offset)| first_positions.get(place) != Some(offset));
        Ok(foreign.map(|(place, _)| place).collect())
    }

    /// The metadata of the offsets that `pipeline` stores in a group.
    fn mark_of(&self, pipeline: &str) -> String {
        format!("shardgate:{}.{pipeline}", self.settings.context.cluster)
    }

    /// Stores offsets in the group, and marks them as ours.
    pub(super) async fn store(&self, offsets: &[(Place, i64)]) -> Result<()> {
        let (mut all, mark) =
            (TopicPartitionList::new(), self.mark_of(&self.settings.context.pipeline));
        for ((topic, partition), offset) in offsets {
            let mut element = all.add_partition(topic, *partition);
            // Only a negative offset is refused, and leaves the partition without one.
            let _ = element.set_offset(Offset::Offset(*offset));
            element.set_metadata(&mark);
        }
        let topics: BTreeSet<_> = offsets.iter().map(|((topic, _), _)| &**topic).collect();
        let group = &self.settings.group;
        let needs = topics.into_iter().map(|topic| Acl::Topic("Read", topic));
        let needs: Vec<_> = needs.chain([Acl::Group(group)]).collect();
        let stored =
            self.call(format!("store offsets in the group {group}"), &needs, move |client| {
                // Without a coordinator, a commit would keep its thread for a whole session.
                client.committed_offsets(all.clone(), TIMEOUT)?;
                match client.commit(&all, CommitMode::Sync) {
                    Err(KafkaError::ConsumerCommit(
                        Code::UnknownMemberId | Code::IllegalGeneration | Code::RebalanceInProgress,
                    )) => Ok(false),
                    other => other.map(|()| true),
                }
            });
        let in_use = || {
            Error::retry(format!("the group {group} has members, so it takes no offsets from us"))
        };
        stored.await?.then_some(()).ok_or_else(in_use)
    }

    async fn call<T: Send + 'static>(
        &self,
        action: String,
        needs: &[Acl<'_>],
        call: impl FnOnce(&Consumer) -> KafkaResult<T> + Send + 'static,
    ) -> Result<T> {
        let client = self.client().await?;
        let used = Arc::clone(&client);
        let ask = move || {
            client.renew_token();
            let answer = call(&client);
            while client.poll(Duration::ZERO).is_some() {}
            (answer, client.take_connection_error())
        };
        let answered = call_blocking(&self.calls, ask).await;
        if answered.is_err() {
            self.client.lock().await.take_if(|current| Arc::ptr_eq(current, &used));
        }
        let (answer, cause) =
            answered.map_err(|error| error.context(format!("cannot {action}")))?;
        let cause = cause.map(|cause| format!(" ({cause})")).unwrap_or_default();
        let action = format!("{action} at {}{cause}", self.settings.connection.brokers());
        answer.map_err(|error| classify(action, &error, needs))
    }

    async fn client(&self) -> Result<Arc<Detached<Consumer>>> {
        let mut current = self.client.lock().await;
        if let Some(client) = &*current {
            return Ok(Arc::clone(client));
        }
        let Settings { connection, group, .. } = &self.settings;
        // A position may lie beyond a transaction that is open.
        let fixed = [("group.id", &**group), ("isolation.level", "read_uncommitted")];
        let client = Detached::new(connection.consumer(&[], &fixed).await?);
        Ok(Arc::clone(current.insert(Arc::new(client))))
    }
}

pub(super) fn list<'a>(items: impl IntoIterator<Item = (&'a Place, Offset)>) -> TopicPartitionList {
    let mut list = TopicPartitionList::new();
    for ((topic, partition), offset) in items {
        // Only a negative offset is refused, and leaves the partition without one.
        let _ = list.add_partition(topic, *partition).set_offset(offset);
    }
    list
}

fn read(answer: &TopicPartitionList, places: &[Place]) -> KafkaResult<Vec<Option<i64>>> {
    let mut found = BTreeMap::new();
    for each in answer.elements() {
        each.error()?;
        if let Offset::Offset(offset) = each.offset() {
            found.insert((Arc::from(each.topic()), each.partition()), offset);
        }
    }
    Ok(places.iter().map(|place| found.get(place).copied()).collect())
}
