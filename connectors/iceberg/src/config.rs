//! The config keys of the `iceberg` sink.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use shardgate_api::config::{ByteSize, ConfigError, Interval, Shorthand};
use shardgate_api::connect::ConnectClass;
use shardgate_api::{Context, Location, Sink, SinkConfig};
use shardgate_aws::{Access, AssumeRole};
use shardgate_formats::parquet::{ColumnTypes, Options};
use shardgate_http::{Auth, Tls};
use shardgate_objects::{Checksum, Encryption, S3Settings};

use crate::catalog::Catalog;
use crate::catalog::name::Target;
use crate::commit::expiry::Retention;
use crate::partition::PartitionTerm;
use crate::sink::IcebergSink;
use crate::storage::Storage;

const MAX_KEY_COLUMNS: usize = 32;
const MAX_PARTITION_TERMS: usize = 16;

/// Writes to Apache Iceberg tables through a REST catalog, exactly once.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct IcebergSinkConfig {
    /// The REST catalog's URL, or a map with `url`.
    #[schemars(extend("examples" = ["http://127.0.0.1:8181"]))]
    catalog: Shorthand<String, Box<CatalogKeys>>,
    /// `NAMESPACE.TABLE`. The table's name may contain `{topic}`, or `{table}` for the topic's last part.
    #[schemars(extend("examples" = ["shop.orders"]))]
    table: String,
    /// Whether to create a missing table and its namespace, with the columns of the first records.
    #[serde(default)]
    create_table: bool,
    /// Whether to add and widen columns as the records require.
    #[serde(default)]
    evolve: bool,
    /// The partitions of a created table, such as `region`, `day(created_at)` or `bucket(16, id)`.
    #[serde(default)]
    partition_by: Vec<String>,
    /// How a record changes the table. Default: `insert`.
    #[serde(default)]
    mode: Mode,
    /// For `upsert`: the columns that identify a row. Default: the table's identifier fields. A created table takes those from the record's key.
    #[serde(default)]
    key: Vec<String>,
    /// Without `evolve`: what to do with a field that has no column. Default: `reject`.
    #[serde(default)]
    on_unknown_field: OnUnknownField,
    /// Whether to truncate a time that is finer than microseconds. Default: the record is rejected.
    #[serde(default)]
    truncate_times: bool,
    /// The folder in which each created table gets a folder of its name. Default: the catalog chooses.
    location: Option<String>,
    /// The table properties of a created table.
    #[serde(default)]
    properties: BTreeMap<String, String>,
    /// How long old snapshots are kept.
    #[serde(default)]
    expire_snapshots: ExpiryKeys,
    /// The most partitions that one commit of a task may write to, up to 10000. Default: 2000.
    max_partitions: Option<usize>,
    /// How to reach S3. Default: as the catalog says, or else by the AWS provider chain.
    #[serde(default)]
    storage: StorageKeys,
    /// The local disk buffer in which rows wait for the next commit.
    #[serde(default)]
    spool: SpoolKeys,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct CatalogKeys {
    /// The catalog's URL, without `/v1`.
    pub url: String,
    /// The warehouse to ask the catalog for: a name, a Glue catalog's id, or a table bucket's ARN.
    pub warehouse: Option<String>,
    /// How to log in.
    pub auth: Option<Auth>,
    /// Certificates for an `https` URL.
    pub tls: Option<Tls>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Mode {
    /// Each record adds a row.
    #[default]
    Insert,
    /// A record replaces the row with its key, and a tombstone deletes that row.
    Upsert,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum OnUnknownField {
    /// The record is rejected.
    #[default]
    Reject,
    /// The field is dropped.
    Ignore,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ExpiryKeys {
    /// Whether the sink expires snapshots. Default: in a table that Shardgate has created, or if `after` or `keep` is set.
    enabled: Option<bool>,
    /// The age at which a snapshot expires. Default: the table's `history.expire.max-snapshot-age-ms`, or else 1h.
    after: Option<Interval>,
    /// The number of snapshots to keep, whatever their age. Default: the table's `history.expire.min-snapshots-to-keep`, or else 100.
    keep: Option<usize>,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct StorageKeys {
    /// The bucket's region.
    region: Option<String>,
    /// The URL of an endpoint to use instead of the AWS default.
    endpoint: Option<String>,
    /// An IAM role to assume for writing, instead of the credentials from the catalog.
    assume_role: Option<AssumeRole>,
    /// The server-side encryption to request. Default: none is requested, so the bucket's default applies.
    encryption: Option<Encryption>,
    /// The checksum that is sent with each write. Default: `sha256`.
    checksum: Option<Checksum>,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct SpoolKeys {
    /// A local folder. Default: the system's temporary folder.
    path: Option<String>,
    /// A task commits when its spool holds this many bytes. Default: 1GiB.
    limit: Option<ByteSize>,
}

/// What all tasks of the sink share.
pub(crate) struct Settings {
    pub catalog: Catalog,
    pub storage: Storage,
    pub target: Target,
    pub creates_tables: bool,
    pub evolves: bool,
    pub partition_by: Vec<PartitionTerm>,
    pub is_upsert: bool,
    pub key: Vec<String>,
    pub columns: Options,
    pub location: Option<String>,
    pub properties: BTreeMap<String, String>,
    pub retention: Retention,
    pub max_partitions: usize,
    pub spool_folder: PathBuf,
    pub spool_limit: u64,
    /// `CLUSTER.PIPELINE`, which tells this pipeline's commits from those of others.
    pub owner: String,
}

impl IcebergSinkConfig {
    fn check(&self) -> Result<(), ConfigError> {
        let ExpiryKeys { enabled, after, keep } = &self.expire_snapshots;
        let has_repeated_key = (1..self.key.len()).any(|index| {
            self.key[..index].iter().any(|name| name.eq_ignore_ascii_case(&self.key[index]))
        });
        const NEEDS_CREATION: &str =
            "applies only to a table that the sink creates; add `create_table: true`";
        let problems = [
            (
                !self.key.is_empty() && self.mode != Mode::Upsert,
                "key",
                "has no effect without `mode: upsert`",
            ),
            (
                self.key.len() > MAX_KEY_COLUMNS || has_repeated_key,
                "key",
                "expected up to 32 different columns",
            ),
            (
                self.evolve && self.on_unknown_field == OnUnknownField::Ignore,
                "on_unknown_field",
                "`evolve` gives every field a column; remove one",
            ),
            (!self.create_table && !self.partition_by.is_empty(), "partition_by", NEEDS_CREATION),
            (!self.create_table && !self.properties.is_empty(), "properties", NEEDS_CREATION),
            (!self.create_table && self.location.is_some(), "location", NEEDS_CREATION),
            (
                self.partition_by.len() > MAX_PARTITION_TERMS,
                "partition_by",
                "may have up to 16 items",
            ),
            (
                self.properties.get("format-version").is_some_and(|version| version != "2"),
                "properties",
                "the sink writes only `format-version` 2",
            ),
            (
                self.max_partitions.is_some_and(|most| !(1..=10_000).contains(&most)),
                "max_partitions",
                "must be from 1 to 10000",
            ),
            (*keep == Some(0), "expire_snapshots", "`keep` must be at least 1"),
            (
                *enabled == Some(false) && (after.is_some() || keep.is_some()),
                "expire_snapshots",
                "`after` and `keep` have no effect with `enabled: false`",
            ),
            (
                self.spool.limit.is_some_and(|limit| limit.0 < 1 << 20),
                "spool",
                "`limit` must be at least 1MiB",
            ),
        ];
        let problem = problems.into_iter().find(|(applies, ..)| *applies);
        problem.map_or(Ok(()), |(_, key, message)| Err(ConfigError::new(message).under(key)))
    }
}

impl SinkConfig for IcebergSinkConfig {
    const TYPE: &'static str = "iceberg";
    const LOCATION: Location = Location::Shared(&["table"]);
    const CONNECT_CLASSES: &'static [ConnectClass] =
        &[crate::connect::APACHE, crate::connect::TABULAR];

    fn build(self, context: &Context) -> Result<impl Sink, ConfigError> {
        self.check()?;
        let catalog = match self.catalog {
            Shorthand::Short(url) => CatalogKeys { url, ..CatalogKeys::default() },
            Shorthand::Long(keys) => *keys,
        };
        let catalog = Catalog::new(catalog, context).map_err(|error| error.under("catalog"))?;
        let StorageKeys { region, endpoint, assume_role, encryption, checksum } = self.storage;
        let s3 =
            S3Settings { access: Access { region, endpoint, assume_role }, encryption, checksum };
        s3.check().map_err(|error| error.under("storage"))?;
        let spool_folder = self.spool.path.map(|path| context.path(&path)).transpose();
        let spool_folder = spool_folder.map_err(|error| error.under("path").under("spool"))?;
        let partition_by = PartitionTerm::parse_all(&self.partition_by);
        let ExpiryKeys { enabled, after, keep } = self.expire_snapshots;
        let after: Option<Duration> = after.map(|after| after.0);
        Ok(IcebergSink::new(Settings {
            storage: Storage::new(
                s3,
                catalog.aws_login().map(|(_, access)| access.clone()),
                context,
            ),
            catalog,
            target: Target::parse(&self.table).map_err(|error| error.under("table"))?,
            creates_tables: self.create_table,
            evolves: self.evolve,
            partition_by: partition_by.map_err(|error| error.under("partition_by"))?,
            is_upsert: self.mode == Mode::Upsert,
            key: self.key,
            columns: Options {
                types: ColumnTypes::Iceberg,
                truncates_times: self.truncate_times,
                ignores_unknown: self.on_unknown_field == OnUnknownField::Ignore,
            },
            location: self.location,
            properties: self.properties,
            retention: Retention {
                is_enabled: enabled.or((after.is_some() || keep.is_some()).then_some(true)),
                after,
                keep,
            },
            max_partitions: self.max_partitions.unwrap_or(2000),
            spool_folder: spool_folder.unwrap_or_else(std::env::temp_dir),
            spool_limit: self.spool.limit.map_or(1 << 30, |limit| limit.0 as u64),
            owner: format!("{}.{}", context.cluster, context.pipeline),
        }))
    }
}
