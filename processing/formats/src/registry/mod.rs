//! A caching client for schema registries that implement Confluent's API.

mod cache;
mod calls;
mod connection;

pub(crate) use self::cache::{Answer, Cache, Choice, Question};
pub(crate) use self::calls::{Given, Reference, Version};
pub(crate) use self::connection::{Connection, RegistryKeys};
