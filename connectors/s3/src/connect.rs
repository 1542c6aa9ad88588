//! Translates the config of Confluent's S3 sink.

use shardgate_api::connect::Rule::{Choice, Combined, Ignored, Only, Refused, To};
use shardgate_api::connect::{ConnectClass, Rule, Translation};

pub(crate) const CONFLUENT: ConnectClass = ConnectClass {
    name: "io.confluent.connect.s3.S3SinkConnector",
    marker: "s3.bucket.name",
    keys: KEYS,
    finish,
};

const TUNING: Rule = Ignored("the sink sizes and retries its own uploads");
const DATA_MODEL: Rule = Ignored("it tunes Kafka Connect's own data model");
const CREDENTIALS: Rule = Refused(
    "the sink uses the worker's AWS credentials, such as AWS_ACCESS_KEY_ID, or a role in `sink.assume_role.arn`",
);
const ENVELOPE: Rule = Only(
    &["false"],
    "keys and headers get no files of their own. `sink.format=envelope` puts them in each line",
);
const SAME_PLACE: &str = "a folder's parts are always separated by `/`; see `sink.path`";

const KEYS: &[(&str, Rule)] = &[
    ("s3.bucket.name", Combined),
    ("topics.dir", Combined),
    ("s3.region", To("sink.region")),
    ("store.url", To("sink.endpoint")),
    (
        "storage.class",
        Only(&["io.confluent.connect.s3.storage.S3Storage"], "expected Confluent's S3Storage"),
    ),
    ("format.class", Combined),
    ("s3.compression.type", Combined),
    ("parquet.codec", Combined),
    ("s3.compression.level", Ignored("the level changes only the size of an object")),
    ("format.bytearray.separator", Only(&["\\n"], "each record ends with a line break")),
    ("format.bytearray.extension", Only(&[".raw"], "such objects end in `.raw`")),
    ("json.decimal.format", Only(&["NUMERIC"], "a decimal is written as a number. Set `NUMERIC`")),
    ("partitioner.class", Combined),
    ("partition.field.name", Combined),
    ("partition.duration.ms", Combined),
    ("path.format", Combined),
    ("timestamp.extractor", Combined),
    ("timestamp.field", Combined),
    ("timezone", To("sink.timezone")),
    ("locale", Ignored("times in a path are numbers")),
    ("directory.delim", Only(&["/"], SAME_PLACE)),
    ("file.delim", Only(&["+"], "objects have other names; see docs/s3.md")),
    ("filename.offset.zero.pad.width", Only(&["10"], "objects have other names; see docs/s3.md")),
    (
        "flush.size",
        Ignored(
            "an object is finished at `sink.roll.size` or `sink.roll.age`, whatever its number of records",
        ),
    ),
    ("rotate.interval.ms", Combined),
    ("rotate.schedule.interval.ms", Combined),
    ("behavior.on.null.values", Combined),
    ("store.kafka.keys", ENVELOPE),
    ("store.kafka.headers", ENVELOPE),
    ("keys.format.class", Ignored("it applies only to `store.kafka.keys`")),
    ("headers.format.class", Ignored("it applies only to `store.kafka.headers`")),
    (
        "schema.compatibility",
        Only(&["NONE"], "records are never projected to another schema. Set `NONE`"),
    ),
    ("schema.generator.class", Ignored("it is only for Hive")),
    (
        "s3.ssea.name",
        Choice(
            "sink.encryption.type",
            &[("AES256", "sse_s3"), ("aws:kms", "sse_kms"), ("aws:kms:dsse", "dsse_kms")],
            "expected `AES256` or `aws:kms`",
        ),
    ),
    ("s3.sse.kms.key.id", To("sink.encryption.kms_key_id")),
    (
        "s3.sse.customer.key",
        Refused("a key of the customer is not supported; use `s3.sse.kms.key.id`"),
    ),
    (
        "s3.acl.canned",
        Refused(
            "objects get no ACL. Remove this key, and set the bucket's Object Ownership to `BucketOwnerEnforced`",
        ),
    ),
    ("s3.object.tagging", Only(&["false"], "objects get no tags")),
    ("aws.access.key.id", CREDENTIALS),
    ("aws.secret.access.key", CREDENTIALS),
    (
        "s3.credentials.provider.class",
        Only(
            &[
                "com.amazonaws.auth.DefaultAWSCredentialsProviderChain",
                "software.amazon.awssdk.auth.credentials.DefaultCredentialsProvider",
                "io.confluent.connect.s3.auth.AwsAssumeRoleCredentialsProvider",
            ],
            "the sink uses the default provider chain, or a role in `sink.assume_role.arn`",
        ),
    ),
    ("s3.credentials.provider.sts.role.arn", To("sink.assume_role.arn")),
    ("s3.credentials.provider.sts.role.session.name", To("sink.assume_role.session_name")),
    ("s3.credentials.provider.sts.role.external.id", To("sink.assume_role.external_id")),
    ("s3.proxy.*", Refused("set HTTPS_PROXY for the worker")),
    ("s3.part.size", TUNING),
    ("s3.part.retries", TUNING),
    ("s3.retry.backoff.ms", TUNING),
    ("retry.backoff.ms", TUNING),
    ("s3.wan.mode", TUNING),
    ("s3.elastic.buffer.*", TUNING),
    ("s3.http.send.expect.continue", TUNING),
    (
        "s3.path.style.access.enabled",
        Ignored("the sink picks the style from the endpoint and the bucket's name"),
    ),
    ("connect.meta.data", DATA_MODEL),
    ("enhanced.avro.schema.support", DATA_MODEL),
    ("schemas.cache.config", Ignored("the sink sizes its own cache")),
];

/// The parts of a Joda pattern that a path can have, with the milliseconds that each counts.
const TIME_PARTS: [(&str, &str, u64); 6] = [
    ("YYYY", "{year}", DAY),
    ("yyyy", "{year}", DAY),
    ("MM", "{month}", DAY),
    ("dd", "{day}", DAY),
    ("HH", "{hour}", HOUR),
    ("mm", "{minute}", 60_000),
];
const HOUR: u64 = 3_600_000;
const DAY: u64 = 24 * HOUR;

/// The name of the class in `key`, without its package.
fn class<'a>(config: &Translation<'a>, key: &str) -> Option<&'a str> {
    config.get(key)?.rsplit('.').next()
}

fn finish(config: &mut Translation<'_>) {
    let bucket = config.get("s3.bucket.name").unwrap_or("bucket");
    let folder =
        config.get("topics.dir").unwrap_or(if config.has("topics.dir") { "" } else { "topics" });
    config.set("s3.bucket.name", "sink.url", format!("s3://{bucket}/{}", folder.trim_matches('/')));
    config.note("s3.bucket.name", "objects go to the same folders, but are named after their time instead of their first offset");
    set_format(config);
    set_path(config);

    let intervals = ["rotate.interval.ms", "rotate.schedule.interval.ms"]
        .map(|key| (key, config.get(key).unwrap_or("-1").parse::<i64>()));
    for (key, _) in intervals.iter().filter(|(_, millis)| millis.is_err()) {
        config.refuse(key, "expected a number of milliseconds");
    }
    let intervals = intervals
        .into_iter()
        .filter_map(|(key, millis)| Some((millis.ok().filter(|millis| *millis > 0)?, key)));
    if let Some((millis, key)) = intervals.min() {
        config.set(key, "sink.roll.age", format!("{millis}ms"));
    }

    const NULLS: &str = "behavior.on.null.values";
    if config.is(NULLS, "ignore") {
        config.drop_tombstones(NULLS);
    } else if config.get(NULLS).is_some() && !config.is(NULLS, "fail") {
        config
            .refuse(NULLS, "expected `ignore` or `fail`. `sink.format=envelope` keeps tombstones");
    }
}

fn set_format(config: &mut Translation<'_>) {
    const KEY: &str = "format.class";
    let (format, compression_key) = match class(config, KEY) {
        Some("JsonFormat") => ("jsonl", "s3.compression.type"),
        Some("ByteArrayFormat") => ("raw", "s3.compression.type"),
        Some("ParquetFormat") => ("parquet", "parquet.codec"),
        None if config.has("sink.format") => return,
        _ => return config.refuse(KEY, "expected Confluent's JsonFormat, ByteArrayFormat or ParquetFormat. Avro container files are not written"),
    };
    config.set(KEY, "sink.format", format);
    config
        .get(compression_key)
        .inspect(|name| config.set(compression_key, "sink.compression", *name));
    if format == "jsonl" && config.get("value.converter.schema.registry.url").is_some() {
        config.note(KEY, "dates and times are written in ISO 8601, and decimals as numbers");
    }
}

fn set_path(config: &mut Translation<'_>) {
    const KEY: &str = "partitioner.class";
    let folder = match class(config, KEY).unwrap_or("DefaultPartitioner") {
        _ if config.has("sink.path") => return,
        "DefaultPartitioner" => {
            config.set(KEY, "source.metadata_headers", "true");
            Ok("partition={header:kafka.partition}".into())
        }
        "FieldPartitioner" => {
            let names = config
                .get("partition.field.name")
                .ok_or(("partition.field.name", "is required; add it"));
            names.map(|names| {
                names
                    .split(',')
                    .map(|name| format!("{0}={{field:{0}}}", name.trim()))
                    .collect::<Vec<_>>()
                    .join("/")
            })
        }
        "DailyPartitioner" => by_time(config, "'year'=YYYY/'month'=MM/'day'=dd", None),
        "HourlyPartitioner" => by_time(config, "'year'=YYYY/'month'=MM/'day'=dd/'hour'=HH", None),
        "TimeBasedPartitioner" => match config.get("path.format") {
            Some(pattern) => by_time(config, pattern, config.get("partition.duration.ms")),
            None => Err(("path.format", "is required; add it")),
        },
        _ => Err((
            KEY,
            "expected one of Confluent's partitioners. `sink.path` takes any mix of fields and times",
        )),
    };
    match folder {
        Ok(folder) => config.set(KEY, "sink.path", format!("{{topic}}/{folder}")),
        Err((key, reason)) => config.refuse(key, reason),
    }
}

/// The error is a key and the reason to refuse it.
fn by_time(
    config: &mut Translation<'_>,
    pattern: &str,
    duration: Option<&str>,
) -> Result<String, (&'static str, &'static str)> {
    const KEY: &str = "timestamp.extractor";
    match config.get(KEY).unwrap_or("Wallclock") {
        "Wallclock" => config.set(KEY, "sink.clock", "wall"),
        "Record" => {}
        "RecordField" => config.set(
            "timestamp.field",
            "sink.time_field",
            config.get("timestamp.field").unwrap_or("timestamp"),
        ),
        _ => config.refuse(KEY, "expected `Wallclock`, `Record` or `RecordField`"),
    }
    let (mut path, mut step) = (String::new(), DAY);
    for (index, mut rest) in pattern.split('\'').enumerate() {
        // Text between quotes is literal.
        while let Some(start) =
            rest.find(|each: char| each.is_ascii_alphabetic()).filter(|_| index % 2 == 0)
        {
            let letter = char::from(rest.as_bytes()[start]);
            let after = rest[start..].trim_start_matches(letter);
            let part = TIME_PARTS
                .iter()
                .find(|(known, ..)| *known == &rest[start..rest.len() - after.len()]);
            let (_, placeholder, millis) = part
                .ok_or(("path.format", "may have only YYYY, MM, dd, HH, mm and text in quotes"))?;
            path.extend([&rest[..start], placeholder]);
            (step, rest) = (step.min(*millis), after);
        }
        path += rest;
    }
    // Confluent's sink first rounds the time down to the duration. That must change no part of the path.
    if duration
        .is_some_and(|millis| !millis.parse().is_ok_and(|millis| step.is_multiple_of(millis)))
    {
        return Err((
            "partition.duration.ms",
            "must divide the smallest unit in `path.format`. For other periods, compute a field with `jq`, and use it in `sink.path`",
        ));
    }
    Ok(path)
}
