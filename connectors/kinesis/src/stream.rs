//! What is known about the stream and its shards.
//!
//! DescribeStreamSummary is limited per account, so all tasks and shards share each answer.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use md5::{Digest, Md5};
use shardgate_api::{Error, Result, Split, SplitId};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};

use crate::calls::Calls;

/// The least time between two looks at the stream.
const SPACING: Duration = Duration::from_millis(250);

pub(crate) struct Shard {
    parents: Vec<Arc<str>>,
    pub range: RangeInclusive<u128>,
    /// Set once the shard is closed.
    pub ending_sequence_number: Option<String>,
}

/// The stream as one listing showed it.
pub(crate) struct Listing {
    pub arn: String,
    /// The ARN and the creation time: a re-created stream repeats its ARN and its shard ids.
    pub identity: Arc<str>,
    pub retention: Duration,
    pub shards: BTreeMap<Arc<str>, Shard>,
}

impl Listing {
    pub(crate) fn splits(&self) -> Vec<Split> {
        let split = |(id, shard): (&Arc<str>, &Shard)| {
            let id = SplitId::new(Arc::clone(&self.identity), Arc::clone(id));
            let mut split = Split::new(id, placement(&self.identity, &shard.range));
            split.parents.clone_from(&shard.parents);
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

pub(crate) struct Stream {
    pub calls: Calls,
    /// When the last look began, and what it found.
    last: Mutex<Option<(Instant, Result<Arc<Listing>>)>>,
}

impl Stream {
    pub(crate) fn new(calls: Calls) -> Self {
        Self { calls, last: Mutex::new(None) }
    }

    /// A listing that was begun no earlier than this call.
    pub(crate) async fn fresh_listing(&self) -> Result<Arc<Listing>> {
        self.listing_since(Instant::now()).await
    }

    /// A listing that was begun at `since` or later.
    pub(crate) async fn listing_since(&self, since: Instant) -> Result<Arc<Listing>> {
        let mut last = self.last.lock().await;
        match &*last {
            Some((begun, found)) if *begun >= since => return found.clone(),
            Some((begun, _)) => sleep_until(*begun + SPACING).await,
            None => {}
        }
        let begun = Instant::now();
        let found = Box::pin(self.look()).await.map(Arc::new);
        *last = Some((begun, found.clone()));
        found
    }

    async fn look(&self) -> Result<Listing> {
        let listed = self.calls.list_shards().await?;
        let summary = self.calls.describe().await?;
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
            let ending_sequence_number =
                shard.sequence_number_range.and_then(|range| range.ending_sequence_number);
            shards.insert(shard.shard_id.into(), Shard { parents, range, ending_sequence_number });
        }
        if shards.is_empty() {
            return Err(Error::retry(format!("{} has no shards yet", summary.stream_arn)));
        }
        Ok(Listing {
            identity: format!(
                "{}@{}",
                summary.stream_arn,
                summary.stream_creation_timestamp.secs()
            )
            .into(),
            retention: Duration::from_secs(
                u64::from(summary.retention_period_hours.unsigned_abs()) * 3600,
            ),
            arn: summary.stream_arn,
            shards,
        })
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
