//! Turns the `start` setting into offsets.

use std::sync::Arc;

use rdkafka::Offset;
use shardgate_api::{Error, Result, Start, Timestamp};
use tracing::warn;

use super::config::{Selection, StartSetting};
use super::position::Position;
use super::survey::{Listing, Place, Survey};

/// One for each topic of `listing`. Those that are `pinned` already are not looked up.
pub(super) async fn pin(
    survey: &Survey,
    listing: &Listing,
    pinned: &[&str],
) -> Result<Vec<Start<Position>>> {
    let settings = &survey.settings;
    let is_pattern = matches!(settings.selection, Selection::Matching(_));
    // A topic that a pattern finds later is new, and all of it is wanted.
    let is_late = is_pattern && !pinned.is_empty();
    let mut starts = Vec::new();
    for (name, topic) in listing.iter() {
        let places: Vec<Place> =
            (0..topic.partitions).map(|each| (Arc::clone(name), each)).collect();
        let offsets = match settings.start {
            _ if pinned.contains(&&**name) => None,
            StartSetting::GroupOffsets => take_over(survey, &places).await?,
            _ if is_late => None,
            _ if settings.may_mean_takeover
                && survey.group_offsets(&places).await?.iter().any(Option::is_some) =>
            {
                return Err(Error::fail(format!(
                    "the group {} has offsets, which would be overwritten. To go on from them, set \
                     `start: group_offsets`; to ignore them, `start: earliest`",
                    settings.group
                )));
            }
            StartSetting::Earliest | StartSetting::Stored => None,
            StartSetting::Latest => Some(survey.offsets(&places, Offset::End).await?),
            StartSetting::At(moment) => {
                // The ends come first, so that no record falls between the two answers.
                let ends = survey.offsets(&places, Offset::End).await?;
                let time = Offset::Offset(moment.resolve(Timestamp::now()).as_millisecond());
                let firsts = survey.offsets(&places, time).await?;
                Some(firsts.into_iter().zip(ends).map(|(first, end)| first.or(end)).collect())
            }
        };
        let is_chosen = !is_late || settings.start == StartSetting::GroupOffsets;
        if settings.is_group_named && is_chosen && !pinned.contains(&&**name) {
            adopt_group(survey, &places).await;
        }
        let position =
            offsets.map(|offsets| Position::Start { offsets, topic_id: topic.id.clone() });
        let mut start = Start::new(&**name, settings.start.name(), position);
        start.needs_stored = settings.start == StartSetting::Stored && !is_late;
        starts.push(start);
    }
    if settings.start == StartSetting::GroupOffsets
        && pinned.is_empty()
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
        warn!("`pattern` matches no topic yet. It is a regular expression for a whole name");
    }
    // No topic has this name. It tells later calls that they are late, also if nothing matches yet.
    starts.extend(is_pattern.then(|| Start::new("*", settings.start.name(), None)));
    Ok(starts)
}

/// Marks the group's offsets as ours, unchanged, since the file has said what to do about them.
/// If that fails they stay unmarked, and the first copy of a position reports it.
async fn adopt_group(survey: &Survey, places: &[Place]) {
    if survey.settings.context.is_observer {
        return;
    }
    let offsets = survey.group_offsets(places).await.unwrap_or_default();
    let stored =
        places.iter().zip(offsets).filter_map(|(place, offset)| Some((place.clone(), offset?)));
    let stored: Vec<_> = stored.collect();
    if !stored.is_empty() {
        let _ = survey.store(&stored).await;
    }
}

/// What a member still reads would be delivered twice.
async fn take_over(survey: &Survey, places: &[Place]) -> Result<Option<Vec<Option<i64>>>> {
    let offsets = survey.group_offsets(places).await?;
    if offsets.iter().all(Option::is_none) {
        return Ok(None);
    }
    if survey.settings.connection.group_has_members(&survey.settings.group).await? {
        return Err(Error::retry(format!(
            "the group {} still has members. Stop them, and the pipeline goes on where they stopped",
            survey.settings.group
        )));
    }
    // The last member may have committed as it left.
    survey.group_offsets(places).await.map(Some)
}
