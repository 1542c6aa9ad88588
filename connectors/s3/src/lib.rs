//! The `s3` sink: exactly once into a bucket or a local folder.
//!
//! Records wait in a spool on disk. At a commit, each path's become an object under `_shardgate/`,
//! which is moved to its place once the checkpoint names it.

mod address;
mod bucket;
mod client;
mod config;
mod credentials;
mod encoding;
mod encryption;
mod endpoint;
mod failure;
mod layout;
mod packer;
mod sink;
mod spool;
mod writer;

pub use config::S3SinkConfig;
