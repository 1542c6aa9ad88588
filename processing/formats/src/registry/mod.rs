//! A caching client for schema registries that implement Confluent's API.

mod cache;
mod calls;
mod connection;

pub(crate) use self::cache::{Cache, CacheEntry, Choice, Lookup};
pub(crate) use self::calls::{Reference, RegistrySchema, Version};
pub(crate) use self::connection::{Connection, RegistryKeys};
