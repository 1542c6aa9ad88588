//! What is known about the stream and its shards.
//!
//! DescribeStreamSummary is limited per account, so all tasks and shards share each answer.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use jiff::Timestamp;
use md5::{Digest, Md5};
use shardgate_api::{Error, Result, Split, SplitId};
use tokio::time::Instant;

use crate::calls::Calls;
use crate::recent::Recent;

/// The least time between two looks at the stream.
const SPACING: Duration = Duration::from_millis(250);

/// How long a stream whose shards are unchanged goes without being described again.
const SUMMARY_AGE: Duration = Duration::from_secs(60);

#[derive(PartialEq)]
pub(crate) struct Shard {
    parents: Vec<Arc<str>>,
    pub range: RangeInclusive<u128>,
    /// It differs in a stream that was created again.
    starting_sequence_number: Option<String>,
    /// Set once the shard is closed.
    pub ending_sequence_number: Option<String>,
}

/// The stream as one listing showed it.
pub(crate) struct Listing {
    pub arn: String,
    /// The ARN and the creation time: a re-created stream repeats its ARN and its shard ids.
    pub identity: Arc<str>,
    pub created: Timestamp,
    pub retention: Duration,
    described: Instant,
    pub shards: BTreeMap<Arc<str>, Shard>,
}

impl Listing {
    /// Records that arrived before this time may be gone.
    pub(crate) fn horizon(&self) -> Timestamp {
        Timestamp::now().checked_sub(self.retention).unwrap_or(Timestamp::MIN)
    }

    /// Set if the shard is listed as closed.
    pub(crate) fn ending_sequence_number(&self, shard: &str) -> Option<&String> {
        self.shards.get(shard)?.ending_sequence_number.as_ref()
    }

    pub(crate) fn splits(&self) -> Vec<Split> {
        let split = |(id, shard): (&Arc<str>, &Shard)| {
            let id = SplitId::new(Arc::clone(&self.identity), Arc::clone(id));
            let mut split = Split::new(id, placement(&self.identity, &shard.range));
            split.parents.clone_from(&shard.parents);
            (split.retention, split.range) = (Some(self.retention), Some(shard.range.clone()));
            split
        };
        self.shards.iter().map(split).collect()
    }
}

/// The middle of the hash range, which stays even through reshards, turned by the stream's
/// identity, so that small streams do not all land on one task. Part of the stored format.
fn placement(identity: &str, range: &RangeInclusive<u128>) -> u32 {
    let turn = u128::from_be_bytes(Md5::digest(identity).into());
    (range.start().midpoint(*range.end()).wrapping_add(turn) >> 96) as u32
}

/// The ARN in a stream's identity.
pub(crate) fn arn_of(identity: &str) -> &str {
    identity.rsplit_once('@').map_or(identity, |(arn, _)| arn)
}

pub(crate) struct Stream {
    pub calls: Calls,
    listings: Recent<Result<Arc<Listing>>>,
    latest: Mutex<Option<Arc<Listing>>>,
}

impl Stream {
    pub(crate) fn new(calls: Calls) -> Self {
        Self { calls, listings: Recent::new(SPACING), latest: Mutex::new(None) }
    }

    /// The last listing that succeeded, however old.
    pub(crate) fn latest(&self) -> Option<Arc<Listing>> {
        self.latest_slot().clone()
    }

    /// A listing that was begun at `since` or later.
    pub(crate) async fn listing_since(&self, since: Instant) -> Result<Arc<Listing>> {
        let look = async || {
            let listing = self.look().await?;
            *self.latest_slot() = Some(Arc::clone(&listing));
            Ok(listing)
        };
        self.listings.since(since, look).await
    }

    fn latest_slot(&self) -> MutexGuard<'_, Option<Arc<Listing>>> {
        self.latest.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn look(&self) -> Result<Arc<Listing>> {
        let listed = self.calls.list_shards().await?;
        let mut shards = BTreeMap::new();
        for shard in listed {
            let range = shard.hash_key_range.as_ref().and_then(|range| {
                Some(range.starting_hash_key.parse().ok()?..=range.ending_hash_key.parse().ok()?)
            });
            let range = range.ok_or_else(|| {
                Error::retry(format!("{} is listed without a hash range", shard.shard_id))
            })?;
            let parents = [shard.parent_shard_id, shard.adjacent_parent_shard_id];
            let parents = parents.into_iter().flatten().map(Arc::from).collect();
            let (starting_sequence_number, ending_sequence_number) = (shard.sequence_number_range)
                .map(|range| (Some(range.starting_sequence_number), range.ending_sequence_number))
                .unwrap_or_default();
            let listed = Shard { parents, range, starting_sequence_number, ending_sequence_number };
            shards.insert(shard.shard_id.into(), listed);
        }
        if shards.is_empty() {
            return Err(Error::retry(format!("{} has no shards yet", self.calls.target)));
        }
        if let Some(latest) = self.latest()
            && latest.described.elapsed() < SUMMARY_AGE
            && latest.shards == shards
        {
            return Ok(latest);
        }
        let summary = self.calls.describe().await?;
        let created = summary.stream_creation_timestamp.secs();
        let hours = u64::from(summary.retention_period_hours.unsigned_abs());
        Ok(Arc::new(Listing {
            identity: format!("{}@{created}", summary.stream_arn).into(),
            created: Timestamp::from_second(created).unwrap_or_default(),
            retention: Duration::from_secs(hours * 3600),
            described: Instant::now(),
            arn: summary.stream_arn,
            shards,
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn placement_is_that_of_format_1() {
        // The MD5 of "a" begins with 0cc175b9 c0f1.
        assert_eq!(placement("a", &(0..=0)), 0x0cc1_75b9);
        assert_eq!(placement("a", &(0..=u128::MAX)), 0x8cc1_75b9);
        assert_eq!(placement("a", &(u128::MAX..=u128::MAX)), 0x0cc1_75b9);
    }
}
