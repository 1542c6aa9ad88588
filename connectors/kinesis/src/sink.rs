//! The `kinesis` sink: PutRecords, at least once.
//!
//! G2: the entries of a call fail one by one and are stored in any order. So each key has at most
//! one record under way, and its next follows only once that is acknowledged.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use aws_sdk_kinesis::primitives::Blob;
use aws_sdk_kinesis::types::PutRecordsRequestEntry;
use futures_util::future::join_all;
use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::{ByteSize, ConfigError};
use shardgate_api::{
    Checklist, Context, Error, Location, Need, Progress, Record, Result, Sink, SinkConfig, Writer,
    WriterId, Written, async_trait,
};
use shardgate_aws::{Access, AssumeRole};
use tokio::sync::OnceCell;
use tokio::time::{Instant, sleep};

use crate::call_error::{CallError, Cause};
use crate::calls::Calls;
use crate::clients::Clients;
use crate::inspection;
use crate::target::{Arn, StreamKeys};

const CALL_RECORDS: usize = 500;

/// Half of what the service takes, so that a call ends in time on a slow link. One record may be larger.
const CALL_BYTES: usize = 5 << 20;
const CALLS_AT_ONCE: usize = 4;
const KEY_CHARACTERS: usize = 256;

/// The pause after a failure doubles between these. A shard's limits are by the second.
const PAUSES: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(1)];

/// When nothing was stored for this long, the task starts over, which makes the cause known.
const GIVE_UP_AFTER: Duration = Duration::from_secs(20);

/// Writes to an Amazon Kinesis data stream, at least once. Credentials come from the AWS chain.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct KinesisSinkConfig {
    /// The stream's name or ARN.
    #[schemars(extend("examples" = ["outgoing"]))]
    stream: String,
    /// Default: the ARN's region, else the AWS chain's.
    region: Option<String>,
    /// A URL to call in place of AWS.
    endpoint: Option<String>,
    /// A role to write as.
    assume_role: Option<AssumeRole>,
    /// The most that the stream takes for a record's key and value, up to 10MiB. Default: 1MiB.
    max_record_size: Option<ByteSize>,
}

impl SinkConfig for KinesisSinkConfig {
    const TYPE: &'static str = "kinesis";
    const LOCATION: Location = Location::Shared(&["stream"]);

    fn build(self, _: &Context) -> Result<impl Sink, ConfigError> {
        let Self { stream, region, endpoint, assume_role, max_record_size } = self;
        let keys = StreamKeys { stream, region, endpoint, assume_role, ..StreamKeys::default() };
        let largest = max_record_size.map_or(1 << 20, |size| size.0);
        if !(1 << 10..=10 << 20).contains(&largest) {
            return Err(ConfigError::new("must be from 1KiB to 10MiB").under("max_record_size"));
        }
        let access = keys.access(&Access::default())?;
        Ok(KinesisSink { stream: keys.stream, access, largest, clients: OnceCell::new() })
    }
}

struct KinesisSink {
    stream: String,
    access: Access,
    largest: usize,
    clients: OnceCell<Arc<Clients>>,
}

#[async_trait]
impl Sink for KinesisSink {
    async fn open(&self, _: WriterId) -> Result<Box<dyn Writer>> {
        let connect = || async { Clients::connect(&self.access).await.map(Arc::new) };
        let clients = Arc::clone(self.clients.get_or_try_init(connect).await?);
        Ok(Box::new(Putter { clients, stream: self.stream.clone(), largest: self.largest }))
    }

    async fn check(&self, list: &mut Checklist) {
        let put = async {
            let calls = Calls::new(Arc::new(Clients::connect(&self.access).await?), &self.stream);
            inspection::try_putting(&calls, &self.stream).await
        };
        list.tried(format!("write to the stream {}", self.stream), put.await);
    }

    fn needs(&self) -> Vec<Need> {
        inspection::needs_of_writing(&self.stream, &self.access)
    }
}

struct Putter {
    clients: Arc<Clients>,
    stream: String,
    largest: usize,
}

/// One key's values that are not acknowledged. There is at least one.
struct Line<'a> {
    key: String,
    values: VecDeque<&'a [u8]>,
}

impl Putter {
    /// The record's partition key and data, or why Kinesis cannot take it.
    fn entry<'a>(&self, record: &'a Record) -> Result<(String, &'a [u8]), String> {
        let value = record.value.as_deref();
        let value = value
            .ok_or("it is a tombstone, which Kinesis cannot store. Drop those with a `filter`")?;
        let key = match record.key.as_deref().filter(|key| !key.is_empty()).map(str::from_utf8) {
            None => format!("{:016x}", fastrand::u64(..)),
            Some(Ok(key)) if key.chars().count() <= KEY_CHARACTERS => key.to_owned(),
            Some(_) => {
                return Err(format!(
                    "Kinesis takes only text of up to {KEY_CHARACTERS} characters as a key"
                ));
            }
        };
        match key.len() + value.len() {
            size if size > self.largest => Err(format!(
                "its key and value have {size} bytes, and `max_record_size` is {}",
                self.largest
            )),
            _ => Ok((key, value)),
        }
    }

    async fn send(&self, mut lines: VecDeque<Line<'_>>) -> Result<()> {
        let (mut progress, mut pause) = (Instant::now(), Duration::ZERO);
        while !lines.is_empty() {
            let calls = std::iter::repeat_with(|| take_call(&mut lines)).take(CALLS_AT_ONCE);
            let calls: Vec<_> = calls.filter(|call| !call.is_empty()).collect();
            let answers = join_all(calls.iter().map(|call| self.put(call))).await;
            let mut failure = None;
            for (call, answer) in calls.into_iter().zip(answers) {
                let (stored, error) = answer?;
                failure = failure.or(error);
                for (index, mut line) in call.into_iter().enumerate() {
                    if stored.get(index) == Some(&true) {
                        (progress, _) = (Instant::now(), line.values.pop_front());
                        Progress::current().report();
                    }
                    lines.extend((!line.values.is_empty()).then_some(line));
                }
            }
            match failure {
                Some(error) if progress.elapsed() > GIVE_UP_AFTER => {
                    return Err(Error::retry(error));
                }
                Some(_) => {
                    pause = (pause * 2).clamp(PAUSES[0], PAUSES[1]);
                    sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
                }
                None => pause = Duration::ZERO,
            }
        }
        Ok(())
    }

    /// Puts the first value of each line. Returns which were stored, and why others were not.
    async fn put(&self, lines: &[Line<'_>]) -> Result<(Vec<bool>, Option<String>)> {
        let entry = |line: &Line<'_>| {
            let entry = PutRecordsRequestEntry::builder().partition_key(&line.key);
            entry.data(Blob::new(line.values[0].to_vec())).build().map_err(Error::fail)
        };
        let call = self.clients.calls.put_records();
        let call = call.set_records(Some(lines.iter().map(entry).collect::<Result<_>>()?));
        let is_arn = Arn::parse(&self.stream).is_some();
        let call =
            if is_arn { call.stream_arn(&self.stream) } else { call.stream_name(&self.stream) };
        let target = format!("the stream {} at {}", self.stream, self.clients.place);
        match call.send().await.map_err(|error| CallError::new("PutRecords", &target, &error)) {
            Ok(answer) if answer.records.len() == lines.len() => {
                let stored = answer
                    .records
                    .iter()
                    .map(|each| each.error_code.is_none() && each.sequence_number.is_some());
                let stored: Vec<_> = stored.collect();
                let refused = answer.records.iter().find(|each| each.error_code.is_some());
                let failure = stored.contains(&false).then(|| match refused {
                    Some(entry) => {
                        let code = entry.error_code().unwrap_or_default();
                        // The entry's own message names a shard, so it would differ each time.
                        CallError::refused("PutRecords", &target, code, "records were refused")
                            .to_string()
                    }
                    None => format!("{target} refuses records without a reason"),
                });
                Ok((stored, failure))
            }
            Ok(_) => Err(Error::retry(format!("{target} answers for other records than were put"))),
            Err(error) if error.is_throttling() || error.cause == Cause::Other => {
                Ok((Vec::new(), Some(error.to_string())))
            }
            Err(error) if error.cause == Cause::InvalidArgument => {
                Err(error.advise("Check that `max_record_size` is not above the stream's").into())
            }
            Err(error) => Err(error.into()),
        }
    }
}

fn take_call<'a>(lines: &mut VecDeque<Line<'a>>) -> Vec<Line<'a>> {
    let (mut call, mut bytes) = (Vec::new(), 0);
    while let Some(line) = lines.pop_front_if(|line| {
        bytes += line.key.len() + line.values[0].len();
        call.is_empty() || call.len() < CALL_RECORDS && bytes <= CALL_BYTES
    }) {
        call.push(line);
    }
    call
}

#[async_trait]
impl Writer for Putter {
    async fn write(&mut self, records: &[Record]) -> Result<Written> {
        let (mut lines, mut places, mut written) = (VecDeque::new(), HashMap::new(), Written::All);
        for (index, record) in records.iter().enumerate() {
            match self.entry(record) {
                Ok((key, value)) => {
                    let place = places.entry(key).or_insert_with_key(|key: &String| {
                        lines.push_back(Line { key: key.clone(), values: VecDeque::new() });
                        lines.len() - 1
                    });
                    lines[*place].values.push_back(value);
                }
                Err(reason) => {
                    written = Written::Until(index, reason);
                    break;
                }
            }
        }
        self.send(lines).await.map(|()| written)
    }

    async fn flush(&mut self) -> Result<()> {
        Ok(())
    }
}
