//! A stream in Amazon Kinesis or in an emulator, which the demo creates and deletes.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use aws_sdk_kinesis::Client;
use aws_sdk_kinesis::config::retry::RetryConfig;
use aws_sdk_kinesis::config::timeout::TimeoutConfig;
use aws_sdk_kinesis::error::{ProvideErrorMetadata, SdkError};
use aws_sdk_kinesis::types::{PutRecordsRequestEntry, Shard, StreamStatus};
use serde_json::{Value, json};
use shardgate_aws::{Access, explain};
use tokio::runtime::Handle;

use crate::signals;
use crate::stream::{DemoStream, Entry, ShardInfo};

const CALL_TIMEOUT: Duration = Duration::from_secs(20);

/// How long Kinesis may take to create or reshard a stream.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(300);
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// The Kinesis of `--kinesis`.
pub(crate) struct Service {
    client: Client,
    endpoint: Option<String>,
    pub region: String,
    runtime: Handle,
}

impl Service {
    /// `name` is `aws` or a URL. This calls nothing in Kinesis.
    pub(crate) fn new(name: &str, runtime: &Handle) -> Result<Self> {
        let endpoint = (!name.eq_ignore_ascii_case("aws")).then(|| name.to_owned());
        let access = Access { endpoint: endpoint.clone(), ..Access::default() };
        access.check().map_err(|_| {
            anyhow!("--kinesis takes `aws`, or a URL such as http://127.0.0.1:4567")
        })?;
        let aws = runtime.block_on(access.load())?;
        let mut config = aws_sdk_kinesis::config::Builder::from(&aws)
            .timeout_config(TimeoutConfig::builder().operation_timeout(CALL_TIMEOUT).build());
        if let Some(url) = &endpoint {
            config = config.endpoint_url(url);
        }
        let region = aws.region().map(ToString::to_string).unwrap_or_default();
        Ok(Self {
            client: Client::from_conf(config.build()),
            endpoint,
            region,
            runtime: runtime.clone(),
        })
    }

    pub(crate) fn place(&self) -> String {
        let endpoint = self.endpoint.clone().or(std::env::var("AWS_ENDPOINT_URL").ok());
        endpoint.unwrap_or_else(|| format!("Amazon Kinesis in {}", self.region))
    }
}

fn failed(action: &str, error: &(impl std::error::Error + 'static)) -> anyhow::Error {
    anyhow!("the Kinesis call {action} has failed: {}", explain(error))
}

fn is_missing<E: ProvideErrorMetadata, R>(error: &SdkError<E, R>) -> bool {
    error.code() == Some("ResourceNotFoundException")
}

/// Dropping it deletes the stream, with its fan-out consumer.
pub(crate) struct RemoteStream<'a> {
    service: &'a Service,
    name: String,
    mode: &'a str,
    /// By shard.
    record_counts: RefCell<BTreeMap<String, usize>>,
}

impl<'a> RemoteStream<'a> {
    pub(crate) fn create(service: &'a Service, name: &str, mode: &'a str) -> Result<Self> {
        let call = service.client.create_stream().stream_name(name).shard_count(2);
        let created = service.runtime.block_on(call.send());
        if let Err(error @ SdkError::ServiceError(refusal)) = &created
            && refusal.raw().status().is_client_error()
            && error.code() != Some("ResourceInUseException")
        {
            return Err(failed("CreateStream", error));
        }
        // After any other error the stream may exist, and must be deleted.
        let stream =
            Self { service, name: name.to_owned(), mode, record_counts: RefCell::default() };
        created.map_err(|error| failed("CreateStream", &error))?;
        stream.wait_until_active().map(|()| stream)
    }

    /// `None` if the stream does not exist.
    fn status(&self) -> Result<Option<StreamStatus>> {
        let call = self.service.client.describe_stream_summary().stream_name(&self.name);
        match self.service.runtime.block_on(call.send()) {
            Ok(output) => {
                Ok(output.stream_description_summary.map(|summary| summary.stream_status))
            }
            Err(error) if is_missing(&error) => Ok(None),
            Err(error) => Err(failed("DescribeStreamSummary", &error)),
        }
    }

    fn wait_until_active(&self) -> Result<()> {
        let began = Instant::now();
        while self.status()? != Some(StreamStatus::Active) {
            ensure!(
                began.elapsed() < CHANGE_TIMEOUT,
                "the stream {} does not become active",
                self.name
            );
            signals::pause(POLL_INTERVAL)?;
        }
        Ok(())
    }

    /// Kinesis deletes a stream only while it is neither being created nor resharded.
    fn delete(&self) -> Result<()> {
        let began = Instant::now();
        let is_changing =
            |status| matches!(status, Some(StreamStatus::Creating | StreamStatus::Updating));
        while self.status().is_ok_and(is_changing) && began.elapsed() < CHANGE_TIMEOUT {
            std::thread::sleep(POLL_INTERVAL);
        }
        let call = self.service.client.delete_stream().stream_name(&self.name);
        match self.service.runtime.block_on(call.enforce_consumer_deletion(true).send()) {
            Err(error) if !is_missing(&error) => Err(failed("DeleteStream", &error)),
            _ => Ok(()),
        }
    }

    /// The open shards, from the lowest hash key to the highest.
    fn open_shards(&self) -> Result<Vec<ShardInfo>> {
        let mut shards = self.shards()?;
        let parents: Vec<_> = shards.iter().flat_map(|shard| shard.parents.clone()).collect();
        shards.retain(|shard| !parents.contains(&shard.id));
        shards.sort_by_key(|shard| *shard.range.start());
        Ok(shards)
    }
}

impl Drop for RemoteStream<'_> {
    fn drop(&mut self) {
        crate::report_deletion(&format!("the stream {}", self.name), self.delete());
    }
}

impl DemoStream for RemoteStream<'_> {
    fn source(&self) -> Value {
        let Service { endpoint, region, .. } = self.service;
        json!({ "type": "kinesis", "stream": self.name, "region": region, "endpoint": endpoint, "mode": self.mode })
    }

    /// PutRecords keeps no order within a call, so each call has at most one record of each key.
    fn put(&self, entries: Vec<Entry>) -> Result<()> {
        let (mut queues, began) = (BTreeMap::<_, VecDeque<_>>::new(), Instant::now());
        entries.into_iter().for_each(|(key, data)| queues.entry(key).or_default().push_back(data));
        while !queues.is_empty() {
            ensure!(began.elapsed() < CHANGE_TIMEOUT, "Kinesis keeps refusing records");
            let entries = queues.iter().map(|(key, queue)| {
                PutRecordsRequestEntry::builder()
                    .partition_key(key)
                    .data(queue[0].clone().into())
                    .build()
            });
            let call = self.service.client.put_records().stream_name(&self.name);
            let call = call.set_records(Some(entries.collect::<Result<_, _>>()?));
            // A retry could store a record twice, which would look like a fault of the worker.
            let once = aws_sdk_kinesis::Config::builder().retry_config(RetryConfig::disabled());
            let results = match self
                .service
                .runtime
                .block_on(call.customize().config_override(once).send())
            {
                Ok(output) => output.records,
                Err(error) if error.code() == Some("ProvisionedThroughputExceededException") => {
                    Vec::new()
                }
                Err(error) => return Err(failed("PutRecords", &error)),
            };
            let mut refused = queues.len();
            for (queue, result) in queues.values_mut().zip(results) {
                if let Some(shard) = result.shard_id.filter(|_| result.error_code.is_none()) {
                    *self.record_counts.borrow_mut().entry(shard).or_default() += 1;
                    queue.pop_front();
                    refused -= 1;
                }
            }
            queues.retain(|_, queue| !queue.is_empty());
            signals::pause(if refused > 0 { POLL_INTERVAL / 2 } else { Duration::ZERO })?;
        }
        Ok(())
    }

    fn split(&self) -> Result<()> {
        let lowest = self.open_shards()?.into_iter().next().context("the stream has no shard")?;
        let call = self.service.client.split_shard().stream_name(&self.name);
        let middle = lowest.range.end() / 2 + 1;
        let call = call.shard_to_split(lowest.id).new_starting_hash_key(middle.to_string());
        self.service.runtime.block_on(call.send()).map_err(|error| failed("SplitShard", &error))?;
        self.wait_until_active()
    }

    fn merge(&self) -> Result<()> {
        let shards = self.open_shards()?;
        let [lower, upper] = shards.last_chunk().context("the stream has only one open shard")?;
        let call = self.service.client.merge_shards().stream_name(&self.name);
        let call = call.shard_to_merge(&lower.id).adjacent_shard_to_merge(&upper.id);
        self.service
            .runtime
            .block_on(call.send())
            .map_err(|error| failed("MergeShards", &error))?;
        self.wait_until_active()
    }

    fn shards(&self) -> Result<Vec<ShardInfo>> {
        let call = self.service.client.list_shards().stream_name(&self.name);
        let listed = self.service.runtime.block_on(call.send());
        let describe = |shard: Shard| {
            let range = shard.hash_key_range.context("a shard has no hash range")?;
            Ok(ShardInfo {
                records: self.record_counts.borrow().get(&shard.shard_id).copied().unwrap_or(0),
                id: shard.shard_id,
                parents: shard
                    .parent_shard_id
                    .into_iter()
                    .chain(shard.adjacent_parent_shard_id)
                    .collect(),
                range: range.starting_hash_key.parse()?..=range.ending_hash_key.parse()?,
            })
        };
        let shards = listed.map_err(|error| failed("ListShards", &error))?.shards;
        shards.into_iter().flatten().map(describe).collect()
    }
}
