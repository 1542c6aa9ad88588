//! The Shardgate worker with its built-in connectors.

use std::process::ExitCode;

use shardgate_worker::{Registry, Worker};

fn main() -> ExitCode {
    let registry = Registry::default();
    #[cfg(feature = "file")]
    let registry = registry
        .source::<shardgate_connector_file::FileSourceConfig>()
        .sink::<shardgate_connector_file::FileSinkConfig>();
    #[cfg(feature = "generate")]
    let registry = registry.source::<shardgate_connector_generate::GenerateConfig>();
    #[cfg(feature = "kafka")]
    let registry = registry
        .source::<shardgate_connector_kafka::KafkaSourceConfig>()
        .transactional_sink::<shardgate_connector_kafka::KafkaSinkConfig>();
    #[cfg(feature = "kinesis")]
    let registry = registry
        .source::<shardgate_connector_kinesis::KinesisSourceConfig>()
        .sink::<shardgate_connector_kinesis::KinesisSinkConfig>();
    #[cfg(feature = "postgres")]
    let registry =
        registry.transactional_sink::<shardgate_connector_postgres::PostgresSinkConfig>();
    #[cfg(feature = "s3")]
    let registry = registry.sink::<shardgate_connector_s3::S3SinkConfig>();
    #[cfg(feature = "stdout")]
    let registry = registry.sink::<shardgate_connector_stdout::StdoutConfig>();
    #[cfg(feature = "transforms")]
    let registry = shardgate_transforms::register(registry);
    #[cfg(feature = "formats")]
    let registry = shardgate_formats::register(registry);

    let worker = Worker::new(registry);
    #[cfg(feature = "demo")]
    let worker = worker.with_demo(shardgate_demo::run);
    worker.main()
}
