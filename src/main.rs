//! The Shardgate worker with its built-in connectors.

use std::process::ExitCode;

use shardgate_connector_kafka::KafkaSinkConfig;
use shardgate_connector_kinesis::KinesisSourceConfig;
use shardgate_worker::{Registry, Worker};

fn main() -> ExitCode {
    let registry = Registry::default().source::<KinesisSourceConfig>().sink::<KafkaSinkConfig>();
    Worker::new(shardgate_transforms::register(registry)).with_demo(shardgate_demo::run).main()
}
