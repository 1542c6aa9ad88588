//! Translates the config of Confluent's Kinesis source.

use shardgate_api::Timestamp;
use shardgate_api::connect::Rule::{Combined, Converted, Ignored, Only, Refused, To};
use shardgate_api::connect::{ConnectClass, Rule, Translation};

pub(crate) const CONFLUENT: ConnectClass = ConnectClass {
    name: "io.confluent.connect.kinesis.KinesisSourceConnector",
    marker: "kinesis.stream",
    keys: KEYS,
    finish,
};

const PACING: Rule = Ignored("the source sizes and paces its own calls");
const CREDENTIALS: Rule = Refused(
    "the source uses the worker's AWS credentials, such as AWS_ACCESS_KEY_ID, or a role in `source.assume_role.arn`",
);
const PROXY: Rule = Refused("set HTTPS_PROXY and NO_PROXY for the worker");
const ALL_SHARDS: &str = "the source reads every shard, which keeps each key in order across a reshard. Drop records with a `filter`";

const KEYS: &[(&str, Rule)] = &[
    ("kinesis.stream", To("source.stream")),
    ("kinesis.region", Converted("source.region", region)),
    ("kinesis.base.url", To("source.endpoint")),
    ("kinesis.position", Combined),
    ("kinesis.shard.timestamp", Combined),
    ("kinesis.shard.timestamp.ms", Combined),
    ("kinesis.record.deaggregation.enable", Combined),
    ("kinesis.shard.id", Only(&[".*"], ALL_SHARDS)),
    ("shard.ids", Refused(ALL_SHARDS)),
    ("kinesis.record.limit", PACING),
    ("kinesis.empty.records.backoff.ms", PACING),
    ("kinesis.throughput.exceeded.backoff.ms", PACING),
    ("aws.access.key.id", CREDENTIALS),
    ("aws.secret.key.id", CREDENTIALS),
    ("aws.secret.access.key", CREDENTIALS),
    (
        "kinesis.credentials.provider.class",
        Only(
            &[
                "com.amazonaws.auth.DefaultAWSCredentialsProviderChain",
                "software.amazon.awssdk.auth.credentials.DefaultCredentialsProvider",
            ],
            "the source uses the default provider chain, or a role in `source.assume_role.arn`",
        ),
    ),
    ("kinesis.proxy.*", PROXY),
    ("kinesis.non.proxy.hosts", PROXY),
];

/// The connector also takes the names of Java's constants, such as `US_EAST_1`.
fn region(name: &str) -> Result<String, &'static str> {
    Ok(if name.contains("${") { name.into() } else { name.to_lowercase().replace('_', "-") })
}

fn finish(config: &mut Translation<'_>) {
    if config.get("kinesis.stream").is_none() {
        config.set("kinesis.stream", "source.stream", "missing");
    }
    const POSITION: &str = "kinesis.position";
    match &*config.get(POSITION).unwrap_or("trim_horizon").to_lowercase() {
        "trim_horizon" => {}
        "latest" => config.set(POSITION, "source.start", "latest"),
        "at_timestamp" => set_start_time(config),
        _ => config.refuse(POSITION, "expected `TRIM_HORIZON`, `LATEST` or `AT_TIMESTAMP`. `shardgate offsets import` takes sequence numbers"),
    }
    config.note(
        "kinesis.stream",
        "the connector's offsets are not taken over. To continue where it stopped, use `shardgate offsets import` before the first start",
    );
    let converter = config.get("value.converter").unwrap_or_default();
    if converter.ends_with("StringConverter")
        || converter.ends_with("JsonConverter")
            && config.is("value.converter.schemas.enable", "false")
    {
        config.note("value.converter", "values keep their bytes, where this converter would write them as text. Check the topic's consumers");
    }
    const AGGREGATES: &str = "kinesis.record.deaggregation.enable";
    if !config.has("source.deaggregate") {
        config.set(AGGREGATES, "source.deaggregate", config.get(AGGREGATES).unwrap_or("false"));
    }
}

fn set_start_time(config: &mut Translation<'_>) {
    let in_millis = config.get("kinesis.shard.timestamp.ms").is_some();
    let key = if in_millis { "kinesis.shard.timestamp.ms" } else { "kinesis.shard.timestamp" };
    let Some(given) = config.get(key) else {
        return config.refuse(key, "is required for `AT_TIMESTAMP`; add it");
    };
    let millis =
        given.parse::<f64>().ok().map(|number| if in_millis { number } else { number * 1000.0 });
    match millis.map(|millis| Timestamp::from_millisecond(millis.round() as i64)) {
        Some(Ok(time)) => config.set(key, "source.start", time.to_string()),
        Some(Err(_)) => config
            .refuse(key, "expected seconds since 1970, or a time such as 2026-01-31T08:00:00Z"),
        None => config.set(key, "source.start", given),
    }
}
