//! The `opensearch` sink, which writes documents to OpenSearch or Elasticsearch through `_bulk`.
//!
//! A record can be sent more than once, so every action is safe to repeat. An insert creates a document
//! under the record's id. An upsert or a deletion carries the record's version, and the server ignores it
//! if the document has a higher one.

mod action;
mod client;
mod config;
mod connect;

pub use config::OpenSearchSinkConfig;
