//! Sends records with PutRecords.
//!
//! G2: the entries of one call fail individually, and Kinesis stores them in any order. So a call has at
//! most one entry of each key. With `aggregate`, that entry can hold many values.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use aws_sdk_kinesis::primitives::Blob;
use aws_sdk_kinesis::types::{PutRecordsRequestEntry, PutRecordsResultEntry};
use shardgate_api::batching::{Answer, BatchClient, Item, Limits};
use shardgate_api::{Bytes, Error, Record, Result, async_trait};

use crate::client::arn::Arn;
use crate::client::error::{CallError, Cause};
use crate::client::stream::StreamClient;
use crate::kpl::packing::{aggregate, capacity, packed_size};
use crate::sink::distribution::DistributionCheck;

const MAX_CALL_ENTRIES: usize = 500;

/// Half of the service's limit, so that a call finishes in time on a slow link.
const MAX_CALL_BYTES: usize = 5 << 20;
const MAX_CONCURRENT_CALLS: usize = 4;
const MAX_KEY_CHARACTERS: usize = 256;

/// A shard's limits apply per second, so a longer backoff gains nothing.
const MAX_BACKOFF: Duration = Duration::from_secs(1);

/// With `aggregate`, values without a key share a random key up to about this size.
const KEYLESS_BYTES_PER_KEY: usize = 20 << 10;

pub(super) struct PutClient {
    client: StreamClient,
    stream: String,
    max_record_bytes: usize,
    /// `None` without `aggregate`.
    aggregation: Option<Arc<DistributionCheck>>,
    /// Whether the current records may be aggregated.
    packs: bool,
    /// The key for the next value that has none, and how many more bytes it may take.
    random_key: (Bytes, usize),
}

/// A partition key, which is UTF-8, and a value.
type Put = (Bytes, Bytes);

impl PutClient {
    pub(super) fn new(
        client: StreamClient,
        stream: String,
        max_record_bytes: usize,
        aggregation: Option<Arc<DistributionCheck>>,
    ) -> Self {
        Self {
            client,
            stream,
            max_record_bytes,
            aggregation,
            packs: false,
            random_key: (Bytes::new(), 0),
        }
    }

    /// Values without a key have no order, so they are spread over many keys and sent at once.
    fn random_key(&mut self, value: &[u8]) -> Bytes {
        let (key, room) = &mut self.random_key;
        if !self.packs || *room <= value.len() {
            (*key, *room) = (format!("{:016x}", fastrand::u64(..)).into(), KEYLESS_BYTES_PER_KEY);
        }
        *room = room.saturating_sub(value.len() + 1);
        key.clone()
    }
}

#[async_trait]
impl BatchClient for PutClient {
    type Payload = Put;

    async fn limits(&mut self) -> Result<Limits> {
        if let Some(check) = &self.aggregation {
            self.packs = check.allows_aggregates(&self.client).await?;
        }
        let mut limits = Limits::default();
        (limits.max_items, limits.max_keys) = (usize::MAX, MAX_CALL_ENTRIES);
        (limits.max_bytes, limits.concurrency) = (MAX_CALL_BYTES, MAX_CONCURRENT_CALLS);
        (limits.linger, limits.max_backoff) = (Duration::ZERO, MAX_BACKOFF);
        limits.max_key_bytes = if self.packs { capacity(self.max_record_bytes) } else { 0 };
        Ok(limits)
    }

    fn encode(&mut self, record: &Record) -> Result<Item<Put>, String> {
        let value = record.value.clone();
        let value = value.ok_or(
            "it is a tombstone, which Kinesis cannot store. Drop tombstones with a `filter`",
        )?;
        let key = match record.key.as_ref().filter(|key| !key.is_empty()) {
            None => self.random_key(&value),
            Some(key)
                if str::from_utf8(key)
                    .is_ok_and(|key| key.chars().count() <= MAX_KEY_CHARACTERS) =>
            {
                key.clone()
            }
            Some(_) => {
                return Err(format!(
                    "Kinesis accepts only UTF-8 text of up to {MAX_KEY_CHARACTERS} characters as a key"
                ));
            }
        };
        let size = key.len() + value.len();
        if size > self.max_record_bytes {
            return Err(format!(
                "its key and value have {size} bytes, and `max_record_size` is {}",
                self.max_record_bytes
            ));
        }
        let bytes = if self.packs { packed_size(&key, &value) } else { size };
        Ok(Item::new(bytes, (key.clone(), value)).ordered_by(Some(key)))
    }

    async fn send(&self, puts: &[&Put]) -> Result<Answer> {
        // The values of each entry, and the entry of each put.
        let (mut entries, mut by_key) = (Vec::<(&[u8], Vec<&[u8]>)>::new(), HashMap::new());
        let mut entry_of = Vec::new();
        for (key, value) in puts {
            let index = *by_key.entry(key).or_insert_with(|| {
                entries.push((key, Vec::new()));
                entries.len() - 1
            });
            entries[index].1.push(value);
            entry_of.push(index);
        }
        let entry = |(key, values): &(&[u8], Vec<&[u8]>)| {
            let data = if let [only] = values[..] { only.to_vec() } else { aggregate(key, values) };
            let entry =
                PutRecordsRequestEntry::builder().partition_key(String::from_utf8_lossy(key));
            entry.data(Blob::new(data)).build().map_err(Error::fail)
        };
        let call = self.client.service.sdk.put_records();
        let call = call.set_records(Some(entries.iter().map(entry).collect::<Result<_>>()?));
        let is_arn = Arn::parse(&self.stream).is_some();
        let call =
            if is_arn { call.stream_arn(&self.stream) } else { call.stream_name(&self.stream) };
        let target = format!("the stream {} at {}", self.stream, self.client.service.location);
        match call.send().await.map_err(|error| CallError::new("PutRecords", &target, &error)) {
            Ok(response) if response.records.len() == entries.len() => {
                let answers: Vec<_> =
                    response.records.iter().map(|result| answer(result, &target)).collect();
                Ok(Answer::Items(
                    entry_of.into_iter().map(|index| answers[index].clone()).collect(),
                ))
            }
            Ok(_) => Err(Error::retry(format!(
                "{target} returned a different number of results than records were sent"
            ))),
            Err(error) if error.is_throttling() => Ok(Answer::Throttled(error.to_string(), None)),
            Err(error) if error.cause == Cause::Other => Ok(Answer::Failed(error.to_string())),
            Err(error) if error.cause == Cause::InvalidArgument => Err(error
                .advise("Check that `max_record_size` is not above the stream's limit")
                .into()),
            Err(error) => Err(error.into()),
        }
    }
}

fn answer(result: &PutRecordsResultEntry, target: &str) -> Answer {
    // The entry's own message names a shard, so the error text would differ between attempts.
    match result
        .error_code()
        .map(|code| CallError::refused("PutRecords", target, code, "records were refused"))
    {
        None if result.sequence_number.is_some() => Answer::Accepted,
        None => Answer::Failed(format!("{target} rejected records without giving a reason")),
        Some(error) if error.is_throttling() => Answer::Throttled(error.to_string(), None),
        Some(error) => Answer::Failed(error.to_string()),
    }
}
