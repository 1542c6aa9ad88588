//! Lists a stream's shards, and caches the listing together with the stream's description.
//!
//! DescribeStreamSummary has a rate limit per account, so all tasks and shards share each response.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use aws_sdk_kinesis::types::StreamDescriptionSummary;
use jiff::Timestamp;
use md5::{Digest, Md5};
use shardgate_api::{Error, Result, Split, SplitId};
use tokio::time::Instant;
use tracing::warn;

use crate::client::error::CallError;
use crate::client::stream::{StreamClient, ignores_keys};
use crate::source::single_flight::SingleFlight;

/// The minimum time between two listings of a stream.
const LISTING_INTERVAL: Duration = Duration::from_millis(250);

/// A stream whose shards have not changed is described again after this time.
const MAX_SUMMARY_AGE: Duration = Duration::from_secs(60);

/// The minimum time between two checks of the distribution strategy.
const DISTRIBUTION_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The record size limit of a stream whose description does not state one.
const DEFAULT_MAX_RECORD_BYTES: usize = 1 << 20;

/// How a stream's records were assigned to its shards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Distribution {
    ByKey,
    /// Some or all records were assigned regardless of their partition keys.
    Auto,
}

#[derive(PartialEq)]
pub(crate) struct Shard {
    parents: Vec<Arc<str>>,
    pub range: RangeInclusive<u128>,
    /// Distinguishes this shard from a shard with the same id in a re-created stream.
    starting_sequence_number: Option<String>,
    /// Set once the shard is closed.
    pub ending_sequence_number: Option<String>,
}

/// A snapshot of the stream and its shards.
pub(crate) struct Listing {
    pub arn: String,
    /// The ARN and the creation time. A re-created stream has the same ARN and the same shard ids.
    pub identity: Arc<str>,
    pub created: Timestamp,
    pub retention: Duration,
    pub max_record_bytes: usize,
    described: Instant,
    pub shards: BTreeMap<Arc<str>, Shard>,
}

impl Listing {
    /// The trim horizon: records that arrived before this time may have expired.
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

/// The number that assigns a shard to a task. This is part of the stored format.
///
/// It is the midpoint of the hash key range, which stays evenly spread through reshards. The
/// midpoint is rotated by a hash of the stream's identity, so that small streams do not all land on
/// one task.
fn placement(identity: &str, range: &RangeInclusive<u128>) -> u32 {
    let rotation = u128::from_be_bytes(Md5::digest(identity).into());
    (range.start().midpoint(*range.end()).wrapping_add(rotation) >> 96) as u32
}

/// The ARN in a stream's identity.
pub(crate) fn arn_of(identity: &str) -> &str {
    identity.rsplit_once('@').map_or(identity, |(arn, _)| arn)
}

pub(crate) struct Stream {
    pub client: StreamClient,
    listings: SingleFlight<Result<Arc<Listing>>>,
    latest: Mutex<Option<Arc<Listing>>>,
    distribution_checks: SingleFlight<Result<(), CallError>>,
    /// Never reset, because records stay in their shards when the strategy is switched back.
    was_auto: AtomicBool,
    has_warned_of_auto: AtomicBool,
}

impl Stream {
    pub(crate) fn new(client: StreamClient) -> Self {
        Self {
            client,
            listings: SingleFlight::new(LISTING_INTERVAL),
            latest: Mutex::new(None),
            distribution_checks: SingleFlight::new(DISTRIBUTION_CHECK_INTERVAL),
            was_auto: AtomicBool::new(false),
            has_warned_of_auto: AtomicBool::new(false),
        }
    }

    /// The last listing that succeeded, however old.
    pub(crate) fn latest(&self) -> Option<Arc<Listing>> {
        self.latest_slot().clone()
    }

    /// Returns a listing that was requested at `since` or later.
    pub(crate) async fn listing_since(&self, since: Instant) -> Result<Arc<Listing>> {
        let fetch_listing = async || {
            let listing = self.fetch_listing().await?;
            *self.latest_slot() = Some(Arc::clone(&listing));
            Ok(listing)
        };
        self.listings.since(since, fetch_listing).await
    }

    /// How the records that were received before `since` were assigned to shards. The strategy can
    /// be switched at any time, so this needs a description that was requested after `since`.
    pub(crate) async fn distribution_since(
        &self,
        since: Instant,
    ) -> Result<Distribution, CallError> {
        if !self.was_auto.load(Ordering::Relaxed) {
            let check = async || self.describe().await.map(drop);
            self.distribution_checks.since(since, check).await?;
        }
        if !self.was_auto.load(Ordering::Relaxed) {
            return Ok(Distribution::ByKey);
        }
        if !self.has_warned_of_auto.swap(true, Ordering::Relaxed) {
            warn!(
                "{} has the distribution strategy AUTO, so `out_of_range` drops none of its records",
                self.client.target
            );
        }
        Ok(Distribution::Auto)
    }

    async fn describe(&self) -> Result<StreamDescriptionSummary, CallError> {
        let summary = self.client.describe().await?;
        if ignores_keys(&summary) {
            self.was_auto.store(true, Ordering::Relaxed);
        }
        Ok(summary)
    }

    fn latest_slot(&self) -> MutexGuard<'_, Option<Arc<Listing>>> {
        self.latest.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn fetch_listing(&self) -> Result<Arc<Listing>> {
        let listed = self.client.list_shards().await?;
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
            return Err(Error::retry(format!("{} has no shards yet", self.client.target)));
        }
        if let Some(latest) = self.latest()
            && latest.described.elapsed() < MAX_SUMMARY_AGE
            && latest.shards == shards
        {
            return Ok(latest);
        }
        let summary = self.describe().await?;
        let max_kib = summary.max_record_size_in_kib.and_then(|kib| usize::try_from(kib).ok());
        let created = summary.stream_creation_timestamp.secs();
        let hours = u64::from(summary.retention_period_hours.unsigned_abs());
        Ok(Arc::new(Listing {
            identity: format!("{}@{created}", summary.stream_arn).into(),
            created: Timestamp::from_second(created).unwrap_or_default(),
            retention: Duration::from_secs(hours * 3600),
            max_record_bytes: max_kib.map_or(DEFAULT_MAX_RECORD_BYTES, |kib| kib << 10),
            described: Instant::now(),
            arn: summary.stream_arn,
            shards,
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::client::stream::tests::fake;

    #[tokio::test]
    async fn a_listing_has_the_stream_s_largest_record() {
        let (fake, client) = fake();
        fake.stream(|stream| stream.set_max_record_bytes(10 << 20));
        let listing = Stream::new(client).listing_since(Instant::now()).await.unwrap();
        assert_eq!(listing.max_record_bytes, 10 << 20);
    }

    #[test]
    fn placement_is_that_of_format_1() {
        // The MD5 of "a" begins with 0cc175b9 c0f1.
        assert_eq!(placement("a", &(0..=0)), 0x0cc1_75b9);
        assert_eq!(placement("a", &(0..=u128::MAX)), 0x8cc1_75b9);
        assert_eq!(placement("a", &(u128::MAX..=u128::MAX)), 0x0cc1_75b9);
    }
}
