//! Turns the `start` setting into offsets.

use std::sync::Arc;

use rdkafka::Offset;
use shardgate_api::{Error, Result, Start, Timestamp};
use tracing::warn;

use super::config::{Selection, StartSetting};
use super::metadata::{Listing, MetadataClient, TopicPartition};
use super::position::Position;

/// Returns a start for each topic in `listing`. Topics in `resolved` already have a start, so their
/// offsets are not looked up.
pub(super) async fn resolve(
    metadata: &MetadataClient,
    listing: &Listing,
    resolved: &[&str],
) -> Result<Vec<Start<Position>>> {
    let settings = &metadata.settings;
    let is_pattern = matches!(settings.selection, Selection::Matching(_));
    // A topic that the pattern matches only later is new, so it is read from its beginning.
    let is_late = is_pattern && !resolved.is_empty();
    if let Some((end, start)) = settings.end.zip(settings.start.moment())
        && resolved.is_empty()
    {
        let now = Timestamp::now();
        end.check_resolved_start(start.resolve(now), now)?;
    }
    let mut starts = Vec::new();
    for (name, topic) in listing.iter() {
        let topic_partitions: Vec<TopicPartition> =
            (0..topic.partitions).map(|each| (Arc::clone(name), each)).collect();
        let offsets = match settings.start {
            _ if resolved.contains(&&**name) => None,
            StartSetting::GroupOffsets => take_over(metadata, &topic_partitions).await?,
            _ if is_late => None,
            _ if settings.has_group_without_start
                && metadata.group_offsets(&topic_partitions).await?.iter().any(Option::is_some) =>
            {
                return Err(Error::fail(format!(
                    "the group {} has offsets, which would be overwritten. To continue from them, set \
                     `start: group_offsets`; to ignore them, `start: earliest`",
                    settings.group
                )));
            }
            StartSetting::Earliest | StartSetting::Stored => None,
            StartSetting::Latest => Some(metadata.offsets(&topic_partitions, Offset::End).await?),
            StartSetting::At(moment) => {
                // Look up the end offsets first, so that a record written between the two lookups
                // is not skipped.
                let ends = metadata.offsets(&topic_partitions, Offset::End).await?;
                let time = Offset::Offset(moment.resolve(Timestamp::now()).as_millisecond());
                let firsts = metadata.offsets(&topic_partitions, time).await?;
                Some(firsts.into_iter().zip(ends).map(|(first, end)| first.or(end)).collect())
            }
        };
        let is_chosen = !is_late || settings.start == StartSetting::GroupOffsets;
        if settings.is_group_named && is_chosen && !resolved.contains(&&**name) {
            adopt_group(metadata, &topic_partitions).await;
        }
        let position =
            offsets.map(|offsets| Position::Start { offsets, topic_id: topic.id.clone() });
        let mut start = Start::new(&**name, settings.start.name(), position);
        start.needs_stored = settings.start == StartSetting::Stored && !is_late;
        starts.push(start);
    }
    if settings.start == StartSetting::GroupOffsets
        && resolved.is_empty()
        && !starts.is_empty()
        && starts.iter().all(|start| start.position.is_none())
    {
        return Err(Error::fail(format!(
            "`start` is `group_offsets`, but the group {} has no offset for any of the topics. \
             Check `group_id`, or choose another `start`",
            settings.group
        )));
    }
    if starts.is_empty() {
        warn!(
            "`pattern` matches no topic yet. The regular expression must match a topic's whole name"
        );
    }
    // No topic has this name. The entry tells later calls that the pipeline has started before,
    // even if the pattern matches nothing yet.
    starts.extend(is_pattern.then(|| Start::new("*", settings.start.name(), None)));
    Ok(starts)
}

/// Commits the group's offsets again with this pipeline's marker, because the pipeline file has
/// said how to treat them. If that fails they stay unmarked, and the first copy of a position
/// reports it.
async fn adopt_group(metadata: &MetadataClient, topic_partitions: &[TopicPartition]) {
    if metadata.settings.context.is_observer {
        return;
    }
    let offsets = metadata.group_offsets(topic_partitions).await.unwrap_or_default();
    let stored = topic_partitions
        .iter()
        .zip(offsets)
        .filter_map(|(topic_partition, offset)| Some((topic_partition.clone(), offset?)));
    let stored: Vec<_> = stored.collect();
    if !stored.is_empty() {
        let _ = metadata.store(&stored).await;
    }
}

/// Returns the group's offsets. Fails while the group has members, because the records that they
/// still read would be delivered twice.
async fn take_over(
    metadata: &MetadataClient,
    topic_partitions: &[TopicPartition],
) -> Result<Option<Vec<Option<i64>>>> {
    let offsets = metadata.group_offsets(topic_partitions).await?;
    if offsets.iter().all(Option::is_none) {
        return Ok(None);
    }
    if metadata.settings.connection.group_has_members(&metadata.settings.group).await? {
        return Err(Error::retry(format!(
            "the group {} still has members. Stop them, and the pipeline continues where they stopped",
            metadata.settings.group
        )));
    }
    // The last member may have committed as it left.
    metadata.group_offsets(topic_partitions).await.map(Some)
}
