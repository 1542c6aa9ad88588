//! What must hold of each parser that we wrote, whatever it is given.
//!
//! `cargo test` tries seeded changes to the examples. `fuzz/run` gives the same checks to libFuzzer.

mod files;
mod frames;
mod records;
#[cfg(test)]
mod seeded;

use std::sync::LazyLock;

use shardgate_api::Registry;

pub struct Target {
    pub name: &'static str,
    /// Panics if a property does not hold. Returns whether the input was valid.
    pub check: fn(&[u8]) -> bool,
    pub examples: fn() -> Vec<Vec<u8>>,
}

macro_rules! targets {
    ($($module:ident::$name:ident from $examples:expr,)+) => {
        &[$(Target { name: stringify!($name), check: $module::$name, examples: || $examples }),+]
    };
}

pub const TARGETS: &[Target] = targets![
    records::aggregates from records::some_aggregates(),
    records::checkpoints from ["format-1.tsv", "state-1.tsv"].into_iter().flat_map(fixture).collect(),
    records::json from examples("json"),
    records::cloudwatch_logs from examples("cloudwatch_logs"),
    records::dynamodb from examples("dynamodb"),
    records::transforms from examples("transforms"),
    frames::frames from frames::some_frames(),
    files::pipeline_files from files::some_pipelines(),
    files::flat_configs from examples("flat_configs"),
    files::templates from examples("templates"),
];

fn lines(text: &str) -> Vec<Vec<u8>> {
    text.lines().filter(|line| !line.is_empty()).map(Vec::from).collect()
}

fn fixture(name: &str) -> Vec<Vec<u8>> {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../framework/runtime/fixtures");
    lines(&std::fs::read_to_string(format!("{folder}/{name}")).unwrap())
}

/// The lines below `# NAME`.
fn examples(name: &str) -> Vec<Vec<u8>> {
    let (_, rest) = include_str!("../examples.txt").split_once(&format!("# {name}\n")).unwrap();
    lines(rest.split("\n\n").next().unwrap())
}

static REGISTRY: LazyLock<Registry> = LazyLock::new(|| {
    shardgate_formats::register(shardgate_transforms::register(Registry::default()))
        .source::<shardgate_connector_file::FileSourceConfig>()
        .source::<shardgate_connector_generate::GenerateConfig>()
        .source::<shardgate_connector_kafka::KafkaSourceConfig>()
        .source::<shardgate_connector_kinesis::KinesisSourceConfig>()
        .sink::<shardgate_connector_file::FileSinkConfig>()
        .sink::<shardgate_connector_kinesis::KinesisSinkConfig>()
        .sink::<shardgate_connector_s3::S3SinkConfig>()
        .sink::<shardgate_connector_stdout::StdoutConfig>()
        .transactional_sink::<shardgate_connector_kafka::KafkaSinkConfig>()
        .transactional_sink::<shardgate_connector_postgres::PostgresSinkConfig>()
});
