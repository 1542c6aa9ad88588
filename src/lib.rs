//! Shardgate's built-in connectors and transforms, for a worker of your own.
//!
//! ```no_run
//! use shardgate_worker::Worker;
//!
//! fn main() -> std::process::ExitCode {
//!     // Add your own with `.source::<MySourceConfig>()`, `.sink::<MySinkConfig>()` and so on.
//!     Worker::new(shardgate::builtin_registry()).main()
//! }
//! ```

use shardgate_worker::Registry;

/// A registry with every built-in connector and transform whose Cargo feature is enabled.
#[allow(clippy::let_and_return, reason = "which binding is the last depends on the features")]
pub fn builtin_registry() -> Registry {
    let registry = Registry::default();
    #[cfg(feature = "file")]
    let registry = registry
        .source::<shardgate_connector_file::FileSourceConfig>()
        .sink::<shardgate_connector_file::FileSinkConfig>();
    #[cfg(feature = "generate")]
    let registry = registry.source::<shardgate_connector_generate::GenerateConfig>();
    #[cfg(feature = "http")]
    let registry = registry.sink::<shardgate_connector_http::HttpSinkConfig>();
    #[cfg(feature = "iceberg")]
    let registry = registry.sink::<shardgate_connector_iceberg::IcebergSinkConfig>();
    #[cfg(feature = "kafka")]
    let registry = registry
        .source::<shardgate_connector_kafka::KafkaSourceConfig>()
        .transactional_sink::<shardgate_connector_kafka::KafkaSinkConfig>();
    #[cfg(feature = "kinesis")]
    let registry = registry
        .source::<shardgate_connector_kinesis::KinesisSourceConfig>()
        .sink::<shardgate_connector_kinesis::KinesisSinkConfig>();
    #[cfg(feature = "opensearch")]
    let registry = registry.sink::<shardgate_connector_opensearch::OpenSearchSinkConfig>();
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
    registry
}
