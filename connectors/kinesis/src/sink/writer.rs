//! Writes records with PutRecords, at least once and in order for each key.
//!
//! G2: the entries of one call fail individually, and Kinesis stores them in any order. So each key
//! has at most one record in flight. The key's next record is sent only after that record is
//! acknowledged. With `aggregate`, that record can hold many values.

use std::borrow::Cow;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use aws_sdk_kinesis::primitives::Blob;
use aws_sdk_kinesis::types::PutRecordsRequestEntry;
use futures_util::future::join_all;
use shardgate_api::{Error, Progress, Record, Result, Writer, Written, async_trait};
use tokio::time::{Instant, sleep};

use crate::client::arn::Arn;
use crate::client::error::{CallError, Cause};
use crate::client::stream::StreamClient;
use crate::kpl::packing::pack;
use crate::sink::distribution::DistributionCheck;

const MAX_CALL_RECORDS: usize = 500;

/// Half of the service's limit, so that a call finishes in time on a slow link. A call with a
/// single record may be larger.
const MAX_CALL_BYTES: usize = 5 << 20;
const MAX_CONCURRENT_CALLS: usize = 4;
const MAX_KEY_CHARACTERS: usize = 256;

/// The backoff after a failure doubles from the minimum to the maximum. A shard's limits apply per
/// second, so a longer backoff gains nothing.
const MIN_BACKOFF: Duration = Duration::from_millis(50);
const MAX_BACKOFF: Duration = Duration::from_secs(1);

/// If no record is stored for this long, the task restarts, which reports the error to the user.
const GIVE_UP_AFTER: Duration = Duration::from_secs(20);

pub(super) struct KinesisWriter {
    pub client: StreamClient,
    pub stream: String,
    pub max_record_bytes: usize,
    /// `None` without `aggregate`.
    pub aggregation: Option<Arc<DistributionCheck>>,
}

/// The data of one key's unacknowledged Kinesis records, in order. Never empty.
struct KeyQueue<'a> {
    key: String,
    values: VecDeque<Cow<'a, [u8]>>,
}

/// A record without a key gets a random one, of this length.
const RANDOM_KEY_BYTES: usize = 16;

/// With `aggregate`, values without a key share a random key up to about this size.
const KEYLESS_BYTES_PER_KEY: usize = 20 << 10;

fn random_key() -> String {
    format!("{:0RANDOM_KEY_BYTES$x}", fastrand::u64(..))
}

impl KinesisWriter {
    /// Returns the record's partition key and data, or the reason why Kinesis cannot store it.
    fn entry<'a>(&self, record: &'a Record) -> Result<(Option<&'a str>, &'a [u8]), String> {
        let value = record.value.as_deref();
        let value = value.ok_or(
            "it is a tombstone, which Kinesis cannot store. Drop tombstones with a `filter`",
        )?;
        let key = match record.key.as_deref().filter(|key| !key.is_empty()).map(str::from_utf8) {
            None => None,
            Some(Ok(key)) if key.chars().count() <= MAX_KEY_CHARACTERS => Some(key),
            Some(_) => {
                return Err(format!(
                    "Kinesis accepts only UTF-8 text of up to {MAX_KEY_CHARACTERS} characters as a key"
                ));
            }
        };
        match key.map_or(RANDOM_KEY_BYTES, str::len) + value.len() {
            size if size > self.max_record_bytes => Err(format!(
                "its key and value have {size} bytes, and `max_record_size` is {}",
                self.max_record_bytes
            )),
            _ => Ok((key, value)),
        }
    }

    /// Returns the Kinesis records for the values of one key.
    fn queue<'a>(&self, key: String, values: &[&'a [u8]], packs: bool) -> KeyQueue<'a> {
        let values = match packs {
            true => pack(&key, values, self.max_record_bytes).into(),
            false => values.iter().copied().map(Cow::from).collect(),
        };
        KeyQueue { key, values }
    }

    /// Values without a key have no order, so they are spread over many random keys and sent at once.
    fn keyless_queues<'a>(&self, values: &[&'a [u8]], packs: bool) -> Vec<KeyQueue<'a>> {
        let mut bytes = 0;
        let share_a_key = |_: &&[u8], next: &&[u8]| {
            bytes += next.len() + 1;
            let has_room = packs && bytes <= KEYLESS_BYTES_PER_KEY;
            bytes = if has_room { bytes } else { 0 };
            has_room
        };
        values.chunk_by(share_a_key).map(|values| self.queue(random_key(), values, packs)).collect()
    }

    async fn send(&self, mut queues: VecDeque<KeyQueue<'_>>) -> Result<()> {
        let (mut last_stored, mut pause) = (Instant::now(), Duration::ZERO);
        while !queues.is_empty() {
            let calls =
                std::iter::repeat_with(|| take_call(&mut queues)).take(MAX_CONCURRENT_CALLS);
            let calls: Vec<_> = calls.filter(|call| !call.is_empty()).collect();
            let responses = join_all(calls.iter().map(|call| self.put(call))).await;
            let mut failure = None;
            for (call, response) in calls.into_iter().zip(responses) {
                let (stored, error) = response?;
                failure = failure.or(error);
                for (index, mut queue) in call.into_iter().enumerate() {
                    if stored.get(index) == Some(&true) {
                        queue.values.pop_front();
                        last_stored = Instant::now();
                        Progress::current().report();
                    }
                    if !queue.values.is_empty() {
                        queues.push_back(queue);
                    }
                }
            }
            match failure {
                Some(error) if last_stored.elapsed() > GIVE_UP_AFTER => {
                    return Err(Error::retry(error));
                }
                Some(_) => {
                    pause = (pause * 2).clamp(MIN_BACKOFF, MAX_BACKOFF);
                    sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
                }
                None => pause = Duration::ZERO,
            }
        }
        Ok(())
    }

    /// Sends the first value of each queue. Returns which values were stored, and an error if any
    /// were not.
    async fn put(&self, queues: &[KeyQueue<'_>]) -> Result<(Vec<bool>, Option<String>)> {
        let entry = |queue: &KeyQueue<'_>| {
            let entry = PutRecordsRequestEntry::builder().partition_key(&queue.key);
            entry.data(Blob::new(queue.values[0].to_vec())).build().map_err(Error::fail)
        };
        let call = self.client.service.sdk.put_records();
        let call = call.set_records(Some(queues.iter().map(entry).collect::<Result<_>>()?));
        let is_arn = Arn::parse(&self.stream).is_some();
        let call =
            if is_arn { call.stream_arn(&self.stream) } else { call.stream_name(&self.stream) };
        let target = format!("the stream {} at {}", self.stream, self.client.service.location);
        match call.send().await.map_err(|error| CallError::new("PutRecords", &target, &error)) {
            Ok(response) if response.records.len() == queues.len() => {
                let stored = response
                    .records
                    .iter()
                    .map(|each| each.error_code.is_none() && each.sequence_number.is_some());
                let stored: Vec<_> = stored.collect();
                let refused = response.records.iter().find(|each| each.error_code.is_some());
                let failure = stored.contains(&false).then(|| match refused {
                    Some(entry) => {
                        let code = entry.error_code().unwrap_or_default();
                        // The entry's own message names a shard, so the error text would differ
                        // between attempts.
                        CallError::refused("PutRecords", &target, code, "records were refused")
                            .to_string()
                    }
                    None => format!("{target} rejected records without giving a reason"),
                });
                Ok((stored, failure))
            }
            Ok(_) => Err(Error::retry(format!(
                "{target} returned a different number of results than records were sent"
            ))),
            Err(error) if error.is_throttling() || error.cause == Cause::Other => {
                Ok((Vec::new(), Some(error.to_string())))
            }
            Err(error) if error.cause == Cause::InvalidArgument => Err(error
                .advise("Check that `max_record_size` is not above the stream's limit")
                .into()),
            Err(error) => Err(error.into()),
        }
    }
}

fn take_call<'a>(queues: &mut VecDeque<KeyQueue<'a>>) -> Vec<KeyQueue<'a>> {
    let (mut call, mut bytes) = (Vec::new(), 0);
    while let Some(queue) = queues.pop_front_if(|queue| {
        bytes += queue.key.len() + queue.values[0].len();
        call.is_empty() || call.len() < MAX_CALL_RECORDS && bytes <= MAX_CALL_BYTES
    }) {
        call.push(queue);
    }
    call
}

#[async_trait]
impl Writer for KinesisWriter {
    async fn write(&mut self, records: &[Record]) -> Result<Written> {
        let (mut by_key, mut keyless) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        let mut written = Written::All;
        for (index, record) in records.iter().enumerate() {
            match self.entry(record) {
                Ok((Some(key), value)) => by_key.entry(key).or_default().push(value),
                Ok((None, value)) => keyless.push(value),
                Err(reason) => {
                    written = Written::Until(index, reason);
                    break;
                }
            }
        }
        let packs = match &self.aggregation {
            Some(check) => check.allows_aggregates(&self.client).await?,
            None => false,
        };
        let keyed = by_key.iter().map(|(key, values)| self.queue((*key).to_owned(), values, packs));
        let queues = keyed.chain(self.keyless_queues(&keyless, packs)).collect();
        self.send(queues).await.map(|()| written)
    }

    async fn flush(&mut self) -> Result<()> {
        Ok(())
    }
}
