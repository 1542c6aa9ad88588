//! The `iceberg` sink, which writes to Apache Iceberg tables exactly once.
//!
//! - `write` turns records into rows, and at a commit uploads them as data files and manifests. No
//!   snapshot refers to those yet, so readers do not see them.
//! - `commit` adds them to the table once the checkpoint is committed. Its docs say why that happens
//!   only once.
//! - `schema` and `partition` decide a record's columns and its file.
//! - `catalog` and `storage` are the clients.
//!
//! The `iceberg` crate supplies the metadata, the partition transforms and the manifest lists. Its
//! writers of data files and manifests are not used: see `write::statistics` and `commit::manifest`.

mod catalog;
mod commit;
mod config;
mod connect;
mod partition;
mod preflight;
mod schema;
mod sink;
mod storage;
mod write;

pub use config::IcebergSinkConfig;
