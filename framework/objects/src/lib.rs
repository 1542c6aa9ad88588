//! An S3 client and a disk buffer, for Shardgate sinks that write files. The `s3` and `iceberg` sinks
//! use this crate, and your connector may use it too.
//!
//! | Goal | Use |
//! |---|---|
//! | Reach a bucket as the AWS SDK would, through `object_store` | [`S3Client`] and [`S3Settings`] |
//! | Upload a file of any size to a bucket or a folder, and explain a failed call | [`Store`] |
//! | Buffer the records of many files until a commit | [`Spool`] |

#![warn(missing_docs)]

mod client;
mod credentials;
mod encryption;
mod endpoint;
mod failure;
mod spool;
mod store;

pub use self::client::{Checksum, S3Client, S3Settings};
pub use self::encryption::Encryption;
pub use self::failure::Action;
pub use self::spool::{BUFFER_BYTES, PART_BYTES, Parts, Spool, Spooled, SpooledBytes};
pub use self::store::Store;
