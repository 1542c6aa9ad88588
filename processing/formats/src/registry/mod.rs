//! A caching client for schema registries: AWS Glue's, and those with Confluent's API.

mod cache;
mod client;
mod confluent;
mod glue;
mod keys;
mod model;

pub(crate) use self::cache::{Cache, CacheEntry, Choice, Lookup};
pub(crate) use self::keys::RegistryKeys;
pub(crate) use self::model::{Reference, RegistrySchema, Version};
