//! The service's answers, and its rules.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::time::{Duration, Instant};

use serde::Deserialize;
use serde_json::{Value, json};

use crate::faults::{Call, Fault, Faults};
use crate::limits::CallRate;
use crate::stream::{Record, Shard, Stream, now_millis, sequence_number, serial};

const TOKEN_LIFE: Duration = Duration::from_secs(300);
const SHARDS_PER_PAGE: usize = 1000;
const RECORDS_PER_PAGE: usize = 10_000;
const BYTES_PER_PAGE: usize = 10 << 20;

/// The fields of all requests. One that the fake does not know is refused, not ignored.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase", deny_unknown_fields)]
pub(crate) struct Request {
    stream_name: Option<String>,
    #[serde(rename = "StreamARN")]
    stream_arn: Option<String>,
    next_token: Option<String>,
    max_results: Option<usize>,
    shard_id: Option<String>,
    shard_iterator_type: Option<String>,
    starting_sequence_number: Option<String>,
    timestamp: Option<f64>,
    shard_iterator: Option<String>,
    limit: Option<usize>,
}

pub(crate) struct Exception {
    pub name: &'static str,
    pub message: &'static str,
}

fn refuse<T>(name: &'static str, message: &'static str) -> Result<T, Exception> {
    Err(Exception { name, message })
}

fn invalid<T>(message: &'static str) -> Result<T, Exception> {
    refuse("InvalidArgumentException", message)
}

/// An answer. Its records are encoded after the service's lock is released.
#[derive(Default)]
pub(crate) struct Answer {
    fields: Value,
    records: Option<Vec<Record>>,
    pub is_cut: bool,
}

impl Answer {
    pub(crate) fn encode(self) -> String {
        let mut body = self.fields.to_string();
        let Some(records) = self.records else { return body };
        body.pop();
        body.push_str(r#","Records":["#);
        for (index, record) in records.iter().enumerate() {
            let _ = write!(
                body,
                r#"{}{{"SequenceNumber":"{}","ApproximateArrivalTimestamp":{}.{:03},"PartitionKey":{},"Data":""#,
                if index == 0 { "" } else { "," },
                sequence_number(record.serial),
                record.arrival_millis / 1000,
                record.arrival_millis % 1000,
                Value::from(record.key.as_str()),
            );
            base64_simd::STANDARD.encode_append(&record.data, &mut body);
            body.push_str(r#""}"#);
        }
        body + "]}"
    }
}

impl From<Value> for Answer {
    fn from(fields: Value) -> Self {
        Self { fields, ..Self::default() }
    }
}

/// An iterator or a listing's token.
struct Token {
    stream_created: u64,
    issued_millis: u64,
    shard: usize,
    record: usize,
}

impl Token {
    fn parse(text: &str) -> Option<Self> {
        let numbers: Option<Vec<u64>> = text.split('/').map(|part| part.parse().ok()).collect();
        let [stream_created, issued_millis, shard, record] = numbers?.try_into().ok()?;
        Some(Self { stream_created, issued_millis, shard: shard as usize, record: record as usize })
    }
}

pub(crate) struct Service {
    pub stream: Stream,
    pub faults: Faults,
    pub aged: Duration,
    pub rival_calls: usize,
    pub calls: BTreeMap<(Call, Option<usize>), usize>,
    pub refusals: BTreeMap<&'static str, usize>,
    started: Instant,
    summary_calls: CallRate,
}

impl Service {
    pub(crate) fn new(shards: usize) -> Self {
        Self {
            stream: Stream::new(shards, now_millis() / 1000),
            faults: Faults::default(),
            aged: Duration::ZERO,
            rival_calls: 0,
            calls: BTreeMap::new(),
            refusals: BTreeMap::new(),
            started: Instant::now(),
            summary_calls: CallRate::default(),
        }
    }

    pub(crate) fn answer(
        &mut self,
        operation: &str,
        request: &Request,
    ) -> Result<Answer, Exception> {
        let iterator = request.shard_iterator.as_deref().and_then(Token::parse);
        let named_shard =
            request.shard_id.as_deref().and_then(|id| id.strip_prefix("shardId-")?.parse().ok());
        let shard = iterator.as_ref().map(|iterator| iterator.shard).or(named_shard);
        let call = match operation {
            "DescribeStreamSummary" => Call::DescribeStreamSummary,
            "ListShards" if request.next_token.is_some() => Call::ListMoreShards,
            "ListShards" => Call::ListShards,
            "GetShardIterator" => Call::GetShardIterator,
            "GetRecords" => Call::GetRecords,
            _ => {
                return refuse(
                    "UnknownOperationException",
                    "the fake does not have this operation",
                );
            }
        };
        *self.calls.entry((call, shard)).or_default() += 1;

        let fault = self.faults.take(call, shard);
        if let Some(Fault::Exception(name)) = fault {
            return refuse(name, "a scripted fault");
        }
        let answer = self.check_stream(call, request).and_then(|()| match call {
            Call::DescribeStreamSummary => self.describe(),
            Call::ListShards | Call::ListMoreShards => self.list_shards(request),
            Call::GetShardIterator => self.get_iterator(request, shard),
            Call::GetRecords => self.get_records(request, iterator, fault),
        });
        let answer = answer
            .inspect_err(|exception| *self.refusals.entry(exception.name).or_default() += 1)?;
        Ok(Answer { is_cut: fault == Some(Fault::CutBody), ..answer })
    }

    fn check_stream(&self, call: Call, request: &Request) -> Result<(), Exception> {
        let is_named = request.stream_name.is_some() || request.stream_arn.is_some();
        match call {
            Call::ListMoreShards if is_named => {
                return invalid("NextToken and a stream cannot be given together");
            }
            Call::ListMoreShards | Call::GetRecords => {}
            _ if !is_named => return invalid("StreamName or StreamARN is required"),
            _ => {}
        }
        let is_ours = request.stream_name.as_ref().is_none_or(|name| name == crate::STREAM)
            && request.stream_arn.as_ref().is_none_or(|arn| *arn == self.stream.arn());
        if is_ours && self.stream.exists {
            Ok(())
        } else {
            refuse("ResourceNotFoundException", "Stream not found")
        }
    }

    fn describe(&mut self) -> Result<Answer, Exception> {
        if !self.summary_calls.admit(20) {
            return refuse("LimitExceededException", "Rate exceeded for DescribeStreamSummary");
        }
        let stream = &self.stream;
        let summary = json!({
            "StreamName": crate::STREAM,
            "StreamARN": stream.arn(),
            "StreamStatus": "ACTIVE",
            "StreamCreationTimestamp": stream.created,
            "RetentionPeriodHours": stream.retention_hours,
            "OpenShardCount": stream.shards.iter().filter(|shard| !shard.is_closed()).count(),
            "EnhancedMonitoring": [],
        });
        Ok(json!({ "StreamDescriptionSummary": summary }).into())
    }

    fn list_shards(&self, request: &Request) -> Result<Answer, Exception> {
        let first = match &request.next_token {
            Some(token) => {
                self.check_token(Token::parse(token), "ExpiredNextTokenException")?.shard
            }
            None => 0,
        };
        let page_size = request.max_results.unwrap_or(SHARDS_PER_PAGE).min(SHARDS_PER_PAGE);
        let mut listed = self
            .stream
            .shards
            .iter()
            .enumerate()
            .skip(first)
            .filter(|(_, shard)| !shard.is_expired);
        let describe = |(index, shard): (usize, &Shard)| {
            json!({
                "ShardId": Shard::id(index),
                "ParentShardId": shard.parents.first().copied().map(Shard::id),
                "AdjacentParentShardId": shard.parents.get(1).copied().map(Shard::id),
                "HashKeyRange": hash_range(shard),
                "SequenceNumberRange": {
                    "StartingSequenceNumber": sequence_number(shard.first_serial),
                    "EndingSequenceNumber": shard.last_serial.map(sequence_number),
                },
            })
        };
        let shards: Vec<Value> = listed.by_ref().take(page_size).map(describe).collect();
        let token = listed.next().map(|(index, _)| self.token(index, 0));
        Ok(json!({ "Shards": shards, "NextToken": token }).into())
    }

    fn get_iterator(
        &mut self,
        request: &Request,
        index: Option<usize>,
    ) -> Result<Answer, Exception> {
        let index = index.unwrap_or(usize::MAX);
        let shard = self.live_shard(index)?;
        if !shard.iterator_calls.admit(5) {
            return refuse("ProvisionedThroughputExceededException", "Rate exceeded for the shard");
        }
        let records = &shard.records;
        let named = request.starting_sequence_number.as_deref().and_then(serial);
        let named = named
            .and_then(|serial| records.binary_search_by_key(&serial, |record| record.serial).ok());
        let record = match (
            request.shard_iterator_type.as_deref().unwrap_or_default(),
            named,
            request.timestamp,
        ) {
            ("TRIM_HORIZON", ..) => 0,
            ("LATEST", ..) => records.len(),
            ("AT_SEQUENCE_NUMBER", Some(at), _) => at,
            ("AFTER_SEQUENCE_NUMBER", Some(at), _)
                if shard.last_serial == Some(records[at].serial) =>
            {
                return invalid(
                    "StartingSequenceNumber is the ending sequence number of a closed shard",
                );
            }
            ("AFTER_SEQUENCE_NUMBER", Some(at), _) => at + 1,
            ("AT_TIMESTAMP", _, Some(seconds)) => {
                let millis = (seconds * 1000.0).round() as u64;
                if millis > now_millis() {
                    return invalid("The timestamp cannot be later than the current time");
                }
                records.partition_point(|record| record.arrival_millis < millis)
            }
            _ => {
                return invalid(
                    "The starting position is incomplete, or did not come from this shard",
                );
            }
        };
        Ok(json!({ "ShardIterator": self.token(index, record) }).into())
    }

    fn get_records(
        &mut self,
        request: &Request,
        iterator: Option<Token>,
        fault: Option<Fault>,
    ) -> Result<Answer, Exception> {
        let Token { shard: index, record: first, .. } =
            self.check_token(iterator, "ExpiredIteratorException")?;
        let limit = request.limit.unwrap_or(RECORDS_PER_PAGE);
        if !(1..=RECORDS_PER_PAGE).contains(&limit) {
            return invalid("Limit must be from 1 to 10000");
        }
        let (calls, ends_with_empty_page) =
            (5_usize.saturating_sub(self.rival_calls), self.stream.ends_with_empty_page);
        let shard = self.live_shard(index)?;
        if !shard.bytes.is_paid_off() || !shard.record_calls.admit(calls) {
            return refuse("ProvisionedThroughputExceededException", "Rate exceeded for the shard");
        }

        let is_withheld = matches!(fault, Some(Fault::EmptyPage | Fault::FalseEnd));
        let (mut records, mut bytes) = (Vec::new(), 0);
        for record in shard.records.iter().skip(first).take(if is_withheld { 0 } else { limit }) {
            if bytes + record.data.len() > BYTES_PER_PAGE && !records.is_empty() {
                break;
            }
            bytes += record.data.len();
            records.push(record.clone());
        }
        shard.bytes.spend(bytes);

        let next = first + records.len();
        let unread = shard.records.get(next);
        let behind =
            unread.map_or(0, |record| now_millis().saturating_sub(record.arrival_millis).max(1));
        let is_end = shard.is_closed()
            && unread.is_none()
            && !is_withheld
            && (records.is_empty() || !ends_with_empty_page);
        let mut fields = json!({ "MillisBehindLatest": behind });
        if is_end {
            fields["ChildShards"] = self.children(index);
        } else if fault != Some(Fault::FalseEnd) {
            fields["NextShardIterator"] = self.token(index, next).into();
        }
        Ok(Answer { fields, records: Some(records), is_cut: false })
    }

    fn children(&self, parent: usize) -> Value {
        let children = self
            .stream
            .shards
            .iter()
            .enumerate()
            .filter(|(_, shard)| shard.parents.contains(&parent));
        let describe = |(index, shard): (usize, &Shard)| {
            let parents: Vec<_> = shard.parents.iter().copied().map(Shard::id).collect();
            json!({ "ShardId": Shard::id(index), "ParentShards": parents, "HashKeyRange": hash_range(shard) })
        };
        children.map(describe).collect()
    }

    fn live_shard(&mut self, index: usize) -> Result<&mut Shard, Exception> {
        match self.stream.shards.get_mut(index) {
            Some(shard) if !shard.is_expired => Ok(shard),
            _ => refuse("ResourceNotFoundException", "Shard not found"),
        }
    }

    fn token_clock(&self) -> u64 {
        (self.started.elapsed() + self.aged).as_millis() as u64
    }

    fn token(&self, shard: usize, record: usize) -> String {
        format!("{}/{}/{shard}/{record}", self.stream.created, self.token_clock())
    }

    fn check_token(&self, token: Option<Token>, expired: &'static str) -> Result<Token, Exception> {
        match token {
            None => invalid("The iterator or token is not valid"),
            Some(token) if token.stream_created != self.stream.created => {
                refuse("ResourceNotFoundException", "Stream not found")
            }
            Some(token)
                if self.token_clock().saturating_sub(token.issued_millis)
                    > TOKEN_LIFE.as_millis() as u64 =>
            {
                refuse(expired, "It is older than five minutes")
            }
            Some(token) => Ok(token),
        }
    }
}

fn hash_range(shard: &Shard) -> Value {
    json!({ "StartingHashKey": shard.range.start().to_string(), "EndingHashKey": shard.range.end().to_string() })
}
