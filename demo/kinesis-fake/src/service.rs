//! The service's state, and the steps that every call goes through: injected faults, stream lookup
//! and authorization.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde_json::json;
use tokio::sync::watch;

use crate::faults::{Call, Fault, Faults};
use crate::identity::{Caller, Identities};
use crate::limits::CallRate;
use crate::managing;
use crate::reading::Cursor;
use crate::stream::{Shard, Stream, sequence_number};
use crate::sts::Role;
use crate::subscription::Subscription;
use crate::token::Token;
use crate::wire::{Answer, Exception, Request, invalid, not_found, refuse};

const SHARDS_PER_PAGE: usize = 1000;

pub(crate) enum Reply {
    Answer(Answer),
    Events(Subscription),
}

pub(crate) struct Service {
    pub streams: Vec<Stream>,
    pub identities: Identities,
    pub roles: Vec<Role>,
    pub faults: Faults,
    pub aged: Duration,
    pub rival_calls: usize,
    pub calls: BTreeMap<(Call, Option<usize>), usize>,
    pub refusals: BTreeMap<&'static str, usize>,
    pub http2_calls: usize,
    pub omits_content_length: bool,
    /// How far the clock for signatures and `Date` headers is behind the real time.
    pub clock_offset: Duration,
    /// Recent SubscribeToShard calls, keyed by consumer and shard.
    pub subscribe_rates: BTreeMap<(String, usize), CallRate>,
    /// Wakes the subscriptions.
    pub changes: watch::Sender<()>,
    started: Instant,
    /// Keyed by account.
    rates: BTreeMap<(Call, String), CallRate>,
}

impl Service {
    pub(crate) fn new(first: Stream) -> Self {
        let mut identities = Identities::default();
        identities.add_user(crate::DEFAULT_KEY, crate::DEFAULT_KEY, "");
        Self {
            streams: vec![first],
            identities,
            roles: Vec::new(),
            faults: Faults::default(),
            aged: Duration::ZERO,
            rival_calls: 0,
            calls: BTreeMap::new(),
            refusals: BTreeMap::new(),
            http2_calls: 0,
            omits_content_length: false,
            clock_offset: Duration::ZERO,
            subscribe_rates: BTreeMap::new(),
            changes: watch::Sender::new(()),
            started: Instant::now(),
            rates: BTreeMap::new(),
        }
    }

    /// The clock by which iterators, tokens and subscriptions expire.
    pub(crate) fn clock(&self) -> Duration {
        self.started.elapsed() + self.aged
    }

    /// Counts a call, and returns its scripted fault.
    pub(crate) fn note(
        &mut self,
        call: Call,
        shard: Option<usize>,
    ) -> Result<Option<Fault>, Exception> {
        *self.calls.entry((call, shard)).or_default() += 1;
        match self.faults.take(call, shard) {
            Some(Fault::Exception(name)) => refuse(name, "a scripted fault"),
            fault => Ok(fault),
        }
    }

    pub(crate) fn count_refusal(&mut self, exception: &Exception) {
        *self.refusals.entry(exception.name).or_default() += 1;
    }

    /// Handles a call from `caller`.
    pub(crate) fn answer(
        &mut self,
        operation: &str,
        request: &Request,
        caller: &Caller,
    ) -> Result<Reply, Exception> {
        let account = &*caller.account;
        let call = match operation {
            "DescribeStreamSummary" => Call::DescribeStreamSummary,
            "ListShards" if request.next_token.is_some() => Call::ListMoreShards,
            "ListShards" => Call::ListShards,
            "GetShardIterator" => Call::GetShardIterator,
            "GetRecords" => Call::GetRecords,
            "DescribeStreamConsumer" => Call::DescribeStreamConsumer,
            "RegisterStreamConsumer" => Call::RegisterStreamConsumer,
            "SubscribeToShard" => Call::SubscribeToShard,
            "PutRecords" => Call::PutRecords,
            _ if managing::OPERATIONS.contains(&operation) => {
                return self.manage(operation, request, caller).map(Reply::Answer);
            }
            _ => {
                let unknown = refuse("UnknownOperationException", "The fake lacks this operation");
                return unknown.inspect_err(|exception| self.count_refusal(exception));
            }
        };
        let token = request.shard_iterator.as_ref().or(request.next_token.as_ref());
        let token = token.and_then(|text| Token::parse(text));
        let shard = match call {
            Call::GetRecords => token.map(|token| token.shard),
            _ => {
                request.shard_id.as_deref().and_then(|id| id.strip_prefix("shardId-")?.parse().ok())
            }
        };
        if call == Call::SubscribeToShard {
            self.admit_subscriber(request, shard)?;
        }
        let fault = self.note(call, shard)?;

        let reply = self.find_stream(call, request, token, account).and_then(|stream| {
            self.authorize(caller, operation, stream, request)?;
            if request.dry_run == Some(true) {
                return refuse("DryRunOperationException", "The request would have succeeded");
            }
            let shard = shard.unwrap_or(usize::MAX);
            let answer = match call {
                Call::SubscribeToShard => {
                    return self.subscribe(stream, shard, request).map(Reply::Events);
                }
                Call::DescribeStreamSummary => self.describe(stream, account),
                Call::GetShardIterator => self.get_iterator(stream, shard, request),
                Call::GetRecords => self.get_records(token, request, fault),
                Call::DescribeStreamConsumer => self.streams[stream].describe_consumer(request),
                Call::RegisterStreamConsumer => self.register(stream, request, account),
                Call::PutRecords => {
                    self.changes.send_replace(());
                    self.streams[stream].put_records(request, fault)
                }
                _ => self.list_shards(stream, token, request),
            }?;
            Ok(Reply::Answer(Answer { is_cut: fault == Some(Fault::CutBody), ..answer }))
        });
        reply.inspect_err(|exception| self.count_refusal(exception))
    }

    pub(crate) fn authorize(
        &self,
        caller: &Caller,
        operation: &str,
        stream: usize,
        request: &Request,
    ) -> Result<(), Exception> {
        let stream = self.streams[stream].arn();
        let resource = match (&request.consumer_arn, &request.consumer_name) {
            (Some(consumer), _) => consumer.clone(),
            // This ARN lacks the `:TIMESTAMP` that a registered consumer's has.
            (None, Some(name)) if operation == "DescribeStreamConsumer" => {
                format!("{stream}/consumer/{name}")
            }
            (None, _) => stream,
        };
        if self.identities.allows(caller, &format!("kinesis:{operation}"), &resource) {
            return Ok(());
        }
        refuse("AccessDeniedException", "No identity-based policy allows this action")
    }

    fn find_stream(
        &self,
        call: Call,
        request: &Request,
        token: Option<Token>,
        account: &str,
    ) -> Result<usize, Exception> {
        let consumer_s =
            request.consumer_arn.as_deref().and_then(|arn| arn.split("/consumer/").next());
        let (name, arn) =
            (request.stream_name.as_deref(), request.stream_arn.as_deref().or(consumer_s));
        let is_named = name.is_some() || arn.is_some();
        match (call, token) {
            (Call::ListMoreShards, _) if is_named => {
                return invalid("NextToken and a stream cannot be given together");
            }
            (Call::ListMoreShards | Call::GetRecords, None) => {
                return invalid("The token is not valid");
            }
            (_, None) if !is_named => return invalid("StreamName or StreamARN is required"),
            _ => {}
        }
        let found = self.streams.iter().enumerate().find(|(index, stream)| {
            stream.exists
                && token
                    .is_none_or(|token| (token.stream, token.created) == (*index, stream.created))
                && name.is_none_or(|name| name == stream.name)
                && match arn {
                    Some(arn) => arn == stream.arn(),
                    None => call == Call::ListMoreShards || stream.account == account,
                }
        });
        match found {
            None => not_found("Stream not found"),
            // A resource policy cannot let another account register a consumer.
            Some((_, stream))
                if stream.account != account
                    && (!stream.is_shared || call == Call::RegisterStreamConsumer) =>
            {
                refuse("AccessDeniedException", "No resource-based policy allows this action")
            }
            Some((index, _)) => Ok(index),
        }
    }

    fn describe(&mut self, stream: usize, account: &str) -> Result<Answer, Exception> {
        if !self
            .rates
            .entry((Call::DescribeStreamSummary, account.to_owned()))
            .or_default()
            .admit(20)
        {
            return refuse("LimitExceededException", "Rate exceeded for DescribeStreamSummary");
        }
        let stream = &self.streams[stream];
        let summary = json!({
            "StreamName": stream.name,
            "StreamARN": stream.arn(),
            "StreamStatus": "ACTIVE",
            "StreamCreationTimestamp": stream.created,
            "RetentionPeriodHours": stream.retention_hours,
            "OpenShardCount": stream.shards.iter().filter(|shard| !shard.is_closed()).count(),
            "EnhancedMonitoring": [],
            "MaxRecordSizeInKiB": stream.max_record_bytes >> 10,
            "StreamModeDetails": { "StreamMode": "ON_DEMAND" },
            "RecordDistributionStrategy": if stream.is_auto { "AUTO" } else { "USER_PARTITION_KEY" },
        });
        Ok(json!({ "StreamDescriptionSummary": summary }).into())
    }

    fn register(
        &mut self,
        stream: usize,
        request: &Request,
        account: &str,
    ) -> Result<Answer, Exception> {
        let ours = self.streams.iter().filter(|stream| stream.account == account);
        let creating =
            ours.flat_map(|stream| &stream.consumers).filter(|c| c.status() == "CREATING");
        let rate =
            self.rates.entry((Call::RegisterStreamConsumer, account.to_owned())).or_default();
        if !rate.admit(5) || creating.count() >= 5 {
            return refuse("LimitExceededException", "Too many consumers are being registered");
        }
        self.streams[stream].register_consumer(request)
    }

    fn list_shards(
        &self,
        stream: usize,
        token: Option<Token>,
        request: &Request,
    ) -> Result<Answer, Exception> {
        if token.is_some_and(|token| token.has_expired(self)) {
            return refuse("ExpiredNextTokenException", "The token is older than five minutes");
        }
        let page_size = request.max_results.unwrap_or(SHARDS_PER_PAGE).min(SHARDS_PER_PAGE);
        let shards = self.streams[stream].shards.iter().enumerate();
        let mut listed = shards
            .skip(token.map_or(0, |token| token.shard))
            .filter(|(_, shard)| !shard.is_expired);
        let describe = |(index, shard): (usize, &Shard)| {
            json!({
                "ShardId": Shard::id(index),
                "ParentShardId": shard.parents.first().copied().map(Shard::id),
                "AdjacentParentShardId": shard.parents.get(1).copied().map(Shard::id),
                "HashKeyRange": shard.hash_range(),
                "SequenceNumberRange": {
                    "StartingSequenceNumber": sequence_number(shard.first_serial),
                    "EndingSequenceNumber": shard.last_serial.map(sequence_number),
                },
            })
        };
        let shards: Vec<_> = listed.by_ref().take(page_size).map(describe).collect();
        let token =
            listed.next().map(|(shard, _)| Token::issue(self, stream, shard, Cursor::default()));
        Ok(json!({ "Shards": shards, "NextToken": token }).into())
    }
}
