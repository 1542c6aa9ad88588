//! The `s3` sink, which writes exactly once to a bucket or a local folder.
//!
//! Records wait in a spool on disk. At a commit, the records of each folder are uploaded as a
//! staged object under `_shardgate/`. Once the committed checkpoint names that object, it is moved
//! to its final path.

mod address;
mod bucket;
mod config;
mod connect;
mod encoding;
mod layout;
mod sink;
mod writer;

pub use config::S3SinkConfig;
