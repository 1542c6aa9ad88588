//! The config keys of the `s3` sink.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::{ByteSize, ConfigError, Interval};
use shardgate_api::connect::ConnectClass;
use shardgate_api::{Context, Location, Sink, SinkConfig};
use shardgate_aws::{Access, AssumeRole};
#[cfg(feature = "parquet")]
use shardgate_formats::parquet::ParquetConfig;
use shardgate_objects::{Checksum, Encryption, S3Settings};

use crate::address::Address;
use crate::encoding::{Compression, Encoding, Format};
use crate::layout::{Clock, Layout};
use crate::sink::S3Sink;

/// The valid values of `roll.size`. An object is published by a single copy request. S3 limits a
/// copy to 5 GB, and this sink limits it to two minutes.
const SIZES: RangeInclusive<usize> = 1 << 10..=2 << 30;
const AGES: RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_hours(24);

/// Writes objects to S3 or files to a local folder, exactly once. Credentials come from the default AWS provider chain.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct S3SinkConfig {
    /// `s3://BUCKET/PREFIX` or `file:///FOLDER`.
    #[schemars(extend("examples" = ["s3://my-bucket/orders"]))]
    url: String,
    /// The bucket's region. Default: the region from the AWS provider chain.
    region: Option<String>,
    /// The URL of an endpoint to use instead of the AWS default.
    endpoint: Option<String>,
    /// An IAM role to assume for writing.
    assume_role: Option<AssumeRole>,
    /// The server-side encryption to request. Default: none is requested, so the bucket's default applies.
    encryption: Option<Encryption>,
    /// The checksum that is sent with each write. Object Lock needs one. Default: `sha256`.
    checksum: Option<Checksum>,
    /// The format of the objects. Default: `jsonl`.
    #[serde(default)]
    format: Format,
    /// For `format: parquet`: the schema that defines the columns. Default: each record's own types.
    #[cfg(feature = "parquet")]
    parquet: Option<ParquetConfig>,
    /// How objects are compressed. Default: `snappy` for Parquet, otherwise `none`.
    compression: Option<Compression>,
    /// The folder below `url` that a record goes to. It may contain `{topic}`, `{field:NAME}` for a field of the value, `{header:NAME}`, and these parts of the record's time: `{date}`, `{year}`, `{month}`, `{day}`, `{hour}` and `{minute}`. Default: `{topic}/{date}`.
    path: Option<String>,
    /// The time zone of the times in `path`, such as `Europe/Oslo`. Default: `UTC`.
    timezone: Option<String>,
    /// A field of the value that holds the time for `path`, as milliseconds or in ISO 8601. Default: see `clock`.
    time_field: Option<String>,
    /// Without a `time_field`: where the time for `path` comes from. Default: `record`.
    clock: Option<Clock>,
    /// When a task finishes its open objects. Each roll is a commit.
    #[serde(default)]
    roll: Roll,
    /// The local disk buffer in which records wait for the next commit.
    #[serde(default)]
    spool: Spool,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Roll {
    /// Roll when one object has this many bytes before compression, up to 2GiB. Default: 128MiB.
    size: Option<ByteSize>,
    /// Roll when the first record has waited this long, up to 24h. Default: 5m.
    age: Option<Interval>,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Spool {
    /// A local folder. Default: the system's temporary folder.
    path: Option<String>,
    /// A task commits when its spool holds this many bytes. Default: 1GiB, or `roll.size` if that is more.
    limit: Option<ByteSize>,
}

pub(crate) struct Settings {
    pub address: Address,
    pub encoding: Encoding,
    pub compression: Compression,
    pub layout: Layout,
    pub roll_size: u64,
    pub roll_age: Duration,
    pub spool_folder: PathBuf,
    pub spool_limit: u64,
    pub cluster: String,
    pub pipeline: String,
}

impl SinkConfig for S3SinkConfig {
    const TYPE: &'static str = "s3";
    const LOCATION: Location = Location::Shared(&["url", "path"]);
    const CONNECT_CLASSES: &'static [ConnectClass] = &[crate::connect::CONFLUENT];

    fn build(self, context: &Context) -> Result<impl Sink, ConfigError> {
        let wrong = |[outer, key]: [&str; 2], message| {
            Err(ConfigError::new(message).under(key).under(outer))
        };
        let roll_size = self.roll.size.map_or(128 << 20, |size| size.0);
        let roll_age = self.roll.age.map_or(Duration::from_mins(5), |age| age.0);
        let spool_limit = self.spool.limit.map_or(roll_size.max(1 << 30), |limit| limit.0);
        if !SIZES.contains(&roll_size) {
            return wrong(["roll", "size"], "must be from 1KiB to 2GiB");
        }
        if !AGES.contains(&roll_age) {
            return wrong(["roll", "age"], "must be from 100ms to 24h");
        }
        if self.roll.age.is_some() && context.commit_interval.is_some_and(|other| other != roll_age)
        {
            return wrong(
                ["roll", "age"],
                "objects roll at commits, so this is the same setting as `commit.interval`; remove one",
            );
        }
        if spool_limit < 1 << 20 {
            return wrong(["spool", "limit"], "must be at least 1MiB");
        }
        let spool_folder = self.spool.path.map(|path| context.path(&path)).transpose();
        let spool_folder = spool_folder.map_err(|error| error.under("path").under("spool"))?;
        #[cfg(feature = "parquet")]
        if self.parquet.is_some() && self.format != Format::Parquet {
            return Err(
                ConfigError::new("has no effect without `format: parquet`").under("parquet")
            );
        }
        let lines = |format| (Encoding::Lines(format), Compression::None);
        let (encoding, usual) = match self.format {
            Format::Jsonl => lines(shardgate_lines::Format::Jsonl),
            Format::Raw => lines(shardgate_lines::Format::Raw),
            Format::Envelope => lines(shardgate_lines::Format::Envelope),
            #[cfg(feature = "parquet")]
            Format::Parquet => {
                let keys = self.parquet.unwrap_or_default();
                (
                    Encoding::Parquet(keys.build(context).map_err(|error| error.under("parquet"))?),
                    Compression::Snappy,
                )
            }
        };
        let compression = self.compression.unwrap_or(usual);
        if compression == Compression::Snappy && usual != compression {
            return Err(ConfigError::new("`snappy` is only for Parquet; use `gzip` or `zstd`")
                .under("compression"));
        }
        let access =
            Access { region: self.region, endpoint: self.endpoint, assume_role: self.assume_role };
        let client = S3Settings { access, encryption: self.encryption, checksum: self.checksum };
        Ok(S3Sink::new(Settings {
            address: Address::new(&self.url, client, context)?,
            layout: Layout::new(
                self.path.as_deref(),
                self.timezone.as_deref(),
                self.time_field,
                self.clock,
            )?,
            roll_size: roll_size as u64,
            spool_folder: spool_folder.unwrap_or_else(std::env::temp_dir),
            spool_limit: spool_limit as u64,
            cluster: context.cluster.clone(),
            pipeline: context.pipeline.clone(),
            encoding,
            compression,
            roll_age,
        }))
    }
}
