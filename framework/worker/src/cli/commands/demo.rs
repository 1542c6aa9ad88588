//! `shardgate demo`: its options, and the settings that they stand for.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;
use serde_json::{Value, json};
use shardgate_api::{Error, Registry, Result};
use shardgate_kafka::Connection;

use super::{config_error, finish};
use crate::config;

#[derive(Args)]
pub(crate) struct Options {
    /// Uses this real Kafka, and also kills the worker in the middle of a transaction.
    #[arg(long, value_name = "HOST:PORT", group = "kafka")]
    brokers: Option<String>,
    /// Like --brokers, with the `kafka` of this worker file.
    #[arg(long, value_name = "FILE", group = "kafka")]
    config: Option<PathBuf>,
    /// Creates streams in Amazon Kinesis, or in the emulator at this URL, and reads them by polling
    /// and by fan-out. Needs --config or --brokers.
    #[arg(long, value_name = "aws|URL", requires = "kafka")]
    kinesis: Option<String>,
    /// With --kinesis: reads only in this mode.
    #[arg(long, requires = "kinesis", value_parser = ["polling", "fan_out"])]
    mode: Option<String>,
    /// With --kinesis: does not ask before it creates anything.
    #[arg(long)]
    yes: bool,
    /// Keeps running until Ctrl-C, so that you can open the status page.
    #[arg(long, conflicts_with = "kinesis")]
    stay: bool,
}

/// A real Kafka cluster for the demo.
#[doc(hidden)]
pub struct DemoKafka {
    /// A connection to it.
    pub connection: Connection,
    /// The keys of a worker file that reaches it. They are expanded, and so may hold secrets.
    pub worker_keys: Value,
}

/// What the `demo` command is asked to do.
#[doc(hidden)]
pub struct DemoSettings {
    /// `None` asks for a mock.
    pub kafka: Option<DemoKafka>,
    /// `aws` or a URL. `None` asks for the fake.
    pub kinesis: Option<String>,
    /// The only mode in which to read the streams of `kinesis`.
    pub mode: Option<String>,
    /// Whether the user has agreed in advance.
    pub is_confirmed: bool,
    /// Whether to keep running afterwards.
    pub stays: bool,
}

pub(crate) fn run(
    options: Options,
    registry: &Registry,
    demo: fn(DemoSettings) -> ExitCode,
) -> ExitCode {
    let kafka = match kafka(&options, registry) {
        Ok(kafka) => kafka,
        Err(error) => return finish(Err(error)),
    };
    let Options { kinesis, mode, yes, stay, .. } = options;
    demo(DemoSettings { kafka, kinesis, mode, is_confirmed: yes, stays: stay })
}

fn kafka(options: &Options, registry: &Registry) -> Result<Option<DemoKafka>> {
    let worker_keys = match (&options.brokers, &options.config) {
        (Some(brokers), _) => json!({ "kafka": { "brokers": brokers } }),
        (None, Some(path)) => {
            let worker = config::load(&[], Some(path), registry).map_err(config_error)?.worker;
            let kafka = worker.kafka.ok_or(Error::reject("the worker file has no `kafka`"))?;
            let topics = &worker.internal_topics;
            json!({
                "cluster": worker.cluster,
                "kafka": kafka,
                "internal_topics": { "replication_factor": topics.replication_factor, "config": topics.config },
            })
        }
        (None, None) => return Ok(None),
    };
    let connection = config::connect(&worker_keys["kafka"]).map_err(Error::reject)?;
    Ok(Some(DemoKafka { connection, worker_keys }))
}
